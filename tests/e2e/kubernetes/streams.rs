//! Commands, files, ports and logs, which the real API server carries to the stand-in for the kubelet.

use std::io::{BufRead, BufReader};
use std::process::Child;

use raylift_rig::{Kubernetes, Need, Outcome, User, signal, until};
use serde_json::{Value, json};

use super::{KUBERAY, comes_to_be, pods, test, up, withdraw};

fn exec(user: &User, command: &str) -> Outcome {
    user.run_args(&["exec", "c", command])
}

/// A running `tunnel`, and what it has printed.
pub(crate) fn tunnel(user: &User, flags: &str) -> (Child, Value) {
    let mut child = user.spawn(&format!("tunnel c --json {flags}"));
    let printed = BufReader::new(child.stdout.take().unwrap());
    let opened = serde_json::Deserializer::from_reader(printed)
        .into_iter()
        .next();
    let opened: Value = opened.unwrap().unwrap();
    assert!(opened["error"].is_null(), "{opened}");
    (child, opened)
}

pub(crate) fn get(user: &User, url: &str) -> Outcome {
    user.sh(&format!(
        "python3 -c 'import urllib.request as r; print(r.urlopen(\"{url}\").read())'"
    ))
}

pub(crate) fn commands(user: &User) {
    let both = exec(user, "echo $WORD; echo said >&2; exit 7").exits(7);
    assert_eq!((&*both.stdout, &*both.stderr), ("sesame\n", "said\n"));
    exec(user, "exit 255").exits(255).never_says("lost");
    user.sh("head -c 3000000 /dev/urandom >in; raylift exec c cat <in >out && cmp in out")
        .ok();
    let terminal = "stty cols 132 rows 43; raylift attach c; echo ended $?; stty | grep -c icanon";
    user.sh(&format!(
        "(until grep -qs '[$#] $' screen; do sleep 0.05; done; echo 'sleep 0.5; stty size; tty; exit 3'; \
         until grep -qs ended screen; do sleep 0.05; done) | script -qfc '{terminal}' screen; rm screen"
    ))
    .says("43 132")
    .says("/dev/pts/")
    .says("ended 3\r\n0");
}

#[test]
fn a_shell_files_ports_and_logs_work_with_the_role_of_the_docs_and_so_does_kubectl() {
    test(&[], &[KUBERAY], |kube, user| {
        up(
            user,
            &Kubernetes::cluster(json!({"env": {"WORD": "sesame"}}), 1),
            "",
        )
        .ok();
        let [(head, _), (worker, _)] = &pods(kube)[..] else {
            panic!()
        };
        commands(user);
        user.run("exec c -A -- echo ok")
            .ok()
            .says("head | ok")
            .says(&format!("{worker} | ok"));
        let home = |node: &str| {
            user.run(&format!("exec c --node {node} -- printenv HOME"))
                .ok()
                .stdout
        };
        assert!(home("head") == home(head) && home(head) != home(worker));
        user.run("exec c --node nobody true").exits(1).says(worker);
        assert_eq!(
            kube.ask("take_streams", json!({})),
            json!(["exec over SPDY/3.1", "portForward over websocket"])
        );

        // What a command leaves in the background stays, and a command whose client is killed does not.
        exec(user, "sleep 7771 &").ok();
        let mut client = user.spawn("exec c -- sleep 7772");
        until("it runs", || {
            user.sh("pgrep -fx 'sleep 7772'").status == Some(0)
        });
        client.kill().and_then(|()| client.wait()).unwrap();
        until("it has ended", || {
            user.sh("pgrep -fx 'sleep 7772'").status != Some(0)
        });
        user.sh("pgrep -fx 'sleep 7771'").ok();

        user.write("work/sub/it's \"odd\"\n*", "odd");
        user.sh("echo mine >work/run; chmod +x work/run; ln -s run work/link; mkdir work/empty")
            .ok();
        user.run("rsync-up c work ~/ -A").ok().says("2 nodes");
        user.run("rsync-up c work/run ~/single").ok();
        exec(user, "[ -x ~/single ] && echo result >~/work/sub/new").ok();
        user.run("rsync-down c ~/work/ back").ok();
        user.run("rsync-down c ~/single one").ok();
        user.sh("rm back/sub/new && diff -r --no-dereference work back && [ -x back/run ] && cmp one work/run").ok();
        user.write("one", "edited here");
        user.run("rsync-down c ~/single one")
            .exits(1)
            .says("`--overwrite`");
        user.run("rsync-down c ~/absent x")
            .exits(1)
            .says("No such file");
        user.run("rsync-up c work /proc/no")
            .exits(1)
            .says("cannot copy");
        user.run("rsync-up c")
            .exits(2)
            .says("a source and a target");

        // The dashboard stands for any port, such as Serve's.
        let (mut child, opened) = tunnel(user, "-p 0:8265 -p 0:8000");
        let url = |port: &str| format!("http://127.0.0.1:{}/api/jobs/", opened["ports"][port]);
        get(user, &url("8265")).ok().says("[]");
        get(user, &url("8000")).exits(1);
        kube.admin(&format!("kubectl delete pod {head}"));
        get(user, &url("8265")).ok();
        get(
            user,
            &format!("{}/api/jobs/", opened["dashboard"].as_str().unwrap()),
        )
        .ok();
        signal(child.id(), "INT");
        child.wait().unwrap();
        Outcome::from(child.wait_with_output().unwrap())
            .ok()
            .says("nothing listens on port 8000");
        comes_to_be(user, "ready", "");

        let log = format!("{}\n", "x".repeat(999)).repeat(3000) + "last words\n";
        kube.ask(
            "crash",
            json!({"kind": "worker", "reason": "OOMKilled", "log": log, "stays_down": true}),
        );
        comes_to_be(
            user,
            "degraded",
            "ran out of memory (OOMKilled); CrashLoopBackOff",
        );
        user.run(&format!("exec c --node {worker} true"))
            .exits(1)
            .says("ran out of memory");
        user.run("logs c")
            .ok()
            .says("head | Ray has started in c-head")
            .says(&format!("{worker} | last words"));
        user.run("logs c --lines 5000")
            .says("previous container `ray-worker`, which ran out of memory (OOMKilled)");
        user.run("tunnel c --client")
            .exits(1)
            .says("client server is not listening");
        kube.ask("crash", json!({"kind": "worker"}));
        // Ray is down, and its container still runs.
        kube.ask("stop_ray", json!({}));
        comes_to_be(user, "starting", "the head is not ready");
        user.run("job list c").exits(1);
        exec(user, "true").ok();
        user.sh("raylift cluster-dump c --no-pip -o dump.tar.gz && tar -tzf dump.tar.gz")
            .ok()
            .says("head.tar.gz")
            .says(worker);

        let head = &pods(kube)[0].0;
        kube.ask("take_streams", json!({}));
        let by_kubectl = kube.admin(&format!(
            "echo in | kubectl exec -i {head} -- sh -c 'cat; echo $WORD; exit 5' 2>&1 || echo $?; kubectl logs {head}
            coproc kubectl port-forward {head} 18265:8265; read -r <&$COPROC
            python3 -c 'import urllib.request as r; print(r.urlopen(\"http://127.0.0.1:18265/api/jobs/\").status)'; kill %%"
        ));
        let expected = format!(
            "in\nsesame\ncommand terminated with exit code 5\n5\nRay has started in {head}\n200\n"
        );
        assert_eq!(by_kubectl, expected);
        assert_eq!(
            kube.ask("take_streams", json!({})),
            json!(["exec over SPDY/3.1", "portForward over SPDY/3.1"])
        );
    });
}

