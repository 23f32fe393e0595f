//! What must be allowed before a plan is carried out.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use raylift_core::api::{Error, Estimate, Event, Proposal, Question, QuestionKind, Result};
use raylift_core::config::controller::Autoscaler;
use raylift_core::cost;
use raylift_core::hash::digest;
use raylift_core::plan::{
    Action, Goal, Line, MachineState, NodeRole, Plan, Presence, Restart, Step, Work,
};
use raylift_core::scale::ACCELERATORS;
use raylift_core::tags;
use raylift_core::text::{quoted, shorten};
use raylift_remote::node::transfer::Transfer;
use raylift_sys::lock;
use serde_json::json;

use super::Reconciliation;
use super::bundle::{check_controller, sent_to_controller};
use crate::cluster::messages::{made_by, too_new, work_lines, would_end};
use crate::confirm::ask;
use crate::machines::activity::commands_on;
use crate::machines::observe::{LocatedMachine, View};
use crate::machines::usage::reserve_quota;
use crate::python::index_variables;
use raylift_core::config::environment::EnvironmentUse;

/// What the user has agreed to in this run.
#[derive(Default)]
pub(crate) struct Approval {
    /// Each disruptive step, as its verb and its machine. None before the first question.
    agreed: Option<BTreeSet<String>>,
    /// It has been checked, under the lock, that the plan undoes nobody's work.
    has_checked_colleagues: bool,
}

fn disrupts(step: &Step) -> bool {
    step.interrupts || matches!(step.action, Action::Replace | Action::Terminate)
}

/// Whether it ends all processes of a node, and not only its Ray.
fn ends_commands(step: &Step) -> bool {
    matches!(
        step.action,
        Action::Replace
            | Action::Terminate
            | Action::Suspend
            | Action::Update(Work {
                container: true,
                first: false,
                ..
            })
    )
}

fn check_machines_accept_config(view: &View) -> Result<()> {
    let conflict = view.observed.nodes.iter().find_map(|node| {
        let error = view.machines.get(&node.id)?.machine.launch_error.clone()?;
        Some(error.context(format!("node `{}`", node.name)))
    });
    conflict.map_or(Ok(()), Err)
}

impl Reconciliation {
    /// The same for every user of one file.
    pub(crate) fn digest(&self) -> String {
        let roles = self
            .desired
            .workers
            .iter()
            .chain([&self.desired.head])
            .map(|role| json!([role.node_type, role.min, role.max, role.digests]));
        digest(&json!([
            roles.collect::<Vec<_>>(),
            self.desired.max_workers
        ]))
    }

    /// Refuses a destructive plan unless a flag allows it.
    fn check(&self, plan: &Plan, view: &View) -> Result<()> {
        let (name, options) = (self.cluster.name(), &self.options);
        if let Some(step) = plan.steps.iter().find(|step| step.action == Action::Refuse) {
            let moved = step
                .id
                .as_ref()
                .and_then(|id| view.node(id))
                .filter(|(node, _)| node.head && node.misplaced);
            return Err(match moved {
                Some((node, found)) => Error::conflict(
                    format!(
                        "cluster `{name}` is running with its head at `{}` ({}), but the file now puts it elsewhere",
                        node.id, found.location.spec.location
                    ),
                    "take it down first; a second cluster, on other machines, needs another `--cluster-name`",
                ),
                None => Error::conflict(
                    format!("node `{}`: {}", step.name, step.reason),
                    "run `up` without `--no-restart`, or undo the edit",
                ),
            });
        }
        let newer_tags = view
            .machines
            .values()
            .any(|found| tags::is_newer(&found.machine.tags));
        let applied = view.head_files.applied.as_ref();
        if self.is_up() && (newer_tags || applied.is_some_and(|applied| applied.is_newer_format()))
        {
            return Err(too_new(self.cluster.name()));
        }
        if let Some(owner) = view.owner.as_ref().filter(|_| !options.adopt) {
            return Err(made_by(self.cluster.name(), owner));
        }
        let ends_head = matches!(self.desired.goal, Goal::Down | Goal::Stop);
        if ends_head && !options.adopt && !self.cluster.opened.is_controller {
            let made_for = view
                .head()
                .and_then(|(_, head)| head.machine.tag(tags::RUN));
            self.cluster.check_is_of_no_foreign_run(made_for)?;
        }
        Ok(())
    }

