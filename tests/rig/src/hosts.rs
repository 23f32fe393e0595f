//! Real sshd hosts on a private bridge, each with its own processes, home and /tmp.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::{Outcome, sh, until};

const ROOT: &str = "/run/rig";
const NETWORK: &str = "10.88.0";

pub struct Host {
    pub ip: String,
    number: usize,
    directory: PathBuf,
}

/// The first is meant for the head. They end with the namespaces that they were started in.
pub struct Hosts(Vec<Host>);

impl std::ops::Deref for Hosts {
    type Target = [Host];

    fn deref(&self) -> &[Host] {
        &self.0
    }
}

impl Hosts {
    /// Both log in as `rig`, who has no sudo.
    pub const KEY: &str = "/run/rig/key";
    pub const COLLEAGUES_KEY: &str = "/run/rig/colleague";
    /// Programs here are on every host's PATH.
    pub const BIN: &str = "/run/rig/bin";

    pub fn start(count: usize) -> Self {
        Self::start_with(count, crate::ray_venv().as_deref(), false)
    }

    pub fn start_with(count: usize, venv: Option<&Path>, shared_home: bool) -> Self {
        Self::start_seeing(count, venv, shared_home, None)
    }

    /// `also` is one more directory of this computer's that the hosts can read.
    pub(crate) fn start_seeing(
        count: usize,
        venv: Option<&Path>,
        shared_home: bool,
        also: Option<&Path>,
    ) -> Self {
        assert!(
            crate::is_isolated(),
            "hosts are made only inside private namespaces"
        );
        let names: String = (1..=count)
            .map(|number| format!("{NETWORK}.{} host{number}\n", number + 10))
            .collect();
        // ssh takes its home from passwd, and with no route Ray finds its address by its host name.
        sh(&format!(
            "set -e; mkdir -p {ROOT}/{{bin,laptop/.ssh}} /run/sshd; cd {ROOT}
            {{ echo 'root:*:0:0::{ROOT}/laptop:/bin/bash'; echo 'rig:*:4343:4343::/home/rig:/bin/bash'; grep -v ^root: /etc/passwd; }} >passwd
            {{ echo rig:x:4343:; cat /etc/group; }} >group
            printf '127.0.0.1 localhost\\n{NETWORK}.1 laptop\\n{names}' >hosts
            printf '%s: files\\n' passwd group shadow hosts >nsswitch.conf
            for file in passwd group hosts nsswitch.conf; do mount --bind $file /etc/$file; done
            hostname laptop
            ip link add rig address 02:88:00:00:00:01 type bridge; ip addr add {NETWORK}.1/24 dev rig; ip link set rig up
            for key in key colleague; do ssh-keygen -qt ed25519 -N '' -f $key; done"
        ));
        let python = venv.and_then(|venv| {
            Some(
                venv.join("bin/python")
                    .canonicalize()
                    .ok()?
                    .parent()?
                    .parent()?
                    .to_owned(),
            )
        });
        let launch = |number: usize| {
            let host = Host {
                ip: format!("{NETWORK}.{}", number + 10),
                number,
                directory: Path::new(ROOT).join(number.to_string()),
            };
            let home = if shared_home && number > 1 {
                "ln -s ../1/home home"
            } else {
                "mkdir -p home/.ssh; cat ../*.pub >home/.ssh/authorized_keys; touch home/.bashrc; chown -R rig: home"
            };
            sh(&format!(
                "set -e; mkdir -p {0}/ssh; cd {0}; mkdir -m 1777 tmp var-tmp; {home}; ssh-keygen -qt ed25519 -N '' -f ssh/key
                printf '%s\\n' 'HostKey /etc/ssh/key' 'Port 22' 'Port 2222' 'UsePAM no' 'PidFile none' 'PasswordAuthentication no' 'PrintLastLog no' >ssh/sshd_config",
                host.directory.display()
            ));
            let log = fs::File::create(host.directory.join("log")).unwrap();
            let mut command = Command::new("unshare");
            command.args([
                "--net",
                "--pid",
                "--mount",
                "--uts",
                "--fork",
                "bash",
                "-c",
                include_str!("host.sh"),
                "host",
            ]);
            command
                .arg(&host.directory)
                .args([&number.to_string(), &host.ip])
                .arg(venv.unwrap_or(Path::new("/no-ray")))
                .args(venv)
                .args(&python)
                .args(also);
            #[allow(clippy::zombie_processes, reason = "it runs until the namespaces end")]
            command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(log)
                .spawn()
                .unwrap();
            host
        };
        let hosts = Self((1..=count).map(launch).collect());
        hosts.iter().for_each(|host| {
            until("sshd listens", || {
                host.sshd_log().matches("listening on 0.0.0.0").count() == 2
            })
        });
        hosts
    }

