//! The `raylift` binary, from the outside.

mod anyscale;
mod aws;
mod cli;
mod controller;
mod daily;
mod describe;
mod docker;
mod fake;
mod gcp;
mod golden;
mod guides;
mod jobs;
mod kubernetes;
mod lifecycle;
mod localhost;
mod oracles;
mod plugins;
mod private;
mod providers;
mod python;
mod reference;
mod releases;
mod runs;
mod safety;
mod sandbox;
mod scaling;
mod server;
mod shipping;
mod slurm;
mod spark;
mod ssh;
mod ssh_clouds;
mod ssh_commands;
mod ssh_logins;
mod ssh_ray;
mod transfers;

use std::path::Path;
use std::sync::OnceLock;

use raylift_rig::{User, checkout};

fn user() -> User {
    User::new(env!("CARGO_BIN_EXE_raylift"))
}

/// Someone whose `ray` does nothing, so that `localhost` installs none.
fn user_without_ray() -> User {
    let mut user = user();
    user.sh("mkdir bin && touch bin/ray && chmod +x bin/ray")
        .ok();
    user.variables[0].1 = format!("{}:{}", user.path("bin").display(), user.variables[0].1);
    user
}

/// The test plugin `fake` or `hostile`.
fn component(name: &str) -> Vec<u8> {
    static BUILT: OnceLock<Vec<Vec<u8>>> = OnceLock::new();
    let build = || {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("plugins");
        raylift_pack::build(
            &checkout(),
            &["raylift-test-fake", "raylift-test-hostile"],
            &target,
        )
        .unwrap()
    };
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.wasm"));
    // Inside namespaces there is no network for cargo, so the test's outer run has built it.
    if !raylift_rig::is_isolated() {
        BUILT.get_or_init(|| {
            let built = build();
            std::fs::create_dir_all(kept.parent().unwrap()).unwrap();
            ["fake.wasm", "hostile.wasm"]
                .iter()
                .zip(&built)
                .for_each(|(file, bytes)| {
                    std::fs::write(kept.with_file_name(file), bytes).unwrap()
                });
            built
        });
    }
    std::fs::read(kept).unwrap()
}

/// Writes text over each place where a component has other text that is no shorter.
#[track_caller]
fn overwrite(component: &mut [u8], old: &str, new: &str) {
    let places: Vec<_> = (0..component.len())
        .filter(|at| component[*at..].starts_with(old.as_bytes()))
        .collect();
    assert!(!places.is_empty() && old.len() >= new.len(), "{old}");
    let new = format!("{new:0$}", old.len());
    places
        .into_iter()
        .for_each(|at| component[at..at + old.len()].copy_from_slice(new.as_bytes()));
}

/// A test plugin whose manifest has these keys in place of its own.
fn variant(name: &str, keys: &serde_json::Value) -> Vec<u8> {
    let own = std::fs::read(checkout().join(format!("tests/plugins/{name}/plugin.yaml"))).unwrap();
    let mut manifest = keys.clone();
    for (key, value) in raylift_core::yaml::documents(&own).unwrap()[0]
        .as_object()
        .unwrap()
    {
        manifest
            .as_object_mut()
            .unwrap()
            .entry(key)
            .or_insert(value.clone());
    }
    let mut bytes = component(name);
    overwrite(&mut bytes, "raylift:manifest", "raylift:replaced");
    raylift_pack::add_section(
        &mut bytes,
        "raylift:manifest",
        manifest.to_string().as_bytes(),
    );
    bytes
}

/// Returns the user a test plugin, as `edit` leaves it, and these settings.
fn install(user: &User, name: &str, settings: &str, edit: impl Fn(&mut Vec<u8>)) {
    let mut component = component(name);
    edit(&mut component);
    user.write(&format!("raylift/data/plugins/{name}.wasm"), component);
    user.write("raylift/config/settings.yaml", settings);
}

impl fake::Cloud {
    /// Someone with the plugin, an account, and a file for two workers.
    fn user(&self, account: &str) -> User {
        let mut user = user();
        install(&user, "fake", &self.settings(), |_| {});
        user.variables
            .push(("FAKE_TOKEN".into(), format!("token-of-{account}")));
        user.describe(&self.cluster(2));
        user
    }
}

/// A text file of the checkout.
fn source(path: &str) -> String {
    std::fs::read_to_string(checkout().join(path)).unwrap()
}

fn example(name: &str) -> Vec<u8> {
    std::fs::read(checkout().join("examples").join(name)).unwrap()
}
