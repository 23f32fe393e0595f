//! The guides for platforms: real Slurm and Spark, and stand-ins for the others.

use raylift_rig::{
    Anyscale, Aws, Google, Hosts, Kubernetes, Need, Slurm, Spark, User, checkout, sh, test,
};
use serde_json::json;

use super::{WHEELS, WITH_RAY, WITHOUT_RAY, follow, with_ssh_login};
use crate::daily::start_index;

/// The stand-ins' machines have only this login.
const LOGIN: (&str, &str) = ("head_node_type:", "auth: {ssh_user: rig}\nhead_node_type:");

fn new_aws_account() -> (Aws, User) {
    let aws = Aws::start_with(Hosts::start_with(2, None, false), &[]);
    let mut user = crate::user();
    aws.log_in(&mut user, "ann", &Aws::administrator_policy());
    crate::aws::add_internet_gateway(&aws);
    start_index(&mut user, &[WHEELS]);
    (aws, user)
}

#[test]
fn aws() {
    test(&[WITHOUT_RAY, &[Aws::NEED]].concat(), || {
        let (aws, user) = new_aws_account();
        let program = format!("{}/nvidia-smi", Hosts::BIN);
        sh(&format!(
            "printf '#!/bin/sh\\necho GPU 0 of $(hostname)' >{program}; chmod 755 {program}"
        ));
        follow(&user, "aws", &[LOGIN]).says("GPU 0 of host2");
        assert_eq!((aws.made(), aws.instances()), (2, vec![]));
    });
}

#[test]
fn long_job() {
    test(&[WITHOUT_RAY, &[Aws::NEED]].concat(), || {
        let (aws, mut user) = new_aws_account();
        crate::aws::runs::add_bucket(&aws, &mut user);
        // On AWS the job needs none of these.
        let variables = json!({
            "AWS_ENDPOINT_URL": Aws::PLAIN_URL, "AWS_DEFAULT_REGION": "us-west-2",
            "AWS_ACCESS_KEY_ID": "job", "AWS_SECRET_ACCESS_KEY": "job", "AWS_EC2_METADATA_DISABLED": "true",
        });
        user.write("env.yaml", json!({"env_vars": variables}).to_string());
        let replacements = [
            LOGIN,
            ("my-bucket", "kept"),
            ("RUN=ID", "RUN=$(ls ~/raylift/state/runs/active)"),
            ("--working-dir", "--runtime-env ../env.yaml --working-dir"),
        ];
        follow(&user, "long-job", &replacements).says(r#"{"steps": 5}"#);
        assert_eq!((aws.made(), aws.instances()), (2, vec![]));
    });
}

#[test]
fn gcp() {
    test(&[WITHOUT_RAY, &[Google::NEED]].concat(), || {
        let google = Google::with_hosts(Hosts::start_with(2, None, false));
        let mut user = crate::user();
        google.log_in(&mut user, "first");
        start_index(&mut user, &[WHEELS]);
        let endpoints = &Google::provider()["endpoints"];
        let project = format!("{}\n  endpoints: {endpoints}", Google::PROJECT);
        follow(&user, "gcp", &[LOGIN, ("my-project", &project)]).says("The task ran on host2");
        assert_eq!(google.names(), [""; 0]);
    });
}

#[test]
fn slurm() {
    test(&[WITH_RAY, &[Slurm::NEED]].concat(), || {
        let (slurm, user) = (Slurm::start(None), with_ssh_login());
        let replacements = [
            ("login.hpc.example", &*slurm.login_node().ip),
            ("ssh_user: me", "ssh_user: rig"),
            ("partition: cpu", "partition: batch"),
            ("partition: gpu", "partition: batch"),
        ];
        follow(&user, "slurm", &replacements).says("The task has GPU 0");
        assert_eq!(slurm.leftovers(), [""; 0]);
    });
}

#[test]
fn kubernetes() {
    test(
        &[&Kubernetes::NEEDS[..], &[Need::Full, Need::Ray]].concat(),
        || {
            let (kube, user) = (Kubernetes::start(), crate::user());
            kube.install(&["raycluster-kuberay-1.7"]);
            kube.set(json!({"real_ray": true}));
            kube.log_in(&user, "dev");
            follow(&user, "kubernetes", &[])
                .says("kind: RayCluster")
                .says("The cluster has 2 nodes");
            assert_eq!(kube.get("rayclusters,pods")["items"], json!([]));
        },
    );
}

#[test]
fn spark() {
    test(&[&Spark::NEEDS[..], &[Need::Full]].concat(), || {
        let (spark, mut user) = (Spark::start(), crate::user());
        Spark::install(&mut user);
        let packages = std::env::var(Spark::VARIABLE).unwrap();
        let path = format!("{}:{packages}", checkout().join("python").display());
        user.variables.extend([
            ("PYTHONPATH".into(), path),
            ("PYTHONDONTWRITEBYTECODE".into(), "1".into()),
        ]);
        follow(
            &user,
            "spark",
            &[("spark://192.0.2.10:7077", Spark::MASTER)],
        )
        .says("Ray has 1.0 CPUs")
        .says("\n2 nodes\n");
        assert_eq!(spark.leftovers(), [""; 0]);
    });
}

#[test]
fn anyscale() {
    let needs = [Need::Full, Need::Namespaces, Need::Ray, Anyscale::NEED];
    test(&needs, || {
        let (anyscale, mut user) = (Anyscale::start(), crate::user());
        anyscale.log_in(&mut user, "first");
        anyscale.set(json!({"real_ray": true}));
        follow(&user, "anyscale", &[("my-project", "lab")])
            .says("The cluster has 2 nodes")
            .says("is removed");
    });
}
