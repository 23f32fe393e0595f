//! What is running, as the provider and Ray say it.

use std::path::PathBuf;

use indexmap::IndexMap;
use raylift_core::plan::{ClusterState, Goal, MachineState, Origin, Presence, health};
use raylift_core::scale::{Need, Obstacle};
use raylift_core::text::{Word, quoted, word};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::controller::ControllerProbe;
use super::head::running_ports;
use super::observe::{ObserveOptions, View};
use super::{Cluster, ControllerStatus};
use crate::node::log;
use crate::plugin::machine::{Access, Route};
use crate::ray::autoscaler::ResourceUsage;
use crate::{Error, ErrorKind, Result, files};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub name: String,
    pub provider: String,
    pub state: ClusterState,
    pub reason: Option<String>,
    pub nodes: Vec<NodeStatus>,
    pub ray: RayStatus,
    /// None where the platform scales the cluster itself.
    pub controller: Option<ControllerStatus>,
    /// None where the file has no prices.
    pub cost: Option<Cost>,
    /// Where Ray's GCS listens, as the nodes reach it. For a managed cluster, the Ray client's address.
    pub address: Option<String>,
    /// None where it answers only through a tunnel, or not at all.
    pub dashboard: Option<String>,
    /// What is to happen to it once a command or a job has ended.
    #[serde(default)]
    pub deferred: Vec<String>,
    /// What a managed platform adds, by label.
    pub details: IndexMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    pub hourly: f64,
    /// Since the head was made or last started. Only a running controller knows it.
    pub spent: Option<f64>,
}

