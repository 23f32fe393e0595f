//! The calls that change a cluster. Each may be repeated, and none waits.

use raylift_sdk::managed::{Effect, Order};
use raylift_sdk::{Error, ErrorKind, Result, Step};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Api, Id, essence};
use crate::environment::{Build, Recipe, Wanted};
use crate::observe::Snapshot;
use crate::place::Place;
use crate::session::{Phase, Session};
use crate::{Cluster, compute, diff};

const DEFAULT_AUTOSUSPEND_MINUTES: i64 = 120;
const FIRST_WAIT_MS: u32 = 250;
const LONGEST_WAIT_MS: u32 = 15_000;

/// What an earlier call of the same change has left under way.
#[derive(Default, Deserialize, Serialize)]
struct Resume {
    build_id: Option<String>,
    start_id: Option<String>,
    wait_ms: u32,
}

impl Resume {
    fn of(cluster: &Cluster) -> Result<Self> {
        Ok(cluster
            .resume
            .as_ref()
            .map(Self::deserialize)
            .transpose()?
            .unwrap_or_default())
    }

    /// Each wait is twice the last. A build has Anyscale's own time limit, so it counts as `queued`.
    fn pending(mut self, message: String) -> Step<()> {
        self.wait_ms = (self.wait_ms * 2).clamp(FIRST_WAIT_MS, LONGEST_WAIT_MS);
        Step::Pending {
            message,
            wait_ms: self.wait_ms,
            queued: self.build_id.is_some(),
            state: json!(self),
        }
    }
}

fn new_cluster(cluster: &Cluster) -> Value {
    json!({
        "name": cluster.name,
        "idle_timeout_minutes": cluster.provider.autosuspend().unwrap_or(DEFAULT_AUTOSUSPEND_MINUTES),
        "allow_public_internet_traffic": cluster.provider.allow_public_internet_traffic.unwrap_or(false),
    })
}

/// The bodies of the requests that make a cluster, without the ids that only Anyscale knows.
pub(crate) fn render(cluster: &Cluster) -> Vec<Value> {
    let environment = Recipe::of(&cluster.provider)
        .map(|recipe| json!({"name": recipe.name, "config_json": recipe.contents}));
    let compute = compute::described(cluster).map(|config| json!({"config": config}));
    let parts = [
        ("environment", environment),
        ("compute", compute),
        ("cluster", Some(new_cluster(cluster))),
    ];
    parts
        .into_iter()
        .filter_map(|(kind, body)| Some(json!({kind: body?})))
        .collect()
}

pub(crate) fn apply(cluster: &Cluster, order: &Order<Snapshot>) -> Result<Step<()>> {
    let ((place, api), resume, snapshot) =
        (Place::of(cluster)?, Resume::of(cluster)?, &order.snapshot);
    if resume.start_id.is_some() {
        return until_noticed(cluster, resume);
    }
    if ![Effect::Create, Effect::Start, Effect::Restart]
        .into_iter()
        .any(|effect| order.has(effect))
    {
        return set_autosuspend(cluster, &api, snapshot).map(Step::Done);
    }

    let build = build(&api, &place, order, &resume)?;
    if !build.has_succeeded(&api, &place)? {
        let status = build.status.replace('_', " ");
        let message = format!(
            "the build of environment `{}` is {status}: {}",
            build.label(),
            build.link(&place)
        );
        return Ok(Resume {
            build_id: Some(build.id),
            ..resume
        }
        .pending(message));
    }
    let compute_id = compute_id(&api, &place, snapshot)?;
    let mut options =
        json!({"cluster_environment_build_id": build.id, "cluster_compute_id": compute_id});
    check_unchanged(cluster, &api, &place, snapshot)?;
    set_autosuspend(cluster, &api, snapshot)?;
    let id = match &snapshot.live {
        Some(live) => live.session.id.clone(),
        None => {
            let mut body = new_cluster(cluster);
            body["project_id"] = place.project_id.into();
            options
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(key, id)| body[key] = id.clone());
            api.one::<Id>(api.post("/ext/v0/clusters/", &[], &body))?.id
        }
    };
    options = essence(&options);
    if let Some(is_public) = cluster.provider.allow_public_internet_traffic {
        options["allow_public_internet_traffic"] = is_public.into();
    }
    start(&api, &id, &options)
}

fn set_autosuspend(cluster: &Cluster, api: &Api, snapshot: &Snapshot) -> Result<()> {
    let Some(live) = snapshot
        .live
        .as_ref()
        .filter(|live| diff::autosuspend(cluster, live).is_some())
    else {
        return Ok(());
    };
    let body = json!({"idle_timeout_minutes": cluster.provider.autosuspend()});
    api.send(
        api.request("PUT", "/ext/v0/clusters/{}", &[&live.session.id])
            .json(&body),
    )
    .map(drop)
}

fn build(api: &Api, place: &Place, order: &Order<Snapshot>, resume: &Resume) -> Result<Build> {
    let own = order
        .snapshot
        .live
        .as_ref()
        .and_then(|live| live.session.build.as_ref());
    let keeps_own = !order
        .changes
        .iter()
        .any(|change| change.path.starts_with("environment"));
    match (&resume.build_id, own, &order.snapshot.environment) {
        (Some(id), ..) => Build::get(api, id),
        (_, Some(own), _) if keeps_own => Build::get(api, &own.id),
        (.., Some(Wanted::Built(build))) => Ok(build.clone()),
        (.., Some(Wanted::ToBuild(recipe))) => recipe.clone().build(api, place, &order.key),
        (.., None) => Err(Error::new(
            ErrorKind::InvalidConfig,
            "the cluster has no environment, and the file gives none",
        )),
    }
}

