//! The life cycle and the autoscaler, tested in memory.
//!
//! The provider, the hosts and Ray are fakes that share one [`World`], and tokio's clock is paused. Everything
//! between them is the real code. [`schedules`] runs seeded random schedules, and the other tests are single cases.

mod autoscaling;
mod host;
mod lifecycle;
mod provider;
mod ray;
mod schedules;
mod world;

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use raylift_core::api::{DownRequest, Event, Removal, Result, Status, Summary, UpRequest};
use raylift_core::config::{Config, Draft, Overrides};
use raylift_core::manifest::{Manifest, Reach};
use raylift_core::plan::ClusterState;
use raylift_plugin::PluginDetails;
use raylift_plugin::provider::Provider;
use raylift_sys::database::Database;
use raylift_sys::{Dirs, Environment, Reporter, Scope, UserScope, lock};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use self::world::{LIST_LAG, SharedWorld};
use crate::autoscaler::Controller;
use crate::backend::Backend;
use crate::cluster::{Cluster, Opened};
use crate::controller::ControllerConfig;
use crate::location::{Connector, Location};
use crate::machines::mounts::scan_mounts;
use crate::reconcile::teardown;
use crate::spec::ClusterSpec;
use crate::store::{MIGRATIONS, Store};

const FILE: &str = "
cluster_name: c
provider: {type: fake}
max_workers: 9
idle_timeout_minutes: 0.05
head_node_type: head
available_node_types:
  head: {resources: {CPU: 0}}
  w: {resources: {CPU: 1}, min_workers: 2, max_workers: 9}
setup_commands: [fake-setup]
head_start_ray_commands: [fake-start-head]
worker_start_ray_commands: [fake-start-worker]
raylift: {autoscaler: off, join_timeout_s: 10}
";

static MANIFEST: LazyLock<Manifest> = LazyLock::new(|| {
    let text = format!(
        "{{name: fake, version: 1.0.0, reach: ssh, list_lag_ms: {}}}",
        LIST_LAG.as_millis()
    );
    Manifest::parse(text.as_bytes()).unwrap()
});

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let mut draft = Draft::parse(FILE.as_bytes(), &Overrides::default(), &|_| None).unwrap();
    draft.merge(&MANIFEST);
    let report = draft.finish();
    report
        .config
        .unwrap_or_else(|| panic!("{:?}", report.diagnostics))
});

/// Runs a test with a paused clock, and fails it if the world has seen a rule broken.
fn simulate(seed: u64, test: impl AsyncFnOnce(User)) {
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let world = SharedWorld::new(seed);
        let finished =
            tokio::time::timeout(Duration::from_secs(7200), test(User::new(&world))).await;
        assert!(finished.is_ok(), "it hangs");
        assert_eq!(world.lock().violations, [""; 0]);
    });
}

/// One person's machine, with a cluster file and a database.
struct User {
    world: SharedWorld,
    /// The cluster file, which tests edit.
    file: Value,
    connector: Connector,
    events: Arc<Mutex<Vec<Event>>>,
    home: TempDir,
}

impl Drop for User {
    #[allow(
        clippy::print_stderr,
        reason = "the test harness shows it after a failure"
    )]
    fn drop(&mut self) {
        if std::thread::panicking() || !self.world.lock().violations.is_empty() {
            lock(&self.events)
                .iter()
                .for_each(|event| eprintln!("{}", json!(event)));
            self.world
                .lock()
                .machines
                .iter()
                .for_each(|machine| eprintln!("{machine:?}"));
        }
    }
}

impl User {
    fn new(world: &SharedWorld) -> Self {
        let home = TempDir::new().unwrap();
        let [config, data, state, cache, runtime, system_settings] =
            ["config", "data", "state", "cache", "run", "none"].map(|name| home.path().join(name));
        let scope = UserScope {
            variables: [].into(),
            home: home.path().into(),
            working_dir: home.path().into(),
        };
        let env = Environment {
            user: "ann".into(),
            hostname: "laptop".into(),
            dirs: Dirs {
                config,
                data,
                state,
                cache,
                runtime,
                system_settings,
            },
            program: "raylift".into(),
            scope: Scope::User(Arc::new(scope)),
        };
        let events = Arc::<Mutex<Vec<Event>>>::default();
        let sink = events.clone();
        let reporter = Reporter::new(Box::new(move |event| lock(&sink).push(event.clone())));
        let store = Store(Arc::new(Database::in_memory(&MIGRATIONS).unwrap()));
        let connector = Connector {
            store,
            ..Connector::for_user(env, &[], reporter).unwrap()
        };
        Self {
            world: world.clone(),
            file: CONFIG.json().clone(),
            connector,
            events,
            home,
        }
    }

