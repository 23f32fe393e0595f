//! Describes the API server's streams into pods, which the host runs.

use raylift_sdk::http::Request;
use raylift_sdk::nodes::{Node, NodeList, Socket};
use raylift_sdk::{Error, ErrorKind, Result, UrlRoute};
use serde_json::{Value, json};

use crate::api::{Api, CREDENTIAL, POD, items, text};
use crate::live::{Pod, pod_selector};
use crate::{Cluster, permissions};

/// Kubernetes has had the first since 1.30. They differ only in a message that the host does not send.
const EXEC_PROTOCOLS: [&str; 2] = ["v5.channel.k8s.io", "v4.channel.k8s.io"];

fn unavailable(pod: &Pod) -> Option<String> {
    let statuses = items(&pod.status["containerStatuses"]);
    let ray = statuses
        .iter()
        .find(|status| status["name"] == pod.ray_container());
    if pod.is_leaving() {
        Some("its pod is being deleted".into())
    } else if ray.is_some_and(|ray| ray["state"]["running"].is_object()) {
        None
    } else {
        Some(
            pod.trouble()
                .unwrap_or("its container has not started yet".into()),
        )
    }
}

pub(crate) fn list(cluster: &Cluster) -> Result<NodeList> {
    let (api, selector) = (Api::of(cluster)?, pod_selector(&cluster.name));
    // Newer API servers also ask for `create`, and then the stream itself is refused.
    let reviews = permissions::EXEC
        .reviews(&api)
        .take(1)
        .map(|request| (POD, request));
    let requests: Vec<_> = [(POD, api.listing(POD, &selector))]
        .into_iter()
        .chain(reviews)
        .collect();
    let mut replies = api.read_all(&requests)?;
    let pods: Option<Vec<Pod>> = replies
        .remove(0)
        .then(|first| api.pages(POD, &selector, first))?
        .known()?;
    let node = |pod: &Pod| Node {
        id: pod.metadata.name.clone(),
        head: pod.is_head(),
        ip: pod.status["podIP"].as_str().map(str::to_owned),
        unavailable: unavailable(pod),
        data: json!(pod.ray_container()).to_string(),
    };
    let is_denied = replies.into_iter().any(permissions::is_refusal);
    let denied = || {
        Error::new(
            ErrorKind::Denied,
            format!("you may not use `pods/exec` in namespace {}", api.namespace),
        )
        .hint(crate::api::SEE_DOCTOR)
    };
    Ok(NodeList {
        nodes: pods.iter().flatten().map(node).collect(),
        exec_denied: is_denied.then(denied),
    })
}

pub(crate) fn exec(
    cluster: &Cluster,
    node: &Node,
    command: &[String],
    terminal: bool,
) -> Result<Socket> {
    let container: String = serde_json::from_str(&node.data)?;
    let request = Request::get(format!("{}/exec", Api::of(cluster)?.url(POD, &node.id)))
        .query("container", container)
        .query("stdin", true)
        .query("stdout", true)
        .query(if terminal { "tty" } else { "stderr" }, true);
    let request = command
        .iter()
        .fold(request, |request, word| request.query("command", word));
    Ok(Socket {
        route: UrlRoute::new(request.url).credential(CREDENTIAL),
        protocols: EXEC_PROTOCOLS.map(str::to_owned).into(),
        input: 0,
        output: 1,
        errors: Some(2),
        ending: 3,
        resize: Some(4),
        preamble: 0,
        extra: String::new(),
    })
}

pub(crate) fn forward(cluster: &Cluster, pod: &str, port: u16) -> Result<Socket> {
    let url = format!(
        "{}/portforward?ports={port}",
        Api::of(cluster)?.url(POD, pod)
    );
    Ok(Socket {
        route: UrlRoute::new(url).credential(CREDENTIAL),
        protocols: vec!["v4.channel.k8s.io".into()],
        input: 0,
        output: 0,
        errors: None,
        ending: 1,
        resize: None,
        // Each channel starts with the port's number.
        preamble: 2,
        extra: String::new(),
    })
}

pub(crate) fn read_ending(ending: &[u8]) -> Result<u8> {
    let status: Value = serde_json::from_slice(ending).unwrap_or_default();
    let mut causes = items(&status["details"]["causes"]).iter();
    let code = causes
        .find(|cause| cause["reason"] == "ExitCode")
        .and_then(|cause| text(&cause["message"]).parse().ok());
    code.or((status["status"] == "Success").then_some(0))
        .ok_or_else(|| {
            let said = String::from_utf8_lossy(ending);
            let why = status["message"].as_str().unwrap_or(&said);
            Error::new(
                ErrorKind::Transient,
                format!("the command has no exit status: {why}"),
            )
        })
}

pub(crate) fn resize(columns: u16, rows: u16) -> Vec<u8> {
    json!({"Width": columns, "Height": rows}).to_string().into()
}
