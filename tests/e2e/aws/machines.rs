//! The life of a cluster's instances.

use raylift_rig::{Aws, Hosts, test, until};
use serde_json::json;

use super::{
    QUICK, add_internet_gateway, down_leaves_nothing, each, groups, inputs, make_spot, node_config,
    person, start, text, writes,
};

#[test]
fn the_plugin_passes_its_conformance_suite() {
    test(&[QUICK, &[raylift_rig::Need::Full]].concat(), || {
        let (aws, user, _) = start(0, 1);
        user.run("plugin test c.yaml -y").ok().never_says("skipped");
        assert_eq!((aws.instances(), groups(&aws)), (vec![], vec![]));
    });
}

#[test]
fn the_file_that_init_writes_passes_doctor_and_plans_a_head() {
    test(QUICK, || {
        let (aws, user, _) = start(0, 0);
        add_internet_gateway(&aws);
        user.run("init --provider aws").ok();
        user.run("doctor cluster.yaml").ok().never_says("error");
        let plan = user.run("up cluster.yaml --dry-run --json").ok().plan();
        assert_eq!((plan, writes(&aws)), ("create head".into(), vec![]));
    });
}

#[test]
fn a_launch_that_reaches_no_head_says_what_is_billed_and_is_stopped_after_a_region_edit() {
    test(QUICK, || {
        let (aws, user, mut cluster) = start(0, 0);
        cluster["provider"]["cache_stopped_nodes"] = json!(true);
        cluster["raylift"] =
            json!({"boot_timeout_s": 3, "connect_timeout_s": 1, "autoscaler": "off"});
        let mut misspelt = cluster.clone();
        node_config(&mut misspelt, "vm")["InstanceMarketOption"] = json!({"MarketType": "spot"});
        node_config(&mut misspelt, "head")["BlockDeviceMappings"] =
            json!([{"Ebs": {"Volumesize": 9}}]);
        user.describe(&misspelt);
        user.run("validate c.yaml")
            .exits(2)
            .says("`InstanceMarketOptions`")
            .says("`VolumeSize`");

        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("1 node left running")
            .says("down c --delete");
        user.run("up c.yaml -y")
            .exits(1)
            .says("over SSH")
            .never_says("running job");
        cluster["provider"] = json!({"type": "aws", "region": "us-east-1"});
        user.describe(&cluster);
        user.run("stop c.yaml -y").ok().says("down c --delete");
        assert_eq!(each(&aws, "state"), ["stopped"]);
    });
}

#[test]
fn a_second_computer_is_told_which_key_to_copy() {
    test(QUICK, || {
        let (aws, laptop, cluster) = start(2, 0);
        laptop.up();
        let desktop = person(&aws, "ann", &cluster);
        desktop
            .run("up c.yaml -y --min-workers 1")
            .exits(2)
            .says("whose private key is not on this computer")
            .says("`keys/aws/123456789012-us-west-2`");
        assert_eq!(aws.made(), 1);

        let keys = "raylift/data/keys";
        let copy = format!(
            "rm -r ~/{keys}/aws; cp -a {}/{keys}/aws ~/{keys}",
            laptop.path("").display()
        );
        desktop.sh(&copy).ok();
        desktop.run("up c.yaml -y --min-workers 1").ok();
        laptop.run("exec c --all-nodes true").ok();
        assert_eq!(aws.made(), 2);
    });
}

#[test]
fn autostop_stops_a_cluster_and_stopped_workers_go_once_the_file_keeps_none() {
    test(QUICK, || {
        let (aws, user, mut cluster) = start(3, 2);
        cluster["provider"]["cache_stopped_nodes"] = json!(true);
        user.describe(&cluster);
        user.up();
        user.run("down c -y").ok();

        let plain = cluster.clone();
        cluster["available_node_types"]["vm"]["min_workers"] = json!(1);
        cluster["raylift"] = json!({
            "wait_for_ray": false, "autoscaler": "head", "prices": {"head": 1800, "vm": 1800},
            "autostop": {"action": "stop", "max_cost": 1e6},
        });
        let mut with_spot_head = cluster.clone();
        node_config(&mut with_spot_head, "head")["InstanceMarketOptions"] =
            json!({"MarketType": "spot"});
        user.describe(&with_spot_head);
        user.run("validate c.yaml")
            .exits(2)
            .says("a spot instance cannot be stopped");
        user.describe(&cluster);
        user.up();
        cluster["raylift"]["autostop"]["max_cost"] =
            json!(user.status("c")["cost"]["spent"].as_f64().unwrap() + 6.0);
        user.describe(&cluster);
        user.up();
        until("the cluster has stopped itself", || {
            each(&aws, "state") == ["stopped"; 3]
        });

        cluster = plain;
        cluster["provider"]["cache_stopped_nodes"] = json!(false);
        user.describe(&cluster);
        down_leaves_nothing(&aws, &user);
        assert_eq!(aws.made(), 3);
    });
}

