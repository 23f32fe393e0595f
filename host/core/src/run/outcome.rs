//! How a cluster's part in a run ends.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Record, Stage, Try, TryEnd, Verdict};
use crate::api::{Attempt, AttemptOutcome, Error, ErrorKind, RunState};
use crate::text::span;

/// What has ended a job that had not ended by itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interruption {
    /// The machines or Ray, for this reason.
    Lost(String),
    TimedOut,
    /// The file's own limit on age or cost.
    Autostop(String),
    Cancelled,
    /// The user has removed or stopped the cluster, and the run leaves it to them.
    Released,
    /// The outcome cannot be found out, for this reason.
    Unknown(String),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredFiles {
    pub missing: Vec<String>,
    pub incomplete: bool,
    pub lost: Vec<String>,
}

/// `outcome.json`, which the watcher or the cluster's autoscaler writes once the job is over.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub tries: Vec<Try>,
    pub interruption: Option<Interruption>,
    /// By the job's id.
    pub logs: BTreeMap<String, String>,
    /// For a log of which only the end is kept: how many bytes came before that.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub log_offsets: BTreeMap<String, u64>,
    /// Set where `files.tar` is beside it.
    pub files: Option<StoredFiles>,
    /// What the cluster has cost, by its autoscaler's count.
    pub cost: Option<f64>,
    pub time: u64,
}

impl Outcome {
    /// For a cluster of which nothing could be stored.
    pub fn bare(interruption: Interruption, time: u64) -> Self {
        Self {
            interruption: Some(interruption),
            time,
            ..Self::default()
        }
    }

    /// Whether `--keep-on-failure` applies.
    pub fn is_failure(&self) -> bool {
        match (
            self.tries.last().and_then(|last| last.end),
            &self.interruption,
        ) {
            (Some(TryEnd::Succeeded), _) => false,
            (Some(TryEnd::Failed | TryEnd::WorkerLost), None) => true,
            (_, interruption) => *interruption == Some(Interruption::TimedOut),
        }
    }
}

fn describe(one: &Try, end: TryEnd) -> (AttemptOutcome, String) {
    let message = one.message.as_deref().unwrap_or("Ray gives no reason");
    let failed = match one.exit_code {
        Some(code) => format!("failed with exit status {code}"),
        None => format!("failed: {message}"),
    };
    let (outcome, how) = match end {
        TryEnd::Succeeded => (AttemptOutcome::Succeeded, "succeeded".into()),
        TryEnd::Failed => (AttemptOutcome::Failed, failed),
        TryEnd::WorkerLost => (
            AttemptOutcome::MachinesLost,
            format!("lost a worker, and {failed}"),
        ),
        TryEnd::DriverLost => (
            AttemptOutcome::MachinesLost,
            format!("lost its node: {message}"),
        ),
        TryEnd::Stopped => (AttemptOutcome::Cancelled, "was stopped".into()),
    };
    (outcome, format!("job `{}` {how}", one.id))
}

impl Record {
    /// Takes in the job's tries on the present cluster, as Ray has just listed them.
    pub fn saw_tries(&mut self, tries: &[Try], now: u64) {
        self.record_tries(tries, now);
        if tries.last().is_some_and(|last| last.end.is_none()) {
            (self.run.checked, self.was_unwatched) = (Some(now), false);
        }
    }

    /// What is recorded of a try is never taken back.
    pub fn record_tries(&mut self, tries: &[Try], now: u64) {
        for (index, one) in tries.iter().enumerate() {
            let (attempts, at) = (&mut self.run.attempts, self.launch.first_attempt + index);
            if at == attempts.len() {
                let before = &attempts[at - 1];
                attempts.push(Attempt {
                    started: one.started.unwrap_or(now),
                    cost: before.cost.and(Some(0.0)),
                    job: None,
                    ended: None,
                    outcome: None,
                    reason: None,
                    exit_code: None,
                    log_is_complete: false,
                    ..before.clone()
                });
            }
            let attempt = &mut attempts[at];
            if attempt.outcome.is_some() {
                continue;
            }
            (attempt.job, self.run.job) = (Some(one.id.clone()), Some(one.job.clone()));
            match one.end {
                // Who stopped it, and why, is known only from the outcome.
                None | Some(TryEnd::Stopped) => {}
                Some(end) => {
                    let (outcome, reason) = describe(one, end);
                    (attempt.outcome, attempt.reason) = (Some(outcome), Some(reason));
                    (attempt.ended, attempt.exit_code) = (one.ended.or(Some(now)), one.exit_code);
                }
            }
        }
    }

