//! Sending a plan, and deleting a cluster. Each may be repeated, and neither waits.

use raylift_sdk::managed::{Effect, Order, State};
use raylift_sdk::{Error, ErrorKind, Result, Step};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{
    Api, INGRESS, Kind, RAY_CLUSTER, ROLE_BINDING, ROUTE, SECRET, WORKLOAD, items, name, text,
};
use crate::edits::{SCALING, Scope};
use crate::expose::{OWNER, owner};
use crate::live::{Live, OUTDATED, RESTART, TAGS};
use crate::manifest::{self, QUEUE};
use crate::plan::{self, Plan};
use crate::pods::fill;
use crate::settle::{Settling, explain, send};
use crate::{Cluster, auth, autostop, power, tls, wrapper};

const WAIT_MS: u32 = 250;
/// Changing it makes KubeRay check the spec again.
const CHECKED: &str = "raylift.dev/checked";

/// What an earlier call has left to do.
#[derive(Deserialize, Serialize)]
enum Resume {
    /// Once the old wrapper and its cluster are gone, send the new one, and then what was held back.
    Submit(Value, Vec<Value>),
    /// Once Kueue has suspended the cluster, write the edit.
    Write,
    Settle(Settling),
}

fn pending(message: &str, resume: Resume) -> Result<Step<()>> {
    Ok(Step::pending(message, WAIT_MS, json!(resume)))
}

/// Has the API server check each object, so that what it would refuse is named before anything is made.
pub(crate) fn rehearse(api: &Api, live: &Live, plan: &Plan) -> Result<()> {
    // Nothing checks what a wrapper holds until MCAD dispatches it.
    let mut inner = plan.merged.clone();
    (inner["apiVersion"], inner["metadata"]["namespace"]) =
        (RAY_CLUSTER.version.into(), api.namespace.clone().into());
    let is_wrapped = wrapper::is_wrapper(&plan.top);
    let top = if plan.requeues {
        // The old one may refuse every edit.
        let mut new = wrapper::as_new(plan.top.clone());
        new["metadata"]["name"] = format!("{}-dry-run", name(&new)).into();
        new
    } else if is_wrapped {
        plan.top.clone()
    } else {
        with_live(plan.top.clone(), live)
    };
    let objects: Vec<_> = [&top]
        .into_iter()
        .chain(is_wrapped.then_some(&inner))
        .chain(&plan.extras)
        .collect();
    let requests: Vec<_> = objects
        .iter()
        .map(|object| api.applying(object).query("dryRun", "All"))
        .collect();
    for (object, result) in objects.into_iter().zip(api.send_all(&requests)) {
        match result {
            Err(error) if error.kind == ErrorKind::Denied && std::ptr::eq(object, &inner) => {}
            // Its Role does not exist yet.
            Err(error) if error.kind == ErrorKind::NotFound && Kind::of(object) == ROLE_BINDING => {
            }
            Err(error) if error.kind == ErrorKind::NotFound => {
                api.get(Kind::of(object), name(object))?.needed()?;
                return Err(explain(object, error));
            }
            other => drop(other.map_err(|error| explain(object, error))?),
        }
    }
    if let Some(workload) = live.workloads.first().filter(|_| plan.replaces_workload) {
        let deletion = api
            .request("DELETE", WORKLOAD, name(workload))
            .query("dryRun", "All");
        api.send(deletion)
            .map(drop)
            .or_else(Error::allow_not_found)?;
    }
    Ok(())
}

/// Adds to a `RayCluster` the fields that raylift sets at other times, which an apply would else remove.
fn with_live(mut object: Value, live: &Live) -> Value {
    // Kueue's webhook would do it too. Without that, the cluster must still not jump the queue.
    let waits = object["metadata"]["labels"][QUEUE]
        .is_string()
        .then_some(true);
    if let Some(suspend) = if live.cluster.is_null() {
        waits
    } else {
        live.cluster["spec"]["suspend"].as_bool()
    } {
        object["spec"]["suspend"] = suspend.into();
    }
    if let Some(mark) = live.cluster["spec"]["headGroupSpec"]["template"]["metadata"]["annotations"]
        [RESTART]
        .as_str()
    {
        object["spec"]["headGroupSpec"]["template"]["metadata"]["annotations"][RESTART] =
            mark.into();
    }
    let outdated = text(&live.cluster["metadata"]["annotations"][OUTDATED]);
    if live
        .workloads
        .iter()
        .any(|workload| outdated.contains(text(&workload["metadata"]["uid"])))
    {
        object["metadata"]["annotations"][OUTDATED] = outdated.into();
    }
    // The API server turns a mapping that an apply empties into null, and refuses that. So it gets KubeRay's default.
    let before = &live.cluster["spec"]["headGroupSpec"]["rayStartParams"];
    let params = &mut object["spec"]["headGroupSpec"]["rayStartParams"];
    if *params == json!({}) && before.as_object().is_some_and(|before| !before.is_empty()) {
        params["dashboard-host"] = before
            .get("dashboard-host")
            .cloned()
            .unwrap_or("0.0.0.0".into());
    }
    object
}

