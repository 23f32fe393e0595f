use clap::Args;
use raylift_core::api::Result;
use raylift_core::text::count;
use raylift_runtime::ClusterSource;
use serde_json::json;

use crate::context::Context;
use crate::{output, render};

/// Check a cluster file, and report every problem
///
/// It asks no platform. While you are logged in to a server, that checks it by your tenant's plugins and policy.
#[derive(Args)]
pub(crate) struct ValidateArgs {
    file: std::path::PathBuf,
    /// Fail unless the plugin is built in, or pinned in raylift.lock
    #[arg(long)]
    locked: bool,
}

pub(super) async fn run(context: &Context, args: ValidateArgs) -> Result<u8> {
    let source = ClusterSource::File(args.file);
    let service = context.service()?;
    let found = if args.locked {
        context.local.validate_file(&source, true).await?
    } else {
        service.validate(&source).await?
    };
    let mut document = json!({"valid": found.config.is_some(), "diagnostics": found.diagnostics, "config": found.config});
    if let Some(error) = found.error() {
        document["error"] =
            json!({"kind": error.kind, "message": error.message, "hint": error.hint});
        return Ok(context.failure(&error, &document));
    }
    found
        .diagnostics
        .iter()
        .for_each(|warning| output::err(render::diagnostic(&found.file, warning)));
    let warnings = if found.diagnostics.is_empty() {
        String::new()
    } else {
        format!(", with {}", count(found.diagnostics.len(), "warning"))
    };
    Ok(context.result(&document, || format!("`{}` is valid{warnings}", found.file)))
}
