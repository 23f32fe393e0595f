//! Running a server: kills, backups, TLS and bad requests.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::TcpStream;

use raylift_rig::{Need, Outcome, test, until};
use serde_json::{Value, json};

use super::{Server, customer, start};
use crate::fake::Cloud;

#[test]
fn fifty_launches_finish_after_a_kill_with_no_machine_twice() {
    let (mut server, cloud) = (start(), Cloud::start());
    customer(&server, "lab", json!({}), &cloud);
    let launch_all = |server: &Server| {
        (0..50)
            .map(|n| server.launch("lab", &format!("c{n}"), &cloud.cluster(1)))
            .collect::<Vec<_>>()
    };
    cloud.world().new_state = Some("pending");
    let ids = launch_all(&server);
    until("some have machines", || cloud.world().ever_created >= 20);
    server.end("KILL");
    let mut world = cloud.world();
    world.new_state = None;
    world
        .machines
        .iter_mut()
        .for_each(|machine| machine.state = None);
    drop(world);

    server.start_again("");
    assert_eq!(
        launch_all(&server),
        ids,
        "a client that asks again gets the same operations"
    );
    let ended = server.ended("lab");
    assert!(
        ended.len() == 50 && ended.iter().all(|operation| operation["state"] == "done"),
        "{ended:?}"
    );
    let slots: HashSet<_> = cloud
        .world()
        .machines
        .iter()
        .map(|one| {
            format!(
                "{} {}",
                one.unit["tags"]["ray-cluster-name"],
                one.node_type()
            )
        })
        .collect();
    assert_eq!(
        (
            slots.len(),
            cloud.world().ever_created,
            &server.get("lab")["usage"]["nodes"]
        ),
        (100, 100, &json!(100))
    );
    for number in 0..50 {
        assert_eq!(
            server
                .call(
                    &server.token(),
                    &format!("POST /v1/tenants/lab/clusters/c{number}/down"),
                    &json!({})
                )
                .0,
            202
        );
    }
    server.ended("lab");
    assert_eq!(
        (cloud.live().len(), &server.get("lab")["usage"]["nodes"]),
        (0, &json!(0))
    );
}

#[test]
fn an_operation_that_outlasts_ten_restarts_is_given_up() {
    let (mut server, cloud) = (start(), Cloud::start());
    customer(&server, "lab", json!({}), &cloud);
    cloud.world().new_state = Some("pending");
    let path = format!(
        "lab/operations/{}",
        server.launch("lab", "c", &cloud.cluster(0))
    );
    until("it has a machine", || cloud.world().ever_created == 1);
    for _ in 0..=10 {
        assert_eq!(server.get(&path)["ended"], Value::Null);
        server.end("KILL");
        server.start_again("");
    }
    assert!(
        server.ended("lab")[0]["error"]
            .to_string()
            .contains("restarted 11 times")
    );
    assert_eq!(cloud.world().ever_created, 1);
}

#[test]
fn a_tenants_unfinished_requests_hold_up_no_other() {
    // It takes half of the descriptors that many users have.
    test(&[Need::Full], || {
        let server = start();
        let [lab, other] =
            ["lab", "other"].map(|name| server.tenant(name, &super::policy(json!({}))).token);
        let begin = |_| {
            let mut stream = TcpStream::connect(server.address()).unwrap();
            let headers =
                format!("host: x\r\nauthorization: Bearer {lab}\r\ncontent-length: 4000000");
            // What has arrived earns it a little more time.
            let request = format!(
                "POST /v1/tenants/lab/validate HTTP/1.1\r\n{headers}\r\n\r\n{:65535}",
                ""
            );
            stream.write_all(request.as_bytes()).unwrap();
            stream
        };
        let ask = |token: &str| server.call(token, "GET /v1/me", &Value::Null);
        let begun: Vec<_> = (0..520).map(begin).collect();
        until("it is refused", || {
            ask(&lab).1.to_string().contains("512 requests under way")
        });
        assert_eq!(ask(&other).0, 200);
        drop(begun);
        until("it is served again", || ask(&lab).0 == 200);
    });
}

#[test]
fn a_backup_of_a_running_server_opens_only_with_its_key() {
    let (mut server, cloud) = (start(), Cloud::start());
    let lab = customer(&server, "lab", json!({}), &cloud);
    lab.up();
    server.operator.run("backup saved.tar.gz").ok();
    assert_eq!(server.send("GET /healthz", "", b"").0, 200);
    assert!(
        server
            .send("GET /metrics", "", b"")
            .1
            .contains("route=\"server.backup\"")
    );
    assert_eq!(server.end("TERM"), Some(0));
    assert!(
        server
            .log()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok()),
        "{}",
        server.log()
    );

    let token = server.token();

    server
        .operator
        .run("serve --directory server --listen 127.0.0.1:0 --restore saved.tar.gz")
        .exits(1)
        .says("not empty");
    server
        .operator
        .run("serve --directory keyless --listen 127.0.0.1:0 --restore saved.tar.gz")
        .exits(2)
        .says("key");
    server
        .operator
        .sh("mv server lost && mkdir -m 700 server && printf %064d 0 >server/key")
        .ok();
    server
        .operator
        .run("serve --directory server --listen 127.0.0.1:0 --restore saved.tar.gz")
        .says("the server's key does not open it");
    server.operator.sh("cp -p lost/key server").ok();
    server.start_again("--restore saved.tar.gz");
    let secrets = format!("-e token-of-lab -e {token} -e \"$(cat server/key)\"");
    server
        .operator
        .sh(&format!(
            "grep -raF {secrets} server/server.db server/tenants"
        ))
        .exits(1);
    assert_eq!((lab.up(), cloud.world().ever_created), (String::new(), 3));
    lab.run("down default -y").ok();
    lab.run("audit").ok().says("plugin.install");

    server.end("TERM");
    server.start_again("--new-operator-token");
    let statuses =
        [token, server.token()].map(|token| server.call(&token, "GET /v1/me", &Value::Null).0);
    assert_eq!(statuses, [401, 200]);
}

