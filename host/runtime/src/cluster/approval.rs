//! What must be allowed before a plan is carried out.

use std::collections::{BTreeSet, HashSet};

use raylift_core::config::controller::Autoscaler;
use raylift_core::cost;
use raylift_core::hash::digest;
use raylift_core::plan::{Action, Goal, MachineState, Plan, Presence, Restart, Role, Step};
use raylift_core::scale::ACCELERATORS;
use raylift_core::tags;
use raylift_core::text::{count, quoted, shorten};
use serde_json::json;

use super::observe::View;
use super::run::Run;
use super::{Cluster, Confirm};
use crate::event::{Estimate, Event, Proposal};
use crate::launcher::lock;
use crate::{Error, ErrorKind, Result};

/// What the user has agreed to in this run.
#[derive(Default)]
pub(super) struct Approval {
    /// Each disruptive step, as its verb and its machine. None before the first question.
    agreed: Option<HashSet<(&'static str, String)>>,
}

fn disrupts(step: &Step) -> bool {
    step.interrupts || matches!(step.action, Action::Replace | Action::Terminate)
}

pub(super) fn conflict(message: String, hint: &str) -> Error {
    Error::new(ErrorKind::Conflict, message).hint(hint)
}

/// Anything but a yes is an error.
pub(super) async fn ask(confirm: Option<&Confirm>, question: String) -> Result<()> {
    let Some(confirm) = confirm.cloned() else { return Ok(()) };
    match tokio::task::spawn_blocking(move || confirm(&question)).await {
        Ok(Ok(true)) => Ok(()),
        Ok(Err(error)) => Err(error),
        _ => Err(Error::new(ErrorKind::Cancelled, "cancelled")),
    }
}

pub(super) fn would_end(jobs: &[String], restart: Restart) -> Error {
    let or = if restart == Restart::Never { "" } else { "; `--no-restart` applies what needs no restart" };
    conflict(
        format!("this would end {}: {}", count(jobs.len(), "running job"), quoted(jobs)),
        &format!("wait for the work to end, or allow it with `--interrupt-jobs`{or}"),
    )
}

impl Cluster {
    pub(super) fn made_by(&self, owner: &str) -> Error {
        let hint = "allow it with `--adopt`; for a cluster of your own, choose another `--cluster-name`";
        conflict(format!("cluster `{}` was made by `{owner}`", self.name()), hint)
    }

    pub(super) fn too_new(&self) -> Error {
        conflict(format!("cluster `{}` was last changed by a newer raylift", self.name()), "upgrade raylift")
    }

    /// The variables and secrets that the file uses.
    pub(super) fn references(&self) -> impl Iterator<Item = String> {
        let variables = self.variables.iter().map(|name| format!("the variable `{name}`"));
        variables.chain(self.secret_names().into_iter().map(|name| format!("the secret `{name}`")))
    }

    /// The commands of the jobs that a change would end, or why they are not known.
    pub(super) fn job_lines(&self, jobs: Result<Vec<String>, String>) -> Vec<String> {
        let show = |job: &String| {
            let job = if job.trim().is_empty() { "an interactive driver" } else { job.trim() };
            shorten(&self.launcher.clean(job).replace('\n', " "), 100)
        };
        jobs.map_or_else(|why| vec![format!("any that may be running ({why})")], |jobs| jobs.iter().map(show).collect())
    }
}

impl Run {
    /// The same for every user of one file.
    pub(super) fn digest(&self) -> String {
        let roles = self
            .desired
            .workers
            .iter()
            .chain([&self.desired.head])
            .map(|role| json!([role.node_type, role.min, role.max, role.stamps]));
        digest(&json!([roles.collect::<Vec<_>>(), self.desired.max_workers]))
    }

