//! `exec` and `submit` where there is no way into the nodes: the command is a Ray job.

use raylift_core::shell::quote;
use raylift_runtime::ray::submission::JobRequest;
use raylift_runtime::{Error, ErrorKind, Result};
use serde_json::{Map, Value, json};

use super::job::outcome;
use super::unless_interrupted;
use crate::context::Context;
use crate::output;
use crate::target::Target;

/// Printed before the command. Ray's own lines, which come before it, are left out.
const MARK: &str = "raylift: begin\n";

/// `flags` are those that need a way in, each with whether it was given.
pub(super) fn refuse(cluster: &Target, flags: &[(&str, bool)]) -> Result<()> {
    let Some((flag, _)) = flags.iter().find(|(_, given)| *given && !cluster.has_shells()) else { return Ok(()) };
    Err(match cluster.here() {
        Some(cluster) => Error::new(
            ErrorKind::Usage,
            format!("`{flag}` needs a way into the nodes, and `{}` has none", cluster.provider()),
        )
        .hint("there, the command is a Ray job on the head"),
        None => Error::new(ErrorKind::Usage, format!("`{flag}` does not work for this cluster through a server")),
    })
}

pub(super) async fn run(
    context: &Context,
    cluster: &Target,
    command: &str,
    runtime_env: Map<String, Value>,
) -> Result<u8> {
    // On one line, since Ray repeats it in the log at a moment of its own, and that line is left out too.
    let script = match command.contains(['\n', '\r']) {
        true => format!(
            "\"$(printf %b {})\"",
            quote(&command.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r"))
        ),
        false => quote(command),
    };
    let entrypoint = format!("echo raylift: 'begin'; exec bash -c {script}");
    let request =
        JobRequest { entrypoint: entrypoint.clone(), id: None, runtime_env, fields: Map::new(), max_retries: 0 };
    let (submission, jobs) = (context.launcher.submission(request).await?, cluster.jobs().await?);
    let id = jobs.submit(&submission).await?.id;
    let echo = format!("Running entrypoint for job {id}: {entrypoint}\n");
    let (mut text, mut has_begun) = (String::new(), false);
    let mut whole = String::new();
    let show = |more: &str| {
        text += &more.replace(&echo, "");
        if let Some(at) = text.find(MARK).filter(|_| !has_begun) {
            (text, has_begun) = (text.split_off(at + MARK.len()), true);
        }
        if has_begun && context.json {
            context.progress.pass_on_text("head", "stdout", &text);
            whole += &std::mem::take(&mut text);
        } else if has_begun {
            output::write(std::mem::take(&mut text));
        }
    };
    let Some(ended) = unless_interrupted(jobs.follow(&id, show)).await? else {
        jobs.stop(&id, false).await?;
        return Err(Error::new(ErrorKind::Interrupted, "interrupted; the command is told to stop"));
    };
    let ended = ended?;
    if ended.driver_exit_code.is_none() && ended.exit_status() != 0 {
        context.progress.note(outcome(&ended));
    }
    let status = ended.exit_status();
    let head = json!({"node": "head", "status": status, "stdout": whole + &text, "stderr": ""});
    context.result(&json!({"status": status, "nodes": [head]}), String::new);
    Ok(status)
}
