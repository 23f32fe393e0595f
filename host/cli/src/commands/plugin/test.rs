use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use console::style;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;
use raylift_core::text::{count, quoted};
use raylift_runtime::conformance::{
    Finding, MACHINES, RuleVerdict, Suite, leftovers, remove_leftovers,
};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::build::Project;
use super::show;
use crate::commands::unless_interrupted;
use crate::context::Context;
use crate::output;

/// Check a plugin against the rules of the interface, with real machines
///
/// It creates a few machines under names of its own, and removes them also after a failure or Ctrl-C.
#[derive(Args)]
pub(crate) struct TestArgs {
    /// A cluster file that says where to make the machines [default: the project's cluster.yaml]
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: Option<String>,
    /// The component to test [default: the project here, newly built, or else the file's provider]
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    plugin: Option<PathBuf>,
    /// Grant a component that is not installed what it asks for, for this run
    #[arg(long)]
    grant: bool,
    /// Do not ask before creating machines
    #[arg(short, long)]
    yes: bool,
    /// Test nothing, and remove what earlier tests of this plugin have left
    #[arg(long)]
    clean_up: bool,
}

/// Only a Ctrl-C that comes later ends it, since `timeout` and some shells send their signal twice.
async fn unless_interrupted_again<T>(work: impl Future<Output = T>) -> Result<Option<T>> {
    let _ignored = signal(SignalKind::terminate())?;
    let again = async {
        let mut first = signal(SignalKind::interrupt())?;
        let _ = tokio::time::timeout(Duration::from_secs(1), async {
            while first.recv().await.is_some() {}
        })
        .await;
        first.recv().await;
        Ok(None)
    };
    tokio::select! {
        outcome = work => Ok(Some(outcome)),
        interrupted = again => interrupted,
    }
}

async fn clean_up(
    context: &Context,
    file: Option<&Path>,
    plugin: Option<&str>,
    remedy: &str,
) -> Result<u8> {
    let names = leftovers(&context.local, plugin)?;
    let finding = remove_leftovers(&context.local, file, plugin, remedy).await?;
    let is_clean = finding.verdict == RuleVerdict::Passed;
    context.result(
        &json!({"clusters": names, "passed": is_clean, "rules": [finding]}),
        || match &names[..] {
            [] => "no test has left anything".into(),
            _ if is_clean => format!("removed {}", quoted(&names)),
            _ => line(&finding),
        },
    );
    Ok((!is_clean).into())
}

fn line(finding: &Finding) -> String {
    let mark = match finding.verdict {
        RuleVerdict::Passed => style("passed ").green(),
        RuleVerdict::Failed => style("FAILED ").red().bold(),
        RuleVerdict::Blocked => style("BLOCKED").yellow().bold(),
        RuleVerdict::Skipped => style("skipped").dim(),
    };
    let detail = finding.message.iter().flat_map(|message| message.lines());
    match finding.verdict {
        RuleVerdict::Skipped => format!(
            "  {mark}  {:<18} {}",
            finding.rule,
            detail.collect::<String>()
        ),
        _ => format!(
            "  {mark}  {:<18} {}{}",
            finding.rule,
            finding.requirement,
            detail
                .map(|line| format!("\n{:30}{line}", ""))
                .collect::<String>()
        ),
    }
}