    /// Refuses a plan that would do harm for which no flag gave leave.
    fn check(&self, plan: &Plan, view: &View) -> Result<()> {
        let (name, options) = (self.cluster.name(), &self.options);
        if let Some(step) = plan.steps.iter().find(|step| step.action == Action::Refuse) {
            let moved = step.id.as_ref().and_then(|id| view.node(id)).filter(|(node, _)| node.head && node.misplaced);
            return Err(match moved {
                Some((node, found)) => conflict(
                    format!(
                        "cluster `{name}` is running with its head at `{}` ({}), but the file now puts it elsewhere",
                        node.id, found.site.spec.location
                    ),
                    "take it down first; a second cluster, on other machines, needs another `--cluster-name`",
                ),
                None => conflict(
                    format!("node `{}`: {}", step.name, step.reason),
                    "run `up` without `--no-restart`, or undo the edit",
                ),
            });
        }
        let newer_tags = view.machines.values().any(|found| tags::is_newer(&found.machine.tags));
        let applied = view.head_files.applied.as_ref();
        if self.is_up() && (newer_tags || applied.is_some_and(|applied| applied.is_newer_format())) {
            return Err(self.cluster.too_new());
        }
        if let Some(owner) = view.owner.as_ref().filter(|_| !options.adopt) {
            return Err(self.cluster.made_by(owner));
        }
        // The file is as this computer last applied it, so all that it would do is undo a colleague's work.
        if let Some(applied) =
            applied.filter(|applied| self.is_up() && !options.overwrite && applied.digest != self.digest())
        {
            let record = self.cluster.launcher.store.record(name.as_str())?;
            if record
                .is_some_and(|record| record.generation < applied.generation && record.applied_digest == self.digest())
            {
                let by = shorten(&self.cluster.launcher.clean(&applied.by), 100);
                return Err(conflict(
                    format!("{by} has changed cluster `{name}` since you applied this file"),
                    "get their file, or undo their change with `--overwrite`",
                ));
            }
        }
        Ok(())
    }

    async fn interrupted_jobs(&self, steps: &[&Step], view: &View) -> Vec<String> {
        if !self.desired.expects_ray || !steps.iter().any(|step| step.interrupts) {
            return Vec::new();
        }
        let jobs = match (&view.gcs, &view.observed.ray_trouble) {
            (Some(gcs), _) => gcs.jobs().await.map(|jobs| jobs.running).map_err(|error| error.message.clone()),
            (None, Some(trouble)) => Err(trouble.clone()),
            (None, None) => Ok(Vec::new()),
        };
        self.cluster.job_lines(jobs)
    }

    fn sends(&self) -> Vec<String> {
        let cluster = &self.cluster;
        let scan = self.scan();
        let paths = scan.mounts.iter().zip(cluster.config().file_mounts.values()).map(|(mount, typed)| {
            match cluster.is_hosted() {
                true => format!("`{typed}`"),
                false => format!("`{}`", mount.source.display()),
            }
        });
        cluster
            .references()
            .chain(paths)
            .chain(cluster.sent_to_controller())
            .filter(|_| self.is_up() && !cluster.is_local())
            .collect()
    }

    fn estimate(&self, plan: &Plan, view: &View) -> Option<Estimate> {
        let prices = Some(&self.cluster.config().raylift.prices).filter(|prices| !prices.is_empty() && self.is_up())?;
        let hourly = cost::planned(prices, &view.observed, plan);
        let scales = self.cluster.autoscaler() != Autoscaler::Off;
        Some(Estimate { hourly, most: if scales { cost::most(prices, &self.desired).max(hourly) } else { hourly } })
    }

    fn warn_of_accelerators(&self) {
        let (cluster, desired) = (&self.cluster, &self.desired);
        let options = &cluster.config().raylift;
        let billed = cluster.site.manifest().billed || !options.prices.is_empty();
        let has_one = |role: &&Role| {
            role.offer
                .computers
                .iter()
                .any(|computer| ACCELERATORS.iter().any(|name| computer.get(*name).is_some_and(|count| *count > 0.0)))
        };
        let roles = desired.workers.iter().filter(|role| role.max > 0).chain([&desired.head]).filter(has_one);
        let types: BTreeSet<_> = roles.map(|role| &role.node_type).collect();
        if self.is_up() && billed && options.autostop.is_none() && !self.options.one_job && !types.is_empty() {
            let message =
                format!("the cluster has accelerators ({}), and nothing ends it if it is forgotten", quoted(types));
            cluster.launcher.warn(message, Some("add `raylift: {autostop: {action: delete, idle_minutes: 30}}`"));
        }
    }

