//! The guides that need only this machine and SSH hosts.

use raylift_rig::{Hosts, Need, test};

use super::{WHEELS, WITH_RAY, WITHOUT_RAY, follow, with_ssh_login};
use crate::daily::start_index;

/// The guides' hosts are 192.0.2.10 and up, and the rig's 10.88.0.11 and up.
const HOSTS: [(&str, &str); 3] = [
    ("192.0.2.10", "10.88.0.11"),
    ("192.0.2.11", "10.88.0.12"),
    ("ubuntu", "rig"),
];

#[test]
fn first_cluster() {
    test(&[Need::Ray], || {
        let user = crate::user();
        follow(&user, "first-cluster", &[])
            .says("The sum is 285")
            .says("is ready with 3 nodes");
        assert_eq!(user.node_processes(), []);
    });
}

#[test]
fn own_hosts() {
    test(WITHOUT_RAY, || {
        let hosts = Hosts::start_with(3, None, false);
        let mut user = with_ssh_login();
        start_index(&mut user, &[WHEELS]);
        let replacements = [&HOSTS[..], &[("192.0.2.12", "10.88.0.13")]].concat();
        follow(&user, "own-hosts", &replacements)
            .says("host3")
            .says("\n3 nodes\n");
        assert!(!hosts.iter().any(|host| host.is_claimed()));
    });
}

#[test]
fn from_ray_up() {
    test(WITH_RAY, || {
        let (hosts, user) = (Hosts::start(2), with_ssh_login());
        let mut file = hosts.ray_cluster("c");
        file["provider"]["type"] = "local".into();
        user.write("ray.yaml", file.to_string());
        let replacements = [
            ("cluster.yaml\n", "../ray.yaml --yes\n"),
            ("cluster.yaml", "../ray.yaml"),
        ];
        follow(&user, "from-ray-up", &replacements).says("Node status");
        assert!(!hosts.iter().any(|host| host.is_claimed()));
    });
}

#[test]
fn daily_loop() {
    test(WITH_RAY, || {
        let (_hosts, user) = (Hosts::start(2), with_ssh_login());
        follow(&user, "daily-loop", &HOSTS)
            .says("The rate was 0.1")
            .says("trained at 0.2")
            .says("trained at 0.3");
    });
}

#[test]
fn serve_a_model() {
    test(&[WITHOUT_RAY, &[Need::Program("curl")]].concat(), || {
        let (_hosts, mut user) = (Hosts::start_with(2, None, false), with_ssh_login());
        start_index(&mut user, &[WHEELS]);
        follow(&user, "serve-a-model", &HOSTS)
            .says("`sentiment` is running")
            .says("positive\n");
    });
}

#[test]
fn team_server() {
    test(WITH_RAY, || {
        let (_hosts, user) = (Hosts::start(2), with_ssh_login());
        let replacements = [&HOSTS[..], &[("192.0.2.0/24", "10.88.0.0/24")]].concat();
        let followed = follow(&user, "team-server", &replacements).says("\n2 nodes\n");
        let usage = followed.stdout.split_once("NODE HOURS").unwrap().1;
        assert!(usage.contains("member@example.com"), "{usage}");
        assert!(user.path("guide/server.backup").exists());
    });
}