/// Marks the templates whose pods must be new. The mark outlasts a run that is killed before it ends them.
fn mark(object: &mut Value, plan: &Plan, key: &str) {
    let stamp =
        |group: &mut Value| group["template"]["metadata"]["annotations"][RESTART] = key.into();
    let ends_all = plan.restarts.contains(&Scope::AllPods);
    if ends_all {
        stamp(&mut object["spec"]["headGroupSpec"]);
    }
    let groups = object["spec"]
        .get_mut("workerGroupSpecs")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten();
    groups
        .filter(|group| {
            ends_all
                || plan
                    .restarts
                    .contains(&Scope::Group(text(&group["groupName"]).into()))
        })
        .for_each(stamp);
}

/// For `--no-restart`: the groups with their new sizes, and otherwise as they are.
fn resize(api: &Api, live: &Live, plan: &Plan) -> Result<()> {
    let resized = |own: &Value| {
        let wanted = items(&plan.merged["spec"]["workerGroupSpecs"]).iter();
        let (mut kept, wanted) = (
            own.clone(),
            wanted.filter(|group| group["groupName"] == own["groupName"]),
        );
        wanted.for_each(|group| {
            SCALING
                .iter()
                .for_each(|key| kept[key] = group[key].clone())
        });
        kept
    };
    let groups: Vec<_> = items(&live.cluster["spec"]["workerGroupSpecs"])
        .iter()
        .map(resized)
        .collect();
    let version = &live.cluster["metadata"]["resourceVersion"];
    api.patch(
        &live.cluster,
        &json!({"metadata": {"resourceVersion": version}, "spec": {"workerGroupSpecs": groups}}),
    )
}

pub(crate) fn apply(cluster: &Cluster, order: &Order<Live>) -> Result<Step<()>> {
    let api = Api::of(cluster)?;
    let look = || Live::read(&api, &cluster.name, cluster.provider.appwrapper.is_some());
    match cluster
        .resume
        .as_ref()
        .map(Resume::deserialize)
        .transpose()?
    {
        Some(Resume::Submit(top, held_back)) if look()?.verdict().0 == State::Absent => {
            let top = send(&api, &top)?;
            held_back
                .iter()
                .try_for_each(|object| send(&api, object).map(drop))?;
            tie_extras(
                cluster,
                &api,
                &manifest::wanted(cluster)?.extras,
                Some(&top),
            )
            .map(Step::Done)
        }
        Some(resume @ Resume::Submit(..)) => {
            pending("waiting for the old AppWrapper and its pods to go", resume)
        }
        Some(Resume::Settle(settling)) => settle(&api, order, &look()?, settling),
        Some(Resume::Write) => {
            let mut now = look()?;
            if now.cluster["metadata"]["uid"] != order.snapshot.cluster["metadata"]["uid"] {
                return Err(Error::new(
                    ErrorKind::Transient,
                    "the cluster has been removed since the plan was made",
                ));
            }
            now.read_extras(
                &api,
                &cluster.name,
                &manifest::wanted(cluster)?.extras,
                true,
            )?;
            write(cluster, &api, order, &now, true)
        }
        None => write(cluster, &api, order, &order.snapshot, false),
    }
}

/// A cluster that removes itself takes its other objects along, apart from what it has stored for a run.
fn tie_extras(cluster: &Cluster, api: &Api, extras: &[Value], top: Option<&Value>) -> Result<()> {
    let is_tied = |object: &&Value| {
        autostop::is_wanted(cluster) && name(object) != autostop::jobs_name(&cluster.name)
    };
    api.set_owner(extras.iter().filter(is_tied), top)
}

