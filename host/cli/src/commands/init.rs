use std::io::Write;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;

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
    Gcp,
    Anyscale,
    Kubernetes,
    Spark,
}

pub(super) fn run(context: &Context, args: InitArgs) -> Result<u8> {
    let (text, next) = match args.provider {
        TemplateProvider::Localhost => (raylift_core::config::DEFAULT_FILE, "start it with"),
        TemplateProvider::Onprem => (
            include_str!("../../../../examples/onprem.yaml"),
            "fill in your hosts and user, then run",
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
        TemplateProvider::Spark => (
            include_str!("../../../../examples/spark.yaml"),
            "fill in your master, then run",
        ),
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
