//! `render` and `import`: between a cluster file and a platform's own objects.

use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Overrides;
use raylift_core::yaml;
use raylift_runtime::{ClusterSource, OpenOptions};
use serde_json::Value;

use super::list::{section, setting};
use crate::context::Context;

/// Print what a managed provider would send for a new cluster, as YAML
#[derive(Args)]
pub(crate) struct RenderArgs {
    file: std::path::PathBuf,
    /// Use this name in place of the file's
    #[arg(short = 'n', long, value_name = "NAME")]
    cluster_name: Option<String>,
    /// Fail unless the plugin is built in, or pinned in raylift.lock
    #[arg(long)]
    locked: bool,
}

/// Print a cluster file for a manifest or a live cluster, and say what it leaves out
#[derive(Args)]
pub(crate) struct ImportArgs {
    /// A file of the platform's objects, or with --provider the name of a live cluster
    #[arg(value_name = "MANIFEST", value_hint = clap::ValueHint::FilePath)]
    subject: String,
    /// The provider that it is for
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// A key of the `provider` section that says where to look, such as namespace=lab; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "provider", value_parser = setting)]
    set: Vec<Value>,
}

pub(crate) async fn render(context: &Context, args: RenderArgs) -> Result<u8> {
    let overrides = Overrides {
        cluster_name: args.cluster_name,
        ..Overrides::default()
    };
    let open = OpenOptions {
        overrides,
        locked: args.locked,
        ..OpenOptions::default()
    };
    let objects = context
        .local
        .render(&ClusterSource::File(args.file), &open)
        .await?;
    Ok(context.result(&objects, || {
        objects
            .iter()
            .map(yaml::to_string)
            .collect::<Vec<_>>()
            .join("---\n")
    }))
}

pub(super) async fn import(context: &Context, args: ImportArgs) -> Result<u8> {
    let (local, provider) = (&context.local, args.provider.as_deref());
    let path = context.user.working_dir.join(&args.subject);
    let imported = if path.exists() && !path.is_dir() && args.set.is_empty() {
        local
            .import_manifest(provider, &ClusterSource::File(args.subject.into()))
            .await?
    } else if provider.is_some() {
        local
            .import_cluster(provider, &args.subject, &section(&args.set))
            .await?
    } else {
        let error = Error::new(
            ErrorKind::Usage,
            format!("`{}` is not a file", args.subject.escape_debug()),
        );
        return Err(error.hint("for a live cluster of that name, add `--provider`"));
    };
    imported
        .skipped
        .iter()
        .for_each(|what| context.progress.note(format!("skipped: {what}")));
    Ok(context.result(&imported, || yaml::to_string(&imported.config)))
}
