use std::collections::BTreeMap;
use std::time::Duration;

use clap::{Args, Subcommand};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;
use raylift_core::text::{shorten, span};
use raylift_ray::jobs::Job;
use raylift_ray::submission::{JobRequest, Submission};
use raylift_runtime::JobDownload;
use serde_json::{Map, Value, json};

use super::failures::while_watching;
use super::{ClusterArg, job_files, job_history, shell_command, sync, unless_interrupted};
use crate::context::Context;
use crate::{output, render};

/// Run jobs through Ray's Jobs API, with no tunnel or token to set up
#[derive(Subcommand)]
pub(crate) enum JobCommand {
    /// Submit a job, show its output, and pass on its exit status
    Submit {
        #[command(flatten)]
        cluster: ClusterArg,
        /// Print the job's id, and do not wait for it
        #[arg(long, conflicts_with = "download")]
        no_wait: bool,
        /// First copy the mounts to every node, if they have changed
        #[arg(long)]
        sync: bool,
        #[command(flatten)]
        job: Box<JobArgs>,
    },
    /// List the cluster's jobs, the oldest first
    List(ClusterArg),
    /// Show how a job is doing
    Status(JobIdArgs),
    /// Print a job's output
    Logs {
        #[command(flatten)]
        job: JobIdArgs,
        /// Go on until the job ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Fetch what a job has written in its working directory, from every node
    Download(job_files::DownloadArgs),
    /// Stop a job
    Stop {
        #[command(flatten)]
        cluster: ClusterArg,
        /// The job's id
        id: String,
        /// Do not wait for it to end
        #[arg(long)]
        no_wait: bool,
    },
}

#[derive(Args)]
pub(crate) struct JobIdArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// The job's id [default: the latest job]
    id: Option<String>,
}

/// What `job submit` and `run` share.
#[derive(Args)]
pub(crate) struct JobArgs {
    /// Upload this directory or .zip file, and run the job in it; or the URL of one
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::DirPath)]
    working_dir: Option<String>,
    /// When the job has ended, fetch what it wrote at this path of its working directory; may be repeated
    #[arg(long, value_name = "PATH")]
    download: Vec<String>,
    /// Share one working directory, and one upload, with other such jobs that have identical files
    #[arg(long, conflicts_with = "download")]
    share_directory: bool,
    /// A YAML file with the job's runtime environment
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    runtime_env: Option<String>,
    /// The runtime environment as JSON
    // It may hold secrets, which clap would repeat in its error.
    #[arg(long, value_name = "JSON", conflicts_with = "runtime_env")]
    runtime_env_json: Option<String>,
    /// The job's id [default: a new one]
    #[arg(long, value_name = "ID", alias = "job-id")]
    submission_id: Option<String>,
    /// A JSON object with string values, to store with the job
    #[arg(long, value_name = "JSON")]
    metadata_json: Option<String>,
    /// CPUs to reserve for the command itself
    #[arg(long, value_name = "N")]
    entrypoint_num_cpus: Option<f64>,
    /// GPUs to reserve for the command itself
    #[arg(long, value_name = "N")]
    entrypoint_num_gpus: Option<f64>,
    /// Memory to reserve for the command itself
    #[arg(long, value_name = "BYTES")]
    entrypoint_memory: Option<u64>,
    /// Other resources to reserve for the command itself
    #[arg(long, value_name = "JSON")]
    entrypoint_resources: Option<String>,
    /// Labels that the command's node must have
    #[arg(long, value_name = "JSON")]
    entrypoint_label_selector: Option<String>,
    /// After `--`, a program and its arguments, or one shell command in quotes
    #[arg(required = true, last = true)]
    command: Vec<String>,
}

fn object(flag: &str, text: Option<&String>) -> Result<Option<Map<String, Value>>> {
    let wrong = |why: String| {
        Error::new(
            ErrorKind::Usage,
            format!("`--{flag}` is not a JSON object: {why}"),
        )
    };
    match text.map(|text| serde_json::from_str(text)) {
        None => Ok(None),
        Some(Ok(Value::Object(entries))) => Ok(Some(entries)),
        Some(Ok(_)) => Err(wrong("it does not start with `{`".into())),
        Some(Err(error)) => Err(wrong(error.to_string())),
    }
}

