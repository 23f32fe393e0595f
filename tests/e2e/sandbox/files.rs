//! Directories, variables, and raylift's own files.

use serde_json::json;

use super::Trial;

#[test]
fn files_and_variables_stop_at_the_grant() {
    let trial = Trial::new();
    trial.gets("read", "file", "inside");
    for path in ["../outside", "link", "/etc/passwd"] {
        trial.is_refused("read", path, "cannot read");
    }
    trial.gets("variable", "GRANTED", r#"Some("g") [("GRANTED", "g")]"#);
    for name in ["REQUESTED", "HOME", "HOSTILE_TOKEN"] {
        trial.gets("variable", name, r#"None [("GRANTED", "g")]"#);
    }
    trial
        .user
        .sh("rm -r granted && ln -s raylift/config granted")
        .ok();
    trial.is_refused("read", "settings.yaml", "overlaps raylift's own files");
}

#[test]
fn nothing_is_written_or_linked_out_of_a_directory() {
    let trial = Trial::new();
    trial.is_refused("write", "file", "cannot write");
    let files = json!([{"path": "~/granted", "writable": true}]);
    trial.allow(json!({"files": files}), json!({}));
    trial.become_variant(json!({"requests": {"files": files}}));
    trial.gets("write", "new", "written");
    let outside = trial.user.path("outside").display().to_string();
    for path in ["../outside", "../new", "link", &outside] {
        trial.is_refused("write", path, "cannot write");
    }
    for target in [&outside, "../outside"] {
        trial.is_refused("link", target, "not-permitted");
    }
    assert_eq!(
        trial
            .user
            .sh("cat outside granted/file; test ! -e new")
            .ok()
            .stdout,
        "outsideinside"
    );
}

#[test]
fn a_damaged_compile_cache_is_a_miss_and_a_file_that_is_no_plugin_is_named() {
    let user = crate::user();
    user.write("c.yaml", crate::example("localhost.yaml"));
    user.run("validate c.yaml").ok();
    user.sh("cd raylift/cache && mv compiled shared && cp -rL shared compiled")
        .ok();
    user.sh(
        "for entry in raylift/cache/compiled/*; do printf damage | dd of=$entry bs=1 seek=70000 conv=notrunc; done",
    )
    .ok();
    user.write("raylift/data/plugins/junk.wasm", "junk");
    user.run("validate c.yaml").ok();
    let listed = user
        .run("plugin list --json")
        .ok()
        .says("junk.wasm`: it is not a WebAssembly component")
        .json();
    assert_eq!(
        (&listed[0]["name"], &listed[0]["builtin"]),
        (&json!("localhost"), &json!(true))
    );
}

#[test]
fn native_code_is_taken_only_for_its_own_plugin_and_from_its_own_user() {
    let trial = Trial::new();
    let user = &trial.user;
    user.write("local.yaml", crate::example("localhost.yaml"));
    user.sh("rm raylift/cache/compiled").ok();
    user.run("validate local.yaml").ok();
    let honest = user
        .sh("ls raylift/cache/compiled/* | tr -d '\n'")
        .ok()
        .stdout;
    trial.gets("read", "file", "inside");
    let hostile = user
        .sh(&format!(
            "ls raylift/cache/compiled/* | grep -vx {honest} | tr -d '\n'"
        ))
        .ok()
        .stdout;

    user.sh(&format!("cp {hostile} {honest}")).ok();
    user.run("validate local.yaml").ok();
    user.sh(&format!("cmp {hostile} {honest}")).exits(1);
    user.sh(&format!("chmod o+w {hostile}")).ok();
    trial.gets("read", "file", "inside");
    assert_eq!(
        user.sh(&format!("stat -c %a {hostile}")).ok().stdout,
        "600\n",
        "it was compiled again"
    );
}

#[test]
fn a_file_that_has_changed_since_it_was_installed_is_not_run() {
    let user = crate::user();
    user.write("h.wasm", crate::component("hostile"));
    user.describe(&json!({"provider": {"type": "hostile", "try": "nothing"}}));
    user.run("plugin install h.wasm --grant").ok();
    user.run("validate c.yaml").ok();
    user.write(
        "raylift/data/plugins/hostile.wasm",
        crate::variant("hostile", &json!({"description": "changed"})),
    );
    user.run("validate c.yaml")
        .exits(1)
        .says("its file has changed since it was installed");
    user.run("plugin install h.wasm --replace").ok();
    user.run("validate c.yaml").ok();
}
