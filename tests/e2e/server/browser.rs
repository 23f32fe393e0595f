//! The dashboard, in Chromium. The scripts are in `host/server/web/tests`.

use raylift_rig::{Hosts, Kubernetes, Need, Outcome, Server, User, checkout, test, which};
use serde_json::{Value, json};

use super::{customer, policy, start};
use crate::fake::Cloud;

const NODE: &str = "RAYLIFT_TEST_NODE";
pub(super) const NEEDS: [Need; 3] = [
    Need::Namespaces,
    Need::Program("chromium"),
    Need::Variable(NODE),
];
const MARKUP: &str = "<img src=x onerror=alert(1)>";

pub(super) fn in_browser(script: &str, server: &Server, user: &User, mut given: Value) {
    let pictures = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("screenshots");
    let common = json!({"url": server.url, "operator": server.token(), "pictures": pictures, "chromium": which("chromium"), "raylift": env!("CARGO_BIN_EXE_raylift")});
    raylift_core::config::fill_in(&mut given, &common);
    let path = checkout().join(format!("host/server/web/tests/{script}.mjs"));
    Outcome::of(
        user.program(std::env::var(NODE).unwrap())
            .arg(path)
            .arg(given.to_string()),
    )
    .ok();
}

#[test]
fn every_page_works_by_keyboard_and_on_a_phone_and_markup_stays_text() {
    crate::component("fake");
    test(&NEEDS, || {
        let (server, cloud) = (start(), Cloud::start());
        let lab = customer(&server, "research", json!({}), &cloud);
        let mut priced = policy(
            json!({"clusters": 5, "nodes": 20, "cpus": 256, "accelerators": 8, "hourly": 40}),
        );
        priced["prices"] = json!([{"node_config": {"gpus": 1}, "hourly": 2.9, "cpus": 12, "accelerators": 1}, {"hourly": 0.4, "cpus": 8}]);
        priced["budget"] = json!({"monthly": 5000});
        server.set_policy("research", &priced);
        lab.write(
            "marked.wasm",
            crate::variant("fake", &json!({"version": "1.1.0", "description": MARKUP})),
        );
        lab.run("plugin install marked.wasm --grant").ok();
        lab.describe(&cloud.cluster_for_jobs(0));
        lab.run("run c.yaml -y -- exit 0").ok();
        for (name, workers, gpus) in [("batch-embed", 5, 0), ("notebooks", 1, 0), ("train", 4, 1)] {
            let mut file = cloud.cluster_for_jobs(workers);
            file["available_node_types"]["w"]["node_config"] = json!({"gpus": gpus});
            file["available_node_types"]["w"]["resources"] = json!({"CPU": 8});
            lab.describe(&file);
            lab.run(&format!("up c.yaml -y -n {name}")).ok();
        }
        server.tenant("sales", &json!({}));
        let viewer = lab
            .run_args(&["token", "create", MARKUP, "--role", "viewer"])
            .ok()
            .stdout;
        let logs = format!(
            "server/tenants/research/state/logs/{}",
            raylift_core::names::slug("notebooks", 60)
        );
        let lines: String = (0..500).map(|line| format!("line {line:04}\n")).collect();
        server
            .operator
            .write(&format!("{logs}/head.log"), lines + MARKUP);
        in_browser(
            "pages",
            &server,
            &lab,
            json!({"admin": lab.token, "viewer": viewer.trim(), "markup": MARKUP}),
        );
    });
}

#[test]
fn a_cluster_is_launched_stopped_started_and_deleted_and_failures_show() {
    crate::component("fake");
    test(&NEEDS, || {
        let (server, cloud) = (start(), Cloud::start());
        let [lab, other] =
            ["research", "sales"].map(|name| customer(&server, name, json!({}), &cloud));
        other.run("up c.yaml -y -n train").ok();
        in_browser(
            "actions",
            &server,
            &lab,
            json!({"file": cloud.cluster_for_jobs(2).to_string()}),
        );
        assert_eq!(
            (&other.status("train")["state"], cloud.live().len()),
            (&json!("ready"), 3)
        );
    });
}

#[test]
fn the_actions_follow_the_provider() {
    let needs = Vec::from_iter(
        NEEDS
            .into_iter()
            .chain(Kubernetes::NEEDS)
            .chain([Need::Full, Need::Hosts]),
    );
    test(&needs, || {
        let (hosts, kube, server) = (Hosts::start(1), Kubernetes::start(), start());
        kube.install(&["raycluster-kuberay-1.7"]);
        let networks = json!(["127.0.0.1/32", format!("{}/32", hosts[0].ip)]);
        let lab = server.tenant(
            "lab",
            &json!({"allow": {"ssh": true, "networks": networks}}),
        );
        super::ray::trust(&hosts[0], &lab);
        let mut file = hosts.traced_cluster("hosts");
        file["auth"]
            .as_object_mut()
            .unwrap()
            .remove("ssh_private_key");
        lab.describe(&file);
        lab.up();
        super::platforms::give_kubeconfig(&kube, &lab);
        lab.describe(&Kubernetes::cluster(json!({}), 0));
        lab.up();
        in_browser("providers", &server, &lab, json!({}));
        assert_eq!(kube.get("rayclusters")["items"], json!([]));
    });
}

#[test]
fn people_sign_in_with_openid_connect_in_a_browser_and_a_terminal() {
    crate::component("fake");
    test(
        &Vec::from_iter(NEEDS.into_iter().chain([Need::Program("openssl")])),
        || {
            let (operator, user, cloud) = (crate::user(), crate::user(), Cloud::start());
            let oidc = json!({
                "issuer": "http://127.0.0.1:9000",
                "client_id": "raylift",
                "client_secret": "secret-of-the-client",
                "redirect_url": "https://127.0.0.1:8443/",
                "groups": {"ml": {"research": "member"}, "everyone": {"research": "viewer", "sales": "viewer"}},
            });
            operator.write("oidc.yaml", oidc.to_string());
            let server = Server::start(operator, "--oidc oidc.yaml");
            let lab = customer(&server, "research", json!({}), &cloud);
            ["sales", "secret"]
                .iter()
                .for_each(|name| server.set_policy(name, &json!({})));
            user.describe(&cloud.cluster(0));
            user.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy -keyout tls.key -out tls.pem").ok();
            in_browser("sign_in", &server, &user, json!({}));
            lab.run("audit")
                .ok()
                .says("member@lab.test")
                .says("for a terminal");
            server
                .operator
                .sh("grep -rl secret-of-the-client server server.log")
                .exits(1);
        },
    );
}
