//! `down` and `stop` for a managed cluster.

use raylift_core::api::{
    DownRequest, Error, ErrorKind, Event, Question, QuestionKind, Removal, Result,
};
use raylift_core::plan::{ClusterState, Line, Verb};
use raylift_core::tags;
use raylift_plugin::managed::Observation;

use super::client::forget_client;
use super::quota::set_requested;
use super::ray::running_jobs;
use super::up::UNIT;
use super::{check_present_owner, destructive_proposal, locate, whole_cluster_line};
use crate::cluster::ManagedCluster;
use crate::cluster::lock::lock_unless;
use crate::cluster::poller::Poller;
use crate::confirm::{Confirm, ask};
use crate::machines::requested::requested_usage;

fn removal(cluster: &ManagedCluster, plan: Vec<Line>, changed: bool, complete: bool) -> Removal {
    Removal {
        name: cluster.name().to_string(),
        changed,
        plan,
        complete,
        searched: vec![cluster.location.spec.location.clone()],
        ..Removal::default()
    }
}

async fn check_may_end(cluster: &ManagedCluster, seen: &Observation, adopt: bool) -> Result<()> {
    check_present_owner(cluster, seen, adopt).await?;
    let made_for = seen.tags.get(tags::RUN).filter(|_| !adopt);
    cluster.check_is_of_no_foreign_run(made_for.map(String::as_str))
}

/// Shows the plan, and fails without permission. Returns whether to go on.
async fn may_end(
    cluster: &ManagedCluster,
    plan: &[Line],
    seen: &Observation,
    options: &DownRequest,
    confirm: Option<&Confirm>,
    kind: QuestionKind,
) -> Result<bool> {
    let interrupted_jobs = running_jobs(cluster, seen).await;
    cluster.reporter.emit(Event::Plan(destructive_proposal(
        cluster,
        plan,
        seen,
        interrupted_jobs,
    )));
    let is_allowed = check_may_end(cluster, seen, options.adopt).await;
    if options.dry_run {
        cluster.reporter.tolerate(is_allowed);
        return Ok(false);
    }
    is_allowed?;
    let verb = if kind == QuestionKind::Stop {
        "Stop"
    } else {
        "Remove"
    };
    let deletes_files = kind == QuestionKind::Remove && seen.tags.contains_key(tags::HOLDS_FILES);
    let files = if deletes_files {
        " and delete its files"
    } else {
        ""
    };
    ask(
        confirm,
        Question::new(
            kind,
            format!("{verb} cluster `{}`{files}?", cluster.name()),
            [],
        ),
    )
    .await?;
    // While the question was open, another cluster may have taken the name.
    if confirm.is_some() {
        let now = cluster.location.provider.observe_again().await?;
        if now.exists() && identity(&now) != identity(seen) {
            let message = format!(
                "cluster `{}` has been replaced since the plan was shown",
                cluster.name()
            );
            return Err(Error::conflict(message, "run the command again"));
        }
    }
    Ok(true)
}

fn identity(seen: &Observation) -> [Option<&String>; 2] {
    [tags::CREATOR, tags::FOREIGN].map(|key| seen.tags.get(key))
}

pub(crate) async fn until_state(cluster: &ManagedCluster, wanted: ClusterState) -> Result<()> {
    until_state_or(cluster, wanted, |_| false).await
}

async fn until_state_or(
    cluster: &ManagedCluster,
    wanted: ClusterState,
    is_another: impl Fn(&Observation) -> bool,
) -> Result<()> {
    let mut poller = Poller::new(
        &cluster.reporter,
        cluster.config(),
        Some(cluster.config().raylift.boot_timeout()),
    );
    loop {
        let seen = cluster.location.provider.observe_again().await?;
        // A stopped one may still have nodes on their way out.
        if !seen.exists() || is_another(&seen) || (seen.state == wanted && seen.nodes.is_empty()) {
            return Ok(());
        }
        poller.rest(seen.state, seen.reason.as_deref()).await?;
    }
}

