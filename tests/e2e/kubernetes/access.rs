//! Logins, and an API server that does not always answer.

use std::io::{BufRead, BufReader};

use raylift_rig::{Kubernetes, Need, Outcome};
use serde_json::{Value, json};

use super::{KUBERAY, test, up};

const FILES: &str = Kubernetes::DIRECTORY;

#[test]
fn every_kind_of_login_works_and_no_token_is_shown() {
    test(&[], &[KUBERAY], |kube, user| {
        user.up();
        let status = |before: &str| {
            user.sh(&format!("{before} raylift status c.yaml -vv"))
                .never_says("-token")
                .never_says("PRIVATE")
        };
        let write = |config: &Value| user.write(".kube/config", config.to_string());
        let log_in = |entry| write(&Kubernetes::kubeconfig(entry));
        let data = |name: &str| kube.admin(&format!("base64 -w0 {FILES}/{name}"));
        let ready = |outcome: Outcome| drop(outcome.ok().says("is ready").says("2 live nodes"));

        user.sh(&format!(
            "cp {FILES}/dev.* .kube; echo dev-token >.kube/token"
        ))
        .ok();
        // MicroK8s issues certificates of X.509 version 1.
        kube.admin(&format!(
            "cd {FILES}; /usr/bin/openssl req -new -key dev.key -subj /CN=dev | /usr/bin/openssl x509 -req -CA ca.crt -CAkey ca.key -out old.crt"
        ));
        // Its first token has run out.
        let script = r#"[[ $KUBERNETES_EXEC_INFO = *ExecCredential* ]] || exit 1; [ -e ran ] && token=$TOKEN; touch ran
            echo "{\"status\": {\"token\": \"${token:-old-token}\", \"expirationTimestamp\": \"2999-01-01T00:00:00Z\"}}""#;
        let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "bash", "args": ["-c", script], "env": [{"name": "TOKEN", "value": "dev-token"}]});
        for entry in [
            json!({"tokenFile": "token"}),
            json!({"client-certificate": "dev.crt", "client-key": "dev.key"}),
            json!({"client-certificate": format!("{FILES}/old.crt"), "client-key": "dev.key"}),
            json!({"client-certificate-data": data("dev.crt"), "client-key-data": data("dev.key")}),
            json!({"token": "admin-token", "as": "dev"}),
            json!({"exec": exec}),
        ] {
            log_in(entry);
            ready(status(""));
        }
        let asks = r#"echo open https://login.test >&2; until grep -qs 'open https' screen; do sleep 0.05; done
            [[ $KUBERNETES_EXEC_INFO = *'"interactive":true'* ]] && read -r word && echo "{\"status\": {\"token\": \"$word\"}}""#;
        log_in(json!({"exec": {"command": "bash", "args": ["-c", asks]}}));
        user.sh("echo dev-token | script -qefc 'raylift status c.yaml' screen && rm screen")
            .ok()
            .says("is ready");
        log_in(json!({"token": "wrong-token"}));
        status("").exits(1).says("refuses your login");
        log_in(json!({"exec": {"command": "no-such-login", "installHint": "get it from IT"}}));
        status("")
            .exits(1)
            .says("`no-such-login`")
            .says("get it from IT");

        let mut config = Kubernetes::kubeconfig(json!({"token": "dev-token"}));
        for (cluster, works) in [
            (json!({}), false),
            (json!({"insecure-skip-tls-verify": true}), true),
            (
                json!({"certificate-authority-data": data("ca.crt"), "tls-server-name": "kube.test"}),
                true,
            ),
            (
                json!({"certificate-authority-data": data("ca.crt"), "tls-server-name": "wrong.test"}),
                false,
            ),
        ] {
            config["clusters"][0]["cluster"] = cluster;
            config["clusters"][0]["cluster"]["server"] = Kubernetes::URL.into();
            write(&config);
            if works {
                ready(status(""))
            } else {
                drop(status("").exits(1).says("cannot trust"))
            }
        }

        // The first file chooses the context. The cluster's name goes on meaning the one that it was launched with.
        kube.log_in(user, "dev");
        let context = json!({"name": "there", "context": {"cluster": "k", "user": "u", "namespace": "other"}});
        user.write(
            "first",
            format!(
                "\u{feff}{}\r\n",
                json!({"current-context": "there", "contexts": [context]})
            ),
        );
        let two = "export KUBECONFIG=missing:first:.kube/config;";
        status(two).exits(1).says(r#"in the namespace "other""#);
        ready(user.sh(&format!("{two} raylift status c")));
        user.describe(&Kubernetes::cluster(json!({"context": "test"}), 1));
        ready(status(two));
        user.describe(&Kubernetes::cluster(json!({"context": "tset"}), 1));
        status(two)
            .exits(2)
            .says("no context `tset`")
            .says("`there`, `test`");

        user.sh("rm -r .kube").ok();
        let direct = json!({"server": Kubernetes::URL, "token": "dev-token", "namespace": "lab", "certificate_authority": format!("{FILES}/ca.crt")});
        user.describe(&Kubernetes::cluster(direct, 1));
        ready(status(""));

        user.write("pod.yaml", Kubernetes::cluster(json!({}), 1).to_string());
        user.run("status pod.yaml -n d")
            .exits(1)
            .says("not logged in");
        kube.admin(&format!(
            "kubectl create serviceaccount pod; kubectl create rolebinding pod --role raylift --serviceaccount lab:pod
            mkdir -p /var/run/secrets/kubernetes.io/serviceaccount; cd $_
            kubectl create token pod >token; echo lab >namespace; cp {FILES}/ca.crt ."
        ));
        ready(user.sh("KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=6443 raylift status pod.yaml"));
        assert!(!user.has_stored("-token"));
    });
}

