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

        hosts[1].root("cd /home/rig/proj; rm -r 4/400.py 5");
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
