//! The project, the service account, the SSH key and the subnet.

use raylift_rig::{Google, Hosts, Outcome, User, test};
use serde_json::{Value, json};

use super::{QUICK, down_leaves_nothing, machine, person, slice, start, writes};

const ACCOUNT: &str = "ray-autoscaler-sa-v1@lab-project.iam.gserviceaccount.com";

fn project(google: &Google) -> Value {
    google.state()["projects"][Google::PROJECT].take()
}

fn set_metadata(google: &Google, key: &str, value: &str) {
    google.ask(
        "edit_project",
        json!({"metadata": {"fingerprint": "e30=", "items": [{"key": key, "value": value}]}}),
    );
}

/// It prepares in earnest, and then finds that no machine may be made.
fn prepare(google: &Google, user: &User) -> Outcome {
    google.set(json!({"quota": 0}));
    let outcome = user.run("up c.yaml -y --no-config-cache");
    assert!(matches!(outcome.status, Some(1 | 2)), "{outcome:?}");
    outcome
}

fn shared_writes(google: &Google) -> Vec<String> {
    writes(google)
        .into_iter()
        .filter(|method| !method.starts_with("instances."))
        .collect()
}

#[test]
fn a_new_project_is_prepared_once_and_a_dry_run_only_says_how() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 1);
        cluster["available_node_types"]["tpu"] = slice(0);
        user.describe(&cluster);
        let before = project(&google);
        let plan = user
            .run("up c.yaml --dry-run")
            .says("create the service account")
            .says("roles/tpu.admin");
        plan.says("add an SSH key for `rig`")
            .says("has accelerators (`tpu`)");
        user.run("up c.yaml")
            .exits(2)
            .says("roles/tpu.admin")
            .says("which outlast the cluster?");
        assert_eq!(
            (writes(&google), project(&google)),
            (vec![], before.clone())
        );

        google.fault("setIamPolicy", json!(["race"]));
        google.fault("setCommonInstanceMetadata", json!(["race"]));
        user.up();
        let (policy, member) = (
            project(&google)["policy"].take(),
            json!(format!("serviceAccount:{ACCOUNT}")),
        );
        let has_member =
            |binding: &&Value| binding["members"].as_array().unwrap().contains(&member);
        assert_eq!(
            policy["bindings"]
                .as_array()
                .unwrap()
                .iter()
                .filter(has_member)
                .count(),
            5
        );
        assert_eq!(
            policy["bindings"][1], before["policy"]["bindings"][1],
            "the conditional binding is as it was"
        );
        let (head, worker) = (machine(&google, "head").1, machine(&google, "vm-1").1);
        assert_eq!(
            (
                &head["serviceAccounts"][0]["email"],
                &worker["serviceAccounts"]
            ),
            (&json!(ACCOUNT), &Value::Null)
        );
        assert!(
            worker["networkInterfaces"][0]["subnetwork"]
                .as_str()
                .unwrap()
                .ends_with("/subnetworks/default")
        );
        let external = &head["networkInterfaces"][0]["accessConfigs"][0]["natIP"];
        assert_eq!(user.run("get-head-ip c").ok().stdout.trim(), *external);

        google.take_log();
        assert_eq!(user.up(), "");
        assert!(google.take_log().iter().all(|call| {
            ["/oauth/token", ".list"]
                .iter()
                .any(|end| call["method"].as_str().unwrap().ends_with(end))
        }));
        user.run("up c.yaml -y --no-config-cache").ok();
        assert_eq!(writes(&google), [""; 0]);
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn a_project_is_created_only_on_request_and_a_403_proves_nothing() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(0, 0);
        cluster["provider"]["create_project"] = json!(true);
        prepare(&google, &person(&google, "stranger", &cluster)).says("the id is taken");
        cluster["provider"]["project_id"] = json!("new-project");
        user.describe(&cluster);
        user.run("up c.yaml --dry-run")
            .says("create the project `new-project`");
        prepare(&google, &user)
            .says("Quota 'INSTANCES' exceeded")
            .says("iam-admin/quotas");
        assert_eq!(
            google.state()["projects"]["new-project"]["accounts"]
                .as_object()
                .unwrap()
                .len(),
            1
        );

        (
            cluster["provider"]["project_id"],
            cluster["provider"]["create_project"],
        ) = (json!("other-project"), json!(false));
        google.take_log();
        prepare(&google, &person(&google, "first", &cluster))
            .says("does not exist, or you have no access");
        google.ask(
            "edit_project",
            json!({"record": {"lifecycleState": "DELETE_REQUESTED"}}),
        );
        prepare(&google, &person(&google, "first", &Google::cluster("c", 0)))
            .says("is DELETE_REQUESTED");
        assert_eq!(writes(&google), [""; 0]);
    });
}

