//! A company's project: organisation policies, IAP, OS Login, Shared VPC and narrow permissions.

use raylift_rig::{Google, test};
use serde_json::{Value, json};

use super::{QUICK, down_leaves_nothing, machine, person, start, writes};

const HEAD_ACCOUNT: &str = "ray-autoscaler-sa-v1@lab-project.iam.gserviceaccount.com";

#[test]
fn a_policy_is_named_at_once_and_iap_reaches_machines_with_no_public_address() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 1);
        let constraints = ["compute.vmExternalIpAccess", "compute.requireShieldedVm"];
        google.set(json!({"constraints": constraints, "firewall": ["iap", "internal"], "nat_networks": ["default"]}));
        let inserts = || {
            writes(&google)
                .iter()
                .filter(|call| *call == "instances.insert")
                .count()
        };
        user.run("up c.yaml -y")
            .exits(1)
            .says("organisation policy `compute.vmExternalIpAccess`")
            .says("use_iap");
        // After a refusal, `up` prepares once more in case its cache was stale.
        assert_eq!(inserts(), 2);

        // This one comes from the operation.
        cluster["provider"]["use_iap"] = true.into();
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("`compute.requireShieldedVm`")
            .says("shieldedInstanceConfig");
        assert_eq!(inserts(), 2);

        google.set(json!({"constraints": [constraints[0]]}));
        user.run("up c.yaml -y -vv").ok().never_says("ya29.");
        assert_eq!(
            machine(&google, "vm-1").1["networkInterfaces"][0]["accessConfigs"],
            Value::Null
        );
        user.sh("head -c 3000000 /dev/urandom >big && raylift rsync-up c big big && raylift exec c 'cat big' | cmp - big").ok();
        let tunnels = google.state()["tunnels"].take();
        let has_tunnel =
            |test: &dyn Fn(&Value) -> bool| tunnels.as_array().unwrap().iter().any(test);
        assert!(has_tunnel(
            &|tunnel| tunnel["sent"].as_u64() > Some(3_000_000)
        ));
        assert!(has_tunnel(&|tunnel| tunnel["instance"]
            .to_string()
            .contains("vm-1")));
        user.run("ssh-config c")
            .ok()
            .says("ProxyCommand gcloud compute start-iap-tunnel ")
            .never_says("127.0.0.1");
        assert!(!user.has_stored("ya29."));

        let limited = person(&google, "limited", &cluster);
        limited
            .run("exec c.yaml true")
            .says("not authorized")
            .says("roles/iap.tunnelResourceAccessor");
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn os_login_gets_the_key_once_and_chooses_the_user() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 1);
        let metadata =
            json!({"fingerprint": "e30=", "items": [{"key": "enable-oslogin", "value": "TRUE"}]});
        google.ask("edit_project", json!({"metadata": metadata}));
        cluster["auth"]["ssh_user"] = "ubuntu".into();
        user.describe(&cluster);
        user.run("up c.yaml --dry-run")
            .ok()
            .says("register an SSH key for `first@example.com` with OS Login");
        assert_eq!(google.state()["os_login"], json!({}));
        user.up();
        assert_eq!(user.run("exec c whoami").ok().stdout, "rig\n");
        user.run("up c.yaml -y --no-config-cache")
            .ok()
            .never_says("register");
        let state = google.state();
        assert_eq!(
            state["os_login"]["first@example.com"]
                .as_array()
                .unwrap()
                .len(),
            1
        );
        assert_eq!(state["projects"][Google::PROJECT]["metadata"], metadata);
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn a_shared_vpc_is_found_and_the_head_s_permissions_are_waited_for_or_named() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(2, 1);
        google.ask("share_network", json!({}));
        cluster["provider"]["use_internal_ips"] = true.into();
        cluster["provider"]["worker_service_account"] = true.into();
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .says("the subnet `shared` is used")
            .says("routers create ray-nat --project hub");

        google.set(json!({"nat_networks": ["shared"]}));
        cluster["provider"]["subnetwork"] =
            "projects/hub/regions/us-west1/subnetworks/shared".into();
        cluster["raylift"]["autoscaler"] = "head".into();
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("add-iam-policy-binding shared --project hub")
            .says(&format!("serviceAccount:{HEAD_ACCOUNT}"));
        google.set(json!({"network_users": [HEAD_ACCOUNT]}));
        user.up();

        let worker = machine(&google, "vm-1").1;
        assert!(
            worker["networkInterfaces"][0]["subnetwork"]
                .to_string()
                .contains("projects/hub/")
        );
        let account = worker["serviceAccounts"][0]["email"].as_str().unwrap();
        let policy = google.state()["projects"][Google::PROJECT]["policy"]["bindings"].take();
        let held = policy
            .as_array()
            .unwrap()
            .iter()
            .filter(|binding| binding["members"].to_string().contains(account));
        assert_eq!(
            Vec::from_iter(held.map(|binding| &binding["role"])),
            [
                "roles/storage.objectUser",
                "roles/logging.logWriter",
                "roles/monitoring.metricWriter"
            ]
        );
        assert_eq!(
            machine(&google, "head").1["serviceAccounts"][0]["email"],
            HEAD_ACCOUNT
        );
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn up_waits_for_a_new_role_to_work_on_the_head() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(1, 0);
        google.set(json!({"role_delay": 3600}));
        cluster["raylift"]["autoscaler"] = "head".into();
        user.describe(&cluster);
        let mut up = user.spawn("up c.yaml -y");
        let mut refusals = 0;
        raylift_rig::until("the head has been refused again and again", || {
            assert!(up.try_wait().unwrap().is_none());
            let is_refusal =
                |call: &&Value| call["caller"] == HEAD_ACCOUNT && call["status"] == 403;
            refusals += google.take_log().iter().filter(is_refusal).count();
            refusals >= 3
        });
        google.set(json!({"role_delay": 0}));
        assert!(up.wait().unwrap().success());
        down_leaves_nothing(&google, &user);
    });
}

