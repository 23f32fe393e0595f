//! Giving a running cluster work: jobs, and requests for resources. These take no lock.

use futures_util::future::BoxFuture;
use raylift_core::api::{Error, ErrorCode, ErrorKind, Result, Status, WaitOptions};
use raylift_core::plan::{ClusterState, MachineState};
use raylift_core::scale::Resources;
use raylift_core::tags;
use raylift_ray::dashboard::{Dashboard, HttpConnection};

use super::head::{connect_to_head, dial_head, running_ports};
use super::observe::{LocatedMachine, ObserveOptions, View, observe, recorded_locations};
use super::status::{machines_status, or_unknown};
use crate::cluster::Cluster;
use crate::cluster::messages::not_for_run;
use crate::cluster::poller::Poller;
use raylift_core::text::Secret;

pub(crate) fn running_head<'a>(cluster: &Cluster, view: &'a View) -> Result<&'a LocatedMachine> {
    match view.head().ok_or_else(|| cluster.not_running())? {
        (node, found) if node.state == MachineState::Running => Ok(found),
        (node, _) => {
            let why = node.reason.as_deref().unwrap_or("it is not running");
            Err(Error::new(
                ErrorKind::NodeFailed,
                format!("node `head` is not available: {why}"),
            ))
        }
    }
}

/// Fails where the head is not the one that was made for this job.
pub(crate) fn check_is_for(cluster: &Cluster, run_id: Option<&str>, view: &View) -> Result<()> {
    match run_id.zip(view.head().filter(|(node, _)| node.counts())) {
        Some((run_id, (_, head))) if head.machine.tag(tags::RUN) != Some(run_id) => {
            Err(not_for_run(cluster.name()))
        }
        // The run would start them, and delete them at its end.
        _ if run_id.is_some() && !view.cached.is_empty() => Err(not_for_run(cluster.name())),
        _ => Ok(()),
    }
}

/// Fails with a conflict where the cluster has a head that was not made for this run id.
pub(crate) async fn require_head_made_for(cluster: &Cluster, run_id: &str) -> Result<()> {
    let elsewhere = recorded_locations(cluster, true, false)?;
    check_is_for(
        cluster,
        Some(run_id),
        &observe(
            cluster,
            &ObserveOptions {
                elsewhere: &elsewhere,
                skip_ray: true,
                ..ObserveOptions::default()
            },
        )
        .await?,
    )
}

pub(crate) fn head_dashboard<'a>(cluster: &'a Cluster) -> BoxFuture<'a, Result<Dashboard>> {
    Box::pin(async move {
        let view = observe(cluster, &ObserveOptions::HEAD).await?;
        let head = running_head(cluster, &view)?.clone();
        let (files, gcs) = connect_to_head(
            cluster,
            &head.machine,
            head.shell(0).as_ref(),
            head.is_from_ray(),
        )
        .await;
        match gcs {
            // The dashboard may outlive the GCS, and then answers nothing.
            Ok(None) if cluster.config().raylift.wait_for_ray => {
                let error = Error::new(ErrorKind::NotFound, "Ray is not running on the head");
                let hint = "the autoscaler starts it again, and so does `raylift up`";
                return Err(error.hint(hint).with_code(ErrorCode::RayNotRunning));
            }
            Err(error) if files.controller.system.is_empty() && head.shell(0).is_some() => {
                return Err(error);
            }
            _ => {}
        }
        Ok(dashboard_of(cluster, head, files.token))
    })
}

pub(crate) fn dashboard_of(
    cluster: &Cluster,
    head: LocatedMachine,
    token: Option<Secret>,
) -> Dashboard {
    let cluster = cluster.clone();
    Dashboard(Box::new(move |_| {
        let (cluster, head, token) = (cluster.clone(), head.clone(), token.clone());
        Box::pin(async move {
            let (machine, port) = (
                &head.machine,
                running_ports(cluster.config(), &head.machine).dashboard,
            );
            let stream = dial_head(
                &cluster,
                machine,
                head.shell(0).as_ref(),
                port,
                machine.dashboard.as_ref(),
            )
            .await?;
            Ok(stream.map(|stream| HttpConnection::direct(stream, token.as_ref(), &cluster.env)))
        })
    }))
}

/// Keeps the cluster large enough for these bundles, each so many times, until the next request.
pub(crate) async fn request_resources(
    cluster: &Cluster,
    bundles: Vec<(Resources, u64)>,
) -> Result<()> {
    let view = observe(
        cluster,
        &ObserveOptions {
            head_only: true,
            ..ObserveOptions::default()
        },
    )
    .await?;
    running_head(cluster, &view)?;
    let silent = || {
        let why = view
            .observed
            .ray_trouble
            .as_deref()
            .unwrap_or("Ray is not running on the head");
        Error::new(ErrorKind::NodeFailed, why)
    };
    view.gcs
        .as_ref()
        .ok_or_else(silent)?
        .set_floor(bundles)
        .await?;
    if !view.observed.controller_runs {
        cluster.reporter.warn(
            "no autoscaler is running, so nothing acts on the request",
            Some("see `raylift status`"),
        );
    }
    Ok(())
}

/// Returns the status once the cluster is ready. It changes nothing.
pub(crate) async fn wait_until_ready(cluster: &Cluster, options: WaitOptions) -> Result<Status> {
    let mut poller = Poller::new(&cluster.reporter, cluster.config(), options.timeout);
    loop {
        let mut status = or_unknown(cluster, machines_status(cluster).await)?;
        cluster
            .bare_status(status.state, status.reason.clone())
            .check_on_its_way()?;
        if status.state == ClusterState::Ready {
            let time_limit = cluster.config().raylift.connect_timeout();
            let answer = async { head_dashboard(cluster).await?.alive_nodes(time_limit).await };
            let Some(Err(error)) = (if options.dashboard {
                Some(answer.await)
            } else {
                None
            }) else {
                return Ok(status);
            };
            (status.state, status.reason) = (
                ClusterState::Starting,
                Some(cluster.reporter.clean(&error.message)),
            );
        }
        poller.rest(status.state, status.reason.as_deref()).await?;
    }
}
