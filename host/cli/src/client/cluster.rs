//! A cluster that a server looks after.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use raylift_core::api::nodes::{Bundle, DoctorRequest, RayClient, ResourceRequest, Warning};
use raylift_core::api::server::{Match, Named, NodeLog};
use raylift_core::api::{
    ClusterFile, DownRequest, Error, ErrorCode, ErrorKind, NodeKind, PowerRequest, Removal, Result,
    RunCluster, Status, Summary, UpRequest, WaitOptions,
};
use raylift_core::hash::sha256_hex;
use raylift_core::plan::{ClusterState, MachineState};
use raylift_core::shell::Variables;
use raylift_core::text::span;
use raylift_plugin::catalog::Catalog;
use raylift_ray::dashboard::Dashboard;
use raylift_ray::jobs::{Job, Jobs};
use raylift_runtime::{
    Check, ClientTunnel, ClusterService, ClusterSource, ClusterUpload, Confirm, LeftRunning,
    LocalCluster, NodeAccess, OpenOptions, OwnRay, Purpose, client_variables, needs_tunnel,
    read_for_server,
};
use raylift_sys::{Meter, MeteredBody, files, lock};
use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::operation::result;
use super::{Client, escape};

/// As a file's own `boot_timeout_s` is by default.
const WAIT: Duration = Duration::from_secs(900);

const UPLOADS_REMEMBERED: usize = 200;

#[derive(Clone)]
pub(crate) struct Remote {
    pub(super) client: Client,
    name: String,
    /// None where it was named, and no file was given.
    pub(super) file: Option<ClusterUpload>,
    /// The server has no cluster of this name, or only one that another file describes.
    is_unknown: bool,
    open: OpenOptions,
    /// The operation that was last started.
    operation: Arc<Mutex<Option<String>>>,
}

impl Client {
    /// Sends a tar archive unless the server has it, and returns its digest.
    pub(super) async fn upload(&self, what: &str, archive: Vec<u8>) -> Result<String> {
        let digest = format!("sha256:{}", sha256_hex(&archive));
        let path = format!("~/uploads/{digest}");
        match self.get::<Named>(&path).await {
            Err(error) if error.kind == ErrorKind::NotFound => {
                self.catalog.reporter.waiting(format!("uploading {what}"));
                let meter =
                    Meter::start(&self.catalog.reporter, "", what, Some(archive.len() as u64));
                let body = MeteredBody {
                    bytes: archive.into(),
                    meter: Some(meter.into()),
                };
                let put = self.request(Method::PUT, &path).await?;
                let request = || {
                    put.try_clone()
                        .expect("it has no body yet")
                        .body(reqwest::Body::wrap(body.clone()))
                };
                let stored = self.send_each(request).await;
                stored.map_err(|error| error.context(format!("cannot upload {what}")))?;
            }
            found => drop(found?),
        }
        Ok(digest)
    }
}

impl Remote {
    pub(crate) async fn open(
        client: &Client,
        source: &ClusterSource,
        open: OpenOptions,
    ) -> Result<Remote> {
        if open.locked {
            return Err(Error::new(
                ErrorKind::Usage,
                "`--locked` has no use on a server, which has the plugins that an admin has installed",
            ));
        }
        let (name, file) = match source {
            ClusterSource::Name(name) => {
                open.check_fits_name(name).map(|()| (name.clone(), None))?
            }
            source => read_for_server(&client.catalog, source, &open.overrides)
                .await
                .map(|file| (file.name.clone(), Some(file)))?,
        };
        let is_unknown = match file.as_ref().filter(|_| open.purpose == Purpose::Use) {
            Some(file) => {
                let path = format!("~/clusters/{}/match", escape(&name));
                !client
                    .call::<Match>(Method::POST, &path, &file.sent)
                    .await?
                    .matches
            }
            None => false,
        };
        Ok(Remote {
            client: client.clone(),
            name,
            file,
            is_unknown,
            open,
            operation: Arc::default(),
        })
    }

    pub(super) async fn for_run(self) -> Result<RunCluster> {
        let file = match &self.file {
            Some(file) => Some(self.uploaded(file).await?),
            None => None,
        };
        Ok(RunCluster {
            name: self.name,
            file,
        })
    }

