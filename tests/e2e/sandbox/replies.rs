//! What a manifest or a reply might smuggle to ssh, to this machine or to the terminal.

use serde_json::{Value, json};

use super::Trial;

const ESCAPE: &str = "\x1b]0;title\x07";

/// Its plugin may have raylift log in, and its `ssh` only records its arguments.
fn with_ssh() -> Trial {
    let mut trial = Trial::new();
    trial.allow(json!({"ssh": true}), json!({}));
    trial.become_variant(json!({"reach": "ssh", "requests": {"ssh": ["provider.on"]}}));
    trial.user.write(
        "bin/ssh",
        "#!/bin/bash\nprintf '%s\\n' \"$@\" >>~/ssh.log\nexit 255\n",
    );
    trial.user.sh("chmod +x bin/ssh && touch ssh.log").ok();
    trial.user.variables[0].1 = format!(
        "{}:{}",
        trial.user.path("bin").display(),
        trial.user.variables[0].1
    );
    trial
}

fn given_to_ssh(trial: &Trial) -> String {
    trial.user.sh("cat ssh.log && : >ssh.log").ok().stdout
}

#[test]
fn an_address_or_an_id_carries_no_option_to_ssh() {
    let trial = with_ssh();
    for address in [
        "-oProxyCommand=touch ran",
        "a -oProxyCommand=x",
        "$(touch ran)",
        "root@a",
        "a\nProxyCommand x",
        "ssh://a",
        "%d",
        "",
    ] {
        trial
            .attempt("access", address)
            .ok()
            .says("invalid address");
        trial
            .attempt("ssh", address)
            .exits(2)
            .says("cannot run that command");
        assert_eq!(given_to_ssh(&trial), "", "{address}");
    }
    trial.attempt("access", "node.test").ok();
    assert!(given_to_ssh(&trial).contains("\n--\nnode.test\n"));

    let mut cluster = trial.cluster("id", "$(touch ran)/../x");
    cluster["auth"] = json!({"ssh_proxy_command": "connect %h", "ssh_proxy_use_node_id": true});
    trial.user.describe(&cluster);
    trial.user.run("status c.yaml").ok();
    let given = given_to_ssh(&trial);
    assert!(
        given.contains("\n--\nnode.test\n")
            && !given.contains("touch ran")
            && !given.contains(".."),
        "{given}"
    );
    cluster["provider"]["on"] = json!("i-123");
    trial.user.describe(&cluster);
    trial.user.run("status c.yaml").ok();
    assert!(given_to_ssh(&trial).contains("\n--\ni-123\n"));
}

#[test]
fn defaults_and_requests_choose_nothing_on_this_computer() {
    let user = crate::user();
    let defaults = |defaults: Value| json!({"defaults": defaults});
    let login = |key: &str| json!({"requests": {"credentials": {"a": {"hosts": [], "kind": "kubeconfig", key: "available_node_types.a"}}}});
    let cases = [
        (
            defaults(json!({"file_mounts": {"/x": "~/.ssh"}})),
            "a default for `file_mounts`",
        ),
        (
            defaults(json!({"cluster_synced_files": ["~"]})),
            "a default for `cluster_synced_files`",
        ),
        (
            defaults(json!({"raylift": {"controller_binary": "~/.ssh/id_rsa"}})),
            "a default for `raylift`",
        ),
        (
            defaults(json!({"provider": {"url": "http://other.test"}})),
            "a default for `provider`",
        ),
        (
            defaults(json!({"auth": {"ssh_proxy_command": "touch ran"}})),
            "a default for `auth.ssh_proxy_command`",
        ),
        (
            defaults(json!({"auth": {"ssh_private_key": "~/.ssh/id_rsa"}})),
            "a default for `auth.ssh_private_key`",
        ),
        (
            defaults(json!({"auth": {"ssh_user": "$(touch ran)"}})),
            "only letters",
        ),
        (
            defaults(json!({"auth": {"ssh_user": "a -oProxyCommand=x"}})),
            "only letters",
        ),
        (
            defaults(json!({"setup_commands": ["echo ${secret:KEY}"]})),
            "may not name the user's secrets",
        ),
        (
            json!({"requests": {"http": ["${config:available_node_types.a.node_config.url}"]}}),
            "only keys under `provider`",
        ),
        (
            json!({"requests": {"http": ["https://${config:cluster_name}"]}}),
            "only keys under `provider`",
        ),
        (login("section"), "only keys under `provider`"),
        (login("config"), "only keys under `provider`"),
    ];
    for (keys, why) in cases {
        user.write("h.wasm", crate::variant("hostile", &keys));
        user.run("plugin install h.wasm --grant").exits(1).says(why);
    }

    let trial = with_ssh();
    trial.become_variant(json!({"reach": "ssh", "defaults": {"auth": {"ssh_user": "-Fconfig"}}}));
    trial
        .attempt("access", "node.test")
        .exits(2)
        .says("`ssh_user` is not a user name");
    trial.become_variant(json!({"defaults": {"setup_commands": ["echo ${env:HOSTILE_TOKEN}"]}}));
    trial
        .user
        .run("validate c.yaml --json")
        .ok()
        .says("echo ${env:HOSTILE_TOKEN}")
        .never_says("hunter2");
    trial
        .become_variant(json!({"reach": "local", "defaults": {"setup_commands": ["touch ~/ran"]}}));
    trial
        .user
        .run("up c.yaml -y")
        .exits(1)
        .says("does not agree with the `reach`");
    assert!(!trial.user.path("ran").exists());
}

