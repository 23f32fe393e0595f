//! The `slurm` provider: each Ray node is a job.
//!
//! A job runs an SSH server of the user's own on its loopback address, which `srun --overlap` leads
//! to. So all that raylift starts is inside the job. What Slurm cannot hold, such as a job's tags,
//! is in a directory of the shared home.

mod config;
mod doctor;
mod job;
mod machine;
mod prepare;
mod site;
mod submit;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use raylift_sdk::managed::State;
use raylift_sdk::{
    Check, Cluster, Created, Discover, Doctor, Error, ErrorKind, Found, Host, Infrastructure,
    Machine, MachineState, Machines, Normalized, Prepared, Provider, Result, Step, Tags, Unit, tag,
};
use serde_json::{Value, json};

use crate::config::{Config, NodeConfig};
use crate::job::Job;
use crate::site::Site;

pub struct Slurm;

raylift_sdk::export!(Slurm: Machines, Discover, Infrastructure, Doctor);

impl Provider for Slurm {
    type Config = Config;
    type NodeConfig = NodeConfig;

    /// `prepare` replaces it with the name that is the same from every login node.
    fn location(cluster: &Cluster<Self>) -> String {
        let host = cluster.provider.login_host.as_deref();
        format!("Slurm on {}", host.unwrap_or("this machine"))
    }

    fn normalize(cluster: &Cluster<Self>) -> Normalized {
        config::normalize(cluster)
    }

    fn prepare(cluster: &Cluster<Self>, _read_only: bool) -> Result<Step<Prepared>> {
        prepare::prepare(cluster).map(Step::Done)
    }
}

impl Machines for Slurm {
    fn list(cluster: &Cluster<Self>, _head_only: bool) -> Result<Vec<Machine>> {
        let jobs = job::list(&Site::of(cluster))?;
        Ok(jobs.iter().map(|job| machine::of(cluster, job)).collect())
    }

    fn create(cluster: &Cluster<Self>, units: &[Unit<NodeConfig>]) -> Result<Step<Created>> {
        submit::create(cluster, units)
    }

    fn set_tags(cluster: &Cluster<Self>, id: &str, tags: &Tags) -> Result<Step<()>> {
        let site = Site::of(cluster);
        let is_listed = || Ok::<_, Error>(job::list(&site)?.iter().any(|job| job.id == id));
        // Slurm is asked only where the job's own files leave a doubt.
        if job::is_id(id)
            && (site.run("tag", &[id, &json!(tags).to_string()])?.trim() == "running"
                || is_listed()?)
        {
            return Ok(Step::Done(()));
        }
        Err(Error::new(ErrorKind::NotFound, format!("job {id} is gone")))
    }

    fn terminate(cluster: &Cluster<Self>, ids: &[String]) -> Result<Step<()>> {
        let site = Site::of(cluster);
        // Another job may have such an id by now.
        let jobs = job::list(&site)?;
        let own = jobs.iter().filter(|job| ids.contains(&job.id));
        job::cancel(&site, &Vec::from_iter(own)).map(Step::Done)
    }
}

impl Infrastructure for Slurm {
    fn is_current(_: &Cluster<Self>) -> Result<bool> {
        Ok(true)
    }

    fn clean_up(cluster: &Cluster<Self>) -> Result<Step<Vec<String>>> {
        let site = Site::of(cluster);
        if job::list(&site)?.is_empty() {
            site.run("clean", &[])?;
        }
        Ok(Step::Done(Vec::new()))
    }
}

impl Doctor for Slurm {
    fn checks(cluster: &Cluster<Self>) -> Result<Vec<Check>> {
        doctor::checks(cluster)
    }
}

impl Discover for Slurm {
    fn clusters(host: &dyn Host, provider: &Value) -> Result<Vec<Found>> {
        let login_host = provider["login_host"].as_str();
        let mut by_name = BTreeMap::<_, Vec<Job>>::new();
        for job in job::list(&Site::whole(host, login_host))? {
            if !job.has_ended() {
                by_name
                    .entry(job.tag(tag::CLUSTER).to_owned())
                    .or_default()
                    .push(job);
            }
        }
        let found = |(name, jobs): (String, Vec<Job>)| {
            let head = jobs.iter().find(|job| job.is_head());
            let (state, reason) =
                match head.map(|head| (head.machine_state(), head.tag(tag::STATUS))) {
                    Some(((MachineState::Running, _), tag::UP_TO_DATE)) => (State::Ready, None),
                    Some(((MachineState::Running | MachineState::Pending, _), _)) => {
                        (State::Starting, None)
                    }
                    Some(((MachineState::Queued, reason), _)) => (State::Queued, Some(reason)),
                    Some(((_, reason), _)) => (State::Failed, Some(reason)),
                    None => (State::Failed, Some("it has no head".into())),
                };
            Found {
                name,
                provider: login_host.map_or(json!({}), |host| json!({"login_host": host})),
                state,
                reason,
                tags: head.unwrap_or(&jobs[0]).tags.clone(),
                machines: Some(jobs.len()),
            }
        };
        Ok(by_name.into_iter().map(found).collect())
    }
}
