//! Bringing one machine up to date. The head and all workers do this at once.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use raylift_core::api::{Error, ErrorKind, Phase, Result};
use raylift_core::config::Recipe;
use raylift_core::digests::StepDigests;
use raylift_core::hash::digest;
use raylift_core::plan::{Action, Step, Touched, Work};
use raylift_core::shell::Variables;
use raylift_core::tags::{self, Tags};

use raylift_remote::node::Shell;
use raylift_remote::node::log::SetupLog;
use raylift_remote::node::mounts::Mount;
use raylift_remote::node::setup::{Guard, Setup};
use raylift_remote::node::spread::Spread;
use raylift_remote::scripts;
use raylift_sys::backoff::Backoff;
use raylift_sys::lock;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::Reconciliation;
use super::progress::{PastSetup, SetupProgress};
use super::waits::with_likely_causes;
use crate::cluster::lock::ClusterLock;
use crate::machines::head::wanted_ports;
use crate::machines::mounts::{MountScan, keeps_pristine_copies};
use crate::machines::observe::LocatedMachine;

pub(crate) struct Update {
    pub(crate) run: Arc<Reconciliation>,
    pub(crate) lock: ClusterLock,
    pub(crate) progress: watch::Sender<SetupProgress>,
    pub(crate) step: Step,
    pub(crate) work: Work,
    pub(crate) found: LocatedMachine,
    pub(crate) applied: StepDigests,
    pub(crate) cluster_id: String,
    pub(crate) scan: Arc<MountScan>,
}

impl Update {
    async fn tag(&self, tags: Tags) -> Result<()> {
        self.lock.confirm().await?;
        let id = &self.found.machine.id;
        self.found.location.provider.set_tags(id, &tags).await?;
        lock(&self.run.pending).tag(id, &tags);
        Ok(())
    }

    /// Records the digests, which are all that a later run knows of this one.
    async fn record(&self, digests: &StepDigests, status: &str, mut more: Tags) -> Result<()> {
        more.extend(
            digests
                .to_tags()
                .into_iter()
                .filter(|(key, _)| key != tags::LAUNCH),
        );
        more.insert(tags::STATUS.into(), status.into());
        self.tag(more).await
    }

    /// The error has the kind `Cancelled`, since the head's own failure says all that there is to say.
    pub(super) async fn await_head<T>(
        &self,
        log: &SetupLog,
        part: impl Fn(&SetupProgress) -> Option<T>,
    ) -> Result<T> {
        if part(&self.progress.borrow()).is_none() {
            log.step(Phase::Waiting, "waiting for the head", None);
        }
        let mut progress = self.progress.subscribe();
        let reached = progress
            .wait_for(|progress| progress.head_failed || part(progress).is_some())
            .await
            .ok()
            .and_then(|progress| part(&progress));
        reached.ok_or_else(|| Error::new(ErrorKind::Cancelled, "the head did not start"))
    }