    async fn interrupted_jobs(&self, steps: &[&Step], view: &View) -> Vec<String> {
        let ends_jobs = self.desired.expects_ray && steps.iter().any(|step| step.interrupts);
        let jobs = async {
            if ends_jobs {
                view.running_jobs().await
            } else {
                Ok(Vec::new())
            }
        };
        let ending = steps
            .iter()
            .filter(|step| ends_commands(step) && !self.cluster.opened.is_controller);
        let machines: Vec<_> = ending
            .filter_map(|step| Some(view.node(step.id.as_ref()?)?.1))
            .collect();
        let (jobs, commands) = tokio::join!(jobs, async { commands_on(machines).await.running });
        work_lines(&self.cluster.reporter, jobs, commands)
    }

    /// Finds the files that the plan would save, move to the trash or keep. A node that cannot be
    /// asked now tells of them when it gets its files.
    async fn preview_files(&self, steps: &[&Step], view: &View) {
        let (scan, mut shells) = (self.scan(), Vec::new());
        for step in steps
            .iter()
            .filter(|step| matches!(step.action, Action::Update(Work { files: true, .. })))
        {
            let found = step
                .id
                .as_ref()
                .and_then(|id| view.node(id))
                .filter(|_| !scan.mounts.is_empty());
            let hosts = found
                .into_iter()
                .flat_map(|(_, found)| found.named_shells(&step.name));
            shells.extend(hosts.map(|(_, shell)| (step.name.clone(), shell)));
        }
        let scan = &scan;
        let previews = shells.into_iter().map(|(node, shell)| async move {
            for mount in &scan.mounts {
                let transfer = Transfer::new(&shell, self.cluster.config());
                let Ok(changes) = transfer.preview(mount, self.upload_options()).await else {
                    return;
                };
                lock(&self.file_changes)
                    .entry(node.clone())
                    .or_default()
                    .extend(changes);
            }
        });
        join_all(previews).await;
    }

    /// Where the cluster's machines are, and who launched it.
    fn locations_and_launcher(&self, view: &View) -> (String, Option<String>) {
        let locations: BTreeSet<_> = view
            .machines
            .values()
            .map(|found| found.location.spec.location.as_str())
            .collect();
        let creator = view
            .machines
            .values()
            .find_map(|found| found.machine.tag(tags::CREATOR));
        let launched_by = match (
            view.head_files
                .applied
                .as_ref()
                .and_then(|applied| applied.first_launcher()),
            creator,
        ) {
            (Some(user), Some(creator)) if !user.starts_with(creator) => {
                Some(format!("{user} as {creator}"))
            }
            (None, None) if view.machines.values().any(LocatedMachine::is_from_ray) => {
                Some("`ray up`".to_owned())
            }
            (user, creator) => user.or(creator).map(str::to_owned),
        };
        let clean = |text: &str| shorten(&self.cluster.reporter.clean(text), 2000);
        (
            clean(&Vec::from_iter(locations).join("; ")),
            launched_by.as_deref().map(clean),
        )
    }

    fn sends(&self, view: &View) -> Vec<String> {
        let cluster = &self.cluster;
        let for_uv = index_variables(&cluster.env)
            .into_iter()
            .filter(|_| cluster.environment_use() != EnvironmentUse::Never);
        let for_uv = for_uv.map(|(name, _)| format!("the variable `{name}`"));
        let scan = self.scan();
        let paths = scan
            .mounts
            .iter()
            .zip(cluster.config().file_mounts.values())
            .map(|(mount, typed)| match cluster.is_hosted() {
                true => format!("`{typed}`"),
                false => format!("`{}`", mount.source.display()),
            });
        cluster
            .references()
            .chain(paths)
            .chain(for_uv)
            .chain(sent_to_controller(cluster, &view.head_files.controller))
            .filter(|_| self.is_up() && !cluster.is_local())
            .collect()
    }

