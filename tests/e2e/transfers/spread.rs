//! Files go to the head once, and from node to node from there.

use raylift_rig::{Host, Hosts, Outcome, User, test, until};
use serde_json::{Value, json};

use super::{NEEDS, largest, megabytes_sent};
use crate::ssh::traced;

const PARCELS: &str = "/var/tmp/raylift-*/*/transfer-*/????????????????????????????????";

/// Names, kinds, modes, links and contents.
fn listing(user: &User, directory: &std::path::Path) -> String {
    let list = "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f -exec sha256sum {} + | sort";
    user.sh(&format!(
        "cd {} 2>/dev/null || exit 0; {list}",
        directory.display()
    ))
    .stdout
}

fn has_project(user: &User, host: &Host) -> bool {
    listing(user, &host.home().join("proj")) == listing(user, &user.path("proj"))
}

fn assert_nothing_is_left(hosts: &[Host]) {
    for host in hosts {
        until("the transfer's key and files are gone", || {
            !host
                .read(".ssh/authorized_keys")
                .contains("raylift-transfer")
                && host
                    .root("find /var/tmp /home/rig -name 'transfer-*' -o -name '.raylift-*'")
                    .is_empty()
        });
    }
}

/// A cluster with no autoscaler that is up, and a project of 4 MB that it has not been sent yet.
fn before_upload(count: usize) -> (Hosts, User, Value) {
    let (hosts, user, mut cluster) = traced(count);
    user.up();
    user.sh("mkdir proj; head -c 4000000 /dev/urandom >proj/data")
        .ok();
    cluster["file_mounts"] = json!({"~/proj": "proj"});
    user.describe(&cluster);
    (hosts, user, cluster)
}

