use std::sync::atomic::Ordering;

use clap::Args;
use raylift_core::api::{Result, Summary, UpRequest};
use raylift_core::plan::{ClusterState, Restart, Verb};
use raylift_core::shell::quote;
use raylift_core::text::count;
use raylift_runtime::{ClusterService, LocalCluster, Purpose};
use raylift_sys::lock;
use serde_json::json;

use super::{Naming, interruptible};
use crate::context::Context;
use crate::render;
use crate::timings::{self, Timings};

/// Create or update a cluster
///
/// A cluster that already matches its file is left alone. Otherwise each node takes the least
/// disruptive step that applies the edit.
#[derive(Args)]
pub(crate) struct UpArgs {
    /// A cluster file, its URL, or the name of a known cluster [default: three nodes on this machine]
    #[arg(value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    cluster: Option<String>,
    /// Do not ask before applying the plan
    #[arg(short, long)]
    yes: bool,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    naming: Naming,
    /// Use this minimum of workers in place of the file's
    #[arg(long, value_name = "N")]
    min_workers: Option<u32>,
    /// Use this maximum of workers in place of the file's
    #[arg(long, value_name = "N")]
    max_workers: Option<u32>,
    /// Return once the head and its autoscaler run, or once a managed platform has the request
    #[arg(long)]
    no_wait: bool,
    /// Leave a running Ray alone, and apply only what needs no restart
    #[arg(long, conflicts_with = "restart_only")]
    no_restart: bool,
    /// Restart Ray on every node, ending any jobs, and skip setup commands
    #[arg(long)]
    restart_only: bool,
    /// Run the setup commands again, even where they have not changed
    #[arg(long, conflicts_with = "restart_only")]
    rerun_setup: bool,
    /// Allow a change that ends running jobs
    #[arg(long)]
    interrupt_jobs: bool,
    /// Allow restarting a managed cluster that differs from its file
    #[arg(long, conflicts_with = "no_restart")]
    update: bool,
    /// Take over a cluster that another user made
    #[arg(long)]
    adopt: bool,
    /// Allow undoing a change that was applied from another machine
    #[arg(long)]
    overwrite: bool,
    /// Turn off Ray's usage reports
    #[arg(long)]
    disable_usage_stats: bool,
    /// Run commands in an interactive login shell with a terminal [default]
    #[arg(long, overrides_with = "use_normal_shells")]
    use_login_shells: bool,
    /// Run commands in a plain shell with no terminal
    #[arg(long)]
    use_normal_shells: bool,
    /// Send the commands' output only to the logs, even with -v
    #[arg(long)]
    redirect_command_output: bool,
    /// Show where the time went, also after a failure
    #[arg(long)]
    timings: bool,
    /// Mark a new cluster with this run id, and fail where it exists without it
    #[arg(long, hide = true)]
    made_for: Option<String>,
}

