//! Commands on the hosts that the cluster file names.

use futures_util::future::join_all;

use super::{Capabilities, Fault, ImportResult, answer};
use crate::node::Link;
use crate::plugin::sandbox::Sandbox;
use crate::plugin::v1::imports::{ssh, types};
use crate::ssh::{is_address, key_pair};
use crate::{Error, ErrorKind, Result};

const MAX_COMMANDS: usize = 10_000;

impl Capabilities {
    async fn run(&self, command: ssh::Command) -> Result<ssh::Output> {
        self.grants.permit_ssh(Some(&command.host))?;
        if !is_address(&command.host) || command.args.iter().chain([&command.script]).any(|text| text.contains('\0')) {
            return Err(Error::new(ErrorKind::InvalidConfig, format!("cannot run that command on `{}`", command.host)));
        }
        if self.strike(|fault| fault == Fault::Silence).is_some() {
            return Err(Error::new(ErrorKind::Transient, "no answer, as a test"));
        }
        let connection =
            self.launcher.ssh.connection(&self.launcher, &self.login, &self.plugin, &command.host, &command.host, None);
        // A provider lists often, and one dead host must not cost a timeout each time.
        if let Err(error) = connection.recall_failure() {
            if connection.is_due_for_a_try() {
                tokio::spawn(async move {
                    if Link::Ssh(connection.clone()).script(":", &[], b"").await.is_ok() {
                        connection.forget_failure();
                    }
                });
            }
            return Err(error);
        }
        let args: Vec<_> = command.args.iter().map(String::as_str).collect();
        let output = Link::Ssh(connection).script(&command.script, &args, b"").await?;
        Ok(ssh::Output { status: output.status, stdout: output.stdout, stderr: output.stderr })
    }
}

impl ssh::Host for Sandbox {
    async fn run(&mut self, commands: Vec<ssh::Command>) -> wasmtime::Result<Vec<Result<ssh::Output, types::Error>>> {
        wasmtime::ensure!(commands.len() <= MAX_COMMANDS, "it ran more than {MAX_COMMANDS} commands at once");
        let powers = &self.powers();
        let run = |command| async move { answer(async { powers.clone()?.run(command).await }.await) };
        join_all(commands.into_iter().map(run)).await.into_iter().collect()
    }

    async fn key_pair(&mut self, name: String) -> ImportResult<String> {
        let public_half = async {
            let powers = self.powers()?;
            powers.grants.permit_ssh(None)?;
            key_pair::public_half(&powers.launcher, &powers.plugin, &name).await
        };
        answer(public_half.await)
    }
}
