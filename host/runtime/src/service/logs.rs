//! The logs that are kept of a cluster.

use std::collections::BTreeMap;
use std::path::PathBuf;

use raylift_core::api::server::NodeLog;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::Reach;
use raylift_core::text::quoted;
use raylift_remote::node::log;
use raylift_sys::files;
use serde_json::Value;

use super::cluster::LocalCluster;
use crate::backend::Backend;
use crate::controller;
use crate::machines::controllers::logs_on_head;
use crate::machines::ray_logs::logs_through_ray;
use crate::managed::nodes::ManagedNodes;
use crate::service::ClusterService;
use crate::spec::ClusterSpec;

impl LocalCluster {
    /// The log of each node's set-up, or of one node's, by the node's name.
    pub fn log_files(&self, node: Option<&str>) -> Result<Vec<(String, PathBuf)>> {
        let paths = files::entries(&log::directory(
            &self.opener.connector.env.dirs,
            &self.backend.spec().config.cluster_name,
        ))?;
        let mut logs: Vec<_> = paths
            .into_iter()
            .filter_map(|path| {
                Some((
                    path.file_name()?.to_str()?.strip_suffix(".log")?.to_owned(),
                    path,
                ))
            })
            .collect();
        let known = quoted(logs.iter().map(|(name, _)| name));
        logs.retain(|(_, path)| node.is_none_or(|node| path.ends_with(log::file_name(node))));
        match node {
            _ if known.is_empty() => Err(Error::new(
                ErrorKind::NotFound,
                format!(
                    "this machine has set up no node of cluster `{}`",
                    self.name()
                ),
            )),
            Some(node) if logs.is_empty() => Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no log for `{node}`"),
            )
            .hint(format!("there are logs for {known}"))),
            _ => Ok(logs),
        }
    }

    /// The logs on this machine, each followed by what a controller on the head has logged for that node.
    pub(super) async fn read_logs(
        &self,
        node: Option<&str>,
    ) -> Result<Vec<(NodeLog, Option<PathBuf>)>> {
        let mut on_head = match &self.backend {
            Backend::Machines(cluster) => match logs_on_head(cluster, node).await {
                // The logs on this machine outlast the cluster.
                Err(error) if error.kind == ErrorKind::NotFound => BTreeMap::new(),
                logs => cluster
                    .reporter
                    .tolerate(
                        logs.map_err(|error| error.context("cannot read the logs on the head")),
                    )
                    .unwrap_or_default(),
            },
            Backend::Managed(cluster) => match ManagedNodes::of(cluster) {
                Some(nodes) => {
                    return Ok(nodes
                        .logs(node)
                        .await?
                        .into_iter()
                        .map(|log| (log, None))
                        .collect());
                }
                None => BTreeMap::new(),
            },
        };
        if let (Backend::Machines(cluster), Some(node)) = (&self.backend, node)
            && cluster.location.manifest().reach_of(node == "head") == Reach::None
        {
            let lines = logs_through_ray(cluster, node).await?;
            on_head.extend((!lines.is_empty()).then(|| (node.to_owned(), lines)));
        }
        let files = match self.log_files(node) {
            Err(error) if error.kind == ErrorKind::NotFound && !on_head.is_empty() => Vec::new(),
            files => files?,
        };
        let mut logs = Vec::new();
        for (node, path) in files {
            let mut lines: Vec<_> = String::from_utf8_lossy(&fs_err::read(&path)?)
                .lines()
                .map(str::to_owned)
                .collect();
            lines.extend(on_head.remove(&node).into_iter().flatten());
            logs.push((NodeLog { node, lines }, Some(path)));
        }
        logs.extend(
            on_head
                .into_iter()
                .map(|(node, lines)| (NodeLog { node, lines }, None)),
        );
        Ok(logs)
    }

    /// The last events of a controller that runs here, each with its `time`.
    pub fn controller_events(&self, last: usize) -> Result<Vec<Value>> {
        let ClusterSpec { plugin, config, .. } = self.backend.spec();
        let directory = controller::local_directory(
            &self.opener.connector.env.dirs,
            plugin,
            &config.cluster_name,
        );
        let text = files::optional(fs_err::read_to_string(directory.join("events.jsonl")))?
            .unwrap_or_default();
        let mut events: Vec<_> = text
            .lines()
            .rev()
            .take(last)
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect();
        events.reverse();
        Ok(events)
    }
}
