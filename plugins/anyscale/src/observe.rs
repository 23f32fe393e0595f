//! `observe`: what Anyscale has. Nothing here changes anything.

use raylift_sdk::managed::{Node, Observation, Purpose};
use raylift_sdk::{Error, ErrorKind, MachineState, Result, UrlRoute};
use serde::{Deserialize, Serialize};

use crate::Cluster;
use crate::api::Api;
use crate::compute::{self, Compute};
use crate::environment::{self, Build, Wanted};
use crate::image::Image;
use crate::memory;
use crate::place::Place;
use crate::session::{Phase, Session};
use crate::workspace::Target;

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
    pub(crate) target: Target,
    pub(crate) compute: Option<Compute>,
    /// Only where the file describes an environment, to compare it with.
    pub(crate) build: Option<Build>,
}

pub(crate) fn observe(cluster: &Cluster, purpose: Purpose) -> Result<Observation<Snapshot>> {
    let (place, api) = Place::of(cluster)?;
    let (target, tags) = memory::look(cluster, &api, &place, purpose == Purpose::Plan)?.unzip();
    let session = target.as_ref().map(|target| &target.session);
    let is_described = purpose == Purpose::Plan
        && (environment::Recipe::of(&cluster.provider).is_some()
            || Image::of(&cluster.provider).is_some());
    let own = session
        .and_then(|session| session.build.as_ref())
        .filter(|_| is_described);
    let build = own.map(|own| Build::get(&api, &own.id)).transpose()?;
    let mut snapshot = if purpose == Purpose::Plan {
        wanted(cluster, &api, &place, session, build.as_ref())?
    } else {
        Snapshot::default()
    };
    let Some(target) = target else {
        return Ok(Observation {
            snapshot,
            ..Observation::absent()
        });
    };

    let session = &target.session;
    let is_moving =
        matches!(session.phase(), Phase::Starting | Phase::Stopping) && purpose != Purpose::Plan;
    let compute = match (&session.compute_template_id, &snapshot.compute) {
        (id, Some(wanted)) if wanted.id == *id => Some(wanted.clone()),
        (Some(id), _) if !is_moving => Some(Compute::get(&api, id)?),
        _ => None,
    };
    let seen = describe(&api, &place, &target, compute.as_ref())?;
    snapshot.live = Some(Live {
        target,
        compute,
        build,
    });
    Ok(Observation {
        snapshot,
        tags: tags.unwrap_or_default(),
        ..seen
    })
}

fn wanted(
    cluster: &Cluster,
    api: &Api,
    place: &Place,
    session: Option<&Session>,
    own: Option<&Build>,
) -> Result<Snapshot> {
    let cloud_id = session.map_or(&place.cloud_id, |session| &session.cloud.id);
    let environment = environment::wanted(&cluster.provider, api, own)?;
    let named_cloud = cluster
        .provider
        .cloud
        .as_ref()
        .map(|_| place.cloud_id.as_str());
    let mut compute = compute::wanted(cluster, api, named_cloud, cloud_id)?;
    if session.is_none() && environment.is_none() {
        return Err(Error::new(
            ErrorKind::InvalidConfig,
            "a new cluster needs an environment",
        )
        .hint("in `provider`, give `image_uri`, `containerfile`, `environment`, or `python_version` and `ray_version`"));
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

fn describe(
    api: &Api,
    place: &Place,
    target: &Target,
    compute: Option<&Compute>,
) -> Result<Observation<Snapshot>> {
    let session = &target.session;
    let (state, reason) = session.state();
    let mut seen = Observation::new(state, reason);
    target
        .workspace_id
        .iter()
        .for_each(|id| seen.detail("Workspace id", id));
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
    target
        .link(place)
        .into_iter()
        .for_each(|link| seen.detail("Console", link));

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
        // Anyscale's client takes a project only together with a cloud or a compute config.
        if let Some(compute) = compute {
            seen.client(format!(
                "anyscale://{}/{}?cluster_compute={}",
                place.project_name,
                session.name,
                compute.label()
            ));
        }
    }
    Ok(seen)
}

/// The token in a cluster's own record is deprecated, and may be stale.
fn access_token(api: &Api, session: &Session) -> Result<String> {
    api.send(api.get(
        "/api/v2/authentication/{}/cluster_access_token",
        &[&session.id],
    ))?
    .json()
}
