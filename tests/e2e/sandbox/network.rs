//! Hosts and credentials.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use raylift_rig::{Need, sh, test};
use serde_json::json;

use super::Trial;
use crate::fake::{reply, serve_at};

#[test]
fn only_a_granted_host_is_reached_even_by_redirect() {
    let trial = Trial::new();
    trial.gets("fetch", &format!("{}/near", trial.url), "granted");
    trial
        .is_refused(
            "fetch",
            &trial.other,
            &format!("may not connect to `{}`", trial.other),
        )
        .says("raylift plugin grant hostile http:http://127.0.0.1:");
    trial.is_refused(
        "fetch",
        &format!("{}/away", trial.url),
        "after a redirect: may not connect",
    );
    trial.is_refused("fetch", &format!("{}/circle", trial.url), "5 redirects");
    trial.is_refused("host-header", &trial.url, "the header `Host`");
    assert_eq!(trial.reached_other.lock().unwrap().len(), 0);
}

#[test]
fn no_spelling_of_an_address_reaches_another_host() {
    let trial = Trial::new();
    let (granted, port) = (
        &trial.url["http://".len()..],
        trial.other.rsplit(':').next().unwrap(),
    );
    for host in [
        "2130706433",
        "0x7f.1",
        "0177.0.0.1",
        "127.1",
        "[::ffff:127.0.0.1]",
        "0.0.0.0",
        "LOCALHOST",
        "１２７。0。0。1",
    ] {
        trial.is_refused(
            "fetch",
            &format!("http://{host}:{port}/"),
            "may not connect",
        );
    }
    for form in [
        "http://GRANTED@OTHER/",
        "http://OTHER#@GRANTED/",
        "http://OTHER\\@GRANTED/",
        "http://OTHER?GRANTED",
        "file:///etc/passwd",
    ] {
        trial.is_refused(
            "fetch",
            &form
                .replace("GRANTED", granted)
                .replace("OTHER", &format!("127.0.0.1:{port}")),
            "may not",
        );
    }
    assert_eq!(trial.reached_other.lock().unwrap().len(), 0);
}

#[test]
fn a_granted_name_that_turns_inward_is_not_followed() {
    crate::component("hostile");
    test(&[Need::Namespaces, Need::Program("ip")], || {
        let trial = Trial::new();
        let hosts = trial.user.path("hosts");
        let point = move |addresses: &[&str]| {
            std::fs::write(
                &hosts,
                addresses
                    .iter()
                    .map(|address| format!("{address} api.test\n"))
                    .collect::<String>(),
            )
            .unwrap();
        };
        point(&["127.0.0.1", "203.0.113.7"]);
        // The address and the mount are only in this test's namespaces.
        sh(&format!(
            "ip address add 203.0.113.7/32 dev lo && mount --bind {} /etc/hosts",
            trial.user.path("hosts").display()
        ));
        let inner = Arc::new(AtomicUsize::new(0));
        let count = inner.clone();
        serve_at("127.0.0.1:8080", move |_| {
            reply(
                "200 OK",
                format!("inner {}", count.fetch_add(1, Ordering::Relaxed)),
            )
        });
        serve_at("203.0.113.7:8080", move |request| {
            match request.path.as_str() {
                "/turn" => {
                    point(&["127.0.0.1"]);
                    reply("302 Found\r\nlocation: /", "")
                }
                _ => reply("200 OK", "outer"),
            }
        });
        let api = "http://api.test:8080";
        let allow = |allow| {
            trial.allow(allow, json!({}));
            trial.become_variant(json!({"requests": {"http": [api]}}));
        };
        allow(json!({"http": [api]}));
        trial.gets("fetch", api, "outer");
        trial.is_refused(
            "fetch",
            &format!("{api}/turn"),
            "at the non-public address 127.0.0.1",
        );
        assert_eq!(inner.load(Ordering::Relaxed), 0);
        allow(json!({"http": [api], "networks": ["127.0.0.0/8"]}));
        trial.gets("fetch", api, "inner 0");
    });
}

#[test]
fn no_variable_puts_a_proxy_in_the_way() {
    let mut trial = Trial::new();
    let proxies = ["http_proxy", "HTTP_PROXY", "all_proxy"]
        .map(|name| (name.to_owned(), trial.other.clone()));
    trial.user.variables.extend(proxies);
    trial.gets("credential", &trial.url, "with the token");
    assert_eq!(trial.reached_other.lock().unwrap().len(), 0);
}

#[test]
fn a_credential_goes_only_to_the_hosts_that_it_is_bound_to() {
    let trial = Trial::new();
    let allow =
        |bound: &str| json!({"http": [trial.url, trial.other], "credentials": {"api": [bound]}});
    trial.allow(allow(&trial.url), json!({}));
    trial.gets(
        "credential",
        &format!("{}/near", trial.url),
        "with the token",
    );
    trial.is_refused(
        "credential",
        &trial.other,
        "may not send the credential `api`",
    );
    trial.gets(
        "credential",
        &format!("{}/away", trial.url),
        "the other server",
    );
    assert!(
        matches!(trial.reached_other.lock().unwrap().as_slice(), [headers] if !headers.contains("hunter2"))
    );

    trial.allow(
        allow(&trial.url),
        json!({"api": {"command": ["echo", "hunter2-token"]}}),
    );
    trial.gets("credential", &trial.url, "with the token");
    trial.allow(allow("${config:provider.url}"), json!({}));
    trial.is_refused(
        "credential",
        &trial.url,
        "may not send the credential `api`",
    );
}

#[test]
fn a_credential_cannot_be_read_back() {
    let trial = Trial::new();
    let echoed = trial
        .attempt("echo", &format!("{}/echo", trial.url))
        .ok()
        .never_says("HUNTER2");
    assert_eq!(
        echoed.json()["nodes"][0]["reason"]
            .as_str()
            .unwrap()
            .matches("X-TOKEN: ***")
            .count(),
        2
    );
    trial.gets("recall", &trial.url, "ITS LOG HAS ***");
    trial
        .attempt("describe", "")
        .ok()
        .says("DESCRIPTION {")
        .never_says("HUNTER2");

    let credential = json!({"hosts": ["${config:provider.url}"], "config": "provider.token"});
    trial.become_variant(json!({"requests": {"credentials": {"api": credential}}}));
    let mut cluster = trial.cluster("describe", "");
    cluster["provider"]["token"] = json!("hunter3-in-the-file");
    trial.user.describe(&cluster);
    trial
        .user
        .run("status c.yaml --json")
        .ok()
        .says("${CREDENTIAL:API}")
        .never_says("HUNTER3");
}
