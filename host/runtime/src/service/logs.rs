//! The logs that are kept of a cluster.

use std::path::PathBuf;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::quoted;
use raylift_remote::node::log;
use raylift_sys::files;
use serde_json::Value;

use super::cluster::LocalCluster;
use crate::controller;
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
