//! Copying never loses the newer or the only version of a file.

use raylift_rig::{Host, Hosts, Need, Outcome, User, test};
use serde_json::{Value, json};

use crate::ssh::traced;

const NEEDS: &[Need] = &[Need::Hosts, Need::Program("git")];
const COMMIT: &str = "git -c user.name=test -c user.email=test@example.com commit -qam";

/// A cluster that is up on two hosts, with a third to spare, and has `proj` as `~/proj`.
fn with_project() -> (Hosts, User, Value) {
    let (hosts, user, mut cluster) = traced(3);
    user.sh(&format!(
        "mkdir proj; cd proj; echo 1 | tee a.py b.py c.py; git init -q; git add .; {COMMIT} first"
    ))
    .ok();
    (cluster["file_mounts"], cluster["rsync_exclude"]) =
        (json!({"~/proj": "proj"}), json!(["*.log"]));
    cluster["provider"]["worker_ips"] = json!([hosts[1].ip]);
    user.describe(&cluster);
    user.up();
    (hosts, user, cluster)
}

fn on_head(user: &User, script: &str) -> Outcome {
    user.run_args(&["exec", "c", &format!("cd proj && {script}")])
        .ok()
}

fn trash(host: &Host) -> String {
    host.root("cd /home/rig/.local/state/raylift/trash 2>/dev/null && grep -r '' --include='*.py' . | sed 's|.*/||' | sort | xargs; true").trim().into()
}

#[test]
fn a_download_keeps_local_edits_and_commits_and_says_what_it_did() {
    test(NEEDS, || {
        let (_hosts, user, _) = with_project();
        user.sh(&format!("cd proj; echo 2 >a.py; {COMMIT} second"))
            .ok();
        on_head(
            &user,
            "echo node >a.py; echo node >b.py; echo result >new.txt; echo line >run.log",
        );
        let state = || {
            user.sh("cd proj; cat a.py b.py new.txt; git fsck --strict && git log --format=%s")
                .ok()
                .stdout
        };
        user.run("rsync-down c")
            .ok()
            .says("copied 2 files")
            .says("a.py: it has changed here");
        assert_eq!(state(), "2\nnode\nresult\nsecond\nfirst\n");
        user.run("rsync-down c ~/proj/a.py proj/a.py")
            .exits(1)
            .says("--overwrite");
        user.run("rsync-down c ~/proj/a.py proj/a.py --overwrite")
            .ok();
        assert_eq!(state(), "node\nnode\nresult\nsecond\nfirst\n");

        // A version from another node may be the only one that is left.
        user.run_args(&[
            "exec",
            "c",
            "--node",
            "worker-1",
            "echo other >proj/new.txt",
        ])
        .ok();
        user.run("rsync-down c ~/proj/ proj --node worker-1")
            .exits(1)
            .says("is kept");
        assert_eq!(user.sh("cat proj/new.txt").stdout, "result\n");

        // A named path is copied although `rsync_exclude` matches it, or else it is an error.
        user.run("rsync-down c ~/proj/run.log here.log").ok();
        assert_eq!(user.sh("cat here.log").stdout, "line\n");
        user.run("rsync-down c ~/proj/none all -A")
            .exits(1)
            .says("none");
        user.run("rsync-down c ~/proj/new.txt all -A").ok();
        user.sh("cat all/head/new.txt").ok();
    });
}

#[test]
fn an_upload_keeps_what_only_the_node_changed_and_saves_what_both_did() {
    test(NEEDS, || {
        let (hosts, user, mut cluster) = with_project();
        on_head(&user, "mkdir out; echo old >out/result");
        user.run("rsync-down c").ok();
        on_head(
            &user,
            "echo new >out/result; echo node >a.py; echo node >b.py",
        );
        user.write("proj/a.py", "2\n");
        user.run("up c.yaml --dry-run")
            .ok()
            .says("proj/a.py")
            .says("saved in `~/.local/state/raylift/trash` for 7 days");
        assert_eq!(hosts[0].read("proj/a.py"), "node\n");
        user.up();
        let files = |host: &Host| {
            ["a.py", "b.py", "out/result"]
                .map(|name| host.read(&format!("proj/{name}")))
                .concat()
        };
        assert_eq!(
            (files(&hosts[0]), trash(&hosts[0])),
            ("2\nnode\nnew\n".into(), "a.py:node".into())
        );

        // A worker gets what was uploaded, and not the head's edits.
        cluster["provider"]["worker_ips"] = json!([hosts[1].ip, hosts[2].ip]);
        user.describe(&cluster);
        user.up();
        assert_eq!([files(&hosts[1]), files(&hosts[2])], ["2\n1\nold\n"; 2]);
    });
}

