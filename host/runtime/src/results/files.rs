//! Storing the paths of `--download`, from all the nodes on which the job ran.

use std::path::PathBuf;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::run::{Outcome, StoredFiles, Try, TryEnd};
use raylift_ray::jobs::log_as_text;
use raylift_remote::node::job_files::{HOME, JobFiles};
use raylift_remote::transport::Session;
use raylift_sys::files::private_dir;
use raylift_sys::unix_time;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::quota::QuotaWait;
use super::{Collector, FILES};
use crate::cluster::Cluster;
use crate::machines::job_files::list_job_files;
use crate::machines::observe::{ObserveOptions, observe};

const MAX_SALVAGED_BYTES: usize = 8 << 20;
const STALLED_AFTER: Duration = Duration::from_secs(120);

/// Copies a script's output, up to `room` bytes. Returns the script's status.
pub(super) async fn receive(
    mut from: Session,
    to: &mut tokio::fs::File,
    mut room: u64,
) -> Result<i32> {
    loop {
        let stalled = |_| Error::new(ErrorKind::Transient, "the copy has stalled");
        let chunk = timeout(STALLED_AFTER, from.output.fill_buf())
            .await
            .map_err(stalled)?;
        let chunk = chunk.map_err(|error| Error::new(ErrorKind::Transient, error.to_string()))?;
        let too_large = || {
            Error::new(
                ErrorKind::Quota,
                "the files are larger than the tenant's `upload_mib`",
            )
        };
        room = room.checked_sub(chunk.len() as u64).ok_or_else(too_large)?;
        if chunk.is_empty() {
            to.flush().await?;
            return Ok(from.status.await?);
        }
        to.write_all(chunk).await?;
        let length = chunk.len();
        from.output.consume(length);
    }
}

async fn append(
    node: JobFiles<'_>,
    files: &[(PathBuf, PathBuf)],
    to: &mut tokio::fs::File,
    room: u64,
) -> Result<()> {
    let session = node.archive(&node.stage(files).await?).await?;
    // tar's status 1 says only that a file changed as it was read.
    match receive(session, to, room).await? {
        0 | 1 => Ok(()),
        _ => Err(Error::new(ErrorKind::Transient, "the copy has failed")),
    }
}

impl Collector<'_> {
    /// For a Ray that has ended: the logs that are still on the head's disk.
    pub(super) async fn salvage_logs(
        &self,
        cluster: &Cluster,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let shell = observe(cluster, &ObserveOptions::HEAD).await?.head_shell();
        let head = JobFiles {
            shell: &shell.ok_or_else(|| cluster.not_running())?,
            config: cluster.config(),
        };
        for index in 0..outcome.tries.len().max(1) {
            let id = self.assignment.job_id(index);
            // Only a whole log can be joined to the part that the record has.
            if let log @ [_, ..] = &head.old_log(&id, MAX_SALVAGED_BYTES).await?[..]
                && log.len() < MAX_SALVAGED_BYTES
            {
                outcome
                    .tries
                    .resize_with(outcome.tries.len().max(1), || Try {
                        id: id.clone(),
                        ..Try::default()
                    });
                outcome.logs.insert(id, log_as_text(log));
            }
        }
        Ok(())
    }

    pub(super) async fn store_files(
        &self,
        cluster: &Cluster,
        paths: &[String],
        outcome: &Outcome,
        may_wait: bool,
    ) -> Result<StoredFiles> {
        let tenant = cluster.env.tenant();
        let limit = tenant.map(|tenant| tenant.policy().limits.upload_mib);
        let wait = limit
            .filter(|_| may_wait)
            .and_then(|limit| QuotaWait::read(self.directory, limit, unix_time()));
        let too_large =
            |wait: &QuotaWait| wait.error(cluster.name().as_str(), &outcome.tries[0].id, paths);
        if let Some(wait) = wait.as_ref().filter(|wait| !wait.may_fit()) {
            return Err(too_large(wait));
        }
        let package = self
            .assignment
            .submission
            .package()
            .unwrap_or(HOME.to_owned());
        let job = (
            package.as_str(),
            outcome.tries[0].started.unwrap_or_default(),
        );
        let mut listed = list_job_files(cluster, job, paths).await?;
        let missing = listed.missing(paths);
        let has_succeeded = outcome
            .tries
            .iter()
            .any(|it| it.end == Some(TryEnd::Succeeded));
        // A mistyped path must not cost the results. In a home directory, they cannot be told from all else.
        if !missing.is_empty() && has_succeeded && package != HOME {
            listed = list_job_files(cluster, job, &[String::new()]).await?;
        }
        let (known_losses, mut lost) = (listed.lost.len(), listed.lost);
        let mut give_up = |error: Error| match self.is_last_try || error.kind == ErrorKind::Quota {
            true if error.kind != ErrorKind::Local => {
                lost.push(format!("some files were not stored: {error}"));
                Ok(())
            }
            _ => Err(error),
        };
        listed.error.map_or(Ok(()), &mut give_up)?;
        private_dir(self.directory)?;
        let draft = tempfile::NamedTempFile::new_in(self.directory)?;
        let file = fs_err::OpenOptions::new().append(true).open(draft.path())?;
        let mut file = tokio::fs::File::from_std(file.into());
        let limit = limit.map_or(u64::MAX, |mib| u64::from(mib) << 20);
        for (node, _, files) in &listed.directories {
            let (before, config) = (file.metadata().await?.len(), cluster.config());
            if let Err(error) = append(
                JobFiles {
                    shell: node.shell()?,
                    config,
                },
                files,
                &mut file,
                limit.saturating_sub(before),
            )
            .await
            {
                if let Some(wait) = wait.as_ref().filter(|_| error.kind == ErrorKind::Quota) {
                    wait.begin()?;
                    return Err(too_large(wait));
                }
                give_up(error.context(format!("node `{}`", node.name)))?;
                file.set_len(before).await?;
            }
        }
        file.sync_all().await?;
        draft
            .persist(self.directory.join(FILES))
            .map_err(|failure| failure.error)?;
        Ok(StoredFiles {
            missing,
            incomplete: lost.len() > known_losses,
            lost,
        })
    }
}
