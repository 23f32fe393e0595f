//! Errors and descriptions that both life cycles give.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::names::ClusterName;
use raylift_core::plan::Restart;
use raylift_core::text::{count, quoted, shorten};
use raylift_sys::Reporter;

const ADOPT: &str =
    "allow it with `--adopt`; for a cluster of your own, choose another `--cluster-name`";

pub(crate) fn made_by(name: &ClusterName, owner: &str) -> Error {
    Error::conflict(format!("cluster `{name}` was made by `{owner}`"), ADOPT)
}

pub(crate) fn made_elsewhere(name: &ClusterName) -> Error {
    Error::conflict(format!("cluster `{name}` was not made by raylift"), ADOPT)
}

pub(crate) fn too_new(name: &ClusterName) -> Error {
    Error::conflict(
        format!("cluster `{}` was last changed by a newer raylift", name),
        "upgrade raylift",
    )
}

pub(crate) fn not_adopted(name: &ClusterName) -> Error {
    let message = format!(
        "the platform has a cluster `{}` that this server did not make for you",
        name
    );
    Error::new(ErrorKind::Conflict, message)
        .hint("a server adopts nothing, so choose another `--cluster-name`")
}

pub(crate) fn not_for_run(name: &ClusterName) -> Error {
    let message = format!(
        "cluster `{}` exists, and `run` would remove it afterwards",
        name
    );
    Error::new(ErrorKind::Conflict, message).hint("use `job submit`, or another `--cluster-name`")
}

pub(crate) fn would_end(jobs: &[String], restart: Restart) -> Error {
    let or = if restart == Restart::Never {
        ""
    } else {
        "; `--no-restart` applies what needs no restart"
    };
    Error::conflict(
        format!(
            "this would end {}: {}",
            count(jobs.len(), "running job"),
            quoted(jobs)
        ),
        &format!("wait for the work to end, or allow it with `--interrupt-jobs`{or}"),
    )
}

/// The commands of the jobs that a change would end, or why they are not known.
pub(crate) fn job_lines(reporter: &Reporter, jobs: Result<Vec<String>, String>) -> Vec<String> {
    let show = |job: &String| {
        let job = if job.trim().is_empty() {
            "an interactive driver"
        } else {
            job.trim()
        };
        shorten(&reporter.clean(job).replace('\n', " "), 100)
    };
    jobs.map_or_else(
        |why| vec![format!("any that may be running ({why})")],
        |jobs| jobs.iter().map(show).collect(),
    )
}

/// Jobs and commands as the user is shown them. A command that is a Ray driver is in both lists.
pub(crate) fn work_lines(
    reporter: &Reporter,
    jobs: Result<Vec<String>, String>,
    commands: Vec<String>,
) -> Vec<String> {
    let mut lines = job_lines(reporter, jobs);
    let commands: Vec<_> = job_lines(reporter, Ok(commands))
        .into_iter()
        .filter(|line| !lines.contains(line))
        .collect();
    lines.extend(commands);
    lines
}