    /// A request's `ask` and `verbose`.
    fn options(&self, confirm: Option<&Confirm>) -> (bool, bool) {
        (confirm.is_some(), self.client.verbose)
    }

    async fn launch<T: DeserializeOwned>(
        &self,
        request: &UpRequest,
        confirm: Option<&Confirm>,
    ) -> Result<T> {
        let (ask, verbose) = self.options(confirm);
        let request = UpRequest {
            file: if let Some(file) = &self.file {
                Some(self.uploaded(file).await?)
            } else {
                None
            },
            min_workers: self.open.overrides.min_workers,
            max_workers: self.open.overrides.max_workers,
            no_config_cache: self.open.no_config_cache,
            ask,
            verbose,
            ..request.clone()
        };
        self.known(self.operate("up", &request, confirm).await)
    }

    fn path(&self, rest: &str) -> String {
        format!("~/clusters/{}{rest}", escape(&self.name))
    }

    /// Makes a request about the cluster, unless that would reach another one of its name.
    async fn if_known<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        if self.is_unknown {
            Err(Error::unknown_cluster(&self.name))
        } else {
            request.await
        }
    }

    /// A file describes a cluster that does not exist yet, and a bare name is more likely a slip.
    fn unless_unknown<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.code == Some(ErrorCode::UnknownCluster) => match self.file {
                Some(_) => Ok(None),
                None => Err(Error::new(
                    ErrorKind::Usage,
                    format!("`{}` is neither a file nor a cluster on `{}`", self.name, self.client.url()),
                )
                .hint("`raylift list` shows those, and `--no-server` is for a cluster of this machine's")),
            },
            outcome => outcome.map(Some),
        }
    }

    fn known<T>(&self, outcome: Result<T>) -> Result<T> {
        let absent = || {
            Error::new(
                ErrorKind::NotFound,
                format!("cluster `{}` is not running", self.name),
            )
            .hint("start it with `raylift up`")
        };
        self.unless_unknown(outcome)?.ok_or_else(absent)
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, rest: &str) -> Result<T> {
        self.known(self.if_known(self.client.get(&self.path(rest))).await)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        rest: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.known(
            self.if_known(self.client.call(method, &self.path(rest), body))
                .await,
        )
    }

    pub(super) async fn post<T: DeserializeOwned>(
        &self,
        rest: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.call(Method::POST, rest, body).await
    }

    /// For the token and the TLS files that `env` names.
    fn client_directory(&self) -> PathBuf {
        let name = sha256_hex(format!("{}\n{}", self.client.url(), self.name));
        self.client
            .catalog
            .env
            .dirs
            .state
            .join("clients")
            .join(name)
    }

    async fn uploaded(&self, file: &ClusterUpload) -> Result<ClusterFile> {
        let (client, mut sent) = (&self.client, file.sent.clone());
        for mount in file.mounts(client.catalog.env.local()?) {
            let (typed, archive) = mount?;
            let digest = client.upload(&format!("`{typed}`"), archive).await?;
            sent.uploads.insert(typed, digest);
        }
        if !sent.uploads.is_empty() {
            sent.earlier_uploads = Some(self.remember_uploads(sent.uploads.values())?);
        }
        Ok(sent)
    }

    /// Returns the digests that this machine has lately uploaded for the cluster, with these added.
    fn remember_uploads<'a>(&self, new: impl Iterator<Item = &'a String>) -> Result<Vec<String>> {
        let name = sha256_hex(format!("{}\n{}", self.client.url(), self.name));
        let path = self.client.catalog.env.dirs.state.join("copies").join(name);
        let earlier = files::optional(fs_err::read_to_string(&path))?.unwrap_or_default();
        let mut digests: Vec<_> = new.cloned().collect();
        let earlier: Vec<_> = earlier
            .lines()
            .map(str::to_owned)
            .filter(|old| !digests.contains(old))
            .collect();
        digests.extend(earlier.into_iter().take(UPLOADS_REMEMBERED));
        files::write_private(&path, digests.join("\n").as_bytes())?;
        Ok(digests)
    }

    async fn operate<T: DeserializeOwned>(
        &self,
        action: &str,
        body: &impl Serialize,
        confirm: Option<&Confirm>,
    ) -> Result<T> {
        let id = self
            .if_known(self.client.submit(&self.path(&format!("/{action}")), body))
            .await?
            .id;
        *lock(&self.operation) = Some(id.clone());
        result(
            self.client
                .follow(&id, confirm, |event| {
                    self.client.catalog.reporter.emit(event.clone())
                })
                .await?,
        )
    }

    fn removal(&self, outcome: Result<Removal>) -> Result<Removal> {
        let none = Removal {
            name: self.name.clone(),
            complete: true,
            searched: vec!["the server's records".into()],
            ..Removal::default()
        };
        Ok(self.unless_unknown(outcome)?.unwrap_or(none))
    }
}

