//! Giving a node its Python environment. The head resolves the versions, and the workers install the head's.

use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::config::environment::{EnvironmentUse, PythonEnvironment};
use raylift_remote::node::Shell;
use raylift_remote::node::environment::RayOrigin;
use raylift_remote::node::setup::Setup;
use tokio::time::Instant;

use super::update::Update;
use crate::cluster::lock::ClusterLock;
use crate::python::{Preferences, RequirementFiles, UvFinder, index_variables, request};

/// Workers that are set up together read the head's lock once.
const LOCK_KEPT_FOR: Duration = Duration::from_secs(30);

/// What the nodes of one run share.
pub(crate) struct SharedEnvironment {
    uv: UvFinder,
    head_lock: tokio::sync::Mutex<Option<(Instant, Arc<Vec<u8>>)>>,
}

impl SharedEnvironment {
    pub(super) fn new(uv: UvFinder) -> Self {
        Self {
            uv,
            head_lock: tokio::sync::Mutex::default(),
        }
    }

    async fn lock_of(&self, head: &Shell) -> Result<Arc<Vec<u8>>> {
        let mut kept = self.head_lock.lock().await;
        if let Some((_, lock)) = kept.as_ref().filter(|(at, _)| at.elapsed() < LOCK_KEPT_FOR) {
            return Ok(lock.clone());
        }
        let lock = Arc::new(
            head.read_lock()
                .await
                .map_err(|error| error.context("cannot read the head's environment"))?,
        );
        Ok(kept.insert((Instant::now(), lock)).1.clone())
    }
}

impl Update {
    /// A controller on the head has none of the user's.
    fn own_index_variables(&self) -> Vec<u8> {
        let cluster = &self.run.cluster;
        let own = index_variables(&cluster.env)
            .into_iter()
            .filter(|_| cluster.location.spec.on_head.is_none());
        own.flat_map(|(name, value)| format!("{name}={value}\0").into_bytes())
            .collect()
    }

    async fn resolve_on_head(
        &self,
        setup: &Setup<'_, ClusterLock>,
        wanted: &PythonEnvironment,
    ) -> Result<()> {
        let cluster = &self.run.cluster;
        let (spec, local) = (
            &cluster.location.spec,
            Preferences::of_this_machine(&cluster.env).await,
        );
        // `start` brings back what was launched, whatever has become of the requirement files since.
        if spec.environment.is_empty() || !setup.shell.has_lock_for(&spec.environment).await? {
            let files = RequirementFiles::read(
                wanted,
                cluster.env.local().ok().map(|user| &**user),
                |typed| spec.path(&cluster.env, typed),
            )?;
            setup
                .resolve_environment(&request(wanted, &files, &local)?, &self.run.environment.uv)
                .await?;
        }

        let locked = setup.shell.locked_versions().await?;
        let differs = local.ray.as_ref().is_some_and(|ray| {
            *ray != locked.ray
                || local
                    .python
                    .as_ref()
                    .is_some_and(|python| !locked.python.starts_with(&format!("{python}.")))
        });
        let versions = format!(
            "the environment has Python {} and Ray {}",
            locked.python, locked.ray
        );
        cluster.reporter.note(if differs {
            versions + "; `ray.init()` on this machine needs the same"
        } else {
            versions
        });
        Ok(())
    }

    /// The head's lock, once it is final. It is empty if the head has its own Ray.
    async fn await_lock(&self, setup: &Setup<'_, ClusterLock>) -> Result<(Shell, Arc<Vec<u8>>)> {
        let head = self.await_head(&setup.log, |progress| {
            progress
                .head_connection
                .clone()
                .filter(|_| progress.head_has_resolved || progress.join_info.is_some())
        });
        let head = head.await?;
        let lock = self.run.environment.lock_of(&head).await?;
        Ok((head, lock))
    }

    async fn announce_lock(&self) {
        *self.run.environment.head_lock.lock().await = None;
        self.progress
            .send_modify(|progress| progress.head_has_resolved = true);
    }

    /// What must come before a turn in a shared home is taken, so that no worker holds one while it waits for the
    /// head. Returns whether the head has resolved an environment that the file does not ask for.
    pub(super) async fn begin_environment(&self, setup: &Setup<'_, ClusterLock>) -> Result<bool> {
        // The autoscaler only restarts the head, in the environment that `up` has made.
        if setup.ray.head && self.run.is_autoscaling() {
            self.announce_lock().await;
            return Ok(false);
        }
        if setup.ray.head && self.run.cluster.environment_use() != EnvironmentUse::Never {
            setup
                .shell
                .save_index_variables(&self.own_index_variables())
                .await?;
        }
        match (self.run.cluster.environment_use(), setup.ray.head) {
            (EnvironmentUse::Always(_), false) => self.await_lock(setup).await.map(|_| false),
            (EnvironmentUse::WhereRayIsMissing, true) => {
                let needs_one = setup.shell.ray_origin().await? != RayOrigin::Host;
                if needs_one {
                    self.resolve_on_head(setup, &PythonEnvironment::default())
                        .await?;
                }
                self.announce_lock().await;
                Ok(needs_one)
            }
            _ => Ok(false),
        }
    }

    /// Comes after the mounts and the initialization commands, which the requirements may need.
    pub(super) async fn finish_environment(
        &self,
        setup: &Setup<'_, ClusterLock>,
        has_resolved: bool,
    ) -> Result<()> {
        let uv = &self.run.environment.uv;
        match (self.run.cluster.environment_use(), setup.ray.head) {
            (_, true) if self.run.is_autoscaling() => Ok(()),
            (EnvironmentUse::Never, _) if self.used_before() => {
                setup.shell.leave_environment().await
            }
            (EnvironmentUse::Always(wanted), true) => {
                self.resolve_on_head(setup, wanted).await?;
                self.announce_lock().await;
                setup.install_environment(None, uv).await
            }
            (_, true) if has_resolved => setup.install_environment(None, uv).await,
            (EnvironmentUse::Never, _) | (_, true) => Ok(()),
            (_, false) => self.follow_head(setup).await,
        }
    }

    async fn follow_head(&self, setup: &Setup<'_, ClusterLock>) -> Result<()> {
        let (uv, (head, origin)) = (
            &self.run.environment.uv,
            tokio::join!(self.await_lock(setup), setup.shell.ray_origin()),
        );
        let (head, lock) = head?;
        if lock.is_empty() && origin? == RayOrigin::Host {
            return Ok(());
        }
        let variables = match self.own_index_variables() {
            own if own.is_empty() => head.index_variables().await?,
            own => own,
        };
        setup.shell.save_index_variables(&variables).await?;
        if !lock.is_empty() {
            return setup.install_environment(Some(&lock), uv).await;
        }
        let (python, packages) = head
            .installed_ray()
            .await
            .map_err(|error| error.context("it has no Ray, and on the head"))?;
        let ray = packages
            .lines()
            .find_map(|line| line.strip_prefix("ray=="))
            .map(str::to_owned);
        let wanted = PythonEnvironment {
            python: Some(python),
            ray,
            requirements: None,
        };
        let preferred = Preferences {
            packages,
            ..Preferences::default()
        };
        let request = request(&wanted, &RequirementFiles::default(), &preferred)?;
        setup.resolve_environment(&request, uv).await?;
        setup.install_environment(None, uv).await
    }
}
