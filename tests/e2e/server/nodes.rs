//! The commands that use a cluster's nodes, from this machine and through a server.

use std::io::Read;
use std::net::TcpStream;

use raylift_rig::{Hosts, Kubernetes, Need, Outcome, Server, Tenant, User, test, until};
use serde_json::{Value, json};

use super::platforms::give_kubeconfig;
use super::ray::trust;
use crate::kubernetes::streams;

fn tenant_of(server: &Server, hosts: &Hosts) -> Tenant {
    let lab = server.tenant(
        "lab",
        &json!({"allow": {"ssh": true, "networks": ["10.88.0.0/24"]}}),
    );
    hosts.iter().for_each(|host| trust(host, &lab));
    lab
}

/// A server logs in with the tenant's own key.
fn without_key(mut cluster: Value) -> Value {
    cluster["auth"] = json!({"ssh_user": "rig"});
    cluster
}

/// Runs each line on a new cluster, and gives its status and its two streams.
fn transcript(user: &User, cluster: &Value, lines: &[(&str, i32, &str)]) -> Vec<String> {
    user.describe(cluster);
    user.up();
    let home = user.path("").display().to_string();
    let run = |(line, status, text): &(&str, i32, &str)| {
        let outcome = user.sh(&format!("set -o pipefail; {line}"));
        let is_right = outcome.status == Some(*status)
            && (outcome.stdout.clone() + &outcome.stderr).contains(text);
        assert!(
            is_right,
            "`{line}` should end with {status} and print {text:?}: {outcome:#?}"
        );
        // Nodes answer in any order.
        let sorted = |text: &str| {
            let mut lines: Vec<_> = text.lines().map(|line| line.replace(&home, "~/")).collect();
            lines.sort();
            lines.join("\n")
        };
        format!(
            "$ {line}\n{}\nstderr:\n{}",
            sorted(&outcome.stdout),
            sorted(&outcome.stderr)
        )
    };
    let said = lines.iter().map(run).collect();
    user.run("down c -y").ok();
    said
}

#[track_caller]
fn assert_same(local: Vec<String>, served: Vec<String>) {
    let different: Vec<_> = local
        .iter()
        .zip(&served)
        .filter(|(one, other)| one != other)
        .collect();
    let shown = different
        .iter()
        .map(|(one, other)| format!("locally:\n{one}\nthrough the server:\n{other}\n\n"));
    assert!(different.is_empty(), "{}", shown.collect::<String>());
}

/// Each line has the status that it must end with, and text that it must print.
const ON_HOSTS: &[(&str, i32, &str)] = &[
    (
        "echo input | raylift exec c 'cat; echo problem >&2; exit 9'",
        9,
        "input",
    ),
    ("raylift exec c 'exit 255'", 255, ""),
    (
        "raylift exec c -A 'hostname; [ $HOSTNAME != host2 ]'",
        1,
        "worker-1 | host2",
    ),
    (
        "raylift exec c --node 10.88.0.12 --json hostname",
        0,
        "host2",
    ),
    ("raylift exec c --node nobody true", 1, "worker-1"),
    (
        "head -c 9000000 /dev/urandom >in; raylift exec c cat <in | cmp - in",
        0,
        "",
    ),
    ("raylift exec c yes | head -1; true", 0, "y"),
    (
        "echo 'import sys; print(*sys.argv[1:])' >s.py; raylift submit c s.py a --b",
        0,
        "a --b",
    ),
    ("raylift get-worker-ips c", 0, "10.88.0.12"),
    (
        "mkdir -p 'a b'; echo one >\"a b/it's\"; raylift rsync-up c 'a b/' '~/up' -A",
        0,
        "2 nodes",
    ),
    (
        "raylift exec c -A 'cat up/*; hostname >up/new'",
        0,
        "worker-1 | one",
    ),
    (
        "raylift rsync-down c '~/up/new' all -A; cat all/*/new",
        0,
        "host2",
    ),
    (
        "echo mine >kept; raylift rsync-down c '~/up/new' kept",
        1,
        "`--overwrite`",
    ),
    (
        "raylift rsync-down c '~/none' here 2>&1 | grep -c 'No such file' | grep -c '^[1-9]'",
        1,
        "1",
    ),
    (
        "echo 2 >data/a; raylift rsync-up c.yaml 2>/dev/null; raylift exec c -A 'cat data/a'",
        0,
        "worker-1 | 2",
    ),
    (
        "echo 3 >data/a; raylift sync c.yaml 2>/dev/null; raylift exec c -A 'cat data/a'",
        0,
        "worker-1 | 3",
    ),
    (
        "raylift exec c 'echo 4 >data/a'; raylift rsync-down c.yaml; cat data/a",
        0,
        "4",
    ),
    (
        "raylift ssh-config c >config; ssh -F config c-worker-1 hostname",
        0,
        "host2",
    ),
    (
        "scp -qOF config c-head:up/new copied; cat copied",
        0,
        "host1",
    ),
    (
        "raylift cluster-dump c -o all.tgz --no-pip; tar -tzf all.tgz",
        0,
        "worker-1.tar.gz",
    ),
    (
        "raylift doctor c.yaml --json 2>/dev/null | grep -c '\"verdict\": *\"error\"'",
        1,
        "0",
    ),
    ("raylift env c", 2, "tunnel c --client"),
    (
        "raylift kill-random-node c -y --hard 2>/dev/null",
        0,
        "10.88.0.12",
    ),
    ("raylift kill-random-node c -y", 1, "worker"),
    (
        "echo 5 >data/a; raylift sync c.yaml 2>/dev/null; raylift get-worker-ips c | grep -c 10.88",
        1,
        "on 1 node",
    ),
];

