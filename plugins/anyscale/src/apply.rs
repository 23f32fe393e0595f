//! Creating a workspace, and bringing one in line with its file. Each call may be repeated, and none waits.

use raylift_sdk::managed::{Effect, Order};
use raylift_sdk::{Error, ErrorKind, Result, Step};
use serde_json::{Value, json};

use crate::api::{Api, Id};
use crate::environment::{Build, Recipe, Wanted};
use crate::image::Image;
use crate::observe::Snapshot;
use crate::place::Place;
use crate::power::{self, Resume};
use crate::session::{Phase, Session};
use crate::workspace::{self, MARK, Target};
use crate::{Cluster, compute, diff, memory};

const DEFAULT_AUTOSUSPEND_MINUTES: i64 = 120;

fn new_workspace(cluster: &Cluster) -> Value {
    json!({
        "name": cluster.name,
        "idle_timeout_minutes": cluster.provider.autosuspend().unwrap_or(DEFAULT_AUTOSUSPEND_MINUTES),
        "tags": {MARK.0: MARK.1},
        "skip_start": true,
    })
}

/// The bodies of the requests that make a workspace, without the ids that only Anyscale knows.
pub(crate) fn render(cluster: &Cluster) -> Vec<Value> {
    let parts = [
        (
            "environment",
            Recipe::of(&cluster.provider).map(|recipe| recipe.body(json!({"name": recipe.name}))),
        ),
        (
            "image",
            Image::of(&cluster.provider).map(|image| json!(image)),
        ),
        (
            "compute",
            compute::described(cluster).map(|config| json!({"config": config})),
        ),
        ("workspace", Some(new_workspace(cluster))),
    ];
    parts
        .into_iter()
        .filter_map(|(kind, body)| Some(json!({kind: body?})))
        .collect()
}

/// The settings that Anyscale takes only while a workspace has no nodes, where they differ from its own.
fn offline_changes(
    cluster: &Cluster,
    session: &Session,
    (build_id, compute_id): &(String, Option<String>),
) -> Vec<(&'static str, String)> {
    let is_public = session.allow_public_internet_traffic.unwrap_or(false);
    let settings = [
        (
            "build_id",
            Some(build_id.clone()),
            session.build.as_ref().map(|own| own.id.clone()),
        ),
        (
            "compute_template_id",
            compute_id.clone(),
            session.compute_template_id.clone(),
        ),
        (
            "allow_public_internet_traffic",
            cluster
                .provider
                .allow_public_internet_traffic
                .map(|wanted| wanted.to_string()),
            Some(is_public.to_string()),
        ),
    ];
    let changed = settings
        .into_iter()
        .filter(|(_, wanted, own)| wanted != own);
    changed
        .filter_map(|(key, wanted, _)| Some((key, wanted?)))
        .collect()
}

/// Sets these, and the idle time where it differs.
fn configure(
    cluster: &Cluster,
    api: &Api,
    session: &Session,
    mut settings: Vec<(&str, String)>,
) -> Result<()> {
    let idle = cluster
        .provider
        .autosuspend()
        .filter(|_| diff::autosuspend(cluster, session).is_some());
    settings.extend(idle.map(|minutes| ("idle_timeout", minutes.to_string())));
    if settings.is_empty() {
        return Ok(());
    }
    let request = api.request(
        "PUT",
        "/api/v2/sessions/{}/cluster_config_with_session_idle_timeout",
        &[&session.id],
    );
    api.send(
        settings
            .iter()
            .fold(request, |request, (key, value)| request.query(key, value)),
    )
    .map(drop)
}

fn create(
    cluster: &Cluster,
    api: &Api,
    place: &Place,
    order: &Order<Snapshot>,
    ids: &(String, Option<String>),
) -> Result<()> {
    let mut body = new_workspace(cluster);
    (body["project_id"], body["cloud_id"]) = (
        place.project_id.as_str().into(),
        cloud_id(place, &order.snapshot).into(),
    );
    (
        body["cluster_environment_build_id"],
        body["compute_config_id"],
    ) = (json!(ids.0), json!(ids.1));
    order
        .tags
        .iter()
        .for_each(|(key, value)| body["tags"][key] = value.as_str().into());
    api.one::<Id>(api.post(workspace::LIST, &[], &body))
        .map(drop)
}

fn cloud_id<'a>(place: &'a Place, snapshot: &'a Snapshot) -> &'a str {
    snapshot
        .compute
        .as_ref()
        .map_or(&place.cloud_id, |compute| compute.cloud_id())
}

