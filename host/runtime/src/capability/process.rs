//! Process trees on this computer.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use raylift_core::names::slug;

use super::{Answer, Powers, answer};
use crate::plugin::sandbox::Sandbox;
use crate::plugin::v0::imports::process;
use crate::process::Job;
use crate::{Error, ErrorKind, Result};

/// Above Ray's own range and below the ports that systems hand out, so that no outgoing connection
/// takes one before its server starts.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

impl Sandbox {
    fn trusted(&mut self, program: Option<&str>) -> Result<Arc<Powers>> {
        let powers = self.powers()?;
        powers.grants.permit_process(program)?;
        powers.launcher.env.check_runtime_dir()?;
        Ok(powers)
    }
}

fn free_ports(count: usize) -> Result<Vec<u16>> {
    let bound = (0..2000).filter_map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, fastrand::u16(PORTS))).ok());
    let listeners: Vec<_> = bound.take(count).collect();
    if listeners.len() < count {
        return Err(Error::new(ErrorKind::Local, "cannot find a free port on 127.0.0.1"));
    }
    listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect()
}

impl process::Host for Sandbox {
    async fn paths(&mut self) -> Answer<process::Directories> {
        answer(self.trusted(None).map(|powers| process::Directories {
            cluster: powers.forest.directory.display().to_string(),
            cache: powers.launcher.env.dirs.cache.join("plugins").join(slug(&powers.plugin, 40)).display().to_string(),
        }))
    }

    async fn which(&mut self, program: String) -> Answer<Option<String>> {
        let found =
            |powers: Arc<Powers>| Some(powers.launcher.env.which(&program)?.canonicalize().ok()?.display().to_string());
        answer(self.trusted(Some(&program)).map(found))
    }

    async fn free_ports(&mut self, count: u8) -> Answer<Vec<u16>> {
        answer(self.trusted(None).and_then(|_| free_ports(count.into())))
    }

    async fn is_port_free(&mut self, port: u16) -> Answer<bool> {
        answer(self.trusted(None).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()))
    }

    async fn spawn(
        &mut self,
        name: String,
        note: String,
        files: Vec<(String, String)>,
        command: Option<process::Command>,
    ) -> Answer<()> {
        let spawn = async {
            let powers = self.trusted(command.as_ref().map(|command| command.program.as_str()))?;
            let job = command.map(|command| Job { program: command.program, args: command.args, env: command.env });
            powers.forest.tree(&name)?.plant(&note, &files, job).await
        };
        answer(spawn.await)
    }

    async fn set_note(&mut self, name: String, note: String) -> Answer<()> {
        answer(self.trusted(None).and_then(|powers| powers.forest.tree(&name)?.set_note(&note)))
    }

    async fn trees(&mut self) -> Answer<Vec<process::Tree>> {
        let lower = |found: crate::process::Listed| process::Tree {
            name: found.name,
            directory: found.home.display().to_string(),
            note: found.note,
            programs: found.programs,
            exit_status: found.exit_status,
            output: found.output,
        };
        answer(self.trusted(None).and_then(|powers| Ok(powers.forest.list()?.into_iter().map(lower).collect())))
    }

    async fn kill(&mut self, names: Vec<String>) -> Answer<()> {
        answer(async { self.trusted(None)?.forest.remove(&names).await }.await)
    }
}
