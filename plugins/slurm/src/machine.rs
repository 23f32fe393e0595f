//! A job as a machine.

use raylift_sdk::json::{items, text};
use raylift_sdk::{
    Access, Carried, Cluster, Computer, Endpoint, Machine, MachineState, Route, tag,
};
use serde_json::json;

use crate::job::{Job, Share};
use crate::site::{Site, quote};
use crate::{Slurm, prepare};

/// A worker is replaced a quarter of its time limit before its end, and at most this long before.
const MAX_NOTICE_SECONDS: u64 = 600;

/// Joins its input and output to the job's SSH server.
fn carrier(job: &Job, share: &Share) -> String {
    let relay = format!(
        "exec 3<>/dev/tcp/127.0.0.1/{} 4<&0 || exit; {{ cat <&4 >&3; kill $$; }} &>/dev/null & exec cat <&3",
        share.port
    );
    format!(
        "{}exec srun --jobid={} --nodelist={} --nodes=1 --ntasks=1 --overlap --job-name=raylift --chdir=/ --cpu-bind=none --mpi=none \
         --quiet --unbuffered bash -c {}",
        include_str!("environment.sh"),
        quote(&job.id),
        quote(&share.node),
        quote(&relay),
    )
}

fn computer(cluster: &Cluster<Slurm>, job: &Job, share: &Share) -> Computer {
    let mut resources = prepare::resources(Some(share.cpus), Some(share.memory_mib), share.gpus);
    let typed = items(&cluster.data["typed_resources"][job.tag(tag::NODE_TYPE)]);
    resources.retain(|name, _| !typed.iter().any(|it| it == name));
    let names = ["RAY_GCS_PORT", "RAY_DASHBOARD_PORT", "RAYLIFT_CLIENT_PORT"];
    let ports = names
        .iter()
        .zip(share.port + 1..)
        .map(|(name, port)| ((*name).to_owned(), port.to_string()));
    let is_head = job.is_head() && std::ptr::eq(share, &job.shares[0]);
    let access = Carried {
        gateway: Site::of(cluster).gateway.map(str::to_owned),
        command: carrier(job, share),
        user: text(&cluster.data["user"]).to_owned(),
        name: share.node.clone(),
        no_terminal: !share.has_terminals,
    };
    Computer {
        ip: Some(share.ip.clone()),
        access: access.into(),
        start_env: ports.filter(|_| is_head).collect(),
        resources: json!(resources).to_string(),
    }
}

pub(crate) fn of(cluster: &Cluster<Slurm>, job: &Job) -> Machine {
    let (mut tags, (state, reason)) = (job.tags.clone(), job.machine_state());
    tags.insert(tag::CLUSTER.into(), cluster.name.clone());
    let mut machine = Machine::new(&job.id, None, Access::None).with_tags(tags);
    machine.hosts.clear();
    let Some(first) = job
        .shares
        .first()
        .filter(|_| state == MachineState::Running)
    else {
        return machine.with_state(state, reason);
    };
    machine.hosts = job
        .shares
        .iter()
        .map(|share| computer(cluster, job, share))
        .collect();
    if let Some((left, limit)) = job
        .seconds_left
        .or(job.limit_seconds.map(|_| 0))
        .zip(job.limit_seconds)
    {
        let notice = MAX_NOTICE_SECONDS.min(limit / 4);
        machine.extra =
            json!({"time_limit": {"seconds_left": left, "notice_seconds": notice}}).to_string();
    }
    if job.is_head() {
        machine = machine.with_ports(first.port + 1, first.port + 2);
        machine.endpoints.push(Endpoint {
            name: "client".into(),
            route: Route::Port(first.port + 3),
        });
    }
    machine
}
