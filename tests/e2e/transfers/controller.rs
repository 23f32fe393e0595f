//! The autoscaler's program crosses the uplink compressed, and once for a head.

use raylift_rig::{Hosts, test, until};
use serde_json::json;

use super::{NEEDS, largest, megabytes_sent};
use crate::ssh::traced;

#[test]
fn the_binary_is_compressed_resumed_checked_and_kept_for_the_next_launch() {
    test(&[NEEDS, &[raylift_rig::Need::Full]].concat(), || {
        let (hosts, user, mut cluster) = traced(2);
        // A debug build is too large to be compressed. This stands in for a release: 14 MB that shrink to 4.
        user.sh(&format!(
            r#"cp "$(command -v raylift)" {0}/real; echo 'exec {0}/real "$@"' >small
            head -c 4000000 /dev/urandom | base64 >>small; head -c 9000000 /dev/zero >>small"#,
            Hosts::BIN
        ))
        .ok();
        (
            cluster["raylift"]["autoscaler"],
            cluster["raylift"]["controller_binary"],
        ) = (json!("head"), json!("small"));
        user.describe(&cluster);
        let (head, partial) = (&hosts[0], "/var/tmp/raylift-*/*/controller/raylift-*");
        let interrupt = || {
            head.limit_rate(Some(4));
            let mut up = user.spawn("up c.yaml -y");
            until("half of it has arrived", || {
                largest(head, partial) > 2_000_000
            });
            up.kill().and_then(|()| up.wait()).unwrap();
            head.limit_rate(None);
        };
        let up = || megabytes_sent(|| drop(user.run("up c.yaml -y").ok()));
        let down = || {
            assert_eq!(user.status("c")["controller"]["running"], true);
            user.run("down c -y")
                .ok()
                .says("~/.cache/raylift/controller (the autoscaler's program");
            assert_eq!(head.root("find /var/tmp -size +100k"), "");
        };

        interrupt();
        let sent = up();
        assert!((1.0..2.5).contains(&sent), "{sent} MB for the second half");
        down();
        let sent = up();
        assert!(sent < 0.5, "{sent} MB for a later launch");
        down();

        // Neither a damaged copy nor a damaged part is run, and a head needs no xz.
        head.root("truncate -s 1000 /home/rig/.cache/raylift/controller/*; mount --bind /dev/null $(command -v xz)");
        interrupt();
        head.root(&format!(
            "printf damage | dd conv=notrunc seek=2000 bs=1 of=$(echo {partial})"
        ));
        assert!(up() > 4.0);
        assert!(
            head.root("ls /home/rig/.cache/raylift/controller")
                .ends_with(".gz\n")
        );
        down();
    });
}
