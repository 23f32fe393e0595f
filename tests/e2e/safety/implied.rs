//! `--start`, `--stop` and autostop destroy nothing that the user did not ask them to.

use raylift_rig::{Hosts, Need, test, until};
use serde_json::json;

use crate::ssh::traced;

#[test]
fn stop_spares_other_work_and_a_command_whose_outcome_is_unknown() {
    test(&[Need::Hosts], || {
        let (hosts, user, _) = traced(1);
        let is_running = |text: &str| hosts[0].processes().iter().any(|line| line.ends_with(text));
        user.up();
        let mut other = user.spawn("exec c -- sleep 600");
        until("it runs", || is_running(" sleep 600"));
        user.run("exec c.yaml --start --stop true")
            .ok()
            .says("is left running")
            .says("sleep 600");
        other.kill().and_then(|()| other.wait()).unwrap();
        until("it has ended", || !is_running(" sleep 600"));

        let cut_off = user.spawn("exec c --stop -- sleep 500");
        until("it runs", || is_running(" sleep 500"));
        hosts[0].root("pkill -KILL -u rig sshd");
        raylift_rig::Outcome::from(cut_off.wait_with_output().unwrap())
            .says("not known whether the command has ended");
        assert!(hosts[0].is_claimed());

        until("it has ended", || !is_running(" sleep 500"));
        user.run_args(&["exec", "c", "--stop", "exit 255"])
            .exits(255);
        assert!(
            !hosts[0].is_claimed(),
            "a command's own status 255 is an outcome"
        );
    });
}

#[test]
fn start_brings_ray_back_after_a_reboot_and_autostop_waits_for_a_command() {
    test(
        &[Need::Full, Need::Hosts, Need::Ray, Need::Program("tmux")],
        || {
            let (hosts, user) = (Hosts::start(1), crate::user());
            let mut cluster = hosts.ray_cluster("c");
            user.describe(&cluster);
            user.up();
            hosts[0].root("for _ in 1 2 3; do pkill -KILL -u rig; done; rm -rf /tmp/*");
            let script = "python -c 'import ray; print(\"joined\", ray.init(\"auto\").address_info[\"gcs_address\"])'";
            user.run_args(&["exec", "c.yaml", "--start", script])
                .ok()
                .says("joined 10.88.0.11:6379");

            user.run_args(&["exec", "c", "--tmux", "until [ -e go ]; do sleep 0.1; done"])
                .ok();
            cluster["raylift"] = json!({"autostop": {"action": "delete", "idle_minutes": 0.02}});
            user.describe(&cluster);
            user.up();
            std::thread::sleep(std::time::Duration::from_secs(6));
            assert!(hosts[0].is_claimed());
            hosts[0].root("touch /home/rig/go");
            until("it has removed itself", || !hosts[0].is_claimed());
            until("status says why", || {
                user.run("status c.yaml")
                    .stdout
                    .contains("since it has had no work for")
            });
            user.run("status c.yaml")
                .says("its autoscaler removed it at 20");
        },
    );
}

#[test]
fn up_gives_up_on_what_a_managed_provider_never_finds() {
    let (user, target) = (
        crate::user(),
        std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("plugins"),
    );
    let built = raylift_pack::build(
        &raylift_rig::checkout(),
        &["raylift-test-kept-managed"],
        &target,
    )
    .unwrap();
    user.write("managed.wasm", &built[0]);
    user.run("plugin install managed.wasm --grant").ok();
    user.describe(&json!({"cluster_name": "never-found", "provider": {"type": "kept-managed"}}));
    user.run("up c.yaml -y")
        .exits(1)
        .says("there is no such image");
}
