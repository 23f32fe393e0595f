//! Starting Ray again where it has ended on a head that is still running.

use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::plan::{MachineState, Presence, restart_ray};
use raylift_sys::files;
use tokio::time::Instant;

use super::{Controller, Flow, TICK, Trouble};
use crate::machines::observe::View;

/// `up` and `ray stop` both end Ray for a moment before anything else shows it.
const MISSING_FOR: Duration = Duration::from_secs(3);
/// The GCS of a busy head may be slow to list its raylet.
const RAYLET_MISSING_FOR: Duration = Duration::from_secs(30);
const MOST_RESTARTS: usize = 3;
const WITHIN: Duration = Duration::from_secs(3600);
/// A restart clears the head's mark of a started Ray, so this file tells a later controller that one was due.
const MARKER: &str = "restarting";

#[derive(Default)]
pub(super) struct Restarts {
    missing_since: Option<Instant>,
    recent: Vec<Instant>,
    has_removed_marker: bool,
}

impl Controller {
    fn has_lost_ray(&self, view: &View) -> bool {
        let (cluster, has) = (&self.run.cluster, |name| self.directory.join(name).exists());
        let is_outdated = view
            .head_files
            .applied
            .as_ref()
            .is_some_and(|it| it.digest != self.run.digest());
        let is_certain = self.list_error.is_none() && view.observed.ray_trouble.is_none();
        let is_lost = view.head().is_some_and(|(head, _)| {
            // A head on this machine is nothing but its processes.
            let is_local = head.state == MachineState::Failed
                && cluster.is_local()
                && !cluster.location.spec.is_volatile();
            let has_ended =
                is_local || (head.state == MachineState::Running && head.ray == Presence::Missing);
            has_ended && (!head.applied.start.is_empty() || has(MARKER))
        });
        // A run's watcher replaces the whole cluster instead.
        is_lost
            && is_certain
            && self.run.desired.expects_ray
            && !is_outdated
            && !has("pause")
            && !has("one-job")
    }

    /// None where the round is to go on as usual.
    pub(super) async fn restart_ray(&mut self, view: &mut View) -> Result<Option<Flow>> {
        if self.autoscale.is_starting_head() {
            self.list_within(4 * TICK);
            return Ok(Some(Flow::After(TICK)));
        } else if !self.has_lost_ray(view) {
            self.restarts.missing_since = None;
            if view.gcs.is_some() && !std::mem::replace(&mut self.restarts.has_removed_marker, true)
            {
                files::optional(fs_err::remove_file(self.directory.join(MARKER)))?;
            }
            return Ok(None);
        }
        let (now, since) = (
            self.now(),
            *self.restarts.missing_since.get_or_insert_with(Instant::now),
        );
        for (step, error) in self
            .autoscale
            .take_failed()
            .into_iter()
            .filter(|(step, _)| step.head)
        {
            self.health.record(
                &step.name,
                &step.node_type,
                &format!("Ray could not be restarted: {error}"),
                now,
            );
        }
        self.restarts.recent.retain(|at| at.elapsed() < WITHIN);
        if self.restarts.recent.len() >= MOST_RESTARTS {
            let why = format!(
                "Ray has ended on the head after {MOST_RESTARTS} restarts within an hour; `raylift up` starts it"
            );
            self.set_trouble(Some(Trouble::Other(why)));
            self.release_when_settled();
            return Ok(Some(Flow::After(4 * TICK)));
        }
        // A list of its own, since the last one may be older than an `up` or a restart.
        let due = since
            + if view.gcs.is_some() {
                RAYLET_MISSING_FOR
            } else {
                MISSING_FOR
            };
        if view.asked < due {
            self.list_within(due.saturating_duration_since(Instant::now()));
            return Ok(None);
        }
        let head = view
            .head()
            .map(|(head, _)| head.clone())
            .expect("a lost Ray has a head");
        let Some(plan) = restart_ray(&self.run.desired, &view.observed, &head) else {
            return Ok(None);
        };
        self.autoscale.wind_down().await;
        // Whoever held the lock may have started Ray meanwhile.
        if self.autoscale.take_lock(view).await? {
            (self.next_list, self.last_scan) = (Instant::now(), None);
            return Ok(Some(Flow::After(Duration::ZERO)));
        }
        self.scan(view).await?;
        files::write_private(&self.directory.join(MARKER), b"")?;
        let what = "Ray had ended on it, so the autoscaler restarted Ray there and on the workers; its jobs, actors and objects are lost";
        self.health.record(&head.name, &head.node_type, what, now);
        self.restarts.recent.push(Instant::now());
        (
            self.restarts.missing_since,
            self.restarts.has_removed_marker,
            self.gcs,
        ) = (None, false, None);
        self.set_trouble(Some(Trouble::HeadNotReady("it is restarting Ray")));
        self.autoscale.start_plan(&plan, view);
        Ok(Some(Flow::After(TICK)))
    }
}
