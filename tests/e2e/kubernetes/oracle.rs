//! raylift's objects beside those of `codeflare-sdk`, for the same request.

use std::collections::BTreeMap;

use raylift_rig::{Kubernetes, Need, Outcome, User};
use serde_json::{Value, json};

use super::manifests::essence;
use super::{KUBERAY, add_queue, test};

/// A part of the path of a field that may differ, and words of that difference in docs/reference/from-codeflare.md.
const LISTED: &[(&str, &str)] = &[
    ("/ports/", "`ports`"),
    ("/serviceType", "`serviceType`"),
    ("/enableIngress", "`enableIngress`"),
    ("/dashboard-host", "`dashboard-host`"),
    ("rayStartParams/block", "`block`"),
    ("/autoscalerOptions/", "`autoscalerOptions`"),
    (
        "/enableInTreeAutoscaling: Some(\"false\") / None",
        "`enableInTreeAutoscaling`",
    ),
    ("nvidia.com/gpu: Some(\"0\") / None", "resources of zero"),
    (
        "rayStartParams/resources: Some(\"\\\"{}",
        "resources of zero",
    ),
    ("/imagePullPolicy", "`imagePullPolicy`"),
    ("/lifecycle/", "`lifecycle`"),
    ("/rayVersion", "`rayVersion`"),
    ("/num-cpus", "`num-cpus`"),
    ("/MY_POD_IP/", "`MY_POD_IP`"),
    ("/RAY_USAGE_STATS_ENABLED/", "`RAY_USAGE_STATS_ENABLED`"),
    ("/init-myservice/", "`init-myservice`"),
    ("/odh-", "`odh-`"),
    ("/labels/raylift.dev/cluster", "beyond its own"),
    ("/labels/controller-tools", "beyond its own"),
    ("/labels/ray.io/cluster", "beyond its own"),
    ("/labels/workload.codeflare.dev", "beyond its own"),
    ("/key: Some(\"value\")", "beyond its own"),
    ("/codeflare-sdk-use-oauth", "beyond its own"),
    ("RayCluster/apiVersion", "`ray.io/v1`"),
    ("Some(\"machine-learning\")", "`ray-worker`"),
    ("/ingressClassName: Some(\"nginx\")", "`ingressClassName`"),
    ("rayclient-c/metadata/annotations/", "passes TLS through"),
    ("/RAY_TLS_", "TLS has other paths"),
    (
        "/RAY_USE_TLS/name: Some(\"RAY_USE_TLS\") / None",
        "only where it is on",
    ),
    (
        "/RAY_USE_TLS/value: Some(\"0\") / None",
        "only where it is on",
    ),
    ("/ca-vol/", "TLS has other paths"),
    ("/server-cert/", "TLS has other paths"),
    ("/ray-tls/", "TLS has other paths"),
    ("/ray-ca/", "TLS has other paths"),
    ("/create-cert/", "TLS has other paths and commands"),
    ("Secret/", "`render` leaves Secrets out"),
    ("Route/", "OAuth goes through a Route"),
    ("/oauth-redirect", "OAuth goes through a Route"),
    ("cookie", "cookie's key is in a Secret"),
    ("/--openshift-sar", "browsers are checked like tokens"),
    ("/oauth-proxy/image", "by tag"),
    (
        "ClusterRoleBinding/metadata/name",
        "the namespace in its name",
    ),
    ("/spec/serviceAccount", "`serviceAccountName`"),
    ("Service/spec/selector/", "fewer labels"),
    ("/RAY_AUTH_MODE/", "`RAY_AUTH_MODE`"),
    ("/proxy-body-size", "uploads of 100 MB"),
    ("\"c-raylift\"", "the Service `NAME-raylift`"),
    ("Service/apiVersion: None", "the Service `NAME-raylift`"),
    (
        "Service/metadata/namespace: None",
        "the Service `NAME-raylift`",
    ),
];

type Fields = BTreeMap<String, String>;

