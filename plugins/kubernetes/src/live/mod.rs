//! What the API server has of one cluster.

pub(crate) mod events;
mod pod;
pub(crate) mod status;

use raylift_sdk::{Error, ErrorKind, Result, Tags, tag};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{
    Api, EVENT, INGRESS, Kind, POD, RAY_CLUSTER, ROUTE, Reply, SECRET, WORKLOAD, WRAPPER,
    WRAPPER_V2, items, name, text,
};
use crate::config::WrapperVersion;
use crate::expose::dashboard_behind;
use crate::expose::{Exposure, OWNER, owner};
use crate::manifest::QUEUE;
use crate::refusals::{self, Refusal};
use crate::{autostop, secrets, wrapper};

pub(crate) use self::pod::Pod;

/// raylift's own annotations. The first four are on the wrapper, where there is one.
pub(crate) const TAGS: &str = "raylift.dev/tags";
pub(crate) const FIELDS: &str = "raylift.dev/fields";
pub(crate) const EXPOSURE: &str = "raylift.dev/exposure";
pub(crate) const AUTOSTOP: &str = "raylift.dev/autostop";
/// Why the cluster has suspended itself.
pub(crate) const AUTOSTOPPED: &str = "raylift.dev/autostopped";
/// The Workloads from before an edit, which are deleted and not activated again.
pub(crate) const OUTDATED: &str = "raylift.dev/outdated-workloads";
/// On a pod template, and so on its pods. A pod with another value is from before the last restart.
pub(crate) const RESTART: &str = "raylift.dev/restart";

/// What is not there is `null`.
#[derive(Default, Deserialize, Serialize)]
pub struct Live {
    pub(crate) cluster: Value,
    pub(crate) wrapper: Value,
    /// Kueue's records of it, the newest last. An elastic cluster has a second while it waits to grow.
    pub(crate) workloads: Vec<Value>,
    /// The kind of `AppWrapper` that the API server has, where the user may see that.
    #[serde(skip)]
    pub(crate) wrapper_version: Option<WrapperVersion>,
    /// From its Events: why KubeRay last could not make a pod.
    #[serde(skip)]
    pub(crate) last_failure: Option<String>,
    pub(crate) pods: Vec<Pod>,
    /// A snapshot does not keep the status of pods.
    pub(crate) head_crashes: bool,
    /// The `Ingress`es and `Route`s that belong to it.
    #[serde(skip)]
    pub(crate) doors: Vec<Value>,
    /// The others in its namespace.
    #[serde(skip)]
    pub(crate) other_doors: Vec<Value>,
    /// Its dashboard is exposed, without an OAuth proxy.
    pub(crate) is_open: bool,
    /// The specs of it that KubeRay has refused. None where the user may not list Events.
    pub(crate) refusals: Option<Vec<Refusal>>,
    /// Its wrapper is known to be gone, so it will soon be too.
    pub(crate) is_orphan: bool,
    /// For a plan: the objects with the names of those that expose it, or have done so.
    pub(crate) extras: Vec<Value>,
    /// For a plan: the value of the wrapper's priority class.
    pub(crate) priority: Option<i32>,
}

/// One of raylift's annotations, which hold JSON.
pub(crate) fn note<T: DeserializeOwned + Default>(object: &Value, key: &str) -> T {
    serde_json::from_str(text(&object["metadata"]["annotations"][key])).unwrap_or_default()
}

pub(crate) fn pod_selector(cluster: &str) -> String {
    format!("ray.io/cluster={cluster},ray.io/is-ray-node=yes")
}

impl Live {
    /// With `is_wrapped`, not being allowed to see wrappers is an error.
    pub(crate) fn read(api: &Api, cluster: &str, is_wrapped: bool) -> Result<Self> {
        let (gets, lists) = (
            [RAY_CLUSTER, WRAPPER, WRAPPER_V2],
            [
                (POD, pod_selector(cluster)),
                (INGRESS, String::new()),
                (ROUTE, String::new()),
            ],
        );
        let gets = gets.map(|kind| (kind, api.request("GET", kind, cluster)));
        let requests: Vec<_> = gets
            .into_iter()
            .chain(
                lists
                    .iter()
                    .map(|(kind, selector)| (*kind, api.listing(*kind, selector))),
            )
            .chain([(EVENT, refusals::request(api, cluster))])
            .collect();
        let mut replies = api.read_all(&requests)?.into_iter();
        let mut next = || replies.next().expect("each request has a reply");

        let mut live = Self {
            cluster: next()
                .then(|found| found.json())?
                .known()?
                .unwrap_or_default(),
            ..Self::default()
        };
        let namesake;
        (live.wrapper_version, namesake) = served_wrapper([next(), next()]);
        let namesake = namesake.then(|found| found.json::<Value>())?;
        live.pods = next()
            .then(|first| api.pages(POD, &lists[0].1, first))?
            .known()?
            .unwrap_or_default();
        live.find_wrapper(api, cluster, namesake, is_wrapped)?;
        for kind in [INGRESS, ROUTE] {
            let all: Vec<Value> = next()
                .then(|first| api.pages(kind, "", first))?
                .optional()
                .unwrap_or_default();
            let label = owner(cluster, &api.namespace);
            let (own, others): (Vec<_>, Vec<_>) =
                all.into_iter().partition(|door| live.owns(door, &label));
            live.doors.extend(own);
            live.other_doors.extend(others);
        }
        live.head_crashes = live
            .pods
            .iter()
            .any(|pod| pod.is_head() && pod.is_crashing());
        live.is_open = note::<Exposure>(live.top(), EXPOSURE).is_open()
            || live
                .doors
                .iter()
                .filter_map(dashboard_behind)
                .any(|(_, has_oauth)| !has_oauth);
        let events = next().then(|found| found.json::<Value>())?.optional();
        live.last_failure = events
            .as_ref()
            .and_then(|events| events::failure_to_create(events, &live.cluster));
        events::explain(api, &mut live.pods)?;
        live.refusals = events.map(|events| refusals::among(&events, &live.cluster));
        if live.is_queued() {
            let selector = format!(
                "kueue.x-k8s.io/job-uid={}",
                text(&live.suspendable()["metadata"]["uid"])
            );
            live.workloads =
                status::unfinished(api.list(WORKLOAD, &selector)?.known()?.unwrap_or_default());
        }
        Ok(live)
    }

