//! What a provider of either kind may add.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::managed::State;
use crate::{Check, Cluster, Host, Price, Provider, Result, Step, Stored, Tags, Verdict};

/// For a provider of machines whose `prepare` makes things for one cluster, such as a firewall.
pub trait Infrastructure: Provider {
    /// Whether the platform still matches [`Cluster::data`]. If it does not, a launch prepares again.
    fn is_current(cluster: &Cluster<Self>) -> Result<bool>;

    /// Removes those things, unless a machine still uses them. Describes what remains and is billed.
    fn clean_up(cluster: &Cluster<Self>) -> Result<Step<Vec<String>>>;
}

/// For a version that cannot read all that its earlier versions stored. `from_version` is empty
/// where raylift does not know it, so go by what is there.
pub trait Migrate: Provider {
    /// Rewrites `provider` and the `node_config`s in a running cluster's config, and its [`Cluster::data`].
    fn config(from_version: &str, config: &mut Value, data: &mut Value) -> Result<()>;

    /// Rewrites the notes of [`Host::set_state`].
    fn state(_from_version: &str, _notes: &mut BTreeMap<String, String>) -> Result<()> {
        Ok(())
    }
}

/// For a provider that adds its own checks to `raylift doctor`.
pub trait Doctor: Provider {
    /// Checks what a launch will need, and changes nothing.
    fn checks(cluster: &Cluster<Self>) -> Result<Vec<Check>>;
}

impl Check {
    /// A check that passes with a message, or fails with an error and its hint.
    pub fn new(subject: impl Into<String>, result: Result<String>) -> Self {
        let (verdict, message, hint) = match result {
            Ok(message) => (Verdict::Ok, message, None),
            Err(error) => (Verdict::Error, error.message, error.hint),
        };
        Self {
            subject: subject.into(),
            verdict,
            message,
            hint,
        }
    }

    /// Makes a failure a warning, which does not fail `doctor`.
    #[must_use]
    pub fn only_warns(mut self) -> Self {
        if self.verdict == Verdict::Error {
            self.verdict = Verdict::Warning;
        }
        self
    }
}

/// For a provider of machines that knows what they cost. Users then need not type prices.
pub trait Pricing: Provider {
    /// Looks up the price of each node type. The host caches the result.
    fn prices(cluster: &Cluster<Self>) -> Result<Step<Vec<Price>>>;
}

impl Price {
    /// US dollars for one machine and hour, or why that is not known.
    pub fn new(node_type: impl Into<String>, hourly: Result<f64, String>) -> Self {
        Self {
            node_type: node_type.into(),
            hourly: hourly.as_ref().ok().copied(),
            on_demand: None,
            reason: hourly.err(),
            extra: String::new(),
        }
    }

    /// For a spot type whose machines may be created on demand instead.
    #[must_use]
    pub fn or_on_demand(mut self, on_demand: Option<Result<f64, String>>) -> Self {
        match on_demand {
            Some(Ok(hourly)) => self.on_demand = Some(hourly),
            Some(Err(reason)) => self.reason = self.reason.or(Some(reason)),
            None => {}
        }
        self
    }
}

/// For a provider whose machines can be powered off with their disks kept. It gives users `raylift
/// stop` and `start`. For a managed cluster, `ids` is empty.
pub trait Suspend: Provider {
    /// Starts stopping the machines. The host lists until they are stopped.
    fn stop(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>>;

    /// Starts them again. A failure must remove nothing.
    fn start(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>>;
}

/// For a managed platform on which a run's cluster removes itself while the client is away.
pub trait StoredJobs: Provider {
    /// The jobs that the cluster stored as it ended, if it has.
    fn stored_jobs(cluster: &Cluster<Self>) -> Result<Option<Stored>>;
}

/// For a provider that can find clusters of which a computer has no record. It gives users
/// `raylift list --provider`.
pub trait Discover: Provider {
    /// The clusters within a `provider` section, which may be partial or empty.
    fn clusters(host: &dyn Host, provider: &Value) -> Result<Vec<Found>>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct Found {
    pub name: String,
    /// A `provider` section under which the other calls find it.
    pub provider: Value,
    pub state: State,
    /// The platform's words for that.
    pub reason: Option<String>,
    /// Those of its head, or else of any machine.
    pub tags: Tags,
    /// None where the platform does not say.
    pub machines: Option<usize>,
}

/// For a provider that can write a cluster file for what its platform already has. It gives users
/// `raylift import`.
pub trait Import: Provider {
    /// From a live cluster, within a `provider` section that may be partial.
    fn from_cluster(host: &dyn Host, name: &str, provider: &Value) -> Result<Imported>;

    /// From the objects of a manifest, with no capabilities.
    fn from_objects(objects: Vec<Value>) -> Result<Imported>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct Imported {
    /// A cluster file.
    pub config: Value,
    /// What the file cannot express.
    pub skipped: Vec<String>,
}
