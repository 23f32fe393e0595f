//! `exec` and `submit` where there is no access to the nodes: the command is a Ray job.

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_runtime::workflows::CommandJob;
use raylift_runtime::{ClusterService, NodeAccess};
use serde_json::{Map, Value};

use super::job::outcome;
use super::remote::{Captured, document};
use super::unless_interrupted;
use crate::context::Context;
use crate::output;

/// The way to run a command on the nodes. None where it must be a job instead, which `needs_nodes` rules out.
pub(super) async fn node_access(
    context: &Context,
    cluster: &dyn ClusterService,
    needs_nodes: bool,
) -> Result<Option<NodeAccess>> {
    let Some(nodes) = cluster.optional_node_access().await? else {
        return Ok(None);
    };
    match nodes.exec_denied().await? {
        None => Ok(Some(nodes)),
        Some(error) if needs_nodes => Err(error),
        Some(error) => {
            context.progress.note(format!(
                "the command runs as a Ray job, with no input: {error}"
            ));
            Ok(None)
        }
    }
}

/// `flags` are those that need that access, each with whether it was given.
pub(super) async fn refuse(cluster: &dyn ClusterService, flags: &[(&str, bool)]) -> Result<()> {
    let Some((flag, _)) = flags.iter().find(|(_, given)| *given) else {
        return Ok(());
    };
    if cluster.optional_node_access().await?.is_some() {
        return Ok(());
    }
    let provider = match cluster.local() {
        Some(cluster) => cluster.provider().to_owned(),
        None => cluster.status().await?.provider,
    };
    let message = format!("`{flag}` needs access to the nodes, and `{provider}` has none");
    Err(Error::new(ErrorKind::Usage, message).hint("there, the command is a Ray job on the head"))
}

pub(super) async fn run(
    context: &Context,
    cluster: &dyn ClusterService,
    command: &str,
    runtime_env: Map<String, Value>,
) -> Result<u8> {
    let (job, mut whole) = (
        CommandJob::submit(
            cluster,
            &context.user,
            &context.submitter(),
            command,
            runtime_env,
        )
        .await?,
        context.spool(),
    );
    let show = |text: &str| {
        if context.json {
            context.progress.pass_on_text("head", "stdout", text);
            whole.push(text);
        } else {
            output::write(text);
        }
    };
    let Some(ended) = unless_interrupted(job.follow(show)).await? else {
        job.stop().await?;
        return Err(Error::new(
            ErrorKind::Interrupted,
            "interrupted; the command is told to stop",
        ));
    };
    let (ended, text) = ended?;
    if ended.driver_exit_code.is_none() && ended.exit_status() != 0 {
        context.progress.note(outcome(&ended));
    }
    whole.push(&text);
    document(
        context,
        &[Captured::of_job(context, ended.exit_status(), whole)],
    )
}
