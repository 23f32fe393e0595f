//! `--start`: making a cluster ready for a command, without applying anything destructive unasked.

use raylift_core::plan::{MachineState, Presence, Restart};

use super::observe::{ObserveOptions, View};
use super::{Cluster, Nodes, UpOptions};
use crate::spec::ClusterSpec;
use crate::{Error, ErrorKind, Result};

impl Cluster {
    /// The view of a cluster whose head can be given work. What cannot be found out is an error, and never a no.
    async fn serving(&self) -> Result<Option<View>> {
        let view = self.observe(&ObserveOptions { head_only: true, ..ObserveOptions::default() }).await?;
        let Some((head, found)) = view.head() else { return Ok(None) };
        let is_serving = match (head.state, head.ray) {
            (MachineState::Unknown, _) => {
                let reason = head.reason.as_deref().unwrap_or("its state is unknown");
                return Err(found.machine.unavailable(reason).context("node `head` is not available"));
            }
            (MachineState::Running, _) if !self.config().raylift.wait_for_ray => !head.applied.start.is_empty(),
            (MachineState::Running, Presence::Unknown) if !head.applied.start.is_empty() => {
                let reason = view.observed.ray_trouble.as_deref().unwrap_or("Ray does not answer");
                return Err(Error::new(ErrorKind::Transient, reason).context("node `head` is not available"));
            }
            (state, ray) => state == MachineState::Running && ray == Presence::Alive,
        };
        Ok(is_serving.then_some(view))
    }

    /// Brings a running cluster's mounts up to date, and applies no other edit. Returns false for one that is not running.
    pub async fn refresh_if_running(&self, options: &UpOptions) -> Result<bool> {
        if self.is_managed() {
            return Ok(self.look().await?.is_running());
        }
        let Some(view) = self.serving().await? else { return Ok(false) };
        if self.config().file_mounts.is_empty() {
            return Ok(true);
        }
        if let Some(recorded) = self.recorded().filter(|_| self.is_hosted()) {
            // The server's autoscaler reads the uploads that the record names.
            let mut uploads = recorded.uploads.clone();
            uploads.extend(
                self.site.spec.uploads.clone().into_iter().filter(|(typed, _)| recorded.uploads.contains_key(typed)),
            );
            if uploads != recorded.uploads {
                let options = UpOptions { restart: Restart::Never, ..options.clone().with(recorded.flags) };
                Self { site: self.site_at(ClusterSpec { uploads, ..recorded }, false)?, ..self.clone() }
                    .up(&options)
                    .await?;
            }
            return Ok(true);
        }
        let scan = self.scan().await?;
        if !self.has_files(&view, &scan.digest) {
            let synced = self.sync(&view, &scan, &Nodes::All, false).await;
            synced.map_err(|error| match error.kind {
                ErrorKind::Conflict => error.hint("get their version, or first run `raylift rsync-up --overwrite`"),
                _ => error,
            })?;
        }
        Ok(true)
    }
}
