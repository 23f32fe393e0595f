//! `observe` and `list`: what Anyscale has. Nothing here changes anything.

use raylift_sdk::managed::{Node, Observation, Purpose};
use raylift_sdk::{Error, ErrorKind, Found, Host, MachineState, Result, Tags, UrlRoute, tag};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Cluster;
use crate::api::Api;
use crate::compute::{self, Compute};
use crate::config::Config;
use crate::environment::{self, Build, Wanted};
use crate::place::{self, Place};
use crate::session::{self, Phase, Session};

/// All that `diff` and `apply` need to know.
#[derive(Default, Deserialize, Serialize)]
pub struct Snapshot {
    pub(crate) live: Option<Live>,
    /// What the file asks for. Where it is silent, a cluster keeps its own.
    pub(crate) environment: Option<Wanted>,
    pub(crate) compute: Option<Compute>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Live {
    pub(crate) session: Session,
    pub(crate) compute: Option<Compute>,
    /// Only where the file describes an environment, to compare it with.
    pub(crate) build: Option<Build>,
}

pub(crate) fn observe(cluster: &Cluster, purpose: Purpose) -> Result<Observation<Snapshot>> {
    let (place, api) = Place::of(cluster)?;
    let session = Session::find(&api, &place, &cluster.name)?;
    let mut snapshot = if purpose == Purpose::Plan {
        wanted(cluster, &api, &place, session.as_ref())?
    } else {
        Snapshot::default()
    };
    let Some(session) = session else {
        return Ok(Observation {
            snapshot,
            ..Observation::absent()
        });
    };

    // While the host waits for a start or a stop, each look is one request.
    let is_moving =
        matches!(session.phase(), Phase::Starting | Phase::Stopping) && purpose != Purpose::Plan;
    let compute = match (&session.compute_template_id, &snapshot.compute) {
        (id, Some(wanted)) if wanted.id == *id => Some(wanted.clone()),
        (Some(id), _) if !is_moving => Some(Compute::get(&api, id)?),
        _ => None,
    };
    let is_described =
        purpose == Purpose::Plan && environment::Recipe::of(&cluster.provider).is_some();
    let build = session
        .build
        .as_ref()
        .filter(|_| is_described)
        .map(|own| Build::get(&api, &own.id))
        .transpose()?;
    let seen = describe(&api, &place, &session, compute.as_ref())?;
    snapshot.live = Some(Live {
        session,
        compute,
        build,
    });
    Ok(Observation { snapshot, ..seen })
}

fn wanted(
    cluster: &Cluster,
    api: &Api,
    place: &Place,
    session: Option<&Session>,
) -> Result<Snapshot> {
    let cloud_id = session.map_or(&place.cloud_id, |session| &session.cloud.id);
    let environment = environment::wanted(&cluster.provider, api)?;
    let mut compute = compute::wanted(cluster, api, cloud_id)?;
    if session.is_none() && environment.is_none() {
        return Err(Error::new(
            ErrorKind::InvalidConfig,
            "a new cluster needs an environment",
        )
        .hint("in `provider`, give `environment`, or `python_version` and `ray_version`"));
    } else if session.is_none() && compute.is_none() {
        compute = Some(Compute::default_of(api, cloud_id)?);
    }
    Ok(Snapshot {
        live: None,
        environment,
        compute,
    })
}

pub(crate) fn minutes(minutes: Option<i64>) -> String {
    minutes
        .filter(|minutes| *minutes > 0)
        .map_or("off".into(), |minutes| format!("{minutes} minutes"))
}

/// Anyscale keeps no tags, but it knows who made a cluster.
fn tags(session: &Session) -> Tags {
    [(tag::CREATOR.to_owned(), session.creator.email.clone())].into()
}

fn describe(
    api: &Api,
    place: &Place,
    session: &Session,
    compute: Option<&Compute>,
) -> Result<Observation<Snapshot>> {
    let (state, reason) = session.state();
    let mut seen = Observation {
        tags: tags(session),
        ..Observation::new(state, reason)
    };
    seen.detail("Cluster id", &session.id);
    session
        .build
        .iter()
        .for_each(|build| seen.detail("Environment", build.label()));
    compute
        .iter()
        .for_each(|compute| seen.detail("Compute config", &compute.name));
    seen.detail("Autosuspend", minutes(session.idle_timeout));
    if let Some(compute) = compute {
        if compute.ignores_max_workers() {
            seen.detail(
                "Worker limit",
                "not enforced; `stop` and then `up` enforces a file's `max_workers`",
            );
        }
        seen.detail(
            "Maximum uptime",
            minutes(compute.config["maximum_uptime_minutes"].as_i64()),
        );
        seen.least_nodes = compute
            .least_workers()
            .saturating_add(1)
            .try_into()
            .unwrap_or(u32::MAX);
    }
    seen.detail("Console", place.link("clusters", &session.id));

    // Anyscale tells only of the head. The host adds the workers that Ray lists.
    let head = match session.phase() {
        Phase::Starting => Some(MachineState::Pending),
        Phase::Running => Some(MachineState::Running),
        Phase::Stopping => Some(MachineState::Terminating),
        _ => None,
    };
    let head_type = compute
        .and_then(|compute| compute.config["head_node_type"]["name"].as_str())
        .unwrap_or_default();
    seen.nodes.extend(head.map(|state| Node {
        id: "head".into(),
        head: true,
        node_type: head_type.into(),
        state,
        reason: None,
        ip: session.head_node_ip.clone(),
    }));
    if let (Phase::Running, Some(url)) = (session.phase(), &session.host_name) {
        seen.dashboard(UrlRoute::new(url).header(
            "Cookie",
            format!("anyscale-token={}", access_token(api, session)?),
        ));
        seen.client(format!(
            "anyscale://{}/{}",
            place.project_name, session.name
        ));
    }
    Ok(seen)
}

/// The cluster's own token. Newer versions of the API give it only when they are asked.
fn access_token(api: &Api, session: &Session) -> Result<String> {
    let ask = || {
        api.send(api.get(
            "/api/v2/authentication/{}/cluster_access_token",
            &[&session.id],
        ))?
        .json()
    };
    session
        .access_token
        .clone()
        .filter(|token| !token.is_empty())
        .map_or_else(ask, Ok)
}

/// In one project or cloud, or in all that the user can see.
pub(crate) fn discover(host: &dyn Host, section: &Value) -> Result<Vec<Found>> {
    let config: Config = raylift_sdk::provider_section(section)?;
    let api = Api::new(host, config.host.as_deref())?;
    let cloud_id = config
        .cloud
        .as_ref()
        .map(|name| place::cloud_id(&api, name))
        .transpose()?;
    let mut request = api.get(session::LIST, &[]).query("archive_status", "ALL");
    if let Some(name) = &config.project {
        request = request.query(
            "project_id",
            place::project(&api, name, cloud_id.as_deref())?.id,
        );
    }
    if let Some(id) = cloud_id {
        request = request.query("cloud_id", id);
    }
    let found = |session: Session| {
        let ((state, reason), project) = (
            session.state(),
            session.project.as_ref().map(|project| &project.name),
        );
        Found {
            provider: crate::api::essence(
                &json!({"project": project, "cloud": session.cloud.name, "host": config.host}),
            ),
            state,
            tags: tags(&session),
            machines: (session.phase() == Phase::Stopped).then_some(0),
            name: session.name,
            reason,
        }
    };
    // An archived cluster that has been started again is billed like any other.
    let counts =
        |session: &Session| session.archived_at.is_none() || session.phase() != Phase::Stopped;
    Ok(api
        .all(request)?
        .into_iter()
        .filter(counts)
        .map(found)
        .collect())
}
