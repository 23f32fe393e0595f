//! `diff`: from the cluster's state and the file, what to do.
//!
//! | The cluster | A field that differs | Nothing differs |
//! |---|---|---|
//! | does not exist | create | create |
//! | is stopped or has failed | start with it | start |
//! | is starting | wait, and look again | wait |
//! | is running | restart; autosuspend needs none | nothing |

use raylift_sdk::Result;
use raylift_sdk::managed::{Change, Effect};
use serde::Deserialize;

use crate::Cluster;
use crate::api::essence;
use crate::environment::{Recipe, Wanted};
use crate::observe::{Live, Snapshot, minutes};
use crate::place::Place;
use crate::session::{Phase, Session};
use crate::workspace::Target;

pub(crate) fn diff(cluster: &Cluster, snapshot: &Snapshot) -> Result<Vec<Change>> {
    if let Some(refusal) = other_cloud(cluster, snapshot)? {
        return Ok(vec![refusal]);
    }
    let Some(live) = &snapshot.live else {
        let environment = snapshot
            .environment
            .as_ref()
            .map(Wanted::label)
            .unwrap_or_default();
        let compute = snapshot
            .compute
            .as_ref()
            .map_or("", |compute| &compute.name);
        if !cluster
            .name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        {
            return Ok(vec![Change::whole(
                Effect::Refused,
                "a workspace's name may have only letters, digits, `.`, `_` and `-`",
            )]);
        }
        let reason =
            format!("it does not exist; environment {environment}, compute config {compute}");
        return Ok(vec![Change::whole(Effect::Create, reason)]);
    };
    let (mut changes, effect) = match live.target.session.phase() {
        Phase::Starting | Phase::Unknown => return Ok(Vec::new()),
        Phase::Running => (Vec::new(), Effect::Restart),
        Phase::Stopping | Phase::Stopped | Phase::Failed => {
            let words = live.target.session.state().1.unwrap_or_default();
            (
                vec![Change::whole(
                    Effect::Start,
                    format!("it is not running: {words}"),
                )],
                Effect::Update,
            )
        }
    };
    changes.extend(environment(cluster, snapshot, live, effect));
    if let Some((own, wanted)) = live.compute.as_ref().zip(snapshot.compute.as_ref()) {
        // The file has not changed, so the missing limit is no reason to end the cluster's jobs.
        if effect != Effect::Restart || !changes.is_empty() || !own.lacks_only_the_limit(cluster) {
            changes.extend(Change::between(
                effect,
                "compute",
                &own.beside(wanted),
                &wanted.beside(wanted),
            ));
        }
    }
    let is_public = live
        .target
        .session
        .allow_public_internet_traffic
        .unwrap_or(false);
    if let Some(wanted) = cluster
        .provider
        .allow_public_internet_traffic
        .filter(|wanted| *wanted != is_public)
    {
        changes.push(Change::field(
            effect,
            "allow_public_internet_traffic",
            is_public,
            wanted,
        ));
    }
    changes.extend(autosuspend(cluster, &live.target.session));
    Ok(changes)
}

fn other_cloud(cluster: &Cluster, snapshot: &Snapshot) -> Result<Option<Change>> {
    let place = Place::deserialize(&cluster.data)?;
    let named = cluster
        .provider
        .cloud
        .as_deref()
        .map(|name| (&*place.cloud_id, name));
    let of_compute = snapshot
        .compute
        .as_ref()
        .map(|compute| (compute.cloud_id(), compute.cloud_id()));
    let (own, reason) = match &snapshot.live {
        Some(Live {
            target: Target { session, .. },
            ..
        }) => (
            Some((&*session.cloud.id, &*session.cloud.name)),
            "a cluster stays in its cloud",
        ),
        None => (named, "the compute config is for another cloud"),
    };
    let Some((id, name)) = own else {
        return Ok(None);
    };
    let other = [named, of_compute]
        .into_iter()
        .flatten()
        .find(|(other, _)| *other != id);
    Ok(
        other
            .map(|(_, other)| Change::field(Effect::Refused, "cloud", name, other).because(reason)),
    )
}

fn environment(cluster: &Cluster, snapshot: &Snapshot, live: &Live, effect: Effect) -> Vec<Change> {
    let (own, Some(wanted)) = (live.target.session.build.as_ref(), &snapshot.environment) else {
        return Vec::new();
    };
    if matches!(wanted, Wanted::Built(build) if own.is_some_and(|own| own.id == build.id)) {
        return Vec::new();
    }
    let whole = Change::field(
        effect,
        "environment",
        own.map(|own| own.label()),
        wanted.label(),
    );
    match Recipe::of(&cluster.provider).zip(live.build.as_ref()) {
        Some((recipe, _)) if recipe.is_forced() => vec![whole.because("`force_rebuild` is set")],
        Some((recipe, own))
            if cluster.provider.environment.is_some() && !own.config_json.is_null() =>
        {
            let fields = Change::between(
                effect,
                "environment",
                &essence(&own.config_json),
                &recipe.contents,
            );
            fields
                .into_iter()
                .map(|one| {
                    if one.path.contains(".env_vars.") {
                        one.hidden()
                    } else {
                        one
                    }
                })
                .collect()
        }
        _ => vec![whole],
    }
}

pub(crate) fn autosuspend(cluster: &Cluster, session: &Session) -> Option<Change> {
    let (own, wanted) = (
        minutes(session.idle_timeout),
        minutes(Some(cluster.provider.autosuspend()?)),
    );
    (own != wanted).then(|| Change::field(Effect::Update, "autosuspend_minutes", own, wanted))
}
