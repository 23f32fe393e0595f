//! A managed cluster's Ray, through the endpoints that its provider gives.

use std::time::Duration;

use raylift_core::plan::{ClusterState, MachineState};
use raylift_core::text::count;
use tokio::time::{Instant, sleep};

use crate::backoff::Backoff;
use crate::cluster::wait::Poller;
use crate::cluster::{Cluster, NodeStatus, Status, WaitOptions};
use crate::plugin::managed::{Observation, ObservePurpose, UrlRoute};
use crate::ray::dashboard::{Dashboard, DashboardNode};
use crate::ray::jobs::Jobs;
use crate::{Error, ErrorKind, Result, files};

/// For a way to the dashboard after which there is another to try.
const SHORT_PATIENCE: Duration = Duration::from_secs(3);
/// Once the platform is done, only Ray is asked for this long at a time.
const BETWEEN_LOOKS: Duration = Duration::from_secs(5);

impl Cluster {
    fn through(&self, route: &UrlRoute) -> Dashboard {
        let (powers, route, patience) =
            (self.site.powers.clone(), route.clone(), self.config().raylift.connect_timeout());
        Dashboard(Box::new(move |renew| {
            let (powers, route) = (powers.clone(), route.clone());
            Box::pin(async move { powers.connect(&route, renew, patience).await.map(Some) })
        }))
    }

    /// The first way to the dashboard that answers, and the nodes that Ray lists. Of the errors, one
    /// that may pass counts most.
    async fn find_dashboard(&self, seen: &Observation) -> Result<(Dashboard, Vec<DashboardNode>)> {
        let mut failure =
            Error::new(ErrorKind::NotFound, format!("`{}` gives no way to Ray's dashboard", self.provider()));
        for (index, route) in seen.dashboards.iter().enumerate() {
            let is_last = index + 1 == seen.dashboards.len();
            let patience = if is_last { self.config().raylift.connect_timeout() } else { SHORT_PATIENCE };
            let dashboard = self.through(route);
            match dashboard.alive_nodes(patience).await {
                Ok(nodes) => return Ok((dashboard, nodes)),
                Err(mut error) => {
                    error.message = self.launcher.clean(&error.message);
                    self.launcher.trace(self.provider(), format!("{}: {error}", route.url));
                    failure = if failure.may_pass() && !error.may_pass() {
                        failure.hint(format!("another way to it is closed: {error}"))
                    } else {
                        error
                    };
                }
            }
        }
        Err(failure)
    }

    fn require_running(&self, seen: &Observation) -> Result<()> {
        self.check_on_its_way(seen.state, seen.reason.as_deref())?;
        if seen.dashboards.is_empty() && !seen.is_running() {
            let why = seen.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            let message = format!("cluster `{}` is {}{why}", self.name(), seen.state);
            return Err(Error::new(ErrorKind::NodeFailed, message).hint("`raylift wait` returns once it is ready"));
        }
        Ok(())
    }

    pub(in crate::cluster) async fn managed_dashboard(&self) -> Result<Dashboard> {
        let (cluster, seen) = self.locate().await?;
        self.require_running(&seen)?;
        match &seen.dashboards[..] {
            [only] => Ok(cluster.through(only)),
            _ => Ok(cluster.find_dashboard(&seen).await?.0),
        }
    }

    /// The running jobs, as the user is shown them.
    pub(super) async fn running_jobs(&self, seen: &Observation) -> Vec<String> {
        self.job_lines(self.list_running_jobs(seen).await)
    }

    /// Their entry points, or why they are not known.
    pub(in crate::cluster) async fn list_running_jobs(&self, seen: &Observation) -> Result<Vec<String>, String> {
        if !self.config().raylift.wait_for_ray || seen.dashboards.is_empty() {
            return Ok(Vec::new());
        }
        let list = async {
            let (dashboard, _) = self.find_dashboard(seen).await?;
            let jobs = Jobs { launcher: self.launcher.clone(), dashboard, patience: SHORT_PATIENCE }.list().await?;
            Ok(jobs.into_iter().filter(|job| !job.has_ended()).map(|job| job.entrypoint).collect())
        };
        match list.await {
            // An edit may be what mends a cluster that has never come up.
            Err::<_, Error>(_) if !seen.is_running() => Ok(Vec::new()),
            // One that has gone since it was seen has no jobs.
            Err(_) if self.look().await.is_ok_and(|now| !now.is_running()) => Ok(Vec::new()),
            jobs => jobs.map_err(|error| error.message.clone()),
        }
    }

    /// None where Ray is not to be asked.
    async fn ask_nodes(&self, seen: &Observation) -> Option<Result<Vec<DashboardNode>>> {
        let asked = self.config().raylift.wait_for_ray && seen.is_running();
        if asked { Some(self.find_dashboard(seen).await.map(|(_, nodes)| nodes)) } else { None }
    }

    pub(super) async fn with_ray(&self, seen: &Observation) -> Status {
        self.describe(seen, self.ask_nodes(seen).await)
    }