#[test]
fn beyond_loopback_it_takes_tls() {
    test(&[Need::Namespaces, Need::Program("openssl")], || {
        let operator = crate::user();
        operator
            .run("serve --listen 0.0.0.0:8470")
            .exits(2)
            .says("in the clear");
        let request =
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key";
        operator.sh(&format!("{request} -subj /CN=ca -keyout ca.key -out ca.pem && {request} -subj /CN=server {leaf} -keyout tls.key -out tls.pem")).ok();
        operator.write(
            "system.yaml",
            json!({"ca_bundle": operator.path("ca.pem")}).to_string(),
        );
        let server = Server::start(operator, "--tls-cert tls.pem --tls-key tls.key");
        assert_eq!(server.url, "https://127.0.0.1:8470");
        crate::user()
            .run_with_input(&["login", &server.url], &server.token())
            .says("certificate")
            .never_says("logged in");
    });
}

#[test]
fn oversized_and_slow_requests_are_refused() {
    let server = start();
    let login = format!(
        "authorization: Bearer {}\r\n",
        server.tenant("lab", &json!({})).token
    );
    let line = "POST /v1/tenants/lab/validate";
    let begun = [
        format!("{line} HTTP/1.1\r\nhost: x\r\n"),
        format!("{line} HTTP/1.1\r\n{login}content-length: 99\r\n\r\n{{"),
    ];
    let slow = begun.map(|start| {
        let mut stream = TcpStream::connect(server.address()).unwrap();
        stream.write_all(start.as_bytes()).unwrap();
        stream
            .set_read_timeout(Some(std::time::Duration::from_secs(120)))
            .unwrap();
        stream
    });
    assert_eq!(server.send(line, &login, &vec![b' '; (4 << 20) + 1]).0, 413);
    assert_eq!(
        server
            .send(
                line,
                &format!("{login}padding: {}\r\n", "x".repeat(200 << 10)),
                b""
            )
            .0,
        431
    );
    assert_eq!(
        server.send(line, &login, "[".repeat(100_000).as_bytes()).0,
        400
    );
    let replies = slow.map(|mut stream| {
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply
    });
    assert!(
        replies[0].is_empty() && replies[1].starts_with("HTTP/1.1 408"),
        "{replies:?}"
    );
}

#[test]
fn a_client_that_reads_nothing_loses_its_connection() {
    test(&[Need::Full], || {
        let server = start();
        let mut stream = TcpStream::connect(server.address()).unwrap();
        stream
            .set_write_timeout(Some(std::time::Duration::from_millis(200)))
            .unwrap();
        let requests = "GET /v1/openapi.json HTTP/1.1\r\nhost: x\r\n\r\n".repeat(100);
        until("it is dropped", || {
            stream
                .write_all(requests.as_bytes())
                .is_err_and(|error| error.kind() != std::io::ErrorKind::WouldBlock)
        });
    });
}

#[test]
fn schemathesis_finds_no_server_error() {
    const VENV: &str = "RAYLIFT_TEST_SCHEMATHESIS";
    crate::component("fake");
    test(
        &[Need::Full, Need::Namespaces, Need::Variable(VENV)],
        || {
            let (server, cloud) = (start(), Cloud::start());
            let lab = customer(&server, "lab", json!({}), &cloud);
            lab.up();
            // With names that exist, requests get past the first look-up.
            let known = "[parameters]\n\"path.tenant\" = \"lab\"\n\"path.cluster\" = \"default\"\n\"path.plugin\" = \"fake\"\n";
            for (settings, token) in [(known, lab.token.clone()), ("", server.token())] {
                lab.write("schemathesis.toml", settings);
                let mut command =
                    lab.program(format!("{}/bin/schemathesis", std::env::var(VENV).unwrap()));
                command.args([
                    "run",
                    &format!("{}/v1/openapi.json", server.url),
                    "--header",
                    &format!("Authorization: Bearer {token}"),
                ]);
                // Revoking its own token would leave the rest untried.
                let flags = "--checks not_a_server_error --seed 1 --max-examples 20 --phases examples,coverage,fuzzing --suppress-health-check all --exclude-operation-id-regex (token|operator).revoke";
                Outcome::of(command.args(flags.split(' ')))
                    .ok()
                    .says("passed");
            }
            assert!(!server.log().contains("\"ERROR\""));
        },
    );
}
