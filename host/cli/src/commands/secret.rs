use std::io::{IsTerminal, Read};

use clap::Subcommand;
use raylift_core::text::Secret;
use raylift_runtime::{Error, ErrorKind, Result, Secrets};
use serde_json::json;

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

fn read_value(name: &str) -> Result<Secret> {
    if std::io::stdin().is_terminal() {
        let terminal = console::Term::stderr();
        terminal.write_str(&format!("Value of `{name}`: "))?;
        return Ok(Secret::new(terminal.read_secure_line()?));
    }
    let mut text = String::new();
    let read = std::io::stdin().take(Secrets::MAX_BYTES as u64 + 8).read_to_string(&mut text);
    read.map_err(|error| Error::new(ErrorKind::Usage, format!("cannot read the secret: {error}")))?;
    // `echo` and editors add these, and no token has them.
    let text = text.trim_start_matches('\u{feff}');
    Ok(Secret::new(text.strip_suffix('\n').map_or(text, |line| line.strip_suffix('\r').unwrap_or(line))))
}

pub(super) fn run(context: &Context, command: SecretCommand) -> Result<u8> {
    let secrets = &context.launcher.secrets;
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
            secrets.set(&name, &read_value(&name)?)?;
            Ok(context
                .result(&json!({"name": name}), || format!("stored; a cluster file uses it as `${{secret:{name}}}`")))
        }
        SecretCommand::List => secrets.names().map(|names| context.result(&names, || names.join("\n"))),
        SecretCommand::Remove { name } => {
            secrets.remove(&name).map(|()| context.result(&json!({"name": name}), String::new))
        }
    }
}
