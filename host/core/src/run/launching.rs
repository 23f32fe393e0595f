//! Getting a cluster: which file is tried next, and for how long.

use std::time::Duration;

use super::{Budget, Launch, Record, Stage, own_name};
use crate::api::{Attempt, AttemptOutcome, Error, ErrorKind};
use crate::text::span;

const FIRST_PAUSE_S: u64 = 15;
const LONGEST_PAUSE_S: u64 = 300;
/// A head that keeps dying before its job starts is more likely broken than unlucky.
const MAX_LOST_LAUNCHES: usize = 3;

/// Why a launch has given no cluster.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Refusal {
    NoCapacity,
    Unreachable,
    /// Another cluster has its name or its hosts, and must be left alone.
    Taken,
    HeadLost,
    /// Trying again would not help.
    Broken,
}

fn is_refusal(attempt: &Attempt) -> bool {
    use AttemptOutcome::{NoCapacity, Unreachable};
    matches!(attempt.outcome, Some(NoCapacity | Unreachable))
}

impl Record {
    pub fn begin_launch(&mut self, now: u64) {
        let (place, attempts) = (&self.places[self.next_place], &mut self.run.attempts);
        // A long wait keeps only the latest refusal of each file.
        let waited = attempts
            .iter()
            .rev()
            .take_while(|it| is_refusal(it))
            .count();
        let earlier = (attempts.len() - waited..attempts.len()).find(|at| {
            (&attempts[*at].file, &attempts[*at].location) == (&place.file, &place.location)
        });
        let earlier = earlier.and_then(|at| attempts.remove(at).cost);
        let spent_before = attempts.iter().filter_map(|it| it.cost).sum::<f64>() + self.unmetered;
        attempts.push(Attempt {
            file: place.file.clone(),
            provider: place.provider.clone(),
            location: place.location.clone(),
            cluster: place.cluster.clone(),
            started: now,
            cost: place.is_priced.then_some(earlier.unwrap_or_default()),
            ..Attempt::default()
        });
        let left = |most: u32, outcome| most.saturating_sub(self.count(outcome));
        self.launch = Launch {
            number: self.launch.number + 1,
            place: self.next_place,
            cluster: place.cluster.clone(),
            first_try: self.jobs(),
            budget: Budget {
                retries: left(self.options.max_retries, AttemptOutcome::Failed),
                recoveries: left(self.options.max_recoveries, AttemptOutcome::MachinesLost),
            },
            was_ready: false,
            was_parked: false,
            unmetered: 0.0,
            spent_before,
            first_attempt: self.run.attempts.len() - 1,
        };
        (self.run.name, self.was_unwatched) = (place.cluster.clone(), false);
        self.enter(Stage::Launching);
    }

    pub fn launched(&mut self) {
        (self.launch.was_ready, self.refused) = (true, None);
        self.enter(Stage::Submitting);
    }

    /// Takes in why the provider has queued the cluster, if it has. Returns whether to give up on its file.
    pub fn saw_queue(&mut self, reason: Option<String>, now: u64) -> bool {
        self.queued_since = reason.as_ref().and(self.queued_since.or(Some(now)));
        self.run.reason = reason.map(|reason| format!("it is queued: {reason}"));
        let limit = u64::from(self.options.queue_timeout_s);
        // The last file keeps its place in the queue.
        self.launch.place + 1 < self.places.len()
            && self.queued_since.is_some_and(|since| now >= since + limit)
    }

    pub fn launch_failed(&mut self, refusal: Refusal, error: Error, now: u64) {
        let place = &mut self.places[self.launch.place];
        let is_first = self.launch.number == 1;
        let renames = refusal == Refusal::Taken && !is_first && !place.has_own_name;
        if renames {
            (place.cluster, place.has_own_name) = (own_name(&place.cluster, &self.run.id), true);
        }
        let outcome = match refusal {
            Refusal::Taken if is_first && self.places.len() == 1 => AttemptOutcome::LaunchFailed,
            Refusal::NoCapacity | Refusal::Taken => AttemptOutcome::NoCapacity,
            Refusal::Unreachable => AttemptOutcome::Unreachable,
            Refusal::HeadLost => AttemptOutcome::MachinesLost,
            Refusal::Broken => AttemptOutcome::LaunchFailed,
        };
        self.end_attempt(outcome, &error.message, now);
        match outcome {
            _ if renames => {}
            AttemptOutcome::LaunchFailed => self.fail(error),
            AttemptOutcome::MachinesLost => {
                let attempts = self.run.attempts.iter().rev();
                let jobless = attempts.take_while(|it| it.job.is_none());
                match jobless.filter(|it| !is_refusal(it)).count() {
                    MAX_LOST_LAUNCHES.. => self.fail(error),
                    _ => self.recover(&error.message, now),
                }
            }
            _ => self.try_elsewhere(outcome == AttemptOutcome::NoCapacity, error, now),
        }
        if refusal == Refusal::Taken {
            self.leave_cluster(true, now);
        } else {
            self.enter(Stage::Removing);
        }
    }

    /// The run fails only after a whole round of its files, so a laptop that has slept past the limit still tries each.
    fn try_elsewhere(&mut self, lacks_capacity: bool, error: Error, now: u64) {
        let (since, has_lacked) = self.refused.unwrap_or((now, false));
        self.refused = Some((since, has_lacked || lacks_capacity));
        self.next_place = (self.launch.place + 1) % self.places.len();
        if self.next_place > 0 {
            return;
        }
        let (waited, limit) = (
            now.saturating_sub(since),
            u64::from(self.options.capacity_timeout_s),
        );
        // A provider that has never answered is more likely mistyped than down.
        if limit == 0 || !(has_lacked || lacks_capacity || self.jobs() > 0) {
            self.fail(error);
        } else if waited >= limit {
            let doing = format!("found no capacity in {}", span(Duration::from_secs(waited)));
            self.fail(
                error
                    .context(doing)
                    .also_hint("`--capacity-timeout` sets how long to wait"),
            );
        } else {
            let pause = (waited / 2).clamp(FIRST_PAUSE_S, LONGEST_PAUSE_S);
            self.next_launch_at = (now + pause).min(since + limit);
        }
    }

    /// After lost machines, the files are tried from the first again.
    pub(super) fn recover(&mut self, reason: &str, now: u64) {
        (self.next_place, self.next_launch_at, self.refused) = (0, now, None);
        let losses = self.count(AttemptOutcome::MachinesLost);
        if losses > self.options.max_recoveries {
            let message =
                format!("the run has lost its machines, and has no recovery left: {reason}");
            self.fail(
                Error::new(ErrorKind::NodeFailed, message).hint("`--max-recoveries` allows more"),
            );
        }
    }
}
