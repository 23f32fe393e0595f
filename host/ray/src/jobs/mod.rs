//! Ray's Jobs API.

mod logs;
mod lost_nodes;
mod relay;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use raylift_core::api::{Application, Error, ErrorKind, Result};
use raylift_core::text::shorten;
use raylift_sys::backoff::Backoff;
use raylift_sys::{Environment, Reporter};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep};

pub use self::logs::log_as_text;
pub use self::relay::STAND_IN_TOKEN;
use crate::dashboard::Dashboard;
use crate::submission::{SUBMITTED_BY, Submission, package_name};

const STOP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Jobs {
    pub reporter: Reporter,
    /// The requests that it relays are for a server, which has its own token and limits.
    is_for_tenant: bool,
    pub dashboard: Dashboard,
    /// How long a retryable error is waited out.
    pub time_limit: Duration,
}

/// A job as Ray tells of it, without its runtime environment, which may hold secrets.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    /// The submission id, or for a driver that was not submitted, Ray's own.
    pub id: String,
    pub submission_id: Option<String>,
    pub(crate) job_id: Option<String>,
    /// `PENDING`, `RUNNING`, `SUCCEEDED`, `FAILED` or `STOPPED`.
    pub status: String,
    pub entrypoint: String,
    pub message: Option<String>,
    pub driver_exit_code: Option<i32>,
    /// Milliseconds since 1970, by the head's clock.
    pub start_time: Option<u64>,
    pub end_time: Option<u64>,
    pub metadata: Option<BTreeMap<String, String>>,
    /// `user@host`, for a job that raylift has submitted.
    pub submitted_by: Option<String>,
    /// In the history of jobs, which does not keep a runtime environment, the name of its uploaded working directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    package: Option<String>,
    #[serde(skip_serializing)]
    runtime_env: Option<RuntimeEnv>,
    #[serde(skip_serializing)]
    driver_node_id: Option<String>,
    #[serde(skip_serializing)]
    error_type: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
struct RuntimeEnv {
    working_dir: Option<String>,
}

impl Job {
    /// The name that Ray gives to the job's working directory on each node, if it has one.
    pub fn package(&self) -> Option<String> {
        let of_ray = || package_name(self.runtime_env.as_ref()?.working_dir.as_deref()?);
        self.package.clone().or_else(of_ray)
    }

    /// Keeps that name when the job is serialised, or a placeholder if it comes from a URL, which may hold a secret.
    pub fn keep_package(&mut self) {
        self.package = self
            .package()
            .map(|name| match name.starts_with("_ray_pkg_") {
                true => name,
                false => "from-a-url".to_owned(),
            });
    }

    /// For a job that Ray no longer knows.
    #[must_use]
    pub fn forgotten(mut self) -> Self {
        if !self.has_ended() {
            self.status = "FAILED".into();
            self.message = Some("Ray ended on the head while the job ran".into());
        }
        self
    }

    /// Whether Ray has lost the actor that ran the job, so that the program's own end is not known.
    pub fn has_lost_its_driver(&self) -> bool {
        match (&self.error_type, &self.message) {
            (Some(kind), _) => kind == "JOB_SUPERVISOR_ACTOR_DIED",
            // An older Ray has only the words of its exception.
            (None, Some(words)) => self.driver_exit_code.is_none() && words.contains("actor died"),
            (None, None) => false,
        }
    }

    pub fn has_ended(&self) -> bool {
        ["SUCCEEDED", "FAILED", "STOPPED"].contains(&self.status.as_str())
    }

    /// As a shell would report it. A job that ended badly never gives 0.
    pub fn exit_status(&self) -> u8 {
        match (self.status.as_str(), self.driver_exit_code) {
            ("SUCCEEDED", _) => 0,
            ("FAILED", Some(code @ 1..=255)) => code as u8,
            ("FAILED", Some(signal @ -127..=-1)) => 128 + signal.unsigned_abs() as u8,
            _ => 1,
        }
    }
}

/// What the cluster runs, which a client must match.
#[derive(Debug, Serialize)]
pub struct Versions {
    pub ray: Option<String>,
    pub python: Option<String>,
}

fn path(id: &str, rest: &str) -> String {
    let id: String = url::form_urlencoded::byte_serialize(id.as_bytes()).collect();
    format!("/api/jobs/{}{rest}", id.replace('+', "%20"))
}

impl Jobs {
    /// The head's job agent starts some seconds after the dashboard, and a connection may drop.
    pub const TIMEOUT: Duration = Duration::from_secs(60);

