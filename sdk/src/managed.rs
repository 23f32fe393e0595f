//! Providers whose platform starts and scales Ray itself.
//!
//! `up` calls [`observe`](Managed::observe), shows the [`diff`](Managed::diff), gets the user's leave
//! and calls [`apply`](Managed::apply). It then observes until the cluster is ready.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use crate::wit::raylift::provider::types::ClusterState as State;
pub use crate::wit_managed::exports::raylift::provider::managed::{
    ClientTls, Effect, Node, Purpose,
};
use crate::{Cluster, Endpoint, Provider, Result, Route, Step, Tags, UrlRoute};

/// `wit/managed.wit` has the full contract of each call.
pub trait Managed: Provider {
    /// What `observe` hands on to `diff` and `apply`.
    type Snapshot: Serialize + DeserializeOwned + Default;

    /// Asks the platform, and changes nothing.
    fn observe(cluster: &Cluster<Self>, purpose: Purpose) -> Result<Observation<Self::Snapshot>>;

    /// What `apply` would change. It has no capabilities.
    fn diff(cluster: &Cluster<Self>, snapshot: &Self::Snapshot) -> Result<Vec<Change>>;

    /// The objects that `apply` would send for a new cluster. It has no capabilities.
    fn render(cluster: &Cluster<Self>) -> Result<Vec<Value>>;

    /// Makes the changes, and does not wait for Ray. A repeat makes no second cluster.
    fn apply(cluster: &Cluster<Self>, order: &Order<Self::Snapshot>) -> Result<Step<()>>;

    /// Removes all that `apply` made. That there is nothing is no error.
    fn delete(cluster: &Cluster<Self>) -> Result<Step<()>>;
}

/// A cluster as its platform has it.
#[derive(Debug, Clone)]
pub struct Observation<S> {
    pub state: State,
    /// The platform's words for any state but [`State::Ready`].
    pub reason: Option<String>,
    /// Those of the last [`Order`], or at least [`tag::CREATOR`](crate::tag::CREATOR).
    pub tags: Tags,
    pub nodes: Vec<Node>,
    /// How many nodes Ray must list, with the head, before `up` succeeds.
    pub least_nodes: u32,
    pub endpoints: Vec<Endpoint>,
    pub client_tls: Option<ClientTls>,
    /// Lines for the summary, as label and value.
    pub details: Vec<(String, String)>,
    pub snapshot: S,
}

impl<S: Default> Observation<S> {
    pub fn new(state: State, reason: Option<String>) -> Self {
        Self {
            state,
            reason,
            tags: Tags::new(),
            nodes: Vec::new(),
            least_nodes: 1,
            endpoints: Vec::new(),
            client_tls: None,
            details: Vec::new(),
            snapshot: S::default(),
        }
    }

    pub fn absent() -> Self {
        Self::new(State::Absent, None)
    }

    pub fn detail(&mut self, label: &str, value: impl Into<String>) {
        self.details.push((label.to_owned(), value.into()));
    }

    /// A way to Ray's dashboard, which jobs go through. The host uses the first that answers.
    pub fn dashboard(&mut self, route: UrlRoute) {
        self.endpoints.push(Endpoint {
            name: "dashboard".into(),
            route: Route::Url(route),
        });
    }

    /// What to give to `ray.init`.
    pub fn client(&mut self, address: impl Into<String>) {
        self.endpoints.push(Endpoint {
            name: "client".into(),
            route: Route::Url(UrlRoute::new(address)),
        });
    }
}

impl UrlRoute {
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            credential: None,
            headers: Vec::new(),
        }
    }

    /// Has the host attach the credential of this name.
    #[must_use]
    pub fn credential(self, name: &str) -> Self {
        Self {
            credential: Some(name.to_owned()),
            ..self
        }
    }

    /// The host never shows its value.
    #[must_use]
    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.to_owned(), value.into()));
        self
    }
}

/// What the user has agreed to.
#[derive(Debug, Clone, Default)]
pub struct Order<S> {
    pub snapshot: S,
    /// Those of `diff`, or with `--no-restart` only the ones that restart nothing.
    pub changes: Vec<Change>,
    /// To keep with the cluster, where the platform can.
    pub tags: Tags,
    /// The same on each try, for platforms that take an idempotency key.
    pub key: String,
}

