//! What a tenant's file or plugin cannot make the server do.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use raylift_rig::{Hosts, Need, test};
use serde_json::{Value, json};

use super::{Server, customer, policy, start};
use crate::fake::{Cloud, reply, serve, serve_at};
use crate::{component, variant};

#[test]
fn a_file_gets_no_command_file_variable_or_address_of_the_servers() {
    let (server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({}), &cloud);
    let hits = Arc::new(AtomicUsize::new(0));
    let counted = hits.clone();
    let closed = serve_at("127.0.0.2:0", move |_| {
        reply("200 OK", counted.fetch_add(1, Ordering::Relaxed))
    });
    let (mark, key) = (
        server.operator.path("mark"),
        server.operator.path("server/key"),
    );
    let touch = format!("touch {}", mark.display());
    // Straight to the API, since the command line would settle some of these on the tenant's own computer.
    let cases: [(&str, Value, &str); 7] = [
        ("/provider", json!({"type": "localhost"}), "localhost"),
        (
            "/provider",
            json!({"type": "spark", "master": "local[1]"}),
            "spark",
        ),
        (
            "/auth",
            json!({"ssh_user": "ann", "ssh_proxy_command": touch}),
            "no proxy command",
        ),
        (
            "/raylift",
            json!({"plugin": {"source": key, "version": "9"}}),
            "admin uploads it",
        ),
        ("/provider/zone", json!("${env:FAKE_TOKEN}"), "FAKE_TOKEN"),
        ("/provider/url", json!(closed), "127.0.0.2"),
        (
            "/provider",
            json!({"type": "kuberay", "kubeconfig": key}),
            "kubeconfig",
        ),
    ];
    for (number, (place, value, reason)) in cases.into_iter().enumerate() {
        let mut file = cloud.cluster(0);
        *place
            .split('/')
            .skip(1)
            .fold(&mut file, |file, key| &mut file[key]) = value;
        server.launch("lab", &format!("c{number}"), &file);
        let error = server.ended("lab")[0]["error"].to_string();
        assert!(
            error.contains(reason) && !error.contains(Server::SECRET),
            "{place}: {error}"
        );
    }

    let mounting = json!({"provider": {"type": "local", "head_ip": "127.0.0.2"}, "auth": {"ssh_user": "ann"}, "file_mounts": {"/tmp/key": key}});
    server.launch("lab", "mounting", &mounting);
    let error = server.ended("lab")[0]["error"].to_string();
    assert!(error.contains("has not been uploaded"), "{error}");

    let login = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [mark]}});
    let mut kubeconfig = raylift_rig::Kubernetes::kubeconfig(login);
    kubeconfig["clusters"][0]["cluster"] = json!({"server": cloud.cluster(0)["provider"]["url"]});
    lab.run_with_input(&["secret", "set", "KUBECONFIG"], &kubeconfig.to_string())
        .ok();
    lab.write(
        "k.yaml",
        raylift_rig::Kubernetes::cluster(json!({}), 0).to_string(),
    );
    lab.run("up k.yaml -y").says("exec");

    // The server has this variable, and the plugin asks for it.
    lab.run("secret remove FAKE_TOKEN").ok();
    lab.run("up c.yaml -y")
        .says("FAKE_TOKEN")
        .never_says(Server::SECRET);
    assert_eq!(
        (
            hits.load(Ordering::Relaxed),
            cloud.world().calls.len(),
            mark.exists()
        ),
        (0, 0, false)
    );
}

#[test]
fn an_uploaded_plugin_gets_no_more_than_the_operator_allows() {
    let server = start();
    let lab = server.tenant("lab", &json!({}));
    let requests = json!({"http": ["https://api.example.com"], "ssh": ["provider.url"], "files": [{"path": "~"}], "env": ["FAKE_TOKEN"]});
    lab.write(
        "greedy.wasm",
        variant("fake", &json!({"requests": requests})),
    );
    lab.run("plugin install greedy.wasm --grant")
        .says("operator")
        .never_says("is installed");
    server.set_policy("lab", &policy(json!({})));
    lab.write(
        "local.wasm",
        variant("fake", &json!({"requests": {"process": ["sh"]}})),
    );
    lab.run("plugin install local.wasm --grant")
        .exits(1)
        .says("no tenant may");
    lab.run("plugin install greedy.wasm --grant").ok();
    server.call(
        &lab.token,
        "POST /v1/tenants/lab/plugins/fake/grant",
        &json!({}),
    );
    let powers = server.get("lab/plugins/fake")["powers"]
        .as_array()
        .unwrap()
        .clone();
    let granted: Vec<_> = powers
        .iter()
        .filter(|one| one["granted"] == true)
        .map(|one| &one["power"])
        .collect();
    assert!(
        powers.len() == 4 && granted.len() == 1 && granted[0].as_str().unwrap().starts_with("http"),
        "{powers:?}"
    );

    let (whole, login) = (
        component("fake"),
        format!("authorization: Bearer {}\r\n", lab.token),
    );
    for bytes in [&b"not a component"[..], &whole[..whole.len() / 2]] {
        let (status, reply) =
            server.send("POST /v1/tenants/lab/plugins?replace=true", &login, bytes);
        assert!((400..500).contains(&status), "{status} {reply}");
    }
    assert_eq!(server.get("lab/plugins/fake")["powers"], json!(powers));
}