    /// A new machine refuses connections and keys for a while. A host that was there before does not.
    async fn connect(&self, setup: &Setup<'_, ClusterLock>) -> Result<()> {
        let deadline = Instant::now() + self.run.cluster.config().raylift.boot_timeout();
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(3));
        loop {
            match setup.shell.transport.open().await {
                Err(error) if is_booting(&self.found, &error) && Instant::now() < deadline => {
                    self.run.cluster.reporter.progress(
                        &setup.log.node,
                        Phase::Connecting,
                        &error.message,
                    );
                    sleep(backoff.next_wait()).await;
                }
                Err(error) if is_booting(&self.found, &error) => {
                    return Err(with_likely_causes(&self.run.cluster, error).await);
                }
                outcome => return outcome,
            }
        }
    }

    /// A directory's name and the start of a file's, which change when the setup is to be run again.
    fn setup_revision(&self) -> String {
        let desired = &self.run.desired;
        let roles = desired.workers.iter().chain([&desired.head]);
        let digests: BTreeSet<_> = roles
            .map(|role| (&role.digests.setup, &role.digests.files))
            .collect();
        let rerun = if self.run.options.rerun_setup {
            self.run.nonce.as_str()
        } else {
            ""
        };
        format!("{}/{rerun}", digest(&serde_json::json!(digests)))
    }

    /// The hosts of one machine take each step together, so one cannot wait for another's setup.
    fn is_own_host(&self, name: &str) -> bool {
        let index = name.strip_prefix(&self.step.name);
        index.is_some_and(|rest| {
            rest.is_empty()
                || rest
                    .strip_prefix('.')
                    .is_some_and(|it| it.parse::<u32>().is_ok())
        })
    }

    /// Two installs into one shared home would ruin each other, so one host goes first.
    async fn await_first_in_home(&self, setup: &Setup<'_, ClusterLock>) -> Result<()> {
        let args =
            [&setup.shell.cluster_slug, &self.run.nonce, &setup.log.node].map(String::as_str);
        let first = setup
            .shell
            .transport
            .script(scripts::FIRST_IN_HOME, &args, b"")
            .await?
            .stdout;
        let first = first.trim_end_matches('\n');
        if !first.is_empty()
            && !self.is_own_host(first)
            && !self.progress.borrow().past_setup.contains(first)
        {
            setup.log.step(
                Phase::Waiting,
                &format!("waiting for `{first}`, which has the same home directory"),
                None,
            );
            let mut progress = self.progress.subscribe();
            let _ =
                tokio::time::timeout(self.run.cluster.config().raylift.command_timeout(), async {
                    progress
                        .wait_for(|progress| progress.past_setup.contains(first))
                        .await
                        .is_ok()
                })
                .await;
        }
        Ok(())
    }

    fn spread(&self) -> Option<Arc<Spread>> {
        let (head, config) = (
            self.progress.borrow().head_connection.clone()?,
            self.run.cluster.config(),
        );
        // The most that may ask, since the autoscaler does not know how many more are to come.
        self.run.spread.get(
            &head,
            config.max_workers as usize,
            config.raylift.command_timeout(),
        )
    }

    pub(super) fn used_before(&self) -> bool {
        !lock(&self.run.pending)
            .created
            .contains(&self.found.machine.id)
            || self.found.machine.tag(tags::STATUS) != Some(tags::UNINITIALIZED)
    }

    fn has_setup(&self, recipe: &Recipe) -> bool {
        !(recipe.initialization.is_empty()
            && recipe.setup.is_empty()
            && recipe.container.is_none()
            && self.scan.mounts.is_empty()
            && self.run.cluster.location.spec.environment.is_empty())
    }

    /// Waits until this machine may be changed. Returns the variables for its commands, and the head
    /// where files are to be copied from there.
    async fn await_turn(
        &self,
        setup: &Setup<'_, ClusterLock>,
        work: Work,
    ) -> Result<(Variables, Option<Shell>)> {
        let (mut env, mut from_head) = (Variables::new(), None);
        if !self.step.head && work.setup {
            let address = self
                .await_head(&setup.log, |progress| progress.head_ip.clone())
                .await?;
            env.push((
                "RAY_HEAD_IP".into(),
                self.head_address_for(setup, address).await?,
            ));
        }
        // These waits come before a turn in a shared home is taken, since the head may need that turn first.
        let bytes = self.scan.mounts.iter().map(Mount::bytes).sum();
        if !self.step.head
            && work.files
            && self
                .spread()
                .is_some_and(|spread| spread.suits(&setup.shell, bytes))
        {
            self.await_head(&setup.log, |progress| progress.head_has_files.then_some(()))
                .await?;
        }
        if !self.step.head
            && work.files
            && !self.run.cluster.config().cluster_synced_files.is_empty()
        {
            from_head = Some(
                self.await_head(&setup.log, |progress| progress.head_shell.clone())
                    .await?,
            );
        }
        if !setup.shell.transport.is_local()
            && (work.files || work.setup)
            && self.has_setup(setup.recipe)
            && self.step.action != Action::Refresh
        {
            self.await_first_in_home(setup).await?;
        }
        Ok((env, from_head))
    }

    /// Everything before the setup commands.
    async fn prepare_host(&self, setup: &Setup<'_, ClusterLock>, work: Work) -> Result<Variables> {
        let has_resolved = work.start && self.begin_environment(setup).await?;
        let (env, head) = self.await_turn(setup, work).await?;
        if work.files {
            let pristine = keeps_pristine_copies(&self.run.cluster)
                && !(setup.ray.head && self.run.is_autoscaling());
            let ready_head = self
                .progress
                .borrow()
                .head_shell
                .clone()
                .filter(|_| !setup.ray.head);
            setup
                .mount(
                    &self.scan.mounts,
                    self.run.upload_options(),
                    pristine,
                    ready_head.as_ref(),
                )
                .await?;
            self.run.has_pristine_copies.fetch_or(
                pristine && setup.ray.head,
                std::sync::atomic::Ordering::Relaxed,
            );
        }
        if setup.ray.head {
            self.progress
                .send_modify(|progress| progress.head_has_files = true);
        }
        // A controller on the head has no uplink to spare, and may copy these every few seconds.
        let spreads = self.run.cluster.location.spec.on_head.is_none();
        let (on_host, in_container) = if setup.recipe.container.is_some() {
            (None, head)
        } else {
            (head, None)
        };
        if let Some(head) = on_host {
            setup.copy_from(&head, spreads).await?;
        }
        if work.setup {
            setup.initialize(&env).await?;
        }
        if work.container {
            setup
                .replace_container(&self.scan.mounts, self.used_before())
                .await?;
        }
        if let Some(head) = in_container {
            setup.copy_from(&head, spreads).await?;
        }
        if work.start {
            self.finish_environment(setup, has_resolved).await?;
        }
        Ok(env)
    }

    async fn start_host(&self, setup: &Setup<'_, ClusterLock>, index: usize) -> Result<()> {
        let host = &self.found.machine.hosts[index];
        match self.step.head && index == 0 {
            true => self.start_head(setup, host).await,
            false => self.start_worker(setup, host).await,
        }
    }

    /// Keeps `digests` true as it goes, so that after a failure only what is missing is done again.
    async fn steps(
        &self,
        setups: &[Setup<'_, ClusterLock>],
        recipe: &Recipe,
        digests: &mut StepDigests,
    ) -> Result<Touched> {
        let (mut work, wanted) = (self.work, &self.run.role(&self.step).digests);
        let past_setup = PastSetup(
            &self.progress,
            setups.iter().map(|setup| setup.log.node.clone()).collect(),
        );
        try_join_all(setups.iter().map(|setup| self.connect(setup))).await?;
        try_join_all(setups.iter().map(|setup| setup.shell.furnish_allocation())).await?;
        if !work.container
            && (work.setup || work.start)
            && try_join_all(
                setups
                    .iter()
                    .map(|setup| setup.has_lost_container(work.start)),
            )
            .await?
            .contains(&true)
        {
            work = Work {
                files: true,
                container: true,
                setup: true,
                start: true,
                ..work
            };
        }

        // What is about to be redone counts as undone until it has ended well.
        let pick = |redo: bool, done: &String| if redo { String::new() } else { done.clone() };
        let applied = &self.applied;
        *digests = StepDigests {
            launch: wanted.launch.clone(),
            files: pick(work.files, &applied.files),
            // Not empty, which would say that there is no container to remove.
            container: if work.container && !applied.container.is_empty() {
                "changing".into()
            } else {
                applied.container.clone()
            },
            setup: pick(work.setup, &applied.setup),
            start: pick(work.start, &applied.start),
        };
        if work.adopt
            || applied
                .to_tags()
                .iter()
                .any(|(key, digest)| *digest != digests.to_tags()[key] && !digest.is_empty())
        {
            let identity = if work.adopt {
                self.run.identity_tags(&self.step, &self.cluster_id)
            } else {
                Tags::new()
            };
            self.record(digests, tags::SETTING_UP, identity).await?;
        }

        let mut envs = Vec::new();
        // The hosts of an allocation have one home, so the first copies the files for all.
        let (first, rest) = setups.split_at(usize::from(setups[0].shell.is_allocation()));
        for some in [first, rest] {
            envs.extend(
                try_join_all(some.iter().map(|setup| self.prepare_host(setup, work))).await?,
            );
        }
        (digests.files, digests.container) = (wanted.files.clone(), wanted.container.clone());
        if work.setup {
            let revision = self.setup_revision();
            try_join_all(
                setups
                    .iter()
                    .zip(&envs)
                    .map(|(setup, env)| setup.set_up(env, &revision)),
            )
            .await?;
            digests.setup = wanted.setup.clone();
        }
        drop(past_setup);
        if self.step.head {
            self.progress.send_modify(|progress| {
                progress.head_shell = setups.first().map(|setup| setup.shell.clone())
            });
        }

        if work.adopt && !work.start && self.step.head && self.run.desired.expects_ray {
            setups[0].record_ray_settings().await?;
        }
        let mut ports = Tags::new();
        if work.start {
            if (work.files || work.setup) && self.has_setup(recipe) {
                self.record(digests, tags::SETTING_UP, Tags::new()).await?;
            }
            try_join_all(
                setups
                    .iter()
                    .enumerate()
                    .map(|(index, setup)| self.start_host(setup, index)),
            )
            .await?;
            digests.start = wanted.start.clone();
            if self.step.head {
                let wanted = wanted_ports(self.run.cluster.config(), &self.found.machine);
                ports = tags::from([
                    (tags::GCS_PORT, &wanted.gcs.to_string()),
                    (tags::DASHBOARD_PORT, &wanted.dashboard.to_string()),
                ]);
            }
        }
        self.record(digests, tags::UP_TO_DATE, ports).await?;
        Ok(if work.start {
            Touched::Started
        } else {
            Touched::Updated
        })
    }

    pub(crate) async fn apply(self) -> Result<()> {
        let (cluster, machine, step) = (&self.run.cluster, &self.found.machine, &self.step);
        if self.run.role(step).self_starting {
            return self
                .tag(self.run.identity_tags(step, &self.cluster_id))
                .await;
        }
        let recipe = cluster.config().recipe(step.head, &step.node_type);
        let spread = || self.spread();
        let setup = |index: usize| {
            let name = if index == 0 {
                step.name.clone()
            } else {
                format!("{}.{index}", step.name)
            };
            let shell = Shell {
                login: !self.run.options.normal_shells,
                ..self.found.shell(index)?
            };
            let log = SetupLog::open(&cluster.env, &cluster.reporter, cluster.name(), &name);
            log.write(&format!(
                "=== {} on {}: {}",
                step.verb(),
                machine.instance_id(index),
                step.reason
            ));
            Some(Setup {
                shell,
                log,
                config: cluster.config(),
                recipe: &recipe,
                guard: &self.lock,
                spread: &spread,
                ray: self.found.ray_identity(index),
            })
        };
        let setups = (0..machine.hosts.len().max(1))
            .map(setup)
            .collect::<Option<Vec<_>>>();
        let setups = setups.ok_or_else(|| {
            Error::new(
                ErrorKind::Plugin,
                "the provider lists it as running, but gives no way to reach it",
            )
        })?;

        let has_files = || {
            lock(&self.run.pending)
                .files
                .insert(machine.id.clone(), self.scan.digest.clone())
        };
        // The digests stay, since they tell what `up` applied.
        if step.action == Action::Refresh {
            try_join_all(
                setups
                    .iter()
                    .map(|setup| self.prepare_host(setup, self.work)),
            )
            .await?;
            has_files();
            return Ok(());
        }
        let mut digests = self.applied.clone();
        let mut error = match self.steps(&setups, &recipe, &mut digests).await {
            Ok(touched) => {
                lock(&self.run.pending)
                    .touched
                    .insert(machine.id.clone(), touched);
                self.work.files.then(has_files);
                return Ok(());
            }
            Err(error) => error,
        };
        setups[0].log.write(&format!(
            "=== failed: {}",
            error.message.lines().next().unwrap_or_default()
        ));
        if error.kind == ErrorKind::NodeFailed {
            // The error in hand matters more than one from marking it.
            let _ = self
                .record(&digests, tags::UPDATE_FAILED, Tags::new())
                .await;
            error.message += &format!("\nfull log: {}", setups[0].log.path.display());
        }
        Err(error)
    }
}

pub(crate) fn is_booting(found: &LocatedMachine, error: &Error) -> bool {
    let new = found.machine.tag(tags::STATUS) == Some(tags::UNINITIALIZED);
    !found.machine.outlives && new && matches!(error.kind, ErrorKind::Transient | ErrorKind::Denied)
}