#[test]
fn a_cluster_is_launched_with_safe_defaults_stopped_started_and_removed() {
    test(QUICK, || {
        let (aws, user, mut cluster) = start(3, 2);
        node_config(&mut cluster, "head")["UserData"] = json!("#!/bin/sh\necho 'a&b=é'\n");
        node_config(&mut cluster, "head")["TagSpecifications"] =
            json!([{"ResourceType": "instance", "Tags": [{"Key": "Name", "Value": "my head"}]}]);
        user.describe(&cluster);
        user.run("up c.yaml --dry-run")
            .ok()
            .says("would prepare: create the role and instance profile `raylift-v1`")
            .says("would prepare: allow tcp port 22 from 0.0.0.0/0 in `ray-autoscaler-c`");
        assert_eq!(writes(&aws), [""; 0]);

        aws.set(json!({"profile_lag": 1.5}));
        assert_eq!(user.up(), "create head, create vm-1 vm-2");
        let launches = inputs(&aws.take_log(), "RunInstances");
        let launch = |count: u64| launches.iter().find(|it| it["MaxCount"] == count).unwrap();
        for input in [launch(1), launch(2)] {
            let root = json!({"DeleteOnTermination": true, "VolumeSize": 100, "Encrypted": true});
            assert_eq!(
                input["BlockDeviceMappings"],
                json!([{"DeviceName": "/dev/sda1", "Ebs": root}])
            );
            assert_eq!(
                input["MetadataOptions"],
                json!({"HttpTokens": "required", "HttpPutResponseHopLimit": 2})
            );
        }
        assert_eq!(launch(1)["UserData"], "IyEvYmluL3NoCmVjaG8gJ2EmYj3DqScK");
        assert_eq!(
            launch(1)["IamInstanceProfile"],
            json!({"Name": "raylift-v1"})
        );
        assert_eq!(launch(2).get("IamInstanceProfile"), None);
        let mut names: Vec<_> = aws
            .instances()
            .iter()
            .map(|it| text(&it["tags"]["Name"]))
            .collect();
        names.sort();
        assert!(
            names[0] == "my head" && names[1].ends_with("-vm-1") && names[2].ends_with("-vm-2"),
            "{names:?}"
        );
        assert_eq!(each(&aws, "zone"), ["us-west-2a"; 3]);
        aws.hosts
            .iter()
            .for_each(|host| assert_eq!(host.take_trace(), "setup start"));

        assert_eq!(user.up(), "");
        let calls: Vec<_> = aws
            .take_log()
            .iter()
            .map(|call| text(&call["action"]))
            .collect();
        assert_eq!(calls, ["DescribeSecurityGroupRules", "DescribeInstances"]);

        let colleague = person(&aws, "bob", &cluster);
        let found = colleague
            .run("list --provider aws --set region=us-west-2 --json")
            .ok()
            .json();
        let found = &found[0];
        assert_eq!(
            json!([
                found["name"],
                found["state"],
                found["nodes"],
                found["creator"]
            ]),
            json!(["c", "ready", 3, "ann"])
        );
        colleague
            .run("down c.yaml -y")
            .exits(1)
            .says("made by `ann`");

        user.run("stop c -y").ok();
        assert_eq!(each(&aws, "state"), ["stopped"; 3]);
        user.run("start c -y").ok();
        aws.hosts
            .iter()
            .for_each(|host| assert_eq!(host.take_trace(), "start"));
        down_leaves_nothing(&aws, &user);

        // The cached result names the security group that is now gone.
        user.run("up c.yaml -y --min-workers 0")
            .ok()
            .never_says("contradicts");
        assert_eq!((aws.made(), groups(&aws).len()), (4, 1));
    });
}

#[test]
fn down_stops_on_demand_instances_and_says_so_until_they_are_deleted() {
    test(QUICK, || {
        let (aws, user, mut cluster) = start(4, 2);
        cluster["provider"]
            .as_object_mut()
            .unwrap()
            .remove("cache_stopped_nodes");
        let mut spot = cluster["available_node_types"]["vm"].clone();
        (
            spot["min_workers"],
            spot["node_config"]["InstanceMarketOptions"],
        ) = (json!(1), json!({"MarketType": "spot"}));
        cluster["available_node_types"]["spot"] = spot;
        let kept = json!({"DeviceName": "/dev/sdf", "Ebs": {"VolumeSize": 7, "DeleteOnTermination": false}});
        node_config(&mut cluster, "head")["BlockDeviceMappings"] = json!([kept]);
        user.describe(&cluster);
        user.up();
        user.run_args(&["exec", "c", "--all-nodes", "touch ~/result"])
            .ok();

        let outcome = user.run("down c -y").ok().says("cluster `c` is stopped");
        let outcome = outcome
            .says("keeps 3 stopped machines")
            .says("raylift down c --delete");
        each(&aws, "id").iter().fold(outcome, |outcome, id| {
            outcome.says(&format!("stopped: {id}"))
        });
        until("they have stopped", || {
            each(&aws, "state") == ["stopped"; 3]
        });
        let status = user.status("c");
        assert_eq!(
            (&status["state"], status["nodes"].as_array().unwrap().len()),
            (&json!("stopped"), 3)
        );
        let listed = &user.run("list --json").ok().json()[0];
        assert_eq!(
            json!([listed["state"], listed["nodes"]]),
            json!(["stopped", 3])
        );
        user.run("run c.yaml -y -- true").exits(1).says("exists");

        // Only as many start again as the file asks for, and they have their disks.
        cluster["available_node_types"]["vm"]["min_workers"] = json!(1);
        cluster["available_node_types"]["spot"]["min_workers"] = json!(0);
        user.describe(&cluster);
        assert_eq!(user.up(), "power-on head, create vm-1");
        let mut states = each(&aws, "state");
        states.sort();
        assert_eq!(
            (aws.made(), states),
            (
                4,
                ["running", "running", "stopped"].map(String::from).into()
            )
        );
        user.run_args(&["exec", "c", "--all-nodes", "ls ~/result"])
            .ok();

        user.run("down c -y --delete")
            .ok()
            .says("is removed")
            .says("still billed: the volume")
            .says("of 7 GiB");
        assert_eq!((aws.instances(), groups(&aws)), (vec![], vec![]));
        assert_eq!(user.run("list --json").ok().json(), json!([]));
    });
}

