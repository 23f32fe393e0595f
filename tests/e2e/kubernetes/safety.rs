//! Edits that would end a working cluster, and who can get in or read a secret.

use raylift_rig::{Kubernetes, Need};
use serde_json::{Value, json};

use super::{KUBERAY, OLD_KUBERAY, comes_to_be, names, pods, test, up};

fn file(provider: Value) -> Value {
    Kubernetes::cluster(provider, 1)
}

#[test]
fn a_spec_that_kuberay_refuses_ends_no_pod_and_recreate_counts_as_a_restart() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        let refused = file(json!({"image": "ray:2", "env": {"REDIS_USERNAME": "me"}}));
        up(user, &refused, "")
            .exits(1)
            .says("cannot set redis username");
        up(user, &file(json!({})), "--update").ok();
        let before = pods(kube);
        for _ in 0..2 {
            up(user, &refused, "--update")
                .exits(2)
                .says("cannot set redis username")
                .says("no pod was ended");
            assert_eq!(pods(kube), before);
        }
        comes_to_be(user, "degraded", "KubeRay refuses its spec");

        let mut recreate = file(json!({"spec": {"upgradeStrategy": {"type": "Recreate"}}}));
        up(user, &recreate, "--update").ok();
        let before = pods(kube);
        kube.ask("add_job", json!({"entrypoint": "python train.py"}));
        recreate["available_node_types"]["w"]["min_workers"] = json!(2);
        recreate["available_node_types"]["more"] =
            json!({"resources": {"CPU": 1}, "min_workers": 1});
        up(user, &recreate, "").exits(1).says("all pods restart");
        up(user, &recreate, "--no-restart").ok();
        assert!(pods(kube).len() == 3 && before.iter().all(|pod| pods(kube).contains(pod)));

        super::withdraw(kube, "events");
        up(user, &recreate, "--update --interrupt-jobs")
            .exits(1)
            .says("`list` on `events`");

        let other = file(json!({"namespace": "other"}));
        kube.admin("kubectl create clusterrolebinding dev --clusterrole cluster-admin --user dev");
        user.write("other.yaml", other.to_string());
        user.run("down other.yaml -y").ok().says("does not exist");
        assert_eq!(names(kube, "rayclusters"), "c");
    });
}

#[test]
fn an_exposed_dashboard_gets_a_token_that_clients_are_given() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        let ingress = json!({"domain": "apps.test"});
        let mode = || kube.get("raycluster c")["spec"]["authOptions"]["mode"].take();
        let client_token = || {
            user.sh(r#"eval "$(raylift env c)"; echo $RAY_AUTH_MODE $(cat $RAY_AUTH_TOKEN_PATH)"#)
                .ok()
                .stdout
        };
        up(user, &file(json!({"ingress": ingress})), "")
            .exits(1)
            .says("auth_mode: disabled");
        up(
            user,
            &file(json!({"ingress": ingress, "ray_version": "2.40.0"})),
            "",
        )
        .exits(1)
        .says("Ray 2.52");

        // One that is open already stays as it is.
        let mut open = file(json!({"ingress": ingress, "image": "rayproject/ray:2.60.0-py312"}));
        open["auth_mode"] = json!("disabled");
        up(user, &open, "").ok().never_says("whoever reaches");
        open.as_object_mut().unwrap().remove("auth_mode");
        up(user, &open, "")
            .ok()
            .says("needed no change")
            .says("whoever reaches the dashboard");
        up(
            user,
            &file(json!({"image": "rayproject/ray:2.60.0-py312"})),
            "",
        )
        .ok();
        assert_eq!(mode(), Value::Null);

        up(user, &open, "").exits(1).says("all pods restart");
        up(user, &open, "--update").ok().says("has no `tls_secret`");
        assert_eq!(
            (mode(), names(kube, "ingresses"), user.up()),
            (json!("token"), "ray-dashboard-c".into(), String::new())
        );
        assert!(client_token().starts_with("token ray-token-"));

        open["provider"]["env"] = json!({"RAY_AUTH_TOKEN": "${secret:TOKEN}"});
        user.run_with_input(&["secret", "set", "TOKEN"], "of-my-own")
            .ok();
        up(user, &open, "--update").ok();
        assert_eq!(client_token(), "token of-my-own\n");

        let by_login = json!({"ray_version": "2.61.0", "spec": {"authOptions": {"mode": "token", "enableK8sTokenAuth": true}}});
        up(user, &file(by_login), "--update").ok();
        user.run("job list c").ok();
        assert_eq!(client_token(), "token dev-token\n");
    });
}