    pub fn new(env: &Environment, reporter: &Reporter, dashboard: Dashboard) -> Self {
        Self {
            reporter: reporter.clone(),
            is_for_tenant: env.tenant().is_some(),
            dashboard,
            time_limit: Self::TIMEOUT,
        }
    }

    /// Tries again for as long as the error can be retried.
    async fn with_retries<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn() -> F,
    ) -> Result<T> {
        let deadline = Instant::now() + self.time_limit;
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
        loop {
            match call().await {
                Err(error) if error.is_retryable() && Instant::now() < deadline => {
                    sleep(backoff.next_wait()).await
                }
                outcome => return outcome,
            }
        }
    }

    /// None where the dashboard has no such thing.
    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Option<T>> {
        // Only a package is put.
        let meter = (method == Method::PUT).then(|| {
            Arc::new(raylift_sys::Meter::start(
                &self.reporter,
                "head",
                "the job's files",
                Some(body.len() as u64),
            ))
        });
        let body = raylift_sys::MeteredBody {
            bytes: body.into(),
            meter,
        };
        let (status, reply) = self.dashboard.send_metered(method, path, body).await?;
        let kind = match status {
            StatusCode::NOT_FOUND => return Ok(None),
            _ if status.is_success() => {
                let read = serde_json::from_slice(if reply.is_empty() { b"null" } else { &reply });
                return read.map(Some).map_err(|error| {
                    Error::new(
                        ErrorKind::Other,
                        format!("the dashboard's reply is not as Ray's would be: {error}"),
                    )
                });
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => ErrorKind::Denied,
            StatusCode::TOO_MANY_REQUESTS => ErrorKind::Throttled,
            _ if status.is_client_error() => ErrorKind::Usage,
            // Ray answers 500 for a request that its agent finds wrong, and quotes the agent's 400.
            _ if String::from_utf8_lossy(&reply).contains("status code 400") => ErrorKind::Usage,
            _ => ErrorKind::Transient,
        };
        // The reply is a Python traceback, which ends with the cause.
        let text = self.reporter.clean(&String::from_utf8_lossy(&reply));
        let cause = text
            .lines()
            .rev()
            .find(|line| line.contains(char::is_alphabetic))
            .unwrap_or_default();
        Err(Error::new(
            kind,
            format!("Ray refused ({status}): {}", shorten(cause.trim(), 600)),
        ))
    }

    fn tidy(&self, mut job: Job) -> Job {
        job.id = job
            .submission_id
            .clone()
            .or(job.job_id.clone())
            .unwrap_or_default();
        job.entrypoint = self.reporter.clean(&job.entrypoint);
        let submitter = job
            .metadata
            .as_mut()
            .and_then(|metadata| metadata.remove(SUBMITTED_BY));
        job.submitted_by = submitter.map(|name| shorten(&self.reporter.clean(&name), 100));
        job.message = job.message.map(|message| self.reporter.clean(&message));
        job
    }

    pub async fn find(&self, id: &str) -> Result<Option<Job>> {
        Ok(self
            .call(Method::GET, &path(id, ""), Vec::new())
            .await?
            .map(|job| self.tidy(job)))
    }

    fn missing(&self, id: &str) -> Error {
        Error::new(
            ErrorKind::NotFound,
            format!("the cluster has no job `{}`", self.reporter.clean(id)),
        )
        .hint("`raylift job list` shows its jobs")
    }

    pub async fn versions(&self) -> Result<Versions> {
        let reply: Value = self
            .call(Method::GET, "/api/v0/cluster_metadata", Vec::new())
            .await?
            .unwrap_or_default();
        let version = |key: &str| {
            reply["data"][key]
                .as_str()
                .map(|text| shorten(&self.reporter.clean(text), 60))
        };
        Ok(Versions {
            ray: version("rayVersion"),
            python: version("pythonVersion"),
        })
    }

    pub async fn get(&self, id: &str) -> Result<Job> {
        let found = if id.is_empty() {
            None
        } else {
            self.with_retries(|| self.find(id)).await?
        };
        found.ok_or_else(|| self.missing(id))
    }

    /// The oldest first.
    pub async fn list(&self) -> Result<Vec<Job>> {
        let listed: Option<Vec<Job>> = self
            .with_retries(|| self.call(Method::GET, "/api/jobs/", Vec::new()))
            .await?;
        let mut jobs: Vec<_> = listed
            .into_iter()
            .flatten()
            .map(|job| self.tidy(job))
            .collect();
        jobs.sort_by_key(|job| job.start_time);
        Ok(jobs)
    }

    /// The job with this id, or else the one that was submitted last.
    pub async fn get_or_latest(&self, id: Option<&str>) -> Result<Job> {
        if let Some(id) = id {
            return self.get(id).await;
        }
        let latest = self
            .list()
            .await?
            .into_iter()
            .rfind(|job| job.submission_id.is_some());
        latest.ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                "no job has been submitted to the cluster",
            )
            .hint("submit one with `raylift job submit`")
        })
    }

    /// Ray Serve's applications. Asking makes the dashboard connect to Ray as a driver, so do that only if Serve runs.
    pub async fn applications(&self) -> Result<Vec<Application>> {
        let reply: Value = self
            .call(Method::GET, "/api/serve/applications/", Vec::new())
            .await?
            .unwrap_or_default();
        let text = |value: &Value| {
            value
                .as_str()
                .map(|text| shorten(&self.reporter.clean(text), 200))
        };
        let application = |(name, found): (&String, &Value)| Application {
            name: shorten(&self.reporter.clean(name), 200),
            status: text(&found["status"]).unwrap_or_default(),
            route_prefix: text(&found["route_prefix"]),
            // Serve leaves out the options that have their defaults.
            port: u16::deserialize(&reply["http_options"]["port"])
                .ok()
                .or(Some(8000)),
        };
        Ok(reply["applications"]
            .as_object()
            .into_iter()
            .flatten()
            .map(application)
            .collect())
    }

    /// Sends those of the job's packages that Ray lacks.
    pub async fn upload_packages(&self, submission: &Submission) -> Result<()> {
        for (name, contents) in &submission.packages {
            let path = format!("/api/packages/gcs/{name}");
            if self
                .call::<Value>(Method::GET, &path, Vec::new())
                .await?
                .is_none()
            {
                self.call::<Value>(Method::PUT, &path, contents.clone())
                    .await?;
            }
        }
        Ok(())
    }

    /// Makes sure that there is a job with this id, so a repeat after a lost reply makes no second one.
    async fn ensure(&self, submission: &Submission, id: &str) -> Result<Job> {
        if let Some(job) = self.find(id).await? {
            return Ok(job);
        }
        self.upload_packages(submission).await?;
        let mut body = submission.body.clone();
        body.insert("submission_id".into(), id.into());
        let body = Value::Object(body).to_string().into_bytes();
        let sent = self.call::<Value>(Method::POST, "/api/jobs/", body).await;
        // A run's watcher and its autoscaler may both submit a retry, and Ray refuses the second.
        match self.find(id).await? {
            Some(job) => Ok(job),
            None => sent.and(Err(Error::new(
                ErrorKind::Transient,
                "Ray took the job, but does not list it",
            ))),
        }
    }

    pub async fn submit(&self, submission: &Submission) -> Result<Job> {
        if self
            .with_retries(|| self.find(&submission.id))
            .await?
            .is_some()
        {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("the cluster already has a job `{}`", submission.id),
            )
            .hint("choose another `--submission-id`"));
        }
        self.submit_as(submission, &submission.id).await
    }

    /// Submits the job under this id, unless it is there already.
    pub async fn submit_as(&self, submission: &Submission, id: &str) -> Result<Job> {
        self.with_retries(|| self.ensure(submission, id)).await
    }

    /// With `wait`, gives the job once it has ended.
    pub async fn stop(&self, id: &str, wait: bool) -> Result<Job> {
        self.get(id).await?;
        self.with_retries(|| async {
            self.call::<Value>(Method::POST, &path(id, "/stop"), Vec::new())
                .await
        })
        .await?;
        let deadline = Instant::now() + STOP_TIMEOUT;
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        loop {
            match self.get(id).await? {
                job if job.has_ended() || !wait => return Ok(job),
                job if Instant::now() > deadline => {
                    return Err(Error::new(
                        ErrorKind::Timeout,
                        format!("job `{id}` was told to stop, but is still {}", job.status),
                    ));
                }
                _ => sleep(backoff.next_wait()).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_end_never_gives_status_zero() {
        let status = |status: &str, driver_exit_code| {
            Job {
                status: status.into(),
                driver_exit_code,
                ..Job::default()
            }
            .exit_status()
        };
        let failed =
            [Some(7), Some(-9), Some(0), Some(256), None].map(|code| status("FAILED", code));
        assert_eq!(
            (
                failed,
                status("STOPPED", Some(0)),
                status("SUCCEEDED", None)
            ),
            ([7, 137, 1, 1, 1], 1, 0)
        );
    }

    #[test]
    fn an_id_stays_one_part_of_the_path() {
        assert_eq!(
            path("a b/../c?d+é", "/logs"),
            "/api/jobs/a%20b%2F..%2Fc%3Fd%2B%C3%A9/logs"
        );
    }
}
