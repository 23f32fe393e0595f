//! Running rsync between this machine and a directory on a node.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::config::Config;
use raylift_core::shell::{quote, quote_path};
use raylift_core::text::shorten;
use raylift_sys::{Meter, Tool};
use tempfile::NamedTempFile;
use tokio_util::io::InspectReader;

use crate::node::filters::is_for_repositories;
use crate::node::shell::Shell;
use crate::transport::{CopyTarget, MAX_BULK_BYTES, Process, communicate, read_bytes};

/// One run of rsync.
pub(super) struct Rsync<'a> {
    pub(super) shell: &'a Shell,
    pub(super) place: RunEnv,
    /// On the node. rsync runs in it, so that it takes no character of its name for a wildcard.
    pub(super) directory: &'a str,
    pub(super) flags: Vec<String>,
    /// The paths to copy, where that is not everything.
    pub(super) only: Option<&'a [PathBuf]>,
    pub(super) meter: Option<&'a Meter>,
    /// Where the node keeps what has arrived of a file, so that the next upload goes on from there.
    pub(super) partial: Option<String>,
}

/// The bytes and the percentage in the last whole line of `--info=progress2`.
fn last_progress(printed: &[u8]) -> Option<(u64, u64)> {
    String::from_utf8_lossy(printed)
        .rsplit('\r')
        .find_map(|line| {
            let (bytes, percent) = line.split_once('%')?.0.rsplit_once(' ')?;
            let digits: String = bytes.chars().filter(char::is_ascii_digit).collect();
            digits.parse().ok().zip(percent.parse().ok())
        })
}

pub(super) fn filter_flags(config: &Config) -> impl Iterator<Item = String> {
    let (first, others): (Vec<_>, Vec<_>) = config
        .rsync_exclude
        .iter()
        .partition(|pattern| is_for_repositories(pattern));
    let exclude = |pattern| format!("--exclude={pattern}");
    let excludes = first
        .into_iter()
        .map(exclude)
        .chain(["--include=.git/**".to_owned()])
        .chain(others.into_iter().map(exclude));
    excludes.chain(
        config
            .rsync_filter
            .iter()
            .map(|file| format!("--filter=dir-merge,- {file}")),
    )
}

/// A file for `--include-from` that names just these paths.
pub(super) fn include_list(paths: &[PathBuf]) -> std::io::Result<NamedTempFile> {
    let mut text = Vec::new();
    for path in paths.iter().map(|path| path.as_os_str().as_bytes()) {
        // A backslash escapes only in a pattern that has a wildcard.
        let is_pattern = path.iter().any(|byte| b"*?[\r\n".contains(byte));
        text.push(b'/');
        for &byte in path {
            match byte {
                b'\r' | b'\n' => text.push(b'?'),
                b'*' | b'?' | b'[' | b'\\' if is_pattern => text.extend([b'\\', byte]),
                _ => text.push(byte),
            }
        }
        text.push(b'\n');
    }
    let file = NamedTempFile::new()?;
    fs_err::write(file.path(), text).map(|()| file)
}

/// To rsync, a final slash means a directory's contents.
pub(super) fn contents_of(directory: &Path) -> OsString {
    directory.join("").into_os_string()
}

