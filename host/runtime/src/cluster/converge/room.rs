//! Keeping a plan within a tenant's limits.

use raylift_core::plan::{Plan, Step};

use super::Converge;
use crate::ErrorKind;
use crate::Result;
use crate::cluster::observe::View;
use crate::cluster::tenant::adds_a_machine;

impl Converge {
    /// For the controller: the changes without the machines for which there is no room.
    pub(super) fn fitting<'a>(&mut self, changes: Vec<&'a Step>, view: &View) -> Vec<&'a Step> {
        let Some(cluster) = Some(&self.run.cluster).filter(|cluster| cluster.is_hosted()) else { return changes };
        let (mut added, others): (Vec<_>, Vec<_>) = changes.into_iter().partition(|step| adds_a_machine(step));
        let refusal = |count: usize| cluster.claim(view, added[..count].iter().copied(), true).err();
        let fitting = Vec::from_iter(1..=added.len()).partition_point(|count| refusal(*count).is_none());
        let refusal = (fitting < added.len()).then(|| refusal(fitting + 1)).flatten();
        if let Some(error) = refusal.as_ref().filter(|_| self.held_back.is_none()) {
            cluster.launcher.witness(cluster.name(), Err(error));
        }
        self.held_back = refusal.map(|error| error.message.clone());
        added.truncate(fitting);
        [others, added].concat()
    }

    /// `up` takes room for its whole plan or fails. It is false where the controller has just lost a race for it.
    pub(super) fn take_room(&mut self, plan: &Plan, changes: &[&Step], view: &View) -> Result<bool> {
        let claim = match self.run.keeps() {
            true => self.run.cluster.claim(view, changes.iter().copied(), false),
            false if self.run.is_up() => self.run.cluster.claim(view, &plan.steps, false),
            false => Ok(None),
        };
        match claim {
            Err(error) if self.run.keeps() && error.kind == ErrorKind::Quota => return Ok(false),
            claim => self.claim = claim?.or(self.claim.take()),
        }
        Ok(true)
    }
}
