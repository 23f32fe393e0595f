//! `plugin install` and `plugin update`.

use std::sync::Arc;

use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::ship::is_digest;
use raylift_plugin::catalog::{Consent, Inspection, InstallPlan};
use raylift_runtime::{Service, plugin_request};

use super::show;
use crate::context::Context;

#[derive(Args, Clone, Copy, Default)]
struct ConsentArgs {
    /// Grant what it asks for, without a question
    #[arg(long)]
    grant: bool,
    /// Upgrade an installed plugin without a question; this grants nothing
    #[arg(short, long)]
    yes: bool,
}

/// Install a plugin, so that cluster files can name it in `provider.type`
///
/// It shows what the plugin asks for, and asks you, unless your organisation has approved it. A new
/// version asks again if it wants more.
#[derive(Args)]
pub(crate) struct InstallArgs {
    /// NAME or NAME@VERSION in your registry, oci://HOST/PATH[:TAG], an https URL, a .wasm file, or a
    /// cluster file that asks for a plugin
    #[arg(value_hint = clap::ValueHint::FilePath)]
    source: String,
    #[command(flatten)]
    consent: ConsentArgs,
    /// Replace an installed plugin also with the same or an older version
    #[arg(long)]
    replace: bool,
    /// Take only the file with this digest
    #[arg(long, value_name = "sha256:HEX", value_parser = digest)]
    digest: Option<String>,
    /// For a cluster file: fail unless raylift.lock pins its plugin
    #[arg(long, conflicts_with = "digest")]
    locked: bool,
}

/// Get the newest version of installed plugins, or renew a cluster file's pin in raylift.lock
#[derive(Args)]
pub(crate) struct UpdateArgs {
    /// A plugin's name, or a cluster file [default: every installed plugin]
    #[arg(value_hint = clap::ValueHint::FilePath)]
    which: Option<String>,
    #[command(flatten)]
    consent: ConsentArgs,
}

fn digest(text: &str) -> Result<String, &'static str> {
    Some(text.to_lowercase())
        .filter(|text| is_digest(text))
        .ok_or("write `sha256:` and 64 hexadecimal digits")
}

fn is_cluster_file(typed: &str) -> bool {
    !typed.contains("://")
        && [".yaml", ".yml", ".json"]
            .iter()
            .any(|ending| typed.ends_with(ending))
}

/// Fails unless the user agrees. It returns whether the plugin gets all that it requests.
fn ask(
    context: &Context,
    candidate: &InstallPlan,
    consent: ConsentArgs,
    replace: bool,
) -> Result<bool> {
    let name = &candidate.inspection.info.name;
    context.progress.note(show::request(candidate));
    if let Some(old) = candidate.replaces.as_ref().filter(|_| !candidate.beside) {
        let question = format!(
            "Replace the installed `{name}` {} ({})?",
            old.version,
            &old.digest[..19]
        );
        match candidate.is_upgrade() {
            true => context.require(
                consent.yes || consent.grant || replace || candidate.approved,
                &question,
                "-y",
            )?,
            false => context.require(replace, &question, "--replace")?,
        }
    }
    if let Some(why) = &candidate.unreadable {
        context.require(
            replace,
            &format!("Replace the installed `{name}.wasm` ({why})?"),
            "--replace",
        )?;
    }
    if candidate.approved && !consent.grant {
        return Ok(false);
    }
    let question = if candidate.replaces.is_some() {
        "Grant what is new?"
    } else {
        "Grant this, and install it?"
    };
    // Grants go by the name, and a cluster file can give that name to any bytes.
    let question = if candidate.beside {
        "Install it beside the version that you have, with these permissions?"
    } else {
        question
    };
    context
        .require(
            consent.grant || !(candidate.wants_more() || candidate.beside),
            question,
            "--grant",
        )
        .map(|()| true)
}

/// For a command that only meets the plugin in a cluster file. No flag and no setting answers for the user.
pub(crate) fn consent_to_file(context: &Context) -> Consent {
    let context = context.clone();
    Arc::new(move |candidate| {
        context.progress.note(show::request(candidate));
        let question = if candidate.approved {
            "Install it?"
        } else {
            "Grant this, and install it?"
        };
        context
            .require(
                false,
                &format!("The cluster file needs this plugin. {question}"),
                "",
            )
            .map(|()| !candidate.approved)
    })
}

fn lacks(context: &Context, inspection: &Inspection) -> String {
    match inspection.permissions.iter().all(|info| info.granted) {
        true => String::new(),
        false => format!(
            "\nit lacks some permissions that it requests: `{} plugin inspect {}` shows which",
            context.program(),
            inspection.info.name
        ),
    }
}