    pub(super) fn describe(&self, seen: &Observation, ray: Option<Result<Vec<DashboardNode>>>) -> Status {
        let mut status = self.bare_status(seen.state, seen.reason.clone());
        let mut alive = match ray {
            Some(Err(error)) => {
                status.reason.get_or_insert(error.message.clone());
                None
            }
            listed => listed.and_then(Result::ok),
        };
        status.ray.alive_nodes = alive.as_ref().map(Vec::len);
        if let Some(listed) = status.ray.alive_nodes.filter(|listed| *listed < seen.least_nodes) {
            status.state = ClusterState::Degraded;
            status.reason.get_or_insert(format!("Ray lists {listed} of {}", count(seen.least_nodes, "node")));
        }
        let kind = |head| if head { "head" } else { "worker" };
        for node in &seen.nodes {
            // A platform may know its head by another address than Ray does.
            let is_it = |listed: &DashboardNode| {
                listed.is_head_node == node.head && (node.head || node.ip.as_ref() == Some(&listed.node_ip))
            };
            let found = alive.as_mut().map(|alive| alive.iter().position(is_it).map(|at| alive.remove(at)));
            status.nodes.push(NodeStatus {
                id: node.id.clone(),
                name: node.id.clone(),
                kind: kind(node.head),
                node_type: node.node_type.clone(),
                state: node.state,
                ip: node.ip.clone(),
                ray: found.map_or("unknown", |found| if found.is_some() { "alive" } else { "missing" }),
                reason: node.reason.clone(),
            });
        }
        let clean = |text: &str| self.launcher.clean(text).chars().take(64).collect::<String>();
        status.nodes.extend(alive.into_iter().flatten().map(|listed| NodeStatus {
            id: clean(&listed.node_id),
            name: clean(&listed.node_id).chars().take(12).collect(),
            kind: kind(listed.is_head_node),
            node_type: String::new(),
            state: MachineState::Running,
            ip: Some(clean(&listed.node_ip)),
            ray: "alive",
            reason: None,
        }));
        let open = seen.dashboards.iter().find(|route| route.credential.is_none() && route.headers.is_empty());
        Status {
            address: seen.client.clone(),
            dashboard: open.map(|route| self.launcher.clean(&route.url)),
            details: seen.details.clone(),
            ..status
        }
    }

    pub(in crate::cluster) async fn until_ready(&self, mut seen: Observation, options: WaitOptions) -> Result<Status> {
        let mut vigil = Poller::new(self, options.timeout);
        loop {
            self.check_on_its_way(seen.state, seen.reason.as_deref())?;
            if seen.state != ClusterState::Ready {
                vigil.rest(seen.state, seen.reason.as_deref()).await?;
            } else if !options.dashboard {
                return Ok(self.describe(&seen, None));
            } else {
                let next_look = Instant::now() + options.timeout.unwrap_or(BETWEEN_LOOKS).min(BETWEEN_LOOKS);
                let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
                let reason = loop {
                    let ray = match self.ask_nodes(&seen).await {
                        Some(Err(error)) if !error.may_pass() => return Err(error),
                        ray => ray,
                    };
                    let (is_silent, status) = (matches!(ray, Some(Err(_))), self.describe(&seen, ray));
                    if !is_silent && status.state == ClusterState::Ready {
                        return Ok(status);
                    } else if Instant::now() > next_look {
                        break status.reason;
                    }
                    sleep(backoff.next()).await;
                };
                vigil.rest(ClusterState::Starting, reason.as_deref()).await?;
            }
            seen = self.site.provider.observe_again().await?;
        }
    }

    fn client_directory(&self) -> std::path::PathBuf {
        self.launcher.env.dirs.state.join("clients").join(self.slug())
    }

    pub(super) fn forget_client(&self) -> Result<()> {
        if self.namesake.is_some() {
            return Ok(());
        }
        Ok(files::optional(fs_err::remove_dir_all(self.client_directory())).map(drop)?)
    }

    pub(in crate::cluster) async fn managed_client_env(&self) -> Result<Vec<(String, String)>> {
        let site = self.locate().await?.0.site;
        let seen = site.provider.observe(ObservePurpose::Client, false).await?;
        self.require_running(&seen)?;
        let missing =
            || Error::new(ErrorKind::NotFound, format!("`{}` gives no address for a Ray client", self.provider()));
        let mut variables = vec![("RAY_ADDRESS".to_owned(), seen.client.ok_or_else(missing)?)];
        variables.push(("RAY_USE_TLS".into(), u8::from(seen.client_tls.is_some()).to_string()));
        let places =
            [("RAY_TLS_CA_CERT", "ca.crt"), ("RAY_TLS_SERVER_CERT", "tls.crt"), ("RAY_TLS_SERVER_KEY", "tls.key")];
        for ((variable, name), pem) in places.into_iter().zip(seen.client_tls.into_iter().flatten()) {
            let path = self.client_directory().join(name);
            files::write_private(&path, pem.expose().as_bytes())?;
            variables.push((variable.into(), path.display().to_string()));
        }
        if let Some(route) = &seen.client_route
            && let Some(token) = site.powers.ray_token(route).await?
        {
            let path = self.client_directory().join("auth_token");
            files::write_private(&path, token.expose().as_bytes())?;
            variables.push(("RAY_AUTH_MODE".into(), "token".into()));
            variables.push(("RAY_AUTH_TOKEN_PATH".into(), path.display().to_string()));
        }
        Ok(variables)
    }
}