/// Work that waits for room, or a standing `request_resources`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Pending {
    /// `tasks` (which includes actors), `group` or `request`.
    #[serde(deserialize_with = "word")]
    pub kind: Word,
    pub demand: String,
    /// Why the controller launches nothing for it.
    pub obstacle: Option<Obstacle>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct RayStatus {
    /// None where Ray could not be asked.
    pub alive_nodes: Option<usize>,
    pub usage: Vec<ResourceUsage>,
    pub pending: Vec<Pending>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeStatus {
    pub id: String,
    pub name: String,
    /// `head` or `worker`.
    #[serde(deserialize_with = "word")]
    pub kind: Word,
    pub node_type: String,
    pub state: MachineState,
    pub ip: Option<String>,
    /// `alive`, `missing` or `unknown`.
    #[serde(deserialize_with = "word")]
    pub ray: Word,
    pub reason: Option<String>,
}

impl Status {
    pub fn bare(name: &str, provider: &str, state: ClusterState) -> Self {
        let (reason, nodes, ray, controller, cost, address, dashboard, details) = Default::default();
        Self {
            name: name.into(),
            provider: provider.into(),
            state,
            reason,
            nodes,
            ray,
            controller,
            cost,
            address,
            dashboard,
            deferred: Vec::new(),
            details,
        }
    }

    /// Fails for a state that waiting does not end.
    pub fn check_on_its_way(&self) -> Result<()> {
        match self.state {
            ClusterState::Absent | ClusterState::Stopped => Err(super::work::not_running(&self.name)),
            ClusterState::Failed => {
                let message = format!(
                    "cluster `{}` has failed: {}",
                    self.name,
                    self.reason.as_deref().unwrap_or("no reason is given")
                );
                Err(Error::new(ErrorKind::NodeFailed, message))
            }
            _ => Ok(()),
        }
    }
}

impl Cluster {
    /// A provider that cannot be asked makes the state `unknown`, and is no error.
    pub async fn status(&self) -> Result<Status> {
        let status = if self.is_managed() { self.managed_status().await } else { self.machines_status().await };
        match status {
            Err(error) if error.may_pass() || error.kind == ErrorKind::Timeout => {
                Ok(self.bare_status(ClusterState::Unknown, Some(error.message.clone())))
            }
            status => status,
        }
    }

    async fn machines_status(&self) -> Result<Status> {
        let mut view = self.observe(&ObserveOptions::default()).await;
        // The file may have been edited to point away from a cluster that is still running.
        if view.as_ref().is_ok_and(|view| view.head().is_none()) {
            let elsewhere = self.launcher.tolerate(self.recorded_sites(false, false)).unwrap_or_default();
            if !elsewhere.is_empty() {
                view = self.observe(&ObserveOptions { elsewhere: &elsewhere, ..ObserveOptions::default() }).await;
            }
        }
        Ok(self.report(&view?).await)
    }

    /// The names of the nodes that the provider lists, without asking Ray.
    pub async fn machines(&self) -> Result<Vec<String>> {
        if self.is_managed() {
            let seen = self.look().await?;
            let whole = (seen.state != ClusterState::Absent && seen.nodes.is_empty()).then(|| self.name().to_string());
            return Ok(seen.nodes.into_iter().map(|node| node.id).chain(whole).collect());
        }
        let view = self.observe(&ObserveOptions { skip_ray: true, ..ObserveOptions::default() }).await?;
        Ok(view.observed.nodes.into_iter().map(|node| node.name).collect())
    }

    /// Whether it has a machine, in the file's place or in one that this computer has on record.
    pub async fn exists(&self) -> Result<bool> {
        if self.is_managed() {
            return Ok(self.locate().await?.1.state != ClusterState::Absent);
        }
        let elsewhere = self.recorded_sites(true, false)?;
        let view = self
            .observe(&ObserveOptions { elsewhere: &elsewhere, skip_ray: true, ..ObserveOptions::default() })
            .await?;
        Ok(view.observed.nodes.iter().any(|node| node.counts()))
    }

    pub(super) fn bare_status(&self, state: ClusterState, reason: Option<String>) -> Status {
        let controller = (!self.is_managed()).then(|| ControllerStatus::unknown(self.autoscaler()));
        Status { reason, controller, ..Status::bare(self.name().as_str(), self.provider(), state) }
    }

    pub(super) async fn report(&self, view: &View) -> Status {
        self.account(view);
        let (mut state, mut reason) = health(&self.desired(Goal::Down, ""), &view.observed);
        if matches!(state, ClusterState::Absent | ClusterState::Stopped) {
            reason = self.why_it_ended(view).await.map(|why| self.launcher.clean(&why)).or(reason);
        } else if state == ClusterState::Ready && (view.head_files.controller.removing || view.controller_here.removing)
        {
            let why =
                "a `down` or `stop` has begun and not ended, so nothing scales it; run that again, or `up` to keep it";
            (state, reason) = (ClusterState::Degraded, Some(why.into()));
        }
        let of_controller = self.sighting(view).filter(|seen| seen.runs).and_then(|seen| seen.notes.deferred.as_ref());
        let deferred = view.head_files.deferred.iter().chain(of_controller).map(|text| self.launcher.clean(text));
        // Only a running head's Ray is asked. Parts of a failed one's may live on.
        let asked = self.config().raylift.wait_for_ray
            && view.head().is_none_or(|(head, _)| head.state != MachineState::Failed);
        let nodes = view.observed.nodes.iter().zip(view.machines.values()).map(|(node, found)| NodeStatus {
            id: node.id.clone(),
            name: node.name.clone(),
            kind: if node.head { "head" } else { "worker" },
            node_type: node.node_type.clone(),
            state: node.state,
            ip: found.machine.ip().map(str::to_owned),
            ray: match node.ray {
                _ if node.state == MachineState::Failed => "missing",
                Presence::Alive => "alive",
                Presence::Missing if asked => "missing",
                _ => "unknown",
            },
            reason: node.reason.clone().or((node.origin == Origin::Foreign).then(|| "started by `ray up`".into())),
        });
        let ((address, dashboard), ray) = tokio::join!(self.links(view), self.load(view));
        let ray = RayStatus { alive_nodes: view.alive_nodes.filter(|_| asked), ..ray.unwrap_or_default() };
        Status {
            name: self.name().to_string(),
            provider: self.provider().to_owned(),
            state,
            reason,
            nodes: nodes.collect(),
            ray,
            controller: Some(self.controller_status(view, state == ClusterState::Ready)),
            cost: self.config().raylift.prices().map(|prices| Cost {
                hourly: raylift_core::cost::hourly(prices, &view.observed),
                spent: self.sighting(view).and_then(ControllerProbe::spent),
            }),
            address,
            dashboard,
            deferred: deferred.collect(),
            details: IndexMap::new(),
        }
    }

    async fn load(&self, view: &View) -> Option<RayStatus> {
        let reading = view.gcs.as_ref()?.read().await.ok()?;
        let (demand, notes) = (reading.demand(), self.sighting(view).filter(|seen| seen.runs).map(|seen| &seen.notes));
        let tasks = (0..demand.requests.len()).map(|index| ("tasks", Need::Request(index)));
        let groups = (0..demand.groups.len()).map(|index| ("group", Need::Group(index)));
        let needs = tasks.chain(groups).chain((!demand.floor.is_empty()).then_some(("request", Need::Floor)));
        let pending = |(kind, need): (_, Need)| Pending {
            kind,
            demand: need.describe(&demand),
            obstacle: notes.and_then(|notes| notes.unmet.get(&need.name(&demand)).copied()),
        };
        let usage = reading
            .usage()
            .into_iter()
            .map(|usage| ResourceUsage { resource: self.launcher.clean(&usage.resource), ..usage });
        Some(RayStatus { alive_nodes: None, usage: usage.collect(), pending: needs.map(pending).collect() })
    }

    async fn links(&self, view: &View) -> (Option<String>, Option<String>) {
        let Some((_, found)) = view.head().filter(|(node, _)| node.ray == Presence::Alive) else { return (None, None) };
        let (machine, ports) = (&found.machine, running_ports(self.config(), &found.machine));
        let at = |host: &str, port: u16| {
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
        };
        let exposed = self
            .config()
            .head_start()
            .and_then(|start| start.value("--dashboard-host"))
            .is_some_and(|host| !["127.0.0.1", "localhost"].contains(&host));
        let dashboard = match (&machine.dashboard, machine.hosts.first().map(|host| &host.access)) {
            (Some(Route::Url(url)), _) => Some(url.clone()),
            // A Ray without its `default` extra has no dashboard.
            (_, Some(Access::Local { .. })) => {
                let answers =
                    matches!(self.dial(machine, found.shell(0).as_ref(), ports.dashboard, None).await, Ok(Some(_)));
                answers.then(|| format!("http://{}", at("127.0.0.1", ports.dashboard)))
            }
            (_, Some(Access::Ssh { address, .. })) if exposed => {
                Some(format!("http://{}", at(address, ports.dashboard)))
            }
            _ => None,
        };
        (machine.ip().map(|ip| at(ip, ports.gcs)), dashboard)
    }

    /// The log of each node's set-up, or of one node's, by the node's name.
    pub fn logs(&self, node: Option<&str>) -> Result<Vec<(String, PathBuf)>> {
        let paths = files::entries(&log::directory(&self.launcher.env.dirs, self.name()))?;
        let mut logs: Vec<_> = paths
            .into_iter()
            .filter_map(|path| Some((path.file_name()?.to_str()?.strip_suffix(".log")?.to_owned(), path)))
            .collect();
        let known = quoted(logs.iter().map(|(name, _)| name));
        logs.retain(|(_, path)| node.is_none_or(|node| path.ends_with(log::file_name(node))));
        match node {
            _ if known.is_empty() => Err(Error::new(
                ErrorKind::NotFound,
                format!("this computer has set up no node of cluster `{}`", self.name()),
            )),
            Some(node) if logs.is_empty() => {
                Err(Error::new(ErrorKind::NotFound, format!("there is no log for `{node}`"))
                    .hint(format!("there are logs for {known}")))
            }
            _ => Ok(logs),
        }
    }

    /// What the runs on this computer did, the oldest first.
    pub fn events(&self) -> Result<Vec<Value>> {
        self.launcher.store.events(self.name().as_str())
    }
}
