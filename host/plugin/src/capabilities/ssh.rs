//! Commands on the hosts that the cluster file names.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_remote::ssh::is_address;
use raylift_remote::transport::Transport;

use super::{Capabilities, Fault};
use crate::bindings::raylift::provider::ssh;

impl Capabilities {
    pub async fn run(&self, command: ssh::Command) -> Result<ssh::Output> {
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
