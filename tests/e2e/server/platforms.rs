//! The built-in providers, with a tenant's own logins.

use raylift_rig::{Anyscale, Google, Kubernetes, Need, test};
use serde_json::{Value, json};

use super::{Server, policy};

#[test]
fn gcp_takes_the_tenants_key_and_never_the_servers_login() {
    test(&[Need::Hosts, Google::NEED], || {
        let (google, mut operator) = (Google::start(1), crate::user());
        google.log_in(&mut operator, "second");
        let server = Server::start(operator, "");
        let lab = server.tenant(
            "lab",
            &json!({"allow": {"ssh": true, "networks": ["10.88.0.0/16"]}}),
        );
        lab.run(&format!(
            "plugin grant gcp credential:google={}",
            Google::url()
        ))
        .ok();
        let mut cluster = Google::cluster("c", 0);
        cluster["provider"]["use_iap"] = true.into();
        google.set(json!({"nat_networks": ["default"]}));
        lab.describe(&cluster);
        lab.run("up c.yaml -y")
            .says("GOOGLE_APPLICATION_CREDENTIALS");
        assert_eq!(google.take_log(), [Value::Null; 0]);

        let key = google.ask("login", json!({"email": "first@example.com"}))["key"].take();
        lab.run_with_input(
            &["secret", "set", "GOOGLE_APPLICATION_CREDENTIALS"],
            &key.to_string(),
        )
        .ok();
        assert_eq!(lab.up(), "create head");
        assert!(google.names()[0].contains("lab-c"), "{:?}", google.names());
        lab.run_args(&["exec", "c", "cat ~/trace"])
            .ok()
            .says("setup");
        assert_eq!(google.state()["tunnels"][0]["caller"], "first@example.com");
        server
            .operator
            .sh("grep -rlF 'BEGIN PRIVATE KEY' server/")
            .exits(1);
        lab.run("down c -y").ok();
        assert_eq!(google.names(), [""; 0]);
    });
}

pub(super) fn give_kubeconfig(kube: &Kubernetes, tenant: &raylift_rig::User) {
    let (mut login, authority) = (
        Kubernetes::kubeconfig(json!({"token": "dev-token"})),
        kube.admin("base64 -w0 ~/ca.crt"),
    );
    login["clusters"][0]["cluster"] =
        json!({"server": Kubernetes::URL, "certificate-authority-data": authority});
    tenant
        .run_with_input(&["secret", "set", "KUBECONFIG"], &login.to_string())
        .ok();
}

#[test]
fn a_ray_cluster_counts_at_its_largest_and_is_never_adopted() {
    test(&Kubernetes::NEEDS, || {
        let (kube, server) = (Kubernetes::start(), Server::start(crate::user(), ""));
        kube.install(&["raycluster-kuberay-1.7"]);
        let lab = server.tenant("lab", &policy(json!({"nodes": 5})));
        give_kubeconfig(&kube, &lab);
        let mut file = Kubernetes::cluster(json!({}), 0);
        for (workers, hosts, most) in [(5, 1, 6), (2, 3, 7)] {
            file["available_node_types"]["w"] = json!({"max_workers": workers, "resources": {"CPU": 1}, "node_config": {"hosts": hosts}});
            lab.describe(&file);
            lab.run("up c.yaml -y").exits(1).says(&format!(
                "`nodes` is 5, with 0 in use, and this would make it {most}"
            ));
        }
        file["available_node_types"]["w"]["node_config"]["hosts"] = json!(2);
        lab.describe(&file);
        lab.run("up c.yaml -y").ok().says("ready with 1 node");
        assert_eq!(
            (
                &kube.get("rayclusters")["items"][0]["metadata"]["name"],
                &server.get("lab")["usage"]["nodes"]
            ),
            (&json!("lab-c"), &json!(5))
        );
        lab.run("down c -y").ok();
        assert_eq!(server.get("lab")["usage"]["nodes"], 0);

        // The same account makes one of that name without the server.
        let dev = crate::user();
        kube.log_in(&dev, "dev");
        dev.describe(&file);
        dev.run("up c.yaml -y -n lab-c").ok();
        lab.run("up c.yaml -y")
            .exits(1)
            .says("did not make for you");
        lab.run("down c -y").says("did not make for you");
        assert_eq!(dev.status("lab-c")["state"], "ready");
    });
}

#[test]
fn on_anyscale_a_limited_tenant_must_spell_out_its_size() {
    test(&[Need::Namespaces, Anyscale::NEED], || {
        let (anyscale, server) = (Anyscale::start(), Server::start(crate::user(), ""));
        let lab = server.tenant("lab", &policy(json!({"nodes": 3})));
        for (name, value) in [
            ("ANYSCALE_HOST", Anyscale::URL),
            ("ANYSCALE_CLI_TOKEN", "aph0_first"),
        ] {
            lab.run_with_input(&["secret", "set", name], value).ok();
        }
        for provider in [
            json!({"environment": "base:2", "compute": "large"}),
            json!({"environment": "base:2"}),
        ] {
            lab.describe(&Anyscale::cluster(provider));
            lab.run("up c.yaml -y")
                .exits(1)
                .says("limit on `nodes`")
                .says("left to a compute config");
        }
        let (mut file, small) = (
            Anyscale::cluster(json!({"environment": "base:2"})),
            json!({"instance_type": "m5.large"}),
        );
        file["available_node_types"] =
            json!({"head": {"node_config": small}, "w": {"node_config": small, "max_workers": 2}});
        file["head_node_type"] = json!("head");
        lab.describe(&file);
        lab.up();
        assert_eq!(
            (
                &anyscale.state()["clusters"][0]["name"],
                &server.get("lab")["usage"]["nodes"]
            ),
            (&json!("lab-c"), &json!(3))
        );

        // It counts as smaller only once it is.
        file["available_node_types"]["w"]["max_workers"] = json!(1);
        lab.describe(&file);
        for (flag, nodes) in [
            ("--no-restart", 3.0),
            ("--no-restart", 3.0),
            ("--update", 2.0),
        ] {
            lab.run(&format!("up c.yaml -y {flag}")).ok();
            lab.status("c");
            assert_eq!(server.get("lab")["usage"]["nodes"], nodes);
        }
        lab.run("down c -y").ok();
        assert_eq!(anyscale.state()["clusters"], json!([]));
    });
}
