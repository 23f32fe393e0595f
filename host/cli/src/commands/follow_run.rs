//! Following a run's record and its log, whoever watches it.

use std::time::Duration;

use raylift_core::api::{
    AttemptOutcome, Error, ErrorKind, Result, Run, RunCursor, RunDownload, RunOutput, RunState,
};
use raylift_core::text::quoted;
use raylift_remote::node::transfer::Downloaded;
use raylift_runtime::JobDownload;
use tokio::time::{Instant, sleep};

use super::rsync;
use crate::context::Context;

/// How often it makes sure that a run on this machine still has a watcher.
const CHECK_WATCHER_EVERY: Duration = Duration::from_secs(5);

pub(super) struct Follower<'a> {
    context: &'a Context,
    id: &'a str,
    pub(super) cursor: RunCursor,
    /// What has been said of the run.
    told: std::collections::HashSet<String>,
}

impl<'a> Follower<'a> {
    pub(super) fn new(context: &'a Context, id: &'a str) -> Self {
        Self {
            context,
            id,
            cursor: RunCursor::default(),
            told: Default::default(),
        }
    }

    fn tell_once(&mut self, text: String) {
        if self.told.insert(text.clone()) {
            self.context.progress.finish();
            self.context.progress.note(text);
        }
    }

    /// Says what is new of the run's attempts. A job's end is told once its log has been shown.
    pub(super) fn tell(&mut self, run: &Run, has_shown_log: bool) {
        for (index, attempt) in run.attempts.iter().enumerate() {
            attempt
                .job
                .iter()
                .for_each(|job| self.tell_once(format!("job `{job}` is submitted")));
            let is_last = index + 1 == run.attempts.len();
            let is_told = has_shown_log
                && (attempt.log_is_complete || !is_last || run.state != RunState::Running);
            // The error that ends the run is reported in full at the end.
            let is_failure = attempt.job.is_none()
                && is_last
                && !(run.state == RunState::Pending || run.state == RunState::Recovering);
            match (&attempt.reason, attempt.outcome) {
                _ if !is_told || is_failure => {}
                (Some(why), Some(AttemptOutcome::Succeeded | AttemptOutcome::Failed)) => {
                    self.tell_once(why.clone())
                }
                (
                    Some(_),
                    Some(
                        AttemptOutcome::LaunchFailed
                        | AttemptOutcome::LimitReached
                        | AttemptOutcome::Unknown,
                    ),
                ) => {}
                (Some(why), Some(AttemptOutcome::Cancelled)) => self.tell_once(why.clone()),
                (Some(why), _) => {
                    let why = why.lines().next().unwrap_or_default();
                    self.tell_once(format!(
                        "attempt {} with `{}` has ended: {why}",
                        index + 1,
                        attempt.file
                    ));
                }
                (None, _) => {}
            }
        }
    }

    /// Passes on each part of the output, until `is_done` says so of a run whose log has been read to its end.
    pub(super) async fn follow(
        &mut self,
        mut on_output: impl FnMut(&mut Self, &RunOutput),
        is_done: impl Fn(&Run) -> bool,
    ) -> Result<Run> {
        let (context, is_local) = (self.context, self.context.server()?.is_none());
        let (mut checked, mut is_silent, mut has_answered) = (Instant::now(), false, false);
        loop {
            match context.runs()?.run_output(self.id, self.cursor).await {
                Ok(output) => {
                    (self.cursor, is_silent, has_answered) = (output.next, false, true);
                    on_output(self, &output);
                    if !output.text.is_empty() {
                        tokio::task::yield_now().await;
                        continue;
                    } else if is_done(&output.run) {
                        return Ok(output.run);
                    }
                }
                // A server that restarts goes on with its runs.
                Err(error) if error.is_retryable() && has_answered => {
                    if !std::mem::replace(&mut is_silent, true) {
                        context
                            .reporter
                            .warn(format!("{error}; trying again"), None);
                    }
                }
                Err(error) => return Err(error),
            }
            if is_local && checked.elapsed() >= CHECK_WATCHER_EVERY {
                context.local_runs.start_watcher(self.id).await?;
                checked = Instant::now();
            }
            sleep(Duration::from_millis(if is_local { 100 } else { 500 })).await;
        }
    }
}

pub(super) fn report(downloaded: &Downloaded) -> String {
    match downloaded.copied.len() + downloaded.skipped.len() {
        0 => "no file of the job's is new to this machine".to_owned(),
        _ => rsync::report(downloaded),
    }
}

async fn copy(context: &Context, run: &Run, wanted: &JobDownload) -> Result<()> {
    let again = format!(
        "{} runs download {} {}",
        context.program(),
        run.id,
        wanted.flags()
    );
    let downloaded = context.runs()?.download_run(&run.id, wanted).await;
    let downloaded =
        downloaded.map_err(|error| error.also_hint(&format!("`{again}` tries again")))?;
    downloaded
        .require_all()
        .map_err(|error| error.hint(format!("`{again} --overwrite` replaces your version")))?;
    context.progress.note(report(&downloaded).trim_end());
    Ok(())
}

/// Copies the paths of `--download` to where they are `wanted`. Even without that, it fails where the record lacks
/// some of them.
pub(super) async fn deliver(
    context: &Context,
    run: &Run,
    wanted: Option<&JobDownload>,
) -> Result<()> {
    let has_succeeded = run.state == RunState::Succeeded;
    let Some(download) = run
        .download
        .as_ref()
        .filter(|it| it.stored || has_succeeded)
    else {
        return Ok(());
    };
    warn_of_losses(context, download);
    if let Some(wanted) = wanted.filter(|_| download.stored) {
        copy(context, run, wanted).await?;
    }
    require_stored(download)?;
    if download.missing.is_empty() {
        return Ok(());
    }
    let missing = quoted(&download.missing);
    let message = format!("the job wrote nothing at {missing} on any node");
    let error = Error::new(ErrorKind::NotFound, message);
    let all = format!("{} runs download {}", context.program(), run.id);
    Err(match has_succeeded {
        true => error.hint(format!(
            "a path is not a pattern; `{all}` copies all that the job wrote in its `--working-dir`"
        )),
        false => error,
    })
}

pub(super) fn warn_of_losses(context: &Context, download: &RunDownload) {
    for loss in &download.lost {
        context.reporter.warn(loss, None);
    }
}

/// Fails where some of the job's files are known not to be stored.
pub(super) fn require_stored(download: &RunDownload) -> Result<()> {
    if download.stored && !download.incomplete {
        return Ok(());
    }
    let paths = quoted(&download.paths);
    let message = format!("not all of the job's files at {paths} could be stored");
    Err(Error::new(ErrorKind::NotFound, message))
}
