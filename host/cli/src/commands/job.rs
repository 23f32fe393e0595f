use std::time::Duration;

use clap::{Args, Subcommand};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;
use raylift_core::text::{shorten, span};
use raylift_ray::jobs::Job;
use raylift_ray::submission::{JobRequest, Submission};
use serde_json::{Map, Value, json};

use super::{ClusterArg, shell_command, unless_interrupted};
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
        #[arg(long)]
        no_wait: bool,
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
    /// Stop a job
    Stop {
        #[command(flatten)]
        job: JobIdArgs,
        /// Do not wait for it to end
        #[arg(long)]
        no_wait: bool,
    },
}

#[derive(Args)]
pub(crate) struct JobIdArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// The job's id
    id: String,
}

/// What `job submit` and `run` share.
#[derive(Args)]
pub(crate) struct JobArgs {
    /// Upload this directory or .zip file, and run the job in it; or the URL of one
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::DirPath)]
    working_dir: Option<String>,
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
    /// A JSON object of texts, to keep with the job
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
    pub(super) async fn submission(
        &self,
        context: &Context,
        max_retries: u32,
    ) -> Result<Submission> {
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
                max_retries,
            },
        )
        .await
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
            shorten(&job.entrypoint.replace('\n', " "), 80),
        ]
    };
    let heading = render::heading(&["ID", "STATUS", "STARTED", "TOOK", "COMMAND"]);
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
) -> Result<u8> {
    let submission = args.submission(context, 0).await?;
    let cluster = typed.open(context).await?;
    let jobs = cluster.jobs().await?;
    let job = cluster.while_in_use(jobs.submit(&submission)).await?;
    if no_wait {
        return Ok(context.result(&job, || job.id.clone()));
    }
    context
        .progress
        .note(format!("job `{}` is submitted", job.id));
    let Some(ended) =
        unless_interrupted(jobs.follow(&job.id, |text| show_output(context, text))).await?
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
    context.result(&ended, String::new);
    Ok(ended.exit_status())
}

pub(super) async fn run(context: &Context, command: JobCommand) -> Result<u8> {
    let open = async |cluster: &ClusterArg| cluster.open(context).await?.jobs().await;
    match command {
        JobCommand::Submit {
            cluster,
            no_wait,
            job,
        } => submit(context, &cluster, &job, no_wait).await,
        JobCommand::List(cluster) => {
            let jobs = open(&cluster).await?.list().await?;
            Ok(context.result(&jobs, || {
                if jobs.is_empty() {
                    "the cluster has had no job".into()
                } else {
                    table(&jobs)
                }
            }))
        }
        JobCommand::Status(JobIdArgs { cluster, id }) => {
            let job = open(&cluster).await?.get(&id).await?;
            Ok(context.result(&job, || outcome(&job)))
        }
        JobCommand::Logs {
            job: JobIdArgs { cluster, id },
            follow,
        } => {
            let (jobs, mut logs) = (open(&cluster).await?, String::new());
            let mut show = |text: &str| {
                if context.json {
                    context.progress.pass_on_text("head", "stdout", text);
                    logs += text
                } else {
                    output::write(text);
                }
            };
            if follow {
                jobs.follow(&id, show).await.map(drop)?
            } else {
                show(&jobs.logs(&id).await?)
            }
            Ok(context.result(&json!({"logs": logs}), String::new))
        }
        JobCommand::Stop {
            job: JobIdArgs { cluster, id },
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
