//! The life cycle of a cluster whose platform starts and scales Ray itself.
//!
//! The plugin says what is there and what differs. The host gets the user's permission, retries, waits,
//! and asks Ray whether it is true.

pub(crate) mod client;
pub(crate) mod nodes;
pub(crate) mod quota;
pub(crate) mod ray;
pub(crate) mod remove;
pub(crate) mod up;

use raylift_core::api::{Error, ErrorKind, Event, Proposal, Result, Status};
use raylift_core::names::slug;
use raylift_core::plan::{Line, Verb};
use raylift_core::tags;
use raylift_plugin::managed::{Observation, ObservePurpose};

use self::quota::account_managed;
use self::ray::with_ray;
use crate::cluster::ManagedCluster;
use crate::cluster::messages::{made_by, made_elsewhere, not_adopted, not_for_run};

pub(crate) async fn observe_managed(cluster: &ManagedCluster) -> Result<Observation> {
    cluster
        .location
        .provider
        .observe(ObservePurpose::Status, false)
        .await
}

/// This cluster in each other location of its provider that the local record knows.
fn in_other_locations(cluster: &ManagedCluster) -> Result<Vec<ManagedCluster>> {
    let places = cluster.other_locations(false, false)?.into_iter();
    places
        .map(|(spec, vacated)| Ok(cluster.at(cluster.location_at(spec, vacated)?)))
        .collect()
}

/// The cluster where its file puts it, or else where it was launched.
pub(crate) async fn locate(cluster: &ManagedCluster) -> Result<(ManagedCluster, Observation)> {
    let seen = observe_managed(cluster).await?;
    if !seen.exists() {
        for cluster in cluster
            .reporter
            .tolerate(in_other_locations(cluster))
            .unwrap_or_default()
        {
            let location = &cluster.location.spec.location;
            let there = observe_managed(&cluster)
                .await
                .map_err(|error| error.context(format!("it was launched in {location}")))?;
            if there.exists() {
                cluster
                    .reporter
                    .note(format!("using {location}, where the cluster was launched"));
                return Ok((cluster, there));
            }
        }
    }
    Ok((cluster.clone(), seen))
}

pub(crate) async fn managed_status(cluster: &ManagedCluster) -> Result<Status> {
    let (asked, (cluster, seen)) = (tokio::time::Instant::now(), locate(cluster).await?);
    account_managed(&cluster, seen.state, asked);
    Ok(with_ray(&cluster, &seen).await)
}

fn not_ready(cluster: &ManagedCluster, seen: &Observation) -> Error {
    let why = seen.reason.as_ref().map(|reason| format!(": {reason}"));
    let message = format!(
        "cluster `{}` is {}{}",
        cluster.name(),
        seen.state,
        why.unwrap_or_default()
    );
    Error::new(ErrorKind::NodeFailed, message).hint("`raylift wait` returns once it is ready")
}

fn require_running(cluster: &ManagedCluster, seen: &Observation) -> Result<()> {
    cluster
        .bare_status(seen.state, seen.reason.clone())
        .check_on_its_way()?;
    if seen.dashboards.is_empty() && !seen.is_running() {
        return Err(not_ready(cluster, seen));
    }
    Ok(())
}

fn check_owner(cluster: &ManagedCluster, seen: &Observation, adopt: bool) -> Result<()> {
    check_is_of(cluster, &cluster.creator(), seen, adopt)
}

/// A record has the account that launched the cluster, and the user may have logged in as another since.
async fn check_present_owner(
    cluster: &ManagedCluster,
    seen: &Observation,
    adopt: bool,
) -> Result<()> {
    let account = if adopt || cluster.is_hosted() {
        None
    } else {
        cluster.location.provider.prepare(true).await.ok()
    };
    let account = account
        .and_then(|prepared| prepared.account)
        .map(|account| slug(&account, 63));
    check_is_of(
        cluster,
        &account.unwrap_or_else(|| cluster.creator()),
        seen,
        adopt,
    )
}