#[test]
fn the_head_replaces_a_spot_worker_and_ends_the_cluster_with_only_the_shared_role() {
    test(QUICK, || {
        let (aws, user, mut cluster) = start(3, 1);
        make_spot(&mut cluster);
        cluster["provider"]["cache_stopped_nodes"] = json!(true);
        cluster["raylift"] = json!({
            "wait_for_ray": false, "autoscaler": "head", "prices": {"head": 1800, "vm": 1800},
            "autostop": {"action": "delete", "max_cost": 1e6},
        });
        user.describe(&cluster);
        user.run("up c.yaml -y").ok().says("the SSH key");
        aws.take_log();
        aws.ask("interrupt", json!({"instance": each(&aws, "id")[1]}));
        until("the worker has a successor", || {
            let instances = aws.instances();
            aws.made() == 3
                && instances.len() == 2
                && instances
                    .iter()
                    .all(|it| it["tags"]["ray-node-status"] == "up-to-date")
        });
        let log = aws.take_log();
        let launch = log
            .iter()
            .find(|call| call["action"] == "RunInstances")
            .unwrap();
        assert_eq!(launch["caller"], "assumed-role/raylift-v1/agent");

        cluster["raylift"]["autostop"]["max_cost"] =
            json!(user.status("c")["cost"]["spent"].as_f64().unwrap() + 6.0);
        user.describe(&cluster);
        user.up();
        until("the cluster has removed itself", || {
            aws.instances().is_empty()
        });
        assert_eq!(groups(&aws).len(), 1);
        assert_eq!(user.status("c")["state"], "absent");
        assert_eq!(groups(&aws).len(), 0);
    });
}

#[test]
fn plain_moto_runs_a_cluster_and_accepts_the_signatures() {
    test(QUICK, || {
        let aws = Aws::start_with(Hosts::start(1), &["images"]);
        let vpc = aws.call("ec2", "CreateVpc", json!({"CidrBlock": "10.88.0.0/16"}));
        let subnet = json!({"VpcId": vpc["Vpc"]["VpcId"], "CidrBlock": "10.88.0.0/24", "AvailabilityZone": "us-west-2a"});
        let subnet = &aws.call("ec2", "CreateSubnet", subnet)["Subnet"]["SubnetId"];
        let mut cluster = Aws::cluster("c", 0);
        // moto has no Price List API.
        cluster["raylift"]["prices"] = json!({"head": 1, "vm": 1});
        cluster["provider"]["use_internal_ips"] = json!(true);
        cluster["auth"]["ssh_private_key"] = json!(Hosts::KEY);
        *node_config(&mut cluster, "head") = json!({
            "InstanceType": "m5.large", "KeyName": "mine", "SubnetIds": [subnet], "PrivateIpAddress": aws.hosts[0].ip,
        });
        let mut user = person(&aws, "ann", &cluster);
        user.variables
            .push(("AWS_ENDPOINT_URL".into(), Aws::PLAIN_URL.into()));
        aws.ask("check_on_moto", json!({}));

        assert_eq!(user.up(), "create head");
        assert_eq!(
            (aws.hosts[0].take_trace(), user.up()),
            ("setup start".into(), String::new())
        );
        user.run("doctor c.yaml")
            .says("arn:aws:iam::123456789012:user/ann");
        user.run("stop c -y").ok();
        user.run("start c -y").ok();
        user.run("down c -y").ok().says("is removed");
        assert_eq!((aws.instances(), aws.take_log()), (vec![], vec![]));
        user.sh("sed -i 's/secret_access_key = ./&x/' .aws/credentials")
            .ok();
        user.run("status c.yaml").exits(1).says("AuthFailure");
    });
}
