//! Who may use each route.

use raylift_rig::until;
use serde_json::{Value, json};

use super::{customer, policy, start};
use crate::fake::Cloud;

const ROLES: [&str; 4] = ["viewer", "member", "admin", "operator"];

/// A body that the route would accept.
fn body_for(id: &str, cloud: &Cloud) -> Value {
    match id {
        "cluster.up" => json!({"file": {"text": cloud.cluster(5).to_string()}}),
        "cluster.validate" => json!({"text": cloud.cluster(1).to_string()}),
        "cluster.exec" => json!({"command": "true"}),
        "cluster.request_resources" => json!({"bundles": [{"resources": {"CPU": 1}, "count": 1}]}),
        "run.start" => json!({
            "clusters": [{"name": "batch", "file": {"text": cloud.cluster(0).to_string()}}],
            "job": {"entrypoint": "true"},
        }),
        "secret.set" => json!({"value": "overwritten"}),
        "token.create" => json!({"name": "intruder", "role": "admin"}),
        "operator.create" => json!({"name": "intruder", "role": "operator"}),
        "my_token.create" => json!({"name": "intruder", "role": "viewer"}),
        "user.set" => json!({"role": "admin"}),
        "user.admit" => json!({"role": "operator"}),
        "session.approve" => json!({"code": "0000"}),
        "operation.answer" => json!({"yes": true}),
        _ => json!({}),
    }
}