#[test]
fn commands_print_the_same_through_a_server() {
    test(&[Need::Hosts, Need::Ray], || {
        let (hosts, server) = (Hosts::start(2), Server::start(crate::user(), ""));
        let (local, lab) = (crate::user(), tenant_of(&server, &hosts));
        let mut cluster = hosts.traced_cluster("c");
        cluster["file_mounts"] = json!({"~/data": "data"});
        cluster["raylift"]["autoscaler"] = json!("off");
        let run = |user: &User, cluster: &Value| {
            for host in hosts.iter() {
                host.root("cd /home/rig; rm -rf up data .local");
            }
            user.write("data/a", "1");
            transcript(user, cluster, ON_HOSTS)
        };
        assert_same(run(&local, &cluster), run(&lab, &without_key(cluster)));
    });
}

#[test]
fn only_its_owner_syncs_or_stops_a_cluster_and_new_workers_get_the_synced_files() {
    test(&[Need::Hosts], || {
        let (hosts, server) = (Hosts::start(2), Server::start(crate::user(), ""));
        let (lab, colleague) = (tenant_of(&server, &hosts), crate::user());
        let mut cluster = without_key(hosts.traced_cluster("c"));
        cluster["file_mounts"] = json!({"~/data": "data"});
        cluster["raylift"]["autoscaler"] = json!("head");
        colleague
            .run_with_input(&["login", &server.url], &server.new_token("lab", "member"))
            .ok();
        for user in [&*lab, &colleague] {
            user.write("data/a", "first");
            user.describe(&cluster);
        }
        lab.up();
        colleague
            .run("sync c.yaml")
            .exits(1)
            .says("only its owner")
            .never_says("--adopt");
        colleague
            .run("exec c --stop -- touch ran")
            .exits(1)
            .says("belongs to")
            .says("leave out `--stop`");
        assert!(!hosts[0].home().join("ran").exists());

        lab.write("data/a", "second");
        lab.run("sync c.yaml").ok().never_says("ready");
        hosts[1].root("rm -r /home/rig/data");
        lab.run("kill-random-node c -y --hard").ok();
        until("the autoscaler has set up another worker", || {
            hosts[1].read("data/a") == "second"
        });
    });
}

