//! The `docker` section, against a stand-in for the engine.

use raylift_rig::{Host, Hosts, Need, checkout, sh, test, until};
use serde_json::json;

use crate::ssh::traced;

pub(crate) fn install_engine(name: &str) {
    sh(&format!(
        "cp '{}' {}/{name}",
        checkout().join("tests/stand-ins/docker").display(),
        Hosts::BIN
    ));
}

/// The pulls and runs since this was last called.
fn calls(host: &Host) -> String {
    host.root("grep -E '^[a-z]+ (pull|run) ' /tmp/engine/calls | sed -E 's/size=[0-9]+b/size=N/'; truncate -s 0 /tmp/engine/calls")
}

#[test]
fn commands_run_in_the_container_and_each_edit_takes_its_own_step() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(2);
        user.write("data/a", "1");
        user.write("data/old/file", "");
        user.write("single", "s");
        cluster["docker"] = json!({"container_name": "box", "image": "ray:1", "worker_image": "gpu:1", "run_options": ["-e A=${secret:A}"], "worker_run_options": ["--shm-size=1g"]});
        (cluster["file_mounts"], cluster["initialization_commands"]) = (
            json!({"~/data": "data", "/tmp/single": "single"}),
            json!(["echo host >>~/trace"]),
        );
        user.describe(&cluster);
        user.run_with_input(&["secret", "set", "A"], "hunter2").ok();
        user.run("up c.yaml -y")
            .exits(1)
            .says("`docker` is not installed")
            .says("initialization_commands");

        install_engine("docker");
        sh(&format!("ln -s /bin/true {}/nvidia-smi", Hosts::BIN));
        hosts[1].root("install -d -o rig /tmp/engine; touch /tmp/engine/gpu");
        user.up();
        let common = "docker run --rm --name box -d -it -v /tmp/ray_tmp_mount/c/~/data:/home/ray/data -v /tmp/ray_tmp_mount/c/tmp/single:/tmp/single -e LC_ALL=C.UTF-8 -e LANG=C.UTF-8 -e A=hunter2";
        assert_eq!(
            calls(&hosts[0]),
            format!("docker pull ray:1\n{common} --shm-size=N --net=host ray:1 bash\n")
        );
        assert_eq!(
            calls(&hosts[1]),
            format!(
                "docker pull gpu:1\n{common} --shm-size=1g --runtime=nvidia --net=host gpu:1 bash\n"
            )
        );
        let inside = |node: &str| {
            user.run_args(&[
                "exec",
                "c",
                "--node",
                node,
                "echo $IMAGE $(cat trace data/a /tmp/single); : >trace",
            ])
            .ok()
            .stdout
        };
        assert_eq!(
            (inside("head"), inside("worker-1"), hosts[0].take_trace()),
            (
                "ray:1 setup start 1s\n".into(),
                "gpu:1 setup start 1s\n".into(),
                "host host".into()
            )
        );
        assert_eq!(
            user.run_args(&["exec", "c", "--run-env", "host", "echo $HOME"])
                .ok()
                .stdout,
            "/home/rig\n"
        );

        user.write("data/a", "2");
        user.sh("rm -r data/old && raylift exec c --all-nodes 'touch data/result'")
            .ok();
        user.write("single", "t");
        assert_eq!(
            (user.up(), inside("head")),
            ("sync-files head worker-1".into(), "ray:1 2t\n".into())
        );
        user.run("rsync-up c single ~/elsewhere/copy").ok();
        user.run("rsync-down c ~/elsewhere/copy back").ok();
        assert_eq!(
            (user.sh("cat back").stdout, hosts[0].read("elsewhere/copy")),
            ("t".into(), String::new())
        );

        cluster["docker"]["worker_image"] = json!("missing:2");
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("manifest for missing:2 not found");
        assert_eq!(
            inside("worker-1"),
            "gpu:1 2t\n",
            "the old container outlasts a failed pull"
        );
        cluster["docker"]["worker_image"] = json!("gpu:2");
        user.describe(&cluster);
        assert_eq!(
            (user.up(), inside("worker-1"), inside("head")),
            (
                "recreate-container worker-1".into(),
                "gpu:2 setup start 2t\n".into(),
                "ray:1 2t\n".into()
            )
        );

        let files = user
            .run_args(&["exec", "c", "--node", "worker-1", "ls -A data/"])
            .ok()
            .stdout;
        assert_eq!(
            files, "a\nresult\n",
            "a new container gets a job's files, and none that has left the mount"
        );

        sh(&format!(
            "printf '#!/bin/sh\\necho Cannot connect to the daemon >&2; exit 1' >{}/docker",
            Hosts::BIN
        ));
        user.run("up c.yaml -y --rerun-setup")
            .exits(1)
            .says("cannot ask `docker` for the container");
        install_engine("docker");
        assert_eq!(
            (user.up(), inside("head")),
            (String::new(), "ray:1 2t\n".into()),
            "a silent engine has lost nothing"
        );

        // As after a reboot: the setup went with the container.
        user.run_args(&["exec", "c", "docker rm -f box"]).ok();
        user.run("up c.yaml -y --restart-only").ok();
        assert_eq!(inside("head"), "ray:1 setup start 2t\n");

        cluster["docker"]["container_name"] = json!("renamed");
        user.describe(&cluster);
        user.run("down c.yaml -y").ok();
        // The shell that holds the lock ends a moment after `down`.
        until("nothing is left", || {
            hosts.iter().all(|host| host.processes().is_empty())
        });
    });
}

#[test]
fn podman_and_a_types_own_settings_are_used() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(2);
        install_engine("podman");
        cluster["docker"] = json!({"use_podman": true, "container_name": "box", "image": "ray:1", "pull_before_run": false, "disable_shm_size_detection": true});
        cluster["head_node_type"] = json!("h");
        cluster["available_node_types"] = json!({"h": {}, "w": {"min_workers": 1, "docker": {"worker_image": "own:1", "worker_run_options": ["-e B=b"]}}});
        user.describe(&cluster);
        for pull in ["podman pull own:1\n", ""] {
            user.up();
            assert_eq!(
                calls(&hosts[1]),
                format!(
                    "{pull}podman run --rm --name box -d -it -e LC_ALL=C.UTF-8 -e LANG=C.UTF-8 -e B=b --net=host own:1 bash\n"
                )
            );
            user.run("down c -y").ok();
        }

        sh(&format!("ln -s /bin/true {}/nvidia-smi", Hosts::BIN));
        cluster["setup_commands"] = json!([r#"echo --out=~/a "~/b" >~/expanded"#]);
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .ok()
            .says("a GPU that `podman` is not set up for");
        user.run("exec c -- cat expanded")
            .ok()
            .says("--out=/home/ray/a /home/ray/b");
        user.run("down c -y").ok();
        hosts[1]
            .root("mkdir -p /var/run/cdi; echo 'kind: nvidia.com/gpu' >/var/run/cdi/nvidia.yaml");
        user.up();
        assert!(calls(&hosts[1]).ends_with("--device=nvidia.com/gpu=all --net=host own:1 bash\n"));
    });
}
