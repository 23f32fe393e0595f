//! Logging in over SSH: keys, proxies, host keys and lost connections.

use raylift_rig::{Hosts, Need, Outcome, sh, test, until};
use serde_json::{Value, json};

use crate::ssh::{colleague, traced};

#[test]
fn a_lost_connection_is_told_from_a_command_that_exits_as_ssh_would() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(1);
        cluster["setup_commands"] = json!(["exit 255"]);
        user.describe(&cluster);
        user.run("up c.yaml -y")
            .exits(1)
            .says("exited with status 255")
            .never_says("was lost");

        cluster["setup_commands"] = json!(["[ -e once ] || { touch once; sleep 600; }"]);
        user.describe(&cluster);
        let up = user.spawn("up c.yaml -y");
        until("the command runs", || hosts[0].home().join("once").exists());
        hosts[0].root("pkill -KILL -u rig sshd");
        let lost = "setup command 1 of 1: the SSH connection to `10.88.0.11` was lost";
        Outcome::from(up.wait_with_output().unwrap())
            .says(lost)
            .never_says("status 255");
        user.up();
        assert_eq!(hosts[0].take_trace(), "start");
    });
}

#[test]
fn a_refused_login_is_denied_for_every_command_and_is_not_worth_a_retry() {
    test(&[Need::Hosts], || {
        let (_hosts, user, mut cluster) = traced(2);
        cluster["auth"]["ssh_user"] = json!("nobody");
        user.describe(&cluster);
        for command in ["up c.yaml -y", "down c.yaml -y", "exec c.yaml true"] {
            let error = user.run(&format!("{command} --json")).exits(1).json()["error"].take();
            assert_eq!(error["kind"], "denied", "{command}: {error}");
            assert!(
                error["hint"]
                    .as_str()
                    .unwrap()
                    .starts_with("check `auth.ssh_user`"),
                "{command}: {error}"
            );
        }
        let examined = user
            .run("doctor c.yaml --json")
            .exits(1)
            .never_says("can list")
            .json();
        assert!(
            examined["error"]["message"]
                .as_str()
                .unwrap()
                .contains("`provider`"),
            "{examined}"
        );
        let forgotten = user.run("down c.yaml -y --forget").ok();
        assert_eq!(
            forgotten.stderr.matches("may still be running").count(),
            1,
            "{forgotten:?}"
        );
    });
}

#[test]
fn agents_ports_jump_hosts_and_proxy_commands_work() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(3);
        cluster["provider"]["worker_ips"] = json!([]);
        let connection = |auth: Value, before: &str| {
            let mut cluster = cluster.clone();
            cluster["auth"] = auth;
            user.describe(&cluster);
            user.sh(&format!(
                "{before} raylift exec c.yaml --start 'echo $SSH_CONNECTION'"
            ))
        };
        connection(json!({"ssh_user": "rig"}), "")
            .exits(1)
            .says("refused the login as `rig`");
        let agent = format!("eval $(ssh-agent) >/dev/null; ssh-add -q {};", Hosts::KEY);
        connection(json!({"ssh_user": "rig", "ssh_port": 2222}), &agent)
            .ok()
            .says("10.88.0.11 2222");
        let proxy = format!(
            "ssh -i {} -o StrictHostKeyChecking=no -W %h:%p rig@{}",
            Hosts::KEY,
            hosts[1].ip
        );
        let proxied = connection(
            json!({"ssh_user": "rig", "ssh_private_key": Hosts::KEY, "ssh_proxy_command": proxy}),
            "",
        )
        .ok();
        assert!(proxied.stdout.starts_with("10.88.0.12 "), "{proxied:?}");
        sh(&format!(
            "printf 'Host *\\nUser rig\\nIdentityFile {}\\nStrictHostKeyChecking no\\nHost {}\\nProxyJump {}' >/run/rig/laptop/.ssh/config",
            Hosts::KEY,
            hosts[0].ip,
            hosts[2].ip
        ));
        assert!(
            connection(json!({}), "")
                .ok()
                .stdout
                .starts_with("10.88.0.13 ")
        );
    });
}

#[test]
fn a_proxy_gets_eight_logins_at_once_and_a_failed_login_gives_its_cause() {
    test(&[Need::Hosts], || {
        let (hosts, user, mut cluster) = traced(14);
        let log = user.path("logins");
        let relay = r#"echo + >>"$3"; sleep 1; echo - >>"$3"; exec 3<>"/dev/tcp/$1/$2"; cat <&3 & cat >&3; kill $!"#;
        user.write("proxy", relay);
        let proxy = format!(
            "bash {} %h %p {}",
            user.path("proxy").display(),
            log.display()
        );
        cluster["auth"]["ssh_proxy_command"] = json!(proxy);
        user.describe(&cluster);
        user.up();
        let log = std::fs::read_to_string(log).unwrap();
        let under_way = log.lines().scan(0, |count, sign| {
            *count += if sign == "+" { 1 } else { -1 };
            Some(*count)
        });
        assert!((2..=8).contains(&under_way.max().unwrap()), "{log}");

        cluster["auth"]["ssh_proxy_command"] = json!("sh -c 'echo the tunnel needs a role >&2'");
        cluster["provider"]["worker_ips"] = json!([]);
        colleague(&cluster)
            .run("up c.yaml -y")
            .exits(1)
            .says("over SSH: the tunnel needs a role");

        hosts[0].root("echo 'yes | head -c 2000000 >&2; sleep 20' >/home/rig/.ssh/rc");
        cluster["auth"]
            .as_object_mut()
            .unwrap()
            .remove("ssh_proxy_command");
        colleague(&cluster)
            .run("up c.yaml -y")
            .exits(1)
            .says("prints more than 1 MiB");
    });
}

#[test]
fn a_changed_host_key_is_refused_with_the_way_to_accept_it() {
    test(&[Need::Hosts], || {
        let (hosts, user, _) = traced(1);
        user.up();
        hosts[0].root(
            "rm /etc/ssh/key*; ssh-keygen -qt ed25519 -N '' -f /etc/ssh/key; pkill -u rig sshd; pkill -HUP -o sshd",
        );
        until("sshd has its new key", || {
            hosts[0].sshd_log().matches("listening on 0.0.0.0").count() == 4
        });
        let refused = user
            .run("exec c true")
            .exits(1)
            .says("the host key of `10.88.0.11` has changed")
            .stderr;
        user.sh(refused
            .split_once("with `")
            .unwrap()
            .1
            .split('`')
            .next()
            .unwrap())
            .ok();
        user.run("exec c true").ok();
    });
}

#[test]
fn a_login_shell_that_is_not_bash_works() {
    test(&[Need::Hosts, Need::Program("tcsh")], || {
        let (hosts, user, mut cluster) = traced(1);
        sh(
            "sed '/^rig:/s|/bin/bash|/bin/tcsh|' /etc/passwd >/tmp/passwd && cat /tmp/passwd >/etc/passwd",
        );
        user.write("a b", "mounted");
        cluster["file_mounts"] = json!({"~/c d/e": "a b"});
        user.describe(&cluster);
        user.up();
        assert_eq!(
            user.run_args(&["exec", "c", "echo $SHELL 'it'\\''s!'\ncat c*/e"])
                .ok()
                .stdout,
            "/bin/tcsh it's!\nmounted"
        );
        assert_eq!(hosts[0].take_trace(), "setup start");
    });
}
