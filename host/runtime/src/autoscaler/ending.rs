//! How the controller ends its cluster, and itself.

use std::path::PathBuf;
use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::autostop::Cause;
use raylift_core::config::controller::Ending;
use raylift_core::cost::{self, Prices};
use raylift_core::plan::Goal;
use raylift_core::tags;
use raylift_ray::gcs::Gcs;
use raylift_ray::gcs::autoscaler::ResourceState;
use raylift_sys::files;
use tokio::time::{Instant, sleep};

use super::activity::DetachedJob;
use super::{Controller, Flow};
use crate::controller::channel::ControllerChannel;
use crate::controller::keys;
use crate::machines::observe::View;
use crate::machines::status::has_machines;

impl Controller {
    pub(super) async fn check_autostop(
        &mut self,
        view: &View,
        ray: &Result<Option<(Gcs, ResourceState)>>,
    ) -> Option<Cause> {
        let (cluster, idle) = (&self.run.cluster, self.timer.idle_for(self.now()));
        if let Some(prices) = Prices::from_file(&cluster.config().raylift) {
            self.timer
                .set_rate(cost::hourly(prices, &view.observed), self.now());
        }
        match self.activity.check_job(cluster, view, idle).await {
            DetachedJob::Finished(reason) => return Some(Cause::job_ended(reason)),
            DetachedJob::Lost => self.timer.rule = cluster.config().raylift.autostop,
            DetachedJob::Unfinished => {}
        }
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

    pub(super) async fn end(&mut self, view: &View, cause: Cause) -> Result<Flow> {
        let cluster = self.run.cluster.clone();
        // Whoever held the lock may have used the cluster meanwhile. A head that is gone has no lock.
        if self.autoscale.take_lock(view).await.unwrap_or(false) {
            self.next_list = Instant::now();
            return Ok(Flow::After(Duration::ZERO));
        }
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
        self.autoscale.wind_down().await;
        // A create that is still on its way must show before the head goes.
        sleep((self.last_change + cluster.list_lag()).saturating_duration_since(Instant::now()))
            .await;
        // A controller on the head ends with it, so only the machine can tell of this afterwards.
        if let Some((_, head)) = view.head().filter(|_| goal == Goal::Stop) {
            let tag = tags::from([(tags::AUTOSTOPPED, &cause.tag(self.now()))]);
            cluster.reporter.tolerate(
                head.location
                    .provider
                    .set_tags(&head.machine.id, &tag)
                    .await,
            );
        }
        if let Err(error) = self.autoscale.end_cluster(goal).await {
            // A named host that does not answer may be no node at all, and must not keep this alive for ever.
            if has_machines(&cluster).await? {
                return Err(error);
            }
            cluster.reporter.warn(&error.message, None);
        }
        self.report.ended = Some(cause.record(self.now()));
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
        cluster.reporter.note("the controller has ended");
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
