use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use raylift_core::api::Result;
use reqwest::Method;
use serde_json::json;

use crate::context::Context;

/// Save a backup of a running server
///
/// `serve --restore` reads it. It needs the server's key, so keep a copy of that in another place.
#[derive(Args)]
pub(crate) struct BackupArgs {
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
}

pub(super) async fn run(context: &Context, args: BackupArgs) -> Result<u8> {
    let (server, path) = (
        context.require_server()?,
        context.user.working_dir.join(&args.file),
    );
    // An earlier backup stays until this one is whole.
    let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    let mut response = server
        .send(server.request(Method::GET, "/v1/backup").await?)
        .await?;
    while let Some(chunk) = response
        .chunk()
        .await
        .map_err(|error| server.silent(error))?
    {
        draft.write_all(&chunk)?;
    }
    draft.as_file().sync_all()?;
    let bytes = draft
        .persist(&path)
        .map_err(|failure| failure.error)?
        .metadata()?
        .len();
    Ok(context.result(&json!({"path": path, "bytes": bytes}), || {
        format!(
            "saved `{}`; it is encrypted with the server's key, so keep a copy of that key apart from it",
            args.file.display()
        )
    }))
}
