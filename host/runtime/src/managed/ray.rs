//! A managed cluster's Ray, through the endpoints that its provider gives.

use std::time::Duration;

use raylift_core::api::{
    Error, ErrorKind, NodeKind, NodeStatus, RayState, Result, Status, WaitOptions,
};
use raylift_core::plan::{ClusterState, MachineState};
use raylift_core::text::count;
use raylift_plugin::capabilities::endpoint::Endpoint;
use raylift_plugin::managed::{DashboardRoute, Observation, UrlRoute};
use raylift_ray::dashboard::{Dashboard, DashboardNode, HttpConnection};
use raylift_ray::jobs::Jobs;
use raylift_sys::backoff::Backoff;
use tokio::time::{Instant, sleep};

use super::nodes::HeadPort;
use super::{locate, observe_managed, require_running};
use crate::cluster::ManagedCluster;
use crate::cluster::messages::job_lines;
use crate::cluster::poller::Poller;

/// For a way to the dashboard after which there is another to try.
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);
/// Once the platform is done, only Ray is asked for this long at a time.
const BETWEEN_LOOKS: Duration = Duration::from_secs(5);

fn through(cluster: &ManagedCluster, seen: &Observation, route: &DashboardRoute) -> Dashboard {
    match route {
        DashboardRoute::Url(route) => through_url(cluster, route),
        DashboardRoute::Port(port) => through_stream(cluster, seen, *port),
    }
}

fn through_stream(cluster: &ManagedCluster, seen: &Observation, port: u16) -> Dashboard {
    let port = HeadPort::new(cluster, seen.head_id().unwrap_or_default(), port);
    let shared = std::sync::Arc::new((cluster.clone(), port, seen.client_route.clone()));
    Dashboard(Box::new(move |_| {
        let shared = shared.clone();
        Box::pin(async move {
            let (cluster, port, client_route) = &*shared;
            let (stream, token) = (
                port.connect().await?,
                match client_route {
                    Some(route) => cluster.location.capabilities.ray_token(route).await?,
                    None => None,
                },
            );
            Ok(Some(HttpConnection::direct(
                stream,
                token.as_ref(),
                &cluster.env,
            )))
        })
    }))
}

fn through_url(cluster: &ManagedCluster, route: &UrlRoute) -> Dashboard {
    let env = cluster.env.clone();
    let (capabilities, route, time_limit) = (
        cluster.location.capabilities.clone(),
        route.clone(),
        cluster.config().raylift.connect_timeout(),
    );
    Dashboard(Box::new(move |renew| {
        let (env, capabilities, route) = (env.clone(), capabilities.clone(), route.clone());
        Box::pin(async move {
            let Endpoint {
                stream,
                url,
                headers,
            } = capabilities.connect(&route, renew, time_limit).await?;
            Ok(Some(HttpConnection {
                headers,
                ..HttpConnection::direct(stream, None, &env).at(&url)
            }))
        })
    }))
}

/// The first way to the dashboard that answers, and the nodes that Ray lists. Of the errors, one
/// that can be retried counts most.
async fn find_dashboard(
    cluster: &ManagedCluster,
    seen: &Observation,
) -> Result<(Dashboard, Vec<DashboardNode>)> {
    let mut failure = Error::new(
        ErrorKind::NotFound,
        format!("`{}` gives no way to Ray's dashboard", cluster.provider()),
    );
    for (index, route) in seen.dashboards.iter().enumerate() {
        let is_last = index + 1 == seen.dashboards.len();
        let time_limit = if is_last || matches!(route, DashboardRoute::Port(_)) {
            cluster.config().raylift.connect_timeout()
        } else {
            SHORT_TIMEOUT
        };
        let dashboard = through(cluster, seen, route);
        match dashboard.alive_nodes(time_limit).await {
            Ok(nodes) => return Ok((dashboard, nodes)),
            Err(mut error) => {
                error.message = cluster.reporter.clean(&error.message);
                let way = match route {
                    DashboardRoute::Url(route) => route.url.clone(),
                    DashboardRoute::Port(port) => format!("port {port} of the head"),
                };
                cluster
                    .reporter
                    .trace(cluster.provider(), format!("{way}: {error}"));
                failure = if failure.is_retryable() && !error.is_retryable() {
                    failure.hint(format!("another way to it is closed: {error}"))
                } else if failure.kind == ErrorKind::Denied {
                    error.hint(format!("another way to it is closed: {failure}"))
                } else {
                    error
                };
            }
        }
    }
    Err(failure)
}

pub(crate) async fn managed_dashboard(cluster: &ManagedCluster) -> Result<Dashboard> {
    let (cluster, seen) = locate(cluster).await?;
    require_running(&cluster, &seen)?;
    match &seen.dashboards[..] {
        [only] => Ok(through(&cluster, &seen, only)),
        _ => Ok(find_dashboard(&cluster, &seen).await?.0),
    }
}

/// The running jobs, as the user is shown them.
pub(crate) async fn running_jobs(cluster: &ManagedCluster, seen: &Observation) -> Vec<String> {
    job_lines(&cluster.reporter, list_running_jobs(cluster, seen).await)
}

