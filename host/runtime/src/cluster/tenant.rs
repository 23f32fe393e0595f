//! How a tenant's cluster differs from a user's: its name on the platform, and its limits.

use raylift_core::names::ClusterName;
use raylift_core::plan::{Action, ClusterState, MachineState, Step};
use raylift_core::tenancy::Usage;
use tokio::time::Instant;

use super::Cluster;
use super::observe::View;
use crate::hosting::Claim;
use crate::{Error, ErrorKind, Launcher, Result};

pub(super) fn adds_a_machine(step: &Step) -> bool {
    matches!(step.action, Action::Create | Action::Resume)
}

fn unmeasured(why: String) -> Error {
    Error::new(ErrorKind::Quota, why)
}

impl Launcher {
    /// Two tenants may share an account, and a cluster's name.
    pub(crate) fn platform_name(&self, name: &str) -> String {
        self.tenancy.as_ref().map_or(name.to_owned(), |tenancy| format!("{}-{name}", tenancy.name))
    }
}

impl Cluster {
    pub(super) fn is_hosted(&self) -> bool {
        self.launcher.tenancy.is_some()
    }

    pub(super) fn platform_name(&self) -> ClusterName {
        let name = self.launcher.platform_name(self.name().as_str());
        ClusterName::parse(&name).expect("a tenant's file is refused where this is too long")
    }

    pub(super) fn not_adopted(&self) -> Error {
        let message =
            format!("the platform has a cluster `{}` that this server did not make for you", self.platform_name());
        Error::new(ErrorKind::Conflict, message).hint("a server adopts nothing, so choose another `--cluster-name`")
    }

    fn usage_of(&self, view: &View) -> Usage {
        let (policy, nodes) = (self.launcher.policy(), view.observed.nodes.iter().filter(|node| node.counts()));
        nodes.fold(Usage::default(), |usage, node| match node.state {
            MachineState::Terminating => usage,
            MachineState::Stopped => usage.max(Usage::CLUSTER),
            _ => {
                usage.max(Usage::CLUSTER)
                    + policy.size(self.provider(), self.config(), &node.node_type).unwrap_or(Usage::NODE)
            }
        })
    }

    /// Room for the machines that there are, and those that the steps add.
    pub(super) fn claim<'a>(
        &self,
        view: &View,
        steps: impl IntoIterator<Item = &'a Step>,
        dry: bool,
    ) -> Result<Option<Claim>> {
        let mut added = steps.into_iter().filter(|step| adds_a_machine(step)).peekable();
        if !self.is_hosted() || added.peek().is_none() {
            return Ok(None);
        }
        let (policy, there) = (self.launcher.policy(), self.usage_of(view).max(Usage::CLUSTER));
        let wanted = added
            .try_fold(there, |usage, step| Ok(usage + policy.size(self.provider(), self.config(), &step.node_type)?));
        self.launcher.claim(self.name().as_str(), wanted.map_err(unmeasured)?, dry)
    }

    /// Room for a managed cluster at its largest.
    pub(super) fn claim_most(&self, dry: bool) -> Result<Option<Claim>> {
        let most = self.launcher.policy().most(self.provider(), self.config()).map_err(unmeasured)?;
        self.launcher.claim(self.name().as_str(), most, dry)
    }

    pub(super) fn account(&self, view: &View) {
        if self.is_hosted() {
            self.launcher.account(self.name().as_str(), self.usage_of(view), view.asked, self.list_lag());
        }
    }

    pub(super) fn account_managed(&self, state: ClusterState, asked: Instant) {
        let usage = match state {
            ClusterState::Absent => Ok(Usage::default()),
            ClusterState::Stopped => Ok(Usage::CLUSTER),
            _ => self.launcher.policy().most(self.provider(), self.config()),
        };
        usage.into_iter().for_each(|usage| self.launcher.account(self.name().as_str(), usage, asked, self.list_lag()));
    }
}
