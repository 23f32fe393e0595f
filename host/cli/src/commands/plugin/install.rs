use std::path::PathBuf;

use clap::Args;
use raylift_runtime::Result;
use raylift_runtime::plugin::catalog::Inspection;

use super::show;
use crate::context::Context;

/// Install a plugin, so that cluster files can name it in `provider.type`
///
/// It shows what the plugin asks for, and asks you. A new version asks again if it wants more.
#[derive(Args)]
pub(crate) struct InstallArgs {
    /// The plugin's .wasm file
    #[arg(value_hint = clap::ValueHint::FilePath)]
    source: PathBuf,
    /// Grant what it asks for, without a question
    #[arg(long)]
    grant: bool,
    /// Upgrade an installed plugin without a question; this grants nothing
    #[arg(short, long)]
    yes: bool,
    /// Replace an installed plugin also with the same or an older version
    #[arg(long)]
    replace: bool,
}

pub(super) fn run(context: &Context, args: &InstallArgs) -> Result<u8> {
    let candidate = context.launcher.candidate(&args.source)?;
    let (name, version) = (&candidate.inspection.info.name, &candidate.inspection.info.version);
    let lacks = |inspection: &Inspection| match inspection.powers.iter().all(|info| info.granted) {
        true => String::new(),
        false => {
            format!("\nit lacks some powers that it requests: `{} plugin grant {name}` gives them", context.program())
        }
    };
    if candidate.is_installed() {
        let inspection = context.launcher.inspect_plugin(name)?;
        let text = format!("plugin `{name}` {version} is installed already{}", lacks(&inspection));
        return Ok(context.result(&inspection, || text));
    }
    context.progress.note(show::request(&candidate));
    if let Some(old) = &candidate.replaces {
        let question = format!("Replace the installed `{name}` {} ({})?", old.version, &old.digest[..19]);
        match candidate.is_upgrade() {
            true => context.require(args.yes || args.grant || args.replace, &question, "-y")?,
            false => context.require(args.replace, &question, "--replace")?,
        }
    }
    if let Some(why) = &candidate.unreadable {
        context.require(args.replace, &format!("Replace the installed `{name}.wasm` ({why})?"), "--replace")?;
    }
    let question = if candidate.replaces.is_some() { "Grant what is new?" } else { "Grant this, and install it?" };
    context.require(args.grant || !candidate.wants_more(), question, "--grant")?;
    let inspection = context.launcher.install_plugin(&candidate)?;
    Ok(context.result(&inspection, || {
        let replaced = candidate.replaces.as_ref().map(|old| format!(", in place of {}", old.version)).unwrap_or_default();
        format!("plugin `{name}` {version} is installed{replaced}; a cluster file selects it with `provider: {{type: {name}}}`{}", lacks(&inspection))
    }))
}
