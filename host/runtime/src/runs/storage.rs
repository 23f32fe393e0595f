//! Choosing what keeps a job's results while the client is away.

use std::path::PathBuf;

use raylift_core::api::{Error, ErrorKind, Result, RunOptions};
use raylift_core::config::controller::Autoscaler;

use crate::backend::Backend;
use crate::cluster::Cluster;
use crate::results::Storage;

fn why_head_cannot_stop(cluster: &Cluster) -> Option<String> {
    let of_head = cluster
        .location
        .spec
        .prepared_data("head_cannot_stop")
        .as_str();
    let of_provider = cluster
        .check_can_suspend()
        .err()
        .map(|error| error.message.clone());
    of_provider.or(of_head.map(|why| cluster.reporter.clean(why)))
}

fn on_head(cluster: &Cluster, options: &RunOptions) -> Result<Storage> {
    let has_own_hosts = !cluster.location.capabilities.grants.ssh_hosts().is_empty();
    if has_own_hosts || !cluster.location.manifest().requests.gateways.is_empty() {
        return Ok(Storage::HostDisk);
    }
    Ok(match (&options.bucket, why_head_cannot_stop(cluster)) {
        (Some(url), _) => Storage::Bucket(url.clone()),
        _ if options.discard_results => Storage::Nowhere,
        (None, None) => Storage::StoppedHead,
        (None, Some(_)) if !cluster.is_billed() => Storage::RunningHead,
        (None, Some(why)) => {
            let message = format!(
                "nothing would keep the results if the job ended while this machine is off, since the head of `{}` cannot be stopped with its disk: {why}",
                cluster.name()
            );
            let hint = "name a bucket with `--bucket`, use a head that can be stopped, run it through a server, or accept the loss with `--discard-results`";
            return Err(Error::new(ErrorKind::Usage, message).hint(hint));
        }
    })
}

/// Whether a managed cluster stores its jobs and ends, once it is idle.
fn ends_by_itself(backend: &Backend) -> bool {
    matches!(backend, Backend::Managed(_)) && backend.spec().prepared_data("stores_jobs") == true
}

/// `results` is the place for them in the run's own directory. It fails for a run that this cluster cannot do.
pub(super) fn choose(backend: &Backend, options: &RunOptions, results: PathBuf) -> Result<Storage> {
    let cluster = match backend {
        Backend::Machines(cluster) if cluster.autoscaler() != Autoscaler::Off => cluster,
        Backend::Managed(cluster) if !options.download.is_empty() => {
            let message = format!(
                "`--download` does not work on `{}`, whose platform runs the nodes",
                cluster.provider()
            );
            return Err(Error::new(ErrorKind::Usage, message)
                .hint("have the job write its results to shared storage"));
        }
        _ if ends_by_itself(backend) => return Ok(Storage::Cluster),
        _ if options.detach && !backend.is_hosted() => {
            return backend
                .with_controller("`--detach`")
                .map(|_| Storage::Cluster);
        }
        _ => return Ok(Storage::Cluster),
    };
    match cluster.autoscaler() {
        Autoscaler::Head => on_head(cluster, options),
        _ => Ok(Storage::RunDirectory(results)),
    }
}

/// For the plan. None where nothing depends on the client being awake.
pub(super) fn describe(backend: &Backend, storage: &Storage) -> Option<String> {
    let then = match storage {
        _ if backend.is_hosted() || backend.is_local() => return None,
        _ if ends_by_itself(backend) => "the cluster removes itself once it is idle, and leaves the job's outcome and the end of its log".into(),
        Storage::RunDirectory(_) | Storage::Cluster => "the cluster keeps running until this machine is back".into(),
        Storage::Bucket(url) => format!("its results are stored in `{url}`, and the cluster is removed"),
        Storage::HostDisk => "its results stay in the home directory there, and the cluster is removed".into(),
        Storage::StoppedHead => "the workers are removed, and the head is stopped with the results on its disk; the next raylift command collects them and deletes the head".into(),
        Storage::RunningHead => "the workers are removed, and the head keeps the results until they are collected".into(),
        Storage::Nowhere => "the cluster is removed with its results".to_owned(),
    };
    Some(format!("if this machine is off when the job ends, {then}"))
}

/// For the plan: what the job may write that goes with its machines.
pub(super) fn unkept(backend: &Backend, options: &RunOptions) -> Option<String> {
    let Backend::Machines(cluster) = backend else {
        return None;
    };
    let has_storage = options.bucket.is_some() || options.checkpoints.is_some();
    let losses = [
        (
            options.download.is_empty(),
            "no file of the job's is kept, unless you name it with `--download`",
        ),
        (
            cluster.is_billed() && !has_storage && options.max_recoveries > 0,
            "checkpoints are lost with the head, unless you pass `--bucket` or `--checkpoints`",
        ),
    ];
    let losses: Vec<_> = losses
        .into_iter()
        .filter_map(|(is_so, text)| is_so.then_some(text))
        .collect();
    (!losses.is_empty()).then(|| losses.join("; "))
}
