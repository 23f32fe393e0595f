//! What is running, as the provider and Ray say it.

use indexmap::IndexMap;
use raylift_core::api::{
    Application, Cost, DemandKind, Error, ErrorKind, NodeKind, NodeStatus, Pending, RayState,
    RayStatus, ResourceUsage, Result, Status,
};
use raylift_core::cost;
use raylift_core::plan::{ClusterState, Goal, MachineState, Node, Origin, Presence, health};
use raylift_core::scale::Need;
use raylift_core::text::shorten;
use raylift_plugin::machine::{Access, CallProgress, Machine, Route};

use super::controllers::{controller_status, why_it_ended};
use super::head::{dial_head, running_ports};
use super::observe::{ObserveOptions, View, observe, recorded_locations};
use super::presence::RayLoad;
use super::probe::controller_probe;
use super::usage::account;
use super::work::dashboard_of;
use crate::cluster::Cluster;
use crate::controller::channel::ControllerProbe;
use raylift_ray::jobs::Jobs;

pub(crate) async fn machines_status(cluster: &Cluster) -> Result<Status> {
    let mut view = observe(
        cluster,
        &ObserveOptions {
            with_load: true,
            ..ObserveOptions::default()
        },
    )
    .await;
    // The file may have been edited to point away from a cluster that is still running.
    if view.as_ref().is_ok_and(|view| view.head().is_none()) {
        let elsewhere = cluster
            .reporter
            .tolerate(recorded_locations(cluster, false, false))
            .unwrap_or_default();
        if !elsewhere.is_empty() {
            view = observe(
                cluster,
                &ObserveOptions {
                    elsewhere: &elsewhere,
                    ..ObserveOptions::default()
                },
            )
            .await;
        }
    }
    let status = status_of(cluster, &view?).await;
    if status.state == ClusterState::Absent {
        clean_up_after_autostop(cluster).await;
    }
    Ok(status)
}

/// A head that removes itself cannot remove what it still uses, such as its security group.
async fn clean_up_after_autostop(cluster: &Cluster) {
    let intents = || cluster.store.intents(cluster.name().as_str());
    if cluster.location.plugin.has_infrastructure
        && cluster.recorded().is_some()
        && intents().is_ok_and(|creating| creating.is_empty())
    {
        // With no waiting. What is still in use goes at a later command.
        let outcome = cluster.location.provider.guest.clean_up(None).await;
        if let Some(CallProgress::Done(billed)) = cluster.reporter.tolerate(outcome) {
            for what in billed {
                let name = cluster.name();
                let message = format!("cluster `{name}` is gone, but this is still billed: {what}");
                cluster.reporter.warn(message, None);
            }
        }
    }
}

fn cached_status(machine: &Machine) -> NodeStatus {
    NodeStatus {
        id: machine.id.clone(),
        name: machine.id.clone(),
        kind: NodeKind::of(machine.is_head()),
        node_type: machine.node_type().to_owned(),
        state: MachineState::Stopped,
        ip: None,
        seconds_left: None,
        ray: RayState::Missing,
        reason: Some("it is kept by `cache_stopped_nodes`, and its disks are billed".into()),
    }
}

