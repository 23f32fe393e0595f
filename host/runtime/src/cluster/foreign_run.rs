//! Refusing to end the cluster of a run that another machine watches, since that run would launch it again.

use raylift_core::api::{Error, Result};
use raylift_core::run::is_run_id;

use super::Cluster;
use crate::run_store::RunStore;

impl<P> Cluster<P> {
    /// `made_for` is the cluster's tag, which a Python `with` block sets too.
    pub(crate) fn check_is_of_no_foreign_run(&self, made_for: Option<&str>) -> Result<()> {
        let Some(run) = made_for.filter(|tag| is_run_id(tag)) else {
            return Ok(());
        };
        let record = self.store.record(self.name().as_str());
        let is_unknown = record.is_ok_and(|record| record.is_none_or(|record| record.removed));
        if !is_unknown || RunStore::new(&self.env.dirs).directory(run)?.path.exists() {
            return Ok(());
        }
        Err(Error::conflict(
            format!(
                "cluster `{}` belongs to run `{run}` of another machine, which would launch it again",
                self.name()
            ),
            &format!(
                "end it there with `raylift runs cancel {run}`; if that machine is gone, allow this with `--adopt`"
            ),
        ))
    }
}
