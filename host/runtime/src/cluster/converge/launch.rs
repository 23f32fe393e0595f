//! Starting a plan's steps: the lock and the records first, then the tasks.

use std::sync::Arc;

use raylift_core::config::Config;
use raylift_core::plan::{Action, Awaiting, Origin, Plan, Step};
use raylift_core::tags;

use super::{Converge, key};
use crate::cluster::Spec;
use crate::cluster::head::Applied;
use crate::cluster::lock::Lock;
use crate::cluster::observe::View;
use crate::cluster::site::Site;
use crate::cluster::update::{Update, is_booting};
use crate::event::Phase;
use crate::node::setup::{Guard, stop_monitor};
use crate::{Error, ErrorKind, Result};

impl Converge {
    /// Takes in the places that the head knows and this computer does not. Says whether there were any.
    pub(super) fn learn_places(&mut self, view: &View) -> bool {
        let (cluster, before) = (&self.run.cluster, self.elsewhere.len());
        for place in view.head_files.applied.iter().flat_map(|applied| &applied.places).take(16) {
            if std::iter::once(&cluster.site).chain(&self.elsewhere).any(|site| site.spec.location == place.location) {
                continue;
            }
            // A head may say where to look, but never how to log in.
            let mut json = cluster.site.spec.config.json().clone();
            for key in ["provider", "available_node_types", "head_node_type"] {
                json[key] = place.config[key].clone();
            }
            let Some(config) = Config::try_from(json)
                .ok()
                .filter(|config| !config.json()["provider"].to_string().contains("${secret:"))
            else {
                continue;
            };
            let prepared =
                cluster.site.spec.prepared.clone().map(|prepared| crate::plugin::machine::Prepared {
                    node_types: serde_json::Value::Null,
                    ..prepared
                });
            let spec = Spec { config, location: place.location.clone(), prepared, ..cluster.site.spec.clone() };
            self.elsewhere.extend(Site::new(&cluster.launcher, spec, Default::default(), false).ok().map(Arc::new));
        }
        self.elsewhere.len() > before
    }

    fn former_places(&self) -> Vec<&Spec> {
        self.elsewhere.iter().filter(|site| !site.vacated).map(|site| &site.spec).collect()
    }

    async fn record_on_head(&self, view: &View, former: &[&Spec]) -> Result<()> {
        let (cluster, digest) = (&self.run.cluster, self.run.digest());
        let Some(shell) = view.head_shell() else { return Ok(()) };
        let previous = view.head_files.applied.clone().unwrap_or_default();
        let specs: Vec<_> = former
            .iter()
            .copied()
            .filter(|spec| spec.plugin == cluster.provider())
            .chain([&cluster.site.spec])
            .collect();
        let generation = previous.generation.saturating_add((previous.digest != digest).into());
        if generation != previous.generation
            || !previous.places.iter().map(|place| &place.location).eq(specs.iter().map(|spec| &spec.location))
        {
            self.lock.confirm().await?;
            Applied::new(generation, &digest, cluster.actor(), &specs).write(&shell).await?;
        }
        cluster.launcher.store.set_generation(cluster.name().as_str(), generation, &digest)
    }

    /// Remembers a cluster that is as it should be, so that its name works on this computer too.
    pub(super) async fn record_success(&self, view: &View) -> Result<()> {
        let (cluster, store) = (&self.run.cluster, &self.run.cluster.launcher.store);
        if !self.run.is_up() {
            return Ok(());
        }
        store.save(&cluster.site.spec, &[])?;
        if !self.elsewhere.is_empty() {
            store.vacate_all_but(cluster.name().as_str(), &cluster.site.spec.location)?;
        }
        match view.head_files.applied.as_ref().filter(|applied| applied.digest == self.run.digest()) {
            _ if self.lock.is_held() => self.record_on_head(view, &[]).await,
            Some(applied) => store.set_generation(cluster.name().as_str(), applied.generation, &applied.digest),
            None => Ok(()),
        }
    }

    /// Says whether the plan is stale, as it is after any wait for the lock. `awaiting` is set while
    /// a new head does not answer yet.
    pub(super) async fn take_lock(&mut self, view: &View, awaiting: &mut bool) -> Result<bool> {
        let run = self.run.clone();
        if self.lock.is_held() {
            return Ok(false);
        }
        if !self.leases() {
            self.lock = run.cluster.lock_locally().await?;
            return Ok(true);
        }
        let leaving = self.busy.values().any(|(step, _)| step.head);
        let (Some((_, found)), Some(shell), false) = (view.head(), view.head_shell(), leaving) else {
            return Ok(false);
        };
        match run.cluster.lease(&shell).await {
            Ok(lease) => self.lock = lease,
            // Only a removal goes on without the lock of a head that does not answer.
            Err(error) if !run.is_up() && error.kind != ErrorKind::Local => return Ok(false),
            Err(error) if is_booting(found, &error) => {
                if self.waits.check("lease", Awaiting::Machine, &error.message, &run.cluster.config().raylift)? {
                    run.cluster.launcher.progress("head", Phase::Connecting, &error.message);
                }
                *awaiting = true;
                return Ok(false);
            }
            Err(error) => return Err(self.with_leftovers(error.context("node `head`"), view)),
        }
        Ok(true)
    }

