//! What this machine has on record of a cluster.

use raylift_core::api::{Error, Result};
use raylift_core::text::Secret;
use raylift_remote::ssh;
use raylift_sys::files;

use super::Cluster;
use crate::spec::ClusterSpec;

impl<P> Cluster<P> {
    /// What was last applied from this machine. A record of this name may be of a cluster on another provider.
    pub(crate) fn recorded(&self) -> Option<ClusterSpec> {
        let record = self.store.record(self.name().as_str()).ok().flatten();
        record
            .filter(|record| {
                record.spec.plugin == self.provider()
                    && !record.removed
                    && self.opened.same_name_record.is_none()
            })
            .map(|record| record.spec)
    }

    /// Each with whether it has been seen empty.
    pub(crate) fn other_locations(
        &self,
        any_plugin: bool,
        with_vacated: bool,
    ) -> Result<Vec<(ClusterSpec, bool)>> {
        let (own, mut places) = (
            &self.location.spec,
            self.store.locations(self.name().as_str())?,
        );
        places.retain(|(spec, vacated)| {
            self.opened.same_name_record.is_none()
                && (if spec.plugin == own.plugin {
                    spec.location != own.location
                } else {
                    any_plugin
                })
                && (with_vacated || !vacated)
        });
        Ok(places)
    }

    pub(crate) fn token_path(&self) -> std::path::PathBuf {
        self.env.dirs.state.join("tokens").join(self.slug())
    }

    /// The token for a head that the host cannot reach, which therefore stays on this machine.
    pub(crate) fn local_token(&self) -> Result<Secret> {
        if !self.token_path().exists() {
            files::write_private(&self.token_path(), files::random_hex::<32>().as_bytes())?;
        }
        let token = Secret::new(fs_err::read_to_string(self.token_path())?);
        self.reporter.hide(&token);
        Ok(token)
    }

    pub(crate) fn forget_local_token(&self) -> Result<()> {
        Ok(files::optional(fs_err::remove_file(self.token_path())).map(drop)?)
    }

    /// Drops the record, once the cluster is gone.
    pub(crate) fn forget(&self) -> Result<()> {
        if self.recorded().is_none() {
            // A colleague's `down` must work on a full disk too.
            let _ = self.store.erase_plugin_state(&self.location.spec);
            return Ok(());
        }
        self.store.forget(self.name().as_str())?;
        if let Some(hosting) = &self.hosting {
            hosting.quota.release(self.name().as_str())?;
            files::optional(fs_err::remove_dir_all(ssh::pins(
                &self.env,
                self.provider(),
                &self.location.capabilities.login,
            )))?;
        }
        self.forget_local_token()
    }

    /// Adds this command's events to the cluster's log. That is a convenience, and `down` must work on a full disk.
    pub(crate) fn keep_journal(&self) {
        let _ = self
            .store
            .append_events(self.name().as_str(), &self.reporter.take_journal());
    }

    pub(crate) fn give_up_record(&self, error: &Error) {
        self.reporter.warn(
            format!(
                "the record is dropped, but {}",
                error.clone().may_be_running().message
            ),
            None,
        );
    }
}
