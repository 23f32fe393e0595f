//! What the server keeps, counts and lets strangers do.

use std::io::Read;
use std::net::TcpStream;

use raylift_rig::{Need, Server, checkout, test, until};
use serde_json::json;

use super::{customer, start};
use crate::fake::Cloud;

#[test]
fn private_keys_and_backups_are_encrypted_and_old_keys_are_migrated() {
    test(&[Need::Program("ssh-keygen")], || {
        let mut server = start();
        server.tenant("lab", &json!({"allow": {"ssh": true}}));
        let public = server.get("lab")["ssh_key"].take();
        let sh = |server: &Server, script: &str| server.operator.sh(script).ok().stdout;
        let plain = |server: &Server| sh(server, "grep -rl 'PRIVATE KEY' server || true");
        assert!(public.as_str().unwrap().starts_with("ssh-ed25519 ") && plain(&server).is_empty());

        // This is how version 0.1 left a tenant's key.
        sh(&server, "cp $RAYLIFT_RUNTIME_DIR/*.keys/* old-key");
        server.end("TERM");
        assert_eq!(
            sh(
                &server,
                "grep -rl 'PRIVATE KEY' $RAYLIFT_RUNTIME_DIR || true"
            ),
            ""
        );
        sh(
            &server,
            "cd server/tenants/lab/data/keys/_tenant/*; rm key.encrypted; cp ~/old-key key",
        );
        server.start_again("");
        assert_eq!(
            (plain(&server), server.get("lab")["ssh_key"].take()),
            (String::new(), public.clone())
        );
        sh(&server, "cmp old-key $RAYLIFT_RUNTIME_DIR/*.keys/*");

        sh(
            &server,
            "raylift backup saved && ! gzip -t saved && ! grep -q tenants saved",
        );
        let (other, saved) = (crate::user(), server.operator.path("saved"));
        other
        .sh(&format!(
            "mkdir -m 700 server; cp '{}' .; cp '{}/tests/fixtures/0.1.0/server.key' server/key",
            saved.display(),
            checkout().display()
        ))
        .ok();
        other
            .run("serve --directory server --restore saved")
            .exits(2)
            .says("key does not open it");
        other
            .sh(&format!(
                "cp '{}' server/key",
                server.operator.path("server/key").display()
            ))
            .ok();
        let restored = Server::start(
            other,
            "--listen 127.0.0.1:0 --restore saved --new-operator-token",
        );
        assert_eq!(restored.get("lab")["ssh_key"], public);
    });
}

#[test]
fn connections_without_a_token_lock_nobody_out() {
    test(&[Need::Namespaces], || {
        raylift_rig::sh(&format!(
            "prlimit --pid {} --nofile=$(ulimit -Hn)",
            std::process::id()
        ));
        let server = start();
        let held: Vec<_> = (0..4200)
            .map(|_| TcpStream::connect(server.address()).unwrap())
            .collect();
        server.operator.run("tenant list").ok();
        // A connection that sends nothing is dropped after ten seconds anyway, but then so are the newest.
        let is_open = |mut stream: &TcpStream| {
            stream.set_nonblocking(true).is_ok() && stream.read(&mut [0]).is_err()
        };
        assert_eq!([is_open(&held[0]), is_open(&held[4000])], [false, true]);
    });
}

#[test]
fn usage_stays_after_a_failed_delete_and_a_namesake_file_reaches_nothing() {
    let (server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({"nodes": 9}), &cloud);
    lab.up();
    let mut other = cloud.cluster(2);
    other["provider"]["zone"] = json!("b");
    lab.write("test.yaml", other.to_string());
    lab.run("down test.yaml -y");
    assert_eq!(
        (cloud.live().len(), &lab.status("test.yaml")["state"]),
        (3, &json!("absent"))
    );

    for method in ["terminate", "list"] {
        cloud.world().broken = Some(method);
        lab.run("down c.yaml -y").exits(1);
        lab.run("tenant show").ok().says("3 of 9");
    }
    cloud.world().broken = None;
    lab.run("down c.yaml -y").ok();
    lab.run("tenant show").ok().says("0 of 9");
}

#[test]
fn a_yes_to_the_plan_answers_no_later_question_after_a_restart() {
    let (mut server, cloud) = (start(), Cloud::start());
    let (lab, mut file) = (
        customer(&server, "lab", json!({}), &cloud),
        cloud.cluster(2),
    );
    lab.up();
    file["available_node_types"]["head"] = json!({"node_config": {"size": "large"}});
    let request = json!({"file": {"text": file.to_string()}, "ask": true});
    let id = server
        .call(
            &lab.token,
            "POST /v1/tenants/lab/clusters/default/up",
            &request,
        )
        .1["id"]
        .take();
    let path = format!("lab/operations/{}", id.as_str().unwrap());
    let asks = |server: &Server, text: &str| {
        until(text, || {
            server.get(&path)["question"]
                .as_str()
                .is_some_and(|asked| asked.starts_with(text))
        })
    };
    asks(&server, "Apply this plan?");
    server.call(
        &lab.token,
        &format!("POST /v1/tenants/{path}/answer"),
        &json!({"yes": true}),
    );
    asks(&server, "Replace the head?");
    server.end("KILL");
    server.start_again("");
    asks(&server, "Replace the head?");
    assert_eq!(cloud.world().ever_created, 3);
}

#[test]
fn job_commands_reach_a_server_through_the_proxy_of_the_settings() {
    crate::component("fake");
    test(&[Need::Namespaces, Need::Program("openssl")], || {
        let (operator, cloud) = (crate::user(), Cloud::start());
        let request =
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let leaf = "-addext subjectAltName=IP:127.0.0.1,DNS:server.test -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key";
        operator.sh(&format!("{request} -subj /CN=ca -keyout ca.key -out ca.pem && {request} -subj /CN=server {leaf} -keyout tls.key -out tls.pem")).ok();
        operator.write(
            "system.yaml",
            json!({"ca_bundle": operator.path("ca.pem")}).to_string(),
        );
        let server = Server::start(operator, "--tls-cert tls.pem --tls-key tls.key");
        server.set_policy("lab", &super::policy(json!({})));

        // Only the proxy knows this name.
        let user = crate::user();
        let settings = json!({"ca_bundle": server.operator.path("ca.pem"), "proxy": crate::shipping::routes::proxy().0});
        user.write("system.yaml", settings.to_string());
        user.run_with_input(
            &["login", "https://server.test:8470"],
            &server.new_token("lab", "admin"),
        )
        .ok();
        super::enrol(&user, "lab", &cloud);
        user.up();
        // This is the server's own answer.
        user.run("job list default")
            .says("the provider gives no way to it");
    });
}
