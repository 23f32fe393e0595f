//! Runs on EC2, with real Ray, and with moto's S3 as the bucket.

use raylift_rig::{Aws, Hosts, Need, User, test, until};
use serde_json::json;

use super::ray::with_ray;
use super::{QUICK, SLOW, each, groups, make_spot, node_config, start};
use crate::runs::ray::WRITES_RESULTS;
use crate::runs::{detach, kill_watcher, outcomes, until_logged};

const WHEELS: &str = "RAYLIFT_TEST_LIBRARY_WHEELS";

pub(crate) fn add_bucket(aws: &Aws, user: &mut User) {
    let place = json!({"LocationConstraint": "us-west-2"});
    aws.call(
        "s3",
        "CreateBucket",
        json!({"Bucket": "kept", "CreateBucketConfiguration": place}),
    );
    user.variables
        .push(("AWS_ENDPOINT_URL_S3".into(), Aws::PLAIN_URL.into()));
}

#[test]
fn a_tune_job_loses_a_worker_and_its_head_finds_aws_full_and_finishes_on_another_provider() {
    test(&[SLOW, &[Need::Variable(WHEELS)]].concat(), || {
        let (aws, mut user, mut cluster) = start(3, 1);
        let (wheels, packages) = (
            std::env::var(WHEELS).unwrap(),
            format!("{}/tune", Hosts::BIN),
        );
        let pip = "python -m pip install --quiet --no-index --no-compile";
        user.sh(&format!(
            "{pip} --find-links '{wheels}' --target {packages} fsspec pandas pyarrow tensorboardX"
        ))
        .ok();
        add_bucket(&aws, &mut user);
        make_spot(&mut cluster);
        cluster["max_workers"] = json!(1);
        cluster["available_node_types"]["vm"]["resources"]["trial"] = json!(1);
        with_ray(&aws, &user, &mut cluster);
        let types = json!({"head": {"resources": {"CPU": 1, "trial": 1}}});
        let local = json!({"cluster_name": "c", "provider": {"type": "localhost"}, "available_node_types": types, "head_node_type": "head"});
        user.write("local.yaml", local.to_string());
        user.write("app/tune.py", include_str!("../runs/tune.py"));
        let variables = json!({
            "AWS_ENDPOINT_URL": Aws::PLAIN_URL, "AWS_ACCESS_KEY_ID": "job", "AWS_SECRET_ACCESS_KEY": "job",
            "AWS_DEFAULT_REGION": "us-west-2", "AWS_EC2_METADATA_DISABLED": "true", "TUNE_GLOBAL_CHECKPOINT_S": "1",
            "PYTHONPATH": packages,
        });
        user.write("env.yaml", json!({"env_vars": variables}).to_string());
        let flags = "--fallback local.yaml --bucket s3://kept/runs --working-dir app --runtime-env env.yaml --download result";
        let id = detach(&user, flags, "python tune.py");
        let instance = |kind: &str| {
            let found = aws
                .instances()
                .into_iter()
                .find(|it| it["tags"]["ray-node-type"] == kind);
            json!({"instance": found.unwrap()["id"]})
        };

        until_logged(&user, &id, "waiting after step 3");
        aws.ask("interrupt", instance("worker"));
        until_logged(&user, &id, "waiting after step 6");
        aws.set(json!({"capacity": {"us-west-2a on-demand": 0, "us-west-2b on-demand": 0}}));
        aws.ask("interrupt", instance("head"));

        let run = user.run(&format!("runs wait {id} --json")).ok().json();
        assert_eq!(
            outcomes(&run),
            ["machines_lost", "machines_lost", "no_capacity", "succeeded"],
            "{run}"
        );
        assert_eq!(
            (
                &run["attempts"][2]["provider"],
                &run["attempts"][3]["provider"]
            ),
            (&json!("aws"), &json!("localhost"))
        );
        assert!(run["attempts"][0]["cost"].as_f64().unwrap() > 0.0);
        assert_eq!(user.sh("cat app/result").ok().stdout, "9 from [0, 3, 6]");
        assert_eq!(
            (aws.instances(), groups(&aws), user.node_processes()),
            (vec![], vec![], vec![])
        );
    });
}

#[test]
fn a_bucket_keeps_the_results_of_a_spot_head_while_the_laptop_is_off() {
    test(SLOW, || {
        let (aws, mut user, mut cluster) = start(1, 0);
        add_bucket(&aws, &mut user);
        node_config(&mut cluster, "head")["InstanceMarketOptions"] = json!({"MarketType": "spot"});
        with_ray(&aws, &user, &mut cluster);
        // More than one part of an upload.
        user.write("app/job.sh", format!("{WRITES_RESULTS}; head -c 25000000 /dev/urandom >out/big; cd out; sha256sum big >sum"));
        let id = detach(
            &user,
            "--bucket s3://kept --working-dir app --download out",
            "bash job.sh",
        );
        kill_watcher(&user, &id);
        aws.hosts[0].root("touch /home/rig/go");
        until("the cluster has removed itself", || {
            each(&aws, "state").is_empty()
        });
        assert_eq!(
            outcomes(&user.run(&format!("runs wait {id} --json")).ok().json()),
            ["succeeded"]
        );
        user.sh("cd app/out && sha256sum -c sum").ok();
        user.run(&format!("runs logs {id}")).ok().says("finished");
        assert_eq!((aws.made(), groups(&aws)), (1, vec![]));
    });
}

#[test]
fn a_run_whose_results_nothing_could_keep_is_refused_before_anything_is_made() {
    test(QUICK, || {
        let (aws, mut user, mut cluster) = start(0, 0);
        add_bucket(&aws, &mut user);
        cluster["raylift"]["autoscaler"] = json!("head");
        user.describe(&cluster);
        user.run("run c.yaml --dry-run -- true")
            .ok()
            .says("the head is stopped with the results on its disk");
        node_config(&mut cluster, "head")["InstanceMarketOptions"] = json!({"MarketType": "spot"});
        user.describe(&cluster);
        user.run("run c.yaml -y -- true")
            .exits(2)
            .says("it is a spot instance")
            .says("--bucket")
            .says("--discard-results");
        user.run("run c.yaml -y --bucket s3://mistyped -- true")
            .exits(1)
            .says("cannot write to `s3://mistyped`");
        user.run("run c.yaml --dry-run --bucket s3://kept -- true")
            .ok()
            .says("are stored in `s3://kept`");
        assert_eq!(
            (aws.made(), user.run("runs list --json").json()),
            (0, json!([]))
        );
    });
}
