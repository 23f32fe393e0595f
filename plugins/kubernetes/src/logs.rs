//! One pod's warnings, and its containers' logs.

use raylift_sdk::Result;
use raylift_sdk::http::Request;
use serde_json::Value;

use crate::Cluster;
use crate::api::{Api, EVENT, POD, items, text};
use crate::live::{Pod, events, status};

const MAX_LINES: usize = 10_000;
const MAX_BYTES: u32 = 2 << 20;

/// The logs that a container has, each with a heading and whether it is of the previous container.
fn sections(container: &Value) -> Vec<(String, bool)> {
    let (name, last) = (
        text(&container["name"]),
        &container["lastState"]["terminated"],
    );
    let previous = last.is_object().then(|| {
        (
            format!(
                "previous container `{name}`, which {}",
                status::ending(last)
            ),
            true,
        )
    });
    let has_started = container["state"]["waiting"].is_null();
    previous
        .into_iter()
        .chain(has_started.then(|| (format!("container `{name}`"), false)))
        .collect()
}

pub(crate) fn read(cluster: &Cluster, pod: &str) -> Result<String> {
    let api = Api::of(cluster)?;
    let by_name = api
        .request("GET", POD, "")
        .query("fieldSelector", format!("metadata.name={pod}"));
    let mut replies = api
        .read_all(&[(POD, by_name), (EVENT, events::request(&api, pod))])?
        .into_iter();
    let mut next = || replies.next().expect("each request has a reply");
    let pods: Option<Vec<Pod>> = next().then(|first| api.pages(POD, "", first))?.known()?;
    let Some(pod) = pods.into_iter().flatten().next() else {
        return Ok("--- the pod is gone".into());
    };
    let events = next()
        .then(|found| found.json::<Value>())?
        .optional()
        .unwrap_or_default();
    let warning = |event: &Value| format!("--- warning {}\n", status::words(event));
    let mut log: String = events::warnings(&events, &pod)
        .into_iter()
        .map(warning)
        .collect();

    let has_succeeded = |container: &&Value| container["state"]["terminated"]["exitCode"] == 0;
    let unfinished = items(&pod.status["initContainerStatuses"])
        .iter()
        .filter(|one| !has_succeeded(one));
    let mut containers: Vec<_> = unfinished
        .chain(items(&pod.status["containerStatuses"]))
        .collect();
    containers.sort_by_key(|container| container["name"] == pod.ray_container());
    let (mut headings, mut requests) = (Vec::new(), Vec::new());
    for container in containers {
        for (heading, is_previous) in sections(container) {
            let request = Request::get(format!("{}/log", api.url(POD, &pod.metadata.name)))
                .credential(crate::api::CREDENTIAL)
                .query("container", text(&container["name"]))
                .query("previous", is_previous)
                .query("limitBytes", MAX_BYTES);
            headings.push(heading);
            requests.push(request);
        }
    }
    let last = |request: &Request, lines: usize| request.clone().query("tailLines", lines);
    let replies = api.send_all(&Vec::from_iter(
        requests.iter().map(|request| last(request, MAX_LINES)),
    ));
    for ((heading, request), mut reply) in headings.iter().zip(&requests).zip(replies) {
        // The limit on bytes cuts off the end, where a crash is. So fewer lines are asked for.
        let mut asked = MAX_LINES;
        while let Some(cut) = reply
            .as_ref()
            .ok()
            .filter(|reply| reply.body.len() >= MAX_BYTES as usize && asked > 1)
        {
            asked = (cut
                .body
                .iter()
                .filter(|byte| **byte == b'\n')
                .count()
                .min(asked)
                / 2)
            .max(1);
            reply = api.send_all(&[last(request, asked)]).remove(0);
        }
        let body = match reply {
            Ok(reply) => String::from_utf8_lossy(&reply.body).into_owned(),
            Err(error) if error.kind == raylift_sdk::ErrorKind::Denied => return Err(error),
            // The kubelet removes the logs of old containers.
            Err(error) => format!("--- its log cannot be read: {}", error.message),
        };
        log += &format!("--- {heading}\n");
        log.extend(body.lines().map(|line| format!("{line}\n")));
        if body.len() >= MAX_BYTES as usize {
            log += "--- the rest is cut off; `kubectl logs` shows it\n";
        }
    }
    log.extend(pod.trouble().map(|trouble| format!("--- {trouble}\n")));
    Ok(log)
}
