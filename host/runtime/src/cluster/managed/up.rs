//! `up` and `start` for a managed cluster.

use raylift_core::plan::{ClusterState, Field, Line, Restart};
use raylift_core::shell::quote;
use raylift_core::tags::{self, Tags};

use crate::backoff::{MAX_RETRIES, Retries};
use crate::cluster::approval::{conflict, would_end};
use crate::cluster::create::uuid;
use crate::cluster::question::{Question, ask};
use crate::cluster::{Cluster, Purpose, Status, Summary, UpOptions, WaitOptions};
use crate::event::{Event, Proposal};
use crate::plugin::managed::{Change, Effect, Observation, ObservePurpose};
use crate::spec::ClusterSpec;
use crate::{Error, ErrorKind, Result};

/// What the log of intent calls the one thing that is made.
pub(super) const UNIT: &str = "cluster";

/// One `up`, across its tries.
struct Attempt<'a> {
    cluster: Cluster,
    options: &'a UpOptions,
    /// The first that was shown.
    plan: Vec<Line>,
    /// Once the user has agreed, whether that was to a restart.
    agreed: Option<bool>,
    changed: bool,
}

fn restarts(changes: &[Change]) -> bool {
    changes.iter().any(|change| change.effect == Effect::Restart)
}

impl Cluster {
    fn line(&self, change: &Change) -> Line {
        let action = match change.effect {
            Effect::Create => "create",
            Effect::Start => "start",
            Effect::Update => "update",
            Effect::Restart => "restart",
            Effect::Refused => "refuse",
        };
        let field = Field { path: change.path.clone(), before: change.before.clone(), after: change.after.clone() };
        Line { field: (!change.path.is_empty()).then_some(field), ..self.whole(action, &change.reason) }
    }

    pub(in crate::cluster) fn managed_tags(&self, word: Option<&str>) -> Tags {
        let mut tags =
            tags::from([(tags::CREATOR, &self.creator()), (tags::FORMAT, &tags::CURRENT_FORMAT.to_string())]);
        tags.extend(word.map(|word| (tags::RUN.to_owned(), word.to_owned())));
        tags
    }

    /// No failure may leave the user thinking that nothing is running.
    fn left_running(&self, mut error: Error) -> Error {
        let name = quote(self.name().as_str());
        let advice = format!("the cluster is left running: `up` again goes on, and `raylift down {name}` removes it");
        error.hint = Some(error.hint.take().into_iter().chain([advice]).collect::<Vec<_>>().join("\n"));
        error
    }

    async fn ready(&self, seen: Option<Observation>, options: &UpOptions) -> Result<Status> {
        let wait = async {
            let seen = match seen {
                Some(seen) => seen,
                None => self.site.provider.observe(ObservePurpose::Status, true).await?,
            };
            if options.no_wait {
                return Ok(self.describe(&seen, None));
            }
            self.until_ready(seen, WaitOptions { timeout: None, dashboard: true }).await
        };
        wait.await.map_err(|error| if error.kind == ErrorKind::NotFound { error } else { self.left_running(error) })
    }

    pub(in crate::cluster) async fn managed_up(&self, options: &UpOptions) -> Result<Summary> {
        if options.restart == Restart::Only || options.rerun_setup {
            let message = format!("`{}` sets up and starts Ray itself, so that flag has no use", self.provider());
            return Err(Error::new(ErrorKind::Usage, message).hint("`stop` and then `start` restart the cluster"));
        }
        self.launcher.tolerate(self.launcher.all_secrets());
        let mut attempt = Attempt { cluster: self.clone(), options, plan: Vec::new(), agreed: None, changed: false };
        let status = attempt.finish().await;
        if attempt.changed {
            self.keep_journal();
        }
        Ok(Summary::new(attempt.changed, attempt.plan, status?))
    }

    /// Starts it as it is. Only `up` applies an edit.
    pub(in crate::cluster) async fn managed_start(&self, options: &UpOptions) -> Result<Summary> {
        let lock = self.lock_unless(options.dry_run).await?;
        let (cluster, seen) = self.locate().await?;
        if !seen.exists() {
            let message = format!("there is no cluster `{}` to start", self.name());
            return Err(Error::new(ErrorKind::NotFound, message).hint("make it with `raylift up`"));
        } else if !matches!(seen.state, ClusterState::Stopped | ClusterState::Failed) {
            drop(lock);
            let status = if options.dry_run {
                cluster.describe(&seen, None)
            } else {
                cluster.ready(Some(seen), options).await?
            };
            return Ok(Summary::new(false, Vec::new(), status));
        }
        let plan = vec![self.whole("start", format!("it is {}", seen.state))];
        self.propose(&plan);
        if options.dry_run {
            self.launcher.tolerate(cluster.check_present_owner(&seen, options.adopt).await);
            return Ok(Summary::new(false, plan, cluster.describe(&seen, None)));
        }
        cluster.check_present_owner(&seen, options.adopt).await?;
        ask(options.confirm.as_ref(), Question::new("Apply this plan?", [])).await?;
        let _room = cluster.claim_most(false)?;
        cluster.site.provider.power(true, &[]).await?;
        drop(lock);
        let status = cluster.ready(None, options).await;
        self.keep_journal();
        Ok(Summary::new(true, plan, status?))
    }
}