#[test]
fn conflicts_paging_a_restarted_server_and_an_expired_token_are_survived() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        user.write(
            ".kube/config",
            Kubernetes::kubeconfig(json!({"tokenFile": "token"})).to_string(),
        );
        user.write(".kube/token", "dev-token");
        kube.set(json!({"paused": true}));
        let mut waiting = user.spawn("up c.yaml -y --events-fd 1");
        let mut events = BufReader::new(waiting.stdout.take().unwrap())
            .lines()
            .map_while(Result::ok);
        assert!(events.any(|event| event.contains("no status yet")));
        kube.ask("stop_server", json!({}));
        user.write(".kube/token", "next-token");
        kube.ask("start_server", json!({"token": "next-token"}));
        kube.set(json!({"paused": false}));
        let rest: String = events.collect();
        Outcome::from(waiting.wait_with_output().unwrap()).ok();
        assert!(rest.contains("is ready"), "{rest}");

        // Someone changes the cluster while the question is on the screen.
        user.describe(&Kubernetes::cluster(json!({}), 2));
        let label = format!(
            "{} --kubeconfig {FILES}/admin label raycluster c late=1",
            Kubernetes::kubectl().display()
        );
        let answer =
            format!("until grep -qs Apply screen; do sleep 0.05; done; {label} >&2; echo y");
        user.sh(&format!(
            "({answer}) | script -qefc 'raylift up c.yaml -v' screen"
        ))
        .ok()
        .says("409 Conflict")
        .says("3 nodes");
        assert_eq!(kube.get("raycluster c")["metadata"]["labels"]["late"], "1");

        kube.set(json!({"paused": true}));
        let mut body = kube.get("raycluster c");
        body["metadata"] = json!({"name": "many"});
        kube.ask(
            "create_many",
            json!({"plural": "rayclusters", "namespace": "other", "body": body, "count": 510}),
        );
        let all = [
            "list",
            "--provider",
            "kubernetes",
            "--set",
            "namespace=*",
            "--json",
            "-v",
        ];
        user.run_args(&all)
            .exits(1)
            .says(r#"cannot list resource "rayclusters""#);
        assert_eq!(
            user.run("list --provider kubernetes --json").json()[0]["nodes"],
            3
        );
        kube.log_in(user, "admin");
        assert_eq!(
            user.run_args(&all)
                .ok()
                .says("continue=")
                .json()
                .as_array()
                .unwrap()
                .len(),
            511
        );
        up(
            user,
            &Kubernetes::cluster(json!({"namespace": "other"}), 1),
            "",
        )
        .exits(1)
        .says("is in namespace lab");
    });
}
