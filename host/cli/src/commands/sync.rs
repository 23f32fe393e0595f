use clap::Args;
use raylift_core::api::{Error, ErrorKind, Event, Result, UpRequest};
use raylift_core::plan::ClusterState;
use raylift_core::text::count;
use raylift_runtime::{ClusterService, Nodes, Purpose, Uploaded};

use super::{ClusterArg, rsync, unless_interrupted};
use crate::context::Context;

/// Copy the mounts to every node, once or whenever they change
///
/// No other edit of the cluster file is applied. A file that only a node has changed stays as it is.
#[derive(Args)]
pub(crate) struct SyncArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// Go on copying what you edit, until Ctrl-C
    #[arg(short, long)]
    watch: bool,
}

/// For `--sync`: a running cluster, with its mounts brought up to date.
pub(super) async fn open_synced(
    context: &Context,
    typed: &ClusterArg,
) -> Result<Box<dyn ClusterService>> {
    let request = UpRequest {
        for_command: true,
        only_mounts: true,
        ..UpRequest::default()
    };
    let (source, options) = (
        super::source(context, &typed.cluster)?,
        typed.naming.open(context, Purpose::Use),
    );
    if let Some(cluster) = context
        .service()?
        .open_if_running(&source, &options, &request)
        .await?
    {
        return Ok(cluster);
    }
    let cluster = typed.open(context).await?;
    let status = cluster.status().await?;
    status.check_on_its_way()?;
    if !matches!(status.state, ClusterState::Ready | ClusterState::Degraded) {
        let message = format!(
            "cluster `{}` is {}, so its mounts cannot be copied",
            status.name, status.state
        );
        return Err(
            Error::new(ErrorKind::Conflict, message).hint("wait for it with `raylift wait`")
        );
    }
    cluster
        .start_for_command(&request, context.confirm(false).as_ref())
        .await?;
    context.progress.finish();
    Ok(cluster)
}

fn summary(uploaded: &Uploaded) -> String {
    format!(
        "the mounts are current on {}\n{}",
        count(uploaded.nodes.len(), "node"),
        rsync::kept_files(uploaded)
    )
}

pub(super) async fn run(context: &Context, args: SyncArgs) -> Result<u8> {
    let cluster = args.cluster.node_access(context).await?;
    cluster.require_machines("`sync`")?;
    if !cluster.has_mounts() {
        return Err(Error::new(
            ErrorKind::Usage,
            format!("cluster `{}` has no `file_mounts`", cluster.name()),
        )
        .hint("add one such as `file_mounts: {~/project: .}`, and run `raylift up`"));
    }
    if !args.watch {
        let uploaded = cluster.upload_mounts(&Nodes::All, false).await?;
        return Ok(context.result(&uploaded, || summary(&uploaded)));
    }
    // A cluster that does not run is an error now, and later only something to wait out.
    cluster.node(&Nodes::Head).await?;
    context.result(&serde_json::json!({"name": cluster.name()}), String::new);
    let mut last_error = None;
    let report = |outcome: Result<Uploaded>| match outcome {
        Ok(uploaded) => {
            last_error = None;
            context.reporter.note(summary(&uploaded).trim_end());
        }
        Err(error)
            if last_error.replace(error.message.clone()).as_ref() != Some(&error.message) =>
        {
            context.reporter.emit(Event::Warning {
                message: error.message.clone(),
                hint: error.hint.clone(),
            });
        }
        Err(_) => {}
    };
    unless_interrupted(cluster.watch_mounts(report))
        .await
        .map(|_| 0)
}
