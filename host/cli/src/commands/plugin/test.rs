use std::path::PathBuf;

use clap::Args;
use console::style;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::{count, quoted};
use raylift_runtime::conformance::{Finding, MACHINES, RuleVerdict, Suite};
use serde_json::json;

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
    let project = if args.file.is_some() && args.plugin.is_some() {
        None
    } else {
        Project::find(context)?
    };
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
    let source = context.local.source(&file.ok_or_else(missing)?)?;
    let component = match (args.plugin, &project) {
        (None, Some(project)) => Some(project.build(context, None)?),
        (given, _) => given,
    };
    let candidate = component.map(|path| catalog.candidate(&path)).transpose()?;
    if let Some(candidate) = &candidate {
        context.progress.note(show::request(candidate));
        context.require(args.grant, "Grant this for the test?", "--grant")?;
        catalog.try_plugin(candidate)?;
    }
    let suite = Suite::new(&context.local, source).await?;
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
        "This creates {what}, which may be billed, and then removes what it made.\n  where: {}\n  named: {names}; if this is killed, run `down FILE -n NAME`\n",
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
    };
    note(
        unless_interrupted(suite.clean_up())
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