pub(crate) async fn status_of(cluster: &Cluster, view: &View) -> Status {
    account(cluster, view);
    let (mut state, mut reason) = health(&cluster.desired(Goal::Down, ""), &view.observed);
    if state == ClusterState::Absent && !view.cached.is_empty() {
        state = ClusterState::Stopped;
    }
    if matches!(state, ClusterState::Absent | ClusterState::Stopped) {
        reason = why_it_ended(cluster, view)
            .await
            .map(|why| cluster.reporter.clean(&why))
            .or(reason);
    } else if state == ClusterState::Ready
        && (view.head_files.controller.removing || view.local_controller.removing)
    {
        let why = "a `down` or `stop` has begun and not ended, so nothing scales it; run that again, or `up` to keep it";
        (state, reason) = (ClusterState::Degraded, Some(why.into()));
    }
    let of_controller = controller_probe(cluster, view)
        .filter(|seen| seen.runs)
        .and_then(|seen| seen.notes.deferred.as_ref());
    let deferred = view
        .head_files
        .deferred
        .iter()
        .chain(of_controller)
        .map(|text| cluster.reporter.clean(text));
    // Only a running head's Ray is asked. Parts of a failed one's may live on.
    let asked = cluster.config().raylift.wait_for_ray
        && view
            .head()
            .is_none_or(|(head, _)| head.state != MachineState::Failed);
    let nodes = view
        .observed
        .nodes
        .iter()
        .zip(view.machines.values())
        .map(|(node, found)| NodeStatus {
            id: node.id.clone(),
            name: node.name.clone(),
            kind: NodeKind::of(node.head),
            node_type: node.node_type.clone(),
            state: node.state,
            ip: found.machine.ip().map(str::to_owned),
            seconds_left: found.machine.time_limit.map(|limit| limit.seconds_left),
            ray: match node.ray {
                _ if node.state == MachineState::Failed => RayState::Missing,
                Presence::Alive => RayState::Alive,
                Presence::Missing if asked => RayState::Missing,
                _ => RayState::Unknown,
            },
            reason: node
                .reason
                .clone()
                .or((node.origin == Origin::Foreign).then(|| "started by `ray up`".into())),
        });
    let load = match (&view.load, &view.gcs) {
        (None, Some(gcs)) => RayLoad::ask(gcs).await,
        (load, _) => load.clone().unwrap_or_default(),
    };
    let ((address, dashboard), applications) = tokio::join!(
        head_links(cluster, view),
        applications(cluster, view, &load)
    );
    let ray = ray_load(cluster, view, &load);
    let ray = RayStatus {
        alive_nodes: view.alive_nodes.filter(|_| asked),
        ..ray.unwrap_or_default()
    };
    let prices = cluster.prices();
    Status {
        name: cluster.name().to_string(),
        provider: cluster.provider().to_owned(),
        state,
        reason,
        hint: hint(cluster, view),
        nodes: nodes.chain(view.cached.iter().map(cached_status)).collect(),
        ray,
        controller: Some(controller_status(
            cluster,
            view,
            state == ClusterState::Ready,
        )),
        cost: cost::hourly(&prices, &view.observed).map(|hourly| Cost {
            hourly,
            spent: controller_probe(cluster, view).and_then(ControllerProbe::spent),
            priced_at: prices.quoted_at,
        }),
        unpriced: cluster.unpriced(),
        address,
        dashboard,
        deferred: deferred.collect(),
        applications: applications.unwrap_or_default(),
        details: IndexMap::new(),
    }
}

/// That of the first machine that has failed, or else of what holds the controller back.
fn hint(cluster: &Cluster, view: &View) -> Option<String> {
    let of_machine = view
        .machines
        .values()
        .find_map(|found| found.machine.failure.as_ref()?.hint.as_ref());
    let of_controller = controller_probe(cluster, view)
        .filter(|seen| seen.runs)
        .and_then(|seen| seen.notes.hint.as_ref());
    of_machine
        .or(of_controller)
        .map(|hint| shorten(&cluster.reporter.clean(hint), 2000))
}

async fn applications(cluster: &Cluster, view: &View, load: &RayLoad) -> Option<Vec<Application>> {
    load.has_serve.then_some(())?;
    let dashboard = dashboard_of(
        cluster,
        view.head()?.1.clone(),
        view.head_files.token.clone(),
    );
    let (jobs, limit) = (
        Jobs::new(&cluster.env, &cluster.reporter, dashboard),
        cluster.config().raylift.connect_timeout(),
    );
    let listed = tokio::time::timeout(limit, jobs.applications()).await;
    let listed = listed.unwrap_or_else(|_| {
        Err(Error::new(
            ErrorKind::Timeout,
            "the dashboard does not answer",
        ))
    });
    cluster
        .reporter
        .tolerate(listed.map_err(|error| error.context("cannot list Serve's applications")))
}

