//! How a tenant's cluster differs from a user's: its name on the platform, and its limits.

use raylift_core::names::ClusterName;
use raylift_core::plan::{Action, ClusterState, MachineState, Origin, Step};
use raylift_core::tags;
use raylift_core::tenancy::Usage;
use tokio::time::Instant;

use super::Cluster;
use super::observe::{LocatedMachine, View};
use super::site::Location;
use crate::hosting::Reservation;
use crate::spec::ClusterSpec;
use crate::{Error, ErrorKind, Launcher, Result};

pub(super) fn adds_a_machine(step: &Step) -> bool {
    matches!(step.action, Action::Create | Action::Resume)
}

fn tagged_size(found: &LocatedMachine) -> Usage {
    found.machine.tag(tags::SIZE).and_then(Usage::from_tag).unwrap_or_default()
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

    pub(super) fn check_is_own(&self, view: &View) -> Result<()> {
        let is_foreign = view.owner.is_some() || view.observed.nodes.iter().any(|node| node.origin == Origin::Foreign);
        // Its controller goes on with the others.
        if self.is_hosted() && is_foreign && !self.is_controller { Err(self.not_adopted()) } else { Ok(()) }
    }

    fn size(&self, node_type: &str) -> Result<Usage> {
        self.launcher.policy().size(self.site.manifest(), self.config(), node_type).map_err(unmeasured)
    }

    /// So that no later edit of the file makes the machine count as less.
    pub(super) fn size_tag(&self, node_type: &str) -> Option<(String, String)> {
        Some((tags::SIZE.to_owned(), self.is_hosted().then(|| self.size(node_type).ok())??.to_tag()))
    }

    fn usage_of(&self, view: &View) -> Usage {
        let nodes = view.observed.nodes.iter().zip(view.machines.values()).filter(|(node, _)| node.counts());
        nodes.fold(Usage::default(), |usage, (node, found)| match node.state {
            MachineState::Terminating => usage,
            MachineState::Stopped => usage.max(Usage::CLUSTER),
            _ => usage.max(Usage::CLUSTER) + self.size(&node.node_type).unwrap_or(Usage::NODE).max(tagged_size(found)),
        })
    }

    /// Room for the machines that there are, and those that the steps add.
    pub(super) fn claim<'a>(
        &self,
        view: &View,
        steps: impl IntoIterator<Item = &'a Step>,
        dry: bool,
    ) -> Result<Option<Reservation>> {
        if !self.is_hosted() {
            return Ok(None);
        }
        let (mut wanted, mut adds) = (self.usage_of(view).max(Usage::CLUSTER), false);
        for step in steps {
            if adds_a_machine(step) {
                let found = step.id.as_ref().and_then(|id| view.node(id));
                let was = found.map(|(_, found)| tagged_size(found)).unwrap_or_default();
                (wanted, adds) = (wanted + self.size(&step.node_type)?.max(was), true);
            } else if step.action == Action::Replace && !self.is_controller {
                // Before the old machine goes. It counts at the larger of the two sizes already.
                self.size(&step.node_type)?;
            }
        }
        if adds || !self.is_controller { self.launcher.claim(self.name().as_str(), wanted, dry) } else { Ok(None) }
    }

    /// A managed cluster at its largest, by its file or by one that the platform may still have.
    fn most(&self) -> Result<Usage> {
        let most = self.launcher.policy().most(self.site.manifest(), self.config()).map_err(unmeasured)?;
        Ok(most.max(self.site.spec.was.unwrap_or_default()))
    }

    /// The record for a managed cluster that may not have all of its file yet.
    pub(super) fn unsettled_spec(&self) -> Result<ClusterSpec> {
        let recorded =
            self.launcher.store.record(self.name().as_str())?.filter(|record| !record.removed && self.is_hosted());
        let recorded =
            recorded.and_then(|record| Location::new(&self.launcher, record.spec, Default::default(), false).ok());
        let was = recorded.and_then(|site| Self::new(&self.launcher, site).most().ok());
        Ok(ClusterSpec { was, ..self.site.spec.clone() })
    }

    /// Room for a managed cluster at its largest.
    pub(super) fn claim_most(&self, dry: bool) -> Result<Option<Reservation>> {
        let policy = self.launcher.policy();
        let sized_by = self.site.spec.prepared.as_ref().and_then(|prepared| prepared.sized_by.as_ref());
        if let Some((what, limit)) = sized_by.zip(policy.limits.on_size()) {
            let why = format!("the tenant has a limit on `{limit}`, and this cluster's size is left to {what}");
            return Err(unmeasured(why).hint("describe it with `available_node_types`"));
        }
        self.launcher.claim(self.name().as_str(), self.most()?, dry)
    }

    pub(super) fn account(&self, view: &View) {
        if self.is_hosted() && view.owner.is_none() {
            // A host that cannot be asked may still be a node, and one that is being removed is still billed.
            let nodes = view.observed.nodes.iter().zip(view.machines.values());
            let unsure = nodes.filter(|(node, _)| !node.counts() || node.state == MachineState::Terminating);
            let (name, certain) = (self.name().as_str(), self.usage_of(view));
            let possible = unsure.fold(certain, |usage, (node, found)| {
                usage.max(Usage::CLUSTER) + self.size(&node.node_type).unwrap_or(Usage::NODE).max(tagged_size(found))
            });
            let seen = certain.max(self.launcher.counted_part(name, possible));
            self.launcher.account(name, seen, view.asked, self.list_lag());
        }
    }

    pub(super) fn account_managed(&self, state: ClusterState, asked: Instant) {
        let usage = match state {
            ClusterState::Absent => Ok(Usage::default()),
            ClusterState::Stopped => Ok(Usage::CLUSTER),
            _ => self.most(),
        };
        usage.into_iter().for_each(|usage| self.launcher.account(self.name().as_str(), usage, asked, self.list_lag()));
    }
}
