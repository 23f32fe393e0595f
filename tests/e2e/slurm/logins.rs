//! Ways to the login node.

use raylift_rig::{Hosts, Slurm, User, sh, test};
use serde_json::{Value, json};

use super::{QUICK, down_leaves_nothing, user_of, without_ray};

/// The login node then has a port on which a key is not enough.
fn ask_for_a_code(slurm: &Slurm, cluster: &mut Value) {
    sh(
        r#"edited=$(sed "s|^rig:\*|rig:$(openssl passwd -6 123456)|" /etc/passwd); echo "$edited" >/etc/passwd"#,
    );
    slurm.login_node().root(
        "$(PATH=/usr/sbin command -v sshd) -p 2200 -o PasswordAuthentication=yes -o AuthenticationMethods=publickey,password",
    );
    cluster["auth"]["ssh_port"] = json!(2200);
}

/// Runs a command on a terminal, and answers one prompt. Returns all that was on the screen.
fn answering(user: &User, command: &str) -> String {
    let script = format!(
        ": >screen; exec 3< <(until grep -q password: screen; do sleep 0.1; done; echo 123456; exec sleep 600 2>&-)
        timeout 120 script --quiet --flush --return --command '{command}' screen <&3; status=$?; kill $!; exit $status"
    );
    user.sh(&script).ok().stdout
}

#[test]
fn a_second_factor_is_asked_for_once_on_slurm_and_on_ssh_hosts() {
    test(QUICK, || {
        let slurm = Slurm::start(None);
        let mut cluster = without_ray(&slurm, 2);
        ask_for_a_code(&slurm, &mut cluster);
        let (user, raylift) = (user_of(&cluster), env!("CARGO_BIN_EXE_raylift"));
        user.sh(&format!("setsid -w {raylift} up c.yaml -y"))
            .exits(1)
            .says("asks for a second factor");
        let screen = answering(&user, &format!("{raylift} up c.yaml -y"));
        assert_eq!(screen.matches("password:").count(), 1, "{screen}");
        user.run("exec c --all-nodes true").ok();
        down_leaves_nothing(&slurm, &user);

        let mut onprem = slurm.hosts.traced_cluster("c");
        (onprem["provider"]["worker_ips"], onprem["auth"]) = (json!([]), cluster["auth"].clone());
        // raylift otherwise logs in afresh after each of these.
        onprem["initialization_commands"] = json!(["true"]);
        let user = user_of(&onprem);
        let screen = answering(&user, &format!("{raylift} up c.yaml -y"));
        assert_eq!(screen.matches("password:").count(), 1, "{screen}");
        user.run("down c -y").ok();
    });
}

#[test]
fn a_connection_that_the_user_has_open_is_used_and_left_open() {
    test(QUICK, || {
        let slurm = Slurm::start(None);
        let mut cluster = without_ray(&slurm, 1);
        ask_for_a_code(&slurm, &mut cluster);
        let config = format!(
            "Host campus\nHostName {}\nUser rig\nPort 2200\nIdentityFile {}\nStrictHostKeyChecking no\n\
             ControlMaster auto\nControlPath ~/.ssh/%C\nControlPersist 1h\n",
            slurm.login_node().ip,
            Hosts::KEY
        );
        std::fs::write("/run/rig/laptop/.ssh/config", config).unwrap();
        (cluster["provider"]["login_host"], cluster["auth"]) = (json!("campus"), json!({}));
        let user = user_of(&cluster);
        answering(&user, "ssh campus true");
        user.up();
        let listed = user
            .run("list --provider slurm --set login_host=campus --json")
            .ok()
            .json();
        assert_eq!(
            json!([listed[0]["name"], listed[0]["state"], listed[0]["nodes"]]),
            json!(["c", "ready", 2])
        );
        down_leaves_nothing(&slurm, &user);
        user.sh("ssh -O check campus").ok();
    });
}

#[test]
fn attach_gives_a_terminal_also_where_sshd_cannot() {
    test(QUICK, || {
        let slurm = Slurm::start(None);
        let user = user_of(&without_ray(&slurm, 0));
        let attach = format!(
            ": >screen; (until grep -q rig@host screen; do sleep 0.1; done; echo 'echo $SLURM_JOB_ID: $(stty size); exit'; sleep 1) |
            timeout 120 script --quiet --flush --return --command 'stty rows 31 cols 97; {} attach c' screen",
            env!("CARGO_BIN_EXE_raylift")
        );
        for _ in 0..2 {
            user.up();
            user.sh(&attach)
                .ok()
                .says(&format!("{}: 31 97", slurm.queue("%i")[0]));
            down_leaves_nothing(&slurm, &user);
            for node in &slurm.hosts[1..] {
                node.root("mount -t devpts -o newinstance,mode=600 devpts /dev/pts");
            }
        }
    });
}

#[test]
fn raylift_runs_on_the_login_node_itself() {
    test(QUICK, || {
        let slurm = Slurm::start(None);
        let mut cluster = without_ray(&slurm, 1);
        (cluster["provider"], cluster["auth"]) = (json!({"type": "slurm"}), json!({}));
        sh(&format!(
            "cp {} {}",
            env!("CARGO_BIN_EXE_raylift"),
            Hosts::BIN
        ));
        std::fs::write(
            slurm.login_node().home().join("c.yaml"),
            cluster.to_string(),
        )
        .unwrap();
        let shown =
            slurm.as_user("raylift up c.yaml -y >&2 && raylift exec c 'echo $SLURM_JOB_ID'");
        assert_eq!(shown.trim(), slurm.queue("%i")[0]);
        slurm.as_user("raylift down c -y");
        assert_eq!(slurm.leftovers(), [""; 0]);
    });
}