#[test]
fn a_user_who_may_not_edit_iam_launches_with_an_account_that_exists() {
    test(QUICK, || {
        let (google, owner, cluster) = start(1, 0);
        let user = person(&google, "limited", &cluster);
        prepare(&google, &user)
            .says("Required '")
            .says("name an account that exists under `serviceAccounts`");
        prepare(&google, &owner);
        google.set(json!({"quota": 9}));
        user.up();
        assert_eq!(
            machine(&google, "head").1["serviceAccounts"][0]["email"],
            ACCOUNT
        );
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn a_step_is_skipped_where_the_file_has_its_result() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(1, 0);
        google.ask(
            "edit_project",
            json!({"networks": [], "metadata": {"fingerprint": "e30="}}),
        );
        prepare(&google, &user).says("no subnet in this region");

        let key = format!(
            "rig:{}",
            std::fs::read_to_string(format!("{}.pub", Hosts::KEY)).unwrap()
        );
        cluster["auth"]["ssh_private_key"] = json!(Hosts::KEY);
        cluster["provider"]["use_internal_ips"] = json!(true);
        let node = json!({"sourceInstanceTemplate": "global/instanceTemplates/t", "serviceAccounts": [], "metadata": {"items": [{"key": "ssh-keys", "value": key}]}});
        cluster["available_node_types"] = json!({"head": {"node_config": node, "resources": {}}});
        user.describe(&cluster);
        google.set(json!({"quota": 9}));
        google.take_log();
        user.up();
        let log = json!(google.take_log()).to_string();
        assert!(
            [
                "subnetworks.list",
                "IamPolicy",
                "serviceAccounts.get",
                "setCommon"
            ]
            .iter()
            .all(|method| !log.contains(method)),
            "{log}"
        );
        assert_eq!(user.run("get-head-ip c").ok().stdout, "10.88.0.11\n");
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn rays_key_is_matched_by_its_material_and_old_keys_go_only_when_asked() {
    test(QUICK, || {
        let (google, mut user, _) = start(0, 0);
        let path = ".ssh/ray-autoscaler_gcp_us-west1_lab-project_rig_0.pem";
        let public = user
            .sh(&format!(
                "mkdir .ssh; ssh-keygen -qt rsa -N '' -f {path}; cut -d ' ' -f 1,2 {path}.pub"
            ))
            .ok()
            .stdout;
        let keys = || {
            project(&google)["metadata"]["items"][0]["value"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        set_metadata(
            &google,
            "ssh-keys",
            &format!("rig:{} another-comment", public.trim()),
        );
        prepare(&google, &user);
        assert_eq!(
            shared_writes(&google),
            ["projects.setIamPolicy", "serviceAccounts.create"]
        );

        let old = [
            "desk:ssh-rsa A desk@office".to_owned(),
            format!("rig:ssh-rsa {} rig", "B".repeat(900)),
            "rig:ssh-rsa C rig".into(),
        ];
        set_metadata(&google, "ssh-keys", &old.join("\n"));
        google.set(json!({"metadata_limit": 1000}));
        prepare(&google, &user).says("`trim_ssh_keys: true`");
        assert_eq!(keys(), old.join("\n"));
        user.variables
            .push(("RAY_TRIM_AUTOSCALER_SSH_KEYS".into(), "1".into()));
        prepare(&google, &user).says("drop 1 older");
        assert_eq!(
            keys(),
            format!("{}\n{}\nrig:{} rig", old[0], old[2], public.trim())
        );
    });
}
