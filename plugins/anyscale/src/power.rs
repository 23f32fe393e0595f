//! Starting, stopping and deleting.

use raylift_sdk::{Error, ErrorKind, Result, Step};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Cluster;
use crate::api::Api;
use crate::place::Place;
use crate::session::{Phase, Session};
use crate::workspace::Target;

const FIRST_WAIT_MS: u32 = 250;
const LONGEST_WAIT_MS: u32 = 15_000;

/// What an earlier call of the same change has left under way.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Resume {
    pub(crate) build_id: Option<String>,
    /// The build and the compute config that the cluster gets once it has stopped.
    pub(crate) wanted_ids: Option<(String, Option<String>)>,
    /// The cluster that was told to start, and how it looked then.
    pub(crate) started: Option<(String, String)>,
    /// The id of the cluster that was told to stop.
    pub(crate) stopping: Option<String>,
    wait_ms: u32,
}

impl Resume {
    pub(crate) fn of(cluster: &Cluster) -> Result<Self> {
        Ok(cluster
            .resume
            .as_ref()
            .map(Self::deserialize)
            .transpose()?
            .unwrap_or_default())
    }

    /// Each wait is twice the last. A build has Anyscale's own time limit, so it counts as `queued`.
    pub(crate) fn pending(mut self, message: String) -> Step<()> {
        self.wait_ms = (self.wait_ms * 2).clamp(FIRST_WAIT_MS, LONGEST_WAIT_MS);
        Step::Pending {
            message,
            wait_ms: self.wait_ms,
            queued: self.build_id.is_some(),
            state: json!(self),
        }
    }
}

const ASKING: &str = "asking Anyscale to start the cluster";

pub(crate) fn start(api: &Api, session: &Session) -> Result<Step<()>> {
    api.send(api.post("/api/v2/sessions/{}/start", &[&session.id], &json!({})))?;
    let started = Some((session.id.clone(), session.sign_of_start()));
    Ok(Resume {
        started,
        ..Resume::default()
    }
    .pending(ASKING.into()))
}

/// For a while after a start, a cluster may still show its old state, which the host would believe.
pub(crate) fn until_noticed(cluster: &Cluster, api: &Api, resume: Resume) -> Result<Step<()>> {
    let (id, before) = resume.started.clone().unwrap_or_default();
    let looks_the_same = Session::get(api, &id)?
        .inspect(|session| crate::memory::update(cluster, session))
        .is_some_and(|session| session.sign_of_start() == before);
    // A start that failed just as the last one did leaves no sign.
    Ok(if looks_the_same && resume.wait_ms < LONGEST_WAIT_MS {
        resume.pending(ASKING.into())
    } else {
        Step::Done(())
    })
}

fn find<'a>(cluster: &Cluster<'a>) -> Result<(Api<'a>, Option<Target>)> {
    let (place, api) = Place::of(cluster)?;
    let target = Target::find(&api, &place.project_id, &cluster.name)?;
    Ok((api, target))
}

pub(crate) fn start_as_it_is(cluster: &Cluster) -> Result<Step<()>> {
    let resume = Resume::of(cluster)?;
    if resume.started.is_some() {
        return until_noticed(cluster, &Place::of(cluster)?.1, resume);
    }
    let (api, target) = find(cluster)?;
    let gone = || Error::new(ErrorKind::NotFound, "the cluster no longer exists");
    match target.ok_or_else(gone)?.session {
        session if session.is_up() => Ok(Step::Done(())),
        session if session.phase() == Phase::Stopping => {
            go_on_stopping(&api, &session, false, resume)
        }
        session => start(&api, &session),
    }
}

/// Asks for the stop until it shows. After the first call, that Anyscale could not do it is an error.
pub(crate) fn go_on_stopping(
    api: &Api,
    session: &Session,
    is_first: bool,
    resume: Resume,
) -> Result<Step<()>> {
    let options = json!({"terminate": true, "workers_only": false, "keep_min_workers": false, "delete": false, "take_snapshot": false});
    let terminate = || api.send(api.post("/api/v2/sessions/{}/stop", &[&session.id], &options));
    match session.phase() {
        Phase::Failed if !is_first && session.has_failed_to_stop() => {
            let words = session.state().1.unwrap_or_default();
            return Err(Error::new(
                ErrorKind::Other,
                format!("the cluster did not stop: {words}"),
            ));
        }
        // It may have been told to start. If it has not, a refusal does no harm.
        Phase::Stopped => drop(terminate()),
        Phase::Stopping => {}
        _ => drop(terminate()?),
    }
    Ok(resume.pending("Anyscale is ending the cluster's nodes".into()))
}

/// Does `then` once the cluster has no nodes. Another that takes its name meanwhile is left alone.
fn once_stopped(cluster: &Cluster, then: impl Fn(&Api, &Target) -> Result<()>) -> Result<Step<()>> {
    let ((api, target), mut resume) = (find(cluster)?, Resume::of(cluster)?);
    let earlier = resume.stopping.take();
    let Some(target) =
        target.filter(|target| earlier.as_ref().is_none_or(|id| *id == target.session.id))
    else {
        return Ok(Step::Done(()));
    };
    if target.session.phase() == Phase::Stopped && earlier.is_some() {
        return then(&api, &target).map(Step::Done);
    }
    resume.stopping = Some(target.session.id.clone());
    go_on_stopping(&api, &target.session, earlier.is_none(), resume)
}

pub(crate) fn stop(cluster: &Cluster) -> Result<Step<()>> {
    once_stopped(cluster, |_, _| Ok(()))
}

/// Environments and compute configs stay, since other workspaces may use them.
pub(crate) fn delete(cluster: &Cluster) -> Result<Step<()>> {
    once_stopped(cluster, |api, target| {
        let request = match &target.workspace_id {
            Some(id) => api.request("DELETE", "/api/v2/experimental_workspaces/{}", &[id]),
            None => api.request("DELETE", "/ext/v0/clusters/{}", &[&target.session.id]),
        };
        api.send(request).map(drop).or_else(Error::allow_not_found)
    })
}