#[test]
fn doctor_prints_the_command_for_each_lack_and_a_timeout_names_the_firewall() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(1, 0);
        let mut gpus = raylift_core::yaml::documents(&crate::example("gcp-gpu.yaml"))
            .unwrap()
            .remove(0);
        gpus["provider"] = Google::provider();
        user.describe(&gpus);
        user.run("doctor c.yaml")
            .ok()
            .says("2 more of the quota GPUS_ALL_REGIONS at its largest")
            .says("--quota-id NVIDIA-L4-GPUS-per-project-region --dimensions region=us-west1 --preferred-value 2");

        google.set(json!({"firewall": [], "missing_images": ["ubuntu-2404-lts-amd64"], "quotas": {"N2_CPUS": 2}}));
        user.run("doctor c.yaml")
            .exits(1)
            .says("4 more of the quota N2_CPUS to start, and 2 of 2 are left")
            .says("gcloud compute images list --project ubuntu-os-cloud")
            .says("firewall-rules create default-allow-ssh --project lab-project --network default --allow tcp:22")
            .says("--allow tcp --source-ranges 10.88.0.0/20");

        let mut with_tpus = cluster.clone();
        with_tpus["available_node_types"]["tpu"] = super::slice(0);
        google.set(json!({"disabled": ["tpu"]}));
        user.describe(&with_tpus);
        user.run("doctor c.yaml")
            .exits(1)
            .says("gcloud services enable tpu.googleapis.com --project lab-project");
        google.set(json!({"disabled": [], "quotas": {}}));

        cluster["raylift"]["boot_timeout_s"] = 3.into();
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("a likely cause is that the firewall of the network `default` does not allow SSH")
            .says("firewall-rules create");
        person(&google, "limited", &with_tpus)
            .run("doctor c.yaml")
            .exits(1)
            .says("you lack tpu.nodes.create")
            .says("add-iam-policy-binding lab-project --member user:limited@example.com --role roles/tpu.admin");
        down_leaves_nothing(&google, &user);
    });
}