/// Their entry points, or why they are not known.
pub(crate) async fn list_running_jobs(
    cluster: &ManagedCluster,
    seen: &Observation,
) -> Result<Vec<String>, String> {
    if !cluster.config().raylift.wait_for_ray || seen.dashboards.is_empty() {
        return Ok(Vec::new());
    }
    let list = async {
        let (dashboard, _) = find_dashboard(cluster, seen).await?;
        let mut api = Jobs::new(&cluster.env, &cluster.reporter, dashboard);
        api.time_limit = SHORT_TIMEOUT;
        let jobs = api.list().await?;
        Ok(jobs
            .into_iter()
            .filter(|job| !job.has_ended())
            .map(|job| job.entrypoint)
            .collect())
    };
    match list.await {
        // An edit may be what repairs a cluster that has never come up.
        Err::<_, Error>(_) if !seen.is_running() => Ok(Vec::new()),
        // One that has gone since it was seen has no jobs.
        Err(_)
            if observe_managed(cluster)
                .await
                .is_ok_and(|now| !now.is_running()) =>
        {
            Ok(Vec::new())
        }
        jobs => jobs.map_err(|error| error.message.clone()),
    }
}

/// None where Ray is not to be asked.
async fn ask_nodes(
    cluster: &ManagedCluster,
    seen: &Observation,
) -> Option<Result<Vec<DashboardNode>>> {
    let asked = cluster.config().raylift.wait_for_ray && seen.is_running();
    if asked {
        Some(find_dashboard(cluster, seen).await.map(|(_, nodes)| nodes))
    } else {
        None
    }
}

pub(crate) async fn with_ray(cluster: &ManagedCluster, seen: &Observation) -> Status {
    managed_status_of(cluster, seen, ask_nodes(cluster, seen).await)
}

pub(crate) fn managed_status_of(
    cluster: &ManagedCluster,
    seen: &Observation,
    ray: Option<Result<Vec<DashboardNode>>>,
) -> Status {
    let mut status = cluster.bare_status(seen.state, seen.reason.clone());
    let mut alive = match ray {
        Some(Err(error)) => {
            status.reason.get_or_insert(error.message.clone());
            None
        }
        listed => listed.and_then(Result::ok),
    };
    status.ray.alive_nodes = alive.as_ref().map(Vec::len);
    if let Some(listed) = status
        .ray
        .alive_nodes
        .filter(|listed| *listed < seen.least_nodes)
    {
        status.state = ClusterState::Degraded;
        status.reason.get_or_insert(format!(
            "Ray lists {listed} of {}",
            count(seen.least_nodes, "node")
        ));
    }
    for node in &seen.nodes {
        // A platform may know its head by another address than Ray does.
        let is_it = |listed: &DashboardNode| {
            listed.is_head_node == node.head
                && (node.head || node.ip.as_ref() == Some(&listed.node_ip))
        };
        let found = alive
            .as_mut()
            .map(|alive| alive.iter().position(is_it).map(|at| alive.remove(at)));
        status.nodes.push(NodeStatus {
            seconds_left: None,
            id: node.id.clone(),
            name: node.id.clone(),
            kind: NodeKind::of(node.head),
            node_type: node.node_type.clone(),
            state: node.state,
            ip: node.ip.clone(),
            ray: found.map_or(RayState::Unknown, |found| {
                if found.is_some() {
                    RayState::Alive
                } else {
                    RayState::Missing
                }
            }),
            reason: node.reason.clone(),
        });
    }
    let clean = |text: &str| {
        cluster
            .reporter
            .clean(text)
            .chars()
            .take(64)
            .collect::<String>()
    };
    status
        .nodes
        .extend(alive.into_iter().flatten().map(|listed| NodeStatus {
            seconds_left: None,
            id: clean(&listed.node_id),
            name: clean(&listed.node_id).chars().take(12).collect(),
            kind: NodeKind::of(listed.is_head_node),
            node_type: String::new(),
            state: MachineState::Running,
            ip: Some(clean(&listed.node_ip)),
            ray: RayState::Alive,
            reason: None,
        }));
    let open = seen.dashboards.iter().find_map(|route| match route {
        DashboardRoute::Url(route) if route.credential.is_none() && route.headers.is_empty() => {
            Some(route)
        }
        _ => None,
    });
    Status {
        address: seen.client.clone(),
        dashboard: open.map(|route| cluster.reporter.clean(&route.url)),
        details: seen.details.clone(),
        ..status
    }
}

pub(crate) async fn until_ready(
    cluster: &ManagedCluster,
    mut seen: Observation,
    options: WaitOptions,
) -> Result<Status> {
    let mut poller = Poller::new(&cluster.reporter, cluster.config(), options.timeout);
    loop {
        cluster
            .bare_status(seen.state, seen.reason.clone())
            .check_on_its_way()?;
        if seen.state != ClusterState::Ready {
            poller.rest(seen.state, seen.reason.as_deref()).await?;
        } else if !options.dashboard {
            return Ok(managed_status_of(cluster, &seen, None));
        } else {
            let next_look =
                Instant::now() + options.timeout.unwrap_or(BETWEEN_LOOKS).min(BETWEEN_LOOKS);
            let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
            let reason = loop {
                let ray = match ask_nodes(cluster, &seen).await {
                    Some(Err(error)) if !error.is_retryable() => return Err(error),
                    ray => ray,
                };
                let (is_silent, status) = (
                    matches!(ray, Some(Err(_))),
                    managed_status_of(cluster, &seen, ray),
                );
                if !is_silent && status.state == ClusterState::Ready {
                    return Ok(status);
                } else if Instant::now() > next_look {
                    break status.reason;
                }
                sleep(backoff.next_wait()).await;
            };
            poller
                .rest(ClusterState::Starting, reason.as_deref())
                .await?;
        }
        seen = cluster.location.provider.observe_again().await?;
    }
}