    /// The present cluster's attempts, one for each try.
    pub fn attempts_here(&self) -> &[Attempt] {
        self.run
            .attempts
            .get(self.launch.first_attempt..)
            .unwrap_or_default()
    }

    pub fn complete_log(&mut self, index: usize) {
        self.run.attempts[self.launch.first_attempt + index].log_is_complete = true;
    }

    /// Ends the run as the last attempt has, if the job was not to be tried again after that.
    fn follow_last_attempt(&mut self) -> Option<()> {
        let last = self.run.attempts.last().filter(|last| last.job.is_some())?;
        let options = &self.options;
        let is_last = |outcome, most| last.outcome == Some(outcome) && self.count(outcome) > most;
        let state = if last.outcome == Some(AttemptOutcome::Succeeded) {
            RunState::Succeeded
        } else if is_last(AttemptOutcome::Failed, options.max_retries)
            || is_last(AttemptOutcome::MachinesLost, options.max_recoveries)
        {
            RunState::Failed
        } else {
            return None;
        };
        self.verdict = Some(Verdict {
            state,
            reason: last.reason.clone().filter(|_| state == RunState::Failed),
            exit_code: last.exit_code.or(Some(1)),
            time: last.ended,
            failure: None,
        });
        Some(())
    }

    fn cancel(&mut self, reason: String, now: u64) {
        self.end_attempt(AttemptOutcome::Cancelled, &reason, now);
        self.verdict.get_or_insert(Verdict {
            state: RunState::Cancelled,
            reason: Some(reason),
            time: None,
            exit_code: None,
            failure: None,
        });
    }

    fn apply(&mut self, interruption: &Interruption, now: u64) {
        let (outcome, kind, reason) = match interruption {
            Interruption::Cancelled => return self.cancel("the user has ended it".into(), now),
            Interruption::Released => {
                return self.cancel("its cluster was removed or stopped".into(), now);
            }
            Interruption::Lost(why) => {
                let is_kept = self.places[self.launch.place].keeps_outcome;
                if is_kept
                    || !self.was_unwatched
                    || self.open_attempt().is_none_or(|it| it.job.is_none())
                {
                    self.end_attempt(AttemptOutcome::MachinesLost, why, now);
                    return self.recover(why, now);
                }
                return self.apply(
                    &Interruption::Unknown(format!("{why}, while nothing was watching it")),
                    now,
                );
            }
            Interruption::TimedOut => {
                let limit = Duration::from_secs(self.options.timeout_s.unwrap_or_default().into());
                let reason = format!("the run has reached its timeout of {}", span(limit));
                (AttemptOutcome::LimitReached, ErrorKind::Timeout, reason)
            }
            Interruption::Autostop(why) => {
                let reason = format!("autostop has ended the cluster, since {why}");
                (AttemptOutcome::LimitReached, ErrorKind::Timeout, reason)
            }
            Interruption::Unknown(why) => {
                let reason = format!("the job's outcome is unknown, so it is not run again: {why}");
                (AttemptOutcome::Unknown, ErrorKind::Other, reason)
            }
        };
        self.end_attempt(outcome, &reason, now);
        self.fail(Error::new(kind, reason));
    }

