//! `run`. On this machine the command is the run's watcher for as long as it lasts.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use clap::Args;
use raylift_core::api::{Error, ErrorKind, Event, Result, Run, RunOptions, RunState};
use raylift_core::shell::quote;
use raylift_runtime::{ClusterSource, JobDownload, NewRun, OpenOptions, Purpose, WatchUntil};
use raylift_sys::{Reporter, lock};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::follow_run::{Follower, deliver};
use super::job::{JobArgs, show_output};
use super::{ClusterArg, duration, failures, source, unless_ended, unless_interrupted};
use crate::context::Context;
use crate::render;

/// Create a cluster, run one job on it, and remove it
///
/// Lost machines are replaced, and the outcome and the log are kept: see `raylift runs`. Ctrl-C cancels the run.
/// The exit status is the job's.
#[derive(Args)]
pub(crate) struct RunArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Do not ask before creating the cluster
    #[arg(short, long)]
    yes: bool,
    /// Show the plan, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once the job is submitted, or has to wait for capacity
    #[arg(short, long)]
    detach: bool,
    /// Another cluster file, for when the ones before it have no capacity; may be repeated
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    fallback: Vec<String>,
    /// Try the files in the order of their hourly prices
    #[arg(long, requires = "fallback")]
    cheapest: bool,
    /// Retry a failing program up to this many times
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_retries: u32,
    /// Run the job again after machines are lost, up to this many times
    #[arg(long, value_name = "N", default_value_t = RunOptions::default().max_recoveries)]
    max_recoveries: u32,
    /// End the whole run after this long, such as 90 (seconds) or 12h
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// Give up when no file has had capacity for this long
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "1h")]
    capacity_timeout: Duration,
    /// Go on to the next file when a cluster has been queued for this long
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "30m")]
    queue_timeout: Duration,
    /// Leave the cluster of a failed run up for this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    keep_on_failure: Option<Duration>,
    /// Keep checkpoints in this s3:// or gs:// bucket, and also the results while this machine is off
    #[arg(long, value_name = "URL")]
    bucket: Option<String>,
    /// The directory on the nodes, or the URL, under which the run gets its RAYLIFT_CHECKPOINT_DIR
    #[arg(long, value_name = "PLACE")]
    checkpoints: Option<String>,
    /// Let a cloud cluster remove itself with its results if the job ends while this machine is off
    #[arg(long, conflicts_with = "bucket")]
    discard_results: bool,
    /// Keep Ray from reporting usage statistics
    #[arg(long)]
    disable_usage_stats: bool,
    #[command(flatten)]
    job: Box<JobArgs>,
}

impl RunArgs {
    fn options(&self, context: &Context, download: Option<&JobDownload>) -> RunOptions {
        let seconds = |time: Duration| time.as_secs_f64().ceil() as u32;
        let to = download.map(|it| context.user.resolve(&it.directory).display().to_string());
        RunOptions {
            max_retries: self.max_retries,
            max_recoveries: self.max_recoveries,
            timeout_s: self.timeout.map(seconds),
            capacity_timeout_s: seconds(self.capacity_timeout),
            queue_timeout_s: seconds(self.queue_timeout),
            keep_on_failure_s: self.keep_on_failure.map_or(0, seconds),
            cheapest: self.cheapest,
            detach: self.detach,
            bucket: self.bucket.clone(),
            checkpoints: self.checkpoints.clone(),
            discard_results: self.discard_results,
            disable_usage_stats: self.disable_usage_stats,
            download: download.map(|it| it.paths.clone()).unwrap_or_default(),
            download_to: to.unwrap_or_default(),
        }
    }

    async fn new_run(&self, context: &Context, download: Option<&JobDownload>) -> Result<NewRun> {
        let purpose = if self.dry_run {
            Purpose::DryRun
        } else {
            Purpose::Launch
        };
        let cluster = |typed: &String| {
            Ok((
                source(context, typed)?,
                self.cluster.naming.open(context, purpose),
            ))
        };
        Ok(NewRun {
            id: None,
            submission: self.job.submission(context).await?,
            clusters: [&self.cluster.cluster]
                .into_iter()
                .chain(&self.fallback)
                .map(cluster)
                .collect::<Result<_>>()?,
            options: self.options(context, download),
            dry_run: self.dry_run,
            uploads: Vec::new(),
        })
    }
}

