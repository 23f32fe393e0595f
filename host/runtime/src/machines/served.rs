//! Nodes that are reached through a server: how the server describes them, and how a client uses them.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::nodes::{KillRequest, NodeInfo, NodeList, ShellInfo};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::{Config, Container};
use raylift_remote::node::Shell;
use raylift_remote::node::changes::Changes;
use raylift_remote::node::mounts::{self, Mount};
use raylift_remote::node::transfer::UploadOptions;
use raylift_remote::transport::Transport;
use raylift_sys::{Environment, PrivatePort, Reporter, files};
use tokio::time::{sleep, timeout};

use super::copy::{Copier, Destination, Uploaded, shells_of, upload_to};
use super::mounts::MountScan;
use super::node::{NodeHandle, Served};
use super::nodes::Nodes;
use super::tunnel::forward;

const LOOK_EVERY: Duration = Duration::from_secs(3);
/// An editor saves in several steps.
const SETTLES_AFTER: Duration = Duration::from_millis(50);

/// The requests that a client makes of a server about one cluster's nodes.
#[async_trait]
pub trait NodeServer: Send + Sync {
    async fn list(&self, which: &Nodes) -> Result<NodeList>;

    fn transport(&self, node: &str, shell: &ShellInfo) -> Arc<dyn Transport>;

    async fn kill(&self, node: &str, request: KillRequest) -> Result<()>;

    /// Where a mount's source is on this machine.
    fn find_source(&self, typed: &str) -> Result<PathBuf>;

    /// Gives the server the current mounts, which it copies to the nodes and keeps for new workers.
    async fn update_mounts(&self, overwrite: bool) -> Result<()>;
}

#[derive(Clone)]
pub struct ServedNodes {
    pub server: Arc<dyn NodeServer>,
    pub env: Arc<Environment>,
    pub reporter: Reporter,
    pub name: String,
    pub provider: String,
    pub is_managed: bool,
    pub config: Arc<Config>,
    /// Why this user may not remove the cluster.
    pub not_owner: Option<Error>,
}

/// What a server tells a client of a node.
pub fn describe_node(node: &NodeHandle) -> NodeInfo {
    let describe = |shell: &Shell| {
        let connection = shell.transport.as_ssh();
        ShellInfo {
            ssh: connection.is_some(),
            user: connection.and_then(|connection| connection.login.user.clone()),
            login: shell.login,
            cluster_directory: shell.cluster_slug.clone(),
            node_directory: shell.node.clone(),
            container: shell
                .container
                .as_ref()
                .map(|container| container.name.clone()),
            podman: shell
                .container
                .as_ref()
                .is_some_and(|container| container.engine == "podman"),
        }
    };
    NodeInfo {
        name: node.name.clone(),
        head: node.head,
        address: node.address.clone(),
        dashboard_port: node.dashboard_port,
        is_set_up: node.is_set_up(),
        has_run_ray: node.has_run_ray(),
        variables: node.env.clone(),
        shell: node.shell.as_ref().map(describe),
        no_shell: (node.is_available() && node.shell.is_none()).then(|| node.unavailable()),
    }
}