fn ray_load(cluster: &Cluster, view: &View, load: &RayLoad) -> Option<RayStatus> {
    let reading = load.resources.as_ref()?;
    let (demand, notes) = (
        reading.demand(),
        controller_probe(cluster, view)
            .filter(|seen| seen.runs)
            .map(|seen| &seen.notes),
    );
    let tasks = (0..demand.requests.len()).map(|index| (DemandKind::Tasks, Need::Request(index)));
    let groups = (0..demand.groups.len()).map(|index| (DemandKind::Group, Need::Group(index)));
    let needs = tasks
        .chain(groups)
        .chain((!demand.floor.is_empty()).then_some((DemandKind::Request, Need::Floor)));
    let pending = |(kind, need): (_, Need)| Pending {
        kind,
        demand: need.describe(&demand),
        obstacle: notes.and_then(|notes| notes.unmet.get(&need.name(&demand)).copied()),
    };
    let usage = reading.usage().into_iter().map(|usage| ResourceUsage {
        resource: cluster.reporter.clean(&usage.resource),
        ..usage
    });
    Some(RayStatus {
        alive_nodes: None,
        usage: usage.collect(),
        pending: needs.map(pending).collect(),
    })
}

async fn head_links(cluster: &Cluster, view: &View) -> (Option<String>, Option<String>) {
    let Some((_, found)) = view.head().filter(|(node, _)| node.ray == Presence::Alive) else {
        return (None, None);
    };
    let (machine, ports) = (
        &found.machine,
        running_ports(cluster.config(), &found.machine),
    );
    let at = |host: &str, port: u16| {
        if host.contains(':') {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        }
    };
    let exposed = cluster
        .config()
        .head_start()
        .and_then(|start| start.value("--dashboard-host"))
        .is_some_and(|host| !["127.0.0.1", "localhost"].contains(&host));
    let dashboard = match (
        &machine.dashboard,
        machine.hosts.first().map(|host| &host.access),
    ) {
        (Some(Route::Url(url)), _) => Some(url.clone()),
        // A Ray without its `default` extra has no dashboard.
        (_, Some(Access::Local { .. })) => {
            let answers = matches!(
                dial_head(
                    cluster,
                    machine,
                    found.shell(0).as_ref(),
                    ports.dashboard,
                    None
                )
                .await,
                Ok(Some(_))
            );
            answers.then(|| format!("http://{}", at("127.0.0.1", ports.dashboard)))
        }
        (_, Some(Access::Ssh { address, .. })) if exposed => {
            Some(format!("http://{}", at(address, ports.dashboard)))
        }
        _ => None,
    };
    (machine.ip().map(|ip| at(ip, ports.gcs)), dashboard)
}

/// A provider that cannot be asked makes the state `unknown`, and is no error.
pub(crate) fn or_unknown<P>(cluster: &Cluster<P>, status: Result<Status>) -> Result<Status> {
    match status {
        Err(error) if error.is_retryable() || error.kind == ErrorKind::Timeout => Ok(Status {
            hint: error.hint.clone(),
            ..cluster.bare_status(ClusterState::Unknown, Some(error.message.clone()))
        }),
        status => status,
    }
}

/// Whether it has a machine, in the file's location or in one that this machine has on record.
pub(crate) async fn has_machines(cluster: &Cluster) -> Result<bool> {
    let elsewhere = recorded_locations(cluster, true, false)?;
    let view = observe(
        cluster,
        &ObserveOptions {
            elsewhere: &elsewhere,
            ..ObserveOptions::LIST
        },
    )
    .await?;
    Ok(view.observed.nodes.iter().any(Node::counts) || !view.cached.is_empty())
}