#[test]
fn a_terminal_and_a_port_last_until_their_token_is_revoked() {
    test(&[Need::Hosts, Need::Ray, Need::Program("tmux")], || {
        let (hosts, server) = (Hosts::start(1), Server::start(crate::user(), ""));
        let lab = tenant_of(&server, &hosts);
        lab.describe(&without_key(hosts.traced_cluster("c")));
        lab.up();
        let keys = hosts[0].read(".ssh/authorized_keys");
        lab.sh("raylift ssh-config c >config && ssh -F config c-head true")
            .ok();
        assert_eq!(hosts[0].read(".ssh/authorized_keys"), keys);

        let tmux = |args: &str| lab.sh(&format!("tmux -S socket {args}")).ok().stdout;
        let sees = |text: &str| until(text, || tmux("capture-pane -p").contains(text));
        tmux("new -d -x 132 -y 43 'raylift attach c; echo ended $?; sleep 600'");
        sees("rig@host1");
        tmux("send-keys 'stty size' Enter");
        sees("43 132");
        tmux("send-keys 'while sleep 0.1; do stty size; done' Enter");
        tmux("resize-window -x 100 -y 30");
        sees("30 100");
        // Neither of these is for the server's own ssh.
        tmux("send-keys C-c Enter '~.' Enter 'echo still $((6 * 7))' Enter");
        sees("still 42");

        let serve = "import socket\ns = socket.create_server(('127.0.0.1', 7000))\nwhile True:\n with s.accept()[0] as c: c.send(b'hello')";
        lab.write("serve.py", serve);
        let submit = lab.spawn("submit c serve.py -p 7000");
        until("the port answers", || {
            let mut text = String::new();
            let _ = TcpStream::connect("127.0.0.1:7000")
                .and_then(|mut port| port.read_to_string(&mut text));
            text == "hello"
        });
        lab.run("audit").ok().says("node.connect");

        let id = server.get("lab/tokens")["items"][0]["id"].take();
        server
            .operator
            .run(&format!(
                "token revoke {} --tenant lab",
                id.as_str().unwrap()
            ))
            .ok();
        sees("ended 255");
        Outcome::from(submit.wait_with_output().unwrap()).exits(255);
        until("the commands have ended", || {
            hosts[0].processes().is_empty()
        });
    });
}

const WITH_RAY: &[(&str, i32, &str)] = &[
    ("raylift request-resources c --num-cpus 1", 0, "CPU"),
    (
        "raylift exec c 'ray status' >/dev/null; raylift request-resources c --bundles '[{\"CPU\":64}]'",
        0,
        "64",
    ),
    ("raylift request-resources c --clear --json", 0, "bundles"),
    (
        "python -c \"import raylift, ray\nwith raylift.Cluster('c').connect(): print(ray.get(ray.remote(lambda: __import__('socket').gethostname()).remote()))\" 2>/dev/null",
        0,
        "host1",
    ),
    (
        "mkdir -p app; raylift job submit c --working-dir app --download out -- sh -c 'hostname >out' >/dev/null 2>&1; cat app/out",
        0,
        "host1",
    ),
    (
        "raylift doctor c.yaml --json | grep -c '\"verdict\": *\"error\"'",
        1,
        "0",
    ),
];

#[test]
fn ray_is_reached_in_the_same_way_through_a_server() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, server) = (Hosts::start(1), Server::start(crate::user(), ""));
        let (mut local, mut served) = (crate::user(), crate::user());
        let token = tenant_of(&server, &hosts).token;
        served.run_with_input(&["login", &server.url], &token).ok();
        for user in [&mut local, &mut served] {
            let package = raylift_rig::checkout().join("python").display().to_string();
            user.variables.extend([
                ("PYTHONPATH".into(), package),
                ("PYTHONDONTWRITEBYTECODE".into(), "1".into()),
            ]);
        }
        let cluster = hosts.ray_cluster("c");
        assert_same(
            transcript(&local, &cluster, WITH_RAY),
            transcript(&served, &without_key(cluster), WITH_RAY),
        );
    });
}

#[test]
fn pods_are_reached_through_a_server() {
    test(&Kubernetes::NEEDS, || {
        let (kube, server) = (Kubernetes::start(), Server::start(crate::user(), ""));
        kube.install(&["raycluster-kuberay-1.7"]);
        let lab = server.tenant("lab", &super::policy(json!({})));
        give_kubeconfig(&kube, &lab);
        lab.describe(&Kubernetes::cluster(json!({"env": {"WORD": "sesame"}}), 0));
        lab.run("up c.yaml -y").ok();
        streams::commands(&lab);
        lab.write("work/file", "there and back");
        lab.run("rsync-up c work ~/").ok();
        lab.run("rsync-down c ~/work/ back").ok();
        lab.sh("diff -r work back").ok();
        let (mut child, opened) = streams::tunnel(&lab, "-p 0:8265");
        streams::get(
            &lab,
            &format!("http://127.0.0.1:{}/api/jobs/", opened["ports"]["8265"]),
        )
        .ok()
        .says("[]");
        child.kill().and_then(|()| child.wait()).unwrap();
    });
}