fn check_is_of(
    cluster: &ManagedCluster,
    user: &str,
    seen: &Observation,
    adopt: bool,
) -> Result<()> {
    let is_recorded = || {
        cluster
            .store
            .record(cluster.name().as_str())
            .is_ok_and(|found| found.is_some_and(|found| !found.removed))
    };
    if cluster.is_hosted() {
        // Where the platform keeps no tags, only the record tells.
        let is_own = match seen.tags.contains_key(tags::FORMAT) {
            true => seen.tags.get(tags::CREATOR) == Some(&cluster.creator()),
            false => is_recorded() && !seen.tags.contains_key(tags::FOREIGN),
        };
        return if is_own || !seen.exists() {
            Ok(())
        } else {
            Err(not_adopted(&cluster.platform_name()))
        };
    }
    let creator = seen
        .tags
        .get(tags::CREATOR)
        .filter(|creator| !creator.is_empty());
    match creator.filter(|creator| !adopt && slug(creator, 63) != user) {
        Some(owner) => Err(made_by(cluster.name(), owner)),
        None if !adopt && seen.tags.contains_key(tags::FOREIGN) => {
            Err(made_elsewhere(cluster.name()))
        }
        None => Ok(()),
    }
}

/// Fails where the cluster exists, and was not made for this job.
pub(crate) fn check_is_managed_for(
    cluster: &ManagedCluster,
    wanted: &str,
    seen: &Observation,
) -> Result<()> {
    // Where the platform keeps no tags, only this machine knows.
    let recorded = cluster
        .store
        .record(cluster.name().as_str())?
        .map(|record| record.applied_digest);
    let recorded = recorded.filter(|_| !seen.tags.contains_key(tags::FOREIGN));
    let made_for = seen.tags.get(tags::RUN).or(recorded.as_ref());
    if seen.exists() && made_for.is_none_or(|run_id| run_id != wanted) {
        Err(not_for_run(cluster.name()))
    } else {
        Ok(())
    }
}

/// A line of a plan that is about the whole cluster.
fn whole_cluster_line(cluster: &ManagedCluster, action: Verb, reason: impl Into<String>) -> Line {
    let nodes = vec![cluster.name().to_string()];
    Line {
        action,
        node_type: String::new(),
        count: 1,
        reason: reason.into(),
        nodes,
        field: None,
        files: Vec::new(),
    }
}

/// Of a cluster that exists.
fn proposal_of(cluster: &ManagedCluster, plan: &[Line]) -> Proposal {
    let (cluster, provider) = (cluster.name().to_string(), cluster.provider().to_owned());
    Proposal {
        cluster,
        provider,
        plan: plan.to_vec(),
        ..Proposal::default()
    }
}

/// For a plan that ends or restarts the cluster.
fn destructive_proposal(
    cluster: &ManagedCluster,
    plan: &[Line],
    seen: &Observation,
    interrupted_jobs: Vec<String>,
) -> Proposal {
    let creator = seen
        .tags
        .get(tags::CREATOR)
        .filter(|creator| !creator.is_empty());
    let (location, launched_by) = (
        Some(cluster.location.spec.location.clone()),
        creator.map(|name| cluster.reporter.clean(name)),
    );
    Proposal {
        location,
        launched_by,
        interrupted_jobs,
        ..proposal_of(cluster, plan)
    }
}

fn propose(cluster: &ManagedCluster, plan: &[Line]) {
    cluster
        .reporter
        .emit(Event::Plan(proposal_of(cluster, plan)));
}

pub(crate) fn no_node_access(cluster: &ManagedCluster) -> Error {
    let message = format!(
        "`{}` runs the nodes itself, and gives no access to them",
        cluster.provider()
    );
    Error::new(ErrorKind::Usage, message)
        .hint("`exec`, `submit`, `job`, `status` and `dashboard` work, through Ray's dashboard")
        .with_code(raylift_core::api::ErrorCode::NoNodeAccess)
}