#[async_trait]
impl ClusterService for Remote {
    fn name(&self) -> &str {
        &self.name
    }

    fn local(&self) -> Option<&LocalCluster> {
        None
    }

    async fn up(&self, request: &UpRequest, confirm: Option<&Confirm>) -> Result<Summary> {
        self.launch(request, confirm).await
    }

    async fn start_for_command(
        &self,
        request: &UpRequest,
        confirm: Option<&Confirm>,
    ) -> Result<()> {
        self.launch::<Value>(request, confirm).await.map(drop)
    }

    async fn down(&self, request: &DownRequest, confirm: Option<&Confirm>) -> Result<Removal> {
        let (ask, verbose) = self.options(confirm);
        let request = DownRequest {
            ask,
            verbose,
            ..request.clone()
        };
        let removal = self.removal(self.operate("down", &request, confirm).await)?;
        if !request.dry_run && !request.keeps_head() {
            files::optional(fs_err::remove_dir_all(self.client_directory()))?;
        }
        Ok(removal)
    }

    async fn stop(&self, request: &PowerRequest, confirm: Option<&Confirm>) -> Result<Removal> {
        let (ask, verbose) = self.options(confirm);
        self.removal(
            self.operate(
                "stop",
                &PowerRequest {
                    ask,
                    verbose,
                    ..request.clone()
                },
                confirm,
            )
            .await,
        )
    }

    async fn start(&self, request: &PowerRequest, confirm: Option<&Confirm>) -> Result<Summary> {
        let (ask, verbose) = self.options(confirm);
        self.known(
            self.operate(
                "start",
                &PowerRequest {
                    ask,
                    verbose,
                    ..request.clone()
                },
                confirm,
            )
            .await,
        )
    }

    async fn left_running(&self) -> LeftRunning {
        LeftRunning::Operation(lock(&self.operation).clone())
    }

    async fn status(&self) -> Result<Status> {
        let absent = || {
            Status::bare(
                &self.name,
                self.file.as_ref().map_or("", |file| &file.provider),
                ClusterState::Absent,
            )
        };
        Ok(self
            .unless_unknown(self.if_known(self.client.get(&self.path(""))).await)?
            .unwrap_or_else(absent))
    }

