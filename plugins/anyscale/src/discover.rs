//! `list --provider anyscale`.

use std::collections::BTreeMap;

use raylift_sdk::{Found, Host, Result, tag};
use serde_json::{Value, json};

use crate::api::{Api, essence};
use crate::config::Config;
use crate::place::{self, Project};
use crate::session::{self, Named, Phase, Session};
use crate::workspace::{self, Workspace};

/// raylift's workspaces, in one project or cloud, or in all that the user can see.
pub(crate) fn clusters(host: &dyn Host, section: &Value) -> Result<Vec<Found>> {
    let config: Config = raylift_sdk::provider_section(section)?;
    let api = Api::new(host, config.host.as_deref())?;
    let cloud_id = config
        .cloud
        .as_ref()
        .map(|name| place::cloud_id(&api, name))
        .transpose()?;
    let project = (config.project.as_ref())
        .map(|name| place::project(&api, name, cloud_id.as_deref()))
        .transpose()?;
    let within = |path| {
        let ids = [
            ("project_id", project.as_ref().map(|project| &project.id)),
            ("cloud_id", cloud_id.as_ref()),
        ];
        let ids = ids.into_iter().filter_map(|(key, id)| Some((key, id?)));
        ids.fold(api.get(path, &[]), |request, (key, id)| {
            request.query(key, id)
        })
    };
    let found = |name, provider: Value, phase: Phase, words: &str, creator: &str| Found {
        name,
        provider: essence(&provider),
        state: phase.into(),
        reason: (phase != Phase::Running).then(|| format!("Anyscale calls it {words}")),
        tags: [(tag::CREATOR.to_owned(), creator.to_owned())].into(),
        machines: (phase == Phase::Stopped).then_some(0),
    };

    let (mut all, mut places) = (Vec::new(), BTreeMap::new());
    for workspace in api.all::<Workspace>(workspace::only_own(within(workspace::LIST)))? {
        if !places.contains_key(&workspace.project_id) {
            let project: Project =
                api.one(api.get("/api/v2/projects/{}", &[&workspace.project_id]))?;
            let cloud = (project.parent_cloud_id.as_ref())
                .map(|id| api.one::<Named>(api.get("/api/v2/clouds/{}", &[id])));
            let cloud = cloud.transpose()?.map(|cloud| cloud.name);
            places.insert(
                project.id,
                json!({"project": project.name, "cloud": cloud, "host": config.host}),
            );
        }
        let (state, place) = (
            workspace.state.unwrap_or_default(),
            places[&workspace.project_id].clone(),
        );
        all.push(found(
            workspace.name,
            place,
            Phase::of(&state),
            &state,
            &workspace.creator_email,
        ));
    }

    // The clusters of raylift 0.1 have no mark, so only those that may be billed are looked for.
    let billed = (session::BILLED_STATES.iter()).fold(within(session::LIST), |request, state| {
        request.query("state_filter", state)
    });
    for session in api
        .all::<Session>(billed.query("archive_status", "ALL"))?
        .into_iter()
        .filter(Session::is_bare)
    {
        let project = session.project.as_ref().map(|project| &project.name);
        let place = json!({"project": project, "cloud": session.cloud.name, "host": config.host});
        all.push(found(
            session.name.clone(),
            place,
            session.phase(),
            &session.state,
            &session.creator.email,
        ));
    }
    Ok(all)
}