impl JobArgs {
    /// What `--download` asks for, if it is given. It goes into the local working directory, where there is one.
    pub(super) fn download(&self, context: &Context) -> Result<Option<JobDownload>> {
        let directory = self
            .working_dir
            .as_deref()
            .filter(|path| context.user.resolve(path).is_dir())
            .unwrap_or(".");
        (!self.download.is_empty())
            .then(|| JobDownload::new(&self.download, directory, false))
            .transpose()
    }

    pub(super) async fn submission(&self, context: &Context) -> Result<Submission> {
        let mut runtime_env = match &self.runtime_env {
            Some(file) => Submission::read_runtime_env(&context.user, file)?,
            None => object("runtime-env-json", self.runtime_env_json.as_ref())?.unwrap_or_default(),
        };
        runtime_env.extend(
            self.working_dir
                .clone()
                .map(|path| ("working_dir".into(), path.into())),
        );
        let fields = [
            (
                "metadata",
                json!(object("metadata-json", self.metadata_json.as_ref())?),
            ),
            ("entrypoint_num_cpus", json!(self.entrypoint_num_cpus)),
            ("entrypoint_num_gpus", json!(self.entrypoint_num_gpus)),
            ("entrypoint_memory", json!(self.entrypoint_memory)),
            (
                "entrypoint_resources",
                json!(object(
                    "entrypoint-resources",
                    self.entrypoint_resources.as_ref()
                )?),
            ),
            (
                "entrypoint_label_selector",
                json!(object(
                    "entrypoint-label-selector",
                    self.entrypoint_label_selector.as_ref()
                )?),
            ),
        ];
        // An older Ray refuses a field that it does not know, even an empty one.
        let fields = fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.to_owned(), value));
        let (entrypoint, id) = (shell_command(&self.command), self.submission_id.clone());
        Submission::pack(
            &context.user,
            JobRequest {
                entrypoint,
                id,
                runtime_env,
                fields: fields.collect(),
                has_own_directory: !self.share_directory,
            },
        )
        .await
        .map(|submission| submission.by(&context.submitter()))
    }
}

/// With `--json`, stdout is kept for the result.
pub(super) fn show_output(context: &Context, text: &str) {
    if context.json {
        let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
    } else {
        output::write(text);
    }
}

pub(super) fn outcome(job: &Job) -> String {
    let how = match (job.status.as_str(), job.driver_exit_code) {
        ("SUCCEEDED", _) => "succeeded".to_owned(),
        ("STOPPED", _) => "was stopped".to_owned(),
        ("FAILED", Some(_)) => format!("failed with exit status {}", job.exit_status()),
        // It never started, so there is no output to say why.
        ("FAILED", None) => format!(
            "failed: {}",
            shorten(job.message.as_deref().unwrap_or_default().trim(), 4000)
        ),
        ("PENDING", _) => format!("is pending: {}", job.message.as_deref().unwrap_or_default()),
        (other, _) => format!("is {}", other.to_lowercase()),
    };
    format!("job `{}` {how}", job.id)
}

fn table(jobs: &[Job]) -> String {
    let row = |job: &Job| {
        let started = job.start_time.and_then(|ms| {
            std::time::UNIX_EPOCH.checked_add(Duration::from_millis(ms.min(1 << 47)))
        });
        let took = job.end_time.zip(job.start_time).filter(|(end, _)| *end > 0);
        vec![
            job.id.clone(),
            job.status.to_lowercase(),
            started
                .map(|time| humantime::format_rfc3339_seconds(time).to_string())
                .unwrap_or_default(),
            took.map(|(end, start)| span(Duration::from_millis(end.saturating_sub(start))))
                .unwrap_or_default(),
            job.submitted_by.clone().unwrap_or_default(),
            shorten(&job.entrypoint.replace('\n', " "), 80),
        ]
    };
    let heading = render::heading(&["ID", "STATUS", "STARTED", "TOOK", "BY", "COMMAND"]);
    render::table(
        "",
        &[heading]
            .into_iter()
            .chain(jobs.iter().map(row))
            .collect::<Vec<_>>(),
    )
}

