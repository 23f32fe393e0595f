//! OAuth2 and client certificates, which the host performs for a plugin.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use raylift_rig::{Hosts, Need, Server, User, checkout, test, until};
use serde_json::{Value, json};

use super::{cluster, install};
use crate::fake::{Cloud, reply, serve};
use crate::user;

const SECRET: &str = "s3cret+of/the client";

/// A token endpoint that takes the client only in the body, and how many tokens it has issued.
fn token_endpoint() -> (String, Arc<AtomicUsize>) {
    let issued = Arc::new(AtomicUsize::new(0));
    let count = issued.clone();
    let url = serve(move |request| {
        let body = String::from_utf8_lossy(&request.body);
        let wanted = [
            "grant_type=client_credentials",
            "client_secret=s3cret%2Bof%2Fthe+client",
            "scope=vms",
        ];
        if !wanted.iter().all(|field| body.contains(field)) {
            return reply(
                "401 Unauthorized",
                json!({"error": "invalid_client", "error_description": body}),
            );
        }
        count.fetch_add(1, Ordering::Relaxed);
        reply(
            "200 OK",
            json!({"access_token": "token-of-ann", "token_type": "bearer", "expires_in": 3600}),
        )
    });
    (url, issued)
}

fn with_oauth2(user: &User, cloud: &Cloud, endpoint: &str) -> Value {
    let hosts = ["${config:provider.url}", "${config:provider.idp}"];
    let api = json!({"kind": "oauth2", "hosts": hosts, "token_url": "${config:provider.idp}/token", "scopes": ["vms"], "config": "provider.token", "env": "FAKE_LOGIN"});
    let requests = json!({"http": [hosts[0], hosts[1], "${config:provider.gcs}"], "credentials": {"api": api}});
    install(user, json!({"requests": requests}), |_| {}).says("exchanged at");
    user.run_with_input(&["secret", "set", "SECRET"], SECRET)
        .ok();
    let mut file = cluster(cloud);
    file["provider"]["idp"] = json!(endpoint);
    file["provider"]["token"] =
        json!({"client_id": "raylift", "client_secret": "${secret:SECRET}"});
    user.describe(&file);
    file
}

#[test]
fn an_oauth2_client_logs_in_and_its_secret_goes_only_where_it_may() {
    let (cloud, mut user, (endpoint, issued)) = (Cloud::start(), user(), token_endpoint());
    let mut file = with_oauth2(&user, &cloud, &endpoint);
    user.run("up c.yaml -y -vv")
        .ok()
        .never_says("s3cret")
        .never_says("token-of-ann");
    user.run("down c -y").ok();
    assert!(!user.has_stored("s3cret") && !user.has_stored("token-of-ann"));

    user.run_with_input(&["secret", "set", "SECRET"], "mistaken")
        .ok();
    user.run("status c.yaml")
        .exits(1)
        .says("invalid_client")
        .never_says("mistaken");

    file["provider"]["token"] = json!({"client_id": "raylift", "client_secret": "${env:UNSET}"});
    user.describe(&file);
    user.run("status c")
        .exits(2)
        .says("`UNSET`")
        .never_says("invalid_client");
    file["provider"]["token"] = json!({"client_id": 7, "clientsecret": "typo"});
    user.describe(&file);
    user.run("validate c.yaml")
        .exits(2)
        .says("has no `client_secret`")
        .never_says("typo");

    // A file that chooses the endpoint does not get the user's own login.
    user.variables
        .push(("FAKE_LOGIN".into(), format!("raylift:{SECRET}")));
    file["provider"].as_object_mut().unwrap().remove("token");
    user.describe(&file);
    let before = issued.load(Ordering::Relaxed);
    user.run("status c.yaml")
        .exits(1)
        .says("may not send the credential");
    assert_eq!(issued.load(Ordering::Relaxed), before);
    for url in [&json!(endpoint), &file["provider"]["url"]] {
        user.run(&format!(
            "plugin grant fake credential:api={}",
            url.as_str().unwrap()
        ))
        .ok();
    }
    user.run("status c.yaml").ok();
}

#[test]
fn a_server_asks_for_one_token_and_stores_none() {
    let (server, cloud, (endpoint, issued)) = (
        Server::start(user(), "--listen 127.0.0.1:0"),
        Cloud::start(),
        token_endpoint(),
    );
    let lab = server.tenant(
        "lab",
        &json!({"allow": {"networks": ["127.0.0.1/32"], "plugins": true}}),
    );
    with_oauth2(&lab, &cloud, &endpoint);
    lab.up();
    assert_eq!(lab.status("c")["state"], "ready");
    lab.run("down c -y").ok();
    assert_eq!(issued.load(Ordering::Relaxed), 1);
    server
        .operator
        .sh("grep -rlE 's3cret|token-of-ann' server server.log")
        .exits(1);
}

#[test]
fn a_client_certificate_works_on_the_head_and_a_login_that_cannot_is_found_first() {
    crate::component("fake");
    test(&[Need::Hosts, Need::Program("openssl")], || {
        let (hosts, cloud, user) = (Hosts::start(1), Cloud::start(), user());
        cloud.world().hosts = vec![vec![hosts[0].ip.clone()]];
        let mut file = hosts.traced_cluster("c");
        file.as_object_mut()
            .unwrap()
            .extend(cloud.cluster(0).as_object().unwrap().clone());
        let (gate, api) = (
            checkout().join("tests/stand-ins/tls_gate.py"),
            file["provider"]["url"].take(),
        );
        user.sh(&format!(
            "set -e; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            $new -subj /CN=ca -keyout ca.key -out ca.pem
            new+=' -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE'
            $new -subj /CN=api -addext subjectAltName=IP:10.88.0.1 -keyout - >api.pem
            $new -subj /CN=client -keyout - >client.pem
            raylift secret set CLIENT <client.pem
            python3 '{}' {api} &>gate.log &",
            gate.display()
        ))
        .ok();
        until("it listens", || {
            std::net::TcpStream::connect("10.88.0.1:8443").is_ok()
        });
        let url = ["https://10.88.0.1:8443"];
        let login = json!({"kind": "certificate", "hosts": url, "config": "provider.token"});
        install(
            &user,
            json!({"reach": "ssh", "requests": {"http": url, "credentials": {"api": login}}}),
            |_| {},
        );
        user.run("plugin grant fake network:10.88.0.0/24").ok();
        file["provider"] = json!({"type": "fake", "url": url[0], "zone": "a"});
        file["raylift"]["autoscaler"] = json!("head");
        user.describe(&file);

        let mut settings = json!({"plugins": {"fake": {"credentials": {"api": {"command": ["cat", user.path("client.pem")]}}}}});
        user.write("raylift/config/settings.yaml", settings.to_string());
        user.run("status c.yaml")
            .exits(1)
            .says("UnknownIssuer")
            .says("`ca_bundle`");
        settings["ca_bundle"] = json!(user.path("ca.pem"));
        user.write("raylift/config/settings.yaml", settings.to_string());
        for command in ["doctor c.yaml", "up c.yaml -y"] {
            let outcome = user
                .run(command)
                .says("comes from a command in your settings")
                .says("`provider.token: ${secret:NAME}`");
            assert_ne!(outcome.status, Some(0));
        }
        assert_eq!(cloud.world().ever_created, 0);

        file["provider"]["token"] = json!("${secret:CLIENT}");
        user.describe(&file);
        user.up();
        user.sh(&format!("grep '^{} .*/list' gate.log", hosts[0].ip))
            .ok();
        user.run("down c -y").ok();
        assert!(!user.has_stored("PRIVATE KEY"));
    });
}
