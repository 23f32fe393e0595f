//! What a run does next. Observations and the time go in, and the record changes.
//!
//! A record is stored after each change and before the step that it announces, so any watcher can take over from it.

mod launching;
mod outcome;
#[cfg(test)]
mod tests;
mod tries;

use serde::{Deserialize, Serialize};

pub use self::launching::Refusal;
pub use self::outcome::{Interruption, Outcome, StoredFiles};
pub use self::tries::{Budget, Try, TryEnd, try_id};
use crate::api::{Attempt, AttemptOutcome, Error, Run, RunOptions, RunState};

pub const FORMAT: u32 = 1;
/// A watcher that has not seen the provider for this long may have missed the job's end.
const AWAY_AFTER_S: u64 = 60;

pub fn is_run_id(text: &str) -> bool {
    text.len() == 10 && text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
}

/// A name that no other cluster has, for a run whose file's name is taken.
pub fn own_name(cluster: &str, run_id: &str) -> String {
    let start: String = cluster.chars().take(24).collect();
    format!("{}-{}", start.trim_end_matches('-'), &run_id[..6])
}

/// One of the run's cluster files.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Place {
    pub file: String,
    pub provider: String,
    pub location: String,
    pub cluster: String,
    pub has_own_name: bool,
    pub is_priced: bool,
    /// Its autoscaler stores the job's outcome while the watcher is away.
    pub keeps_outcome: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// There is no cluster.
    Waiting,
    Launching,
    /// The job may or may not have been submitted.
    Submitting,
    Running,
    /// Finding out how the job has ended, and storing what it left. With an interruption, the job is ended first.
    Collecting(Option<Interruption>),
    Keeping,
    Removing,
    Done,
}

/// The run's latest cluster.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Launch {
    /// From 1.
    pub number: u32,
    pub place: usize,
    pub cluster: String,
    /// How many jobs the earlier clusters have had.
    pub first_try: u32,
    pub budget: Budget,
    /// The launch has ended well, so its machines certainly existed.
    pub was_ready: bool,
    /// Its autoscaler has stopped the head with the results.
    pub was_parked: bool,
    /// The most that it has cost in a time for which its machines are not known.
    unmetered: f64,
    /// The most that the earlier clusters have cost.
    pub spent_before: f64,
    /// The index of its first attempt.
    first_attempt: usize,
}

/// How the run will have ended, once its cluster is seen to.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Verdict {
    state: RunState,
    reason: Option<String>,
    exit_code: Option<u8>,
    failure: Option<Error>,
    /// Of the job's own end, which may be long before the watcher learns of it.
    time: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub run: Run,
    pub options: RunOptions,
    pub places: Vec<Place>,
    pub stage: Stage,
    pub launch: Launch,
    /// The place and the time of the next launch.
    next_place: usize,
    pub next_launch_at: u64,
    verdict: Option<Verdict>,
    /// When the present wait for capacity began, and whether its present round has met a lack of it.
    refused: Option<(u64, bool)>,
    pub queued_since: Option<u64>,
    /// How long the present step has failed for, in seconds of waiting between its tries.
    pub failing_for_s: u64,
    /// When the provider last listed the cluster, and what that cost in an hour.
    listed: Option<(u64, Option<f64>)>,
    /// The most that the attempts with an unknown cost have cost.
    unmetered: f64,
    /// The job has not been seen since a time in which nobody watched.
    pub was_unwatched: bool,
    /// The record is from a server's backup, so the run may have gone on, or ended, since it was written.
    #[serde(default)]
    pub is_from_backup: bool,
    /// The try whose log is being written, and where in the file it starts.
    pub log_position: Option<(u32, u64)>,
    /// A tenant's uploads that later launches need.
    pub uploads: Vec<String>,
}

impl Record {
    pub fn new(run: Run, options: RunOptions, places: Vec<Place>) -> Self {
        Self {
            format: FORMAT,
            run,
            options,
            places,
            stage: Stage::Waiting,
            launch: Launch::default(),
            next_place: 0,
            next_launch_at: 0,
            verdict: None,
            refused: None,
            queued_since: None,
            failing_for_s: 0,
            listed: None,
            unmetered: 0.0,
            was_unwatched: false,
            is_from_backup: false,
            log_position: None,
            uploads: Vec::new(),
        }
    }

    pub fn deadline(&self) -> Option<u64> {
        Some(self.run.created + u64::from(self.options.timeout_s?))
    }