pub(crate) async fn managed_stop(
    cluster: &ManagedCluster,
    options: &DownRequest,
    confirm: Option<&Confirm>,
) -> Result<Removal> {
    let _lock = lock_unless(cluster, options.dry_run).await?;
    let (cluster, seen) = locate(cluster).await?;
    // The platform may not yet show the start that an interrupted `up` has asked for.
    let is_settled = cluster
        .store
        .intents(cluster.name().as_str())
        .unwrap_or_default()
        .is_empty();
    if !seen.exists()
        || (seen.state == ClusterState::Stopped && seen.nodes.is_empty() && is_settled)
    {
        // A tenant's own plugin is not believed, so the cluster counts until it has been asked.
        let is_counted = requested_usage(&cluster, &[])?.nodes > 0.0;
        if is_counted && seen.exists() && !options.dry_run {
            cluster.location.provider.power(false, &[]).await?;
            set_requested(&cluster, false)?;
        }
        return Ok(removal(&cluster, Vec::new(), false, true));
    }
    let plan = vec![whole_cluster_line(
        &cluster,
        Verb::PowerOff,
        "its nodes end, and its settings are kept",
    )];
    let goes_on = may_end(&cluster, &plan, &seen, options, confirm, QuestionKind::Stop).await?;
    if goes_on {
        cluster.location.provider.power(false, &[]).await?;
        set_requested(&cluster, false)?;
        until_state(&cluster, ClusterState::Stopped).await?;
        cluster.reporter.tolerate(
            cluster
                .store
                .settle(cluster.name().as_str(), &[UNIT.into()]),
        );
        cluster.keep_journal();
    }
    Ok(removal(&cluster, plan, goes_on, true))
}

async fn remove_whole(
    cluster: &ManagedCluster,
    options: &DownRequest,
    confirm: Option<&Confirm>,
) -> Result<Removal> {
    let _lock = lock_unless(cluster, options.dry_run).await?;
    let (cluster, seen) = locate(cluster).await?;
    let files = match seen.tags.contains_key(tags::HOLDS_FILES) {
        true => "; this deletes the files that are saved in it",
        false => "",
    };
    let plan = Vec::from_iter(seen.exists().then(|| {
        whole_cluster_line(
            &cluster,
            Verb::Terminate,
            format!("in {}{files}", cluster.location.spec.location),
        )
    }));
    let goes_on = if seen.exists() {
        may_end(
            &cluster,
            &plan,
            &seen,
            options,
            confirm,
            QuestionKind::Remove,
        )
        .await?
    } else {
        !options.dry_run
    };
    if goes_on {
        let gone = async {
            cluster.location.provider.delete().await?;
            let is_foreign = |seen: &Observation| seen.tags.contains_key(tags::FOREIGN);
            until_state_or(&cluster, ClusterState::Absent, |now| {
                is_foreign(now) && !is_foreign(&seen)
            })
            .await
        };
        gone.await.map_err(|error| error.may_be_running())?;
        // The record may be of another cluster of this name, which is still in its own place.
        let record = cluster.store.record(cluster.name().as_str()).ok().flatten();
        let is_own = !seen.exists()
            || record.is_none_or(|record| record.spec.location == cluster.location.spec.location);
        if is_own {
            cluster
                .reporter
                .tolerate(cluster.forget().and_then(|()| forget_client(&cluster)));
        }
        if seen.exists() {
            cluster.keep_journal();
        }
    }
    Ok(removal(&cluster, plan, goes_on && seen.exists(), true))
}

pub(crate) async fn managed_down(
    cluster: &ManagedCluster,
    options: &DownRequest,
    confirm: Option<&Confirm>,
) -> Result<Removal> {
    if options.keeps_head() {
        let message = format!(
            "`{}` keeps the workers that the file asks for",
            cluster.provider()
        );
        return Err(Error::new(ErrorKind::Usage, message)
            .hint("lower `min_workers` and `max_workers`, and run `up`"));
    }
    match remove_whole(cluster, options, confirm).await {
        Err(error) if options.gives_up_after(&error) => {
            cluster
                .reporter
                .tolerate(cluster.forget().and_then(|()| forget_client(cluster)));
            cluster.give_up_record(&error);
            Ok(removal(cluster, Vec::new(), false, false))
        }
        outcome => outcome,
    }
}
