//! A real Slurm: a login node and two compute nodes that accept no SSH, with one home directory.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Host, Hosts, Need, Outcome, sh, until};

pub struct Slurm {
    pub hosts: Hosts,
}

impl Slurm {
    pub const NEED: Need = Need::Program("slurmctld");
    /// The unpacked packages of Slurm 24.11.
    pub const NEWER: &str = "RAYLIFT_TEST_NEWER_SLURM";

    /// With no `root`, it is the Slurm that is installed.
    pub fn start(root: Option<&Path>) -> Self {
        assert!(crate::is_isolated(), "it mounts over system directories");
        let script = ["-c", include_str!("slurm.sh"), "slurm"];
        Outcome::of(Command::new("bash").args(script).args(root)).ok();
        let hosts = Hosts::start_with(3, crate::ray_venv().as_deref(), true);
        let clean = "env -i PATH=/usr/sbin:/usr/bin";
        hosts[0].root(&format!("{clean} slurmctld"));
        for node in &hosts[1..] {
            node.root(&format!("pkill -x sshd; {clean} slurmd"));
        }
        until("the nodes are idle", || {
            sh("sinfo --noheader --partition=batch --states=idle --format=%D || true").trim() == "2"
        });
        Self { hosts }
    }

    pub fn login_node(&self) -> &Host {
        &self.hosts[0]
    }

    /// The output of a script that the user runs on the login node.
    #[track_caller]
    pub fn as_user(&self, script: &str) -> String {
        let script = script.replace('\'', r"'\''");
        self.login_node().root(&format!(
            "cd /home/rig; env -i HOME=/home/rig PATH=/usr/local/bin:/usr/bin setpriv --reuid=rig --regid=rig --clear-groups bash -c '{script}'"
        ))
    }

    /// One line for each job that has not ended, in `squeue`'s format.
    pub fn queue(&self, format: &str) -> Vec<String> {
        let listed = sh(&format!("squeue --noheader --sort=i --format='{format}'"));
        listed.lines().map(str::to_owned).collect()
    }

    /// Puts a script before one of Slurm's commands, on every host.
    pub fn intercept(&self, command: &str, script: &str) {
        let path = format!("{}/{command}", Hosts::BIN);
        std::fs::write(
            &path,
            format!("#!/bin/bash\n{script}\nexec /usr/bin/{command} \"$@\"\n"),
        )
        .unwrap();
        sh(&format!("chmod 755 {path}"));
    }

    /// A head and a type `cpu`, with the default start commands.
    pub fn cluster(&self, name: &str, workers: usize) -> Value {
        json!({
            "cluster_name": name,
            "provider": {"type": "slurm", "login_host": self.login_node().ip},
            "auth": {"ssh_user": "rig", "ssh_private_key": Hosts::KEY},
            "max_workers": workers + 2,
            "head_node_type": "head",
            "available_node_types": {
                "head": {"node_config": {"time": "1:00:00"}, "resources": {"CPU": 0}, "max_workers": 0},
                "cpu": {"node_config": {"time": "1:00:00"}, "min_workers": workers},
            },
        })
    }

    /// The user's jobs, processes and temporary files on the compute nodes.
    pub fn leftovers(&self) -> Vec<String> {
        let mut found = self.queue("job %i %T");
        for node in &self.hosts[1..] {
            let script = "ps -u rig -o stat=,args= | grep -v ^Z | cut -c -200; find /tmp /var/tmp /dev/shm -mindepth 1 -maxdepth 1 -user rig";
            found.extend(node.root(script).lines().map(str::to_owned));
        }
        found
    }
}
