//! Process trees on this machine.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use raylift_core::api::Result;
use raylift_core::names::slug;
use raylift_remote::process::ListedTree;
use raylift_remote::process::api::{self, Api, free_ports};

use super::{ImportResult, answer};
use crate::bindings::raylift::provider::process;
use crate::capabilities::Capabilities;
use crate::sandbox::call::Sandbox;

impl Sandbox {
    fn trusted(&mut self, program: Option<&str>) -> Result<Arc<Capabilities>> {
        let capabilities = self.capabilities()?;
        capabilities.grants.permit_process(program)?;
        capabilities.host.env.check_runtime_dir()?;
        Ok(capabilities)
    }
}

impl process::Host for Sandbox {
    async fn paths(&mut self) -> ImportResult<process::Directories> {
        answer(self.trusted(None).and_then(|capabilities| {
            Ok(process::Directories {
                cluster: capabilities.trees()?.directory.display().to_string(),
                cache: capabilities
                    .host
                    .env
                    .dirs
                    .cache
                    .join("plugins")
                    .join(slug(&capabilities.plugin, 40))
                    .display()
                    .to_string(),
            })
        }))
    }

    async fn which(&mut self, program: String) -> ImportResult<Option<String>> {
        let found = |capabilities: Arc<Capabilities>| {
            Some(
                capabilities
                    .host
                    .env
                    .local()
                    .ok()?
                    .which(&program)?
                    .canonicalize()
                    .ok()?
                    .display()
                    .to_string(),
            )
        };
        answer(self.trusted(Some(&program)).map(found))
    }

    async fn free_ports(&mut self, count: u8) -> ImportResult<Vec<u16>> {
        answer(self.trusted(None).and_then(|_| free_ports(count.into())))
    }

    async fn is_port_free(&mut self, port: u16) -> ImportResult<bool> {
        answer(
            self.trusted(None)
                .map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()),
        )
    }

    async fn spawn(
        &mut self,
        name: String,
        note: String,
        mut files: Vec<(String, String)>,
        command: Option<process::Command>,
    ) -> ImportResult<()> {
        let spawn = async {
            let capabilities =
                self.trusted(command.as_ref().map(|command| command.program.as_str()))?;
            let job = command
                .map(|command| capabilities.job(command))
                .transpose()?;
            if capabilities.grants.may_call_tree(&name) {
                files.push((api::FILE.into(), serde_json::json!(Api::new()?).to_string()));
            }
            capabilities
                .trees()?
                .tree(&name)?
                .plant(&note, &files, job)
                .await
        };
        answer(spawn.await)
    }

    async fn set_note(&mut self, name: String, note: String) -> ImportResult<()> {
        answer(
            self.trusted(None)
                .and_then(|capabilities| capabilities.trees()?.tree(&name)?.set_note(&note)),
        )
    }

    async fn trees(&mut self) -> ImportResult<Vec<process::Tree>> {
        let lower = |found: ListedTree| process::Tree {
            name: found.name,
            directory: found.home.display().to_string(),
            note: found.note,
            programs: found.programs,
            exit_status: found.exit_status,
            output: found.output,
        };
        answer(self.trusted(None).and_then(|capabilities| {
            Ok(capabilities
                .trees()?
                .list()?
                .into_iter()
                .map(lower)
                .collect())
        }))
    }

    async fn kill(&mut self, names: Vec<String>) -> ImportResult<()> {
        answer(async { self.trusted(None)?.trees()?.remove(&names).await }.await)
    }
}
