//! What is not as it should be is refused, and changes nothing.

use serde_json::json;

use super::{Organisation, with_registry};
use crate::fake::{reply, serve};

#[test]
fn a_bad_plugin_leaves_what_was_installed() {
    with_registry(|| {
        let organisation = Organisation::new();
        let (publisher, user) = (&organisation.publisher, organisation.colleague());
        let first = organisation.publish("1.0.0");
        user.run("plugin install fake").ok();
        let kept = || {
            user.sh("find raylift/data raylift/config -type f | sort | xargs sha256sum")
                .ok()
                .stdout
        };
        let before = kept();
        let refused = |source: &str, why: &str| {
            user.run(&format!("plugin install {source} --grant --replace"))
                .exits(1)
                .says(why);
            assert_eq!(kept(), before, "{source}");
        };
        // Someone who can write to the registry, and whom no settings hold back.
        let intruder = crate::user();
        organisation.registry.log_in(&intruder);
        let plant = |tag: &str, bytes: &[u8]| {
            intruder.write("f.wasm", bytes);
            intruder
                .run(&format!(
                    "plugin push f.wasm oci://127.0.0.1:5000/tools/fake:{tag} --replace"
                ))
                .ok();
        };
        let signed = || std::fs::read(publisher.path("f.wasm")).unwrap();
        let old = signed();

        let digest = organisation.publish("1.1.0");
        refused(
            &format!("fake@1.1 --digest {first}"),
            "its version is 1.0.0",
        );
        let file = publisher.path("f.wasm").display().to_string();
        refused(
            &format!("{file} --digest {first}"),
            &format!("its digest is {digest}, and should be {first}"),
        );
        let (good, blob) = (signed(), organisation.registry.blob(&digest));
        let mut changed = good.clone();
        crate::overwrite(&mut changed, "FAKE_TOKEN", "AWS_SECRET");
        for bytes in [&changed[..], &good[..good.len() / 2]] {
            std::fs::write(&blob, bytes).unwrap();
            refused("fake", &format!("in place of {digest}"));
        }

        let mut longer = good.clone();
        raylift_pack::add_section(&mut longer, "more", b"");
        let module = b"\0asm\x01\0\0\0";
        for (bytes, why) in [
            (&changed[..], "it has changed since it was signed"),
            (&longer, "added to it after it was signed"),
            (&good[..good.len() - 9], "it is damaged"),
            (module, "not a WebAssembly component"),
            (b"<html>Log in</html>", "not a WebAssembly component"),
        ] {
            user.write("bad.wasm", bytes);
            refused("bad.wasm", why);
        }

        plant(
            "1.2.0",
            &crate::variant("fake", &json!({"version": "1.2.0"})),
        );
        refused(
            "fake",
            "it is not signed, and the settings require one of `SHA256:",
        );
        organisation.sign("1.2.0", "other");
        publisher
            .run("plugin push f.wasm")
            .exits(1)
            .says("signed only by");
        plant("1.2.0", &signed());
        user.write(
            "raylift/config/settings.yaml",
            json!({"signing_keys": [publisher.sh("cat other.pub").stdout]}).to_string(),
        );
        user.run("plugin update").exits(1).says("signed only by");
        user.sh("rm raylift/config/settings.yaml").ok();
        refused("fake", "it is signed only by `SHA256:");
        // raylift itself pushes no plugin under another version's tag.
        plant("old", &old);
        intruder
            .run("plugin push f.wasm oci://127.0.0.1:5000/tools/fake:1.2.0 --replace")
            .exits(2)
            .says("cannot be `1.2.0`");
        let tags = "cd registry/docker/registry/v2/repositories/tools/fake/_manifests/tags";
        organisation
            .registry
            .keeper
            .sh(&format!("{tags} && cp old/current/link 1.2.0/current"))
            .ok();
        refused("fake", "its version is 1.0.0, and not `1.2.0`");
        organisation.sign("1.2.0", "key");
        publisher
            .run("plugin push f.wasm")
            .exits(1)
            .says("--replace");

        let cut = serve(move |request| match request.path.rsplit('/').nth(1) {
            Some("manifests") => reply(
                "200 OK",
                json!({"layers": [{"mediaType": "application/wasm", "digest": digest}]}),
            ),
            Some("blobs") => Some((
                format!("200 OK\r\ncontent-length: {}", good.len()),
                good[..1000].to_vec(),
            )),
            _ => reply("200 OK", "{}"),
        });
        refused(
            &format!("{}/fake:1.1.0", cut.replace("http", "oci")),
            "the download broke off",
        );
        user.run("plugin install http://127.0.0.1:5000/f.wasm")
            .exits(2)
            .says("not `http://`");
    });
}

#[test]
fn the_policy_also_holds_for_a_file_that_was_copied_in_or_installed_before() {
    with_registry(|| {
        let (organisation, user) = (Organisation::new(), crate::user());
        user.describe(&json!({"provider": {"type": "fake", "url": "", "gcs": "", "zone": "a"}}));
        user.write("raylift/data/plugins/fake.wasm", crate::component("fake"));
        user.run("validate c.yaml").ok();
        organisation.enrol(&user);
        user.run("validate c.yaml")
            .exits(1)
            .says("it is not signed");
        user.run("plugin inspect fake --timings")
            .exits(1)
            .says("it is not signed");
        user.sh("RAYLIFT_SYSTEM_SETTINGS=sistem.yaml raylift validate c.yaml")
            .exits(2)
            .says("does not exist");
        user.write("c.yaml", crate::example("localhost.yaml"));
        user.run("validate c.yaml").ok();

        user.write(
            "system.yaml",
            json!({"signing_keys": [organisation.publisher.sh("cat key").stdout]}).to_string(),
        );
        user.run("plugin list")
            .exits(2)
            .says("system.yaml`, line 1")
            .never_says("PRIVATE KEY");
    });
}
