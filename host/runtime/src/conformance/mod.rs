//! The conformance suite: a provider's real calls, checked against the contract in `wit/`.
//!
//! It works on clusters with names of its own, runs nothing on their machines, and removes only
//! machines that it made or that carry those names.

mod clean_up;
mod managed;
mod rules;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use raylift_core::api::{Error, ErrorCode, ErrorKind, Result, UpRequest};
use raylift_core::plan::{Goal, MachineState, Step};
use raylift_core::tags;
use raylift_core::text::quoted;
use raylift_plugin::capabilities::{Fault, InjectedFault};
use raylift_plugin::machine::{Machine, Machines, Unit};
use raylift_plugin::provider::{MachineProvider, PluginProvider, Provider};
use raylift_sys::backoff::Backoff;
use raylift_sys::{files, lock, random_uuid};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::clean_up::Made;
pub use self::clean_up::{leftovers, remove_leftovers};
use crate::backend::Backend;
use crate::cluster::{Cluster, ManagedCluster};
use crate::load::source::ClusterSource;
use crate::load::{OpenOptions, Purpose};
use crate::machines::mounts::MountScan;
use crate::open::Opener;
use crate::reconcile::Reconciliation;
use crate::service::LocalService;

/// The most that exist at one time.
pub const MACHINES: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleVerdict {
    Passed,
    Failed,
    /// The platform has refused, which says nothing about the plugin.
    Blocked,
    /// It does not apply to this plugin, or an earlier rule has failed.
    Skipped,
}

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub rule: &'static str,
    /// What the rule asks.
    pub requirement: &'static str,
    pub verdict: RuleVerdict,
    pub message: Option<String>,
}

/// One of the suite's clusters.
struct TestCluster<P = MachineProvider> {
    cluster: Cluster<P>,
    made: Arc<Made>,
    /// Held while a create is on its way, and true once there has been one.
    creating: Arc<tokio::sync::Mutex<bool>>,
}

pub struct Suite {
    opener: Opener,
    source: ClusterSource,
    /// The second name starts with the first, which catches a provider that matches by prefix.
    pub names: [String; 2],
    pub provider: String,
    pub location: String,
    /// It makes one whole cluster, in place of machines.
    pub is_managed: bool,
    /// The command that removes what it leaves.
    remedy: String,
    subjects: Mutex<Vec<Arc<TestCluster>>>,
    managed_subject: Mutex<Option<Arc<ManagedTestCluster>>>,
}

fn broken<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::Plugin, message))
}

fn kind(error: &Error) -> String {
    json!(error.kind)
        .as_str()
        .unwrap_or_default()
        .replace('_', "-")
}

/// Why the rule does not apply, where it does not.
type RuleResult = Result<Option<&'static str>>;

/// Each in words, and with the kind of error that it calls for.
const FAULTS: [(Fault, &str, ErrorKind); 4] = [
    (Fault::Silence, "no reply", ErrorKind::Transient),
    (Fault::Status(401), "HTTP 401", ErrorKind::Denied),
    (Fault::Status(429), "HTTP 429", ErrorKind::Throttled),
    (Fault::Status(503), "HTTP 503", ErrorKind::Transient),
];

fn ids(machines: &[Machine]) -> BTreeSet<&str> {
    machines.iter().map(|machine| machine.id.as_str()).collect()
}

type ManagedTestCluster = TestCluster<PluginProvider>;

impl<C: std::ops::Deref<Target: Machines>> TestCluster<Provider<C>> {
    fn new(cluster: Cluster<Provider<C>>, remedy: &str) -> Arc<Self> {
        Arc::new(Self {
            made: Made::new(&cluster, remedy),
            creating: Arc::new(cluster.location.spec.test.is_some().into()),
            cluster,
        })
    }

    fn cluster(&self) -> &Cluster<Provider<C>> {
        &self.cluster
    }

    fn provider(&self) -> &Provider<C> {
        &self.cluster().location.provider
    }

    /// None where the plugin did nothing that the fault could strike.
    async fn under<T>(
        &self,
        fault: Fault,
        spares: usize,
        call: impl Future<Output = T>,
    ) -> Option<T> {
        let slot = &self.cluster().location.capabilities.fault;
        *lock(slot) = Some(InjectedFault {
            fault,
            spares,
            struck: false,
        });
        let outcome = call.await;
        lock(slot)
            .take()
            .is_some_and(|trap| trap.struck)
            .then_some(outcome)
    }