impl<S> Order<S> {
    pub fn has(&self, effect: Effect) -> bool {
        self.changes.iter().any(|change| change.effect == effect)
    }
}

/// One line of a plan.
#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub effect: Effect,
    /// The field, with dots between its keys, or empty for the whole cluster.
    pub path: String,
    pub before: Value,
    pub after: Value,
    pub reason: String,
}

impl Change {
    /// To the whole cluster.
    pub fn whole(effect: Effect, reason: impl Into<String>) -> Self {
        Self {
            effect,
            path: String::new(),
            before: Value::Null,
            after: Value::Null,
            reason: reason.into(),
        }
    }

    pub fn field(
        effect: Effect,
        path: &str,
        before: impl Into<Value>,
        after: impl Into<Value>,
    ) -> Self {
        Self {
            path: path.to_owned(),
            before: before.into(),
            after: after.into(),
            ..Self::whole(effect, "")
        }
    }

    #[must_use]
    pub fn because(self, reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            ..self
        }
    }

    /// For a value that may be secret: the plan says only how it changes.
    #[must_use]
    pub fn hidden(self) -> Self {
        let how = match (self.before.is_null(), self.after.is_null()) {
            (true, _) => "added",
            (_, true) => "removed",
            _ => "changed",
        };
        Self {
            before: Value::Null,
            after: Value::Null,
            reason: how.into(),
            ..self
        }
    }

    /// One for each field in which two values differ. Items that have a `name` are matched by it.
    ///
    /// ```
    /// use raylift_sdk::managed::{Change, Effect};
    /// use serde_json::json;
    ///
    /// let before = json!({"zone": "a", "pools": [{"name": "cpu", "size": 1}, {"name": "gpu", "size": 1}]});
    /// let after = json!({"zone": "a", "pools": [{"name": "gpu", "size": 4}, {"name": "cpu", "size": 1}]});
    /// let changes = Change::between(Effect::Update, "compute", &before, &after);
    /// assert_eq!(changes, [Change::field(Effect::Update, "compute.pools.gpu.size", 1, 4)]);
    /// ```
    pub fn between(effect: Effect, path: &str, before: &Value, after: &Value) -> Vec<Self> {
        if before == after {
            return Vec::new();
        }
        let (Some(old), Some(new)) = (parts(before), parts(after)) else {
            return vec![Self::field(effect, path, before.clone(), after.clone())];
        };
        let added = new
            .iter()
            .filter(|(key, _)| old.iter().all(|(known, _)| known != key));
        let compare = |(key, _): &(&str, &Value)| {
            let inner = if path.is_empty() {
                (*key).to_owned()
            } else {
                format!("{path}.{key}")
            };
            Self::between(effect, &inner, part(&old, key), part(&new, key))
        };
        old.iter().chain(added).flat_map(compare).collect()
    }
}

/// What a mapping holds, or a list whose items have names of their own.
fn parts(value: &Value) -> Option<Vec<(&str, &Value)>> {
    match value {
        Value::Null => Some(Vec::new()),
        Value::Object(entries) => Some(
            entries
                .iter()
                .map(|(key, value)| (key.as_str(), value))
                .collect(),
        ),
        Value::Array(items) => {
            let named: Vec<_> = items
                .iter()
                .map(|item| Some((item["name"].as_str()?, item)))
                .collect::<Option<_>>()?;
            let is_first = |at: usize| named[..at].iter().all(|(name, _)| *name != named[at].0);
            (0..named.len()).all(is_first).then_some(named)
        }
        _ => None,
    }
}

fn part<'a>(parts: &[(&str, &'a Value)], key: &str) -> &'a Value {
    parts
        .iter()
        .find(|(name, _)| *name == key)
        .map_or(&Value::Null, |(_, value)| value)
}

/// A short name for a value, which is the same in every run. It is no defence against a forgery.
pub fn fingerprint(value: &Value) -> String {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    // FNV-1a.
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!(
        "{:016x}",
        sorted.to_string().bytes().fold(0xcbf2_9ce4_8422_2325, step)
    )
}