    fn estimate(&self, plan: &Plan, view: &View) -> Option<Estimate> {
        let prices = self.is_up().then(|| self.cluster.prices())?;
        let hourly = cost::planned(&prices, &view.observed, plan)?;
        let scales = self.cluster.autoscaler() != Autoscaler::Off;
        Some(Estimate {
            hourly,
            most: if scales {
                cost::most(&prices, &self.desired)?.max(hourly)
            } else {
                hourly
            },
            priced_at: prices.quoted_at,
        })
    }

    fn warn_of_accelerators(&self) {
        let (cluster, desired) = (&self.cluster, &self.desired);
        let options = &cluster.config().raylift;
        let has_one = |role: &&NodeRole| {
            role.offer.hosts.iter().any(|computer| {
                ACCELERATORS
                    .iter()
                    .any(|name| computer.get(*name).is_some_and(|count| *count > 0.0))
            })
        };
        let roles = desired
            .workers
            .iter()
            .filter(|role| role.max > 0)
            .chain([&desired.head])
            .filter(has_one);
        let types: BTreeSet<_> = roles.map(|role| &role.node_type).collect();
        if self.is_up()
            && cluster.is_billed()
            && options.autostop.is_none()
            && !self.options.one_job
            && !types.is_empty()
        {
            let message = format!(
                "the cluster has accelerators ({}), and nothing ends it if it is forgotten",
                quoted(types)
            );
            cluster.reporter.warn(
                message,
                Some("add `raylift: {autostop: {action: delete, idle_minutes: 30}}`"),
            );
        }
    }

    fn warn_of_a_lost_head(&self, plan: &Plan, view: &View) {
        let Some((head, _)) = view
            .head()
            .filter(|(head, _)| self.desired.expects_ray && !head.applied.start.is_empty())
        else {
            return;
        };
        let lost = match plan
            .steps
            .iter()
            .find(|step| step.head && !step.interrupts)
            .map(|step| step.action)
        {
            Some(Action::Replace) if head.state == MachineState::Failed => {
                "jobs, actors, objects and files"
            }
            Some(Action::Update(work)) if work.start && head.ray == Presence::Missing => {
                "jobs, actors and objects"
            }
            _ => return,
        };
        self.cluster.reporter.warn(
            format!("Ray has ended on the head, and its {lost} are lost"),
            None,
        );
    }

    async fn ask(
        &self,
        kind: QuestionKind,
        text: &str,
        changes: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        ask(self.confirm.as_ref(), Question::new(kind, text, changes)).await
    }
}