    /// The same person with the same file, on a machine that has no record of the cluster.
    fn elsewhere(&self) -> Self {
        let mut other = Self::new(&self.world);
        other.file = self.file.clone();
        other
    }

    fn workers(&mut self) -> &mut Value {
        &mut self.file["available_node_types"]["w"]
    }

    /// Opens the cluster, as each command does.
    fn cluster(&self) -> Cluster {
        let spec = json!({"config": self.file, "plugin": "fake", "location": "zone a", "working_dir": "/"});
        let spec: ClusterSpec = serde_json::from_value(spec).unwrap();
        self.world.lock().allow(&spec.config);
        let worker_reach = self
            .world
            .lock()
            .workers_start_themselves
            .then_some(Reach::None);
        let plugin = PluginDetails {
            manifest: Manifest {
                worker_reach,
                ..MANIFEST.clone()
            },
            digest: String::new(),
            builtin: true,
            on_trial: false,
            pinned: false,
            compiled: "".into(),
            is_managed: false,
            has_node_access: false,
            can_suspend: true,
            has_infrastructure: false,
            has_prices: false,
            can_migrate: false,
        };
        let (reporter, time_limit) = (
            self.connector.reporter.clone(),
            spec.config.raylift.boot_timeout(),
        );
        let location = Location {
            provider: Provider {
                guest: Arc::new(self.world.clone()) as _,
                reporter,
                label: "fake".into(),
                time_limit,
            },
            capabilities: self
                .connector
                .capabilities(&plugin, &spec, &[].into())
                .unwrap(),
            hosts: Arc::new(self.world.clone()),
            provider_section: Value::Null,
            config: spec.config.clone(),
            given: [].into(),
            vacated: false,
            plugin,
            spec,
        };
        Cluster::new(&self.connector, None, location, Opened::default())
    }

    async fn up(&self) -> Result<Summary> {
        self.up_with(UpRequest::default()).await
    }

    async fn up_with(&self, request: UpRequest) -> Result<Summary> {
        Backend::Machines(self.cluster()).up(&request, None).await
    }

    async fn down(&self) -> Result<Removal> {
        Backend::Machines(self.cluster())
            .down(&DownRequest::default(), None)
            .await
    }

    async fn stop(&self) -> Result<Removal> {
        teardown::stop(&self.cluster(), &DownRequest::default(), None).await
    }

    async fn status(&self) -> Status {
        Backend::Machines(self.cluster()).status().await.unwrap()
    }

    /// Starts a controller, which runs until the result is dropped. `autostop` is as in a cluster file.
    async fn controller(&self, autostop: Value) -> JoinSet<()> {
        let mut cluster = self.cluster();
        cluster.opened.is_controller = true;
        let config = json!({
            "format": 1,
            "spec": cluster.location.spec,
            "dirs": cluster.env.dirs,
            "files": scan_mounts(&cluster).await.unwrap().digest,
            "mounts": [],
            "hosts": [],
            "autostop": autostop,
        });
        fs_err::write(self.directory().join("order.json"), config.to_string()).unwrap();
        let config = ControllerConfig::read(&self.directory()).unwrap();
        let mut task = JoinSet::new();
        task.spawn(Controller::new(&cluster, config, &self.directory()).run());
        task
    }

    /// The controller's.
    fn directory(&self) -> std::path::PathBuf {
        let directory = self.home.path().join("controller");
        fs_err::create_dir_all(&directory).unwrap();
        directory
    }

    /// Every event so far, as JSON.
    fn told(&self) -> String {
        json!(*lock(&self.events)).to_string()
    }

    /// Waits for something that the controller should bring about.
    async fn until(&self, what: &str, is_done: impl Fn(&world::World) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(900);
        while !is_done(&self.world.lock()) {
            assert!(
                Instant::now() < deadline,
                "gave up waiting until {what}:\n{:#?}",
                self.world.lock().machines
            );
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Checks that the cluster is ready with so many workers, that the provider has no other machine, and that the
    /// next plan is empty.
    async fn assert_converged(&self, workers: std::ops::RangeInclusive<usize>) {
        let again = self
            .up_with(UpRequest {
                dry_run: true,
                ..UpRequest::default()
            })
            .await
            .unwrap();
        assert_eq!(
            (plan(&again).as_str(), again.status.state),
            ("", ClusterState::Ready)
        );
        let world = self.world.lock();
        assert!(workers.contains(&world.workers()), "{:#?}", world.machines);
        assert_eq!(
            (world.live().count(), world.ray_nodes().count()),
            (world.workers() + 1, world.workers() + 1)
        );
    }
}

/// Such as `create head, create w-1 w-2`.
fn plan(summary: &Summary) -> String {
    let lines: Vec<_> = summary
        .plan
        .iter()
        .map(|line| format!("{} {}", line.action, line.nodes.join(" ")))
        .collect();
    lines.join(", ")
}