fn compute_id(api: &Api, place: &Place, snapshot: &Snapshot) -> Result<Option<String>> {
    let own = snapshot
        .live
        .as_ref()
        .and_then(|live| live.compute.as_ref());
    match (own, &snapshot.compute) {
        (Some(own), Some(wanted))
            if wanted.id.is_none() && own.beside(wanted) == wanted.beside(wanted) =>
        {
            Ok(own.id.clone())
        }
        (_, Some(wanted)) => wanted.register(api, &place.project_id).map(Some),
        (own, None) => Ok(own.and_then(|own| own.id.clone())),
    }
}

/// Anyscale has neither versions nor idempotency keys, so the last thing before a change is another look.
fn check_unchanged(cluster: &Cluster, api: &Api, place: &Place, snapshot: &Snapshot) -> Result<()> {
    let standing = |session: &Session| {
        (
            session.id.clone(),
            matches!(session.phase(), Phase::Starting | Phase::Running),
        )
    };
    let now = Session::find(api, place, &cluster.name)?;
    if now.as_ref().map(standing) != snapshot.live.as_ref().map(|live| standing(&live.session)) {
        return Err(Error::new(
            ErrorKind::Transient,
            "the cluster has changed since the plan was made",
        ));
    }
    Ok(())
}

fn start(api: &Api, id: &str, options: &Value) -> Result<Step<()>> {
    let operation: Id = api.one(api.post("/ext/v0/clusters/{}/start", &[id], options))?;
    Ok(Resume {
        start_id: Some(operation.id),
        ..Resume::default()
    }
    .pending("asking Anyscale to start the cluster".into()))
}

/// For a while after a start, a cluster may still show its old state, which the host would believe.
fn until_noticed(cluster: &Cluster, resume: Resume) -> Result<Step<()>> {
    let (place, api) = Place::of(cluster)?;
    if Session::find(&api, &place, &cluster.name)?
        .is_none_or(|session| session.phase() == Phase::Starting)
    {
        return Ok(Step::Done(()));
    }
    let id = resume.start_id.as_deref().unwrap_or_default();
    let operation: Value = api.one(api.get("/ext/v0/cluster_operations/{}", &[id]))?;
    match operation["result"]["error"]["message"].as_str() {
        Some(why) => Err(Error::new(
            ErrorKind::Other,
            format!("the cluster did not start: {why}"),
        )),
        None if operation["completed"] == true => Ok(Step::Done(())),
        None => Ok(resume.pending("asking Anyscale to start the cluster".into())),
    }
}

pub(crate) fn start_as_it_is(cluster: &Cluster) -> Result<Step<()>> {
    let ((place, api), resume) = (Place::of(cluster)?, Resume::of(cluster)?);
    if resume.start_id.is_some() {
        return until_noticed(cluster, resume);
    }
    match Session::find(&api, &place, &cluster.name)? {
        None => Err(Error::new(
            ErrorKind::NotFound,
            "the cluster no longer exists",
        )),
        Some(session) if matches!(session.phase(), Phase::Starting | Phase::Running) => {
            Ok(Step::Done(()))
        }
        Some(session) => start(&api, &session.id, &json!({})),
    }
}

/// Does `then` once the cluster has no nodes.
fn once_stopped(cluster: &Cluster, then: impl Fn(&Api, &str) -> Result<()>) -> Result<Step<()>> {
    let (place, api) = Place::of(cluster)?;
    let Some(session) = Session::find(&api, &place, &cluster.name)? else {
        return Ok(Step::Done(()));
    };
    let words = session.state().1.unwrap_or_default();
    let terminate =
        || api.send(api.post("/ext/v0/clusters/{}/terminate", &[&session.id], &json!({})));
    match session.phase() {
        Phase::Stopped if cluster.resume.is_some() => {
            return then(&api, &session.id).map(Step::Done);
        }
        // It may have been told to start. If it has not, a refusal does no harm.
        Phase::Stopped => drop(terminate()),
        Phase::Failed if cluster.resume.is_some() && session.has_failed_to_stop() => {
            return Err(Error::new(
                ErrorKind::Other,
                format!("the cluster did not stop: {words}"),
            ));
        }
        _ if session.phase() == Phase::Stopping || cluster.resume.is_some() => {}
        _ => drop(terminate()?),
    }
    Ok(Resume::of(cluster)?.pending("Anyscale is ending the cluster's nodes".into()))
}

pub(crate) fn stop(cluster: &Cluster) -> Result<Step<()>> {
    once_stopped(cluster, |_, _| Ok(()))
}

/// Environments and compute configs stay, since other clusters may use them.
pub(crate) fn delete(cluster: &Cluster) -> Result<Step<()>> {
    once_stopped(cluster, |api, id| {
        api.send(api.request("DELETE", "/ext/v0/clusters/{}", &[id]))
            .map(drop)
            .or_else(Error::allow_not_found)
    })
}