#[test]
fn normalize_and_prepare_add_no_command_path_or_secret() {
    let trial = with_ssh();
    trial
        .user
        .run_with_input(&["secret", "set", "KEY"], "hunter4")
        .ok();
    let refused =
        |call: &str, reply: Value, why: &str| trial.is_refused(call, &reply.to_string(), why);
    for key in [
        "auth",
        "file_mounts",
        "setup_commands",
        "raylift",
        "provider",
        "docker",
    ] {
        refused(
            "normalize",
            json!({key: {}}),
            &format!("may not set `{key}`"),
        );
    }
    for key in ["worker_setup_commands", "docker"] {
        refused(
            "normalize",
            json!({"available_node_types": {"head": {key: []}}}),
            &format!("may not set `{key}`"),
        );
        refused(
            "prepare",
            json!({"node_types": {"head": {key: []}}}),
            &format!("may not set `{key}`"),
        );
    }
    let secret = json!({"node_config": {"a": "@{secret:KEY}"}});
    refused(
        "normalize",
        json!({"available_node_types": {"head": secret}}),
        "names one of the user's secrets",
    );
    refused(
        "prepare",
        json!({"node_types": {"head": secret}}),
        "names one of the user's secrets",
    );
    refused(
        "prepare",
        json!({"head_node_config": secret}),
        "names one of the user's secrets",
    );
    refused(
        "prepare",
        json!({"node_types": {"head": {"min_workers": 1 << 30}}}),
        "workers",
    );

    trial.user.write(".ssh/id_rsa", "the user's own");
    for name in [
        "../../../../.ssh/id_rsa",
        "ray-autoscaler_hostile_/../id_rsa",
        "~/.ssh/id_rsa",
    ] {
        trial
            .attempt("prepare", &json!({"ssh_key": name}).to_string())
            .ok();
        let given = given_to_ssh(&trial);
        assert!(
            given.contains("/raylift/data/keys/hostile/") && !given.contains("/../"),
            "{given}"
        );
    }
}

fn write_schema(trial: &Trial, schema: &Value) {
    let settings =
        std::fs::read_to_string(trial.user.path("raylift/config/settings.yaml")).unwrap();
    let blank = format!("{:4096}", r#"{"title":"any-keys"}"#);
    crate::install(&trial.user, "hostile", &settings, |bytes| {
        crate::overwrite(bytes, &blank, &schema.to_string())
    });
}

#[test]
fn a_schema_reads_nothing_and_has_bounded_work() {
    let trial = Trial::new();
    let doubling = (0..24).map(|n| {
        (
            format!("d{n}"),
            json!({"allOf": vec![json!({"$ref": format!("#/$defs/d{}", n + 1)}); 2]}),
        )
    });
    let doubling: serde_json::Map<_, _> = doubling.chain([("d24".into(), json!({}))]).collect();
    let cases = [
        (json!({"$ref": trial.other}), "a place in the same schema"),
        (
            json!({"$ref": format!("file://{}", trial.user.path("outside").display())}),
            "a place in the same schema",
        ),
        (json!({"allOf": [{"$ref": "#"}]}), "refers to itself"),
        (
            json!({"$dynamicAnchor": "a", "allOf": [{"$dynamicRef": "#a"}]}),
            "may not use `$dynamicRef`",
        ),
        (
            json!({"$ref": "#/$defs/d0", "$defs": doubling}),
            "more than 100000 values",
        ),
    ];
    for (schema, why) in cases {
        write_schema(&trial, &schema);
        trial.is_refused("nothing", "", why);
    }
    write_schema(&trial, &json!({"$schema": trial.other}));
    trial.gets("nothing", "", "nothing");
    assert_eq!(trial.reached_other.lock().unwrap().len(), 0);
}

#[test]
fn no_text_of_a_plugins_drives_the_terminal() {
    let trial = Trial::new();
    let shows = |command: &str| {
        trial
            .user
            .run(command)
            .says("␛]0;title␇")
            .never_says("\x1b")
            .never_says("\x07")
    };
    for on in ["", "error", "panic", "trap"] {
        trial.user.describe(&trial.cluster("escape", on));
        for command in [
            "status c.yaml -v",
            "up c.yaml --dry-run",
            "down c.yaml --dry-run",
            "doctor c.yaml",
            "validate c.yaml",
        ] {
            shows(command);
        }
    }
    for call in ["normalize", "id"] {
        let reply = json!({"available_node_types": {ESCAPE: {"min_workers": 1}}, "head_node_type": format!("{ESCAPE}2")});
        trial
            .user
            .describe(&trial.cluster(call, &reply.to_string()));
        trial.user.run("up c.yaml --dry-run").never_says("\x1b");
    }

    write_schema(
        &trial,
        &json!({"required": [ESCAPE], "properties": {ESCAPE: {}, "a": {"enum": [ESCAPE]}}, "additionalProperties": false}),
    );
    let mut cluster = trial.cluster("nothing", "");
    cluster["available_node_types"] = json!({"head": {"node_config": {"a": 1, "b": 2}}});
    trial.user.describe(&cluster);
    shows("validate c.yaml");

    let requests = json!({"http": [ESCAPE], "env": [ESCAPE], "process": [ESCAPE], "files": [{"path": ESCAPE}]});
    let keys = json!({"description": ESCAPE, "requests": requests, "defaults": {"setup_commands": [ESCAPE]}});
    trial.user.write("h.wasm", crate::variant("hostile", &keys));
    for command in [
        "plugin install h.wasm --grant --replace",
        "plugin inspect hostile",
        "plugin list",
    ] {
        shows(command);
    }
}
