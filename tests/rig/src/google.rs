//! The stand-in for Google Cloud in `tests/stand-ins/gcp`, with SSH hosts as its machines.

use std::ops::Deref;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::stand_in::tools;
use crate::{Hosts, Need, StandIn, User, checkout, sh};

const ADDRESS: &str = "10.88.0.1:8600";
const VENV: &str = "RAYLIFT_TEST_GOOGLE";

pub struct Google {
    server: StandIn,
    /// Machines take them in order. Any more have an address at which nothing answers.
    pub hosts: Hosts,
}

impl Deref for Google {
    type Target = StandIn;

    fn deref(&self) -> &StandIn {
        &self.server
    }
}

fn venv() -> PathBuf {
    tools(VENV)
}

impl Google {
    pub const NEED: Need = Need::Variable(VENV);
    pub const PROJECT: &str = "lab-project";

    pub fn url() -> String {
        format!("http://{ADDRESS}")
    }

    pub fn start(hosts: usize) -> Self {
        Self::with_hosts(Hosts::start(hosts))
    }

    pub fn with_hosts(hosts: Hosts) -> Self {
        let pool: Vec<_> = hosts
            .iter()
            .map(|host| json!([host.ip, host.home().parent()]))
            .collect();
        Self {
            server: StandIn::start(
                venv().join("bin/python"),
                "gcp",
                &[ADDRESS, &json!(pool).to_string()],
            ),
            hosts,
        }
    }

    /// The full names of its instances, TPU nodes and queued resources.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.state()["machines"]
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect();
        names.sort();
        names
    }

    /// As `gcloud auth application-default login` does. `first` and `second` own the project, `limited`
    /// may only use its machines, and `stranger` nothing.
    pub fn log_in(&self, user: &mut User, name: &str) {
        let login = json!({
            "type": "authorized_user", "client_id": "client", "client_secret": "client-secret",
            "refresh_token": format!("refresh-{name}"),
        });
        user.write(
            ".config/gcloud/application_default_credentials.json",
            login.to_string(),
        );
        user.variables.push((
            "RAYLIFT_GOOGLE_OAUTH_URL".into(),
            format!("{}/oauth", Self::url()),
        ));
        user.run(&format!(
            "plugin grant gcp credential:google={}",
            Self::url()
        ))
        .ok();
    }

    /// Leads Ray's own provider to the stand-in, for this user and on every host.
    pub fn redirect_ray(&self, user: &mut User) {
        let (packages, shim) = ("/run/rig/bin/packages", "/run/rig/bin/shim");
        let variables = [
            ("PYTHONPATH", shim.into()),
            ("STAND_IN_PACKAGES", packages.into()),
            ("STAND_IN_URL", Self::url()),
        ];
        sh(&format!(
            "mkdir {shim}; cp '{}'/tests/oracles/gcp/*.py {shim}; cp -r '{}'/lib/python*/site-packages {packages}",
            checkout().display(),
            venv().display()
        ));
        for (name, value) in variables {
            self.hosts.iter().for_each(|host| {
                drop(host.root(&format!(
                    "echo export {name}={value} >>/etc/profile.d/rig.sh"
                )))
            });
            user.variables.push((name.into(), value));
        }
        // Google's library sends a person's refresh token only to Google, so Ray gets a service account.
        let mut key = self.ask("login", json!({"email": "first@example.com"}))["key"].take();
        key["token_uri"] = format!("{}/oauth/token", Self::url()).into();
        user.write("key.json", key.to_string());
        user.variables.push((
            "GOOGLE_APPLICATION_CREDENTIALS".into(),
            user.path("key.json").display().to_string(),
        ));
    }

    pub fn provider() -> Value {
        let endpoints = [
            "compute",
            "tpu",
            "iam",
            "cloudresourcemanager",
            "oslogin",
            "iap_tunnel",
        ]
        .map(|name| (name.to_owned(), format!("{}/{name}", Self::url()).into()));
        json!({
            "type": "gcp", "project_id": Self::PROJECT, "region": "us-west1", "availability_zone": "us-west1-a",
            "endpoints": Value::Object(endpoints.into_iter().collect()),
        })
    }

    /// A head and a type `vm`, with no controller, and with commands that only leave a line in `~/trace`.
    pub fn cluster(name: &str, workers: usize) -> Value {
        let machine = json!({"machineType": "n2-standard-2", "disks": [{"boot": true, "initializeParams": {"diskSizeGb": 50}}]});
        json!({
            "cluster_name": name, "provider": Self::provider(), "auth": {"ssh_user": "rig"},
            "max_workers": workers + 3, "head_node_type": "head",
            "available_node_types": {
                "head": {"node_config": machine, "resources": {"CPU": 0}, "max_workers": 0},
                "vm": {"node_config": machine, "resources": {"CPU": 1}, "min_workers": workers},
            },
            "setup_commands": ["echo setup >>~/trace"], "head_setup_commands": [],
            "head_start_ray_commands": ["echo start >>~/trace"], "worker_start_ray_commands": ["echo start >>~/trace"],
            "raylift": {"wait_for_ray": false, "autoscaler": "off"},
        })
    }
}