impl Rsync<'_> {
    /// `name` is empty for the directory itself, which is made with `mode` if it is missing.
    pub(super) async fn send(self, local: &OsStr, name: &str, mode: u32) -> Result<()> {
        let records = self.partial.as_ref().and_then(|path| path.rsplit_once('/'));
        let prepare = format!(
            "{}mkdir -p -m {:o} {} && ",
            records.map_or(String::new(), |(records, _)| format!(
                "(umask 077; mkdir -p {}); ",
                quote(records)
            )),
            mode & 0o777 | 0o700,
            quote_path(self.directory)
        );
        self.run(&prepare, name, |remote| [local.to_owned(), remote])
            .await
            .map(drop)
    }

    /// Returns what rsync printed.
    pub(super) async fn fetch(self, name: &str, local: &OsStr) -> Result<Vec<u8>> {
        let is_pattern = name.contains(['*', '?', '[']) && !self.shell.transport.is_local();
        let escape = |c: char| {
            (is_pattern && "*?[\\".contains(c))
                .then_some('\\')
                .into_iter()
                .chain([c])
        };
        self.run(
            "",
            &name.chars().flat_map(escape).collect::<String>(),
            |remote| [remote, local.to_owned()],
        )
        .await
    }

    async fn run(
        self,
        prepare: &str,
        name: &str,
        ends: impl FnOnce(OsString) -> [OsString; 2],
    ) -> Result<Vec<u8>> {
        let is_download = prepare.is_empty();
        let mut command = self.shell.env.tool(Tool::Rsync);
        // Owners and groups mean nothing on another machine.
        command.args(["-lptz", "--protect-args"]).args(&self.flags);
        command.args(self.meter.map(|_| "--info=progress2"));
        command.args(
            self.partial
                .iter()
                .map(|path| format!("--partial-dir={path}")),
        );
        command.args(
            self.only
                .into_iter()
                .flat_map(|_| ["--files-from=-", "--from0", "--no-implied-dirs"]),
        );
        // Without the `./`, rsync takes a name that starts with `#` for a comment.
        let list = self
            .only
            .into_iter()
            .flatten()
            .map(|path| [b"./", path.as_os_str().as_bytes(), b"\0"].concat());

        let script = format!(
            "{prepare}cd {} && exec rsync \"$@\"",
            quote_path(self.directory)
        );
        // Under sshd, bash would read ~/.bashrc once more.
        let mut server = format!("bash --norc -c {} rsync", quote(&script));
        if let Some(container) = self.shell.container_for("", self.place) {
            server = format!(
                "{} exec -i {} {server}",
                container.engine,
                quote(&container.name)
            );
        }
        let target = CopyTarget {
            server: &server,
            directory: self.directory,
            name,
        };
        let remote = self.shell.transport.copy(&mut command, target).await?;
        command.arg("--").args(ends(remote));
        let _turn = self.shell.transport.turn().await;
        let input: Vec<_> = list.flatten().collect();
        let mut process = Process::spawn(command)?;
        let output = std::mem::replace(&mut process.output, Box::new(tokio::io::empty()));
        let show = |printed: &[u8]| {
            if let Some((meter, (bytes, percent))) = self.meter.zip(last_progress(printed)) {
                let estimate = (bytes * 100).checked_div(percent).filter(|_| is_download);
                meter.update(|progress| {
                    (progress.bytes, progress.total) = (bytes, estimate.or(progress.total))
                });
            }
        };
        let (printed, ended) = tokio::join!(
            read_bytes(InspectReader::new(output, show), MAX_BULK_BYTES),
            communicate(process, &input, 0)
        );
        let (status, _, said) = ended?;
        if status == 0 {
            return Ok(printed);
        }
        let said = self.shell.reporter.clean(said.trim());
        let path = Path::new(self.directory).join(name);
        let message = format!(
            "cannot copy `{}` (rsync exit status: {status})\n{}",
            path.display(),
            shorten(&said, 2000)
        );
        let error = Error::new(ErrorKind::NodeFailed, message);
        Err(if said.contains("rsync: not found") {
            error.hint("install rsync on the node, and in its container")
        } else {
            error
        })
    }
}

#[test]
fn progress_is_read_in_any_locale_and_from_a_line_that_is_cut_short() {
    let printed = b"\r         32,768   0%    0.00kB/s    0:00:00  \r      1.234.567  12%    1,20MB/s    0:00:10  \r      2,4";
    assert_eq!(last_progress(printed), Some((1_234_567, 12)));
    assert_eq!(last_progress(b"\r  1"), None);
}