/// With `is_withdrawn`, an earlier call has deactivated the cluster's Workload.
fn write(
    cluster: &Cluster,
    api: &Api,
    order: &Order<Live>,
    live: &Live,
    is_withdrawn: bool,
) -> Result<Step<()>> {
    let look = || Live::read(api, &cluster.name, cluster.provider.appwrapper.is_some());
    let (mut plan, mut settling) = (plan::plan(cluster, live)?, Settling::default());
    let has_stale_pods = live.pods.iter().any(|pod| live.is_stale(pod));
    if auth::has_token(&plan.merged)
        && !live.pods.is_empty()
        && (has_stale_pods || !plan.restarts.is_empty())
    {
        settling.held_back = plan
            .extras
            .extract_if(.., |object| [INGRESS, ROUTE].contains(&Kind::of(object)))
            .collect();
    }
    let is_partial = !order.has(Effect::Restart)
        && plan
            .changes
            .iter()
            .any(|change| change.effect == Effect::Restart);
    if is_partial && !plan.restarts.is_empty() {
        settling.held_back.clear();
        resize(api, live, &plan)?;
    } else if (plan.replaces_workload || is_withdrawn) && !live.has_left_queue() {
        power::set(api, live, false)?;
        return pending("waiting for Kueue to suspend the cluster", Resume::Write);
    } else if plan.writes {
        // An apply has no way to say "only if it is new".
        if live.top().is_null() && !look()?.top().is_null() {
            return Err(Error::new(
                ErrorKind::Transient,
                "the cluster has been made since the plan was",
            ));
        }
        let mut top = write_extras(cluster, api, order, live, &plan)?;
        if plan.requeues {
            tie_extras(cluster, api, &plan.all_extras, None)?;
            api.delete_all([&live.wrapper])?;
            return pending(
                "waiting for the old AppWrapper and its pods to go",
                Resume::Submit(top, settling.held_back),
            );
        }
        fill(
            &mut top["metadata"],
            [(
                "resourceVersion",
                live.top()["metadata"]["resourceVersion"].clone(),
            )],
        );
        tie_extras(cluster, api, &plan.all_extras, Some(&send(api, &top)?))?;
        settling.is_unconfirmed = live.refusals.is_some();
    } else if has_stale_pods && order.has(Effect::Restart) {
        // An earlier `up` may have left them because KubeRay refused its change.
        api.patch(
            &live.cluster,
            &json!({"metadata": {"annotations": {CHECKED: order.key}}}),
        )?;
        settling.is_unconfirmed = true;
    }
    if order.has(Effect::Start) || is_withdrawn {
        power::set(api, &look()?, true)?;
    }
    if live.cluster.is_null() {
        Ok(Step::Done(()))
    } else {
        settle(api, order, &look()?, settling)
    }
}

/// These come first, since the pods need them and the cluster must name the old ones until they are gone.
/// Gives the cluster or its wrapper, ready to send.
fn write_extras(
    cluster: &Cluster,
    api: &Api,
    order: &Order<Live>,
    live: &Live,
    plan: &Plan,
) -> Result<Value> {
    for mut object in plan.extras.iter().cloned() {
        if Kind::of(&object) == SECRET && object["data"].is_null() {
            let data = tls::secret_data(cluster.host, &cluster.name, name(&object))?;
            fill(&mut object, [("data", data)]);
        }
        send(api, &object)?;
    }
    api.delete_all(&plan.dropped)?;
    let mut top = plan.top.clone();
    top["metadata"]["annotations"][TAGS] = json!(order.tags).to_string().into();
    if Kind::of(&top) == RAY_CLUSTER {
        top = with_live(top, live);
        mark(&mut top, plan, &order.key);
    } else if plan.requeues || live.wrapper.is_null() {
        top = wrapper::as_new(top);
    }
    if plan.replaces_workload {
        let ids: Vec<_> = live
            .workloads
            .iter()
            .map(|workload| text(&workload["metadata"]["uid"]))
            .collect();
        top["metadata"]["annotations"][OUTDATED] = ids.join(",").into();
    }
    Ok(top)
}

fn settle(api: &Api, order: &Order<Live>, now: &Live, mut settling: Settling) -> Result<Step<()>> {
    match settling.advance(api, order, now)? {
        Some(awaited) => pending(awaited, Resume::Settle(settling)),
        None => Ok(Step::Done(())),
    }
}

/// Kubernetes then removes what KubeRay, Kueue and MCAD have made for it.
pub(crate) fn delete(cluster: &Cluster) -> Result<()> {
    let api = Api::of(cluster)?;
    let mut live = Live::read(&api, &cluster.name, cluster.provider.appwrapper.is_some())?;
    let label = owner(&cluster.name, &api.namespace);
    live.require_free()?;
    let read = live.read_extras(
        &api,
        &cluster.name,
        &manifest::wanted(cluster)?.extras,
        false,
    );
    let own = live
        .extras
        .iter()
        .filter(|object| object["metadata"]["labels"][OWNER] == *label);
    // The pod that cleans Redis mounts what the head does, so those objects go after the cluster.
    let is_mounted = |object: &&Value| {
        live.cleans_redis()
            && [SECRET, crate::api::CONFIG_MAP, crate::api::ACCOUNT].contains(&Kind::of(object))
    };
    let (later, now): (Vec<_>, Vec<_>) = own.partition(is_mounted);
    let extras = read
        .and(api.delete_all(now))
        .and(api.set_owner(later, Some(&live.cluster)));
    // The cluster names its other objects, so it stays for another try. For a refusal, its pods matter more.
    if extras
        .as_ref()
        .is_err_and(|error| error.kind != ErrorKind::Denied)
    {
        return extras;
    }
    api.delete_all([live.top()].into_iter().filter(|top| !top.is_null()))
        .and(extras)
}