/// Shows a watcher's events, but not what the plan has said already.
fn without_repeats(context: &Context) -> Reporter {
    let shown = lock(&context.progress.shown).take().unwrap_or_default();
    let shown: Vec<_> = shown.iter().map(|event| json!(event)).collect();
    let progress = context.progress.clone();
    Reporter::new(Box::new(move |event| match event {
        Event::Plan(_) => {}
        Event::Note { .. } | Event::Warning { .. } if shown.contains(&json!(event)) => {}
        event => progress.show(event),
    }))
}

async fn warn_of_failing_workers(context: &Context, id: &str) -> Infallible {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let open = async {
            let run = context.runs()?.run(id).await?;
            let (source, options) = (ClusterSource::Name(run.name), OpenOptions::default());
            match run.state {
                RunState::Running => context.service()?.open(&source, &options).await.map(Some),
                _ => Ok(None),
            }
        };
        if let Ok(Some(cluster)) = open.await {
            return failures::watch(context, &*cluster).await;
        }
    }
}

/// Returns the run once it has ended, or with `detach` once it can go on alone.
async fn attend(
    context: &Context,
    id: &str,
    detach: bool,
    is_cancelled: &AtomicBool,
) -> Result<Run> {
    let (reporter, is_watching) = (
        without_repeats(context),
        AtomicBool::new(context.server()?.is_none()),
    );
    let watch = async {
        if is_watching.load(Ordering::Relaxed) {
            let until = if detach {
                WatchUntil::Submitted
            } else {
                WatchUntil::Ended
            };
            context.reporter.tolerate(
                context
                    .local_runs
                    .watch_run(id, reporter.clone(), until)
                    .await,
            );
            is_watching.store(false, Ordering::Relaxed);
        }
        std::future::pending::<Infallible>().await
    };
    let can_go_on = |run: &Run| {
        let is_waiting = run.state == RunState::Pending
            && run.attempts.last().is_some_and(|it| it.outcome.is_some());
        (run.job.is_some() || is_waiting)
            && !is_watching.load(Ordering::Relaxed)
            && !is_cancelled.load(Ordering::Relaxed)
    };
    let (mut follower, mut reason) = (Follower::new(context, id), None);
    follower.cursor.events = Some(0);
    let follow = follower.follow(
        |follower, output| {
            output
                .events
                .iter()
                .for_each(|event| reporter.emit(event.clone()));
            if !detach || output.run.job.is_none() {
                follower.tell(&output.run, output.text.is_empty());
            }
            match (detach, context.quiet_failure) {
                (true, _) => {}
                // The program that reads the events shows all there is to show.
                (_, true) => context
                    .progress
                    .pass_on_text("head", "stdout", &output.text),
                _ => show_output(context, &output.text),
            }
            let now = output
                .run
                .reason
                .clone()
                .filter(|_| !output.run.state.is_final());
            if let Some(now) = now.filter(|now| reason.replace(now.clone()).as_ref() != Some(now)) {
                context.reporter.waiting(now);
            }
        },
        |run| run.state.is_final() || (detach && can_go_on(run)),
    );
    tokio::select! {
        biased;
        never = Box::pin(watch) => match never {},
        run = follow => run,
        never = Box::pin(warn_of_failing_workers(context, id)) => match never {},
    }
}

/// The first Ctrl-C cancels the run. A second one, or a signal to end, leaves it to go on without this command.
async fn until_left(context: &Context, id: &str, is_cancelled: &AtomicBool) -> Result<()> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let cancel = async {
        interrupts.recv().await;
        context.runs()?.cancel_run(id, false).await?;
        is_cancelled.store(true, Ordering::Relaxed);
        context
            .progress
            .note("cancelling the run; with another Ctrl-C, that goes on in the background");
        let every = Duration::from_secs(1);
        while tokio::time::timeout(every, interrupts.recv())
            .await
            .is_err()
        {
            let runs = context.runs()?;
            if runs.run(id).await.is_ok_and(|run| run.is_over_quota()) {
                // The refusal says how to save the results.
                runs.cancel_run(id, false).await?;
            }
        }
        Ok(())
    };
    unless_ended(cancel).await?.unwrap_or(Ok(()))
}