pub(super) async fn run(context: &Context, args: UpArgs) -> Result<u8> {
    *lock(&context.progress.timings) = args.timings.then(Timings::new);
    let mut open = args.naming.open(
        context,
        if args.dry_run {
            Purpose::DryRun
        } else {
            Purpose::Launch
        },
    );
    (open.overrides.min_workers, open.overrides.max_workers) = (args.min_workers, args.max_workers);
    open.confirm = context.confirm(args.yes);
    context
        .progress
        .plan_is_result
        .store(args.dry_run && !context.json, Ordering::Relaxed);
    context
        .progress
        .shows_output
        .fetch_and(!args.redirect_command_output, Ordering::Relaxed);
    let options = UpRequest {
        dry_run: args.dry_run,
        restart: match (args.no_restart, args.restart_only) {
            (true, _) => Restart::Never,
            (_, true) => Restart::Only,
            _ => Restart::AsNeeded,
        },
        rerun_setup: args.rerun_setup,
        adopt: args.adopt,
        interrupt_jobs: args.interrupt_jobs,
        update: args.update,
        overwrite: args.overwrite,
        normal_shells: args.use_normal_shells,
        disable_usage_stats: args.disable_usage_stats,
        no_wait: args.no_wait,
        made_for: args.made_for,
        ..UpRequest::default()
    };
    let confirm = context.confirm(args.yes);
    let launch = async {
        let cluster = super::open(context, args.cluster.as_deref(), open).await?;
        context.progress.time("looking and planning");
        interruptible(context, &*cluster, cluster.up(&options, confirm.as_ref()))
            .await
            .map(|summary| (cluster, summary))
    };
    let (outcome, spans) = (
        launch.await,
        lock(&context.progress.timings).take().map(Timings::finish),
    );
    if let Some(spans) = &spans {
        context.progress.finish();
        context.progress.note(timings::table(spans));
    }
    if let (Err(error), Some(spans)) = (&outcome, &spans) {
        return Ok(context.failure(error, &json!({"error": error, "timings": spans})));
    }
    let (cluster, summary) = outcome?;
    let mut document = json!(summary);
    spans
        .into_iter()
        .for_each(|spans| document["timings"] = json!(spans));
    let has_shell = !context.json && cluster.node_access().await.is_ok();
    Ok(context.result(&document, || {
        match (args.dry_run, summary.plan.is_empty()) {
            (true, true) => format!("cluster `{}` needs no change", summary.name),
            (true, false) => String::new(),
            (false, false)
                if summary
                    .plan
                    .iter()
                    .all(|line| line.action == Verb::SyncFiles) =>
            {
                let nodes = count(summary.plan.iter().map(|line| line.count).sum(), "node");
                format!(
                    "cluster `{}` is {}; copied the changed files to {nodes}",
                    summary.name,
                    render::state(summary.status.state)
                )
            }
            (false, _) => closing(context, (&*cluster, has_shell), &summary),
        }
    }))
}

pub(super) fn closing(
    context: &Context,
    (cluster, has_shell): (&dyn ClusterService, bool),
    summary: &Summary,
) -> String {
    let (program, name, status) = (context.program(), quote(&summary.name), &summary.status);
    let is_local = cluster.local().is_some_and(LocalCluster::is_local);
    let unchanged = if summary.changed {
        ""
    } else {
        ", and needed no change"
    };
    let nodes = count(
        status
            .nodes
            .iter()
            .filter(|node| node.state == raylift_core::plan::MachineState::Running)
            .count(),
        "node",
    );
    let mut text = format!(
        "cluster `{}` is {} with {nodes}{unchanged}\n",
        summary.name,
        render::state(status.state)
    );
    let mut links = render::links(status);
    if status.address.is_some() && status.dashboard.is_none() && !is_local {
        links.push(vec![
            "Dashboard".into(),
            format!("through a tunnel: {program} dashboard {name}"),
        ]);
    }
    if !links.is_empty() {
        text += &format!("\n{}", render::table("  ", &links));
    }
    if is_local && status.address.is_some() {
        text += &format!("\nConnect from Python:\n  eval \"$({program} env {name})\"\n");
        text += "  python3 -c 'import ray; ray.init(); print(ray.cluster_resources())'\n";
    }
    let next = [
        (status.state != ClusterState::Ready)
            .then(|| (format!("wait {name}"), "wait until it is ready")),
        Some((
            format!("job submit {name} --working-dir . -- python script.py"),
            "run a job",
        )),
        has_shell.then(|| (format!("attach {name}"), "open a shell on the head")),
        Some((format!("status {name}"), "see what is running")),
        Some((format!("down {name}"), "remove the cluster")),
    ];
    let row = |(command, what): (String, &str)| {
        vec![
            format!("{program} {command}"),
            console::style(format!("# {what}")).dim().to_string(),
        ]
    };
    let rows: Vec<_> = next.into_iter().flatten().map(row).collect();
    format!("{text}\nNext:\n{}", render::table("  ", &rows))
}