async fn for_file(
    context: &Context,
    typed: &str,
    consent: ConsentArgs,
    locked: bool,
    renew: bool,
) -> Result<u8> {
    context.require_no_server("installing for a cluster file")?;
    let (catalog, asker) = (&context.local.catalog(), context.clone());
    let mut request = plugin_request(catalog, &context.local.source(typed)?).await?;
    (request.locked, request.renew) = (locked, renew);
    let consent: Consent = Arc::new(move |candidate| ask(&asker, candidate, consent, false));
    let inspection = catalog.install_requested(&request, &consent).await?;
    let (name, version) = (&inspection.info.name, &inspection.info.version);
    let text = format!(
        "plugin `{name}` {version} is installed for `{typed}`{}",
        lacks(context, &inspection)
    );
    Ok(if renew {
        context.result(&[inspection], || text)
    } else {
        context.result(&inspection, || text)
    })
}

pub(super) async fn install(context: &Context, args: &InstallArgs) -> Result<u8> {
    let catalog = &context.local.catalog();
    let usage = |message: &str| Err(Error::new(ErrorKind::Usage, message));
    match is_cluster_file(&args.source) {
        true if args.digest.is_some() => {
            return usage("for a cluster file, the digest is that of `raylift.lock`");
        }
        true => return for_file(context, &args.source, args.consent, args.locked, false).await,
        false if args.locked => {
            return usage("`--locked` is for a cluster file; for a plugin, give `--digest`");
        }
        false => {}
    }
    let wanted = catalog.wanted_plugin(&args.source)?;
    let candidate = catalog
        .fetch_plugin(&wanted, &context.user.working_dir, args.digest.as_deref())
        .await?;
    let agree = |offer: &InstallPlan| {
        Ok::<_, Error>(!offer.is_installed() && ask(context, offer, args.consent, args.replace)?)
    };
    let service = context.service()?;
    let plan = service.plan_install(&candidate).await?;
    let (inspection, candidate) = (
        service.install_plugin(&candidate, agree(&plan)?).await?,
        plan,
    );
    let (name, version) = (&inspection.info.name, &inspection.info.version);
    Ok(context.result(&inspection, || {
        let how = match &candidate.replaces {
            _ if candidate.is_installed() => " already".to_owned(),
            Some(old) => format!(", in place of {}", old.version),
            None => format!("; a cluster file selects it with `provider: {{type: {name}}}`"),
        };
        format!(
            "plugin `{name}` {version} is installed{how}{}",
            lacks(context, &inspection)
        )
    }))
}

/// Returns what is installed afterwards, and says what was done.
async fn update_one(
    context: &Context,
    name: &str,
    consent: ConsentArgs,
) -> Result<(Inspection, String)> {
    let (catalog, before) = (
        &context.local.catalog(),
        context.local.catalog().inspect_plugin(name)?,
    );
    let had = format!("plugin `{}` {}", before.info.name, before.info.version);
    Ok(match catalog.fetch_update(name).await? {
        Some(candidate) if candidate.is_upgrade() => {
            let plan = context.local.plan_install(&candidate).await?;
            let after = context
                .local
                .install_now(&candidate, ask(context, &plan, consent, false)?)?;
            let said = format!(
                "{had} is updated to {}{}",
                if after.info.version == before.info.version {
                    "its new signatures"
                } else {
                    &after.info.version
                },
                lacks(context, &after)
            );
            (after, said)
        }
        Some(_) => (before, format!("{had} is the newest")),
        None if before.info.builtin => (
            before,
            format!("{had} is built in, and is updated with raylift"),
        ),
        None => (
            before,
            format!("{had} came from a file or a URL with a query, so there is nowhere to look"),
        ),
    })
}

pub(super) async fn update(context: &Context, args: &UpdateArgs) -> Result<u8> {
    context
        .require_no_server("`plugin update`")
        .map_err(|error| error.hint("`plugin install` sends the server a newer version"))?;
    let names = match &args.which {
        Some(file) if is_cluster_file(file) => {
            return for_file(context, file, args.consent, false, true).await;
        }
        Some(name) => vec![name.clone()],
        None => context
            .local
            .catalog()
            .plugins
            .list()?
            .into_iter()
            .flatten()
            .filter(|info| !info.builtin)
            .map(|info| info.name)
            .collect(),
    };
    let (mut installed, mut failure) = (Vec::new(), None);
    for name in &names {
        match update_one(context, name, args.consent)
            .await
            .map_err(|error| error.context(format!("cannot update `{name}`")))
        {
            Ok((inspection, said)) => {
                context.progress.note(said);
                installed.push(inspection);
            }
            Err(error) => drop(failure.replace(error).as_ref().map(crate::output::explain)),
        }
    }
    failure.map_or(Ok(()), Err)?;
    Ok(context.result(&installed, || {
        if names.is_empty() {
            "no plugin is installed".into()
        } else {
            String::new()
        }
    }))
}