/// Every value under its path. Items go by their names, but a pod's first container by its place.
fn flatten(path: String, value: &Value, fields: &mut Fields) {
    match value {
        Value::Object(entries) => entries
            .iter()
            .for_each(|(key, value)| flatten(format!("{path}/{key}"), value, fields)),
        Value::Array(items) => {
            for (at, item) in items.iter().enumerate() {
                let flag = item
                    .as_str()
                    .filter(|_| path.ends_with("args"))
                    .and_then(|flag| flag.split('=').next());
                let name = item["name"]
                    .as_str()
                    .filter(|_| at > 0 || !path.ends_with("/containers"))
                    .or(flag);
                flatten(
                    format!("{path}/{}", name.map_or(at.to_string(), str::to_owned)),
                    item,
                    fields,
                );
            }
        }
        other => drop(fields.insert(
            path,
            other.as_str().map_or(other.to_string(), str::to_owned),
        )),
    }
}

/// With what a wrapper holds beside it.
fn fields(objects: &Value) -> Fields {
    let (mut all, mut fields) = (objects.as_array().unwrap().clone(), Fields::new());
    if let Some(items) = all[0]
        .pointer_mut("/spec/resources/GenericItems")
        .and_then(Value::as_array_mut)
    {
        let held: Vec<_> = items
            .iter_mut()
            .map(|item| item["generictemplate"].take())
            .collect();
        items.truncate(1);
        all.extend(held);
    }
    for mut object in all {
        let name = if object["kind"] == "Ingress" {
            format!(" {}", object["metadata"]["name"].as_str().unwrap())
        } else {
            String::new()
        };
        flatten(
            format!("{}{name}", object["kind"].take().as_str().unwrap()),
            &essence(&object),
            &mut fields,
        );
    }
    fields
}

fn theirs(user: &User, version: &str, request: &Value) -> Value {
    Outcome::of(Kubernetes::codeflare(user, version).args(["render", &request.to_string()])).ok();
    serde_json::from_slice(&std::fs::read(user.path("objects.json")).unwrap()).unwrap()
}

fn ours(user: &User, mut provider: Value) -> Value {
    raylift_core::config::fill_in(
        &mut provider,
        &json!({"type": "kubernetes", "namespace": "lab", "image": "ray:1", "image_pull_secrets": ["pull"], "env": {"A": "1"}}),
    );
    let sized = |cpu: [u8; 2], memory: [&str; 2]| json!({"requests": {"cpu": cpu[0], "memory": memory[0]}, "limits": {"cpu": cpu[1], "memory": memory[1]}});
    let types = json!({
        "head": {"node_config": sized([2, 2], ["8G", "8G"]), "resources": {"GPU": 0}},
        "small-group-c": {"node_config": sized([3, 4], ["5G", "6G"]), "resources": {"GPU": 1}, "min_workers": 2},
    });
    user.describe(
        &json!({"cluster_name": "c", "provider": provider, "auth_mode": "disabled", "available_node_types": types, "head_node_type": "head"}),
    );
    user.run("render c.yaml --json").ok().json()
}

