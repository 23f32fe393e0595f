//! Ingresses, Routes, OAuth and Ray's token.

use raylift_rig::{Kubernetes, Need};
use serde_json::json;

use super::{KUBERAY, names, test, up};

const HOST: &str = "ray-dashboard-c-lab.apps.test";

#[test]
fn the_dashboard_is_reached_by_the_cluster_s_own_door_and_down_removes_only_those() {
    test(&[Need::Full], &[KUBERAY, "openshift"], |kube, user| {
        user.variables.push((
            "SSL_CERT_FILE".into(),
            format!("{}/ca.crt", Kubernetes::DIRECTORY),
        ));
        super::allow_only_proxy(kube);
        // CodeFlare would take the first that is listed, and one with this name for its own.
        kube.admin("for name in a ray-dashboard-c; do kubectl create ingress $name --rule \"$name.apps.test/*=c-head-svc:8265\"; done");
        let with = |provider, flags| {
            let mut file = Kubernetes::cluster(provider, 1);
            file["auth_mode"] = "disabled".into();
            up(user, &file, flags)
        };
        let goes_through_the_door = || {
            kube.take_log();
            user.run("job list c").ok();
            kube.take_log()
                .contains(&format!("{HOST}/api/jobs/").into())
        };
        with(json!({"ingress": {"domain": "apps.test"}}), "")
            .exits(1)
            .says("it exists, and raylift has not made it");
        let ingress =
            json!({"ingress": {"domain": "apps.test", "name": "own", "annotations": {"a": "b"}}});
        with(ingress, "")
            .ok()
            .says(&format!("http://{HOST}"))
            .says(&format!("dashboard_address={HOST}"))
            .never_says("a.apps");
        assert!(!goes_through_the_door(), "its name does not resolve yet");
        kube.resolve(HOST);
        assert!(goes_through_the_door() && user.up().is_empty());
        with(
            json!({"ingress": {"host": HOST, "name": "own", "class": "nginx"}}),
            "",
        )
        .ok();
        let own = kube.get("ingress own");
        assert_eq!(
            (
                &own["spec"]["ingressClassName"],
                &own["metadata"]["annotations"]["a"]
            ),
            (&json!("nginx"), &json!(null))
        );

        let mut file = Kubernetes::cluster(
            json!({"route": {"domain": "apps.test"}, "ray_version": "2.61.0"}),
            1,
        );
        file["auth_mode"] = "token".into();
        up(user, &file, "--update -vv")
            .ok()
            .says(&format!("https://{HOST}"))
            .never_says("ray-token");
        assert!(goes_through_the_door() && names(kube, "ingresses") == "a ray-dashboard-c");

        let oauth = json!({"route": {"domain": "apps.test", "oauth": true}, "expose_client": true});
        with(oauth.clone(), "--update")
            .exits(1)
            .says(r#"cannot get resource "clusterrolebindings""#);
        kube.admin(
            "kubectl create clusterrole binder --verb '*' --resource clusterrolebindings,clusterroles
            kubectl create clusterrolebinding dev --clusterrole binder --user dev",
        );
        with(oauth, "--update")
            .ok()
            .says("ray://rayclient-c-lab.apps.test:443");
        assert!(
            !goes_through_the_door(),
            "the file alone cannot send the user's token there"
        );
        user.run("plugin grant kubernetes credential:kube=https://*.apps.test")
            .ok();
        assert!(goes_through_the_door() && user.up().is_empty());
        user.sh(
            "raylift import c --provider kubernetes >imported.yaml && raylift up imported.yaml -y",
        )
        .ok()
        .says("needed no change");
        let check = r#"eval "$(raylift env c)"; openssl verify -CAfile $RAY_TLS_CA_CERT $RAY_TLS_SERVER_CERT; stat -c %a $RAY_TLS_SERVER_KEY"#;
        user.sh(check).ok().says("tls.crt: OK\n600");

        // A file that no longer names them, on a computer that has never seen the cluster.
        let stranger = crate::user();
        kube.log_in(&stranger, "dev");
        stranger.describe(&Kubernetes::cluster(json!({}), 1));
        stranger.run("down c.yaml -y").ok();
        assert_eq!(
            names(
                kube,
                "routes,ingresses,serviceaccounts,clusterrolebindings -l raylift.dev/cluster"
            ),
            ""
        );
        raylift_rig::until("Kubernetes has removed the rest", || {
            names(kube, "secrets,services").is_empty()
        });
        assert_eq!(names(kube, "ingresses"), "a ray-dashboard-c");
    });
}

#[test]
fn an_ingress_takes_uploads_and_leads_to_ports_that_kuberay_s_service_lacks() {
    test(&[Need::Full], &[KUBERAY], |kube, user| {
        let mut file = Kubernetes::cluster(
            json!({"ingress": {"domain": "apps.test"}, "expose_client": true}),
            0,
        );
        file["auth_mode"] = "disabled".into();
        let serve = json!({"name": "serve", "containerPort": 8000});
        file["available_node_types"]["head"]["node_config"] =
            json!({"template": {"spec": {"containers": [{"ports": [serve]}]}}});
        up(user, &file, "").ok();
        let (dashboard, client) = (
            kube.get("ingress ray-dashboard-c"),
            kube.get("ingress rayclient-c"),
        );
        assert_eq!(
            dashboard["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-body-size"],
            "100m"
        );
        let service = client["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]["name"]
            .as_str()
            .unwrap();
        assert_ne!(
            kube.get(&format!("service {service}"))["spec"]["clusterIP"],
            "None"
        );
        kube.resolve(HOST);
        super::withdraw(kube, "pods/portforward");
        user.run("job list c").ok();
        user.run("down c -y").ok();
        raylift_rig::until("its Services are gone", || {
            names(kube, "services").is_empty()
        });
    });
}