    /// A cluster file for these hosts, whose commands are still to be added.
    pub fn cluster(&self, name: &str) -> Value {
        let workers: Vec<_> = self[1..].iter().map(|host| &host.ip).collect();
        json!({
            "cluster_name": name,
            "provider": {"type": "local", "head_ip": self[0].ip, "worker_ips": workers},
            "auth": {"ssh_user": "rig", "ssh_private_key": Self::KEY},
        })
    }

    /// With the start commands that most files have, for a small Ray.
    pub fn ray_cluster(&self, name: &str) -> Value {
        let small = "--num-cpus=1 --object-store-memory=100000000";
        let mut cluster = self.cluster(name);
        cluster["head_start_ray_commands"] = json!([
            "ray stop",
            format!(
                "ray start --head --port=6379 {small} --autoscaling-config=~/ray_bootstrap_config.yaml"
            )
        ]);
        cluster["worker_start_ray_commands"] = json!([
            "ray stop",
            format!("ray start --address=$RAY_HEAD_IP:6379 {small}")
        ]);
        cluster
    }

    /// With commands that only leave a line in `~/trace`, in place of Ray.
    pub fn traced_cluster(&self, name: &str) -> Value {
        let mut cluster = self.cluster(name);
        cluster["raylift"] = json!({"wait_for_ray": false});
        cluster["setup_commands"] = json!(["echo setup >>~/trace"]);
        cluster["head_start_ray_commands"] = json!(["echo start >>~/trace"]);
        cluster["worker_start_ray_commands"] = json!(["echo start >>~/trace"]);
        cluster
    }
}

impl Host {
    pub fn home(&self) -> PathBuf {
        self.directory.join("home")
    }

    pub fn sshd_log(&self) -> String {
        fs::read_to_string(self.directory.join("log")).unwrap()
    }

    /// A file in the home directory, which is empty if it is missing.
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.home().join(path)).unwrap_or_default()
    }

    /// The words of `~/trace` since this was last called.
    pub fn take_trace(&self) -> String {
        let trace = self
            .read("trace")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        let _ = fs::remove_file(self.home().join("trace"));
        trace
    }

    /// A process in its namespaces.
    pub fn pid(&self) -> String {
        fs::read_to_string(self.directory.join("pid"))
            .unwrap()
            .trim()
            .to_owned()
    }

    /// Runs a script on the host as root, without SSH.
    #[track_caller]
    pub fn root(&self, script: &str) -> String {
        Outcome::of(Command::new("nsenter").args([
            "--all",
            "--target",
            &self.pid(),
            "bash",
            "-c",
            script,
        ]))
        .ok()
        .stdout
    }

    /// The command lines of what the login user has running, apart from SSH itself.
    pub fn processes(&self) -> Vec<String> {
        let listed = self.root("ps -u rig -o stat=,args= || true");
        listed
            .lines()
            .filter(|line| !line.starts_with('Z') && !line.contains("sshd"))
            .map(|line| line.chars().take(200).collect())
            .collect()
    }

    pub fn is_claimed(&self) -> bool {
        self.directory.join("var-tmp/raylift-claim").exists()
    }

    /// Starts cron, which then runs the entries for a boot. One host of a test can have it.
    pub fn start_cron(&self) {
        self.root(
            "set -e; mkdir -p /var/spool/cron; install -d -m 1730 -g crontab /var/spool/cron/crontabs
            mountpoint -q /etc/pam.d || mount -t tmpfs tmpfs /etc/pam.d
            printf '%s required pam_permit.so\\n' auth account session >/etc/pam.d/cron
            mountpoint -q /etc/cron.d || { mount -t tmpfs -o mode=755 tmpfs /etc/cron.d; mount --bind /dev/null /etc/crontab; }
            rm -f /run/crond.*; env -i /usr/sbin/cron </dev/null &>/dev/null",
        );
    }

    /// Ends cron and all of the user's processes, and empties what a boot empties.
    pub fn crash(&self) {
        self.root(
            "pkill -x cron; for _ in 1 2 3; do pkill -KILL -u rig || break; done; find /tmp /dev/shm -mindepth 1 -delete; :",
        );
    }

    /// Limits its link in both directions.
    pub fn limit_rate(&self, megabits: Option<u32>) {
        let (verb, limit) = megabits.map_or(("del", "root".into()), |rate| {
            ("add", crate::link::rate_limit(rate))
        });
        let (number, pid) = (self.number, self.pid());
        sh(&format!(
            "tc qdisc {verb} dev host{number} {limit} && nsenter --net --target {pid} tc qdisc {verb} dev eth0 {limit}"
        ));
    }

    pub fn set_plugged_in(&self, plugged_in: bool) {
        sh(&format!(
            "ip link set host{} {}; ip neigh flush dev rig",
            self.number,
            if plugged_in { "up" } else { "down" }
        ));
    }
}
