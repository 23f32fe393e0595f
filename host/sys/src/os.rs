//! All that differs between Linux and other systems.

use std::io;
use std::net::SocketAddr;

/// The variable that marks every process of a tree, with the tree's directory.
pub const TREE_VARIABLE: &str = "RAYLIFT_TREE";
/// Set for start commands alone, so it tells Ray from what setup commands left running.
pub const INSTANCE_VARIABLE: &str = "RAY_CLOUD_INSTANCE_ID";

#[derive(Debug, Clone)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub name: String,
    pub tree: Option<String>,
    pub from_start_command: bool,
}

impl Process {
    fn new<'a>(
        pid: i32,
        parent: i32,
        name: &str,
        variables: impl Iterator<Item = &'a str> + Clone,
    ) -> Self {
        let value = |name: &str| {
            variables
                .clone()
                .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        };
        let (tree, from_start_command) = (
            value(TREE_VARIABLE).map(str::to_owned),
            value(INSTANCE_VARIABLE).is_some(),
        );
        Self {
            pid,
            parent,
            name: name.to_owned(),
            tree,
            from_start_command,
        }
    }
}

pub use system::end_when_unread;
pub use system::{adopt_orphans, end_with_parent, is_own_connection, processes};

#[cfg(target_os = "linux")]
mod system {
    use rustix::process::{Signal, getpid, set_child_subreaper, set_parent_process_death_signal};

    use super::{Process, SocketAddr, io};

    /// Whether the socket at `client`, which is connected to `server` over loopback, is this user's or root's.
    pub fn is_own_connection(client: SocketAddr, server: SocketAddr) -> bool {
        // The tables have each address as a number in this machine's byte order, and IPv6 ones end in it.
        let written = |address: SocketAddr| match address {
            SocketAddr::V4(v4) => format!(
                "{:08X}:{:04X}",
                u32::from_ne_bytes(v4.ip().octets()),
                v4.port()
            ),
            SocketAddr::V6(_) => unreachable!("private ports are IPv4"),
        };
        let mapped = format!(
            "0000000000000000{:08X}",
            u32::from_ne_bytes([0, 0, 0xff, 0xff])
        );
        let is =
            |field: &str, address| field.strip_prefix(&mapped).unwrap_or(field) == written(address);
        let owner = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            // A socket that has been closed has no inode, and is listed as root's.
            [_, local, remote, _, _, _, _, user, _, inode, ..]
                if is(local, client) && is(remote, server) && inode != "0" =>
            {
                user.parse::<u32>().ok()
            }
            _ => None,
        };
        // A table that changes while it is read can skip a line.
        let mut tables = ["tcp", "tcp6"]
            .repeat(3)
            .into_iter()
            .flat_map(|name| std::fs::read_to_string(format!("/proc/net/{name}")));
        tables
            .find_map(|table| table.lines().find_map(owner))
            .is_some_and(|user| [0, rustix::process::geteuid().as_raw()].contains(&user))
    }

    /// The live processes, without zombies.
    pub fn processes() -> io::Result<Vec<Process>> {
        let mut found = Vec::new();
        for entry in std::fs::read_dir("/proc")? {
            let Some(pid) = entry?
                .file_name()
                .to_str()
                .and_then(|name| name.parse().ok())
            else {
                continue;
            };
            let read = |file| match std::fs::read(format!("/proc/{pid}/{file}")) {
                // Out of descriptors, a live process would pass for one that has ended.
                Err(error) if matches!(error.raw_os_error(), Some(23 | 24)) => Err(error),
                other => Ok(String::from_utf8_lossy(&other.unwrap_or_default()).into_owned()),
            };
            let stat = read("stat")?;
            let Some((name, rest)) = stat
                .split_once('(')
                .and_then(|(_, rest)| rest.rsplit_once(") "))
            else {
                continue;
            };
            let mut fields = rest.split(' ');
            if let (Some(state), Some(Ok(parent))) = (fields.next(), fields.next().map(str::parse))
                && state != "Z"
            {
                found.push(Process::new(
                    pid,
                    parent,
                    name,
                    read("environ")?.split('\0'),
                ));
            }
        }
        Ok(found)
    }

    /// Keeps daemons under this process, however they detach.
    pub fn adopt_orphans() -> io::Result<()> {
        Ok(set_child_subreaper(Some(getpid()))?)
    }

    /// Has the kernel drop a connection whose other end takes nothing for this long.
    pub fn end_when_unread(
        stream: &tokio::net::TcpStream,
        patience: std::time::Duration,
    ) -> io::Result<()> {
        Ok(rustix::net::sockopt::set_tcp_user_timeout(
            stream,
            patience.as_millis() as u32,
        )?)
    }

    /// Without this, an `ssh` would go on running its command after raylift was killed.
    #[allow(unsafe_code)]
    pub fn end_with_parent(command: &mut tokio::process::Command) {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{Process, SocketAddr, io};

    pub fn is_own_connection(client: SocketAddr, server: SocketAddr) -> bool {
        let (user, address) = (
            rustix::process::geteuid().as_raw().to_string(),
            format!("-iTCP:{}", client.port()),
        );
        let output = std::process::Command::new("/usr/sbin/lsof")
            .args(["-nP", "-Fn", "-a", "-u", &user, &address])
            .output();
        output.is_ok_and(|output| {
            String::from_utf8_lossy(&output.stdout)
                .lines()
                .any(|line| line == format!("n{client}->{server}"))
        })
    }

    pub fn processes() -> io::Result<Vec<Process>> {
        let output = std::process::Command::new("/bin/ps")
            .args(["-axEww", "-o", "pid=,ppid=,state=,command="])
            .output()?;
        let parse = |line: &str| {
            let mut words = line.split_whitespace();
            let (pid, parent, state) = (
                words.next()?.parse().ok()?,
                words.next()?.parse().ok()?,
                words.next()?,
            );
            let name = words.next()?.rsplit('/').next()?;
            (!state.starts_with('Z')).then(|| Process::new(pid, parent, name, words))
        };
        Ok(String::from_utf8_lossy(&output.stdout)
            .lines()
            .filter_map(parse)
            .collect())
    }

    /// Only the mark in their environment ties daemons to a tree here.
    pub fn adopt_orphans() -> io::Result<()> {
        Ok(())
    }

    pub fn end_when_unread(_: &tokio::net::TcpStream, _: std::time::Duration) -> io::Result<()> {
        Ok(())
    }

    pub fn end_with_parent(_: &mut tokio::process::Command) {}
}
