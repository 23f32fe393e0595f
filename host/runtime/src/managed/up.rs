//! `up` and `start` for a managed cluster.

use raylift_core::api::{
    Error, ErrorKind, Event, Proposal, Question, QuestionKind, Result, Status, Summary, UpRequest,
    WaitOptions,
};
use raylift_core::plan::{ClusterState, Field, Line, Restart, Verb};
use raylift_core::shell::quote;
use raylift_core::tags::{self, Tags};
use raylift_plugin::managed::{Change, Effect, Observation, ObservePurpose};
use raylift_sys::backoff::{MAX_RETRIES, Retries};
use raylift_sys::random_uuid;

use super::quota::{reserve_largest, set_requested, unsettled_spec};
use super::ray::{managed_status_of, running_jobs, until_ready, with_ray};
use super::{
    check_is_managed_for, check_owner, check_present_owner, destructive_proposal, locate,
    proposal_of, propose, whole_cluster_line,
};
use crate::cluster::ManagedCluster;
use crate::cluster::lock::lock_unless;
use crate::cluster::messages::{too_new, would_end};
use crate::confirm::{Confirm, ask};
use crate::load::Purpose;
use crate::load::prepare::prepare_again;
use crate::spec::ClusterSpec;

/// What the log of intent calls the one thing that is made.
pub(crate) const UNIT: &str = "cluster";

/// One `up`, across its tries.
struct Attempt<'a> {
    cluster: ManagedCluster,
    options: &'a UpRequest,
    confirm: Option<&'a Confirm>,
    /// The first that was shown.
    plan: Vec<Line>,
    /// Once the user has agreed, whether that was to a restart.
    agreed: Option<bool>,
    changed: bool,
}

fn restarts(changes: &[Change]) -> bool {
    changes
        .iter()
        .any(|change| change.effect == Effect::Restart)
}

fn line(cluster: &ManagedCluster, change: &Change) -> Line {
    let action = match change.effect {
        Effect::Create => Verb::Create,
        Effect::Start => Verb::Start,
        Effect::Update => Verb::Update,
        Effect::Restart => Verb::Restart,
        Effect::Refused => Verb::Refuse,
    };
    let field = Field {
        path: change.path.clone(),
        before: change.before.clone(),
        after: change.after.clone(),
    };
    Line {
        field: (!change.path.is_empty()).then_some(field),
        ..whole_cluster_line(cluster, action, &change.reason)
    }
}

pub(crate) fn managed_tags(cluster: &ManagedCluster, run_id: Option<&str>) -> Tags {
    let mut tags = tags::from([
        (tags::CREATOR, &cluster.creator()),
        (tags::FORMAT, &tags::CURRENT_FORMAT.to_string()),
    ]);
    tags.extend(run_id.map(|run_id| (tags::RUN.to_owned(), run_id.to_owned())));
    tags
}

/// No failure may leave the user thinking that nothing is running. A cluster for one job is removed next.
fn left_running(cluster: &ManagedCluster, error: Error, options: &UpRequest) -> Error {
    let name = quote(cluster.name().as_str());
    let advice = format!(
        "the cluster is left running: `up` again goes on, and `raylift down {name}` removes it"
    );
    if options.one_job {
        error
    } else {
        error.also_hint(&advice)
    }
}

async fn ready(
    cluster: &ManagedCluster,
    seen: Option<Observation>,
    options: &UpRequest,
) -> Result<Status> {
    let wait = async {
        let seen = match seen {
            Some(seen) => seen,
            None => {
                cluster
                    .location
                    .provider
                    .observe(ObservePurpose::Status, true)
                    .await?
            }
        };
        if options.no_wait {
            return Ok(managed_status_of(cluster, &seen, None));
        }
        until_ready(
            cluster,
            seen,
            WaitOptions {
                timeout: None,
                dashboard: true,
            },
        )
        .await
    };
    wait.await.map_err(|error| {
        if error.kind == ErrorKind::NotFound {
            error
        } else {
            left_running(cluster, error, options)
        }
    })
}

