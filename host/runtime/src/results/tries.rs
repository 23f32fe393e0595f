//! Reading a job's tries from Ray, and submitting the next.

use raylift_core::api::{Error, ErrorCode, ErrorKind, Result};
use raylift_core::run::{Try, TryEnd};
use raylift_core::text::shorten;
use raylift_ray::jobs::{Job, Jobs};
use raylift_ray::submission::Submission;
use serde_json::json;

use super::Assignment;

pub(super) fn forgotten() -> Error {
    Error::new(
        ErrorKind::NotFound,
        "Ray has restarted on the head, and lost the job",
    )
    .with_code(ErrorCode::RayNotRunning)
}

/// Without asking whether a worker was lost.
pub(super) fn plain_end(job: &Job) -> Option<TryEnd> {
    Some(match job.status.as_str() {
        "SUCCEEDED" => TryEnd::Succeeded,
        "STOPPED" => TryEnd::Stopped,
        "FAILED" if job.has_lost_its_driver() => TryEnd::DriverLost,
        "FAILED" => TryEnd::Failed,
        _ => return None,
    })
}

async fn read_try(jobs: &Jobs, job: Job) -> Result<Try> {
    let end = match plain_end(&job) {
        Some(TryEnd::Failed) => Some(match jobs.lost_a_node(&job).await {
            Ok(true) => TryEnd::WorkerLost,
            Err(error) if error.is_retryable() => return Err(error),
            // A platform may keep its list of nodes from the user.
            Ok(false) | Err(_) => TryEnd::Failed,
        }),
        other => other,
    };
    Ok(as_try(job, end))
}

pub(super) fn as_try(job: Job, end: Option<TryEnd>) -> Try {
    let has_code =
        job.status == "SUCCEEDED" || (job.status == "FAILED" && job.driver_exit_code.is_some());
    let seconds = |ms: Option<u64>| ms.map(|ms| ms / 1000).filter(|time| *time > 0);
    Try {
        id: job.id.clone(),
        end,
        exit_code: has_code.then(|| job.exit_status()),
        message: job
            .message
            .as_deref()
            .map(|text| shorten(text.trim(), 4000)),
        started: seconds(job.start_time),
        ended: seconds(job.end_time),
        job: json!(job),
    }
}

/// Brings `tries` up to date. Those that have ended are not read again.
pub(crate) async fn read_tries(
    jobs: &Jobs,
    assignment: &Assignment,
    tries: &mut Vec<Try>,
) -> Result<()> {
    loop {
        let index = tries.iter().take_while(|it| it.end.is_some()).count();
        let Some(job) = jobs.find(&assignment.job_id(index)).await? else {
            return if index < tries.len() {
                Err(forgotten())
            } else {
                Ok(())
            };
        };
        let one = read_try(jobs, job).await?;
        tries.truncate(index);
        tries.push(one);
        if tries[index].end.is_none() {
            return Ok(());
        }
    }
}

/// Also submits the next try where one is due. `submission` has the packages, and is read only then.
pub(crate) async fn advance(
    jobs: &Jobs,
    assignment: &Assignment,
    submission: impl Fn() -> Result<Submission>,
    tries: &mut Vec<Try>,
) -> Result<()> {
    read_tries(jobs, assignment, tries).await?;
    while assignment.budget().allows_another(tries) {
        let (failed, next) = (
            assignment.job_id(tries.len() - 1),
            assignment.job_id(tries.len()),
        );
        // A Ray that has restarted since would take the job, and the tries would no longer add up.
        jobs.find(&failed).await?.ok_or_else(forgotten)?;
        jobs.submit_as(&submission()?, &next).await?;
        jobs.reporter.note(format!(
            "job `{failed}` has failed, and is tried again as `{next}`"
        ));
        read_tries(jobs, assignment, tries).await?;
    }
    Ok(())
}
