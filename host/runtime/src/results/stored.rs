//! The outcome of a job whose managed cluster has ended by itself.

use raylift_core::api::Result;
use raylift_core::run::{Interruption, Outcome};
use raylift_ray::jobs::Job;
use raylift_sys::unix_time;
use serde::Deserialize;

use super::Assignment;
use super::tries::{as_try, plain_end};
use crate::cluster::ManagedCluster;

/// None where the cluster has stored nothing of this run's.
pub(crate) async fn read_stored(
    cluster: &ManagedCluster,
    assignment: &Assignment,
) -> Result<Option<Outcome>> {
    let Some(mut stored) = cluster.location.provider.guest.stored_jobs().await? else {
        return Ok(None);
    };
    let mut outcome = Outcome {
        time: unix_time(),
        ..Outcome::default()
    };
    loop {
        let id = assignment.job_id(outcome.tries.len());
        let Some(found) = stored
            .jobs
            .iter_mut()
            .find(|job| job.details["submission_id"] == id)
        else {
            break;
        };
        let Ok(mut job) = Job::deserialize(&found.details) else {
            break;
        };
        job.id.clone_from(&id);
        let end = plain_end(&job);
        outcome.tries.push(as_try(job, end));
        outcome
            .logs
            .insert(id.clone(), std::mem::take(&mut found.log));
        outcome.log_offsets.insert(id, found.log_offset);
    }
    if !assignment.budget().is_settled(&outcome.tries) {
        outcome.interruption = Some(match stored.at_limit {
            true => Interruption::Autostop(stored.reason),
            false => Interruption::Lost(format!(
                "its cluster removed itself, since {}",
                stored.reason
            )),
        });
    }
    Ok((!outcome.tries.is_empty()).then_some(outcome))
}
