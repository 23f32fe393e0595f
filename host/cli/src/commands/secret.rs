use std::io::{IsTerminal, Read};

use clap::Subcommand;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::{Secret, decode_text};
use raylift_sys::Secrets;
use serde_json::json;

use crate::context::Context;

/// Store secrets, which cluster files use as `${secret:NAME}`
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
    let unreadable =
        |why: String| Error::new(ErrorKind::Usage, format!("cannot read the secret: {why}"));
    let mut bytes = Vec::new();
    std::io::stdin()
        .take(2 * Secrets::MAX_BYTES as u64 + 8)
        .read_to_end(&mut bytes)
        .map_err(|error| unreadable(error.to_string()))?;
    let text = decode_text(&bytes).map_err(|_| unreadable("it is not valid UTF-8".into()))?;
    // `echo` and editors add a final line break, and no token has one.
    Ok(Secret::new(
        text.strip_suffix('\n')
            .map_or(&*text, |line| line.strip_suffix('\r').unwrap_or(line)),
    ))
}

pub(super) async fn run(context: &Context, command: SecretCommand) -> Result<u8> {
    let service = context.service()?;
    match command {
        SecretCommand::Set { name, value } => {
            Secrets::new(context.local.env(), &context.reporter).check_name(&name)?;
            if !value.is_empty() {
                return Err(Error::new(
                    ErrorKind::Usage,
                    "a secret on the command line would show in process lists and in your history",
                )
                .hint(format!(
                    "run `raylift secret set {name}` and type it, or pipe it in"
                )));
            }
            let value = read_value(&format!("Value of `{name}`: "))?;
            service.set_secret(&name, &value).await?;
            Ok(context.result(&json!({"name": name}), || {
                format!("stored; a cluster file uses it as `${{secret:{name}}}`")
            }))
        }
        SecretCommand::List => {
            let names = service.secret_names().await?;
            Ok(context.result(&names, || names.join("\n")))
        }
        SecretCommand::Remove { name } => {
            service.remove_secret(&name).await?;
            Ok(context.result(&json!({"name": name}), String::new))
        }
    }
}
