use clap::Args;
use raylift_core::api::{Error, ErrorKind, Event, Result};
use raylift_core::shell::quote;
use raylift_runtime::workflows::{JobProgress, OneJob};
use serde_json::json;

use super::job::{JobArgs, outcome, show_output};
use super::{ClusterArg, failures, interruptible, job_files, unless_interrupted};
use crate::context::Context;
use crate::output;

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
    #[arg(short, long, conflicts_with = "download")]
    detach: bool,
    /// Run a job that fails again, up to this many times
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_retries: u32,
    #[command(flatten)]
    job: Box<JobArgs>,
}

pub(super) async fn run(context: &Context, args: RunArgs) -> Result<u8> {
    let submission = args.job.submission(context, args.max_retries).await?;
    let cluster = args.cluster.open_to_launch(context, args.yes).await?;
    if args.detach {
        context.require_no_server("`--detach`")?;
        cluster
            .local()
            .map(|cluster| cluster.require_controller("`--detach`"))
            .transpose()?;
    }
    let download = args.job.download(context)?;
    if download.is_some() {
        job_files::node_access(&*cluster, "--download")?;
    }
    let one_job = OneJob::new(&*cluster, submission).await?;
    let ready = tokio::sync::Notify::new();
    let report = |progress: JobProgress<'_>| match progress {
        JobProgress::ClusterReady => {
            context.progress.finish();
            ready.notify_one();
        }
        JobProgress::Submitted(job) => context
            .progress
            .note(format!("job `{}` is submitted", job.id)),
        JobProgress::Output(text) => show_output(context, text),
        JobProgress::Ended(job) => context.progress.note(outcome(job)),
    };
    let work = async {
        tokio::select! {
            job = one_job.run(context.confirm(args.yes), args.detach, report) => job,
            never = async { ready.notified().await; failures::watch(context, &*cluster).await } => match never {},
        }
    };
    let job = unless_interrupted(work).await?;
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
    if !one_job.owns_cluster().await {
        return job.map(|job| job.exit_status());
    }
    if let (Ok(job), Some(wanted)) = (&job, &download) {
        // Removing the cluster after a failed download, or one with a mistyped path, would lose the results.
        let fetched = job_files::fetch(context, &*cluster, job, wanted).await;
        match fetched.map(|downloaded| downloaded.require_found(job)) {
            Ok(Ok(())) => {}
            Ok(Err(missing)) if job.exit_status() != 0 => {
                context.reporter.warn(&missing.message, None)
            }
            Ok(Err(error)) | Err(error) => {
                let (program, name) = (context.program(), quote(cluster.name()));
                return Err(error.also_hint(&format!(
                    "the cluster stays until its autostop, or until `{program} down {name}`"
                )));
            }
        }
    }
    context.progress.finish();
    let removal = interruptible(context, &*cluster, one_job.remove_cluster()).await;
    context.progress.finish();
    match &removal {
        Ok(_) => context
            .progress
            .note(format!("cluster `{}` is removed", cluster.name())),
        Err(error) if error.kind == ErrorKind::Conflict => {
            context.reporter.emit(Event::Warning {
                message: error.message.clone(),
                hint: error.hint.clone(),
            });
        }
        Err(error) => {
            job.as_ref().err().map(output::explain);
            return Err(error.clone());
        }
    }
    let job = job?;
    context.result(
        &json!({"name": cluster.name(), "job": job, "removed": removal.is_ok()}),
        String::new,
    );
    Ok(job.exit_status())
}