/// The document is made from the route table, so a new route is tried with no change here.
#[test]
fn no_route_lets_any_role_read_or_change_another_tenants_things() {
    let (server, cloud) = (start(), Cloud::start());
    let blue = customer(&server, "blue", json!({}), &cloud);
    server.tenant("red", &policy(json!({})));
    blue.write("data/notes", "only for blue");
    let mut file = cloud.cluster(1);
    file["provider"]["zone"] = json!("blues-zone");
    blue.describe(&file);
    blue.up();
    blue.run("user set colleague --role member").ok();
    let mut batch = cloud.cluster_for_jobs(0);
    batch["cluster_name"] = json!("batch");
    blue.write("batch.yaml", batch.to_string());
    blue.run("run batch.yaml -y -- exit 0").ok();
    let digest = blue
        .sh("tar -cf data.tar data && sha256sum data.tar")
        .ok()
        .stdout[..64]
        .to_owned();
    let (archive, login) = (
        std::fs::read(blue.path("data.tar")).unwrap(),
        format!("authorization: Bearer {}\r\n", blue.token),
    );
    assert_eq!(
        server
            .send(
                &format!("PUT /v1/tenants/blue/uploads/sha256:{digest}"),
                &login,
                &archive
            )
            .0,
        200
    );

    let first_id = |what: &str| {
        server.get(&format!("blue/{what}"))["items"][0]["id"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let things = [
        ("{cluster}", "default".to_owned()),
        ("{plugin}", "fake".into()),
        ("{secret}", "FAKE_TOKEN".into()),
        ("{digest}", format!("sha256:{digest}")),
        ("{token}", first_id("tokens")),
        ("{operation}", first_id("operations")),
        ("{run}", first_id("runs")),
        ("{user}", "colleague".into()),
        ("{node}", "w-1".into()),
        ("{job}", "raysubmit_1".into()),
        ("{path}", "api/jobs/".into()),
    ];
    // Each role is tried as a service account, and then as a user.
    let tokens = ["red", "blue"].map(|tenant| {
        let of_user = |role: &&str| {
            let (name, flags) = (
                format!("{role}@{tenant}.test"),
                format!("--role {role} --tenant {tenant}"),
            );
            server
                .operator
                .run(&format!("user set {name} {flags}"))
                .ok();
            server
                .operator
                .run(&format!("token create own --user {name} {flags}"))
                .ok()
                .stdout
                .trim()
                .to_owned()
        };
        let of_services = ROLES[..3].iter().map(|role| server.new_token(tenant, role));
        of_services
            .chain(ROLES[..3].iter().map(of_user))
            .collect::<Vec<_>>()
    });
    let blues = || {
        (
            [
                "",
                "/clusters",
                "/plugins",
                "/secrets",
                "/tokens",
                "/operations",
                "/runs",
                "/users",
            ]
            .map(|what| server.get(&format!("blue{what}"))),
            cloud.live(),
        )
    };
    let before = blues();

    let document = server.call("", "GET /v1/openapi.json", &Value::Null).1;
    let mut tried = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, route) in methods.as_object().unwrap() {
            let path = things.iter().fold(path.clone(), |path, (name, value)| {
                path.replace(name, value)
            });
            let line = |tenant: &str| {
                format!(
                    "{} {}",
                    method.to_uppercase(),
                    path.replace("{tenant}", tenant)
                )
            };
            assert!(
                !line("blue").contains('{'),
                "nothing of blue's fills {path}"
            );
            let id = route["operationId"].as_str().unwrap();
            let body = if method == "get" {
                Value::Null
            } else {
                body_for(id, &cloud)
            };
            let send = |token: &str, tenant: &str| server.call(token, &line(tenant), &body);
            let Some(least) = ROLES.iter().position(|role| route["x-least-role"] == *role) else {
                assert!(
                    ["server.health", "server.metrics", "server.openapi"].contains(&id)
                        || id.starts_with("sign_in."),
                    "{id} needs no token"
                );
                assert!(!send("", "").1.to_string().contains("blue"), "{id}");
                continue;
            };
            assert_eq!(send("raylift_guessed", "blue").0, 401, "{id}");
            for (role, (reds, blues)) in (0..3).cycle().zip(tokens[0].iter().zip(&tokens[1])) {
                if path.contains("{tenant}") {
                    assert_eq!(
                        send(reds, "blue").0,
                        403,
                        "{id} as another tenant's {}",
                        ROLES[role]
                    );
                }
                if role < least {
                    assert_eq!(send(blues, "blue").0, 403, "{id} as {}", ROLES[role]);
                }
                // Blue's names and ids lead to nothing under red's own path.
                let (status, reply) = send(reds, "red");
                assert!(
                    status < 500 && (status == 403) == (role < least),
                    "{id} as {}: {status} {reply}",
                    ROLES[role]
                );
                if id != "audit.list" {
                    assert!(!reply.to_string().contains("blue"), "{id}: {reply}");
                    assert!(
                        method != "get" || path.matches('/').count() < 5 || status >= 400,
                        "{id}: {reply}"
                    );
                }
                tried += 1;
            }
        }
    }
    server.ended("red");
    assert!(tried > 360, "only {tried} pairs of a route and a role");
    assert_eq!(blues(), before);
    assert!(
        !server
            .get("blue/audit?limit=1000")
            .to_string()
            .contains("of-red")
    );
    assert_eq!(blue.up(), "", "its secret and its plugin are as they were");
}

#[test]
fn a_token_ends_when_it_expires_or_is_revoked_and_makes_none_above_itself() {
    let server = start();
    let lab = server.tenant("lab", &json!({}));
    let me =
        |made: &Value| server.call(made["secret"].as_str().unwrap(), "GET /v1/me", &Value::Null);
    let (brief, lasting) = (
        lab.run("token create ci --lifetime 1s --json").ok().json(),
        lab.run("token create ann --json").ok().json(),
    );
    until("it has expired", || me(&brief).0 == 401);
    assert!(me(&brief).1.to_string().contains("expired"));
    assert_eq!(me(&lasting).1["role"], "member");
    lab.run(&format!("token revoke {}", lasting["id"].as_str().unwrap()))
        .ok();
    assert_eq!(me(&lasting).0, 401);
    for path in ["/v1/tokens", "/v1/tenants/lab/tokens"] {
        let (status, _) = server.call(
            &lab.token,
            &format!("POST {path}"),
            &json!({"name": "up", "role": "operator"}),
        );
        assert!((400..500).contains(&status), "{path}");
    }
}
