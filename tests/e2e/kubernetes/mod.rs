//! The `kubernetes` provider, on a real API server. Each test starts one, so each shows several things.

mod access;
mod autoscaler;
mod autostop;
mod exposure;
mod lifecycle;
mod manifests;
mod oracle;
mod others;
mod queues;
mod ray;
mod safety;
pub(crate) mod streams;

use raylift_rig::{Kubernetes, Need, Outcome, User, until};
use serde_json::{Value, json};

const KUBERAY: &str = "raycluster-kuberay-1.7";
const OLD_KUBERAY: &str = "raycluster-kuberay-1.1";

/// Runs a test as `dev`, who has only the Role of the docs, with these CRDs.
fn test(needs: &[Need], crds: &[&str], body: impl FnOnce(&Kubernetes, &mut User)) {
    raylift_rig::test(&[needs, &Kubernetes::NEEDS].concat(), || {
        let (kube, mut user) = (Kubernetes::start(), crate::user());
        if !crds.is_empty() {
            kube.install(crds);
        }
        kube.set(json!({"old": crds.contains(&OLD_KUBERAY)}));
        kube.log_in(&user, "dev");
        user.describe(&Kubernetes::cluster(json!({}), 1));
        body(&kube, &mut user);
    });
}

fn up(user: &User, file: &Value, flags: &str) -> Outcome {
    user.describe(file);
    user.run(format!("up c.yaml -y {flags}").trim_end())
}

#[track_caller]
fn comes_to_be(user: &User, state: &str, reason: &str) {
    until(&format!("it is {state}: {reason}"), || {
        let status = user.status("c.yaml");
        status["state"] == state
            && status["reason"]
                .as_str()
                .unwrap_or_default()
                .contains(reason)
    });
}

/// Each pod's name and image, the head first.
fn pods(kube: &Kubernetes) -> Vec<(String, String)> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let pod = |pod: &Value| {
        (
            text(&pod["metadata"]["name"]),
            text(&pod["spec"]["containers"][0]["image"]),
        )
    };
    kube.get("pods")["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(pod)
        .collect()
}

fn images(kube: &Kubernetes) -> String {
    pods(kube)
        .into_iter()
        .map(|(_, image)| image)
        .collect::<Vec<_>>()
        .join(" ")
}

/// What is left of these kinds.
fn names(kube: &Kubernetes, kinds: &str) -> String {
    kube.admin(&format!(
        "kubectl get {kinds} -o name | sed 's|.*/||' | xargs"
    ))
    .trim()
    .to_owned()
}

/// Takes a resource out of the Role of `dev`.
fn withdraw(kube: &Kubernetes, resource: &str) {
    kube.admin(&format!(r#"kubectl get role raylift -o json | sed 's|"{resource}"|"nothing"|' | kubectl replace -f -"#));
}

/// Gives `dev` the Role of raylift 0.1, which has the API server's proxy and no stream.
fn allow_only_proxy(kube: &Kubernetes) {
    ["pods/portforward", "pods/exec", "pods/log"]
        .iter()
        .for_each(|resource| withdraw(kube, resource));
    kube.admin("kubectl create role proxy --verb get,create,update --resource services/proxy; kubectl create rolebinding proxy --role proxy --user dev");
}

fn add_queue(kube: &Kubernetes) {
    let queue = json!({"kind": "LocalQueue", "metadata": {"name": "team"}, "spec": {"clusterQueue": "all"}});
    let class =
        json!({"kind": "WorkloadPriorityClass", "metadata": {"name": "urgent"}, "value": 9});
    for mut object in [queue, class] {
        object["apiVersion"] = "kueue.x-k8s.io/v1beta2".into();
        kube.apply("", &object);
    }
}
