//! `stop` and `start`: powering machines off and on, with their disks kept.

use futures_util::future::{join_all, try_join_all};
use raylift_core::api::{Error, Result};
use raylift_core::plan::Step;
use raylift_core::tags;
use raylift_sys::lock;

use super::Reconciliation;
use crate::machines::observe::LocatedMachine;

impl Reconciliation {
    pub(crate) async fn power(
        &self,
        on: bool,
        machines: &[(Step, LocatedMachine)],
    ) -> Result<Vec<Result<()>>> {
        let provider = &self.cluster.location.provider;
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
            provider.power(true, &ids).await?;
            mark.await;
        } else {
            mark.await;
            provider.power(false, &ids).await?;
        }
        ids.iter().for_each(|id| lock(&self.pending).switch(id, on));
        Ok(vec![Ok(()); ids.len()])
    }
}
