//! Copying files to and from a node.

use std::ffi::{OsStr, OsString};
use std::process::Stdio;

use raylift_core::config::Config;
use raylift_core::shell::{quote, quote_path, under_home};

use super::link::read_all;
use super::mounts::Mount;
use super::{Link, RunEnv, Shell, docker};
use crate::ssh::not_run;
use crate::{Error, ErrorKind, Result, files};

/// Up to this size a mount is compared by content, which catches an edit within the same second.
const CHECKSUM_UP_TO_BYTES: u64 = 256 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Direction {
    Up,
    Down,
}

pub(crate) struct Rsync<'a> {
    pub(crate) shell: &'a Shell,
    pub(crate) config: &'a Config,
}

impl Rsync<'_> {
    /// A mounted path is copied on the host, where the container sees it.
    fn place(&self, remote: &str) -> (String, RunEnv) {
        let within = |mount: &String| {
            remote
                .strip_prefix(mount.trim_end_matches('/'))
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        match &self.shell.container {
            Some(_) if self.config.file_mounts.keys().any(within) => {
                (docker::staging_path(self.config, remote), RunEnv::Host)
            }
            _ => (remote.to_owned(), RunEnv::Container),
        }
    }

    pub(crate) async fn mount(&self, mount: &Mount, direction: Direction) -> Result<()> {
        if let (Link::Local { tree, .. }, Direction::Up) = (&self.shell.link, direction) {
            let (mount, home) = (mount.clone(), tree.home());
            return Ok(files::in_background(move || mount.copy_to(&home)).await?);
        }
        let slash = if mount.is_directory { "/" } else { "" };
        let mut local = mount.source.clone().into_os_string();
        local.push(slash);
        let flags: &[&str] = if mount.bytes() <= CHECKSUM_UP_TO_BYTES { &["--checksum"] } else { &[] };
        self.copy(&local, &format!("{}{slash}", mount.target.trim_end_matches('/')), direction, flags).await
    }

    /// `local` is absolute. As for rsync itself, a slash after a source means its contents.
    pub(crate) async fn copy(&self, local: &OsStr, remote: &str, direction: Direction, flags: &[&str]) -> Result<()> {
        let env = &self.shell.launcher.env;
        let (remote, place) = self.place(remote);
        let path = under_home(&remote).map_or(remote.clone(), |rest| format!("./{rest}"));
        let parent = path.rsplit_once('/').map_or(".", |(parent, _)| if parent.is_empty() { "/" } else { parent });
        let mut command = env.command("rsync");
        // Owners and groups mean nothing on another computer.
        command.args(["-rlptz", "--protect-args"]).args(flags);
        command.args(self.config.rsync_exclude.iter().map(|pattern| format!("--exclude={pattern}")));
        command.args(self.config.rsync_filter.iter().map(|file| format!("--filter=dir-merge,- {file}")));

        let (there, _turn): (OsString, _) = match &self.shell.link {
            Link::Local { tree, .. } => {
                if direction == Direction::Up {
                    fs_err::create_dir_all(tree.home().join(parent))?;
                }
                (tree.home().join(&path).into(), None)
            }
            Link::Ssh(connection) => {
                connection.open().await?;
                // rsync splits this itself, and takes a doubled quote for one.
                let words = connection.options().into_iter().map(|word| format!(" '{}'", word.replace('\'', "''")));
                command.arg(format!("--rsh=ssh -T{}", words.collect::<String>()));
                let prepare = if direction == Direction::Up {
                    format!("mkdir -p {} && ", quote_path(parent))
                } else {
                    String::new()
                };
                let mut server = format!("bash -c {} rsync", quote(&format!("cd && {prepare}exec rsync \"$@\"")));
                if let Some(container) = self.shell.container_for("", place) {
                    server = format!("{} exec -i {} {server}", container.engine, quote(&container.name));
                } else if self.shell.container.is_some() && direction == Direction::Up {
                    // A container holds a mounted file by its inode.
                    command.arg("--inplace");
                }
                command.arg(format!("--rsync-path={server}"));
                let host = connection.destination();
                let host = if host.contains(':') { format!("[{host}]") } else { host };
                (format!("{host}:{path}").into(), Some(connection.session().await))
            }
        };
        let ends = if direction == Direction::Up { [local, &there] } else { [&there, local] };
        let child = command.arg("--").args(ends).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut child = child.map_err(|error| not_run("rsync", &error))?;
        let (said, status) = tokio::join!(read_all(child.stderr.take().expect("the output is piped")), child.wait());
        let status = status?;
        if status.success() {
            return Ok(());
        }
        let said = self.shell.launcher.clean(said.trim());
        let error = Error::new(
            ErrorKind::NodeFailed,
            format!("cannot copy `{remote}` (rsync {status})\n{}", raylift_core::text::shorten(&said, 2000)),
        );
        Err(if said.contains("rsync: not found") {
            error.hint("install rsync on the node, and in its container")
        } else {
            error
        })
    }
}
