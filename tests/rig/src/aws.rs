//! moto behind the proxy of `tests/stand-ins/aws`, with SSH hosts as its instances.

use std::ops::Deref;

use serde_json::{Value, json};

use crate::stand_in::tools;
use crate::{Hosts, Need, StandIn, User, checkout, sh};

const ADDRESS: &str = "10.88.0.1:8700";

pub struct Aws {
    server: StandIn,
    /// Instances take them in order. Any more have an address at which nothing answers.
    pub hosts: Hosts,
}

impl Deref for Aws {
    type Target = StandIn;

    fn deref(&self) -> &StandIn {
        &self.server
    }
}

impl Aws {
    pub const VARIABLE: &str = "RAYLIFT_TEST_AWS";
    pub const NEED: Need = Need::Variable(Self::VARIABLE);
    pub const ACCOUNT: &str = "123456789012";
    pub const URL: &str = "http://10.88.0.1:8700";
    /// moto itself, with no proxy before it.
    pub const PLAIN_URL: &str = "http://10.88.0.1:8701";

    pub fn start(hosts: usize) -> Self {
        Self::start_with(Hosts::start(hosts), &[])
    }

    /// `flags` are the stand-in's. With `images`, it is meant for plain moto, and leaves the hosts alone.
    pub fn start_with(hosts: Hosts, flags: &[&str]) -> Self {
        let pool = hosts.iter().filter(|_| !flags.contains(&"images"));
        let pool: Value = pool
            .map(|host| json!([host.ip, host.home().parent()]))
            .collect();
        let (python, pool) = (tools(Self::VARIABLE).join("bin/python"), pool.to_string());
        let server = StandIn::start(python, "aws", &[&[ADDRESS, &pool], flags].concat());
        Self { server, hosts }
    }

    /// Calls moto as an administrator, with boto3's names. An error is returned under `Error`.
    pub fn try_call(&self, service: &str, action: &str, input: Value) -> Value {
        self.ask(
            "call",
            json!({"service": service, "action": action, "given": input}),
        )
    }

    #[track_caller]
    pub fn call(&self, service: &str, action: &str, input: Value) -> Value {
        let reply = self.try_call(service, action, input);
        assert!(reply["Error"].is_null(), "{action}: {reply}");
        reply
    }

    /// Those that are not terminated, in the order of their launch.
    pub fn instances(&self) -> Vec<Value> {
        serde_json::from_value(self.state()["instances"].take()).unwrap()
    }

    /// How many instances have ever been launched.
    pub fn made(&self) -> u64 {
        self.state()["made"].as_u64().unwrap()
    }

    pub fn administrator_policy() -> Value {
        json!({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]})
    }

    /// Makes an IAM user, or gives it another policy. Returns a new key's id and secret.
    pub fn add_user(&self, name: &str, policy: &Value) -> [String; 2] {
        self.try_call("iam", "CreateUser", json!({"UserName": name}));
        let policy =
            json!({"UserName": name, "PolicyName": "own", "PolicyDocument": policy.to_string()});
        self.call("iam", "PutUserPolicy", policy);
        let key = self.call("iam", "CreateAccessKey", json!({"UserName": name}));
        ["AccessKeyId", "SecretAccessKey"]
            .map(|part| key["AccessKey"][part].as_str().unwrap().to_owned())
    }

    /// As `aws configure` does.
    pub fn log_in(&self, user: &mut User, name: &str, policy: &Value) {
        let [id, secret] = self.add_user(name, policy);
        let profile =
            format!("[default]\naws_access_key_id = {id}\naws_secret_access_key = {secret}\n");
        user.write(".aws/credentials", profile);
        user.variables
            .push(("AWS_ENDPOINT_URL".into(), Self::URL.into()));
        user.variables
            .push(("AWS_EC2_METADATA_DISABLED".into(), "true".into()));
    }

    /// Gives Ray's own provider its boto3, for this user and on every host.
    pub fn equip_ray(&self, user: &mut User) {
        let packages = format!("{}/packages", Hosts::BIN);
        sh(&format!(
            "set -e; mkdir {packages}; cp '{}'/tests/oracles/aws/*.py {packages}
            cd '{}'/lib/python*/site-packages; cp -r boto3 botocore dateutil jmespath s3transfer {packages}",
            checkout().display(),
            tools(Self::VARIABLE).display()
        ));
        for host in self.hosts.iter() {
            host.root(&format!(
                "echo export PYTHONPATH={packages} >>/etc/profile.d/rig.sh"
            ));
        }
        user.variables.push(("PYTHONPATH".into(), packages));
    }

    /// A head and a type `vm`, with no controller, and with commands that only leave a line in `~/trace`.
    pub fn cluster(name: &str, workers: usize) -> Value {
        let machine = json!({"InstanceType": "m5.large"});
        json!({
            "cluster_name": name,
            "provider": {
                "type": "aws", "region": "us-west-2", "availability_zone": "us-west-2a,us-west-2b",
                "cache_stopped_nodes": false,
            },
            "auth": {"ssh_user": "rig"},
            "max_workers": workers + 3,
            "head_node_type": "head",
            "available_node_types": {
                "head": {"node_config": machine, "resources": {"CPU": 0}, "max_workers": 0},
                "vm": {"node_config": machine, "resources": {"CPU": 1}, "min_workers": workers},
            },
            "setup_commands": ["echo setup >>~/trace"],
            "head_setup_commands": [],
            "head_start_ray_commands": ["echo start >>~/trace"],
            "worker_start_ray_commands": ["echo start >>~/trace"],
            "raylift": {"wait_for_ray": false, "autoscaler": "off"},
        })
    }
}