    fn warn_of_a_lost_head(&self, plan: &Plan, view: &View) {
        let Some((head, _)) =
            view.head().filter(|(head, _)| self.desired.expects_ray && !head.applied.start.is_empty())
        else {
            return;
        };
        let lost = match plan.steps.iter().find(|step| step.head && !step.interrupts).map(|step| step.action) {
            Some(Action::Replace) if head.state == MachineState::Failed => "jobs, actors, objects and files",
            Some(Action::Update(work)) if work.start && head.ray == Presence::Missing => "jobs, actors and objects",
            _ => return,
        };
        self.cluster.launcher.warn(format!("Ray has ended on the head, and its {lost} are lost"), None);
    }

    async fn ask(&self, question: String) -> Result<()> {
        ask(self.options.confirm.as_ref(), question).await
    }
}

impl Approval {
    /// Shows the plan and asks, the first time and whenever a later plan would disrupt a node in a
    /// way that was not agreed. `open` are the steps that are about to start.
    pub(super) async fn require(&mut self, run: &Run, plan: &Plan, open: &[&Step], view: &View) -> Result<()> {
        let (cluster, options) = (&run.cluster, &run.options);
        let own = |id: &String| lock(&run.memory).created.contains(id);
        let disruptive: HashSet<_> = open
            .iter()
            .filter(|step| disrupts(step))
            .filter_map(|step| Some((step.verb(), step.id.clone().filter(|id| !own(id))?)))
            .collect();
        let unasked = self.agreed.as_ref().is_none_or(|agreed| run.is_up() && !disruptive.is_subset(agreed));
        // A job may have started while the user thought, or while the lock was awaited.
        let jobs = if unasked || (run.is_up() && !disruptive.is_empty()) {
            run.interrupted_jobs(open, view).await
        } else {
            Vec::new()
        };
        if unasked {
            let (name, provider) = (cluster.name().to_string(), cluster.provider().to_owned());
            cluster.launcher.emit(Event::Plan(Proposal {
                cluster: name,
                provider,
                new: !view.observed.nodes.iter().any(|node| node.counts()),
                plan: plan.lines(),
                interrupted_jobs: jobs.clone(),
                sends: run.sends(),
                cost: run.estimate(plan, view),
            }));
            run.warn_of_accelerators();
            run.warn_of_a_lost_head(plan, view);
            run.tell_of_usage_reports(plan);
        }
        let mut checked = run.check(plan, view);
        if run.is_up() {
            checked = checked.and_then(|()| cluster.check_secrets()).and_then(|()| cluster.check_controller(view));
            checked = checked.and_then(|()| cluster.claim(view, &plan.steps, true).map(drop));
            // Before anything is changed, so Ray's own autoscaler keeps a cluster that raylift cannot.
            if let (Ok(()), Some(gcs), false) =
                (&checked, &view.gcs, open.iter().any(|step| step.head && step.interrupts))
            {
                checked = gcs.check_version().await.or_else(|error| if error.may_pass() { Ok(()) } else { Err(error) });
            }
        }
        if options.dry_run && !plan.steps.iter().any(|step| step.action == Action::Refuse) {
            cluster.launcher.tolerate(checked);
            return Ok(());
        }
        checked?;
        if run.is_up() && !jobs.is_empty() && !options.interrupt_jobs && options.restart != Restart::Only {
            return Err(would_end(&jobs, options.restart));
        }
        if !unasked {
            return Ok(());
        }
        run.ask(match run.desired.goal {
            Goal::Up { .. } | Goal::Keep => "Apply this plan?".to_owned(),
            Goal::Shrink { .. } => format!("Remove these workers of cluster `{}`?", cluster.name()),
            Goal::Stop => format!("Stop cluster `{}`?", cluster.name()),
            Goal::Down => format!("Remove cluster `{}`?", cluster.name()),
        })
        .await?;
        if open.iter().any(|step| step.head && step.action == Action::Replace && step.interrupts) {
            run.ask("Replace the head? Everything on it is lost.".into()).await?;
        }
        self.agreed.get_or_insert_default().extend(disruptive);
        Ok(())
    }
}
