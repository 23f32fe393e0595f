//! A small change of a large mount costs little, and still does all that a full comparison would.

use raylift_rig::test;
use serde_json::json;

use super::{NEEDS, megabytes_sent};
use crate::ssh::traced;

#[test]
fn an_edit_in_a_large_mount_sends_no_list_of_its_files() {
    test(NEEDS, || {
        let (hosts, user, mut cluster) = traced(3);
        (0..6000).for_each(|file| {
            user.write(
                &format!("proj/{}/{file}.py", file / 100),
                format!("{file}\n"),
            )
        });
        (cluster["file_mounts"], cluster["raylift"]["autoscaler"]) =
            (json!({"~/proj": "proj"}), json!("head"));
        user.describe(&cluster);
        user.up();
        let on_all = |path: &str| {
            hosts
                .iter()
                .map(|host| host.read(&format!("proj/{path}")))
                .collect::<String>()
        };

        user.sh("cd proj; echo edited >1/100.py; rm -r 2/200.py 59; mkdir -p new/deep; echo new >new/deep/a").ok();
        let sent = megabytes_sent(|| {
            drop(
                user.run("sync c.yaml")
                    .ok()
                    .says("keeps the deleted `~/proj/2/200.py`"),
            )
        });
        assert!(sent < 0.1, "{sent} MB");
        assert_eq!(
            ["1/100.py", "2/200.py", "new/deep/a"].map(on_all),
            ["edited\n".repeat(3), String::new(), "new\n".repeat(3)]
        );
        for edit in ["one", "after", "another"] {
            user.write("proj/1/101.py", edit);
            let sent = megabytes_sent(|| drop(user.run("sync c.yaml").ok()));
            assert!(sent < 0.1, "{sent} MB for `{edit}`");
        }
        // So has the copy from which the autoscaler sets up workers.
        let pristine = hosts[0]
            .home()
            .join(".local/state/raylift/nodes/*/mounts/*/");
        user.sh(&format!("diff -r proj {}", pristine.display()))
            .ok();
        user.up();

        // What a job writes beside the uploaded files changes nothing.
        hosts[1].root("cd /home/rig/proj; mkdir 3/__pycache__; touch result");
        user.write("proj/1/100.py", "again\n");
        let sent = megabytes_sent(|| drop(user.up()));
        assert!(sent < 0.3, "{sent} MB");

        hosts[0].root("rm /home/rig/proj/4/400.py");
        hosts[1].root("rm -r /home/rig/proj/5");
        hosts[2].root("cd /home/rig/proj; echo mine >1/100.py");
        user.write("proj/1/100.py", "once more\n");
        user.run("sync c.yaml")
            .ok()
            .says("keeps its own version of `~/proj/1/100.py`");
        assert_eq!(
            ["1/100.py", "4/400.py", "5/599.py"].map(on_all),
            ["once more\n", "400\n", "599\n"].map(|text| text.repeat(3))
        );
    });
}

#[test]
fn a_small_change_still_removes_old_files_and_fills_a_disk_that_has_gone() {
    test(NEEDS, || {
        let (hosts, user, mut cluster) = traced(2);
        ["proj/a/f", "proj/secret", "data/f"]
            .iter()
            .for_each(|path| user.write(path, "first"));
        (cluster["raylift"]["autoscaler"], cluster["rsync_filter"]) =
            (json!("head"), json!([".gitignore"]));
        cluster["file_mounts"] = json!({"~/proj": "proj", "/var/tmp/data": "data"});
        hosts[1].root("mkdir -m 777 /var/tmp/data; mount -t tmpfs disk /var/tmp/data");
        user.describe(&cluster);
        user.up();
        let sync_after = |change: &str| drop((user.sh(change).ok(), user.run("sync c.yaml").ok()));

        sync_after("echo secret >proj/.gitignore");
        sync_after("rm proj/secret proj/.gitignore");
        let copies = user.sh(&format!(
            "find {} -name secret ! -path '*/trash/*'",
            hosts[0].home().display()
        ));
        assert_eq!(copies.ok().stdout, "");

        sync_after("rm -r proj/a");
        sync_after("echo new >proj/b");
        assert_eq!(
            ["proj/a/f", "proj/b"].map(|path| hosts[1].read(path)),
            ["", "new\n"]
        );

        hosts[1].root("umount /var/tmp/data");
        user.run("rsync-up c.yaml").ok();
        hosts[1].root("grep -q first /var/tmp/data/f");
    });
}

#[test]
fn a_large_edit_crosses_the_uplink_once() {
    test(NEEDS, || {
        let (hosts, user, mut cluster) = traced(4);
        user.sh("mkdir proj; head -c 900000 /dev/urandom >proj/data")
            .ok();
        (cluster["file_mounts"], cluster["raylift"]["autoscaler"]) =
            (json!({"~/proj": "proj"}), json!("head"));
        user.describe(&cluster);
        user.up();
        for (command, most) in [
            ("up c.yaml --dry-run", 0.2),
            ("up c.yaml -y", 1.4),
            ("sync c.yaml", 1.4),
        ] {
            user.sh("echo more >>proj/data").ok();
            let sent = megabytes_sent(|| drop(user.run(command).ok()));
            assert!(sent < most, "{sent} MB for `{command}`");
        }
        user.sh(&format!(
            "cmp proj/data {}/proj/data",
            hosts[3].home().display()
        ))
        .ok();
    });
}
