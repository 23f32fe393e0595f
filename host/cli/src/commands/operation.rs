use clap::Subcommand;
use raylift_core::api::server::Operation;
use raylift_core::api::{Error, ErrorKind, Result};

use super::unless_interrupted;
use crate::client::escape;
use crate::context::Context;
use crate::render;

/// Follow or cancel what a server is doing
#[derive(Subcommand)]
pub(crate) enum OperationCommand {
    /// List the tenant's operations, the newest first
    List {
        /// Only those on the cluster of this name
        cluster: Option<String>,
        /// At most this many
        #[arg(long, value_name = "N", default_value_t = 20)]
        lines: usize,
    },
    /// Show an operation's events, until it ends
    Follow { id: String },
    /// End an operation where it is; what it has made stays
    Cancel { id: String },
}

/// The error for an interrupted command, whose work is the server's.
pub(super) fn left_running(context: &Context, id: Option<&str>) -> Error {
    let program = context.program();
    match id {
        Some(id) => Error::new(ErrorKind::Interrupted, format!("interrupted; the server goes on with operation {id}"))
            .hint(format!(
                "follow it with `{program} operation follow {id}`, or end it with `{program} operation cancel {id}`"
            )),
        None => Error::new(ErrorKind::Interrupted, "interrupted")
            .hint(format!("`{program} operation list` shows whether the server had begun")),
    }
}

fn outcome(operation: &Operation) -> String {
    let state = render::word(operation.state);
    let verb = if state == "failed" { "has" } else { "is" };
    format!(
        "the `{}` of cluster `{}` {verb} {state}",
        operation.action, operation.cluster
    )
}

fn row(operation: &Operation) -> Vec<String> {
    let Operation {
        id,
        created,
        cluster,
        actor,
        ..
    } = operation.clone();
    let action = format!(
        "{}{}",
        operation.action,
        if operation.dry_run { " (plan)" } else { "" }
    );
    let why = operation
        .error
        .as_ref()
        .and_then(|error| error.message.lines().next())
        .unwrap_or_default();
    vec![
        id,
        created,
        action,
        cluster,
        actor,
        render::word(operation.state),
        why.into(),
    ]
}

pub(super) async fn run(context: &Context, command: OperationCommand) -> Result<u8> {
    let server = context.require_server()?;
    let operation = match command {
        OperationCommand::List { cluster, lines } => {
            let query = cluster
                .map(|name| format!("?cluster={}", escape(&name)))
                .unwrap_or_default();
            let found: Vec<Operation> = server.all(&format!("~/operations{query}"), lines).await?;
            return Ok(context.result(&found, || {
                render::listing(
                    &["ID", "STARTED", "ACTION", "CLUSTER", "BY", "STATE"],
                    found.iter().map(row),
                )
            }));
        }
        OperationCommand::Follow { id } => {
            let ended =
                unless_interrupted(server.follow(&id, None, |event| context.progress.show(event)))
                    .await?;
            let ended = ended.ok_or_else(|| left_running(context, Some(&id)))??;
            ended.error.clone().map_or(Ok(ended), Err)?
        }
        OperationCommand::Cancel { id } => server.cancel(&id).await?,
    };
    Ok(context.result(&operation, || outcome(&operation)))
}