#[test]
fn a_launch_uploads_each_mount_once_and_the_rules_for_copies_hold_on_every_node() {
    test(NEEDS, || {
        let (hosts, user, mut cluster) = traced(6);
        user.sh(r#"mkdir -p proj/{empty,fixed,many}; cd proj; head -c 2000000 /dev/urandom | tee ../single.bin >data
            for name in $'line\nbreak' 'a b*' -n 'back\slash' '#x' notes many/{1..3000}; do echo "$name" >"./$name"; done
            ln -s data link; ln data hard; chmod 750 ./-n; echo 1 >fixed/file; chmod 555 fixed; head -c 2000000 /dev/urandom >hard2"#)
        .ok();
        hosts
            .iter()
            .for_each(|host| drop(host.root("echo 'echo welcome' >>/home/rig/.bashrc")));
        hosts[0].root("head -c 2000000 /dev/urandom >/home/rig/made");
        cluster["file_mounts"] = json!({"~/proj": "proj", "~/models/weights": "single.bin"});
        cluster["cluster_synced_files"] = json!(["~/made", "~/missing"]);
        user.describe(&cluster);
        let sent = megabytes_sent(|| drop(user.run("up c.yaml -y").ok().never_says("directly")));
        assert!(sent < 10.0, "{sent} MB were sent for 8 MB of mounts");
        let read = |host: &Host, path| std::fs::read(host.home().join(path)).unwrap();
        for host in hosts.iter() {
            assert!(has_project(&user, host), "{}", host.ip);
            assert!(
                read(host, "models/weights") == std::fs::read(user.path("single.bin")).unwrap()
            );
            assert!(read(host, "made") == read(&hosts[0], "made"));
        }
        assert_nothing_is_left(&hosts);

        // The head's own version of a file reaches no worker, and a worker's own goes to its trash or stays.
        let edit = |node, script| {
            user.run_args(&["exec", "c", "--node", node, &format!("cd proj; {script}")])
                .ok()
        };
        edit("head", "echo head >notes");
        edit("worker-1", "rm notes; echo mine >data");
        edit("worker-2", "echo mine >notes");
        user.sh("cd proj; head -c 2000000 /dev/urandom >new; mv new data; rm many/1")
            .ok();
        let sync = || {
            drop(
                user.run("sync c.yaml")
                    .ok()
                    .says("keeps its own version of `~/proj/data`"),
            )
        };
        let sent = megabytes_sent(sync);
        assert!(sent < 3.5, "{sent} MB were sent for a change of 2 MB");
        let mut notes: Vec<_> = hosts.iter().map(|host| host.read("proj/notes")).collect();
        notes.sort();
        assert_eq!(notes.concat(), "head\nmine\nnotes\nnotes\nnotes\nnotes\n");
        let data = std::fs::read(user.path("proj/data")).unwrap();
        assert!(
            hosts
                .iter()
                .all(|host| read(host, "proj/data") == data && host.read("proj/many/1").is_empty())
        );
        assert_nothing_is_left(&hosts);
    });
}

#[test]
fn the_key_of_a_transfer_only_reads_it_and_a_dead_or_damaged_node_holds_up_no_other() {
    test(NEEDS, || {
        let (hosts, user, _) = before_upload(6);
        hosts[1..].iter().for_each(|host| host.limit_rate(Some(3)));
        let mut sync = user.spawn("sync c.yaml");
        until("every worker has a part", || {
            hosts[1..]
                .iter()
                .all(|host| largest(host, PARCELS) > 500_000)
        });

        // The chain starts at the one worker that the head serves.
        let peers = hosts[0].root("ss -Htn state established '( sport = :22 )'");
        let (first, others): (Vec<_>, Vec<_>) = hosts[1..]
            .iter()
            .partition(|host| peers.contains(&format!("{}:", host.ip)));
        assert_eq!(first.len(), 1, "{peers}");
        first[0].set_plugged_in(false);
        others[0].root(&format!(
            "printf damage | dd conv=notrunc seek=2000 bs=1 of=$(echo {PARCELS})"
        ));

        user.write(
            "key",
            others[1].root("cat /var/tmp/raylift-*/*/transfer-*/key"),
        );
        let with_key = |rest: &str| {
            let ssh = "ssh -i key -oIdentitiesOnly=yes -oBatchMode=yes -oStrictHostKeyChecking=no";
            user.sh(&format!("chmod 600 key; {ssh} rig@{} {rest}", hosts[0].ip))
        };
        let parcel = hosts[0].root(&format!("basename {PARCELS}"));
        with_key(&format!("{} 0 6", parcel.trim()))
            .ok()
            .says("./data");
        for command in ["id", "", "key 0 100", "../token 0 100"] {
            with_key(command)
                .exits(1)
                .says("only reads the files of a transfer");
        }
        with_key("-W 127.0.0.1:22").exits(255).says("prohibited");
        let own_key = std::fs::read_to_string(Hosts::KEY).unwrap();
        let search = format!(
            "grep -rlF -e '{}' /var/tmp /home/rig /tmp; true",
            own_key.lines().nth(3).unwrap()
        );
        assert!(hosts.iter().all(|host| host.root(&search).is_empty()));

        // The dead node's own copy fails only once its connection has timed out.
        others
            .iter()
            .for_each(|host| until("a live worker has the files", || has_project(&user, host)));
        assert!(sync.try_wait().unwrap().is_none());
        sync.kill().unwrap();
        Outcome::from(sync.wait_with_output().unwrap())
            .says("`~/proj` from other nodes: ")
            .says("/s, ")
            .says(" left")
            .never_says("directly");
        first[0].set_plugged_in(true);
        assert_nothing_is_left(&hosts[..1]);
        with_key(&format!("{} 0 6", parcel.trim()))
            .exits(255)
            .says("Permission denied");
    });
}

#[test]
fn nodes_that_cannot_reach_each_other_get_their_own_copies_and_the_reason_is_given() {
    test(NEEDS, || {
        let (hosts, user, _) = before_upload(4);
        hosts
            .iter()
            .for_each(|host| drop(host.root("ip route add prohibit 10.88.0.8/29")));
        let up = user
            .run("up c.yaml -y --timings")
            .ok()
            .says("directly and not from the other nodes");
        let up = up
            .says("cannot fetch from the head (ssh: connect to host")
            .says("transfer of `~/proj`: 4.0 MB at");
        assert_eq!(up.stderr.matches("directly and not").count(), 1);
        assert!(hosts.iter().all(|host| has_project(&user, host)));
        assert_nothing_is_left(&hosts);
    });
}

#[test]
fn an_upload_that_was_interrupted_goes_on_where_it_stopped() {
    test(NEEDS, || {
        let (hosts, user, _) = before_upload(2);
        user.sh("head -c 12000000 /dev/urandom >proj/data").ok();
        hosts[0].limit_rate(Some(16));
        let mut sync = user.spawn("sync c.yaml");
        until("half of it has arrived", || {
            largest(&hosts[0], "/home/rig/proj/.data.*") > 6_000_000
        });
        hosts[0].root("pkill -KILL -f '^sshd: rig'");
        assert!(!sync.wait().unwrap().success());
        let partial = "/home/rig/.local/state/raylift/uploads/*.partial/*";
        until("the part is put aside", || largest(&hosts[0], partial) > 0);
        assert_eq!(hosts[0].root("ls -A /home/rig/proj"), "");

        hosts[0].limit_rate(None);
        let sent = megabytes_sent(|| drop(user.run("sync c.yaml").ok()));
        assert!(sent < 7.0, "{sent} MB were sent for the last 6");
        assert!(
            hosts.iter().all(|host| has_project(&user, host)) && largest(&hosts[0], partial) == 0
        );
    });
}

#[test]
fn no_key_is_added_under_a_forced_command_and_down_removes_what_a_crash_has_left() {
    test(NEEDS, || {
        let (hosts, user, mut cluster) = traced(2);
        user.sh("mkdir proj; head -c 2000000 /dev/urandom >proj/data")
            .ok();
        cluster["file_mounts"] = json!({"~/proj": "proj"});
        user.describe(&cluster);
        hosts[0].root(r#"echo 'ForceCommand eval "$SSH_ORIGINAL_COMMAND"' >>/etc/ssh/sshd_config; pkill -HUP -o sshd"#);
        until("sshd has started again", || {
            hosts[0].sshd_log().matches("listening on 0.0.0.0").count() == 4
        });
        user.run("up c.yaml -y").ok().says("has a `ForceCommand`");
        user.sh(&format!(
            "cmp proj/data {}/proj/data",
            hosts[1].home().display()
        ))
        .ok();

        hosts[1].root(
            "mkdir -p /var/tmp/raylift-4343/c && chown rig: /var/tmp/raylift-4343 && cd /var/tmp/raylift-4343/c && mkdir transfer-1 && echo raylift-transfer-1-1 >transfer-1/mark && touch transfer-1/key &&
            chown -R rig: . && echo 'restrict ssh-ed25519 AAAA raylift-transfer-1-1' >>/home/rig/.ssh/authorized_keys",
        );
        user.run("down c.yaml -y").ok();
        assert!(!hosts[1].read(".ssh/authorized_keys").contains("transfer"));
        assert_eq!(hosts[1].root("find /var/tmp -name 'transfer-*'"), "");
    });
}