    /// raylift names a wrapper for its cluster. Another tool may not have.
    fn find_wrapper(
        &mut self,
        api: &Api,
        cluster: &str,
        namesake: Reply<Value>,
        is_wrapped: bool,
    ) -> Result<()> {
        let holds_it = |wrapper: &Value| wrapper::held(wrapper, Some(cluster)).is_some();
        match if is_wrapped {
            namesake.known()?
        } else {
            namesake.optional()
        } {
            Some(wrapper) if holds_it(&wrapper) => self.wrapper = wrapper,
            other => self.extras.extend(other),
        }
        let is_held = self.owners().any(wrapper::is_wrapper);
        let kind = self.wrapper_version.map_or(WRAPPER, WrapperVersion::kind);
        if self.wrapper.is_null() && (is_held || (is_wrapped && self.cluster.is_null())) {
            let Some(all) = api.list::<Value>(kind, "")?.optional() else {
                return Ok(());
            };
            self.wrapper = all.into_iter().find(holds_it).unwrap_or_default();
            self.is_orphan = is_held && self.wrapper.is_null();
        }
        Ok(())
    }

    fn owners(&self) -> impl Iterator<Item = &Value> {
        items(&self.cluster["metadata"]["ownerReferences"]).iter()
    }

    /// Fails for a cluster that its owner, such as a `RayService`, would put back as it was.
    pub(crate) fn require_free(&self) -> Result<()> {
        let is_keeper = |one: &&Value| one["controller"] == true || one["kind"] == WRAPPER.name;
        let Some(keeper) = self
            .owners()
            .find(is_keeper)
            .filter(|_| self.wrapper.is_null() && !self.is_orphan)
        else {
            return Ok(());
        };
        let message = format!(
            "the cluster belongs to {} `{}`",
            text(&keeper["kind"]),
            text(&keeper["name"])
        );
        Err(Error::new(ErrorKind::Denied, message)
            .hint("change or delete that with the tool that made it"))
    }

    /// One that raylift has never written is another tool's, which the API server names.
    pub(crate) fn tags(&self) -> Tags {
        let (mut tags, top): (Tags, _) = (note(self.top(), TAGS), self.top());
        if !top.is_null() && !self.is_orphan {
            let mut managers = items(&top["metadata"]["managedFields"])
                .iter()
                .filter(|one| one["subresource"].is_null());
            let tool = managers.find_map(|one| {
                one["manager"]
                    .as_str()
                    .filter(|tool| !tool.starts_with("raylift"))
            });
            tags.entry(tag::CREATOR.into())
                .or_insert_with(|| tool.unwrap_or("another tool").into());
        }
        tags
    }

    /// By raylift's label, or by an owner reference. A name proves nothing.
    fn owns(&self, object: &Value, label: &str) -> bool {
        let is_ours = |reference: &Value| {
            [&self.cluster, &self.wrapper]
                .iter()
                .any(|own| !own.is_null() && own["metadata"]["uid"] == reference["uid"])
        };
        object["metadata"]["labels"][OWNER] == label
            || items(&object["metadata"]["ownerReferences"])
                .iter()
                .any(is_ours)
    }