#[test]
fn a_runs_results_outlast_a_small_quota_and_an_unfinished_download() {
    test(&[Need::Full, Need::Hosts, Need::Ray], || {
        let (hosts, server) = (Hosts::start(1), Server::start(crate::user(), ""));
        let lab = tenant_of(&server, &hosts);
        let set_limit = |mib: u32| {
            let allow = json!({"ssh": true, "networks": ["10.88.0.0/24"]});
            server.set_policy(
                "lab",
                &json!({"allow": allow, "limits": {"upload_mib": mib}}),
            );
        };
        set_limit(1);
        lab.describe(&without_key(hosts.ray_cluster("c")));
        lab.write("app/job.sh", "head -c 2000000 /dev/zero >out");
        let start = || crate::runs::detach(&lab, "--working-dir app --download out", "bash job.sh");
        let id = start();
        let waits = |id: &str| {
            until("it waits for a higher limit", || {
                let status = lab.run(&format!("runs status {id}"));
                status
                    .stdout
                    .contains("`upload_mib` of 1, so its cluster is kept")
            });
        };
        waits(&id);
        let advice = lab.run("runs list").ok().stderr;
        let command = advice.split('`').find(|part| part.starts_with("raylift "));
        lab.sh(&format!("{} --to saved", command.unwrap())).ok();
        assert_eq!(lab.sh("wc -c <saved/out").ok().stdout.trim(), "2000000");
        lab.run(&format!("runs cancel {id}"))
            .exits(2)
            .says("only on its cluster");
        let cancel = format!("POST /v1/tenants/lab/runs/{id}/cancel");
        assert_eq!(server.call(&lab.token, &cancel, &Value::Null).0, 409);
        lab.run(&format!("runs cancel {id} --discard-results")).ok();
        lab.run(&format!("runs download {id} --to copy"))
            .exits(1)
            .says("not all of the job's files")
            .says("some files were not stored");

        lab.write("app/endless.sh", "bash job.sh; echo written; sleep 600");
        let attached =
            lab.spawn("run c.yaml -y --working-dir app --download out -- bash endless.sh");
        let latest = || lab.run("runs list --json").json()[1]["id"].clone();
        until("it has begun", || latest().is_string());
        let id = latest().as_str().unwrap().to_owned();
        until("it has written its file", || {
            lab.run(&format!("runs logs {id}"))
                .stdout
                .contains("written")
        });
        raylift_rig::signal(attached.id(), "INT");
        raylift_rig::Outcome::from(attached.wait_with_output().unwrap())
            .exits(1)
            .says("--discard-results");
        waits(&id);
        assert!(hosts[0].is_claimed());
        lab.run(&format!("runs cancel {id} --discard-results")).ok();
        until("its cluster is removed", || !hosts[0].is_claimed());

        let id = crate::runs::detach(&lab, "--working-dir app --download out", "bash endless.sh");
        until("it has written its file", || {
            lab.run(&format!("runs logs {id}"))
                .stdout
                .contains("written")
        });
        lab.run(&format!("runs cancel {id}"))
            .exits(2)
            .says("only on its cluster");
        lab.run(&format!("runs cancel {id} --discard-results")).ok();
        until("its cluster is removed", || !hosts[0].is_claimed());

        let id = start();
        waits(&id);
        set_limit(3);
        lab.run(&format!("runs wait {id}")).ok();
        assert!(!hosts[0].is_claimed());

        let is_delivered = || server.get(&format!("lab/runs/{id}"))["download"]["delivered"].take();
        let route = format!("/v1/tenants/lab/runs/{id}/files");
        let call = |token: &str, line: String| server.call(token, &line, &Value::Null).0;
        assert_eq!(call(&lab.token, format!("GET {route}")), 200);
        let colleague = server.new_token("lab", "member");
        assert_eq!(call(&colleague, format!("POST {route}/confirm")), 200);
        lab.write("copy/out", "mine");
        lab.run(&format!("runs download {id} --to copy")).exits(1);
        assert_eq!(is_delivered(), false);
        lab.run(&format!("runs download {id} --to copy --overwrite"))
            .ok();
        assert_eq!(lab.sh("wc -c <copy/out").ok().stdout.trim(), "2000000");
        assert_eq!(is_delivered(), true);
    });
}
