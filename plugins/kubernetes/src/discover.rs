//! Listing the clusters of one namespace, or of all.

use std::collections::{HashMap, HashSet};

use raylift_sdk::managed::State;
use raylift_sdk::{Error, ErrorKind, Found, Host, Result, Tags, provider_section};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{Api, RAY_CLUSTER, Reply, WORKLOAD, WRAPPER, WRAPPER_V2, name, text};
use crate::config::Config;
use crate::live::status::{self, Verdict};
use crate::live::{TAGS, note};
use crate::manifest::QUEUE;
use crate::pods::fill;
use crate::wrapper;

/// Only what a list shows, since there may be thousands.
#[derive(Deserialize)]
struct Brief {
    metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    labels: Tags,
    annotations: Notes,
}

#[derive(Default, Deserialize)]
struct Notes {
    #[serde(rename = "raylift.dev/tags")]
    tags: Option<String>,
}

#[derive(Deserialize)]
struct Spec {
    suspend: Option<bool>,
}

impl Brief {
    /// As KubeRay reports it. Only `status` looks at the pods.
    fn verdict(&self, workloads: &[Value]) -> Verdict {
        let queue = self.metadata.labels.get(QUEUE).map(String::as_str);
        let is_short = self.workers() < self.status["desiredWorkerReplicas"].as_u64().unwrap_or(0);
        status::held(self.spec.suspend == Some(true), queue, workloads).unwrap_or_else(|| {
            match (text(&self.status["state"]), status::failure(&self.status)) {
                ("ready", failure) if is_short || failure.is_some() => (
                    State::Degraded,
                    failure.or(Some("not all workers are ready".into())),
                ),
                ("ready", _) => (State::Ready, None),
                (_, Some(failure)) => (State::Failed, Some(failure)),
                _ => (
                    State::Starting,
                    self.status.is_null().then(|| "pending".into()),
                ),
            }
        })
    }

    fn workers(&self) -> u64 {
        self.status["readyWorkerReplicas"]
            .as_u64()
            .or(self.status["availableWorkerReplicas"].as_u64())
            .unwrap_or(0)
    }
}

/// The way to the API server for a section that the user has typed, where `*` is every namespace.
pub(crate) fn login<'a>(host: &'a dyn Host, section: &Value) -> Result<(Api<'a>, Config)> {
    let config: Config = provider_section(section)?;
    let namespace = config
        .namespace
        .as_deref()
        .map(|namespace| if namespace == "*" { "" } else { namespace });
    if namespace
        .is_some_and(|namespace| !namespace.is_empty() && !crate::check::is_label(namespace))
    {
        return Err(
            Error::new(ErrorKind::InvalidConfig, "that cannot be a namespace")
                .hint("for all, write `namespace='*'`"),
        );
    }
    Ok((Api::login(host, namespace)?, config))
}

pub(crate) fn clusters(host: &dyn Host, section: &Value) -> Result<Vec<Found>> {
    let (api, config) = login(host, section)?;
    let clusters: Vec<Brief> = api.list(RAY_CLUSTER, "")?.needed()?.unwrap_or_default();
    let wrappers = match api.list(WRAPPER_V2, "")? {
        Reply::NoKind(_) => api.list(WRAPPER, "")?,
        current => current,
    };
    let wrappers: Vec<Value> = wrappers.optional().unwrap_or_default();
    let has_queued = wrappers.iter().any(|one| one["spec"]["suspend"] == true)
        || clusters
            .iter()
            .any(|one| one.metadata.labels.contains_key(QUEUE) && one.spec.suspend == Some(true));
    let workloads: Vec<Value> = if has_queued {
        api.list(WORKLOAD, "")?.optional().unwrap_or_default()
    } else {
        Vec::new()
    };
    let mut by_owner = HashMap::<_, Vec<_>>::new();
    for one in status::unfinished(workloads) {
        by_owner
            .entry(text(&one["metadata"]["labels"]["kueue.x-k8s.io/job-uid"]).to_owned())
            .or_default()
            .push(one);
    }
    let workloads_of = |uid: &str| by_owner.get(uid).map_or(&[][..], Vec::as_slice);
    let wrapped = wrappers.iter().filter_map(|wrapper| {
        let template = wrapper::held(wrapper, None)?;
        Some((
            (text(&wrapper["metadata"]["namespace"]), name(template)),
            wrapper,
        ))
    });
    let wrapped: HashMap<_, _> = wrapped.collect();

    let found = |(namespace, name): (&str, &str), (state, reason): Verdict, tags, machines| {
        let mut provider = json!({"namespace": namespace});
        fill(
            &mut provider,
            [
                ("context", json!(config.context)),
                ("kubeconfig", json!(config.kubeconfig)),
            ],
        );
        Found {
            name: name.to_owned(),
            provider,
            state,
            reason,
            tags,
            machines,
        }
    };
    let mut all = Vec::new();
    for one in &clusters {
        let (id, verdict) = (
            (&*one.metadata.namespace, &*one.metadata.name),
            one.verdict(workloads_of(&one.metadata.uid)),
        );
        let own = || {
            serde_json::from_str(one.metadata.annotations.tags.as_deref().unwrap_or_default())
                .unwrap_or_default()
        };
        let machines = match verdict.0 {
            State::Ready | State::Degraded => Some(one.workers() as usize + 1),
            _ => {
                (one.status["state"] == "suspended" && one.spec.suspend == Some(true)).then_some(0)
            }
        };
        all.push(found(
            id,
            verdict,
            wrapped
                .get(&id)
                .map_or_else(own, |wrapper| note(wrapper, TAGS)),
            machines,
        ));
    }
    let dispatched: HashSet<_> = clusters
        .iter()
        .map(|one| (&*one.metadata.namespace, &*one.metadata.name))
        .collect();
    for (id, wrapper) in wrapped.iter().filter(|(id, _)| !dispatched.contains(id)) {
        all.push(found(
            *id,
            status::of_wrapper(wrapper, workloads_of(text(&wrapper["metadata"]["uid"]))),
            note(wrapper, TAGS),
            Some(0),
        ));
    }
    all.sort_by(|one, other| {
        (text(&one.provider["namespace"]), &one.name)
            .cmp(&(text(&other.provider["namespace"]), &other.name))
    });
    Ok(all)
}