pub(crate) async fn managed_up(
    cluster: &ManagedCluster,
    options: &UpRequest,
    confirm: Option<&Confirm>,
) -> Result<Summary> {
    if options.restart == Restart::Only || options.rerun_setup {
        let message = format!(
            "`{}` sets up and starts Ray itself, so that flag has no use",
            cluster.provider()
        );
        return Err(Error::new(ErrorKind::Usage, message)
            .hint("`stop` and then `start` restart the cluster"));
    }
    cluster.reporter.tolerate(cluster.secrets.reveal_all());
    let mut attempt = Attempt {
        cluster: cluster.clone(),
        options,
        confirm,
        plan: Vec::new(),
        agreed: None,
        changed: false,
    };
    let status = attempt.finish().await;
    if attempt.changed {
        cluster.keep_journal();
    }
    Ok(Summary::new(attempt.changed, attempt.plan, status?))
}

/// Starts it as it is. Only `up` applies an edit.
pub(crate) async fn managed_start(
    cluster: &ManagedCluster,
    options: &UpRequest,
    confirm: Option<&Confirm>,
) -> Result<Summary> {
    let lock = lock_unless(cluster, options.dry_run).await?;
    let (cluster, seen) = locate(cluster).await?;
    if !seen.exists() {
        let message = format!("there is no cluster `{}` to start", cluster.name());
        return Err(Error::new(ErrorKind::NotFound, message).hint("make it with `raylift up`"));
    } else if !matches!(seen.state, ClusterState::Stopped | ClusterState::Failed) {
        drop(lock);
        let status = if options.dry_run {
            managed_status_of(&cluster, &seen, None)
        } else {
            ready(&cluster, Some(seen), options).await?
        };
        return Ok(Summary::new(false, Vec::new(), status));
    }
    let plan = vec![whole_cluster_line(
        &cluster,
        Verb::Start,
        format!("it is {}", seen.state),
    )];
    propose(&cluster, &plan);
    if options.dry_run {
        cluster
            .reporter
            .tolerate(check_present_owner(&cluster, &seen, options.adopt).await);
        return Ok(Summary::new(
            false,
            plan,
            managed_status_of(&cluster, &seen, None),
        ));
    }
    check_present_owner(&cluster, &seen, options.adopt).await?;
    ask(
        confirm,
        Question::new(QuestionKind::Apply, "Apply this plan?", []),
    )
    .await?;
    let _room = reserve_largest(&cluster, false)?;
    set_requested(&cluster, true)?;
    let started = cluster.location.provider.power(true, &[]).await;
    let is_refused = started.as_ref().is_err_and(|error| !error.may_yet_arrive());
    if is_refused && seen.state == ClusterState::Stopped {
        set_requested(&cluster, false)?;
    }
    started?;
    drop(lock);
    let status = ready(&cluster, None, options).await;
    cluster.keep_journal();
    Ok(Summary::new(true, plan, status?))
}

