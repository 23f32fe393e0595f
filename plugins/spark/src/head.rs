//! The head: a process tree beside the driver, with a keeper that ends its Ray when the driver ends.

use raylift_sdk::process::{Command, Tree};
use raylift_sdk::{
    Access, Cluster, Error, ErrorKind, Level, LocalAccess, Machine, MachineState, Result, Tags,
    Unit, tag,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::{NodeConfig, port};
use crate::node::{self, Node};
use crate::prepare::Data;
use crate::{Spark, bridge};

/// The keeper's status where another global cluster has the lock.
const GLOBAL_TAKEN: i32 = 75;
const GLOBAL_CLIENT_PORT: u16 = 10001;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Note {
    pub(crate) id: String,
    pub(crate) tags: Tags,
    /// Starts the name of each node's directory.
    pub(crate) prefix: String,
    /// The keeper watches this.
    leaving: bool,
    ip: String,
    directory: String,
    gcs: u16,
    dashboard: u16,
    client: u16,
    metrics: u16,
}

pub(crate) struct Head {
    tree: Tree,
    pub(crate) note: Note,
}

pub(crate) fn all(cluster: &Cluster<Spark>) -> Result<Vec<Head>> {
    let read = |tree: Tree| {
        // A damaged note must not hide a tree from `down`.
        let damaged = || Note {
            id: tree.name.clone(),
            tags: [(tag::KIND.into(), "head".into())].into(),
            ..Note::default()
        };
        Head {
            note: serde_json::from_str(&tree.note).unwrap_or_else(|_| damaged()),
            tree,
        }
    };
    Ok(cluster
        .host
        .trees()?
        .into_iter()
        .filter(|tree| tree.name != bridge::TREE)
        .map(read)
        .collect())
}

fn spawn(cluster: &Cluster<Spark>, unit: &Unit<NodeConfig>) -> Result<()> {
    let (host, provider, data) = (cluster.host, &cluster.provider, Data::of(cluster)?);
    let bridge = bridge::tree(cluster)?
        .filter(bridge::runs)
        .ok_or_else(bridge::gone)?;
    let (free, typed) = (host.free_ports(4)?, |key| {
        unit.node_config.options.get(key).and_then(port)
    });
    let client = typed("ray_client_server_port").unwrap_or(if provider.global {
        GLOBAL_CLIENT_PORT
    } else {
        free[2]
    });
    if let Some(port) = typed("dashboard_port")
        .filter(|port| host.is_port_free(*port).is_ok_and(|is_free| !is_free))
    {
        return Err(Error::new(
            ErrorKind::Other,
            format!("the `dashboard_port` {port} is in use"),
        )
        .hint("choose another"));
    }
    let prefix = format!("ray-{}-{}", free[0], host.random_hex(4));
    let note = Note {
        id: node::new_id(cluster, unit),
        tags: unit.tags.clone(),
        directory: node::directory(cluster, &prefix),
        leaving: false,
        ip: data.ip.clone(),
        gcs: free[0],
        dashboard: typed("dashboard_port").unwrap_or(free[1]),
        metrics: free[3],
        client,
        prefix,
    };
    let mut node = Node::new(cluster, unit, &note.id, &note.prefix, &note.directory);
    (node.bridge, node.client_port, node.global) =
        (Some(bridge.directory), Some(client), provider.global);
    node.shares_token = (provider.global || provider.session.is_some())
        && cluster.config["auth_mode"] != "disabled";
    node.options
        .insert("node_ip_address".into(), data.ip.into());
    if provider.session.is_some() && !node.options.contains_key("dashboard_host") {
        // A notebook's proxy may reach it from outside, which without a token would let anyone run jobs.
        let has_token = cluster.config["auth_mode"] != "disabled";
        node.options.insert(
            "dashboard_host".into(),
            if has_token { "0.0.0.0" } else { "127.0.0.1" }.into(),
        );
    }

    let python = format!("#!/bin/sh\nexec '{}'", data.python.replace('\'', r"'\''"));
    let launchers = [
        ("python", ""),
        ("python3", ""),
        ("ray", r#" "${0%/*}/../node.py" ray"#),
    ];
    let launchers =
        launchers.map(|(name, words)| (format!("bin/{name}"), format!("{python}{words} \"$@\"\n")));
    let files: Vec<_> = node
        .files()
        .into_iter()
        .chain(launchers)
        .chain([("keep.sh".into(), include_str!("keep.sh").into())])
        .map(|(name, text)| (format!(".raylift/{name}"), text))
        .collect();
    let args = vec![".raylift/keep.sh".into()];
    host.spawn(
        &unit.name,
        &json!(note).to_string(),
        &files,
        Some(&Command {
            program: "sh".into(),
            args,
            env: Vec::new(),
        }),
    )
}

/// Its id, or None while its keeper starts.
pub(crate) fn create(cluster: &Cluster<Spark>, unit: &Unit<NodeConfig>) -> Result<Option<String>> {
    let Some(Head { tree, note }) = all(cluster)?
        .into_iter()
        .find(|head| head.tree.name == unit.name)
    else {
        return spawn(cluster, unit).map(|()| None);
    };
    let error = match tree.exit_status {
        _ if tree.output.lines().any(|line| line == "ready") => return Ok(Some(note.id)),
        None => return Ok(None),
        Some(GLOBAL_TAKEN) => Error::new(
            ErrorKind::Quota,
            "this computer has a global Ray cluster already",
        )
        .hint("shut that one down first"),
        Some(_) => Error::new(
            ErrorKind::Other,
            format!("cannot start the head: {}", tree.output.trim_end()),
        ),
    };
    cluster.host.kill(&[tree.name]).and(Err(error))
}

impl Head {
    pub(crate) fn save(&self, cluster: &Cluster<Spark>) -> Result<()> {
        cluster
            .host
            .set_note(&self.tree.name, &json!(self.note).to_string())
    }

    /// Has the keeper end Ray and collect the logs, and says whether the head is gone.
    pub(crate) fn remove(mut self, cluster: &Cluster<Spark>) -> Result<bool> {
        if bridge::runs(&self.tree) && !self.note.ip.is_empty() {
            self.note.leaving = true;
            return self.save(cluster).map(|()| false);
        }
        for line in self
            .tree
            .output
            .lines()
            .filter(|line| line.starts_with("cannot collect"))
        {
            cluster
                .host
                .log(Level::Warning, &format!("the head {line}"));
        }
        cluster.host.kill(&[self.tree.name]).map(|()| true)
    }

    fn trouble(&self, cluster: &Cluster<Spark>) -> Option<String> {
        let (tree, note) = (&self.tree, &self.note);
        if note.ip.is_empty() {
            return Some("its record is damaged".into());
        } else if !bridge::runs(tree) {
            return Some(
                tree.output
                    .lines()
                    .last()
                    .filter(|line| *line != "ready")
                    .unwrap_or("its keeper was killed")
                    .into(),
            );
        }
        tree.lost_ray(cluster, true, &note.tags)
    }

    pub(crate) fn machine(&self, cluster: &Cluster<Spark>) -> Machine {
        let (tree, note, variable) = (&self.tree, &self.note, |name| cluster.host.variable(name));
        let owned = |(name, value): (&str, String)| (name.to_owned(), value);
        let mut client_env = vec![
            (
                "PATH",
                format!(
                    "{}/.raylift/bin:{}",
                    tree.directory,
                    variable("PATH").unwrap_or_default()
                ),
            ),
            ("RAY_DASHBOARD_PORT", note.dashboard.to_string()),
            ("RAY_CLIENT_PORT", note.client.to_string()),
        ];
        client_env.extend(
            (!cluster.provider.global).then(|| ("RAYLIFT_RAY_DIR", note.directory.clone())),
        );
        let mut env = client_env.clone();
        env.extend([
            ("RAY_GCS_PORT", note.gcs.to_string()),
            ("DASHBOARD_METRIC_PORT", note.metrics.to_string()),
        ]);
        env.extend(
            cluster
                .host
                .python_user_base()
                .map(|base| ("PYTHONUSERBASE", base)),
        );
        env.extend(
            Data::of(cluster)
                .into_iter()
                .flat_map(|data| node::variables(&data.head)),
        );

        let [env, client_env] = [env, client_env].map(|list| list.into_iter().map(owned).collect());
        let access = Access::Local(LocalAccess {
            tree: tree.name.clone(),
            env,
            client_env,
        });
        let ip = Some(note.ip.as_str()).filter(|ip| !ip.is_empty());
        let machine = Machine::new(&note.id, ip, access)
            .with_tags(note.tags.clone())
            .with_ports(note.gcs, note.dashboard);
        match self.trouble(cluster) {
            Some(reason) => machine.with_state(MachineState::Failed, reason),
            None => machine,
        }
    }
}