pub(crate) fn apply(cluster: &Cluster, order: &Order<Snapshot>) -> Result<Step<()>> {
    let mut resume = Resume::of(cluster)?;
    match advance(cluster, order, &mut resume) {
        // After an error the host plans again, and would take this restart's stop for someone else's.
        Err(error)
            if resume.wanted_ids.is_some()
                && matches!(error.kind, ErrorKind::Transient | ErrorKind::Throttled) =>
        {
            Ok(resume.pending(format!("trying again: {}", error.message)))
        }
        outcome => outcome,
    }
}

fn advance(cluster: &Cluster, order: &Order<Snapshot>, resume: &mut Resume) -> Result<Step<()>> {
    let ((place, api), snapshot) = (Place::of(cluster)?, &order.snapshot);
    if resume.started.is_some() {
        return power::until_noticed(cluster, &api, resume.clone());
    }
    if ![Effect::Create, Effect::Start, Effect::Restart]
        .into_iter()
        .any(|effect| order.has(effect))
    {
        let own = snapshot.live.as_ref().map(|live| &live.target.session);
        return own
            .map_or(Ok(()), |own| configure(cluster, &api, own, Vec::new()))
            .map(Step::Done);
    }

    let find = || Target::find(&api, &place.project_id, &cluster.name);
    let (ids, target) = match resume.wanted_ids.clone() {
        // If it has been deleted meanwhile, its name may now find someone else's workspace.
        Some(ids) => (
            ids,
            find()?.filter(|target| resume.stopping.as_ref() == Some(&target.session.id)),
        ),
        None => {
            let build = build(&api, &place, order, resume)?;
            if !build.has_succeeded(&api, &place)? {
                let status = build.status.replace('_', " ");
                let message = format!(
                    "the build of environment `{}` is {status}: {}",
                    build.label(),
                    build.link(&place)
                );
                resume.build_id = Some(build.id);
                return Ok(resume.clone().pending(message));
            }
            let ids = (build.id, compute_id(&api, &place, snapshot)?);
            let may_exist = snapshot.live.is_some()
                || workspace::is_taken(&api, &place.project_id, &cluster.name)?;
            let mut now = if may_exist { find()? } else { None };
            check_unchanged(now.as_ref(), snapshot)?;
            if now.is_none() {
                create(cluster, &api, &place, order, &ids)?;
                // Looking again also shows whether another raylift has made one of this name at the same time.
                now = memory::look(cluster, &api, &place, true)?.map(|(target, _)| target);
            }
            (ids, now)
        }
    };
    let gone = || match resume.wanted_ids {
        Some(_) => Error::new(
            ErrorKind::Other,
            "the workspace was deleted while it was being updated",
        ),
        None => Error::new(ErrorKind::Transient, "the new workspace is not listed yet"),
    };
    let session = target.ok_or_else(gone)?.session;
    let changes = offline_changes(cluster, &session, &ids);
    match (session.phase(), changes.is_empty()) {
        (Phase::Starting | Phase::Running, true) => {
            configure(cluster, &api, &session, changes).map(Step::Done)
        }
        (Phase::Stopped, _) | (Phase::Failed, true) => {
            configure(cluster, &api, &session, changes)?;
            power::start(&api, &session)
        }
        _ => {
            let is_first = resume.wanted_ids.replace(ids).is_none();
            (resume.build_id, resume.stopping) = (None, Some(session.id.clone()));
            power::go_on_stopping(&api, &session, is_first, resume.clone())
        }
    }
}

fn build(api: &Api, place: &Place, order: &Order<Snapshot>, resume: &Resume) -> Result<Build> {
    let own = order
        .snapshot
        .live
        .as_ref()
        .and_then(|live| live.target.session.build.as_ref());
    let keeps_own = !order
        .changes
        .iter()
        .any(|change| change.path.starts_with("environment"));
    match (&resume.build_id, own, &order.snapshot.environment) {
        (Some(id), ..) => Build::get(api, id),
        (_, Some(own), Some(Wanted::Built(build))) if build.id == own.id => Ok(build.clone()),
        (_, Some(own), _) if keeps_own => Build::get(api, &own.id),
        (.., Some(Wanted::Built(build))) => Ok(build.clone()),
        (.., Some(Wanted::ToBuild(recipe))) => recipe.clone().build(api, place, &order.key),
        (.., Some(Wanted::Image(image))) => image.register(api, cloud_id(place, &order.snapshot)),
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
fn check_unchanged(now: Option<&Target>, snapshot: &Snapshot) -> Result<()> {
    let standing = |target: &Target| (target.session.id.clone(), target.session.is_up());
    if now.map(standing) != snapshot.live.as_ref().map(|live| standing(&live.target)) {
        return Err(Error::new(
            ErrorKind::Transient,
            "the cluster has changed since the plan was made",
        ));
    }
    Ok(())
}