    async fn prepare_repeats(&self) -> Result<()> {
        for read_only in [true, false] {
            if let changes @ [_, ..] = self.provider().prepare(read_only).await?.changes.as_slice()
            {
                return broken(format!("it still reports {}", quoted(changes)));
            }
        }
        Ok(())
    }

    /// On a task of its own, so that the clean-up after Ctrl-C can wait for what it makes.
    async fn to_its_end<T: Send + 'static>(
        &self,
        create: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let mut creating = self.creating.clone().lock_owned().await;
        let task = tokio::spawn(async move {
            *creating = true;
            let outcome = create.await;
            drop(creating);
            outcome
        });
        task.await
            .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    /// Returns whether anything may have been created.
    async fn begin_clean_up(&self) -> Result<bool> {
        *lock(&self.cluster.location.capabilities.fault) = None;
        let has_created = *self.creating.lock().await;
        if !has_created {
            self.cluster.location.capabilities.clear_trees().await?;
        }
        Ok(has_created)
    }
}

impl TestCluster {
    /// With no node type, the head.
    fn unit(&self, worker_type: Option<&str>) -> Result<Unit> {
        let (cluster, head) = (self.cluster(), worker_type.is_none());
        let node_type = worker_type.unwrap_or(&cluster.config().head_node_type);
        let step = Step::create(head, node_type, u32::from(!head), String::new());
        let run = Reconciliation::new(
            cluster,
            cluster.desired(Goal::Down, ""),
            UpRequest::default(),
            None,
            MountScan::default(),
        );
        let unit = run.unit(&step, &cluster.name().id(&cluster.creator()), None)?;
        let boot = unit.boot.as_ref().map(|_| "#!/bin/bash\n".to_owned());
        Ok(Unit {
            key: random_uuid(),
            zone: run.zone(&unit.node_type, &[]),
            boot,
            ..unit
        })
    }

    async fn create(&self, units: &[Unit]) -> Result<Vec<String>> {
        self.made.note_sending(units)?;
        let (provider, units, made) = (self.provider().clone(), units.to_vec(), self.made.clone());
        self.to_its_end(async move {
            let results = provider.create(&units).await;
            made.note_answers(&units, &results)?;
            results.into_iter().collect()
        })
        .await
    }

    /// Without the hosts that could not be asked, which need not be machines at all.
    async fn list(&self) -> Result<Vec<Machine>> {
        let mut machines = self.provider().list(false, true).await?;
        machines.retain(|machine| {
            machine.state != MachineState::Unknown || machine.tag(tags::CLUSTER_ID).is_some()
        });
        Ok(machines)
    }

    /// A list that shows all that was done before now.
    async fn settled(&self) -> Result<Vec<Machine>> {
        sleep(self.cluster().list_lag()).await;
        self.list().await
    }

    /// Lists until `is_done`, for as long as a machine may take to come or go.
    async fn until(
        &self,
        what: &str,
        is_done: impl Fn(&[Machine]) -> Result<bool>,
    ) -> Result<Vec<Machine>> {
        let (limit, mut start) = (
            self.cluster().config().raylift.boot_timeout(),
            Instant::now(),
        );
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(3));
        loop {
            let machines = self.list().await?;
            if is_done(&machines)? {
                return Ok(machines);
            } else if machines
                .iter()
                .any(|machine| machine.state == MachineState::Queued)
            {
                start = Instant::now();
            } else if start.elapsed() > limit {
                let states = machines.iter().map(|machine| {
                    format!("{} {}", machine.id, json!(machine.state)).replace('"', "")
                });
                return broken(format!(
                    "after {} s {what}; the list has {}",
                    limit.as_secs(),
                    quoted(states)
                ));
            }
            sleep(backoff.next_wait()).await;
        }
    }
}

