//! Powering machines off and on, with their disks kept.

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use raylift_core::api::{Error, Result};
use raylift_core::plan::Step;
use raylift_core::tags;
use raylift_sys::lock;

use super::Reconciliation;
use crate::hosting::requested::RequestedMachine;
use crate::machines::observe::LocatedMachine;
use crate::machines::requested::Requests;

impl Reconciliation {
    /// For machines that their plugin has agreed to delete or power off, or has refused to start.
    pub(super) fn stop_counting(&self, machines: &[&LocatedMachine]) {
        if let Some(requests) = Requests::of(&self.cluster) {
            self.cluster.reporter.tolerate(requests.ended(machines));
        }
    }

    /// Stops workers that are no longer needed, and marks them for their provider to use again. One result for each.
    pub(super) async fn cache(&self, machines: Vec<&LocatedMachine>) -> Vec<Result<()>> {
        let mark = &tags::from([(tags::CACHED, "yes")]);
        let mut results = Vec::new();
        for batch in machines.chunk_by(|one, other| Arc::ptr_eq(&one.location, &other.location)) {
            let provider = &batch[0].location.provider;
            let ids: Vec<_> = batch.iter().map(|found| found.machine.id.clone()).collect();
            let marked = join_all(ids.iter().map(|id| provider.set_tags(id, mark))).await;
            // A tag that fails must not keep a machine running.
            let stopped = provider.power(false, &ids).await;
            if stopped.is_ok() {
                self.stop_counting(batch);
            }
            for (id, marked) in ids.iter().zip(marked) {
                if stopped.is_ok() {
                    lock(&self.pending).switch(id, false);
                }
                results.push(stopped.clone().and(marked));
            }
        }
        results
    }

    pub(crate) async fn power(
        &self,
        on: bool,
        machines: &[(Step, LocatedMachine)],
    ) -> Result<Vec<Result<()>>> {
        let groups =
            machines.chunk_by(|one, other| Arc::ptr_eq(&one.1.location, &other.1.location));
        let outcomes = join_all(groups.map(|group| self.power_in_one_location(on, group))).await;
        outcomes.into_iter().try_for_each(|outcome| outcome)?;
        Ok(vec![Ok(()); machines.len()])
    }

    async fn power_in_one_location(
        &self,
        on: bool,
        machines: &[(Step, LocatedMachine)],
    ) -> Result<()> {
        let provider = &machines[0].1.location.provider;
        // It boots like a new machine, and has no Ray until it is given one.
        let afresh = &tags::from([
            (tags::STATUS, tags::UNINITIALIZED),
            (tags::START, ""),
            (tags::AUTOSTOPPED, ""),
        ]);
        let reached: Vec<_> = machines
            .iter()
            .filter(|(step, _)| on && !self.role(step).self_starting)
            .collect();
        try_join_all(reached.into_iter().map(|(_, found)| async move {
            provider.set_tags(&found.machine.id, afresh).await?;
            lock(&self.pending).tag(&found.machine.id, afresh);
            Ok::<_, Error>(())
        }))
        .await?;
        let ids: Vec<_> = machines
            .iter()
            .map(|(_, found)| found.machine.id.clone())
            .collect();
        let kept = &tags::from([(tags::KEPT, if on { "" } else { "yes" })]);
        let marked = machines
            .iter()
            .filter(|(step, found)| !step.head && found.machine.tag(tags::KEPT).is_some() == on);
        // A tag that fails must not keep a machine running.
        let mark = join_all(marked.map(|(_, found)| provider.set_tags(&found.machine.id, kept)));
        if on {
            if let Some(requests) = Requests::of(&self.cluster) {
                let describe = |(step, found): &(Step, LocatedMachine)| RequestedMachine {
                    id: Some(found.machine.id.clone()),
                    ..self.requested(step)
                };
                requests.add(&Vec::from_iter(machines.iter().map(describe)))?;
            }
            let started = provider.power(true, &ids).await;
            if started.as_ref().is_err_and(|error| !error.may_yet_arrive()) {
                self.stop_counting(&Vec::from_iter(machines.iter().map(|(_, found)| found)));
            }
            started?;
            mark.await;
        } else {
            mark.await;
            provider.power(false, &ids).await?;
            self.stop_counting(&Vec::from_iter(machines.iter().map(|(_, found)| found)));
        }
        ids.iter().for_each(|id| lock(&self.pending).switch(id, on));
        Ok(())
    }
}
