//! When the controller ends a whole cluster: after a time without work, at an age or a cost, or with its job.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use crate::config::controller::{Autostop, Ending};
use crate::cost::Meter;
use crate::scale::{Demand, Need, Obstacle};
use crate::text::span;
use crate::time::Now;

/// Why the cluster ends.
#[derive(Debug, PartialEq)]
pub struct Cause {
    pub action: Ending,
    /// A word that suits any platform's tags.
    kind: &'static str,
    pub reason: String,
}

fn record(action: Ending, time: u64, reason: &str) -> String {
    let time =
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(time));
    let done = if action == Ending::Stop {
        "stopped"
    } else {
        "removed"
    };
    format!("its autoscaler {done} it at {time}, since {reason}")
}

/// Reads [`Cause::tag`].
pub fn explain_tag(tag: &str) -> Option<String> {
    let (kind, time) = tag.split_once('-')?;
    let reason = match kind {
        "idle" => "it had no work for `idle_minutes`",
        "age" => "it had reached its `max_age_minutes`",
        "job" => "its job had ended, and the head keeps the results until they are collected",
        _ => "it had reached its `max_cost`",
    };
    Some(record(
        Ending::Stop,
        time.parse::<u32>().ok()?.into(),
        reason,
    ))
}

impl Cause {
    /// A run's job has ended in this way, and nothing else is running.
    pub fn job_ended(reason: String) -> Self {
        Self {
            action: Ending::Delete,
            kind: "job",
            reason,
        }
    }

    /// Whether the cluster has reached its limit on age or cost.
    pub fn is_limit(&self) -> bool {
        ["age", "cost"].contains(&self.kind)
    }

    /// For `status`, afterwards.
    pub fn record(&self, now: Now) -> String {
        record(self.action, now.unix, &self.reason)
    }

    pub fn tag(&self, now: Now) -> String {
        format!("{}-{}", self.kind, now.unix)
    }
}

/// Whether any pending work counts. What no node type can hold would keep the cluster for ever.
pub fn may_yet_run(demand: &Demand, unmet: &BTreeMap<String, Obstacle>) -> bool {
    let mut needs = (0..demand.requests.len())
        .map(Need::Request)
        .chain((0..demand.groups.len()).map(Need::Group));
    needs.any(|need| unmet.get(&need.name(demand)) != Some(&Obstacle::NoType))
}

pub struct AutostopTimer {
    pub rule: Option<Autostop>,
    pub meter: Option<Meter>,
    /// When the cluster was made or last started, in seconds since 1970.
    born: u64,
    /// The uptime at which there was last any work.
    last_work: Duration,
}

impl AutostopTimer {
    pub fn new(rule: Option<Autostop>, born: u64, meter: Option<Meter>) -> Self {
        Self {
            rule,
            meter,
            born,
            last_work: Duration::ZERO,
        }
    }

    pub fn set_rate(&mut self, hourly: f64, now: Now) {
        self.meter
            .get_or_insert_with(|| Meter::new(hourly, now.unix))
            .set_rate(hourly, now.unix);
    }

    pub fn saw_work(&mut self, now: Now) {
        self.last_work = now.uptime;
    }

    pub fn idle_limit(&self) -> Option<Duration> {
        self.rule?.idle()
    }

    pub fn idle_for(&self, now: Now) -> Duration {
        now.since(self.last_work)
    }

    fn reaches_max_cost_at(&self) -> Option<u64> {
        self.meter?.reaches(self.rule?.max_cost?)
    }

    /// When it ends the cluster, unless work arrives first. A time within two seconds of the one that is `shown` stays,
    /// and a short lull is left out, so that the report is not written again and again.
    pub fn ends_at(&self, shown: Option<u64>, now: Now) -> Option<u64> {
        let (rule, idle) = (self.rule?, self.idle_for(now));
        let by_idle = rule
            .idle()
            .filter(|_| idle.as_secs() >= 2)
            .map(|limit| now.unix + limit.saturating_sub(idle).as_secs());
        let by_age = rule.max_age().map(|limit| self.born + limit.as_secs());
        let at = by_idle
            .into_iter()
            .chain(by_age)
            .chain(self.reaches_max_cost_at())
            .min()?;
        shown.filter(|shown| shown.abs_diff(at) <= 2).or(Some(at))
    }

    pub fn due(&self, now: Now) -> Option<Cause> {
        let rule = self.rule?;
        let max_age = rule
            .max_age()
            .filter(|limit| now.unix.saturating_sub(self.born) >= limit.as_secs());
        let max_cost = rule
            .max_cost
            .filter(|_| self.reaches_max_cost_at().is_some_and(|at| at <= now.unix));
        let idle = rule.idle().filter(|limit| self.idle_for(now) >= *limit);
        let (kind, reason) = match (max_age, max_cost, idle) {
            (Some(limit), ..) => (
                "age",
                format!("it has reached its maximum age of {}", span(limit)),
            ),
            (_, Some(limit), _) => ("cost", format!("it has reached its `max_cost` of {limit}")),
            (.., limit) => ("idle", format!("it has had no work for {}", span(limit?))),
        };
        Some(Cause {
            action: rule.action,
            kind,
            reason,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scale::Request;

    fn timer(
        idle_minutes: Option<f64>,
        max_age_minutes: Option<f64>,
        max_cost: Option<f64>,
    ) -> AutostopTimer {
        AutostopTimer::new(
            Some(Autostop {
                action: Ending::Stop,
                idle_minutes,
                max_age_minutes,
                max_cost,
            }),
            0,
            None,
        )
    }

    fn due(timer: &AutostopTimer, seconds: u64) -> Option<&'static str> {
        timer.due(Now::at(seconds)).map(|cause| cause.kind)
    }

    #[test]
    fn work_restarts_the_idle_time_but_not_the_age() {
        let mut timer = timer(Some(1.0), Some(3.0), None);
        assert_eq!([59, 60].map(|at| due(&timer, at)), [None, Some("idle")]);
        timer.saw_work(Now::at(50));
        assert_eq!([109, 110].map(|at| due(&timer, at)), [None, Some("idle")]);
        assert_eq!(timer.ends_at(None, Now::at(60)), Some(110));
        timer.saw_work(Now::at(179));
        assert_eq!([179, 180].map(|at| due(&timer, at)), [None, Some("age")]);
    }

    #[test]
    fn the_cost_adds_up_over_changing_rates() {
        let mut timer = timer(None, None, Some(3.0));
        timer.set_rate(1.0, Now::at(0));
        timer.set_rate(4.0, Now::at(3600));
        assert_eq!([5399, 5400].map(|at| due(&timer, at)), [None, Some("cost")]);
    }

    #[test]
    fn a_stopped_heads_tag_says_when_and_why() {
        let cause = timer(Some(1.0), None, None).due(Now::at(90)).unwrap();
        let explained = explain_tag(&cause.tag(Now::at(90))).unwrap();
        assert_eq!(
            explained,
            "its autoscaler stopped it at 1970-01-01T00:01:30Z, since it had no work for `idle_minutes`"
        );
    }

    #[test]
    fn work_that_no_type_can_hold_does_not_keep_the_cluster() {
        let demand = Demand {
            requests: vec![(Request::default(), 1)],
            ..Demand::default()
        };
        let unmet = BTreeMap::from([(Need::Request(0).name(&demand), Obstacle::NoType)]);
        assert!(may_yet_run(&demand, &BTreeMap::new()) && !may_yet_run(&demand, &unmet));
    }
}