#[test]
fn a_repository_is_replaced_whole_or_not_at_all() {
    test(NEEDS, || {
        let (_hosts, user, _) = with_project();
        let log = || on_head(&user, "git fsck --strict && git log --format=%s").stdout;
        on_head(&user, &format!("echo node >b.py; {COMMIT} on-node"));
        user.sh("cd proj; git fetch -q . HEAD").ok();
        user.write("proj/a.py", "2\n");
        user.up();
        assert_eq!(log(), "on-node\nfirst\n");
        user.sh(&format!("cd proj; {COMMIT} local")).ok();
        user.run("up c.yaml -y").ok().says("proj/.git");
        assert_eq!(log(), "local\nfirst\n");
        on_head(&user, "git --git-dir $(find ~/.local/state/raylift/trash -name .git | head -n 1) log --format=%s")
            .says("on-node");
    });
}

#[test]
fn a_deleted_file_goes_to_the_trash_unless_that_could_be_a_mistake() {
    test(NEEDS, || {
        let (hosts, user, mut cluster) = with_project();
        let listed = |host: &Host| host.root("ls /home/rig/proj | xargs").trim().to_owned();
        on_head(&user, "echo node >b.py");
        user.sh("mv proj/a.py proj/renamed.py; rm proj/b.py").ok();
        user.run("up c.yaml -y")
            .ok()
            .says("proj/a.py")
            .says("deleted here");
        assert_eq!(
            [listed(&hosts[0]), listed(&hosts[1])],
            ["b.py c.py renamed.py", "c.py renamed.py"]
        );
        assert_eq!(
            [trash(&hosts[0]), trash(&hosts[1])],
            ["a.py:1", "a.py:1 b.py:1"]
        );

        cluster["rsync_exclude"] = json!(["c.py"]);
        user.describe(&cluster);
        user.up();
        user.sh("mv proj away; mkdir proj").ok();
        user.up();
        user.sh("rmdir proj; raylift up c.yaml -y; mv away proj");
        assert_eq!(
            listed(&hosts[1]),
            "c.py renamed.py",
            "excluded, empty and missing are not deleted"
        );

        hosts[1].root("rm -r /home/rig/.local/state/raylift/uploads");
        user.sh("mv proj/renamed.py proj/again.py").ok();
        user.up();
        assert_eq!(
            listed(&hosts[1]),
            "again.py c.py renamed.py",
            "with no record nothing is removed"
        );
    });
}

#[test]
fn rsync_up_and_start_leave_every_node_with_the_current_code() {
    test(NEEDS, || {
        let (hosts, user, _) = with_project();
        let everywhere = || hosts[0].read("proj/a.py") + &hosts[1].read("proj/a.py");
        user.write("proj/a.py", "2");
        user.run("rsync-up c").ok();
        assert_eq!(everywhere(), "22");
        user.write("proj/a.py", "3");
        assert_eq!(
            user.run("exec c.yaml --start -- cat proj/a.py").ok().stdout,
            "3"
        );
        assert_eq!(everywhere(), "33");
        user.write("other.py", "by name");
        user.run("rsync-up c other.py ~/proj/a.py").ok();
        user.run("rsync-up c").ok();
        assert_eq!(
            everywhere(),
            "33",
            "an upload by name is not the node's own edit"
        );
        // The nodes' tags are still those of the first `up`.
        user.write("proj/a.py", "1\n");
        user.up();
        assert_eq!(everywhere(), "1\n1\n");
    });
}

#[test]
fn nodes_from_before_there_were_records_get_them_while_nothing_has_changed() {
    test(NEEDS, || {
        let (hosts, user, _) = with_project();
        for command in ["up c.yaml -y", "rsync-down c"] {
            hosts[..2]
                .iter()
                .for_each(|host| drop(host.root("rm -r /home/rig/.local/state/raylift/uploads")));
            user.sh("rm -rf raylift/state/copies").ok();
            on_head(&user, "date +%N >b.py");
            user.run(command).ok().never_says("skipped");
            user.write("proj/a.py", command);
            let edited = hosts[0].read("proj/b.py");
            user.up();
            assert_eq!(
                (hosts[0].read("proj/b.py"), trash(&hosts[0])),
                (edited, String::new()),
                "{command}"
            );
        }
    });
}