#[test]
fn a_secret_is_kept_in_a_secret_and_an_old_kuberay_exposes_nothing_unasked() {
    test(&[], &[OLD_KUBERAY], |kube, user| {
        let exposed = file(json!({"ingress": {"domain": "apps.test"}, "ray_version": "2.61.0"}));
        up(user, &exposed, "")
            .exits(2)
            .says("this version of KubeRay cannot give Ray a token");
        up(user, &file(json!({"labels": {"a": "${secret:WORD}"}})), "")
            .exits(2)
            .says("would be plain text");

        // As version 0.1 wrote it, the value is in the `RayCluster`.
        let with = |value: &str| {
            let mut cluster = file(json!({}));
            cluster["available_node_types"]["w"]["node_config"] = json!({"env": {"WORD": value}});
            cluster
        };
        up(user, &with("is sesame"), "").ok();
        let is_readable = || kube.get("rayclusters,pods").to_string().contains("sesame");
        user.run_with_input(&["secret", "set", "WORD"], "sesame")
            .ok();
        up(user, &with("is ${secret:WORD}"), "")
            .ok()
            .says("needed no change")
            .says("has a secret as plain text");
        user.run("stop c -y").ok();
        user.run("up c.yaml -y -vv").ok().never_says("sesame");
        let stored =
            || kube.admin("kubectl get secret c-raylift-env -o jsonpath='{.data.*}' | base64 -d");
        assert_eq!(
            (is_readable(), stored(), user.up()),
            (false, "is sesame".into(), String::new())
        );
        user.run("render c.yaml")
            .ok()
            .says("secretKeyRef")
            .never_says("sesame");

        user.sh(
            "raylift import c --provider kubernetes >imported.yaml && raylift up imported.yaml -y",
        )
        .ok()
        .says("needed no change");

        let before = pods(kube);
        user.run_with_input(&["secret", "set", "WORD"], "barley")
            .ok();
        user.run("up c.yaml -y --update")
            .ok()
            .says("its value has changed")
            .never_says("barley");
        assert!(
            stored() == "is barley" && pods(kube)[0] == before[0] && pods(kube)[1] != before[1]
        );
        user.run("down c -y").ok();
        assert_eq!(names(kube, "secrets"), "");
    });
}

/// It takes only a name, as `ssh -D` can, and leads to the API server.
fn socks_proxy() -> String {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("socks5://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut request = [0; 16];
            client
                .read_exact(&mut request[..3])
                .and_then(|()| client.write_all(&[5, 0]))
                .unwrap();
            client
                .read_exact(&mut request)
                .and_then(|()| client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]))
                .unwrap();
            assert_eq!(&request[5..14], b"kube.test");
            let server = TcpStream::connect("127.0.0.1:6443").unwrap();
            for (mut from, mut to) in [
                (client.try_clone().unwrap(), server.try_clone().unwrap()),
                (server, client),
            ] {
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    url
}

#[test]
fn each_kind_of_proxy_leads_to_the_dashboard_too() {
    test(&[Need::Full], &[KUBERAY], |_, user| {
        // Only the proxy knows this name.
        user.sh("sed -i s/127.0.0.1/kube.test/ .kube/config").ok();
        user.write(
            "raylift/config/settings.yaml",
            json!({"proxy": crate::shipping::routes::proxy().0}).to_string(),
        );
        user.up();
        user.run("job list c").ok();

        user.sh("rm raylift/config/settings.yaml").ok();
        let proxy = crate::shipping::routes::proxy().0;
        user.sh(&format!("HTTPS_PROXY={proxy} raylift job list c"))
            .ok();
        user.sh(&format!(
            "HTTPS_PROXY={proxy} NO_PROXY=.test raylift job list c"
        ))
        .exits(1);
        for proxy in [proxy, socks_proxy()] {
            let mut config = Kubernetes::kubeconfig(json!({"token": "dev-token"}));
            config["clusters"][0]["cluster"]["server"] = "https://kube.test:6443".into();
            config["clusters"][0]["cluster"]["proxy-url"] = proxy.into();
            user.write(".kube/config", config.to_string());
            user.run("job list c").ok();
        }
    });
}

