//! Runs with real Ray, on this machine and on SSH hosts.

use raylift_rig::{Hosts, Need, Outcome, test, until};
use serde_json::json;

use super::{detach, kill_watcher, outcomes, until_logged};
use crate::user;

pub(crate) const WRITES_RESULTS: &str = "echo begun; until [ -e ~/go ]; do sleep 0.1; done; mkdir out; echo $RAYLIFT_RUN_ID >out/id; echo finished";

#[test]
fn python_starts_a_run_and_reads_its_record() {
    test(&[Need::Ray], || {
        let user = user();
        Outcome::of(&mut crate::python::script(&user, "runs.py")).ok();
        until("nothing is left", || user.node_processes().is_empty());
    });
}

#[test]
fn the_hosts_disk_keeps_the_results_of_a_job_that_ends_while_the_laptop_is_off() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(1), user());
        user.describe(&hosts.ray_cluster("c"));
        user.write("app/job.sh", format!("echo try >>~/trace; [ $(wc -l <~/trace) = 2 ] || {{ until [ -e ~/go ]; do sleep 0.1; done; exit 1; }}; {WRITES_RESULTS}"));
        let id = detach(
            &user,
            "--max-retries 5 --working-dir app --download out",
            "bash job.sh",
        );
        user.run("status c")
            .ok()
            .says("removes the cluster after 10 min without work");
        kill_watcher(&user, &id);
        user.sh("rm app/job.sh").ok();
        hosts[0].root("touch /home/rig/go");
        until("the cluster is gone", || !hosts[0].is_claimed());
        until("nothing runs", || {
            !hosts[0].processes().concat().contains("ray")
        });
        assert_eq!(hosts[0].take_trace(), "try try");

        // It is too late to cancel, though nothing can tell yet.
        hosts[0].set_plugged_in(false);
        user.run(&format!("runs cancel {id} --no-wait")).ok();
        until("it says what it waits for", || {
            user.run(&format!("runs status {id}"))
                .stdout
                .contains("cannot be collected yet")
        });
        hosts[0].set_plugged_in(true);

        let run = user.run(&format!("runs wait {id} --json")).ok().json();
        assert_eq!(
            (outcomes(&run), &run["download"]["delivered"]),
            (vec!["failed", "succeeded"], &json!(true))
        );
        assert_eq!(user.sh("cat app/out/id").ok().stdout.trim(), id);
        user.run(&format!("runs logs {id}"))
            .ok()
            .says("finished")
            .never_says("incomplete");
        assert!(
            !hosts[0]
                .home()
                .join(".local/state/raylift/results")
                .exists()
        );
    });
}

#[test]
fn a_rebooted_head_gives_a_new_attempt_and_a_mistyped_path_loses_nothing() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(1), user());
        user.describe(&hosts.ray_cluster("c"));
        user.write("app/job.sh", WRITES_RESULTS);
        let id = detach(&user, "--working-dir app --download uot", "bash job.sh");
        until_logged(&user, &id, "begun\n");
        hosts[0].crash();
        hosts[0].root("touch /home/rig/go");
        user.run(&format!("runs wait {id}"))
            .exits(1)
            .says("wrote nothing at `uot`")
            .says("runs download");
        let run = super::status(&user, &id);
        assert_eq!(
            (&run["state"], outcomes(&run)),
            (&json!("succeeded"), vec!["machines_lost", "succeeded"])
        );
        assert!(!hosts[0].is_claimed());

        user.write("results/out/id", "mine");
        user.run(&format!("runs download {id} --to results"))
            .exits(1)
            .says("is kept");
        user.run(&format!("runs download {id} --to results --overwrite"))
            .ok();
        assert_eq!(user.sh("cat results/out/id").ok().stdout.trim(), id);
        user.run(&format!("runs wait {id}")).exits(1);
    });
}

#[test]
fn the_log_is_saved_from_the_heads_disk_when_ray_dies_unwatched() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, user) = (Hosts::start(1), user());
        user.describe(&hosts.ray_cluster("c"));
        let id = detach(
            &user,
            "--max-recoveries 0",
            "until [ -e ~/go ]; do sleep 0.1; done; echo late$((1+1)); touch ~/said; sleep 600",
        );
        kill_watcher(&user, &id);
        hosts[0].root("touch /home/rig/go; until [ -e /home/rig/said ]; do sleep 0.1; done; pkill -KILL -x gcs_server");
        // The first command after the watcher's absence already knows.
        user.run(&format!("runs logs {id}")).ok().says("late2");
        user.run(&format!("runs wait {id}"))
            .exits(1)
            .says("no recovery left");
        assert!(!hosts[0].is_claimed());
    });
}
