use std::io::{IsTerminal, Read};

use clap::Subcommand;
use raylift_core::text::Secret;
use raylift_runtime::{Error, ErrorKind, Result, Secrets};
use raylift_server::wire::{Named, SecretValue};
use reqwest::Method;
use serde_json::json;

use crate::client::escape;
use crate::context::Context;

/// Keep the values behind `${secret:NAME}`
#[derive(Subcommand)]
pub(crate) enum SecretCommand {
    /// Store a secret, from standard input or a hidden prompt
    Set {
        name: String,
        /// Taken only so that no usage error repeats it.
        #[arg(hide = true)]
        value: Vec<String>,
    },
    /// List the names of the stored secrets
    List,
    /// Remove a secret
    #[command(alias = "rm")]
    Remove { name: String },
}

/// `prompt` is for a terminal, which does not show what is typed.
pub(super) fn read_value(prompt: &str) -> Result<Secret> {
    if std::io::stdin().is_terminal() {
        let terminal = console::Term::stderr();
        terminal.write_str(prompt)?;
        return Ok(Secret::new(terminal.read_secure_line()?));
    }
    let mut text = String::new();
    let read = std::io::stdin().take(Secrets::MAX_BYTES as u64 + 8).read_to_string(&mut text);
    read.map_err(|error| Error::new(ErrorKind::Usage, format!("cannot read the secret: {error}")))?;
    // `echo` and editors add these, and no token has them.
    let text = text.trim_start_matches('\u{feff}');
    Ok(Secret::new(text.strip_suffix('\n').map_or(text, |line| line.strip_suffix('\r').unwrap_or(line))))
}

pub(super) async fn run(context: &Context, command: SecretCommand) -> Result<u8> {
    let (secrets, server, path) =
        (&context.launcher.secrets, context.server()?, |name: &str| format!("~/secrets/{}", escape(name)));
    match command {
        SecretCommand::Set { name, value } => {
            secrets.check_name(&name)?;
            if !value.is_empty() {
                return Err(Error::new(
                    ErrorKind::Usage,
                    "a secret on the command line would show in process lists and in your history",
                )
                .hint(format!("run `raylift secret set {name}` and type it, or pipe it in")));
            }
            let value = read_value(&format!("Value of `{name}`: "))?;
            match server {
                Some(server) => server
                    .call::<Named>(Method::PUT, &path(&name), &SecretValue { value: value.expose().into() })
                    .await
                    .map(drop)?,
                None => secrets.set(&name, &value)?,
            }
            Ok(context
                .result(&json!({"name": name}), || format!("stored; a cluster file uses it as `${{secret:{name}}}`")))
        }
        SecretCommand::List => {
            let names =
                if let Some(server) = server { server.all("~/secrets", usize::MAX).await? } else { secrets.names()? };
            Ok(context.result(&names, || names.join("\n")))
        }
        SecretCommand::Remove { name } => {
            if let Some(server) = server {
                server.delete::<Named>(&path(&name)).await.map(drop)?
            } else {
                secrets.remove(&name)?
            }
            Ok(context.result(&json!({"name": name}), String::new))
        }
    }
}
