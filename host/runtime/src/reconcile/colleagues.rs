//! Refusing to undo what someone else has applied to the cluster.

use raylift_core::api::{Error, Result};
use raylift_core::digests::StepDigests;
use raylift_core::plan::{Action, Plan, Step};
use raylift_core::text::shorten;

use super::Reconciliation;
use crate::machines::head::AppliedConfig;
use crate::machines::observe::View;
use crate::machines::uploads::{check_files_are_current, has_files, last_applied};

impl Reconciliation {
    /// Whether a step replaces something that an earlier `up` has finished.
    fn undoes(&self, step: &Step, view: &View) -> bool {
        let Some((node, _)) = step.id.as_ref().and_then(|id| view.node(id)) else {
            return false;
        };
        // After an `rsync-up`, the tag for the files is outdated.
        let has_files = has_files(&self.cluster, view, &self.scan().digest);
        let parts = |digests: &StepDigests| {
            let files = if has_files {
                String::new()
            } else {
                digests.files.clone()
            };
            StepDigests {
                files,
                ..digests.clone()
            }
            .to_tags()
            .into_values()
        };
        let mut pairs = parts(&node.applied).zip(parts(&self.role(step).digests));
        let is_finished = !node.applied.start.is_empty();
        is_finished
            && (step.action == Action::Terminate
                || pairs.any(|(had, wanted)| !had.is_empty() && had != wanted))
    }

    /// Fails where the plan would undo what was applied from another machine, unless `--overwrite` allows that.
    pub(crate) async fn check_colleagues(&self, plan: &Plan, view: &View) -> Result<()> {
        let (cluster, name) = (&self.cluster, self.cluster.name());
        let adopts = self.options.adopt && view.owner.is_some();
        let Some(applied) = view
            .head_files
            .applied
            .as_ref()
            .filter(|_| !self.options.overwrite && !adopts)
        else {
            return Ok(());
        };
        let refuse = |applied: &AppliedConfig, what: &str| -> Error {
            let by = shorten(&cluster.reporter.clean(&applied.by), 100);
            Error::conflict(
                format!("{by} has {what}"),
                "get their file, or undo their change with `--overwrite`",
            )
        };
        match last_applied(cluster)? {
            _ if applied.digest == self.digest() => {}
            // The file is as this machine last applied it, so all that it would do is undo their work.
            Some((digest, generation))
                if digest == self.digest() && generation < applied.generation =>
            {
                return Err(refuse(
                    applied,
                    &format!("changed cluster `{name}` since you applied this file"),
                ));
            }
            None if plan.steps.iter().any(|step| self.undoes(step, view)) => {
                let what = format!(
                    "applied other files or settings to cluster `{name}`, and you have applied none from this machine"
                );
                return Err(refuse(applied, &what));
            }
            _ => {}
        }
        check_files_are_current(cluster, view, &self.scan()).await
    }
}
