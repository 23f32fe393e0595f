use std::io::Write;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;

use raylift_sys::UserScope;

use crate::context::Context;

/// Write a cluster file to start from
#[derive(Args)]
pub(crate) struct InitArgs {
    #[arg(default_value = "cluster.yaml")]
    file: PathBuf,
    /// Where the cluster will run
    #[arg(long, default_value = "localhost")]
    provider: TemplateProvider,
}

#[derive(Clone, Copy, ValueEnum)]
enum TemplateProvider {
    Localhost,
    #[value(alias = "local")]
    Onprem,
    Aws,
    Gcp,
    Anyscale,
    Kubernetes,
    Slurm,
    Spark,
}

const ON_THIS_MACHINE: &str = "idle_timeout_minutes: 5

# raylift:
#   # Without this, the nodes use the Python and the Ray on your PATH.
#   environment:
#     requirements: requirements.txt
#   autostop: {action: delete, idle_minutes: 120}
";

fn mounts(is_on: bool) -> String {
    let prefix = if is_on { "" } else { "# " };
    format!(
        "
# Every node gets this directory, without `.git` and what `.gitignore` lists. `raylift sync --watch` keeps it current.
{prefix}file_mounts:
{prefix}  ~/project: .
{prefix}rsync_exclude: [.git, .venv]
{prefix}rsync_filter: [.gitignore]
"
    )
}

/// Only a project is mounted without the user's say, since any other directory may hold anything.
fn for_project(template: &str, user: &UserScope) -> String {
    let has = |name: &&str| user.working_dir != user.home && user.working_dir.join(name).exists();
    let requirements = ["uv.lock", "requirements.txt"].into_iter().find(has);
    let template = template.replace(
        "requirements: []",
        &format!("requirements: {}", requirements.unwrap_or("[]")),
    );
    template
        + &mounts(
            [".git", "pyproject.toml", "requirements.txt"]
                .iter()
                .any(has),
        )
}

pub(super) fn run(context: &Context, args: InitArgs) -> Result<u8> {
    let (text, next) = match args.provider {
        TemplateProvider::Localhost => (raylift_core::config::DEFAULT_FILE, "start it with"),
        TemplateProvider::Onprem => (
            include_str!("../../../../examples/onprem.yaml"),
            "fill in your hosts and user, then run",
        ),
        TemplateProvider::Aws => (
            include_str!("../../../../examples/aws.yaml"),
            "check the region, then run",
        ),
        TemplateProvider::Gcp => (
            include_str!("../../../../examples/gcp.yaml"),
            "fill in your project and zone, then run",
        ),
        TemplateProvider::Anyscale => (
            include_str!("../../../../examples/anyscale.yaml"),
            "fill in your project, then run",
        ),
        TemplateProvider::Kubernetes => (
            include_str!("../../../../examples/kubernetes.yaml"),
            "check the image, then run",
        ),
        TemplateProvider::Slurm => (
            include_str!("../../../../examples/slurm.yaml"),
            "fill in your login node and partitions, then run",
        ),
        TemplateProvider::Spark => (
            include_str!("../../../../examples/spark.yaml"),
            "fill in your master, then run",
        ),
    };
    let text = match args.provider {
        TemplateProvider::Localhost => format!("{text}{ON_THIS_MACHINE}{}", mounts(false)),
        TemplateProvider::Onprem
        | TemplateProvider::Aws
        | TemplateProvider::Gcp
        | TemplateProvider::Slurm => for_project(text, &context.user),
        _ => text.to_owned(),
    };
    let path = args.file.display().to_string();
    let mut file = fs_err::OpenOptions::new()
        .write(true)
        .create_new(true)
        .open(&args.file)
        .map_err(|error| match error.kind() {
            std::io::ErrorKind::AlreadyExists => {
                Error::new(ErrorKind::Usage, format!("`{path}` exists already"))
                    .hint("give another path")
            }
            _ => error.into(),
        })?;
    file.write_all(text.as_bytes())?;
    Ok(context.result(&serde_json::json!({"path": path}), || {
        format!(
            "wrote `{path}`; {next} `{} up {}`",
            context.program(),
            quote(&path)
        )
    }))
}