#[test]
fn redis_s_password_stays_secret_and_lasts_until_kuberay_has_cleaned_up() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        user.run_with_input(&["secret", "set", "REDIS"], "sesame")
            .ok();
        let options = json!({"redis_address": "redis:6379", "redis_password": "${secret:REDIS}"});
        let mut file = file(json!({"gcs_fault_tolerance": options}));
        file["available_node_types"]["w"] = json!({"resources": {"CPU": 1}, "min_workers": 1, "max_workers": 2, "labels": {"a": "b"}, "idle_timeout_s": 30});
        up(user, &file, "").ok();
        let live = kube.get("raycluster c");
        assert_eq!(
            live["spec"]["gcsFaultToleranceOptions"]["redisAddress"],
            "redis:6379"
        );
        assert!(!live.to_string().contains("sesame"));
        file["available_node_types"]["w"]["idle_timeout_s"] = 60.into();
        up(user, &file, "")
            .ok()
            .says("idleTimeoutSeconds")
            .never_says("restart");
        user.run("down c -y").ok();
        raylift_rig::until("the Secret has followed", || {
            names(kube, "secrets").is_empty()
        });
    });
}

#[test]
fn a_ray_that_needs_a_token_gets_one_when_its_pods_start() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        let mode = || kube.get("raycluster c")["spec"]["authOptions"]["mode"].take();
        let with_ray = |version: &str| file(json!({"image": format!("rayproject/ray:{version}")}));
        up(user, &with_ray("2.51.0"), "")
            .ok()
            .says("the cluster gets no token");
        assert_eq!(mode(), Value::Null);
        up(user, &with_ray("2.52.0"), "--update")
            .ok()
            .never_says("gets no token");
        assert_eq!(mode(), "token");
        up(user, &with_ray("2.61.0"), "--update").ok();
        assert_eq!((mode(), user.up()), (json!("token"), String::new()));

        // As version 0.1 made it, or with the variable that someone has added since.
        let without_token = |more: &[Value]| {
            let removals = ["authOptions", "rayVersion"]
                .map(|key| json!({"op": "remove", "path": format!("/spec/{key}")}));
            let patch = json!([&removals, more].concat());
            kube.admin(&format!(
                "kubectl patch raycluster c --type json -p '{patch}' && kubectl delete pods --all"
            ));
            user.run("wait c").ok();
            assert_eq!((user.up(), mode()), (String::new(), Value::Null));
        };
        without_token(&[]);
        kube.ask(
            "crash",
            json!({"kind": "head", "reason": "Error", "log": "", "stays_down": true}),
        );
        raylift_rig::until("it crashes", || {
            user.run("status c").stdout.contains("CrashLoopBackOff")
        });
        up(user, &with_ray("2.61.0"), "--update --interrupt-jobs").ok();
        assert_eq!(mode(), "token");

        let path = "/spec/headGroupSpec/template/spec/containers/0/env";
        without_token(&[
            json!({"op": "add", "path": path, "value": [{"name": "RAY_AUTH_MODE", "value": "disabled"}]}),
        ]);
        let mut exposed = with_ray("2.61.0");
        exposed["provider"]["ingress"] = json!({"domain": "apps.test"});
        up(user, &exposed, "--update --interrupt-jobs")
            .exits(1)
            .says("`RAY_AUTH_MODE`");
        assert_eq!(names(kube, "ingresses"), "");
    });
}

#[test]
fn only_the_file_can_accept_a_dashboard_with_no_token() {
    test(&[], &[KUBERAY], |kube, user| {
        let mut file = Kubernetes::cluster(json!({}), 0);
        up(user, &file, "").ok();
        let patch = json!({"spec": {"authOptions": {"mode": "disabled"}}});
        kube.admin(&format!(
            "kubectl patch raycluster c --type merge -p '{patch}'"
        ));
        file["provider"]["ingress"] = json!({"domain": "apps.test"});
        up(user, &file, "--update --interrupt-jobs")
            .exits(1)
            .says("accept that with `auth_mode: disabled`");
        assert_eq!(names(kube, "ingresses"), "");

        file["auth_mode"] = "disabled".into();
        up(user, &file, "--update --interrupt-jobs").ok();
        assert_ne!(names(kube, "ingresses"), "");
    });
}
