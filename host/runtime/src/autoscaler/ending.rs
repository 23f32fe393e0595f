//! How the controller ends its cluster, and itself.

use std::path::PathBuf;
use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::autostop::Cause;
use raylift_core::config::controller::Ending;
use raylift_core::cost;
use raylift_core::plan::Goal;
use raylift_core::run::Interruption;
use raylift_core::tags;
use raylift_ray::gcs::Gcs;
use raylift_ray::gcs::autoscaler::ResourceState;
use raylift_sys::files;
use tokio::time::{Instant, sleep};

use super::job::{Ended, JobState};
use super::{Controller, Flow};
use crate::controller::channel::ControllerChannel;
use crate::controller::keys;
use crate::machines::observe::View;
use crate::machines::status::has_machines;

/// What the controller does to end its cluster.
pub(super) enum End {
    Whole(Cause),
    /// Only the head's disk has a run's results, so the workers are removed and the head is stopped.
    StopHead(Cause),
    /// The same for a head that cannot be stopped.
    Workers,
}

impl Controller {
    fn count_cost(&mut self, view: &View) {
        let (cluster, now) = (&self.run.cluster, self.now());
        let (prices, has_cap) = (
            cluster.prices(),
            self.timer.rule.is_some_and(|rule| rule.max_cost.is_some()),
        );
        // Version 0.1 allowed a cap with only some of the prices.
        if !prices.is_empty() && (has_cap || cluster.unpriced().is_empty()) {
            self.timer
                .set_rate(cost::hourly_at_least(&prices, &view.observed), now);
        }
    }

    fn after_job(&self, view: &View, ended: &Ended, mut cause: Cause) -> Option<End> {
        if !ended.is_on_head {
            return Some(End::Whole(cause));
        }
        let can_stop =
            self.run.desired.can_suspend && view.head().is_some_and(|(head, _)| !head.cannot_stop);
        if ended.may_stop_head && can_stop {
            cause.action = Ending::Stop;
            Some(End::StopHead(cause))
        } else {
            (!self.directory.join("pause").exists()).then_some(End::Workers)
        }
    }

    /// A run's results are stored before autostop acts.
    pub(super) async fn check_ending(
        &mut self,
        view: &View,
        ray: &Result<Option<(Gcs, ResourceState)>>,
    ) -> Option<End> {
        self.count_cost(view);
        let (due, now) = (self.check_autostop(view, ray).await, self.now());
        let ending = due.as_ref().map(|cause| match cause.is_limit() {
            true => Interruption::Autostop(cause.reason.clone()),
            false => Interruption::Lost(format!(
                "autostop has ended its cluster, since {}",
                cause.reason
            )),
        });
        // The watcher sees the job stop, and must be able to find out why.
        if let Some(Interruption::Autostop(why)) = &ending {
            self.report.reached_limit = Some(why.clone());
            self.write_report();
        }
        let spent = self.timer.meter.map(|meter| meter.spent(now.unix));
        let is_kept = |ended: &Ended| {
            ended.keep_until > now.unix && !due.as_ref().is_some_and(Cause::is_limit)
        };
        match self.job.check(&self.run.cluster, ending, spent) {
            JobState::Ended(ended) if !is_kept(&ended) => {
                let idle = self.timer.idle_for(now);
                if due.is_none() && self.activity.has_other_work(view, idle).await {
                    return None;
                }
                let cause = due.unwrap_or_else(|| Cause::job_ended(ended.how.clone()));
                return self.after_job(view, &ended, cause);
            }
            JobState::Busy | JobState::Ended(_) => {
                self.timer.saw_work(now);
                self.report.kept_by = Some("the job of a run; see `raylift runs list`".into());
            }
            JobState::Lost => self.timer.rule = self.run.cluster.config().raylift.autostop,
            JobState::Absent => {}
        }
        due.filter(|_| !self.job.has_job()).map(End::Whole)
    }

    async fn check_autostop(
        &mut self,
        view: &View,
        ray: &Result<Option<(Gcs, ResourceState)>>,
    ) -> Option<Cause> {
        let checked_at = self.now();
        if let Some(limit) = self.timer.idle_limit() {
            let idle = self.timer.idle_for(checked_at);
            match self
                .activity
                .find_work(view, ray, &self.report.unmet, (idle, limit))
                .await
            {
                Some(work) => {
                    self.timer.saw_work(self.now());
                    self.report.kept_by = Some(work);
                }
                // Commands mark the cluster as used only once a second.
                None if idle > Duration::from_secs(2) => self.report.kept_by = None,
                None => {}
            }
        }
        // Not the time after the check, which asks afresh only once the limit is reached.
        self.timer.due(checked_at)
    }