#[test]
fn an_api_server_that_has_only_the_older_protocol_carries_commands_too() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        kube.ask("stop_server", json!({}));
        let flags = "--feature-gates=TranslateStreamCloseWebsocketRequests=false";
        kube.ask(
            "start_server",
            json!({"token": "dev-token", "flags": flags}),
        );
        up(
            user,
            &Kubernetes::cluster(json!({"env": {"WORD": "sesame"}}), 0),
            "",
        )
        .ok();
        commands(user);
        assert_eq!(
            kube.ask("take_streams", json!({}))[0],
            "exec over websocket"
        );

        let mut child = user.command(&["exec", "c", "echo begun; sleep 600"]);
        let mut child = child
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        output.read_line(&mut String::new()).unwrap();
        kube.ask("drop_streams", json!({}));
        Outcome::from(child.wait_with_output().unwrap())
            .exits(255)
            .says("was lost");
    });
}

#[test]
fn doctor_prints_the_role_that_is_missing() {
    test(&[Need::Full], &[KUBERAY, "kueue"], |kube, user| {
        super::add_queue(kube);
        let mut file = Kubernetes::cluster(
            json!({"queue": {"name": "team"}, "ingress": {"domain": "apps.test", "tls_secret": "tls"}, "ray_version": "2.61.0"}),
            1,
        );
        file["raylift"] = json!({"autostop": {"action": "delete", "idle_minutes": 30}});
        user.describe(&file);
        user.run("doctor c.yaml")
            .ok()
            .says("you have all that the file needs")
            .never_says("warning");
        withdraw(kube, "pods/exec");
        user.run("doctor c.yaml")
            .ok()
            .says("warning")
            .says(r#"resources: [pods/exec], verbs: [get, create]"#);

        kube.admin("kubectl delete rolebinding dev");
        let printed = user.run("doctor c.yaml").exits(1).stdout;
        let role = &printed[printed.find("apiVersion").unwrap()..];
        kube.admin(&format!("kubectl apply -f - <<'E'\n{role}\nE\nkubectl create rolebinding dev --role raylift-c --user dev"));
        user.run("doctor c.yaml").ok().never_says("warning");
        user.up();
        exec(user, "true").ok();
        user.run("logs c").ok();
        user.run("down c -y").ok();
    });
}
