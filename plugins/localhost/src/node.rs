//! One node: what its process tree remembers, and the environment that keeps its Ray apart.

use std::collections::BTreeMap;

use raylift_sdk::process::{Command, Directories, Tree};
use raylift_sdk::{
    Access, Cluster, Error, ErrorKind, LocalAccess, Machine, MachineState, Result, Tags, Unit, tag,
};
use serde::{Deserialize, Serialize};

use crate::{Localhost, NodeConfig};

const PINNED_RAY: &str = include_str!("../ray-version").trim_ascii();
const LAUNCHERS: &str = ".raylift/bin";

/// What all the nodes of a cluster have in common.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Shared {
    /// The directory that holds `ray`.
    bin: String,
    /// The version that is installed there, unless it is the user's own Ray.
    install: Option<String>,
    /// The interpreter that the caller chose. Its `ray` may be anywhere, so each node gets one.
    python: Option<String>,
    pub(crate) ports: Ports,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Ports {
    gcs: u16,
    dashboard: u16,
    metrics: u16,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Note {
    /// Unlike the name it is new for a replacement, which Ray must not take for the node it lost.
    pub(crate) id: String,
    pub(crate) head: bool,
    pub(crate) tags: Tags,
    pub(crate) shared: Shared,
    env: BTreeMap<String, String>,
}

pub(crate) fn all(cluster: &Cluster<Localhost>) -> Result<Vec<(Tree, Note)>> {
    let read = |tree: Tree| {
        // A damaged note must not hide a tree from `down`.
        let note = serde_json::from_str(&tree.note).unwrap_or_else(|_| Note::damaged(&tree));
        (tree, note)
    };
    Ok(cluster.host.trees()?.into_iter().map(read).collect())
}

impl Shared {
    pub(crate) fn choose(cluster: &Cluster<Localhost>) -> Result<Self> {
        if let Some(port) = cluster.provider.dashboard_port
            && !cluster.host.is_port_free(port)?
        {
            return Err(Error::new(
                ErrorKind::NoCapacity,
                format!("another program is using port {port}"),
            )
            .hint("change or remove `provider.dashboard_port`"));
        }
        let free = cluster.host.free_ports(3)?;
        let ports = Ports {
            gcs: free[0],
            dashboard: cluster.provider.dashboard_port.unwrap_or(free[1]),
            metrics: free[2],
        };
        let wanted = cluster.provider.ray_version.as_deref();
        let python = cluster
            .host
            .variable("RAYLIFT_PYTHON")
            .filter(|path| !path.is_empty());
        if python.as_ref().is_some_and(|path| !path.starts_with('/')) {
            return Err(Error::new(
                ErrorKind::InvalidConfig,
                "RAYLIFT_PYTHON must be an interpreter's whole path",
            ));
        }
        if let (None, Some(program)) = (wanted, python.clone().or(cluster.host.which("ray")?)) {
            let bin = program
                .rsplit_once('/')
                .map_or("", |(directory, _)| directory)
                .to_owned();
            return Ok(Self {
                bin,
                install: None,
                python,
                ports,
            });
        }
        if cluster.host.which("python3")?.is_none() {
            return Err(Error::new(
                ErrorKind::Other,
                "cannot install Ray: `python3` is not on PATH",
            )
            .hint(
                "install Python 3.10 or newer, or activate an environment that has `ray[default]`",
            ));
        }
        let version = wanted.unwrap_or(PINNED_RAY);
        let bin = format!("{}/ray-{version}/bin", cluster.host.paths()?.cache);
        Ok(Self {
            bin,
            install: Some(version.to_owned()),
            python: None,
            ports,
        })
    }

    /// `python`, `python3` and `ray` for the chosen interpreter.
    fn launchers(&self) -> impl Iterator<Item = (String, String)> {
        let programs = [
            ("python", ""),
            ("python3", ""),
            ("ray", " -m ray.scripts.scripts"),
        ]
        .into_iter();
        programs.filter_map(|(name, arguments)| {
            let python = self.python.as_ref()?.replace('\'', r"'\''");
            Some((
                format!("{LAUNCHERS}/{name}"),
                format!("#!/bin/sh\nexec '{python}'{arguments} \"$@\"\n"),
            ))
        })
    }
}

impl Note {
    fn damaged(tree: &Tree) -> Self {
        let ports = Ports {
            gcs: 0,
            dashboard: 0,
            metrics: 0,
        };
        let shared = Shared {
            bin: String::new(),
            install: None,
            python: None,
            ports,
        };
        Self {
            id: tree.name.clone(),
            head: false,
            tags: [(tag::NODE_TYPE.into(), "damaged".into())].into(),
            shared,
            env: BTreeMap::new(),
        }
    }

    /// Makes the node's tree, and gives its id.
    pub(crate) fn spawn(
        cluster: &Cluster<Localhost>,
        unit: &Unit<NodeConfig>,
        shared: &Shared,
    ) -> Result<String> {
        let note = Self {
            id: format!("{}-{}", unit.name, cluster.host.random_hex(2)),
            head: unit.head,
            tags: unit.tags.clone(),
            shared: shared.clone(),
            env: unit.node_config.env.clone(),
        };
        let mut files = vec![
            (
                ".raylift/raylift_hook.py".to_owned(),
                include_str!("raylift_hook.py").to_owned(),
            ),
            (
                ".raylift/install_ray.py".to_owned(),
                include_str!("install_ray.py").to_owned(),
            ),
        ];
        files.extend(shared.launchers());
        let installer = shared.install.as_ref().map(|version| Command {
            program: "python3".into(),
            args: vec![
                files[1].0.clone(),
                shared.bin.trim_end_matches("/bin").to_owned(),
                version.clone(),
            ],
            env: Vec::new(),
        });
        cluster.host.spawn(
            &unit.name,
            &serde_json::to_string(&note)?,
            &files,
            installer.as_ref(),
        )?;
        Ok(note.id)
    }

    pub(crate) fn machine(
        &self,
        cluster: &Cluster<Localhost>,
        tree: &Tree,
        ports: Option<Ports>,
        paths: &Directories,
    ) -> Machine {
        let ports = ports.unwrap_or(self.shared.ports);
        let client_env = self.client_env(cluster, tree);
        let mut env = client_env.clone();
        env.extend(self.node_env(cluster, tree, ports, paths));
        env.extend(self.env.clone());
        let access = Access::Local(LocalAccess {
            tree: tree.name.clone(),
            env,
            client_env,
        });
        let mut machine =
            Machine::new(&self.id, Some("127.0.0.1"), access).with_tags(self.tags.clone());
        if self.head {
            machine = machine.with_ports(ports.gcs, ports.dashboard);
        }
        match self.trouble(cluster, tree) {
            Some((state, reason)) => machine.with_state(state, reason),
            None => machine,
        }
    }

    fn trouble(&self, cluster: &Cluster<Localhost>, tree: &Tree) -> Option<(MachineState, String)> {
        if self.shared.bin.is_empty() {
            return Some((MachineState::Failed, "its record is damaged".into()));
        }
        if let (Some(version), true) = (&self.shared.install, tree.exit_status != Some(0)) {
            let last_line = tree.output.lines().last().unwrap_or("starting");
            return Some(if tree.exit_status.is_none() && !tree.programs.is_empty() {
                (
                    MachineState::Pending,
                    format!("installing Ray {version}: {last_line}"),
                )
            } else {
                (
                    MachineState::Failed,
                    format!(
                        "could not install Ray {version}: {last_line}\n{}",
                        tree.output.trim_end()
                    ),
                )
            });
        }
        tree.lost_ray(cluster, self.head, &self.tags)
            .map(|reason| (MachineState::Failed, reason))
    }

    fn client_env(&self, cluster: &Cluster<Localhost>, tree: &Tree) -> Vec<(String, String)> {
        let mut path = prepend(&self.shared.bin, cluster.host.variable("PATH"));
        if self.shared.python.is_some() {
            path = prepend(&format!("{}/{LAUNCHERS}", tree.directory), Some(path));
        }
        vec![
            ("PATH".into(), path),
            // With any other value Ray listens on the LAN, and connects outward to learn its address.
            ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER".into(), "0".into()),
        ]
    }

    fn node_env(
        &self,
        cluster: &Cluster<Localhost>,
        tree: &Tree,
        ports: Ports,
        paths: &Directories,
    ) -> Vec<(String, String)> {
        let variable = |name| cluster.host.variable(name);
        let mut env = vec![
            (
                "PYTHONPATH",
                prepend(
                    &format!("{}/.raylift", tree.directory),
                    variable("PYTHONPATH"),
                ),
            ),
            ("RAY_START_HOOK", "raylift_hook.configure".into()),
            ("RAYLIFT_RAY_DIR", paths.cluster.clone()),
            ("RAY_GCS_PORT", ports.gcs.to_string()),
            ("RAY_DASHBOARD_PORT", ports.dashboard.to_string()),
            ("DASHBOARD_METRIC_PORT", ports.metrics.to_string()),
            ("RAY_USAGE_STATS_ENABLED", "0".into()),
            // Ray sends one report even when reporting is off.
            ("RAY_USAGE_STATS_REPORT_URL", "http://127.0.0.1:1/".into()),
            // No network can drop a check here, so a refused one soon means a dead node.
            ("RAY_health_check_initial_delay_ms", "1000".into()),
            ("RAY_health_check_period_ms", "400".into()),
        ];
        env.extend(
            cluster
                .host
                .python_user_base()
                .map(|base| ("PYTHONUSERBASE", base)),
        );
        let node_type = self
            .tags
            .get(tag::NODE_TYPE)
            .and_then(|name| cluster.node_types.get(name));
        if node_type.is_some_and(|node_type| node_type.resources.contains_key("TPU")) {
            // Ray asks Google's metadata server for each of these that is unset.
            let tpu = [
                ("TPU_ACCELERATOR_TYPE", "v4-8"),
                ("TPU_NAME", &tree.name),
                ("TPU_WORKER_ID", "0"),
                ("TPU_TOPOLOGY", "2x2x1"),
            ];
            env.extend(tpu.map(|(name, value)| (name, value.to_owned())));
        }
        env.into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .collect()
    }
}

fn prepend(directory: &str, list: Option<String>) -> String {
    let rest = list
        .iter()
        .flat_map(|list| list.split(':'))
        .filter(|entry| !entry.is_empty() && *entry != directory);
    [directory]
        .into_iter()
        .chain(rest)
        .collect::<Vec<_>>()
        .join(":")
}