    /// Adds to `extras` what has the names of these objects, or of those that the cluster was last given.
    /// It reads all that it may before it reports a refusal. Without `needs_wanted`, only one for the latter counts.
    pub(crate) fn read_extras(
        &mut self,
        api: &Api,
        cluster: &str,
        wanted: &[Value],
        needs_wanted: bool,
    ) -> Result<()> {
        let mut former =
            note::<Exposure>(self.top(), EXPOSURE).objects(self.submitted(cluster), &api.namespace);
        if autostop::is_in(self.submitted(cluster)) {
            former.extend(autostop::names(cluster));
        }
        let variables = secrets::secret_name(cluster);
        former.extend(
            self.top()
                .to_string()
                .contains(&format!("\"{variables}\""))
                .then(|| SECRET.object(&variables, None)),
        );
        let is_new = |object: &&Value| !former.iter().any(|known| is_same(known, object));
        let request = |object: &Value| {
            (
                Kind::of(object),
                api.request("GET", Kind::of(object), name(object)),
            )
        };
        let requests: Vec<_> = former
            .iter()
            .chain(wanted.iter().filter(is_new))
            .map(request)
            .collect();
        let mut refusal = Ok(());
        for (at, reply) in api.read_all(&requests)?.into_iter().enumerate() {
            match reply.then(|found| found.json::<Value>())?.known() {
                Ok(mut found) => {
                    found
                        .iter_mut()
                        .filter(|found| Kind::of(found) == SECRET)
                        .for_each(|found| forget_data(found, wanted));
                    self.extras.extend(found);
                }
                Err(error) if needs_wanted || at < former.len() => refusal = Err(error),
                Err(_) => {}
            }
        }
        refusal
    }

    /// The `RayCluster` as it was submitted, which for an `AppWrapper` is the one inside it.
    pub(crate) fn submitted(&self, cluster: &str) -> &Value {
        wrapper::held(&self.wrapper, Some(cluster)).unwrap_or(&self.cluster)
    }

    /// Why KubeRay refuses the spec as it is now.
    pub(crate) fn refusal(&self) -> Option<&str> {
        let is_current = |refusal: &&Refusal| {
            self.cluster["metadata"]["resourceVersion"] == *refusal.cluster_version
        };
        self.refusals
            .iter()
            .flatten()
            .find(is_current)
            .map(|refusal| refusal.message.as_str())
    }

    /// The object that the user has submitted.
    pub(crate) fn top(&self) -> &Value {
        if self.wrapper.is_null() {
            &self.cluster
        } else {
            &self.wrapper
        }
    }

    /// The object whose `suspend` ends the pods, and which Kueue admits. MCAD's wrapper is neither.
    pub(crate) fn suspendable(&self) -> &Value {
        if wrapper::is_current(&self.wrapper) {
            &self.wrapper
        } else {
            &self.cluster
        }
    }

    /// Whether KubeRay runs a pod with the head's Secrets once the cluster is deleted.
    pub(crate) fn cleans_redis(&self) -> bool {
        items(&self.cluster["metadata"]["finalizers"])
            .contains(&"ray.io/gcs-ft-redis-cleanup-finalizer".into())
    }

    pub(crate) fn is_queued(&self) -> bool {
        self.suspendable()["metadata"]["labels"][QUEUE].is_string()
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.top()["metadata"]["deletionTimestamp"].is_string()
            || self.is_orphan
            || (self.top().is_null() && !self.pods.is_empty())
    }

    /// The head's spec or the worker group of which a pod is one.
    pub(crate) fn group_of(&self, pod: &Pod) -> Option<&Value> {
        let spec = &self.cluster["spec"];
        if pod.is_head() {
            spec.get("headGroupSpec")
        } else {
            items(&spec["workerGroupSpecs"])
                .iter()
                .find(|group| group["groupName"] == pod.group())
        }
    }

    /// KubeRay neither restarts pods for a new template nor removes those of a group that is gone.
    pub(crate) fn is_stale(&self, pod: &Pod) -> bool {
        self.group_of(pod).is_none_or(|group| {
            let mark = group["template"]["metadata"]["annotations"][RESTART].as_str();
            mark.is_some() && mark != pod.metadata.annotations.get(RESTART).map(String::as_str)
        })
    }
}

/// From the replies for one name as MCAD's wrapper and as today's: the kind that is installed, and its reply.
pub(crate) fn served_wrapper<T>(replies: [Reply<T>; 2]) -> (Option<WrapperVersion>, Reply<T>) {
    match replies {
        [_, current @ (Reply::Found(_) | Reply::Missing)] => {
            (Some(WrapperVersion::V1beta2), current)
        }
        [mcad @ (Reply::Found(_) | Reply::Missing), _] => (Some(WrapperVersion::V1beta1), mcad),
        [unknown, _] => (None, unknown),
    }
}

/// A snapshot holds no secret. Each value of a `Secret` is replaced by whether it is the wanted one, if one is wanted.
fn forget_data(found: &mut Value, wanted: &[Value]) {
    let wanted = wanted
        .iter()
        .find(|wanted| is_same(wanted, found))
        .map_or(&Value::Null, |wanted| &wanted["data"]);
    for (key, value) in found
        .get_mut("data")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten()
    {
        *value = wanted.get(key).map(|wanted| value == wanted).into();
    }
}

pub(crate) fn is_same(one: &Value, other: &Value) -> bool {
    one["kind"] == other["kind"] && name(one) == name(other)
}