#[test]
fn the_objects_agree_with_codeflare_s_apart_from_what_the_docs_list() {
    let needs = [
        Need::Full,
        Need::Variable("RAYLIFT_TEST_CODEFLARE_MCAD"),
        Need::Variable("RAYLIFT_TEST_CODEFLARE_KUEUE"),
    ];
    test(&needs, &[KUBERAY, "kueue", "appwrapper"], |kube, user| {
        add_queue(kube);
        kube.admin("kubectl create priorityclass high --value 70");
        kube.log_in(user, "admin");
        let common = json!({"name": "c", "namespace": "lab", "image": "ray:1", "num_workers": 2, "image_pull_secrets": ["pull"]});
        let mcad = json!({"min_cpus": 3, "max_cpus": 4, "min_memory": 5, "max_memory": 6, "num_gpus": 1, "envs": [{"name": "A", "value": "1"}], "ingress_domain": "a.test"});
        let kueue = json!({
            "head_cpu_requests": 2, "head_cpu_limits": 2, "head_memory_requests": 8, "head_memory_limits": 8, "envs": {"A": "1"},
            "worker_cpu_requests": 3, "worker_cpu_limits": 4, "worker_memory_requests": 5, "worker_memory_limits": 6,
            "worker_extended_resource_requests": {"nvidia.com/gpu": 1},
        });
        let by_domain = json!({"domain": "a.test"});
        let option = json!({"ingressName": "n", "port": 8265, "path": "/ray", "pathType": "Prefix", "host": "h.test", "ingressClassName": "k", "annotations": {"a": "b"}});
        let explicit = json!({"name": "n", "path": "/ray", "host": "h.test", "class": "k", "annotations": {"a": "b"}});
        let priority = json!({"kueue.x-k8s.io/priority-class": "urgent", "a": "b"});
        let cases = [
            (
                "mcad",
                json!({"mcad": false}),
                json!({"ingress": by_domain}),
            ),
            (
                "mcad",
                json!({"ingress_options": {"ingresses": [option]}}),
                json!({"appwrapper": {}, "ingress": explicit}),
            ),
            (
                "mcad",
                json!({"dispatch_priority": "high", "instascale": true, "machine_types": ["m5", "g4"], "local_interactive": true}),
                json!({"appwrapper": {"priority_class": "high", "machine_types": ["m5", "g4"]}, "ingress": by_domain, "expose_client": true}),
            ),
            (
                "mcad",
                json!({"openshift_oauth": true}),
                json!({"appwrapper": {}, "route": {"oauth": true}}),
            ),
            (
                "kueue",
                json!({"local_queue": "team", "labels": priority}),
                json!({"queue": {"name": "team", "priority_class": "urgent"}, "labels": {"a": "b"}}),
            ),
        ];
        let page = crate::source("docs/reference/from-codeflare.md").replace("\n  ", " ");
        let (mut unlisted, mut unused, mut agreed) = (Vec::new(), LISTED.to_vec(), 0);
        for (version, mut request, provider) in cases {
            [&common, if version == "mcad" { &mcad } else { &kueue }]
                .iter()
                .for_each(|more| raylift_core::config::fill_in(&mut request, more));
            let mut objects = theirs(user, version, &request);
            if request["openshift_oauth"] == true {
                let sent =
                    kube.get(
                        "serviceaccount/c-oauth-proxy service/c-oauth clusterrolebinding/c-rb",
                    )["items"]
                        .take();
                for mut object in sent.as_array().unwrap().clone() {
                    ["uid", "resourceVersion", "creationTimestamp"]
                        .iter()
                        .for_each(|key| drop(object["metadata"][key].take()));
                    object["spec"] = json!({"ports": object["spec"]["ports"], "selector": object["spec"]["selector"]});
                    objects.as_array_mut().unwrap().push(object);
                }
            }
            // What CodeFlare writes can be imported, wrapped or not.
            user.sh("raylift import objects.json >imported.yaml && raylift validate imported.yaml")
                .ok();
            let (theirs, ours) = (fields(&objects), fields(&ours(user, provider)));
            for path in theirs
                .keys()
                .chain(ours.keys().filter(|path| !theirs.contains_key(*path)))
            {
                let line = format!("{path}: {:?} / {:?}", theirs.get(path), ours.get(path));
                match LISTED
                    .iter()
                    .find(|(part, words)| line.contains(part) && page.contains(words))
                {
                    _ if theirs.get(path) == ours.get(path) => agreed += 1,
                    Some(listed) => unused.retain(|other| other != listed),
                    None => unlisted.push(line),
                }
            }
        }
        unlisted.sort();
        unlisted.dedup();
        assert!(
            unlisted.is_empty() && unused.is_empty() && agreed > 200,
            "{agreed} agree\n{}\n{unused:?}",
            unlisted.join("\n")
        );
    });
}
