//! Submitting jobs. Slurm keeps no name unique, and an `sbatch` that fails may still have made its job.

use std::collections::BTreeMap;

use raylift_sdk::{Cluster, Created, Error, ErrorKind, Result, Step, Unit, tag};
use serde_json::json;

use crate::Slurm;
use crate::config::NodeConfig;
use crate::job::{self, Job};
use crate::site::{Site, failure, quote};

/// They share one command line.
const JOBS_AT_ONCE: usize = 20;
const WAITS_FOR_THE_HEAD: u64 = 10;
/// Only the scheduler says that a job can never start.
const WAITS_FOR_THE_SCHEDULER: u64 = 8;
/// By then Slurm lists a job that it has accepted without answering.
const SETTLES_WITHIN_MS: u32 = 2000;

type Node = Unit<NodeConfig>;

fn script() -> String {
    include_str!("job.sh").replace(
        "\nSTART_HOOK\n",
        concat!("\n", include_str!("raylift_slurm.py")),
    )
}

fn named<'a>(jobs: &'a [Job], unit: &Node) -> Option<&'a Job> {
    let is_it = |job: &&Job| job.tag(tag::NAME) == unit.name;
    jobs.iter()
        .filter(is_it)
        .find(|job| job.is_live() || job.obstacle().is_some())
}

fn arguments(unit: &Node, head: Option<&Job>) -> String {
    let mut tags = unit.tags.clone();
    tags.insert(tag::NAME.into(), unit.name.clone());
    let kind = if unit.head { "head" } else { "worker" };
    let mut words = vec![unit.key.clone(), json!(tags).to_string(), kind.into()];
    // A worker that ran first would use up its time, and might keep the head from starting.
    let awaited = head.filter(|head| head.must_wait() && !unit.head);
    words.extend(awaited.map(|head| format!("--dependency=after:{}", head.id)));
    words.extend(unit.node_config.arguments());
    words.push(format!("--job-name={}", unit.name));
    Vec::from_iter(words.iter().map(|word| quote(word))).join(" ")
}

pub(crate) fn create(cluster: &Cluster<Slurm>, units: &[Node]) -> Result<Step<Created>> {
    let (site, mut state) = (
        Site::of(cluster),
        cluster.resume.clone().unwrap_or(json!({})),
    );
    let mut jobs = job::list(&site)?;
    let mut open: Vec<_> = units.iter().collect();
    open.retain(|unit| named(&jobs, unit).is_none() && state["outcomes"][&unit.name].is_null());
    open.sort_by_key(|unit| !unit.head);

    // The head should be first in the queue, and another call may be submitting it.
    let head = jobs.iter().find(|job| job.is_head() && job.is_live());
    let waits = state["waits"].as_u64().unwrap_or_default();
    if head.is_none() && open.first().is_some_and(|unit| !unit.head) && waits < WAITS_FOR_THE_HEAD {
        state["waits"] = (waits + 1).into();
        return Ok(Step::pending(
            "waiting for the head's job",
            50 * (waits as u32 + 1),
            state,
        ));
    }

    let count = if open.first().is_some_and(|unit| unit.head) {
        1
    } else {
        JOBS_AT_ONCE
    };
    let (now, later) = open.split_at(open.len().min(count));
    if !now.is_empty() {
        let attempt = if state["has_waited"] == true {
            "again"
        } else {
            "first"
        };
        let mut args = vec![site.public_key.to_owned(), script(), attempt.into()];
        args.extend(now.iter().map(|unit| arguments(unit, head)));
        let printed = site.run("submit", &Vec::from_iter(args.iter().map(String::as_str)))?;
        let mut is_in_doubt = false;
        for (unit, line) in now.iter().zip(printed.lines().chain(std::iter::repeat(""))) {
            let error = failure(&line.trim_start_matches("refused ").replace('\t', "\n"));
            match line.strip_prefix("submitted ") {
                _ if line == "tried" => is_in_doubt = true,
                Some(id) if job::is_id(id) => state["outcomes"][&unit.name] = line.into(),
                None if error.kind != ErrorKind::Transient => {
                    state["outcomes"][&unit.name] = line.into()
                }
                _ => return Err(error),
            }
        }
        if is_in_doubt {
            state["has_waited"] = true.into();
            let message = "checking whether an earlier `sbatch` has made its job";
            return Ok(Step::pending(message, SETTLES_WITHIN_MS, state));
        } else if !later.is_empty() {
            state["waits"] = WAITS_FOR_THE_HEAD.into();
            return Ok(Step::pending("submitting jobs", 0, state));
        }
        jobs = job::list(&site)?;
    }

    let looks = state["looks"].as_u64().unwrap_or_default();
    let is_unseen = |unit: &Node| named(&jobs, unit).is_some_and(Job::is_unseen);
    if units.iter().any(is_unseen) && looks < WAITS_FOR_THE_SCHEDULER {
        state["looks"] = (looks + 1).into();
        return Ok(Step::pending(
            "waiting for Slurm's scheduler",
            100 * (looks as u32 + 1),
            state,
        ));
    }
    let hopeless: BTreeMap<_, _> = (units.iter())
        .filter_map(|unit| {
            Some((
                &unit.name,
                named(&jobs, unit).filter(|job| job.obstacle().is_some())?,
            ))
        })
        .collect();
    job::cancel(&site, &Vec::from_iter(hopeless.values().copied()))?;
    let result = |unit: &Node| {
        let line = state["outcomes"][&unit.name].as_str().unwrap_or_default();
        match (named(&jobs, unit), line.strip_prefix("submitted ")) {
            (Some(job), _) => job.obstacle().map_or(Ok(job.id.clone()), |why| {
                Err(Error::new(ErrorKind::InvalidConfig, why))
            }),
            (None, Some(id)) => Ok(id.to_owned()),
            (None, None) => Err(failure(
                &line.trim_start_matches("refused ").replace('\t', "\n"),
            )),
        }
    };
    Ok(Step::Done(units.iter().map(result).collect()))
}
