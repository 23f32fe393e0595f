//! Machines that a cloud creates, and that are then reached over SSH.

use std::io::{BufRead, BufReader};

use raylift_rig::{Hosts, Need, Outcome, test, until};
use serde_json::json;

use crate::fake::Cloud;
use crate::user;

use crate::ssh::traces;

#[test]
fn a_clouds_machines_are_awaited_and_a_slice_is_set_up_host_by_host() {
    // Built out here, where cargo has its network.
    crate::install(&user(), "fake", "", |_| {});
    test(&[Need::Hosts], || {
        let (hosts, cloud) = (Hosts::start(3), Cloud::start());
        let (user, mut cluster) = (cloud.user("ann"), hosts.traced_cluster("c"));
        crate::install(&user, "fake", &cloud.settings(), |component| {
            while let Some(at) = component
                .windows(11)
                .position(|text| text == b"reach: none")
            {
                component[at..at + 11].copy_from_slice(b"reach: ssh ");
            }
        });
        cluster
            .as_object_mut()
            .unwrap()
            .extend(cloud.cluster(1).as_object().unwrap().clone());
        (cluster["provider"]["make_key"], cluster["auth"]) =
            (json!(true), json!({"ssh_user": "rig"}));
        cluster["worker_start_ray_commands"] = json!(["echo $RAY_CLOUD_INSTANCE_ID >>~/trace"]);
        user.describe(&cluster);
        cloud.world().hosts = vec![
            vec![hosts[0].ip.clone()],
            vec![hosts[1].ip.clone(), hosts[2].ip.clone()],
        ];

        let up = user.spawn("up c.yaml -y");
        until("the head has refused the key", || {
            hosts[0].sshd_log().contains("[preauth]")
        });
        let key = cloud.world().public_key.clone().unwrap();
        hosts.iter().for_each(|host| {
            drop(host.root(&format!("echo '{key}' >/home/rig/.ssh/authorized_keys")))
        });
        Outcome::from(up.wait_with_output().unwrap())
            .ok()
            .says("w-1.1: start command");
        assert_eq!(traces(&hosts), ["setup start", "setup i-2", "setup i-2/1"]);
        user.run("down c -y").ok();
        assert_eq!(
            (
                cloud.live().len(),
                user.sh("ls raylift/state/host-keys/fake").stdout
            ),
            (0, String::new())
        );
    });
}

#[test]
fn a_machine_that_dies_while_it_is_awaited_is_given_up_and_one_that_vanishes_is_replaced() {
    crate::component("fake");
    test(&[Need::Full, Need::Hosts], || {
        let (hosts, cloud) = (Hosts::start(1), Cloud::start());
        let (user, mut cluster) = (cloud.user("ann"), hosts.traced_cluster("c"));
        user.write(
            "raylift/data/plugins/fake.wasm",
            crate::variant("fake", &json!({"reach": "ssh"})),
        );
        cluster
            .as_object_mut()
            .unwrap()
            .extend(cloud.cluster(1).as_object().unwrap().clone());
        user.describe(&cluster);
        // Nothing listens at the workers' address.
        cloud.world().hosts = [&*hosts[0].ip, "127.0.0.9", "127.0.0.9"]
            .map(|ip| vec![ip.to_owned()])
            .into();
        let mut up = user.spawn("up c.yaml -y");
        let mut lines = BufReader::new(up.stderr.take().unwrap())
            .lines()
            .map_while(Result::ok);
        assert!(lines.any(|line| line.contains("w-1: ") && line.contains("refused")));
        cloud.world().machines.pop();
        until("it has a successor", || cloud.world().ever_created == 3);
        cloud.world().machines[1].state = Some("preempted");
        assert!(lines.last().is_some() && up.wait().unwrap().code() == Some(1));
        user.run("logs c --events").ok().says("preempted");
    });
}
