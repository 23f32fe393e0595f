//! `raylift serve`, from the command line and over HTTP.

mod browser;
mod confinement;
mod isolation;
mod limits;
mod nodes;
mod operate;
mod people;
mod platforms;
mod ray;
mod safety;
mod using;

use raylift_rig::{Server, Tenant, User};
use serde_json::{Value, json};

use crate::fake::Cloud;

fn start() -> Server {
    Server::start(crate::user(), "--listen 127.0.0.1:0")
}

fn policy(limits: Value) -> Value {
    let mut policy =
        json!({"allow": {"networks": ["127.0.0.1/32"], "plugins": true}, "limits": limits});
    policy["limits"]
        .as_object_mut()
        .unwrap()
        .entry("requests_per_second")
        .or_insert(json!(10_000));
    policy
}

/// A tenant that has uploaded the fake plugin, and has an account and a file for two workers.
fn customer(server: &Server, name: &str, limits: Value, cloud: &Cloud) -> Tenant {
    let tenant = server.tenant(name, &policy(limits));
    enrol(&tenant, name, cloud);
    tenant
}

fn enrol(tenant: &User, name: &str, cloud: &Cloud) {
    tenant.write("fake.wasm", crate::component("fake"));
    tenant.run("plugin install fake.wasm --grant").ok();
    tenant
        .run_with_input(
            &["secret", "set", "FAKE_TOKEN"],
            &format!("token-of-{name}"),
        )
        .ok();
    let url = cloud.cluster(0)["provider"]["url"].take();
    tenant
        .run(&format!(
            "plugin grant fake credential:api={}",
            url.as_str().unwrap()
        ))
        .ok();
    tenant.describe(&cloud.cluster(2));
}