impl Approval {
    /// Shows the plan and asks, the first time and whenever a later plan would disrupt a node in a
    /// way that was not agreed. `open` are the steps that are about to start.
    pub(crate) async fn require(
        &mut self,
        run: &Reconciliation,
        plan: &Plan,
        open: &[&Step],
        view: &View,
        is_locked: bool,
    ) -> Result<()> {
        let (cluster, options) = (&run.cluster, &run.options);
        // A machine that this run has made has nothing to lose. One that it has powered on has its disk.
        let is_own = |step: &Step, id: &String| {
            let pending = lock(&run.pending);
            pending.created.contains(id) && !(ends_commands(step) && pending.resumed.contains(id))
        };
        let change = |step: &Step| {
            let id = step
                .id
                .as_ref()
                .filter(|id| disrupts(step) && !is_own(step, id))?;
            Some(format!("{} {id}", step.verb()))
        };
        let disruptive: BTreeSet<_> = open.iter().filter_map(|step| change(step)).collect();
        let unasked = self
            .agreed
            .as_ref()
            .is_none_or(|agreed| run.is_up() && !disruptive.is_subset(agreed));
        // A job may have started while the user thought, or while the lock was awaited.
        let jobs = if unasked || (run.is_up() && !disruptive.is_empty()) {
            run.interrupted_jobs(open, view).await
        } else {
            Vec::new()
        };
        if unasked {
            if self.agreed.is_none() {
                run.preview_files(open, view).await;
            }
            let (name, provider) = (cluster.name().to_string(), cluster.provider().to_owned());
            let (location, launched_by) = (!disruptive.is_empty() || run.removes())
                .then(|| run.locations_and_launcher(view))
                .unzip();
            let unpriced = if run.is_up() {
                cluster.unpriced()
            } else {
                Vec::new()
            };
            cluster.reporter.emit(Event::Plan(Proposal {
                cluster: name,
                provider,
                new: !view.observed.nodes.iter().any(|node| node.counts()),
                plan: run.lines(plan),
                location,
                launched_by: launched_by.flatten(),
                interrupted_jobs: jobs.clone(),
                sends: run.sends(view),
                cost: run.estimate(plan, view),
                unpriced: unpriced.clone(),
            }));
            if let Some(why) = cluster.price_trouble().filter(|_| !unpriced.is_empty()) {
                cluster
                    .reporter
                    .note(format!("a price is not known: {why}"));
            }
            run.warn_of_accelerators();
            run.warn_of_a_lost_head(plan, view);
            run.tell_of_usage_reports(plan);
        }
        let mut checked = run.check(plan, view);
        if checked.is_ok()
            && run.is_up()
            && !std::mem::replace(&mut self.has_checked_colleagues, is_locked)
        {
            checked = run.check_colleagues(plan, view).await;
        }
        if run.is_up() {
            checked = checked
                .and_then(|()| cluster.check_secrets())
                .and_then(|()| cluster.check_max_cost())
                .and_then(|()| check_machines_accept_config(view))
                .and_then(|()| check_controller(cluster, view));
            checked =
                checked.and_then(|()| reserve_quota(cluster, view, &plan.steps, true).map(drop));
            // Before anything is changed, so Ray's own autoscaler keeps a cluster that raylift cannot.
            if let (Ok(()), Some(gcs), false) = (
                &checked,
                &view.gcs,
                open.iter().any(|step| step.head && step.interrupts),
            ) {
                checked = gcs.check_version().await.or_else(|error| {
                    if error.is_retryable() {
                        Ok(())
                    } else {
                        Err(error)
                    }
                });
            }
        }
        if options.dry_run && !plan.steps.iter().any(|step| step.action == Action::Refuse) {
            cluster.reporter.tolerate(checked);
            return Ok(());
        }
        checked?;
        if run.is_up()
            && !jobs.is_empty()
            && !options.interrupt_jobs
            && options.restart != Restart::Only
        {
            return Err(would_end(&jobs, options.restart));
        }
        if !unasked {
            return Ok(());
        }
        let (kind, text) = match run.desired.goal {
            Goal::Up { .. } | Goal::Autoscale => {
                (QuestionKind::Apply, "Apply this plan?".to_owned())
            }
            Goal::Shrink { .. } => (
                QuestionKind::Remove,
                format!("Remove these workers of cluster `{}`?", cluster.name()),
            ),
            Goal::Stop => (
                QuestionKind::Stop,
                format!("Stop cluster `{}`?", cluster.name()),
            ),
            Goal::Down => (
                QuestionKind::Remove,
                format!("Remove cluster `{}`?", cluster.name()),
            ),
        };
        // There is nothing to lose by a plain copy, so it is not even shown.
        let only_copies = run.is_up() && run.lines(plan).iter().all(Line::only_copies_files);
        if (!options.for_command && !only_copies) || !disruptive.is_empty() {
            run.ask(kind, &text, disruptive.clone()).await?;
        }
        let replaced_head = open
            .iter()
            .find(|step| step.head && step.action == Action::Replace);
        if let Some(replacement) = replaced_head.and_then(|step| change(step)) {
            run.ask(
                QuestionKind::ReplaceHead,
                "Replace the head? Everything on it is lost.",
                [replacement],
            )
            .await?;
        }
        self.agreed.get_or_insert_default().extend(disruptive);
        Ok(())
    }
}
