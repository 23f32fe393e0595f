//! Counting each machine of a tenant's own plugin, from the request for it until the request to end it.

use raylift_core::api::{ErrorKind, Result};
use raylift_core::plan::{Goal, MachineState, Step};
use raylift_core::tags;
use raylift_core::tenancy::Usage;

use super::observe::{LocatedMachine, View};
use crate::cluster::Cluster;
use crate::hosting::ledger::Ledger;
use crate::hosting::requested::RequestedMachine;
use crate::location::Location;

const HEAD: &str = "head";

pub(crate) fn slot_of(step: &Step) -> String {
    format!(
        "{}/{}/{}",
        if step.head { HEAD } else { "worker" },
        step.slot,
        step.node_type
    )
}

/// What a cluster's requested machines count as, without those whose slots are about to get other machines.
pub(crate) fn requested_usage<P>(cluster: &Cluster<P>, refilled: &[String]) -> Result<Usage> {
    let Some(Requests { ledger, cluster }) = Requests::of(cluster) else {
        return Ok(Usage::default());
    };
    let kept = ledger
        .requested(cluster)?
        .into_iter()
        .filter(|machine| !refilled.contains(&machine.slot));
    Ok(kept.fold(Usage::default(), |usage, machine| {
        usage.max(Usage::CLUSTER) + machine.size
    }))
}

pub(crate) struct Requests<'a> {
    ledger: &'a Ledger,
    cluster: &'a str,
}

impl<'a> Requests<'a> {
    /// None unless a server runs the cluster with a plugin that its tenant has uploaded.
    pub(crate) fn of<P>(cluster: &'a Cluster<P>) -> Option<Self> {
        let hosting = cluster
            .hosting
            .as_ref()
            .filter(|_| !cluster.location.plugin.builtin)?;
        Some(Self {
            ledger: &hosting.quota.ledger,
            cluster: cluster.name().as_str(),
        })
    }

    pub(crate) fn add(&self, machines: &[RequestedMachine]) -> Result<()> {
        self.ledger.add_requested(self.cluster, machines)
    }

    pub(crate) fn remove(&self, is_ended: impl Fn(&RequestedMachine) -> bool) -> Result<()> {
        self.ledger.remove_requested(self.cluster, is_ended)
    }

    /// For machines that the plugin has agreed to delete or power off.
    pub(crate) fn ended(&self, machines: &[&LocatedMachine]) -> Result<()> {
        self.remove(|requested| {
            machines.iter().any(
                |LocatedMachine {
                     location, machine, ..
                 }| {
                    requested.location == location.spec.location
                        && match &requested.id {
                            Some(id) => *id == machine.id,
                            None => machine.tag(tags::NAME) == Some(&requested.name),
                        }
                },
            )
        })
    }

    /// A plan has no step for a machine that is unlisted or said to be stopped. This asks to end those too, so that they stop counting.
    pub(crate) async fn end_the_rest(
        &self,
        location: &Location,
        view: &View,
        goal: Goal,
    ) -> Result<()> {
        for requested in self.ledger.requested(self.cluster)? {
            let Some(id) = requested
                .id
                .as_ref()
                .filter(|_| requested.location == location.spec.location)
            else {
                continue;
            };
            let mut listed = view
                .machines
                .values()
                .map(|found| &found.machine)
                .chain(&view.cached);
            let (ids, provider) = (std::slice::from_ref(id), &location.provider);
            let asked = match (listed.find(|machine| machine.id == *id), goal) {
                (Some(machine), _) if machine.state == MachineState::Stopped => {
                    provider.power(false, ids).await
                }
                (Some(_), _) => continue,
                (None, Goal::Stop) => provider.power(false, ids).await,
                (None, Goal::Shrink { .. }) if requested.slot.starts_with(HEAD) => continue,
                (None, _) => provider.terminate(ids).await,
            };
            match asked {
                Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
                _ => self.remove(|other| {
                    other.location == requested.location && other.slot == requested.slot
                })?,
            }
        }
        Ok(())
    }

    /// Asks to delete machines that the plugin no longer lists. Most likely they are gone, which is no error.
    pub(crate) async fn delete_unlisted(
        &self,
        location: &Location,
        is_chosen: impl Fn(&RequestedMachine) -> bool,
    ) -> Result<()> {
        let is_chosen = |machine: &RequestedMachine| {
            machine.location == location.spec.location && is_chosen(machine)
        };
        let machines = self.ledger.requested(self.cluster)?;
        let ids: Vec<_> = machines
            .iter()
            .filter(|machine| is_chosen(machine))
            .filter_map(|machine| machine.id.clone())
            .collect();
        if !ids.is_empty() {
            location.provider.terminate(&ids).await?;
        }
        self.remove(is_chosen)
    }
}