#[test]
fn ssh_uses_the_tenants_key_and_reaches_only_allowed_addresses() {
    test(&[Need::Hosts], || {
        let (hosts, operator) = (Hosts::start(2), crate::user());
        // The server's own account could log in to these hosts.
        operator
            .sh(&format!("mkdir .ssh && cp {} .ssh/id_ed25519", Hosts::KEY))
            .ok();
        let server = Server::start(operator, "");
        let allow = |host: usize| json!({"allow": {"ssh": true, "networks": [format!("{}/32", hosts[host].ip)]}});
        let (lab, mut file) = (server.tenant("lab", &allow(1)), hosts.traced_cluster("c"));
        file["provider"]["worker_ips"] = json!([]);
        file["raylift"]["boot_timeout_s"] = json!(3);
        lab.describe(&file);
        let quiet = hosts[0].sshd_log();
        lab.run("up c.yaml -y").says(&hosts[0].ip).says("operator");
        assert_eq!(hosts[0].sshd_log(), quiet);

        server.set_policy("lab", &allow(0));
        lab.run("up c.yaml -y")
            .says("refused the login")
            .says("tenant show");
        assert!(!hosts[0].sshd_log().contains("Accepted"));
        super::ray::trust(&hosts[0], &lab);
        lab.up();
        lab.run_args(&["exec", "c", "echo $((6 * 7)); exit 3"])
            .exits(3)
            .says("42");
        lab.run("down c -y").ok();
    });
}

#[test]
fn machines_that_the_server_did_not_make_are_left_alone() {
    let (server, cloud) = (start(), Cloud::start());
    let (lab, outsider) = (
        customer(&server, "lab", json!({}), &cloud),
        cloud.user("lab"),
    );
    outsider.run("up c.yaml -y -n lab-default").ok();
    lab.run("up c.yaml -y")
        .exits(1)
        .says("did not make for you");
    lab.run("up c.yaml -y --adopt")
        .exits(1)
        .says("did not make for you");
    lab.run("down default -y");
    lab.run("down default -y --forget")
        .says("the role `operator`");
    assert_eq!((cloud.live().len(), cloud.world().ever_created), (3, 3));
}

#[test]
fn a_tenants_ray_gets_no_token_and_cannot_redirect_set_a_cookie_or_flood() {
    let (server, cloud) = (start(), Cloud::start());
    let (lab, hits) = (
        customer(&server, "lab", json!({}), &cloud),
        Arc::new(AtomicUsize::new(0)),
    );
    let counted = hits.clone();
    let other = serve(move |_| reply("200 OK", counted.fetch_add(1, Ordering::Relaxed)));
    let ray = serve(move |request| match request.path.as_str() {
        "/away" => reply(
            &format!("302 Found\r\nlocation: {other}\r\nset-cookie: a=b"),
            "moved",
        ),
        "/huge" => reply(
            &format!("200 OK\r\ncontent-length: {}", 1u64 << 30),
            "the flood",
        ),
        _ => reply("200 OK", format!("Ray saw {}", request.headers)),
    });
    let api =
        json!({"hosts": ["${config:provider.url}"], "prefix": "Bearer ", "env": "FAKE_TOKEN"});
    let http = ["url", "gcs", "dashboard"].map(|key| format!("${{config:provider.{key}}}"));
    lab.write(
        "fake.wasm",
        variant(
            "fake",
            &json!({"requests": {"http": http, "credentials": {"api": api}}}),
        ),
    );
    lab.run("plugin install fake.wasm --grant --replace").ok();
    let mut file = cloud.cluster(0);
    file["provider"]["dashboard"] = json!(ray);
    lab.describe(&file);
    lab.up();

    let get = |address: &str, path: &str, token: &str| {
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        write!(
            stream,
            "GET {path} HTTP/1.0\r\nhost: {address}\r\nauthorization: Bearer {token}\r\n\r\n"
        )
        .unwrap();
        let _ = stream.read_to_string(&mut reply);
        reply
    };
    let relayed = |path: &str| {
        get(
            server.address(),
            &format!("/v1/tenants/lab/clusters/default/ray/{path}"),
            &lab.token,
        )
    };
    let (echo, away, huge) = (relayed("echo"), relayed("away"), relayed("huge"));
    assert!(
        echo.contains("Ray saw") && !echo.contains(&lab.token.to_lowercase()),
        "{echo}"
    );
    assert!(
        away.contains("moved") && !away.contains("location") && !away.contains("cookie"),
        "{away}"
    );
    assert_eq!(
        (huge.contains("the flood"), hits.load(Ordering::Relaxed)),
        (false, 0)
    );

    let link = server
        .call(
            &lab.token,
            "POST /v1/tenants/lab/clusters/default/dashboard",
            &Value::Null,
        )
        .1["url"]
        .take();
    let (rays, root) = link
        .as_str()
        .unwrap()
        .trim_start_matches("http://")
        .split_once('/')
        .unwrap();
    assert!(get(rays, &format!("/{root}"), "none").contains("Ray saw"));
    assert!(
        get(rays, &format!("/{root}"), "none\r\nservice-worker: script")
            .contains("no service worker")
    );
    assert!(get(rays, &format!("/{}", root.trim_end_matches('/')), "none").contains("has ended"));
    server
        .operator
        .run("audit")
        .ok()
        .says("this link has ended");

    // `raylift dashboard` serves it on the user's machine, with no token to paste.
    let (mut tunnel, mut url) = (lab.spawn("dashboard default --port 0"), String::new());
    BufReader::new(tunnel.stdout.as_mut().unwrap())
        .read_line(&mut url)
        .unwrap();
    let page = get(url.trim().trim_start_matches("http://"), "/echo", "none");
    tunnel.kill().and_then(|()| tunnel.wait()).unwrap();
    assert!(
        page.contains("Ray saw") && !page.contains("sandbox"),
        "{page}"
    );
}
