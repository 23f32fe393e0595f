//! `job download`, and `--download` for the commands that wait for a job.

use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;
use raylift_core::text::{count, quoted};
use raylift_ray::jobs::Job;
use raylift_runtime::{ClusterService, JobDownload, JobDownloaded, NodeAccess};

use super::job_history::{all_jobs, find_job};
use super::{ClusterArg, as_job, rsync};
use crate::context::Context;

#[derive(Args)]
pub(crate) struct DownloadArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// The job's id [default: the latest job]
    id: Option<String>,
    /// Only this path of the job's working directory; may be repeated
    #[arg(short, long, value_name = "PATH")]
    path: Vec<String>,
    /// The directory on this machine that stands for the working directory
    #[arg(long, value_name = "DIRECTORY", default_value = ".", value_hint = clap::ValueHint::DirPath)]
    to: String,
    /// Also replace files that you have changed on this machine
    #[arg(long)]
    overwrite: bool,
}

/// Fails for a cluster whose nodes cannot be reached from here.
pub(super) async fn node_access(cluster: &dyn ClusterService, what: &str) -> Result<NodeAccess> {
    let refusal = as_job::refuse(cluster, &[(what, true)]).await;
    refusal.map_err(|error| error.hint("have the job write its results to shared storage"))?;
    let nodes = cluster.node_access().await?;
    let refusal = nodes.require_machines(&format!("`{what}`"));
    refusal.map_err(|error| error.hint("copy the files with `raylift rsync-down`"))?;
    Ok(nodes)
}

fn report(downloaded: &JobDownloaded) -> String {
    match (
        downloaded.found,
        downloaded.files.copied.len() + downloaded.files.skipped.len(),
    ) {
        (0, _) => "found no file that the job has written".to_owned(),
        (found, 0) => format!(
            "this machine already has the job's {}",
            count(found, "file")
        ),
        _ => rsync::report(&downloaded.files),
    }
}

/// For `--download`. An error means that the cluster may still have files that were not copied.
pub(super) async fn fetch(
    context: &Context,
    cluster: &dyn ClusterService,
    job: &Job,
    wanted: &JobDownload,
) -> Result<JobDownloaded> {
    let downloaded = node_access(cluster, "--download")
        .await?
        .download_job_files(job, wanted)
        .await
        .map_err(|error| {
            let (program, name) = (context.program(), quote(cluster.name()));
            let again = format!(
                "{program} job download {name} {} {}",
                quote(&job.id),
                wanted.flags()
            );
            match error.kind {
                ErrorKind::Conflict => {
                    error.hint(format!("`{again} --overwrite` replaces your version"))
                }
                _ => error.also_hint(&format!("`{again}` tries again")),
            }
        })?;
    context.progress.note(report(&downloaded).trim_end());
    Ok(downloaded)
}

pub(super) async fn run(context: &Context, args: DownloadArgs) -> Result<u8> {
    let wanted = JobDownload::new(&args.path, &args.to, args.overwrite)?;
    let cluster = args.cluster.open(context).await?;
    let nodes = node_access(&*cluster, "job download").await?;
    let (job, _) =
        find_job(&*cluster, args.id.as_deref())
            .await
            .map_err(|error: Error| match error.kind {
                ErrorKind::NotFound if args.id.is_some() => {
                    error.also_hint("a path to download goes after `--path`")
                }
                _ => error,
            })?;
    let mut others = all_jobs(context, &*cluster).await?;
    others.retain(|other| {
        other.submission_id.is_some()
            && other.id != job.id
            && other.package().is_some()
            && other.package() == job.package()
    });
    if !others.is_empty() {
        let others = quoted(others.iter().rev().take(5).map(|other| &other.id));
        context.reporter.note(format!("{others} had the same files, and so the same working directory; what was written there is included"));
    }
    if !job.has_ended() {
        context.reporter.note(format!(
            "job `{}` has not ended, so its files may not be complete",
            job.id
        ));
    }
    let downloaded = nodes.download_job_files(&job, &wanted).await?;
    if job.has_ended() && !downloaded.has_directory {
        let message = format!(
            "no node has the working directory of job `{}` any more",
            job.id
        );
        return Err(Error::new(ErrorKind::NotFound, message).hint(
            "a reboot or a new container removes it, and so does Ray once it has 10 GB of them",
        ));
    }
    downloaded.require_found(&job)?;
    Ok(context.result(&downloaded, || report(&downloaded)))
}