async fn submit(
    context: &Context,
    typed: &ClusterArg,
    args: &JobArgs,
    no_wait: bool,
    syncs: bool,
) -> Result<u8> {
    let (submission, download) = (args.submission(context).await?, args.download(context)?);
    let cluster = if syncs {
        sync::open_synced(context, typed).await?
    } else {
        typed.open(context).await?
    };
    if download.is_some() {
        job_files::node_access(&*cluster, "--download").await?;
    }
    let jobs = cluster.jobs().await?;
    let job = cluster.while_in_use(jobs.submit(&submission)).await?;
    if no_wait {
        return Ok(context.result(&job, || job.id.clone()));
    }
    context
        .progress
        .note(format!("job `{}` is submitted", job.id));
    let Some(ended) = unless_interrupted(while_watching(
        context,
        &*cluster,
        jobs.follow(&job.id, |text| show_output(context, text)),
    ))
    .await?
    else {
        let (program, which) = (
            context.program(),
            format!("{} {}", quote(&typed.cluster), job.id),
        );
        return Err(Error::new(ErrorKind::Interrupted, format!("interrupted; job `{}` goes on", job.id)).hint(
            format!("follow it with `{program} job logs -f {which}`, or end it with `{program} job stop {which}`"),
        ));
    };
    let ended = ended?;
    context.progress.note(outcome(&ended));
    let mut document = json!(ended);
    if let Some(wanted) = &download {
        let fetched = job_files::fetch(context, &*cluster, &ended, wanted).await;
        match fetched.and_then(|downloaded| downloaded.require_found(&ended).map(|()| downloaded)) {
            Ok(downloaded) => document["downloaded"] = json!(downloaded),
            // The job's own failure is the one to report.
            Err(error) if ended.exit_status() != 0 => {
                context.reporter.warn(&error.message, error.hint.as_deref())
            }
            Err(error) => return Err(error),
        }
    }
    context.result(&document, String::new);
    Ok(ended.exit_status())
}

pub(super) async fn run(context: &Context, command: JobCommand) -> Result<u8> {
    let open = async |cluster: &ClusterArg| cluster.open(context).await?.jobs().await;
    match command {
        JobCommand::Submit {
            cluster,
            no_wait,
            sync,
            job,
        } => submit(context, &cluster, &job, no_wait, sync).await,
        JobCommand::Download(args) => job_files::run(context, args).await,
        JobCommand::List(cluster) => {
            let jobs = job_history::all_jobs(context, &*cluster.open(context).await?).await?;
            Ok(context.result(&jobs, || {
                if jobs.is_empty() {
                    "the cluster has had no job".into()
                } else {
                    table(&jobs)
                }
            }))
        }
        JobCommand::Status(JobIdArgs { cluster, id }) => {
            let cluster = cluster.open(context).await?;
            let (job, _) = job_history::find_job(&*cluster, id.as_deref()).await?;
            Ok(context.result(&job, || outcome(&job)))
        }
        JobCommand::Logs {
            job: JobIdArgs { cluster, id },
            follow,
        } => {
            let cluster = cluster.open(context).await?;
            let (job, jobs) = job_history::find_job(&*cluster, id.as_deref()).await?;
            if id.is_none() {
                context
                    .progress
                    .note(format!("the latest job is `{}`", job.id));
            }
            let (id, mut logs) = (id.unwrap_or(job.id), context.spool());
            let mut show = |text: &str| {
                if context.json {
                    context.progress.pass_on_text("head", "stdout", text);
                    logs.push(text)
                } else {
                    output::write(text);
                }
            };
            match jobs {
                Some(jobs) if follow => {
                    drop(while_watching(context, &*cluster, jobs.follow(&id, show)).await?)
                }
                Some(jobs) => show(&jobs.logs(&id).await?),
                None => {
                    context.reporter.note("Ray has forgotten this job, so this is the autoscaler's copy of the log's last 4 MB");
                    show(&cluster.past_job_log(&id).await?);
                }
            }
            logs.check()?;
            Ok(context.result(&BTreeMap::from([("logs", logs)]), String::new))
        }
        JobCommand::Stop {
            cluster,
            id,
            no_wait,
        } => {
            let job = open(&cluster).await?.stop(&id, !no_wait).await?;
            Ok(context.result(&job, || {
                if job.has_ended() {
                    outcome(&job)
                } else {
                    format!("job `{}` is told to stop", job.id)
                }
            }))
        }
    }
}