    async fn wait(&self, options: WaitOptions) -> Result<Status> {
        let (mut since, mut shown, limit) = (
            Instant::now(),
            String::new(),
            options.timeout.unwrap_or(WAIT),
        );
        loop {
            let mut status = self.status().await?;
            if status.state == ClusterState::Ready {
                let Some(Err(error)) = (if options.dashboard {
                    Some(self.jobs().await)
                } else {
                    None
                }) else {
                    return Ok(status);
                };
                (status.state, status.reason) =
                    (ClusterState::Starting, Some(error.message.clone()));
                // A viewer cannot ask the dashboard.
                if error.kind == ErrorKind::Denied {
                    return Err(error.hint("`--no-dashboard` waits only for the nodes"));
                }
            }
            status.check_on_its_way()?;
            let words = format!(
                "{}{}",
                status.state,
                status
                    .reason
                    .map(|reason| format!(": {reason}"))
                    .unwrap_or_default()
            );
            if status.state == ClusterState::Queued && options.timeout.is_none() {
                since = Instant::now();
            } else if since.elapsed() > limit {
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format!("after {}, cluster `{}` is {words}", span(limit), self.name),
                ));
            }
            if words != std::mem::replace(&mut shown, words.clone()) {
                self.client.catalog.reporter.waiting(words);
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// With `follow`, it asks again every second.
    async fn monitor(
        &self,
        last: usize,
        follow: bool,
        on_event: &mut (dyn FnMut(Value) + Send),
    ) -> Result<()> {
        let mut newest = None;
        loop {
            let events: Vec<Value> = self.get("/events?controller=true").await?;
            let known = newest.as_ref().map(|newest| {
                events
                    .iter()
                    .rposition(|event| event == newest)
                    .map_or(0, |at| at + 1)
            });
            events
                .iter()
                .skip(known.unwrap_or(events.len().saturating_sub(last)))
                .cloned()
                .for_each(&mut *on_event);
            if !follow || (known.is_some() && events.is_empty()) {
                return Ok(());
            }
            newest = Some(json!(events.last()));
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// They are the nodes' own, since this machine may not reach them.
    async fn addresses(&self, kind: NodeKind) -> Result<Vec<String>> {
        let running = self
            .status()
            .await?
            .nodes
            .into_iter()
            .filter(|node| node.state == MachineState::Running);
        Ok(running
            .filter(|node| node.kind == kind)
            .filter_map(|node| node.ip)
            .collect())
    }

    async fn logs(&self, node: Option<&str>) -> Result<Vec<(NodeLog, Option<PathBuf>)>> {
        let query = node
            .map(|node| format!("?node={}", escape(node)))
            .unwrap_or_default();
        Ok(self
            .get::<Vec<_>>(&format!("/logs{query}"))
            .await?
            .into_iter()
            .map(|log| (log, None))
            .collect())
    }

    async fn events(&self) -> Result<Vec<Value>> {
        self.get("/events").await
    }

    async fn jobs(&self) -> Result<Jobs> {
        // Through the relay, a refusal of the server's would read as one of Ray's.
        self.get::<Value>("/ray/api/version").await?;
        let url = format!(
            "{}{}",
            self.client.url(),
            self.client.expand(&self.path("/ray")).await?
        );
        let Catalog {
            env,
            reporter,
            network,
            ..
        } = &self.client.catalog;
        let dashboard = Dashboard::at_url(
            env,
            network,
            url.parse().expect("it was checked"),
            self.client.token(),
        );
        Ok(Jobs::new(env, reporter, dashboard))
    }

    async fn past_jobs(&self) -> Result<Vec<Job>> {
        self.get("/past-jobs").await
    }

    async fn past_job_log(&self, id: &str) -> Result<String> {
        self.get(&format!("/past-jobs/{}/log", escape(id))).await
    }

    async fn node_access(&self) -> Result<NodeAccess> {
        self.served_nodes().await.map(NodeAccess::from)
    }

    async fn request_resources(&self, bundles: &[Bundle]) -> Result<()> {
        let request = ResourceRequest {
            bundles: bundles.to_vec(),
        };
        let warnings: Vec<Warning> = self
            .call(Method::PUT, "/resource-request", &request)
            .await?;
        for Warning { message, hint } in warnings {
            self.client.catalog.reporter.warn(message, hint.as_deref());
        }
        Ok(())
    }

    async fn client_env(&self) -> Result<Variables> {
        let nodes = (self as &dyn ClusterService).optional_node_access().await?;
        if nodes.is_some_and(|nodes| !nodes.is_managed()) {
            return Err(needs_tunnel(&self.name));
        }
        let client: RayClient = self.post("/ray-client", &json!({})).await?;
        let address = client
            .address
            .as_ref()
            .ok_or_else(|| needs_tunnel(&self.name))?;
        client_variables(&client, address, &self.client_directory())
    }

    async fn client_tunnel(&self) -> Result<ClientTunnel> {
        let (client, cluster) = (self.post("/ray-client", &json!({})).await?, self.clone());
        let forward = |listener, port| async move {
            cluster.node_access().await?.forward(listener, port).await
        };
        ClientTunnel::open(&self.client.catalog.env, &client, forward).await
    }

    async fn doctor(&self) -> Result<Vec<Check>> {
        let file = match &self.file {
            Some(file) => Some(self.uploaded(file).await?),
            None => None,
        };
        let (request, user) = (DoctorRequest { file }, self.client.catalog.env.local()?);
        let (diagnosis, own) = tokio::join!(self.post("/doctor", &request), OwnRay::find(user));
        Ok(own.compare(diagnosis?, false))
    }

    /// The server sees for itself that a cluster is in use.
    async fn keep_in_use(&self) -> Infallible {
        std::future::pending().await
    }
}
