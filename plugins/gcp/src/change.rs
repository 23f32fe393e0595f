//! Changing machines that exist: labelling, stopping, starting and terminating.

use raylift_sdk::{Cluster, Error, ErrorKind, Level, MachineState, Result, Step, Tags};

use crate::Gcp;
use crate::api::{Api, Failure, items, pending};
use crate::inventory::{self, PARKED, Resource};
use crate::track::{Next, Progress, Stage};

#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    Label(&'a Tags),
    Stop,
    Start,
    Terminate,
}

fn last(request: raylift_sdk::http::Request) -> Next {
    Next::Send(request, Some(String::new()))
}

fn stop(api: &Api, found: &Resource) -> Next {
    let has_local_disk = items(&found.body["disks"])
        .iter()
        .any(|disk| disk["type"] == "SCRATCH");
    match found.state().0 {
        MachineState::Stopped => Next::Done(String::new()),
        MachineState::Pending => Next::Later,
        _ if has_local_disk => last(
            found
                .request(api, "POST", Some("stop"))
                .query("discardLocalSsd", false),
        ),
        _ if found.tpu => last(
            found
                .request(api, "POST", Some("stop"))
                .json(&serde_json::json!({})),
        ),
        _ => last(found.request(api, "POST", Some("stop"))),
    }
}

fn next(api: &Api, cluster: &Cluster<Gcp>, found: &Resource, change: Change) -> Next {
    let (state, mut labels) = (found.state().0, found.labels());
    let parks = cluster.provider.cache_stopped_nodes
        && !found.tpu
        && matches!(found.status(), "RUNNING" | "TERMINATED" | "STOPPING");
    match change {
        Change::Label(_) if found.body.is_null() => Next::Later,
        Change::Label(tags)
            if tags
                .iter()
                .all(|(key, value)| labels.get(key).map_or("", String::as_str) == value) =>
        {
            Next::Done(String::new())
        }
        Change::Label(tags) => {
            labels.extend(tags.clone());
            labels.retain(|key, value| !value.is_empty() || !tags.contains_key(key));
            last(found.set_labels(api, &labels))
        }
        Change::Stop => stop(api, found),
        Change::Start if found.status() == "STOPPING" => Next::Later,
        Change::Start if state != MachineState::Stopped => Next::Done(String::new()),
        Change::Start if found.tpu => last(
            found
                .request(api, "POST", Some("start"))
                .json(&serde_json::json!({})),
        ),
        Change::Start => last(found.request(
            api,
            "POST",
            Some(if found.status() == "SUSPENDED" {
                "resume"
            } else {
                "start"
            }),
        )),
        Change::Terminate if state == MachineState::Terminating => Next::Done(String::new()),
        Change::Terminate if parks && labels.contains_key(PARKED) => stop(api, found),
        Change::Terminate if parks => {
            let how = "take `cache_stopped_nodes` out of the file and run `down` to delete it";
            cluster.host.log(
                Level::Warning,
                &format!(
                    "`{}` in {} is only stopped, and its disks are still billed; {how}",
                    found.name, found.zone
                ),
            );
            labels.insert(PARKED.into(), "yes".into());
            Next::Send(found.set_labels(api, &labels), None)
        }
        Change::Terminate => {
            crate::disks::warn_of_kept(cluster.host, found);
            last(found.delete(api))
        }
    }
}

pub(crate) fn apply(cluster: &Cluster<Gcp>, ids: &[String], change: Change) -> Result<Step<()>> {
    let (api, mut progress) = (
        Api::of(cluster)?,
        Progress::resume(&cluster.resume, ids.len())?,
    );
    let removes = matches!(change, Change::Terminate);
    let judge = |failure: Failure| match failure.status {
        404 if removes => Stage::Done(String::new()),
        _ if failure.is_busy() => Stage::Look,
        _ if failure.is_stale() && matches!(change, Change::Label(_)) => Stage::Look,
        _ => failure.error.into(),
    };
    progress.reopen();
    progress.poll(&api, judge)?;
    let open = progress.open();
    let found = inventory::find(
        cluster,
        &open.iter().map(|at| &ids[*at]).collect::<Vec<_>>(),
    )?;
    let step = |(at, found): (usize, Option<Resource>)| match found {
        Some(found) => (at, next(&api, cluster, &found, change)),
        None if removes => (at, Next::Done(String::new())),
        None => (
            at,
            Next::Fail(Error::new(
                ErrorKind::NotFound,
                format!("`{}` is gone", ids[at]),
            )),
        ),
    };
    progress.advance(&api, open.into_iter().zip(found).map(step).collect(), judge);
    let doing = match change {
        Change::Label(_) => "",
        Change::Stop => "Google is stopping",
        Change::Start => "Google is starting",
        Change::Terminate => "Google is removing",
    };
    match progress.results() {
        Ok(results) => results
            .into_iter()
            .try_for_each(|result| result.map(drop))
            .map(Step::Done),
        Err(_) if doing.is_empty() => pending(String::new(), progress.round, &progress),
        Err(left) => pending(
            format!("{doing} {left} of {}", ids.len()),
            progress.round,
            &progress,
        ),
    }
}