impl ServedNodes {
    pub(crate) fn copier(&self) -> Copier<'_> {
        Copier {
            env: &self.env,
            reporter: &self.reporter,
            config: &self.config,
        }
    }

    fn handle(&self, node: NodeInfo) -> NodeHandle {
        let shell = |info: &ShellInfo| Shell {
            container: info.container.clone().map(|name| {
                Container::running(if info.podman { "podman" } else { "docker" }, name)
            }),
            login: info.login,
            cluster_slug: info.cluster_directory.clone(),
            node: info.node_directory.clone(),
            ..Shell::new(
                &self.env,
                &self.reporter,
                self.server.transport(&node.name, info),
            )
        };
        NodeHandle {
            shell: node.shell.as_ref().map(shell),
            found: None,
            served: Some(Served {
                config: self.config.clone(),
                no_shell: node.no_shell,
                is_set_up: node.is_set_up,
                has_run_ray: node.has_run_ray,
                user: node.shell.and_then(|shell| shell.user),
            }),
            name: node.name,
            head: node.head,
            address: node.address,
            dashboard_port: node.dashboard_port,
            env: node.variables,
        }
    }

    pub(crate) async fn select(&self, which: &Nodes) -> Result<Vec<NodeHandle>> {
        let listed = self.server.list(which).await?;
        for warning in &listed.warnings {
            self.reporter
                .warn(&warning.message, warning.hint.as_deref());
        }
        Ok(listed
            .nodes
            .into_iter()
            .map(|node| self.handle(node))
            .collect())
    }

    pub(crate) async fn exec_denied(&self) -> Result<Option<Error>> {
        match self.is_managed {
            true => Ok(self.server.list(&Nodes::All).await?.exec_denied),
            false => Ok(None),
        }
    }

    /// Leads the connections to `listener` to a port of whichever node is the head.
    pub(crate) async fn forward(&self, listener: PrivatePort, port: u16) -> Result<Infallible> {
        let heads = self.select(&Nodes::Head).await?;
        let head = heads
            .into_iter()
            .next()
            .ok_or_else(|| Error::not_running(&self.name))?;
        // The server looks the head up by its name, so a new head is found too.
        let dial = move |_| {
            let head = head.clone();
            async move { head.dial(port).await?.into_stream() }
        };
        forward(&self.reporter, &listener, port, dial).await
    }

    pub(crate) fn find_mounts(&self) -> Result<Vec<Mount>> {
        for typed in self.config.file_mounts.values() {
            self.server.find_source(typed)?;
        }
        mounts::scan(&self.config, |typed| {
            self.server.find_source(typed).unwrap_or_default()
        })
    }

    async fn scan(&self) -> Result<MountScan> {
        let (mut mounts, env) = (self.find_mounts()?, self.env.clone());
        files::in_background(move || {
            let digest = mounts::read_all(&mut mounts, &env.dirs)?;
            Ok(MountScan { mounts, digest })
        })
        .await
    }

    pub(crate) async fn upload_mounts(&self, which: &Nodes, overwrite: bool) -> Result<Uploaded> {
        let (scan, mut nodes) = (self.scan().await?, self.select(which).await?);
        if *which == Nodes::All {
            self.server.update_mounts(overwrite).await?;
            nodes.retain(NodeHandle::is_available);
        }
        // The server copies only when its own version changes. This restores what the nodes have lost, and finds their edits.
        let options = UploadOptions {
            removes: true,
            overwrites: overwrite,
            from_head: false,
        };
        let destination = Destination {
            nodes: &shells_of(&nodes)?,
            has_pristine_copies: false,
        };
        upload_to(self.copier(), destination, &scan.mounts, options).await
    }

    pub(crate) async fn watch_mounts(
        &self,
        mut report: impl FnMut(Result<Uploaded>),
    ) -> Infallible {
        let (mut synced, mut changes) = (None, Changes::default());
        loop {
            let copy = async {
                let scan = self.scan().await?;
                changes.watch(&scan.mounts);
                if synced.as_ref() == Some(&scan.digest) {
                    return Ok(None);
                }
                let uploaded = self.upload_mounts(&Nodes::All, false).await;
                // A refusal is final until the next edit.
                if uploaded
                    .as_ref()
                    .err()
                    .is_none_or(|error| error.kind == ErrorKind::Denied)
                {
                    synced = Some(scan.digest);
                }
                uploaded.map(Some)
            };
            if let Some(outcome) = copy.await.transpose() {
                report(outcome);
            }
            // A journal that nothing stores would grow for ever.
            self.reporter.take_journal();
            let _ = timeout(LOOK_EVERY, changes.next()).await;
            sleep(SETTLES_AFTER).await;
        }
    }
}