impl Suite {
    /// Makes and changes nothing.
    pub async fn new(
        service: &LocalService,
        source: ClusterSource,
        remedy: String,
    ) -> Result<Self> {
        let name = format!("test-{}", files::random_hex::<4>());
        let mut suite = Self {
            opener: service.opener.clone(),
            source,
            names: [name.clone(), format!("{name}-b")],
            provider: String::new(),
            location: String::new(),
            is_managed: false,
            remedy,
            subjects: Mutex::default(),
            managed_subject: Mutex::default(),
        };
        let cluster = suite.open(&name, Purpose::Use).await?;
        cluster.check_secrets()?;
        (suite.provider, suite.location) = (
            cluster.spec().plugin.clone(),
            cluster.spec().location.clone(),
        );
        suite.is_managed = matches!(cluster, Backend::Managed(_));
        Ok(suite)
    }

    async fn open(&self, name: &str, purpose: Purpose) -> Result<Backend> {
        let mut open = OpenOptions {
            purpose,
            no_config_cache: true,
            quiet: true,
            ..OpenOptions::default()
        };
        open.overrides.cluster_name = Some(name.to_owned());
        self.opener.open(&self.source, &open).await
    }

    async fn subject(&self, which: usize) -> Result<Arc<TestCluster>> {
        let Backend::Machines(cluster) = self.open(&self.names[which], Purpose::Launch).await?
        else {
            return broken("the plugin has changed during the test");
        };
        let subject = TestCluster::new(cluster, &self.remedy);
        lock(&self.subjects).push(subject.clone());
        Ok(subject)
    }

    async fn open_managed(&self, name: &str, purpose: Purpose) -> Result<ManagedCluster> {
        match self.open(name, purpose).await? {
            Backend::Managed(cluster) => Ok(cluster),
            Backend::Machines(_) => broken("the plugin has changed during the test"),
        }
    }

    async fn managed_subject(&self) -> Result<Arc<ManagedTestCluster>> {
        let subject = TestCluster::new(
            self.open_managed(&self.names[0], Purpose::Launch).await?,
            &self.remedy,
        );
        Ok(lock(&self.managed_subject).insert(subject).clone())
    }

    /// Checks every rule but the last, and stops at the first that fails. However it ends, call
    /// [`clean_up`](Self::clean_up).
    pub async fn check(&self, mut on_finding: impl FnMut(Finding)) {
        let (mut machines, mut whole, mut failed) = (
            rules::MachineRules::new(self),
            managed::ManagedRules::new(self),
            false,
        );
        for &(rule, requirement) in if self.is_managed {
            &managed::RULES[..]
        } else {
            &rules::RULES[..]
        } {
            let checked = match (failed, self.is_managed) {
                (true, _) => Ok(Some("an earlier rule has not passed")),
                (_, true) => whole.check(rule).await,
                (_, false) => machines.check(rule).await,
            };
            let (verdict, message) = match checked {
                Ok(None) => (RuleVerdict::Passed, None),
                Ok(Some(why)) => (RuleVerdict::Skipped, Some(why.to_owned())),
                Err(error) => (
                    match error.kind {
                        _ if error.code == Some(ErrorCode::NotPermitted) => RuleVerdict::Failed,
                        ErrorKind::NoCapacity | ErrorKind::Quota | ErrorKind::Denied => {
                            RuleVerdict::Blocked
                        }
                        _ => RuleVerdict::Failed,
                    },
                    Some(
                        [
                            Some(error.message.clone()),
                            (error.code == Some(ErrorCode::NotPermitted)).then(|| {
                                "raylift has denied this, and the platform was not asked".into()
                            }),
                            error.hint.clone(),
                        ]
                        .into_iter()
                        .flatten()
                        .collect::<Vec<_>>()
                        .join("\n"),
                    ),
                ),
            };
            failed |= matches!(verdict, RuleVerdict::Failed | RuleVerdict::Blocked);
            on_finding(Finding {
                rule,
                requirement,
                verdict,
                message,
            });
        }
    }

    pub async fn clean_up(&self) -> Finding {
        let (subjects, mut outcomes) = (lock(&self.subjects).clone(), Vec::new());
        for subject in subjects {
            outcomes.push(subject.clean_up().await);
        }
        let managed = lock(&self.managed_subject).clone();
        if let Some(subject) = managed {
            outcomes.push(subject.clean_up_managed().await);
        }
        clean_up::finding(outcomes, &self.remedy)
    }
}
