//! Real Ray, through a server.

use raylift_rig::{Host, Hosts, Need, User, test};
use serde_json::{Value, json};

use super::{Server, browser};
use crate::fake::Cloud;

/// Lets the server log in to a host for a tenant.
pub(super) fn trust(host: &Host, tenant: &User) {
    let key = tenant.run("tenant show --json").ok().json()["ssh_key"]
        .as_str()
        .unwrap()
        .to_owned();
    let path = host.home().join(".ssh/authorized_keys");
    std::fs::write(
        &path,
        format!(
            "{}\n{key}\n",
            std::fs::read_to_string(&path).unwrap_or_default()
        ),
    )
    .unwrap();
}

#[test]
fn two_tenants_run_clusters_of_one_name_at_once_each_with_its_own_plugin() {
    crate::component("fake");
    let needs =
        Vec::from_iter(
            browser::NEEDS
                .into_iter()
                .chain([Need::Full, Need::Hosts, Need::Ray]),
        );
    test(&needs, || {
        let (hosts, cloud, server) = (
            Hosts::start(2),
            Cloud::start(),
            Server::start(crate::user(), ""),
        );
        let tenants = [("red", &hosts[0], "1.0.0"), ("blue", &hosts[1], "2.0.0")].map(|(name, host, version)| {
            let networks = json!(["127.0.0.1/32", format!("{}/32", host.ip)]);
            let tenant = server.tenant(name, &json!({"allow": {"plugins": true, "ssh": true, "networks": networks}}));
            let url = ["${config:provider.url}"];
            let api = json!({"hosts": url, "prefix": "Bearer ", "config": "provider.token"});
            let keys =
                json!({"version": version, "reach": "ssh", "requests": {"http": url, "credentials": {"api": api}}});
            tenant.write("own.wasm", crate::variant("fake", &keys));
            tenant.run("plugin install own.wasm --grant").ok();
            tenant.run_with_input(&["secret", "set", "TOKEN"], &format!("token-of-{name}")).ok();
            trust(host, &tenant);
            let mut file = hosts.ray_cluster("same");
            file.as_object_mut().unwrap().extend(cloud.cluster(0).as_object().unwrap().clone());
            file["provider"] =
                json!({"type": "fake", "url": file["provider"]["url"], "zone": "a", "token": "${secret:TOKEN}"});
            (file["file_mounts"], file["setup_commands"]) = (json!({"~/data": "data"}), json!(["cat ~/data/whose"]));
            tenant.write("data/whose", format!("the mount of {name}\n"));
            tenant.write(
                "work/job.py",
                format!("import ray\nprint(ray.get(ray.remote(lambda: 'the job of {name}').remote()))"),
            );
            tenant.describe(&file);
            let made = cloud.world().ever_created;
            cloud.world().hosts = vec![vec![host.ip.clone()]];
            let up = tenant.spawn("up c.yaml -y");
            raylift_rig::until("it has its machine", || cloud.world().ever_created > made);
            (name, tenant, up)
        });
        let tenants = tenants.map(|(name, tenant, up)| {
            (
                name,
                tenant,
                raylift_rig::Outcome::from(up.wait_with_output().unwrap()).ok(),
            )
        });
        for (name, tenant, _) in &tenants {
            assert_eq!(tenant.status("same")["ray"]["alive_nodes"], 1);
            tenant
                .run_args(&["exec", "same", "cat ~/data/whose"])
                .ok()
                .says(&format!("the mount of {name}"));
            tenant
                .sh("raylift exec same 'gzip <data/whose' | gunzip")
                .ok()
                .says(&format!("the mount of {name}"));
            tenant
                .run("logs same")
                .ok()
                .says(&format!("the mount of {name}"));
            tenant
                .run("job submit same --working-dir work -- python job.py")
                .ok()
                .says(&format!("the job of {name}"));
            assert_eq!(
                tenant
                    .run("job list same --json")
                    .ok()
                    .json()
                    .as_array()
                    .unwrap()
                    .len(),
                1
            );
        }

        // Ray's pages have another origin, and under the API nothing is a page.
        let (red, blue) = (&tenants[0].1, &tenants[1].1);
        let link = server
            .call(
                &red.token,
                "POST /v1/tenants/red/clusters/same/dashboard",
                &Value::Null,
            )
            .1["url"]
            .clone();
        assert!(
            link.as_str().unwrap().starts_with("http://127.0.0.1:8471/"),
            "{link}"
        );
        let fetch = "import sys, urllib.request as u; r = u.urlopen(u.Request(sys.argv[1], headers={'authorization': 'Bearer ' + sys.argv[2]})); print(r.headers, r.read())";
        let open =
            |url: &str, token: &str| red.sh(&format!("python3 -c \"{fetch}\" {url} {token}"));
        open(&link.to_string(), "none").ok().says("Ray Dashboard");
        open(
            "http://127.0.0.1:8470/v1/tenants/red/clusters/same/ray/api/version",
            &red.token,
        )
        .ok()
        .says("content-security-policy: sandbox");
        open("http://127.0.0.1:8471/v1/me", &red.token).says("403");

        let other = server
            .call(
                &blue.token,
                "POST /v1/tenants/blue/clusters/same/dashboard",
                &Value::Null,
            )
            .1;
        browser::in_browser("ray", &server, red, json!({"links": [link, other["url"]]}));

        red.run("down same -y").ok();
        assert_eq!(
            (&blue.status("same")["state"], cloud.live().len()),
            (&json!("ready"), 1)
        );
        blue.run("down same -y").ok();
        assert!(cloud.live().is_empty());
    });
}