    /// Whether no further cluster will be launched.
    pub fn is_decided(&self) -> bool {
        self.verdict.is_some()
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.failing_for_s, self.queued_since) = (stage, 0, None);
        if !self.run.state.is_final() {
            self.run.reason = None;
        }
    }

    fn count(&self, outcome: AttemptOutcome) -> u32 {
        let attempts = self.run.attempts.iter();
        attempts.filter(|it| it.outcome == Some(outcome)).count() as u32
    }

    fn jobs(&self) -> u32 {
        let attempts = self.run.attempts.iter();
        attempts.filter(|it| it.job.is_some()).count() as u32
    }

    fn open_attempt(&mut self) -> Option<&mut Attempt> {
        self.run
            .attempts
            .last_mut()
            .filter(|it| it.outcome.is_none())
    }

    fn end_attempt(&mut self, outcome: AttemptOutcome, reason: &str, now: u64) {
        if let Some(attempt) = self.open_attempt() {
            (attempt.outcome, attempt.ended) = (Some(outcome), Some(now));
            attempt.reason = Some(reason.to_owned());
        }
    }

    fn fail(&mut self, error: Error) {
        self.verdict.get_or_insert(Verdict {
            state: RunState::Failed,
            reason: Some(error.message.clone()),
            exit_code: None,
            failure: Some(error),
            time: None,
        });
    }

    fn add_cost(&mut self, amount: Option<f64>) {
        if let Some(attempt) = self.run.attempts.last_mut() {
            attempt.cost = attempt.cost.zip(amount).map(|(before, more)| before + more);
        }
    }

    /// Takes in a list of the cluster's machines. Before a list that lacks the head, nothing tells when the machines went.
    pub fn saw_machines(&mut self, has_head: bool, hourly: Option<f64>, now: u64) {
        if let Some((then, rate)) = self.listed {
            let seconds = now.saturating_sub(then);
            self.was_unwatched |= seconds > AWAY_AFTER_S;
            let amount = rate.map(|rate| rate * seconds as f64 / 3600.0);
            if has_head {
                self.add_cost(amount);
            } else if seconds > AWAY_AFTER_S {
                self.launch.unmetered += amount.unwrap_or_default();
            }
        }
        self.listed = Some((now, hourly));
    }

    pub fn begin_collecting(&mut self, interruption: Option<Interruption>) {
        self.enter(Stage::Collecting(interruption));
    }

    pub fn resume_running(&mut self) {
        self.enter(Stage::Running);
    }

    /// The time of `keep_on_failure_s` is over, or the user has had enough.
    pub fn stop_keeping(&mut self) {
        self.run.kept_until = None;
        self.enter(Stage::Removing);
    }

    /// Makes the outcome public. That normally waits until the cluster is gone.
    pub fn announce_end(&mut self, now: u64) {
        let run = &mut self.run;
        if let Some(verdict) = self.verdict.clone().filter(|_| !run.state.is_final()) {
            (run.state, run.reason, run.ended) =
                (verdict.state, verdict.reason, verdict.time.or(Some(now)));
            (run.exit_code, run.failure) = (verdict.exit_code, verdict.failure);
        }
    }

    /// The provider confirms that the cluster is gone, or with `is_gone` false it is left to its other users.
    pub fn leave_cluster(&mut self, is_gone: bool, now: u64) {
        self.listed = None;
        if self.is_decided() {
            self.enter(Stage::Done);
            self.run.removed = is_gone;
            self.announce_end(now);
        } else {
            self.enter(Stage::Waiting);
            let last = self.run.attempts.last().and_then(|it| it.reason.as_deref());
            self.run.reason = last.map(|why| format!("the next attempt is waiting, since {why}"));
        }
    }

    /// Brings the public state and cost up to date.
    pub fn publish(&mut self) {
        let costs = self.run.attempts.iter().map(|attempt| attempt.cost);
        let is_priced = self.places.iter().any(|place| place.is_priced);
        let total = costs.sum::<Option<f64>>().filter(|_| is_priced);
        self.run.cost = total.map(|total| total + 0.0);
        self.run.active = self.stage != Stage::Done;
        self.run.state = match self.stage {
            _ if self.run.state.is_final() || self.is_decided() => return,
            Stage::Running => RunState::Running,
            Stage::Collecting(_) => return,
            _ if self.jobs() > 0 => RunState::Recovering,
            Stage::Launching | Stage::Submitting if self.queued_since.is_none() => {
                RunState::Starting
            }
            _ => RunState::Pending,
        };
    }
}
