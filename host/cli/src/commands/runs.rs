//! `runs`: the records of what `run` has started.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::Subcommand;
use raylift_core::api::{Error, ErrorKind, Result, Run, RunCursor, RunState};
use raylift_core::text::span;
use raylift_runtime::{JobDownload, Runs};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::follow_run::{Follower, deliver, report, require_stored, warn_of_losses};
use super::{duration, unless_interrupted};
use crate::context::Context;
use crate::{output, render};

const CATCHES_UP_WITHIN: Duration = Duration::from_secs(15);
/// A watcher asks for the log only after it has seen the job.
const LOG_ARRIVES_WITHIN: Duration = Duration::from_secs(1);

/// List, follow and cancel runs, and fetch their results
#[derive(Subcommand)]
pub(crate) enum RunsCommand {
    /// List the runs, the oldest first
    List,
    /// Show a run's state, its cost and its attempts
    Status {
        /// The run's id
        id: String,
    },
    /// Print a run's output, of all its attempts
    Logs {
        /// The run's id
        id: String,
        /// Go on until the run ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Wait until a run has ended, and pass on its job's exit status
    Wait {
        /// The run's id
        id: String,
        /// Stop waiting after this long, such as 90 (seconds) or 5m; the run goes on
        #[arg(long, value_name = "TIME", value_parser = duration)]
        timeout: Option<Duration>,
    },
    /// End a run: stop its job, store its results, and remove its cluster
    Cancel {
        /// The run's id
        id: String,
        /// Do not wait for that
        #[arg(long)]
        no_wait: bool,
        /// Do not ask if its results are too large for the server, and so are lost with the cluster
        #[arg(long)]
        discard_results: bool,
    },
    /// Copy the files that `run --download` has stored
    Download {
        /// The run's id
        id: String,
        /// Only this path of the job's working directory; may be repeated
        #[arg(short, long, value_name = "PATH")]
        path: Vec<String>,
        /// The directory on this machine that stands for the working directory
        #[arg(long, value_name = "DIRECTORY", default_value = ".", value_hint = clap::ValueHint::DirPath)]
        to: String,
        /// Also replace files that you have changed on this machine
        #[arg(long)]
        overwrite: bool,
    },
    /// Delete a run's record, with its log, its stored files and any checkpoints on this machine
    Remove {
        /// The run's id
        id: String,
        /// Also for a run that is not over; any machines are left running
        #[arg(long)]
        forget: bool,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
}

async fn cancel(context: &Context, id: &str, no_wait: bool, mut discards: bool) -> Result<u8> {
    let runs = context.runs()?;
    let mut run = runs.run(id).await?;
    // The size of a running job's files is known only once it has been stopped.
    loop {
        if run.is_over_quota() {
            let question = format!(
                "The results of run `{id}` are only on its cluster. Remove it with any that you have not copied?"
            );
            context.require(discards, &question, "--discard-results")?;
            discards = true;
        }
        run = runs.cancel_run(id, discards).await?;
        if no_wait && run.active {
            if run.download.is_some() && !discards && context.server()?.is_some() {
                context.progress.note(format!(
                    "if its results are too large for the server, its cluster is kept for up to 12 hours; `{} runs cancel {id}` waits for the outcome",
                    context.program()
                ));
            }
            return Ok(context.result(&run, || format!("run `{id}` is told to end")));
        }
        let was_kept = run.kept_until.is_some();
        let must_ask = |run: &Run| run.is_over_quota() && !discards;
        run = until(context, id, |run| {
            !run.active || (run.state.is_final() && !was_kept) || must_ask(run)
        })
        .await?;
        if !must_ask(&run) {
            return Ok(context.result(&run, || render::run(&run)));
        }
    }
}

/// It reads no log, and tells of what the run waits for.
async fn until(context: &Context, id: &str, is_done: impl Fn(&Run) -> bool) -> Result<Run> {
    let (mut follower, mut told) = (Follower::new(context, id), String::new());
    follower.cursor = RunCursor {
        log: u64::MAX / 2,
        events: None,
    };
    let follow = follower.follow(
        |_, output| {
            let (run, state) = (&output.run, render::word(output.run.state));
            let now = format!(
                "run `{id}` is {state}{}",
                run.reason
                    .as_ref()
                    .map(|it| format!(": {it}"))
                    .unwrap_or_default()
            );
            if !run.state.is_final() && std::mem::replace(&mut told, now.clone()) != now {
                context.reporter.waiting(now);
            }
        },
        is_done,
    );
    let interrupted = || {
        Error::new(
            ErrorKind::Interrupted,
            format!("interrupted; run `{id}` goes on"),
        )
    };
    unless_interrupted(follow).await?.ok_or_else(interrupted)?
}

/// A run that had no watcher may have ended long ago, so its new one gets a moment to find out.
/// Returns whether there was such a run.
async fn catch_up(context: &Context, only: Option<&String>) -> Result<bool> {
    let (deadline, is_local) = (
        Instant::now() + CATCHES_UP_WITHIN,
        context.server()?.is_none(),
    );
    let is_asked_for = |run: &&Run| is_local && only.is_none_or(|only| *only == run.id);
    let resumed: Vec<_> = context.resumed_runs.iter().filter(is_asked_for).collect();
    for Run { id, checked, .. } in &resumed {
        let is_stale = |run: Run| {
            run.state == RunState::Running && run.checked == *checked && run.reason.is_none()
        };
        while context.local_runs.run(id).await.is_ok_and(is_stale) {
            if Instant::now() >= deadline {
                let message = format!(
                    "run `{id}` had no watcher until now, and its record has not caught up yet"
                );
                context.reporter.warn(
                    message,
                    Some(&format!(
                        "`{} runs wait {id}` waits for its end",
                        context.program()
                    )),
                );
                break;
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
    Ok(!resumed.is_empty())
}

async fn wait(context: &Context, id: &str, limit: Option<Duration>) -> Result<u8> {
    let limit = limit.unwrap_or(Duration::MAX);
    let late = |_| {
        Error::new(
            ErrorKind::Timeout,
            format!("run `{id}` has not ended within {}", span(limit)),
        )
    };
    let run = tokio::time::timeout(limit, until(context, id, |run| run.state.is_final()))
        .await
        .map_err(late)??;
    context.progress.finish();
    // A server's record cannot say where files belong on this machine.
    if let Some(download) = &run.download {
        let wanted = JobDownload::new(&download.paths, &download.to, false)?;
        let is_due = context.server()?.is_none() && !download.delivered;
        match deliver(context, &run, is_due.then_some(&wanted)).await {
            Err(error) if run.state == RunState::Succeeded => return Err(error),
            delivered => drop(context.reporter.tolerate(delivered)),
        }
    }
    let run = context.runs()?.run(id).await?;
    Ok(context
        .result(&run, || render::run(&run))
        .max(run.exit_status()))
}

async fn logs(context: &Context, id: &str, follows: bool) -> Result<u8> {
    let (mut follower, mut logs) = (Follower::new(context, id), context.spool());
    let run = follower.follow(
        |_, output| match context.json {
            true => {
                context
                    .progress
                    .pass_on_text("head", "stdout", &output.text);
                logs.push(&output.text);
            }
            false => _ = output::write(&output.text),
        },
        |run| !follows || run.state.is_final(),
    );
    render::incomplete_logs(&run.await?)
        .iter()
        .for_each(|note| context.reporter.warn(note, None));
    logs.check()?;
    Ok(context.result(&BTreeMap::from([("logs", logs)]), String::new))
}

pub(super) async fn run(context: &Context, command: RunsCommand) -> Result<u8> {
    let runs = context.runs()?;
    match &command {
        RunsCommand::List => drop(catch_up(context, None).await?),
        RunsCommand::Status { id } | RunsCommand::Download { id, .. } => {
            catch_up(context, Some(id)).await?;
        }
        RunsCommand::Logs { id, follow: false } if catch_up(context, Some(id)).await? => {
            sleep(LOG_ARRIVES_WITHIN).await;
        }
        _ => {}
    }
    match command {
        RunsCommand::List => {
            let all = runs.list_runs().await?;
            for run in all.iter().filter(|run| run.state == RunState::Running) {
                if let Some(reason) = run.reason.as_ref().filter(|_| !context.json) {
                    context
                        .reporter
                        .warn(format!("run `{}`: {reason}", run.id), None);
                }
            }
            Ok(context.result(&all, || {
                if all.is_empty() {
                    "there is no run".into()
                } else {
                    render::runs(&all)
                }
            }))
        }
        RunsCommand::Status { id } => {
            let run = runs.run(&id).await?;
            Ok(context.result(&run, || render::run(&run)))
        }
        RunsCommand::Logs { id, follow } => logs(context, &id, follow).await,
        RunsCommand::Wait { id, timeout } => wait(context, &id, timeout).await,
        RunsCommand::Cancel {
            id,
            no_wait,
            discard_results,
        } => cancel(context, &id, no_wait, discard_results).await,
        RunsCommand::Download {
            id,
            path,
            to,
            overwrite,
        } => {
            let download = runs.run(&id).await?.download;
            download.iter().for_each(|it| warn_of_losses(context, it));
            let downloaded = runs
                .download_run(&id, &JobDownload::new(&path, &to, overwrite)?)
                .await?;
            downloaded.require_all()?;
            if let Some(download) = runs.run(&id).await?.download {
                require_stored(&download)?;
            }
            Ok(context.result(&downloaded, || report(&downloaded)))
        }
        RunsCommand::Remove { id, forget, yes } => {
            let run = runs.run(&id).await;
            if forget || !run?.active {
                context.require(
                    yes,
                    &format!("Delete run `{id}`, with its log and its files?"),
                    "-y",
                )?;
            }
            runs.remove_run(&id, forget).await?;
            Ok(context.result(&json!({"id": id}), || format!("run `{id}` is deleted")))
        }
    }
}
