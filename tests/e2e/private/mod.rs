//! Living with a private provider: its versions, its logins, and finding its faults.

mod debugging;
mod logins;
mod template;
mod versions;

use raylift_rig::User;
use serde_json::{Value, json};

use crate::fake::Cloud;

/// Installs the `fake` plugin with these keys in its manifest.
fn install(user: &User, keys: Value, edit: impl Fn(&mut [u8])) -> raylift_rig::Outcome {
    let mut component = crate::variant("fake", &keys);
    edit(&mut component);
    user.write("f.wasm", component);
    user.run("plugin install f.wasm --grant --replace").ok()
}

/// A file for a head and one worker, which gives the token.
fn cluster(cloud: &Cloud) -> Value {
    let mut cluster = cloud.cluster(1);
    (cluster["cluster_name"], cluster["provider"]["token"]) = (json!("c"), json!("token-of-ann"));
    cluster
}
