//! A cluster's nodes, reached through the server that looks after it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::nodes::{AccessInfo, KillRequest, NodeList, ShellInfo};
use raylift_core::api::server::Named;
use raylift_core::api::{Error, ErrorKind, Result, UpRequest};
use raylift_core::config::Config;
use raylift_remote::transport::websocket::{Socket, Wanted};
use raylift_remote::transport::{CopyTarget, Dialed, Process, Terminal, TerminalSize, Transport};
use raylift_runtime::{ClusterService, NodeServer, Nodes, ServedNodes};
use reqwest::Method;
use tokio::process::Command;
use tokio::sync::watch;

use super::cluster::Remote;
use super::{Client, escape};

/// The server may first have to find the node and log in to it, or have asked for fewer requests.
const TIME_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(crate) struct ServerNode {
    pub(crate) client: Client,
    pub(crate) cluster: String,
    pub(crate) node: String,
    pub(crate) is_ssh: bool,
}

impl ServerNode {
    async fn connect(self, wanted: Wanted) -> Result<Socket> {
        let path = format!(
            "~/clusters/{}/nodes/{}/connect",
            escape(&self.cluster),
            escape(&self.node)
        );
        let key = data_encoding::BASE64.encode(raylift_sys::random_hex::<8>().as_bytes());
        let request = (self.client.request(Method::GET, &path).await?)
            .header("connection", "upgrade")
            .header("upgrade", "websocket")
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", key);
        let upgraded = self
            .client
            .send(request)
            .await?
            .upgrade()
            .await
            .map_err(|_| {
                Error::new(
                    ErrorKind::Other,
                    format!("`{}` has opened no WebSocket", self.client.url()),
                )
                .hint("a proxy in front of the server must pass the `Upgrade` header on")
            })?;
        Socket::open(upgraded, &wanted).await
    }

    fn start(&self, line: &str, sizes: Option<watch::Receiver<TerminalSize>>) -> Process {
        let terminal = sizes.as_ref().map(|sizes| *sizes.borrow());
        let wanted = Wanted::Command {
            line: line.to_owned(),
            terminal,
        };
        Socket::into_process(self.clone().connect(wanted), sizes)
    }

    /// The words of a hidden command of this program that reaches the node.
    pub(crate) async fn helper(&self, command: &str) -> Result<Vec<String>> {
        let program = self.client.catalog.env.program.display().to_string();
        let tenant = self
            .client
            .tenant()
            .await?
            .map(|tenant| format!("--tenant={tenant}"));
        let operands = ["--", self.client.url(), &self.cluster, &self.node].map(str::to_owned);
        Ok([program, command.to_owned()]
            .into_iter()
            .chain(tenant)
            .chain(operands)
            .collect())
    }
}

#[async_trait]
impl Transport for ServerNode {
    async fn open(&self) -> Result<()> {
        Ok(())
    }

    fn run(&self, line: &str, _: Terminal) -> Result<Process> {
        Ok(self.start(line, None))
    }

    fn run_in_terminal(&self, line: &str, sizes: watch::Receiver<TerminalSize>) -> Result<Process> {
        Ok(self.start(line, Some(sizes)))
    }

    async fn dial(&self, _: Option<&str>, port: u16, _: Duration) -> Result<Dialed> {
        self.clone()
            .connect(Wanted::Port(port))
            .await?
            .into_port()
            .await
    }

    async fn copy(&self, rsync: &mut Command, target: CopyTarget<'_>) -> Result<OsString> {
        // rsync splits this itself, and takes a doubled quote for one.
        let words = self.helper("rsync-shell").await?.into_iter();
        let words: Vec<_> = words
            .map(|word| format!("'{}'", word.replace('\'', "''")))
            .collect();
        rsync
            .arg("--blocking-io")
            .arg(format!("--rsh={}", words.join(" ")))
            .arg(format!("--rsync-path={}", target.server));
        Ok(format!("node:./{}", target.name).into())
    }

    fn is_streamed(&self) -> bool {
        !self.is_ssh
    }

    fn time_limit(&self) -> Duration {
        TIME_LIMIT
    }

    fn lost(&self, printed: &str) -> Error {
        let why = self.client.catalog.reporter.clean(printed.trim());
        Error::new(
            ErrorKind::Transient,
            format!(
                "the server's connection to node `{}` was lost: {why}",
                self.node
            ),
        )
    }
}

impl Remote {
    pub(super) async fn served_nodes(&self) -> Result<ServedNodes> {
        let AccessInfo {
            provider,
            managed,
            mut config,
            not_owner,
        } = self.get("/access").await?;
        if let Some(file) = &self.file {
            file.replace_mounts(&mut config);
        }
        let config = Config::try_from(config).map_err(|error| {
            Error::new(
                ErrorKind::InvalidConfig,
                format!("the cluster's mounts or filters are wrong: {error}"),
            )
            .hint("`raylift validate` names the place")
        })?;
        Ok(ServedNodes {
            server: Arc::new(self.clone()),
            env: self.client.catalog.env.clone(),
            reporter: self.client.catalog.reporter.clone(),
            name: self.name().to_owned(),
            provider,
            is_managed: managed,
            config: Arc::new(config),
            not_owner,
        })
    }
}

#[async_trait]
impl NodeServer for Remote {
    async fn list(&self, which: &Nodes) -> Result<NodeList> {
        let query = match which {
            Nodes::Head => "?kind=head".into(),
            Nodes::Workers => "?kind=worker".into(),
            Nodes::All => String::new(),
            Nodes::One(node) => format!("?node={}", escape(node)),
        };
        self.get(&format!("/nodes{query}")).await
    }

    fn transport(&self, node: &str, shell: &ShellInfo) -> Arc<dyn Transport> {
        Arc::new(ServerNode {
            client: self.client.clone(),
            cluster: self.name().to_owned(),
            node: node.to_owned(),
            is_ssh: shell.ssh,
        })
    }

    async fn kill(&self, node: &str, request: KillRequest) -> Result<()> {
        let path = format!("/nodes/{}/kill", escape(node));
        self.post::<Named>(&path, &request).await.map(drop)
    }

    fn find_source(&self, typed: &str) -> Result<PathBuf> {
        let file = self.file.as_ref().ok_or_else(|| {
            Error::new(
                ErrorKind::Usage,
                format!(
                    "the server does not know where the mounts of `{}` are on this machine",
                    self.name()
                ),
            )
            .hint("give the cluster's file in place of its name")
        })?;
        Ok(file.find(self.client.catalog.env.local()?, typed))
    }

    async fn update_mounts(&self, overwrite: bool) -> Result<()> {
        let request = UpRequest {
            for_command: true,
            only_mounts: true,
            overwrite,
            ..UpRequest::default()
        };
        self.start_for_command(&request, None).await
    }
}
