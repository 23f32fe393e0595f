//! The files that jobs have written in their working directories, on one node.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use raylift_core::api::{Result, RunEnv};
use raylift_core::config::Config;
use tokio::io::AsyncWriteExt;

use super::shell::Shell;
use crate::scripts;
use crate::transport::Session;

/// In place of a package, for a job that has no working directory.
pub const HOME: &str = "~";

pub struct JobFiles<'a> {
    pub shell: &'a Shell,
    pub config: &'a Config,
}

/// A working directory, or the head's copy of a removed worker's.
pub struct WorkingDirectory {
    /// The name of that worker.
    pub kept_from: Option<String>,
    pub path: PathBuf,
    pub files: Vec<PathBuf>,
}

/// Files of a worker that could not be kept.
pub struct Loss {
    /// Empty where it is not known which jobs had files there.
    pub packages: Vec<String>,
    pub reason: String,
}

impl Loss {
    pub fn unknown(reason: &str) -> Self {
        Self {
            packages: Vec::new(),
            reason: reason.to_owned(),
        }
    }
}

fn script() -> String {
    [scripts::NODE_DIR, scripts::FIND_RAY, scripts::JOB_FILES].concat()
}

impl JobFiles<'_> {
    fn arguments<'a>(&'a self, words: &[&'a str]) -> Vec<&'a str> {
        [&[&self.shell.node, self.config.ray_temp_dir()], words].concat()
    }

    async fn call(&self, words: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let limit = self.config.raylift.command_timeout();
        self.shell
            .bulk_script(
                &script(),
                &self.arguments(words),
                super::input::Input::Bytes(input),
                RunEnv::Container,
                limit,
            )
            .await
    }

    /// Each of `paths` starts with `./`.
    pub async fn list(
        &self,
        package: &str,
        since: u64,
        paths: &[&str],
    ) -> Result<Vec<WorkingDirectory>> {
        let printed = self
            .call(
                &[&["list", package, &since.to_string()], paths].concat(),
                b"",
            )
            .await?;
        let (mut fields, mut found) = (
            printed.split(|byte| *byte == 0).map(OsStr::from_bytes),
            Vec::new(),
        );
        while let Some((owner, path)) = fields.next().zip(fields.next()) {
            let names = fields.by_ref().take_while(|name| !name.is_empty());
            found.push(WorkingDirectory {
                kept_from: (owner != "-")
                    .then(|| self.shell.reporter.clean(&owner.to_string_lossy())),
                path: path.into(),
                files: names
                    .filter_map(|name| Some(Path::new(name).strip_prefix(".").ok()?.to_owned()))
                    .collect(),
            });
        }
        Ok(found)
    }

    /// Links files into a new directory, each under the name that is given with it. The caller removes it.
    pub async fn stage(&self, files: &[(PathBuf, PathBuf)]) -> Result<String> {
        let fields = files.iter().flat_map(|(file, name)| [file, name]);
        let input: Vec<u8> = fields
            .flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat())
            .collect();
        Ok(String::from_utf8_lossy(&self.call(&["stage"], &input).await?).into_owned())
    }

    /// Starts a tar archive of a directory that [`Self::stage`] has made, which is then removed.
    pub async fn archive(&self, staged: &str) -> Result<Session> {
        let script = r#"trap 'rm -rf "$1"' EXIT; tar -C "$1" -cf - ."#;
        self.shell
            .session(script, &[staged], RunEnv::Container)
            .await
    }

    /// On the head: the end of a job's log, from a session of Ray's that is over. It is empty where the file is gone.
    pub async fn old_log(&self, id: &str, bytes: usize) -> Result<Vec<u8>> {
        self.call(&["old_log", id, &bytes.to_string()], b"").await
    }

    /// On the head: what is known to be lost of a package's files since this time. [`HOME`] stands for the home directory.
    pub async fn losses(&self, package: &str, since: u64) -> Result<Vec<String>> {
        let printed = self
            .call(&["losses", package, &since.to_string()], b"")
            .await?;
        Ok(String::from_utf8_lossy(&printed)
            .lines()
            .map(str::to_owned)
            .collect())
    }

    /// On the head.
    pub async fn note_loss(&self, text: &str, loss: &Loss) -> Result<()> {
        let packages = loss
            .packages
            .iter()
            .map(String::as_str)
            .chain(loss.packages.is_empty().then_some("*"));
        let text = text.replace('\n', " ");
        self.call(
            &["note_loss", &text]
                .into_iter()
                .chain(packages)
                .collect::<Vec<_>>(),
            b"",
        )
        .await
        .map(drop)
    }

    /// The size of this worker's files in KiB.
    pub async fn size(&self) -> Result<u64> {
        let summary = self.call(&["pack"], b"").await?;
        let summary = String::from_utf8_lossy(&summary);
        let size = summary.split_whitespace().next();
        Ok(size.and_then(|size| size.parse().ok()).unwrap_or(0))
    }

    /// On the head: whether its disk can keep this many KiB more.
    pub async fn has_room(&self, size: u64) -> Result<bool> {
        let answer = self.call(&["has_room", &size.to_string()], b"").await?;
        Ok(!answer.starts_with(b"no"))
    }

    /// Copies this worker's files to the head.
    pub async fn keep_on(&self, head: &JobFiles<'_>, worker: &str) -> Result<Option<Loss>> {
        let mut from = self
            .shell
            .session(&script(), &self.arguments(&["pack"]), RunEnv::Container)
            .await?;
        let summary = from.line().await.unwrap_or_default();
        if summary == "missing" {
            return Ok(Some(Loss::unknown(
                "Ray's session directory was not found there",
            )));
        }
        let mut words = summary.split(' ');
        let size = words.next().and_then(|size| size.parse::<u64>().ok());
        let size = size.ok_or_else(|| self.shell.transport.lost("it did not list its files"))?;
        let packages: Vec<_> = words.map(str::to_owned).collect();
        let loss = |reason: String| {
            Ok(Some(Loss {
                packages: packages.clone(),
                reason,
            }))
        };
        if size == 0 {
            return Ok(None);
        }
        let (name, size) = (worker.replace('/', "_"), size.to_string());
        let mut to = head
            .shell
            .session(
                &script(),
                &head.arguments(&["unpack", &name, &size]),
                RunEnv::Container,
            )
            .await?;
        if to.line().await.as_deref() != Some("yes") {
            return loss("the head's disk had no room for them".into());
        }
        from.input.write_all(b"yes\n").await?;
        let sent = tokio::io::copy_buf(&mut from.output, &mut to.input)
            .await
            .and(to.input.flush().await);
        drop(to.input);
        // tar's status 1 says only that a file changed as it was read.
        match (sent, from.status.await?, to.status.await?) {
            (Ok(()), 0 | 1, 0) => {
                // At worst the files are copied once more, when the host next leaves.
                let words: Vec<_> = ["mark_kept"]
                    .into_iter()
                    .chain(packages.iter().map(String::as_str))
                    .collect();
                let _ = self.call(&words, b"").await;
                Ok(None)
            }
            _ => loss("the copy to the head failed".into()),
        }
    }
}