    pub(super) async fn end(&mut self, view: &View, end: End) -> Result<Flow> {
        let cluster = self.run.cluster.clone();
        // Whoever held the lock may have used the cluster meanwhile. A head that is gone has no lock.
        if self.autoscale.take_lock(view).await.unwrap_or(false) {
            self.next_list = Instant::now();
            return Ok(Flow::After(Duration::ZERO));
        }
        self.autoscale.wind_down().await;
        // A create that is still on its way must show before the head goes.
        sleep((self.last_change + cluster.list_lag()).saturating_duration_since(Instant::now()))
            .await;
        if !matches!(end, End::Whole(_)) {
            self.autoscale
                .end_cluster(Goal::Shrink { keep_min: false })
                .await?;
        }
        let (needs_tag, cause) = match end {
            End::Whole(cause) => (false, cause),
            End::StopHead(cause) => (true, cause),
            End::Workers => {
                cluster
                    .reporter
                    .note("the workers are removed, and the head keeps the results of the job");
                files::write_private(&self.directory.join("pause"), b"")?;
                self.next_list = Instant::now();
                return Ok(Flow::After(Duration::ZERO));
            }
        };
        let (goal, done) = if cause.action == Ending::Stop {
            (Goal::Stop, "stopped")
        } else {
            (Goal::Down, "removed")
        };
        let words = format!("the cluster is {done} now, since {}", cause.reason);
        cluster.reporter.note(&words);
        if let Some(hosting) = &cluster.hosting {
            (hosting.audit)(cluster.name().as_str(), Ok(words));
        }
        // A controller on the head ends with it, so only the machine can tell of this afterwards.
        if let Some((_, head)) = view.head().filter(|_| goal == Goal::Stop) {
            let tag = tags::from([(tags::AUTOSTOPPED, &cause.tag(self.now()))]);
            match head
                .location
                .provider
                .set_tags(&head.machine.id, &tag)
                .await
            {
                // Without the tag, the run's watcher would take the head for a lost one, and delete it.
                Err(error) if needs_tag => return Err(error),
                tagged => drop(cluster.reporter.tolerate(tagged)),
            }
            // The controller that starts with the next boot then counts the age afresh, and waits for `up`.
            if self.config.dirs.is_none() {
                files::write_durable(&self.directory.with_extension("removing"), b"")?;
                files::write_durable(&self.directory.join("pause"), b"")?;
            }
        }
        if let Err(error) = self.autoscale.end_cluster(goal).await {
            // A named host that does not answer may be no node at all, and must not keep this alive for ever.
            if has_machines(&cluster).await? {
                return Err(error);
            }
            cluster.reporter.warn(&error.message, None);
        }
        self.report.ended = Some(cause.record(self.now()));
        // It must come back with the head, to stop that again if the results are not collected.
        if needs_tag {
            return Ok(Flow::After(Duration::from_secs(60)));
        }
        if goal == Goal::Down && self.config.dirs.is_some() {
            cluster.reporter.tolerate(cluster.forget());
        }
        Ok(Flow::Finished)
    }

    /// Leaves only the reason on a head. On this machine the events and the last note stay, for the user to read.
    pub(super) async fn clean_up(mut self) {
        let cluster = self.run.cluster.clone();
        if self.config.dirs.is_none() {
            let directory = self.directory.clone();
            self.report.ended.iter().for_each(|why| {
                files::write_cache(&directory.with_file_name("ended"), why.as_bytes())
            });
            let key = cluster
                .location
                .spec
                .on_head
                .as_ref()
                .and_then(|head| head.public_key.as_deref());
            keys::revoke(cluster.location.named_shells(&self.config.hosts), key, &[]).await;
            if let Ok(user) = cluster.env.local().cloned() {
                let own = ControllerChannel::Local {
                    user,
                    reporter: cluster.reporter.clone(),
                    directory,
                    program: None,
                };
                cluster.reporter.tolerate(own.call("clean").await);
            }
            return;
        }
        cluster.reporter.note("the autoscaler has ended");
        self.write_report();
        let kept = |path: &PathBuf| path.ends_with("events.jsonl") || path.ends_with("notes.json");
        for path in files::entries(&self.directory)
            .unwrap_or_default()
            .iter()
            .filter(|path| !kept(path))
        {
            let _ = fs_err::remove_file(path).or_else(|_| fs_err::remove_dir_all(path));
        }
    }
}
