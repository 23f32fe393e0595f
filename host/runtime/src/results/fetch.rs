//! Copying results from where an autoscaler has stored them.

use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::run::Outcome;
use raylift_remote::node::Shell;
use raylift_sys::files::{optional, private_dir};
use tempfile::NamedTempFile;

use super::bucket::Bucket;
use super::files::receive;
use super::{FILES, OUTCOME, RunTerms, parse_outcome};

pub(crate) enum Source {
    /// The head, or a host that has its home directory.
    Host(Shell),
    /// That home directory is this machine's.
    Home(PathBuf),
    Bucket(Bucket),
}

impl Source {
    async fn copy(&self, terms: &RunTerms, name: &str, to: &mut tokio::fs::File) -> Result<bool> {
        let path = format!("{}/{name}", terms.directory_on_head());
        match self {
            Self::Bucket(bucket) => bucket.download(&terms.path_in_bucket(name), to).await,
            Self::Home(home) => match optional(tokio::fs::File::open(home.join(path)).await)? {
                Some(mut file) => Ok(tokio::io::copy(&mut file, to).await.map(|_| true)?),
                None => Ok(false),
            },
            Self::Host(shell) => {
                let script = r#"[ -e "$HOME/$1" ] || exit 3; cat "$HOME/$1""#;
                let session = shell.transport.session(script, &[&path]).await?;
                match receive(session, to, u64::MAX).await? {
                    0 => Ok(true),
                    3 => Ok(false),
                    _ => Err(Error::new(
                        ErrorKind::Transient,
                        format!("cannot read `~/{path}` there"),
                    )),
                }
            }
        }
    }

    async fn draft(
        &self,
        terms: &RunTerms,
        name: &str,
        directory: &Path,
    ) -> Result<Option<NamedTempFile>> {
        let draft = NamedTempFile::new_in(directory)?;
        let mut file = tokio::fs::File::from_std(draft.reopen()?);
        if !self.copy(terms, name, &mut file).await? {
            return Ok(None);
        }
        tokio::io::AsyncWriteExt::flush(&mut file).await?;
        file.sync_all().await?;
        Ok(Some(draft))
    }

    /// None where nothing has been stored.
    pub(crate) async fn fetch(
        &self,
        terms: &RunTerms,
        directory: &Path,
    ) -> Result<Option<Outcome>> {
        private_dir(directory)?;
        let Some(draft) = self.draft(terms, OUTCOME, directory).await? else {
            return Ok(None);
        };
        let outcome = parse_outcome(&fs_err::read(draft.path())?)?;
        if outcome.files.is_some() {
            let gone = || Error::new(ErrorKind::NotFound, "the job's stored files are gone");
            let files = self
                .draft(terms, FILES, directory)
                .await?
                .ok_or_else(gone)?;
            files
                .persist(directory.join(FILES))
                .map_err(|failure| failure.error)?;
        }
        draft
            .persist(directory.join(OUTCOME))
            .map_err(|failure| failure.error)?;
        Ok(Some(outcome))
    }

    /// What is in the user's bucket stays there.
    pub(crate) async fn clear(&self, terms: &RunTerms) -> Result<()> {
        let path = terms.directory_on_head();
        match self {
            Self::Bucket(_) => Ok(()),
            Self::Home(home) => Ok(optional(fs_err::remove_dir_all(home.join(path))).map(drop)?),
            Self::Host(shell) => {
                let script = r#"cd && rm -rf "$1" && { rmdir "${1%/*}" 2>/dev/null; :; }"#;
                shell
                    .transport
                    .script(script, &[&path], b"")
                    .await
                    .map(drop)
            }
        }
    }
}
