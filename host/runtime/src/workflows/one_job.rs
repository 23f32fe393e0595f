//! `run`: a cluster that is created for one job, and removed afterwards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use raylift_core::api::{DownRequest, ErrorKind, Removal, Result, UpRequest};
use raylift_ray::jobs::Job;
use raylift_ray::submission::Submission;
use raylift_sys::random_hex;

use crate::confirm::Confirm;
use crate::service::ClusterService;

/// Giving up removes the cluster with its job, so a lost connection is waited out for this long.
const OUTAGE: Duration = Duration::from_secs(3600);

pub enum JobProgress<'a> {
    ClusterReady,
    Submitted(&'a Job),
    Output(&'a str),
    /// One try has ended. There may be another.
    Ended(&'a Job),
}

pub struct OneJob<'a> {
    cluster: &'a dyn ClusterService,
    submission: Submission,
    /// Marks the cluster as this run's.
    run_id: String,
    /// Nothing is created before the plan is agreed to, so until then there is nothing to remove.
    has_agreed: Arc<AtomicBool>,
}

impl<'a> OneJob<'a> {
    /// Fails if the cluster exists already.
    pub async fn new(cluster: &'a dyn ClusterService, submission: Submission) -> Result<Self> {
        let run_id = random_hex::<8>();
        cluster.require_made_for(&run_id).await?;
        Ok(Self {
            cluster,
            submission,
            run_id,
            has_agreed: Arc::default(),
        })
    }

    /// Creates the cluster, and runs the job with its retries. With `detach`, it leaves the job to the controller.
    pub async fn run(
        &self,
        confirm: Option<Confirm>,
        detach: bool,
        report: impl Fn(JobProgress<'_>),
    ) -> Result<Job> {
        let has_agreed = self.has_agreed.clone();
        let confirm: Confirm = Arc::new(move |question| {
            let yes = confirm.as_ref().map_or(Ok(true), |ask| ask(question))?;
            has_agreed.fetch_or(yes, Ordering::Relaxed);
            Ok(yes)
        });
        let request = UpRequest {
            made_for: Some(self.run_id.clone()),
            one_job: true,
            ..UpRequest::default()
        };
        self.cluster.up(&request, Some(&confirm)).await?;
        report(JobProgress::ClusterReady);

        let mut jobs = self.cluster.jobs().await?;
        let mut job = jobs.submit(&self.submission).await?;
        jobs.time_limit = OUTAGE;
        if let Some(cluster) = self.cluster.local().filter(|_| detach) {
            return cluster.hand_over(&self.submission).await.map(|()| job);
        }
        loop {
            report(JobProgress::Submitted(&job));
            let ended = jobs
                .follow(&job.id, |text| report(JobProgress::Output(text)))
                .await?;
            report(JobProgress::Ended(&ended));
            job = jobs.current_try(&self.submission).await?;
            if job.id == ended.id {
                return Ok(ended);
            }
        }
    }

    /// Whether this run may have created the cluster, and nobody else has.
    pub async fn owns_cluster(&self) -> bool {
        self.has_agreed.load(Ordering::Relaxed)
            && !self
                .cluster
                .require_made_for(&self.run_id)
                .await
                .is_err_and(|error| error.kind == ErrorKind::Conflict)
    }

    /// Fails with a conflict if the cluster has other work.
    pub async fn remove_cluster(&self) -> Result<Removal> {
        let own_job = Some(self.submission.entrypoint().to_owned());
        self.cluster
            .down(
                &DownRequest {
                    delete: true,
                    unless_busy: true,
                    own_job,
                    ..DownRequest::default()
                },
                None,
            )
            .await
    }
}