    fn may_start(&self, step: &Step) -> bool {
        let needs_head = step.action == Action::Create && !step.head && self.run.role(step).self_starting;
        let unlocked =
            step.action == Action::Create || (step.head && step.action == Action::Replace) || !self.run.is_up();
        (self.lock.is_held() || unlocked) && !(needs_head && self.board.borrow().meeting.is_none())
    }

    /// What must be on record, or stopped, before the first change under a lock.
    async fn before_changes(&mut self, view: &View) -> Result<()> {
        let run = self.run.clone();
        let store = &run.cluster.launcher.store;
        if run.is_up() {
            store.save(&run.cluster.site.spec, &self.former_places())?;
        } else if store
            .record(run.cluster.name().as_str())
            .is_ok_and(|record| record.is_none_or(|record| record.removed))
        {
            // A `down` that fails leaves a record to come back to, but does not depend on one.
            let _ = store.save(&run.cluster.site.spec, &self.former_places());
        }
        if !self.lock.is_held() {
            return Ok(());
        }
        let from_ray = view.head().is_some_and(|(node, found)| {
            node.origin == Origin::Foreign && found.machine.tag(tags::CLUSTER_ID).is_none()
        });
        if let Some(shell) = view.head_shell().filter(|_| from_ray) {
            run.cluster.launcher.progress("head", Phase::SettingUp, "stopping Ray's own autoscaler");
            match stop_monitor(&shell).await {
                Err(error) if run.is_up() && view.gcs.is_some() => return Err(error),
                _ => {}
            }
        }
        if run.is_up() { self.record_on_head(view, &self.former_places()).await } else { Ok(()) }
    }

    fn spawn(&mut self, steps: Vec<Step>, task: impl Future<Output = Result<Vec<Result<()>>>> + Send + 'static) {
        let (lock, ended) = (self.lock.clone(), steps.clone());
        let handle = self.tasks.spawn(async move {
            let results = async { lock.confirm().await.and(Ok(task))?.await }
                .await
                .unwrap_or_else(|error| vec![Err(error); ended.len()]);
            ended.into_iter().zip(results).collect()
        });
        for step in steps {
            self.unfinished.insert(step.name.clone(), key(&step));
            self.busy.insert(key(&step), (step, handle.clone()));
        }
    }

    pub(super) async fn launch(&mut self, plan: &Plan, changes: &[&Step], view: &View) -> Result<()> {
        let changes: Vec<_> = changes.iter().copied().filter(|step| self.may_start(step)).collect();
        if changes.is_empty() {
            return Ok(());
        }
        self.before_changes(view).await?;
        self.first_plan.get_or_insert_with(|| plan.lines());
        let (run, launcher) = (self.run.clone(), self.run.cluster.launcher.clone());
        let (mut creates, mut removals) = (Vec::new(), Vec::new());
        for step in changes {
            if self.is_exhausted(step) && step.action != Action::Terminate {
                self.fail(
                    step,
                    Error::new(ErrorKind::NodeFailed, format!("`{}` does not last: {}", step.verb(), step.reason)),
                );
                continue;
            }
            *self.tries.entry((step.name.clone(), step.verb())).or_default() += 1;
            match (step.action, step.id.as_ref().and_then(|id| view.node(id))) {
                (Action::Update(work), Some((node, found))) => {
                    if step.head && work.start {
                        // Workers that joined the Ray that this replaces must join again.
                        crate::launcher::lock(&run.memory).touched.clear();
                    }
                    let (lock, board, cluster_id) = (self.lock.clone(), self.board.clone(), view.cluster_id.clone());
                    let update = Update {
                        run: run.clone(),
                        lock,
                        board,
                        step: step.clone(),
                        work,
                        found: found.clone(),
                        applied: node.applied.clone(),
                        cluster_id,
                    };
                    self.spawn(vec![step.clone()], async move { Ok(vec![update.apply().await]) });
                }
                (_, Some((_, found))) => {
                    launcher.progress(&step.name, Phase::Removing, "removing");
                    removals.push((step.clone(), found.clone()));
                }
                (_, None) => {
                    launcher.progress(&step.name, Phase::Creating, "creating");
                    creates.push(step.clone());
                }
            }
        }
        if !creates.is_empty() {
            let (run, steps, cluster_id, meeting) =
                (run.clone(), creates.clone(), view.cluster_id.clone(), self.board.borrow().meeting.clone());
            self.spawn(creates, async move {
                Ok(run
                    .create(&steps, &cluster_id, meeting.as_ref())
                    .await?
                    .into_iter()
                    .map(|id| id.map(drop))
                    .collect())
            });
        }
        if !removals.is_empty() {
            let loses_head = removals.iter().any(|(step, _)| step.id.as_ref() == view.head().map(|(node, _)| &node.id));
            let (steps, machines): (Vec<_>, Vec<_>) = removals.into_iter().unzip();
            self.spawn(steps, async move { Ok(run.terminate(&machines).await) });
            // The lease goes with the head, once the task has ended.
            if loses_head && self.leases() {
                self.lock = Lock::None;
            }
        }
        Ok(())
    }
}
