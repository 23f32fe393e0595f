//! `cluster_synced_files`, which workers get from the head. As in Ray, a path that the head lacks is skipped.

use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::shell::{quote, under_home};
use raylift_core::text::shorten;
use raylift_core::transfer::TRASH_DAYS;
use raylift_sys::Meter;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::io::InspectReader;

use super::Shell;
use super::setup::{Guard, Setup};
use super::spread::Spread;
use crate::scripts;
use crate::transport::Session;

const PACK: &str = r#"cd "${1:-$HOME}" && [ -e "$2" ] || { echo absent; exit; }; echo present; tar -cf - "${@:3}" "$2""#;
/// Runs the line in `$1`, and keeps its archive. tar's status 1 says only that a file changed as it was read.
const KEEP_ARCHIVE: &str = r#"eval "$1" | { while read -r line && [[ $line != present && $line != absent ]]; do :; done
    [ "$line" = absent ] || { [ "$line" = present ] && cat >"$parcel"; }; }
    [[ ${PIPESTATUS[*]} == [01]" 0" ]]"#;

/// One path, as the arguments of the scripts that pack and unpack it.
struct SyncedPath<'a> {
    typed: &'a str,
    pack: Vec<&'a str>,
    /// The line that unpacks it on the worker.
    unpack: String,
}

impl<G: Guard> Setup<'_, G> {
    /// With `spreads`, the files go from node to node, and pass through this machine only where that fails.
    pub async fn copy_from(&self, head: &Shell, spreads: bool) -> Result<()> {
        let spread =
            (self.spread)().filter(|spread| spreads && spread.suits(&self.shell, u64::MAX));
        for typed in &self.config.cluster_synced_files {
            let (root, relative) =
                under_home(typed).map_or(("/", typed.trim_start_matches('/')), |rest| ("", rest));
            let relative = format!("./{}", relative.trim_end_matches('/'));
            let exclude = |pattern: &String| {
                let anchor = if pattern.starts_with('/') {
                    &relative
                } else {
                    ""
                };
                format!("--exclude={anchor}{}", pattern.trim_end_matches('/'))
            };
            let from_files = self
                .config
                .rsync_filter
                .iter()
                .map(|file| format!("--exclude-ignore-recursive={file}"));
            let filters: Vec<_> = self
                .config
                .rsync_exclude
                .iter()
                .map(exclude)
                .chain(from_files)
                .collect();
            let script = format!("{}{}", scripts::NODE_DIR, scripts::UNPACK_SYNCED);
            let path = SyncedPath {
                typed,
                pack: [root, &relative]
                    .into_iter()
                    .chain(filters.iter().map(String::as_str))
                    .collect(),
                unpack: self.shell.helper_line(
                    &script,
                    &[&self.shell.node, root, &relative],
                    RunEnv::Container,
                ),
            };
            let what = format!("`{typed}`");
            let copy = async {
                if let Some(spread) = &spread {
                    let delivered = self.fetch_archive(spread, &path, &what).await;
                    match spread.or_directly(&self.log.node, &what, delivered) {
                        Some(None) => return Ok(()),
                        Some(Some(archive)) => {
                            let line = format!("{} <{}", path.unpack, quote(&archive));
                            return self
                                .await_unpacking(
                                    &path,
                                    self.shell.transport.start(&line).await?,
                                    true,
                                )
                                .await;
                        }
                        None => {}
                    }
                }
                self.pass_on(head, &path, &what).await
            };
            self.transfer(&format!("{what} from the head"), copy)
                .await?;
        }
        Ok(())
    }

    async fn fetch_archive(
        &self,
        spread: &Spread,
        path: &SyncedPath<'_>,
        what: &str,
    ) -> Result<Option<String>> {
        let line = spread.head.helper_line(PACK, &path.pack, RunEnv::Container);
        match spread.make_on_head(KEEP_ARCHIVE, &[&line], b"").await? {
            Some(parcel) => spread
                .deliver(&self.shell, &parcel, &self.log.node, what)
                .await
                .map(Some),
            None => Ok(None),
        }
    }

    async fn pass_on(&self, head: &Shell, path: &SyncedPath<'_>, what: &str) -> Result<()> {
        let mut from = head.session(PACK, &path.pack, RunEnv::Container).await?;
        match from.line().await.as_deref() {
            Some("present") => {}
            Some("absent") => return Ok(()),
            _ => {
                return Err(head
                    .transport
                    .lost(&format!("it did not say whether it has {what}")));
            }
        }
        let mut to = self.shell.transport.start(&path.unpack).await?;
        let meter = Meter::start(&self.shell.reporter, &self.log.node, what, None);
        let mut archive =
            InspectReader::new(&mut from.output, |bytes| meter.add(bytes.len() as u64));
        let sent = tokio::io::copy(&mut archive, &mut to.input)
            .await
            .and(to.input.flush().await);
        let is_whole = sent.is_ok() && matches!(from.status.await?, 0 | 1);
        self.await_unpacking(path, to, is_whole).await
    }

    async fn await_unpacking(
        &self,
        path: &SyncedPath<'_>,
        mut session: Session,
        is_whole: bool,
    ) -> Result<()> {
        drop(session.input);
        let (mut said, node, path) = (String::new(), &self.log.node, path.typed);
        session.output.read_to_string(&mut said).await?;
        if session.status.await? != 0 || !is_whole {
            let said = self.shell.reporter.clean(&shorten(&said, 1000));
            return Err(Error::new(
                ErrorKind::NodeFailed,
                format!("cannot copy `{path}` from the head: {said}"),
            ));
        }
        if let Some(trash) = said.lines().last().filter(|line| line.starts_with('/')) {
            let trash = shorten(trash, 300);
            let message = format!(
                "node `{node}` had changed files in `{path}`, which are kept in `{trash}` for {TRASH_DAYS} days"
            );
            self.shell.reporter.warn(message, None);
        }
        Ok(())
    }
}
