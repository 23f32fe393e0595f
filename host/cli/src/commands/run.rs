use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use raylift_core::shell::quote;
use raylift_runtime::cluster::{Confirm, DownOptions, ProtectedWork, UpOptions};
use raylift_runtime::event::Event;
use raylift_runtime::ray::jobs::Job;
use raylift_runtime::ray::submission::Submission;
use raylift_runtime::{Error, ErrorKind, Result};
use serde_json::json;

use super::job::{JobArgs, follow, outcome};
use super::{ClusterArg, interruptible, unless_interrupted};
use crate::context::Context;
use crate::output;
use crate::target::Target;

/// Giving up removes the cluster with its job, so a lost connection is waited out for this long.
const OUTAGE: std::time::Duration = std::time::Duration::from_secs(3600);

/// Create a cluster, run one job on it, and remove it
///
/// The cluster is removed also after a failure or Ctrl-C. The exit status is the job's.
#[derive(Args)]
pub(crate) struct RunArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Do not ask before creating the cluster
    #[arg(short, long)]
    yes: bool,
    /// Return once the job is submitted, and leave the rest to the controller
    #[arg(short, long)]
    detach: bool,
    /// Run a job that fails again, up to this many times
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_retries: u32,
    #[command(flatten)]
    job: Box<JobArgs>,
}

async fn work(
    context: &Context,
    cluster: &Target,
    submission: &Submission,
    options: &UpOptions,
    detach: bool,
) -> Result<Job> {
    cluster.up(options).await?;
    context.progress.finish();
    let mut jobs = cluster.jobs().await?;
    let mut job = jobs.submit(submission).await?;
    jobs.patience = OUTAGE;
    if let Some(cluster) = cluster.here().filter(|_| detach) {
        return cluster.hand_over(submission).await.map(|()| job);
    }
    loop {
        context.progress.note(format!("job `{}` is submitted", job.id));
        let ended = follow(context, &jobs, &job.id).await?;
        context.progress.note(outcome(&ended));
        job = jobs.current_try(submission).await?;
        if job.id == ended.id {
            return Ok(ended);
        }
    }
}

pub(super) async fn run(context: &Context, args: RunArgs) -> Result<u8> {
    let submission = args.job.submission(context, args.max_retries).await?;
    let cluster = args.cluster.target_to_launch(context, args.yes).await?;
    if args.detach {
        context.require_no_server("`--detach`")?;
        cluster.here().map(|cluster| cluster.require_controller("`--detach`")).transpose()?;
    }
    let word = format!("{:016x}", fastrand::u64(..));
    cluster.require_made_for(&word).await?;
    // Nothing is made before the plan is agreed, so until then there is nothing of this run's to remove.
    let (agreed, ask) = (Arc::new(AtomicBool::new(false)), context.confirm(args.yes));
    let noted = agreed.clone();
    let confirm: Confirm = Arc::new(move |question| {
        ask.as_ref().map_or(Ok(true), |ask| ask(question)).inspect(|yes| {
            noted.fetch_or(*yes, Ordering::Relaxed);
        })
    });
    let options =
        UpOptions { made_for: Some(word.clone()), one_job: true, confirm: Some(confirm), ..UpOptions::default() };
    let job = unless_interrupted(work(context, &cluster, &submission, &options, args.detach)).await?;
    let job = job.unwrap_or_else(|| Err(Error::new(ErrorKind::Interrupted, "interrupted")));
    if let (Ok(job), true) = (&job, args.detach) {
        let (program, name) = (context.program(), quote(cluster.name()));
        return Ok(context.result(&json!({"name": cluster.name(), "job": job, "removed": false}), || {
            let how = format!(
                "until then, `{program} job logs -f {name} {}` shows its output; afterwards nothing does",
                job.id
            );
            format!("job `{}` is submitted, and the controller removes the cluster when it ends\n{how}", job.id)
        }));
    }
    let is_anothers =
        async || cluster.require_made_for(&word).await.is_err_and(|error| error.kind == ErrorKind::Conflict);
    if !agreed.load(Ordering::Relaxed) || is_anothers().await {
        return job.map(|job| job.exit_status());
    }
    context.progress.finish();
    let down = DownOptions {
        spare: ProtectedWork::WorkOtherThan(submission.entrypoint().to_owned()),
        ..DownOptions::default()
    };
    let removal = interruptible(context, &cluster, cluster.down(&down)).await;
    context.progress.finish();
    match &removal {
        Ok(_) => context.progress.note(format!("cluster `{}` is removed", cluster.name())),
        Err(error) if error.kind == ErrorKind::Conflict => {
            context.launcher.emit(Event::Warning { message: error.message.clone(), hint: error.hint.clone() });
        }
        Err(error) => {
            job.as_ref().err().map(output::explain);
            return Err(error.clone());
        }
    }
    let job = job.map_err(|mut error| {
        // What `up` said of the nodes that it left no longer holds.
        let hints: Vec<_> =
            error.hint.iter().flat_map(|hint| hint.lines()).filter(|line| !line.contains(" left running: ")).collect();
        error.hint = Some(hints.join("\n")).filter(|hint| !hint.is_empty());
        error
    })?;
    context.result(&json!({"name": cluster.name(), "job": job, "removed": removal.is_ok()}), String::new);
    Ok(job.exit_status())
}
