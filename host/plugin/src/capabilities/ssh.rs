//! Commands on the hosts that the cluster file names.

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_remote::ssh::{Carrier, Connection, is_address};
use raylift_remote::transport::{SSH_FAILED, Transport};
use raylift_sys::not_run;

use super::iap::Iap;
use super::{Capabilities, Fault};
use crate::bindings::raylift::provider::ssh;
use crate::machine::{Carried, IapTarget};

impl Capabilities {
    pub fn iap_connection(self: &Arc<Self>, id: &str, target: &IapTarget) -> Arc<Connection> {
        let relay = Iap {
            capabilities: self.clone(),
            target: target.clone(),
            port: self.login.port.unwrap_or(22),
            time_limit: self.login.timeout,
        };
        let (pool, env) = (&self.host.ssh, &self.host.env);
        pool.relayed(
            env,
            &self.login,
            &self.plugin,
            (id, &target.instance),
            Arc::new(relay),
        )
    }

    pub fn carried_connection(&self, carried: &Carried) -> Arc<Connection> {
        let carrier = Carrier {
            gateway: (carried.gateway.as_ref()).map(|host| self.connection(host, host, None)),
            command: carried.command.clone(),
            no_terminal: carried.no_terminal,
        };
        let (pool, env) = (&self.host.ssh, &self.host.env);
        pool.carried(
            env,
            &self.login,
            &self.plugin,
            &carried.name,
            &carried.user,
            carrier,
        )
    }

    async fn run_here(&self, command: ssh::Command) -> Result<ssh::Output> {
        self.grants.permit_process(Some("bash"))?;
        let mut bash = self.host.env.local()?.command("bash");
        bash.args(["-c", &command.script, "raylift"])
            .args(&command.args);
        let output = tokio::time::timeout(2 * self.login.timeout, bash.output()).await;
        let late = |_| {
            Error::new(
                ErrorKind::Transient,
                "a command of the provider's did not end in time",
            )
        };
        let output = output
            .map_err(late)?
            .map_err(|error| not_run("bash", &error))?;
        Ok(ssh::Output {
            status: output.status.code().unwrap_or(SSH_FAILED),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        })
    }

    pub async fn run(&self, command: ssh::Command) -> Result<ssh::Output> {
        if command.host.is_empty() && self.grants.requests_gateways {
            return self.run_here(command).await;
        }
        self.grants.permit_ssh(Some(&command.host))?;
        if !is_address(&command.host)
            || command
                .args
                .iter()
                .chain([&command.script])
                .any(|text| text.contains('\0'))
        {
            return Err(Error::new(
                ErrorKind::InvalidConfig,
                format!("cannot run that command on `{}`", command.host),
            ));
        }
        if self.strike(|fault| fault == Fault::Silence).is_some() {
            return Err(Error::new(ErrorKind::Transient, "no answer, as a test"));
        }
        let connection = self.connection(&command.host, &command.host, None);
        // A provider lists often, and one dead host must not cost a timeout each time.
        if let Some(error) = connection.recent_failure() {
            if connection.is_due_for_a_try() {
                tokio::spawn(async move {
                    if (&*connection as &dyn Transport)
                        .script(":", &[], b"")
                        .await
                        .is_ok()
                    {
                        connection.forget_failure();
                    }
                });
            }
            return Err(error);
        }
        let args: Vec<_> = command.args.iter().map(String::as_str).collect();
        let output = (&*connection as &dyn Transport)
            .script(&command.script, &args, b"")
            .await?;
        Ok(ssh::Output {
            status: output.status,
            stdout: output.stdout,
            stderr: output.stderr,
        })
    }
}