impl Attempt<'_> {
    async fn finish(&mut self) -> Result<Status> {
        let untouched = self.converge().await?;
        if let Some(seen) = untouched.as_ref().filter(|_| self.options.dry_run) {
            return Ok(with_ray(&self.cluster, seen).await);
        }
        let was_under_way = untouched
            .as_ref()
            .is_some_and(|seen| seen.state != ClusterState::Ready);
        let status = ready(&self.cluster, untouched, self.options).await?;
        // A platform may be able to change a cluster only once it has started.
        if was_under_way && !self.options.no_wait && self.converge().await?.is_none() {
            return ready(&self.cluster, None, self.options).await;
        }
        Ok(status)
    }

    /// Observes and applies until that has gone through. Returns the observation where it applied nothing.
    async fn converge(&mut self) -> Result<Option<Observation>> {
        let _lock = lock_unless(&self.cluster, self.options.dry_run).await?;
        let (mut retries, mut is_prepared_again) = (Retries::new(MAX_RETRIES), false);
        loop {
            let seen = self
                .cluster
                .location
                .provider
                .observe(ObservePurpose::Plan, true)
                .await;
            // `observe` has had its own retries.
            let (was_seen, outcome) = (seen.is_ok(), async { self.round(seen?).await }.await);
            match outcome {
                Err(error) if was_seen && retries.allow(&error).await => {}
                Err(error)
                    if error.kind == ErrorKind::NotFound
                        && !std::mem::replace(&mut is_prepared_again, true) =>
                {
                    let purpose = if self.options.dry_run {
                        Purpose::DryRun
                    } else {
                        Purpose::Launch
                    };
                    self.cluster = prepare_again(&self.cluster, purpose, self.confirm.cloned())
                        .await?
                        .ok_or(error)?;
                }
                outcome => return outcome,
            }
        }
    }

    async fn round(&mut self, seen: Observation) -> Result<Option<Observation>> {
        let (cluster, options) = (self.cluster.clone(), self.options);
        let (store, name) = (&cluster.store, cluster.name().as_str());
        if cluster.opened.is_new && seen.exists() && !self.changed && self.plan.is_empty() {
            return Err(Error::conflict(
                format!("the name `{name}` has just been taken"),
                "run the command again",
            ));
        }
        options.made_for.as_ref().map_or(Ok(()), |run_id| {
            check_is_managed_for(&cluster, run_id, &seen)
        })?;
        let changes = self.changes(&seen).await?;
        if changes.is_empty() && self.plan.is_empty() && !seen.is_running() {
            self.plan = vec![whole_cluster_line(
                &cluster,
                Verb::Wait,
                seen.reason
                    .clone()
                    .unwrap_or(format!("it is {}", seen.state)),
            )];
            propose(&cluster, &self.plan);
        } else if !changes.is_empty() {
            self.approve(&changes, &seen).await?;
        }
        if options.dry_run {
            return Ok(Some(seen));
        }
        if changes.is_empty() && cluster.is_hosted() {
            check_owner(&cluster, &seen, false)?;
        }
        let _room = reserve_largest(&cluster, false)?;
        // Before the first create, so that a run that is killed leaves the name behind.
        store.save(&unsettled_spec(&cluster)?, &[])?;
        store.vacate_all_but(name, &cluster.location.spec.location)?;
        if changes.is_empty() {
            store.settle(name, &[UNIT.into()])?;
            return self.record_as_applied().map(|()| Some(seen));
        }
        options
            .made_for
            .as_ref()
            .map_or(Ok(()), |run_id| store.set_generation(name, 0, run_id))?;
        let key = store.intend(name, &[UNIT.into()], random_uuid)?.concat();
        self.changed = true;
        let spares_jobs = || async {
            let is_guarded = restarts(&changes) && !options.interrupt_jobs;
            let jobs = if is_guarded {
                running_jobs(&cluster, &seen).await
            } else {
                Vec::new()
            };
            jobs.is_empty()
                .then_some(())
                .ok_or_else(|| would_end(&jobs, options.restart))
        };
        let tags = managed_tags(&cluster, options.made_for.as_deref());
        set_requested(&cluster, true)?;
        let applied = cluster
            .location
            .provider
            .apply_while(&seen, &changes, &tags, &key, spares_jobs)
            .await;
        if !applied.as_ref().is_err_and(Error::may_yet_arrive) {
            store.settle(name, &[UNIT.into()])?;
            if applied.is_err() && !seen.exists() {
                set_requested(&cluster, false)?;
            }
        }
        applied
            .and_then(|()| self.record_as_applied())
            .map(|()| None)
    }

    /// From here on, a tenant's cluster counts by its new file alone.
    fn record_as_applied(&self) -> Result<()> {
        let is_whole = self.cluster.is_hosted() && self.options.restart != Restart::Never;
        if is_whole {
            self.cluster.store.save(
                &ClusterSpec {
                    was: None,
                    ..self.cluster.location.spec.clone()
                },
                &[],
            )
        } else {
            Ok(())
        }
    }

    /// Without those that the flags leave for a later run.
    async fn changes(&self, seen: &Observation) -> Result<Vec<Change>> {
        let mut changes = self.cluster.location.provider.guest.diff(seen).await?;
        if self.options.restart == Restart::Never {
            for change in changes.extract_if(.., |change| change.effect == Effect::Restart) {
                let line = line(&self.cluster, &change);
                self.cluster.reporter.warn(
                    format!("left as it is, since it needs a restart: {line}"),
                    None,
                );
            }
        }
        Ok(changes)
    }

    /// Shows the plan and asks, the first time and again if a restart has since become part of it.
    async fn approve(&mut self, changes: &[Change], seen: &Observation) -> Result<()> {
        let (cluster, options, restarts) = (&self.cluster, self.options, restarts(changes));
        let refused = changes
            .iter()
            .find(|change| change.effect == Effect::Refused);
        // A plugin may stop a cluster in order to restart it, and a retry then finds it stopped.
        let is_restarting = self.changed && self.agreed == Some(true);
        let launches = changes.iter().any(|change| {
            change.effect == Effect::Create || (change.effect == Effect::Start && !is_restarting)
        });
        if launches
            && self.agreed.is_some()
            && self
                .plan
                .iter()
                .all(|line| ![Verb::Create, Verb::Start].contains(&line.action))
        {
            let message = format!(
                "cluster `{}` has been stopped or removed since the plan was made",
                cluster.name()
            );
            return Err(Error::conflict(
                message,
                "run the command again to bring it up",
            ));
        }
        if refused.is_none()
            && self
                .agreed
                .is_some_and(|to_restart| to_restart || !restarts)
        {
            return check_owner(cluster, seen, options.adopt);
        }
        let plan: Vec<_> = changes.iter().map(|change| line(cluster, change)).collect();
        let jobs = if restarts {
            running_jobs(cluster, seen).await
        } else {
            Vec::new()
        };
        let (new, sends) = (!seen.exists(), cluster.references().collect());
        let shown = if restarts {
            destructive_proposal(cluster, &plan, seen, jobs.clone())
        } else {
            proposal_of(cluster, &plan)
        };
        let proposal = Proposal {
            new,
            sends,
            ..shown
        };
        cluster.reporter.emit(Event::Plan(proposal));
        self.plan.extend(plan);
        if let Some(change) = refused {
            let message = format!(
                "cluster `{}` cannot be changed so: {}",
                cluster.name(),
                line(cluster, change)
            );
            return Err(Error::conflict(
                message,
                "undo the edit, use another `--cluster-name`, or take it down first",
            ));
        }
        let allowed = if tags::is_newer(&seen.tags) {
            Err(too_new(cluster.name()))
        } else {
            check_owner(cluster, seen, options.adopt)
        };
        let allowed = allowed.and_then(|()| reserve_largest(cluster, true).map(drop));
        if options.dry_run {
            cluster.reporter.tolerate(allowed);
            return Ok(());
        }
        allowed?;
        if restarts && !options.update && self.confirm.is_none() {
            return Err(Error::conflict(
                format!(
                    "cluster `{}` differs from its file, and only a restart applies that",
                    cluster.name()
                ),
                "restart it with `--update`, or use it as it is with `--no-restart`",
            ));
        } else if !jobs.is_empty() && !options.interrupt_jobs {
            return Err(would_end(&jobs, options.restart));
        }
        let question = if restarts {
            format!("Restart cluster `{}`?", cluster.name())
        } else {
            "Apply this plan?".into()
        };
        let restarting = changes
            .iter()
            .filter(|change| change.effect == Effect::Restart);
        let question = Question::new(
            if restarts {
                QuestionKind::Restart
            } else {
                QuestionKind::Apply
            },
            question,
            restarting.map(|change| line(cluster, change).to_string()),
        );
        let confirm = self.confirm.filter(|_| restarts || !options.for_command);
        ask(confirm, question)
            .await
            .map_err(|error| match error.kind {
                ErrorKind::Usage if restarts && !options.update => {
                    error.hint("pass `-y --update` to say yes")
                }
                _ => error,
            })?;
        // One may have started while the user thought.
        if restarts && self.confirm.is_some() && !options.interrupt_jobs {
            let jobs = running_jobs(cluster, seen).await;
            jobs.is_empty()
                .then_some(())
                .ok_or_else(|| would_end(&jobs, options.restart))?;
        }
        self.agreed = Some(restarts);
        Ok(())
    }
}