fn tell_of_cluster(context: &Context, run: &Run) -> Result<()> {
    let (program, name, id) = (context.program(), quote(&run.name), &run.id);
    match run.kept_until {
        Some(until) => context.progress.note(format!(
            "cluster `{}` is kept until {}; `{program} runs cancel {id}` removes it sooner",
            run.name,
            render::timestamp(until)
        )),
        None if run.removed && render::has_failed_to_launch(run) => {
            context.progress.note("the run has left no machines")
        }
        None if run.removed => context
            .progress
            .note(format!("cluster `{}` is removed", run.name)),
        None if run.active => {
            let error = Error::new(
                ErrorKind::Transient,
                format!("cluster `{}` cannot be removed just now", run.name),
            );
            return Err(error.may_be_running().hint(format!(
                "raylift keeps trying, and `{program} down {name}` shows the cause"
            )));
        }
        None => {}
    }
    Ok(())
}

/// Fails where the run has ended for another reason than the job's own exit, or has left something undone.
async fn finish(context: &Context, run: &Run, download: Option<&JobDownload>) -> Result<()> {
    let delivered = deliver(context, run, download).await;
    let removed = tell_of_cluster(context, run);
    let (problems, mut errors) = ([delivered, removed], Vec::from_iter(run.failure.clone()));
    match problems {
        // The job's own failure is the one to report.
        [Err(error), removed] if run.state != RunState::Succeeded => {
            context.reporter.warn(&error.message, error.hint.as_deref());
            errors.extend(removed.err());
        }
        problems => errors.extend(problems.into_iter().filter_map(Result::err)),
    }
    let last = errors.pop();
    errors
        .iter()
        .for_each(|error| _ = crate::output::explain(error));
    last.map_or(Ok(()), Err)
}

pub(super) async fn run(context: &Context, args: RunArgs) -> Result<u8> {
    let interrupted = |message: String| Error::new(ErrorKind::Interrupted, message);
    let (download, confirm) = (args.job.download(context)?, context.confirm(args.yes));
    context
        .progress
        .plan_is_result
        .store(args.dry_run && !context.json, Ordering::Relaxed);
    *lock(&context.progress.shown) = Some(Vec::new());
    let start = async {
        context
            .runs()?
            .start_run(
                args.new_run(context, download.as_ref()).await?,
                confirm.as_ref(),
            )
            .await
    };
    let Some(Run { id, .. }) = unless_interrupted(start)
        .await?
        .ok_or_else(|| interrupted("interrupted".into()))??
    else {
        let mut plans = lock(&context.progress.shown).take().unwrap_or_default();
        plans.retain(|event| matches!(event, Event::Plan(_)));
        return Ok(context.result(&json!({"plans": plans}), String::new));
    };
    context.progress.note(format!("run `{id}` has begun"));
    context.progress.pass_on(&json!({"event": "run", "id": id}));
    let (program, is_cancelled) = (context.program(), AtomicBool::new(false));
    let attended = tokio::select! {
        biased;
        left = until_left(context, &id, &is_cancelled) => left.map(|()| None),
        run = Box::pin(attend(context, &id, args.detach, &is_cancelled)) => run.map(Some),
    };
    context.progress.finish();
    if context.server()?.is_none() {
        context.local_runs.start_watcher(&id).await?;
    }
    let how = format!(
        "`{program} runs logs -f {id}` follows it, and `{program} runs cancel {id}` ends it"
    );
    let run = match attended.map_err(|error| error.also_hint(&format!("the run goes on; {how}")))? {
        Some(run) if run.state.is_final() => run,
        Some(run) => {
            let job = run
                .attempts
                .iter()
                .rev()
                .find_map(|attempt| attempt.job.as_ref());
            let what = job.map_or("it waits for capacity".into(), |job| {
                format!("job `{job}` is submitted")
            });
            return Ok(context.result(&run, || {
                format!("run `{id}` goes on in the background: {what}\n{how}")
            }));
        }
        None if is_cancelled.into_inner() => {
            return Err(interrupted(format!(
                "interrupted; run `{id}` is being cancelled"
            )));
        }
        None => return Err(interrupted(format!("interrupted; run `{id}` goes on")).hint(how)),
    };
    let mut outcome = finish(context, &run, download.as_ref()).await;
    if is_cancelled.into_inner() && run.state == RunState::Cancelled {
        outcome = outcome.and(Err(interrupted("interrupted".into())));
    }
    let mut document = json!(run);
    Ok(match outcome {
        Ok(()) if args.detach && run.job.is_some() => {
            context.result(&document, || render::run(&run))
        }
        Ok(()) => context
            .result(&document, String::new)
            .max(run.exit_status()),
        Err(error) => {
            document["error"] = json!(error);
            context.failure(&error, &document)
        }
    })
}
