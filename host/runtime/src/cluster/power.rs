//! `stop` and `start`: powering machines off and on, with their disks kept.

use futures_util::future::{join_all, try_join_all};
use raylift_core::plan::{Goal, Step};
use raylift_core::tags;

use super::observe::{LocatedMachine, ObserveOptions};
use super::run::Reconciliation;
use super::{Cluster, DownOptions, Removal, Summary, UpOptions};
use crate::launcher::lock;
use crate::{Error, ErrorKind, Result};

impl Reconciliation {
    pub(super) async fn power(&self, on: bool, machines: &[(Step, LocatedMachine)]) -> Result<Vec<Result<()>>> {
        let provider = &self.cluster.site.provider;
        // It boots like a new machine, and has no Ray until it is given one.
        let afresh = &tags::from([(tags::STATUS, tags::UNINITIALIZED), (tags::START, ""), (tags::AUTOSTOPPED, "")]);
        let reached: Vec<_> = machines.iter().filter(|(step, _)| on && !self.role(step).self_starting).collect();
        try_join_all(reached.into_iter().map(|(_, found)| async move {
            provider.set_tags(&found.machine.id, afresh).await?;
            lock(&self.memory).tag(&found.machine.id, afresh);
            Ok::<_, Error>(())
        }))
        .await?;
        let ids: Vec<_> = machines.iter().map(|(_, found)| found.machine.id.clone()).collect();
        let kept = &tags::from([(tags::KEPT, if on { "" } else { "yes" })]);
        let marked =
            machines.iter().filter(|(step, found)| !step.head && found.machine.tag(tags::KEPT).is_some() == on);
        // A tag that fails must not keep a machine running.
        let mark = join_all(marked.map(|(_, found)| provider.set_tags(&found.machine.id, kept)));
        if on {
            provider.power(true, &ids).await?;
            mark.await;
        } else {
            mark.await;
            provider.power(false, &ids).await?;
        }
        ids.iter().for_each(|id| lock(&self.memory).switch(id, on));
        Ok(vec![Ok(()); ids.len()])
    }
}

impl Cluster {
    fn check_can_suspend(&self) -> Result<()> {
        if self.site.provider.guest.plugin.can_suspend() {
            return Ok(());
        }
        let message = format!("`{}` cannot stop machines and keep their disks", self.provider());
        Err(Error::new(ErrorKind::Usage, message)
            .hint("`raylift down` removes the cluster, and `raylift up` makes it again"))
    }

    /// Powers every machine off. Of the options, only `dry_run`, `adopt` and `confirm` count.
    pub async fn stop(&self, options: &DownOptions) -> Result<Removal> {
        self.check_can_suspend()?;
        if self.is_managed() {
            return self.managed_stop(options).await;
        }
        let outcome = self.ending(Goal::Stop, options).finish().await;
        outcome.view.as_ref().map_err(Error::clone)?;
        if !options.dry_run {
            self.launcher.tolerate(self.stop_controller_here().await);
        }
        Ok(Removal::of(self, outcome))
    }

    /// Starts it as it was launched from this computer, or else as its file says. Only `up` applies an edit.
    pub async fn start(&self, options: &UpOptions) -> Result<Summary> {
        self.check_can_suspend()?;
        if self.is_managed() {
            return self.managed_start(options).await;
        }
        if self.observe(&ObserveOptions { skip_ray: true, ..ObserveOptions::default() }).await?.head().is_none() {
            let message = format!("cluster `{}` has no head to start", self.name());
            return Err(Error::new(ErrorKind::NotFound, message).hint("make it with `raylift up`"));
        }
        let Some(spec) = self.recorded().filter(|spec| spec.location == self.site.spec.location) else {
            return self.up(options).await;
        };
        let options = options.clone().with(spec.flags);
        if spec.config.json() != self.site.spec.config.json() {
            self.launcher.note("the file has changed since the launch; `up` applies that");
        }
        Self { site: self.site_at(spec, false)?, cache_entry: None, ..self.clone() }.up(&options).await
    }
}
