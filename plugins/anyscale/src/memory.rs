//! What the last look found, so that waiting for a start or a stop takes one request each time.

use raylift_sdk::{Result, Tags};
use serde::{Deserialize, Serialize};

use crate::Cluster;
use crate::api::Api;
use crate::place::Place;
use crate::session::{Phase, Session};
use crate::workspace::Target;

const KEY: &str = "last-seen";
/// After this the name is looked up again, since a workspace can be renamed.
const TRUSTED_FOR_MS: u64 = 60_000;

#[derive(Deserialize, Serialize)]
struct Memory {
    project_id: String,
    target: Target,
    /// raylift writes these only when it creates a workspace.
    tags: Tags,
    found_at_ms: u64,
}

fn is_moving(session: &Session) -> bool {
    matches!(session.phase(), Phase::Starting | Phase::Stopping)
}

fn stored(cluster: &Cluster) -> Option<Memory> {
    serde_json::from_str(&cluster.host.state(KEY)?).ok()
}

/// For a look at the same cluster that was taken in another way.
pub(crate) fn update(cluster: &Cluster, session: &Session) {
    if let Some(mut memory) =
        stored(cluster).filter(|memory| memory.target.session.id == session.id)
    {
        memory.target.session = session.clone();
        let _ = cluster
            .host
            .set_state(KEY, serde_json::to_string(&memory).ok().as_deref());
    }
}

/// With `afresh`, or where it was not starting or stopping, it is looked up by its name.
pub(crate) fn look(
    cluster: &Cluster,
    api: &Api,
    place: &Place,
    afresh: bool,
) -> Result<Option<(Target, Tags)>> {
    let (host, now) = (cluster.host, cluster.host.now_ms());
    let earlier = stored(cluster).filter(|earlier| earlier.project_id == place.project_id);
    let followed = earlier.as_ref().filter(|earlier| {
        !afresh && is_moving(&earlier.target.session) && now < earlier.found_at_ms + TRUSTED_FOR_MS
    });
    let session = followed
        .map(|earlier| Session::get(api, &earlier.target.session.id))
        .transpose()?
        .flatten();
    let (target, found_at_ms) = match followed.zip(session) {
        Some((earlier, session)) => (
            Some(Target {
                session,
                ..earlier.target.clone()
            }),
            earlier.found_at_ms,
        ),
        None => (Target::find(api, &place.project_id, &cluster.name)?, now),
    };
    // Without its memory the plugin is only slower.
    let Some(target) = target else {
        let _ = earlier.map(|_| host.set_state(KEY, None));
        return Ok(None);
    };
    let is_same = |earlier: &Memory| {
        earlier.target.session.id == target.session.id
            && earlier.target.is_foreign == target.is_foreign
    };
    let tags = earlier
        .filter(is_same)
        .map_or_else(|| target.tags(api), |earlier| Ok(earlier.tags))?;
    let memory = Memory {
        project_id: place.project_id.clone(),
        target,
        tags,
        found_at_ms,
    };
    let _ = host.set_state(KEY, Some(&serde_json::to_string(&memory)?));
    Ok(Some((memory.target, memory.tags)))
}