#[test]
fn nested_mounts_read_only_directories_and_links_on_the_node_are_copied() {
    test(NEEDS, || {
        let (hosts, user, mut cluster) = traced(1);
        cluster["file_mounts"] = json!({"~/proj/inner": "inner", "~/proj": "proj"});
        user.describe(&cluster);
        user.sh("mkdir -p inner proj/{out,fixed}; touch inner/a proj/out/b proj/fixed/{c,d}; chmod 555 proj/fixed")
            .ok();
        user.up();
        user.run("rsync-down c").ok();
        assert!(!user.path("proj/inner").exists());
        on_head(&user, "mv out ~/disk; ln -s ~/disk out");
        user.sh("echo new | tee inner/a proj/out/b; rm proj/fixed/c")
            .ok();
        user.run("rsync-up c").ok();
        assert_eq!(
            hosts[0].root("cd /home/rig; cat proj/inner/a disk/b; ls proj/fixed"),
            "new\nnew\nd\n"
        );
    });
}

#[test]
fn the_trash_of_a_node_on_this_machine_outlasts_the_cluster() {
    let user = crate::user_without_ray();
    let commands = json!(["true"]);
    user.describe(&json!({
    "provider": {"type": "localhost"}, "file_mounts": {"~/proj": "proj"}, "min_workers": 0, "max_workers": 0,
    "head_start_ray_commands": commands, "worker_start_ray_commands": commands, "raylift": {"wait_for_ray": false},
    }));
    user.write("proj/a.py", "1");
    user.up();
    user.run_args(&["exec", "c.yaml", "echo node >~/proj/a.py"])
        .ok();
    user.write("proj/a.py", "2");
    user.up();
    user.run("down c.yaml -y").ok();
    assert_eq!(user.sh("grep -rh '' raylift/state/trash").stdout, "node\n");
}

#[test]
fn a_new_worker_leaves_a_directory_that_it_shares_with_the_head_alone() {
    test(NEEDS, || {
        let (hosts, user) = (Hosts::start_with(2, None, true), crate::user());
        let mut cluster = hosts.traced_cluster("c");
        (cluster["file_mounts"], cluster["raylift"]["autoscaler"]) =
            (json!({"~/proj": "proj"}), json!("head"));
        user.describe(&cluster);
        user.write("proj/a.py", "1");
        user.up();
        user.write("proj/a.py", "2");
        user.run("rsync-up c --node head").ok();
        hosts[0].take_trace();
        user.run("kill-random-node c -y --hard").ok();
        raylift_rig::until("the autoscaler has set it up again", || {
            hosts[0].read("trace").contains("start")
        });
        assert_eq!(
            hosts[0].root("cd /home/rig/proj; ls -A; cat a.py"),
            "a.py\n2"
        );
    });
}

#[test]
fn a_download_leaves_what_is_excluded_from_a_repository() {
    test(NEEDS, || {
        let (_hosts, user, mut cluster) = with_project();
        (cluster["rsync_exclude"], cluster["rsync_filter"]) =
            (json!([".git/own.log", "logs"]), json!([".gitignore"]));
        user.describe(&cluster);
        user.write("proj/.git/own.log", "mine");
        user.write("proj/.gitignore", "build/");
        user.up();
        on_head(
            &user,
            &format!("git checkout -qb build/fix; echo node >b.py; {COMMIT} on-node"),
        );
        user.run("rsync-down c").ok().never_says("skipped");
        assert_eq!(
            user.sh("cd proj; git log --format=%s; cat .git/own.log")
                .stdout,
            "on-node\nfirst\nmine"
        );
    });
}

#[test]
fn a_colleagues_older_checkout_needs_overwrite() {
    test(NEEDS, || {
        let (hosts, user, cluster) = with_project();
        let colleague = crate::user();
        colleague
            .sh(&format!("cp -a '{}' .", user.path("proj").display()))
            .ok();
        colleague.describe(&cluster);
        user.write("proj/a.py", "newer");
        user.up();
        for command in [
            "up c.yaml -y",
            "rsync-up c.yaml",
            "exec c.yaml --start true",
        ] {
            colleague.run(command).exits(1).says("--overwrite");
        }
        assert_eq!(hosts[0].read("proj/a.py"), "newer");
        colleague.run("up c.yaml -y --overwrite").ok();
        assert_eq!(hosts[1].read("proj/a.py"), "1\n");
        user.write("proj/a.py", "newest");
        user.run("rsync-up c")
            .exits(1)
            .says("has changed `~/proj/a.py`");
        user.run("rsync-up c --overwrite").ok();

        let third = crate::user();
        third
            .sh(&format!("cp -a '{}' .", user.path("proj").display()))
            .ok();
        third.describe(&cluster);
        third.up();
    });
}