impl Attempt<'_> {
    async fn finish(&mut self) -> Result<Status> {
        let untouched = self.converge().await?;
        if let Some(seen) = untouched.as_ref().filter(|_| self.options.dry_run) {
            return Ok(self.cluster.with_ray(seen).await);
        }
        let was_under_way = untouched.as_ref().is_some_and(|seen| seen.state != ClusterState::Ready);
        let status = self.cluster.ready(untouched, self.options).await?;
        // A platform may be able to change a cluster only once it has started.
        if was_under_way && !self.options.no_wait && self.converge().await?.is_none() {
            return self.cluster.ready(None, self.options).await;
        }
        Ok(status)
    }

    /// Observes and applies until that has gone through. Gives the observation where it applied nothing.
    async fn converge(&mut self) -> Result<Option<Observation>> {
        let _lock = self.cluster.lock_unless(self.options.dry_run).await?;
        let (mut retries, mut is_prepared_again) = (Retries::new(MAX_RETRIES), false);
        loop {
            let seen = self.cluster.site.provider.observe(ObservePurpose::Plan, true).await;
            // `observe` has had its own retries.
            let (was_seen, outcome) = (seen.is_ok(), async { self.round(seen?).await }.await);
            match outcome {
                Err(error) if was_seen && retries.allow(&error).await => {}
                Err(error) if error.kind == ErrorKind::NotFound && !std::mem::replace(&mut is_prepared_again, true) => {
                    let purpose = if self.options.dry_run { Purpose::DryRun } else { Purpose::Launch };
                    self.cluster =
                        self.cluster.prepared_again(purpose, self.options.confirm.clone()).await?.ok_or(error)?;
                }
                outcome => return outcome,
            }
        }
    }

    async fn round(&mut self, seen: Observation) -> Result<Option<Observation>> {
        let (cluster, options) = (self.cluster.clone(), self.options);
        let (store, name) = (&cluster.launcher.store, cluster.name().as_str());
        if cluster.is_new && seen.exists() && !self.changed && self.plan.is_empty() {
            return Err(conflict(format!("the name `{name}` has just been taken"), "run the command again"));
        }
        options.made_for.as_ref().map_or(Ok(()), |word| cluster.check_is_managed_for(word, &seen))?;
        let changes = self.changes(&seen).await?;
        if changes.is_empty() && self.plan.is_empty() && !seen.is_running() {
            self.plan = vec![cluster.whole("wait", seen.reason.clone().unwrap_or(format!("it is {}", seen.state)))];
            cluster.propose(&self.plan);
        } else if !changes.is_empty() {
            self.approve(&changes, &seen).await?;
        }
        if options.dry_run {
            return Ok(Some(seen));
        }
        if changes.is_empty() && cluster.is_hosted() {
            cluster.check_owner(&seen, false)?;
        }
        let _room = cluster.claim_most(false)?;
        // Before the first create, so that a run that is killed leaves the name behind.
        store.save(&cluster.unsettled_spec()?, &[])?;
        store.vacate_all_but(name, &cluster.site.spec.location)?;
        if changes.is_empty() {
            store.settle(name, &[UNIT.into()])?;
            return self.record_as_applied().map(|()| Some(seen));
        }
        options.made_for.as_ref().map_or(Ok(()), |word| store.set_generation(name, 0, word))?;
        let key = store.intend(name, &[UNIT.into()], uuid)?.concat();
        self.changed = true;
        let spares_jobs = || async {
            let is_guarded = restarts(&changes) && !options.interrupt_jobs;
            let jobs = if is_guarded { cluster.running_jobs(&seen).await } else { Vec::new() };
            jobs.is_empty().then_some(()).ok_or_else(|| would_end(&jobs, options.restart))
        };
        let tags = cluster.managed_tags(options.made_for.as_deref());
        let applied = cluster.site.provider.apply_while(&seen, &changes, &tags, &key, spares_jobs).await;
        if !applied.as_ref().is_err_and(|error| error.may_pass() || error.kind == ErrorKind::Timeout) {
            store.settle(name, &[UNIT.into()])?;
        }
        applied.and_then(|()| self.record_as_applied()).map(|()| None)
    }

    /// From here on, a tenant's cluster counts by its new file alone.
    fn record_as_applied(&self) -> Result<()> {
        let is_whole = self.cluster.is_hosted() && self.options.restart != Restart::Never;
        if is_whole {
            self.cluster.launcher.store.save(&ClusterSpec { was: None, ..self.cluster.site.spec.clone() }, &[])
        } else {
            Ok(())
        }
    }

    /// Without those that the flags leave for a later run.
    async fn changes(&self, seen: &Observation) -> Result<Vec<Change>> {
        let mut changes = self.cluster.site.provider.guest.diff(seen).await?;
        if self.options.restart == Restart::Never {
            for change in changes.extract_if(.., |change| change.effect == Effect::Restart) {
                let line = self.cluster.line(&change);
                self.cluster.launcher.warn(format!("left as it is, since it needs a restart: {line}"), None);
            }
        }
        Ok(changes)
    }

    /// Shows the plan and asks, the first time and again if a restart has since become part of it.
    async fn approve(&mut self, changes: &[Change], seen: &Observation) -> Result<()> {
        let (cluster, options, restarts) = (&self.cluster, self.options, restarts(changes));
        let refused = changes.iter().find(|change| change.effect == Effect::Refused);
        let launches = changes.iter().any(|change| matches!(change.effect, Effect::Create | Effect::Start));
        if launches && self.agreed.is_some() && self.plan.iter().all(|line| !["create", "start"].contains(&line.action))
        {
            let message = format!("cluster `{}` has been stopped or removed since the plan was made", cluster.name());
            return Err(conflict(message, "run the command again to bring it up"));
        }
        if refused.is_none() && self.agreed.is_some_and(|to_restart| to_restart || !restarts) {
            return cluster.check_owner(seen, options.adopt);
        }
        let plan: Vec<_> = changes.iter().map(|change| cluster.line(change)).collect();
        let jobs = if restarts { cluster.running_jobs(seen).await } else { Vec::new() };
        let (new, sends) = (!seen.exists(), cluster.references().collect());
        let shown =
            if restarts { cluster.destructive_proposal(&plan, seen, jobs.clone()) } else { cluster.proposal(&plan) };
        let proposal = Proposal { new, sends, ..shown };
        cluster.launcher.emit(Event::Plan(proposal));
        self.plan.extend(plan);
        if let Some(change) = refused {
            let message = format!("cluster `{}` cannot be changed so: {}", cluster.name(), cluster.line(change));
            return Err(conflict(message, "undo the edit, use another `--cluster-name`, or take it down first"));
        }
        let allowed =
            if tags::is_newer(&seen.tags) { Err(cluster.too_new()) } else { cluster.check_owner(seen, options.adopt) };
        let allowed = allowed.and_then(|()| cluster.claim_most(true).map(drop));
        if options.dry_run {
            cluster.launcher.tolerate(allowed);
            return Ok(());
        }
        allowed?;
        if restarts && !options.update && options.confirm.is_none() {
            return Err(conflict(
                format!("cluster `{}` differs from its file, and only a restart applies that", cluster.name()),
                "restart it with `--update`, or use it as it is with `--no-restart`",
            ));
        } else if !jobs.is_empty() && !options.interrupt_jobs {
            return Err(would_end(&jobs, options.restart));
        }
        let question =
            if restarts { format!("Restart cluster `{}`?", cluster.name()) } else { "Apply this plan?".into() };
        let restarting = changes.iter().filter(|change| change.effect == Effect::Restart);
        let question = Question::new(question, restarting.map(|change| cluster.line(change).to_string()));
        let confirm = options.confirm.as_ref().filter(|_| restarts || !options.asks_only_if_destructive);
        ask(confirm, question).await.map_err(|error| match error.kind {
            ErrorKind::Usage if restarts && !options.update => error.hint("pass `-y --update` to say yes"),
            _ => error,
        })?;
        // One may have started while the user thought.
        if restarts && options.confirm.is_some() && !options.interrupt_jobs {
            let jobs = cluster.running_jobs(seen).await;
            jobs.is_empty().then_some(()).ok_or_else(|| would_end(&jobs, options.restart))?;
        }
        self.agreed = Some(restarts);
        Ok(())
    }
}