    /// Ends a run that has no job at the moment.
    pub fn interrupt(&mut self, interruption: &Interruption, now: u64) {
        self.apply(interruption, now);
        match self.stage {
            Stage::Waiting => self.leave_cluster(true, now),
            Stage::Launching if *interruption == Interruption::Released => {
                self.leave_cluster(false, now)
            }
            Stage::Launching => self.enter(Stage::Removing),
            _ => {}
        }
    }

    /// A run from a backup goes on only if its head is still there. Otherwise its job may have run already.
    /// `has_head` is `None` where the backup knows of no cluster to look for.
    pub fn resume_from_backup(&mut self, has_head: Option<bool>, now: u64) {
        self.is_from_backup = false;
        if has_head == Some(true) || self.is_decided() {
            return;
        }
        let unknown = |what: &str| {
            Interruption::Unknown(format!("the server was restored from a backup, {what}"))
        };
        let gone = unknown("and the run's cluster was gone by then");
        match (&self.stage, has_head) {
            (_, None) => {
                let why = "which knows of no cluster of this run; one that was launched since may still be running";
                self.apply(&unknown(why), now);
                self.leave_cluster(false, now);
            }
            (Stage::Collecting(Some(_)), _) => {}
            // The backup may have the outcome.
            (Stage::Submitting | Stage::Running | Stage::Collecting(None), _) => {
                self.begin_collecting(Some(gone))
            }
            _ => self.interrupt(&gone, now),
        }
    }

    /// `metered` is the autoscaler's count for the present cluster.
    fn settle_cost(&mut self, metered: Option<f64>) {
        let counted: f64 = self.attempts_here().iter().filter_map(|it| it.cost).sum();
        match (metered, self.run.attempts.last_mut()) {
            (Some(cost), _) => self.add_cost(Some((cost - counted).max(0.0))),
            (None, Some(last)) if self.launch.unmetered > 0.0 => {
                self.unmetered += self.launch.unmetered + last.cost.take().unwrap_or_default();
            }
            _ => {}
        }
    }

    fn settle_files(&mut self, files: Option<StoredFiles>) {
        let has_run = self.attempts_here().iter().any(|it| it.job.is_some());
        match (&mut self.run.download, files) {
            (Some(download), Some(files)) => {
                (download.stored, download.incomplete) = (true, files.incomplete);
                (download.missing, download.lost) = (files.missing, files.lost);
            }
            (Some(download), None) if has_run && download.stored => {
                (download.stored, download.missing) = (false, Vec::new());
                download.lost =
                    vec!["`raylift runs download` has only the files of an earlier attempt".into()];
            }
            _ => {}
        }
    }

    /// Takes in how the job has ended on the present cluster. `is_running` says whether its head still runs.
    pub fn conclude(&mut self, outcome: &Outcome, is_running: bool, now: u64) {
        let asked = match &self.stage {
            Stage::Collecting(asked) => asked.clone(),
            _ => None,
        };
        self.record_tries(&outcome.tries, now);
        self.settle_cost(outcome.cost);
        self.settle_files(outcome.files.clone());
        let last = outcome.tries.last();
        if self.follow_last_attempt().is_none() {
            match outcome.interruption.as_ref().or(asked.as_ref()) {
                Some(interruption) => self.apply(interruption, outcome.time),
                None if last.is_some_and(|last| last.end == Some(TryEnd::Stopped)) => {
                    self.cancel(
                        last.map(|it| describe(it, TryEnd::Stopped).1)
                            .unwrap_or_default(),
                        now,
                    );
                }
                None => self.recover("Ray has lost the job's node", now),
            }
        }
        let keep_until = outcome.time + u64::from(self.options.keep_on_failure_s);
        let has_failed = self
            .verdict
            .as_ref()
            .is_some_and(|it| it.state == RunState::Failed);
        match asked {
            Some(Interruption::Released) => {
                self.apply(&Interruption::Released, now);
                self.leave_cluster(false, now);
            }
            _ if has_failed && outcome.is_failure() && is_running && keep_until > now => {
                self.run.kept_until = Some(keep_until);
                self.enter(Stage::Keeping);
            }
            _ => self.enter(Stage::Removing),
        }
    }
}