pub(super) async fn run(context: &Context, args: TestArgs) -> Result<u8> {
    let catalog = &context.local.catalog();
    let project = if (args.file.is_some() || args.clean_up) && args.plugin.is_some() {
        None
    } else {
        Project::find(context)?
    };
    let typed_file = args
        .file
        .as_ref()
        .map(|file| context.user.working_dir.join(file));
    let file = args.file.or_else(|| {
        Some(
            project
                .as_ref()?
                .directory
                .join("cluster.yaml")
                .display()
                .to_string(),
        )
    });
    let missing = || {
        Error::new(
            ErrorKind::Usage,
            "give a cluster file, which says where to make the machines",
        )
    };
    let source = (!args.clean_up)
        .then(|| context.local.source(&file.ok_or_else(missing)?))
        .transpose()?;
    let component = match (args.plugin, &project) {
        (None, Some(project)) => Some(project.build(context, None)?),
        (given, _) => given,
    };
    let of_component = component.as_ref().map(|path| {
        format!(
            " --plugin {} --grant",
            quote(&context.user.working_dir.join(path).to_string_lossy())
        )
    });
    let remedy = format!(
        "{} plugin test --clean-up{}",
        context.program(),
        of_component.unwrap_or_default()
    );
    let candidate = component.map(|path| catalog.candidate(&path)).transpose()?;
    if let Some(candidate) = &candidate {
        context.progress.note(show::request(candidate));
        context.require(args.grant, "Grant this for the test?", "--grant")?;
        catalog.try_plugin(candidate)?;
    }
    let Some(source) = source else {
        let name = candidate
            .as_ref()
            .map(|candidate| &*candidate.inspection.info.name);
        return clean_up(context, typed_file.as_deref(), name, &remedy).await;
    };
    let suite = Suite::new(&context.local, source, remedy.clone()).await?;
    if let names @ [_, ..] = &leftovers(&context.local, Some(&suite.provider))?[..] {
        let message = format!("an earlier test has not removed {}", quoted(names));
        context
            .reporter
            .warn(message, Some(&format!("run: {remedy}")));
    }
    if let Some(name) = candidate
        .map(|candidate| candidate.offer.inspection.info.name)
        .filter(|name| *name != suite.provider)
    {
        return Err(Error::new(
            ErrorKind::Usage,
            format!(
                "the cluster file is for `{}`, and the plugin is `{name}`",
                suite.provider
            ),
        ));
    }
    let [first, second] = &suite.names;
    let (what, names) = match suite.is_managed {
        true => (
            "one cluster as the file describes it".to_owned(),
            format!("`{first}`"),
        ),
        false => (
            format!("up to {MACHINES} machines at a time"),
            format!("`{first}` and `{second}`"),
        ),
    };
    context.progress.note(format!(
        "This creates {what}, which may be billed, and then removes what it made.\n  where: {}\n  named: {names}; if this is killed, run: {remedy}\n",
        suite.location
    ));
    context.require(args.yes, "Go on?", "-y")?;

    let mut findings = Vec::new();
    let mut note = |finding: Finding| {
        if !context.json {
            context.progress.suspend(|| output::out(line(&finding)));
        }
        findings.push(finding);
    };
    let interrupted = unless_interrupted(suite.check(&mut note)).await?.is_none();
    if interrupted {
        context.progress.note("interrupted; removing the machines");
    }
    let left = || {
        Error::new(
            ErrorKind::Interrupted,
            format!("interrupted; the clusters `{first}` and `{second}` may still have machines"),
        )
        .hint(format!("run: {remedy}"))
    };
    note(
        unless_interrupted_again(suite.clean_up())
            .await?
            .ok_or_else(left)?,
    );

    let with = |verdict| -> Vec<_> {
        findings
            .iter()
            .filter(|finding| finding.verdict == verdict)
            .map(|finding| finding.rule)
            .collect()
    };
    let [passed, failed, blocked, skipped] = [
        RuleVerdict::Passed,
        RuleVerdict::Failed,
        RuleVerdict::Blocked,
        RuleVerdict::Skipped,
    ]
    .map(with);
    let (name, is_sound) = (&suite.provider, failed.is_empty() && blocked.is_empty());
    context.result(
        &json!({"plugin": name, "passed": is_sound && !interrupted, "rules": findings}),
        || match () {
            () if !failed.is_empty() => format!("\nplugin `{name}` breaks {}", quoted(failed)),
            () if !blocked.is_empty() => {
                format!(
                    "\nplugin `{name}` is not fully tested: the platform's refusal blocks {}",
                    quoted(blocked)
                )
            }
            () if interrupted => String::new(),
            () if skipped.is_empty() => {
                format!("\nplugin `{name}` passes {}", count(passed.len(), "rule"))
            }
            () => format!(
                "\nplugin `{name}` passes {}, and skips {}",
                count(passed.len(), "rule"),
                quoted(skipped)
            ),
        },
    );
    Ok(if interrupted {
        output::INTERRUPTED
    } else {
        (!is_sound).into()
    })
}
