//! A user's command on nodes: with this process's terminal, or with its output gathered.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use data_encoding::BASE64;
use futures_util::StreamExt;
use raylift_core::api::{Error, ErrorKind, ExecRequest, Result};
use raylift_core::text::neutralise;
use raylift_runtime::{ClusterService, Exec, NodeHandle};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::context::Context;
use crate::output::{err, out};

const NODES_AT_ONCE: usize = 128;
/// What ssh exits with where it cannot reach a host.
pub(super) const UNREACHABLE: u8 = 255;

pub(super) fn exit_code(status: ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .and_then(|code| code.try_into().ok())
        .unwrap_or(1)
}

/// Runs a command with this process's own input and output.
pub(super) async fn attached(node: &NodeHandle, exec: &Exec) -> Result<ExitStatus> {
    let mut child = node.command(exec).await?.stdin(Stdio::inherit()).spawn()?;
    // Ctrl-C is for the command, which gets it from the terminal too.
    let mut interrupt = signal(SignalKind::interrupt())?;
    loop {
        tokio::select! {
            status = child.wait() => return Ok(status?),
            _ = interrupt.recv() => {
                let pid = child.id().and_then(|pid| rustix::process::Pid::from_raw(pid.cast_signed()));
                if let Some(pid) = pid.filter(|_| !std::io::stdin().is_terminal()) {
                    let _ = rustix::process::kill_process(pid, rustix::process::Signal::INT);
                }
            }
        }
    }
}

#[derive(Default, Serialize)]
struct Captured {
    node: String,
    status: u8,
    stdout: String,
    stderr: String,
}

/// Prints each line as it comes, or with `--json` keeps them all.
pub(crate) async fn follow(
    context: &Context,
    from: Option<impl AsyncRead + Unpin>,
    node: &str,
    (stream, print): (&str, fn(String)),
    ended: watch::Receiver<bool>,
) -> String {
    let (mut from, mut pending, mut kept) = (
        from.expect("the output is piped"),
        Vec::new(),
        String::new(),
    );
    // A progress bar redraws itself after a carriage return.
    let ends_piece = |byte: &u8| *byte == b'\n' || (context.json && *byte == b'\r');
    // What the command left in the background may hold the pipe open for ever.
    let given_up = async {
        let _ = ended.clone().wait_for(|ended| *ended).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    };
    tokio::pin!(given_up);
    loop {
        let seen = pending.len();
        pending.reserve(1 << 14);
        let more = tokio::select! {
            biased;
            read = from.read_buf(&mut pending) => matches!(read, Ok(1..)),
            () = &mut given_up => false,
        };
        let whole = pending[seen..]
            .iter()
            .rposition(ends_piece)
            .map_or(0, |at| seen + at + 1);
        let piece: Vec<_> = pending
            .drain(..if more { whole } else { pending.len() })
            .collect();
        let text = String::from_utf8_lossy(&piece);
        if context.json {
            context.progress.pass_on_text(node, stream, &text);
            kept += &text;
        } else {
            text.lines()
                .for_each(|line| print(format!("{node} | {}", line.trim_end_matches('\r'))));
        }
        if !more {
            return kept;
        }
    }
}

/// The status is that of the first node on which the command failed.
pub(super) async fn on_each(context: &Context, nodes: &[NodeHandle], exec: &Exec) -> Result<u8> {
    let capture = async |node: &NodeHandle| {
        let name = node.name.clone();
        let run = async {
            let mut child = node
                .command(exec)
                .await?
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()?;
            let (stdout, stderr, ended) = (
                child.stdout.take(),
                child.stderr.take(),
                watch::Sender::new(false),
            );
            let (stdout, stderr, status) = tokio::join!(
                follow(context, stdout, &name, ("stdout", out), ended.subscribe()),
                follow(context, stderr, &name, ("stderr", err), ended.subscribe()),
                async { (child.wait().await, ended.send_replace(true)).0 }
            );
            Ok((exit_code(status?), stdout, stderr))
        };
        let outcome: Result<_> = run.await;
        let (status, stdout, stderr) =
            outcome.unwrap_or_else(|error| (UNREACHABLE, String::new(), error.message.clone()));
        Captured {
            node: name,
            status,
            stdout,
            stderr,
        }
    };
    let results: Vec<_> = futures_util::stream::iter(nodes)
        .map(capture)
        .buffered(NODES_AT_ONCE)
        .collect()
        .await;
    Ok(conclude(context, &results))
}

/// The same through a server. One node's output is passed on as it is.
pub(super) async fn through_server(
    context: &Context,
    remote: &dyn ClusterService,
    request: &ExecRequest,
) -> Result<u8> {
    let (mut events, mut results) = (
        remote.exec(request).await?.events,
        BTreeMap::<String, Captured>::new(),
    );
    while let Some(event) = events.next().await {
        let (name, is_error) = (
            neutralise(event["node"].as_str().unwrap_or_default()),
            event["stream"] == "stderr",
        );
        let (kind, text) = (
            event["event"].as_str().unwrap_or_default(),
            event["text"].as_str().unwrap_or_default(),
        );
        if kind == "end" {
            let results: Vec<_> = results.into_values().collect();
            let is_plain = !request.all_nodes
                && !context.json
                && results.iter().all(|result| result.stderr.is_empty());
            return Ok(if is_plain {
                results.first().map_or(0, |result| result.status)
            } else {
                conclude(context, &results)
            });
        } else if !["text", "exit"].contains(&kind) {
            continue;
        }
        let result = results.entry(name.clone()).or_insert(Captured {
            node: name.clone(),
            ..Captured::default()
        });
        result.status = event["status"]
            .as_u64()
            .and_then(|status| status.try_into().ok())
            .unwrap_or(UNREACHABLE);
        let exact = event["base64"]
            .as_str()
            .and_then(|encoded| BASE64.decode(encoded.as_bytes()).ok());
        if let Some(bytes) = exact.filter(|_| !context.json && !request.all_nodes && !is_error) {
            if !crate::output::write(bytes) {
                return Ok(0);
            }
            continue;
        }
        *(if is_error {
            &mut result.stderr
        } else {
            &mut result.stdout
        }) += text;
        if context.json {
            context
                .progress
                .pass_on_text(&name, if is_error { "stderr" } else { "stdout" }, text);
        } else {
            for (kept, is_error) in [(&mut result.stdout, false), (&mut result.stderr, true)] {
                let whole = if request.all_nodes && kind == "text" {
                    kept.rfind('\n').map_or(0, |at| at + 1)
                } else {
                    kept.len()
                };
                let piece: String = kept.drain(..whole).collect();
                let piece = if request.all_nodes {
                    piece
                        .lines()
                        .map(|line| format!("{name} | {line}\n"))
                        .collect()
                } else {
                    piece
                };
                if is_error {
                    let _ = std::io::Write::write_all(&mut std::io::stderr(), piece.as_bytes());
                } else if !crate::output::write(&piece) {
                    return Ok(0);
                }
            }
        }
        result.stderr += &neutralise(event["error"]["message"].as_str().unwrap_or_default());
    }
    Err(Error::new(
        ErrorKind::Transient,
        "the server's connection ended before the command did",
    ))
}

fn conclude(context: &Context, results: &[Captured]) -> u8 {
    let status = results
        .iter()
        .map(|result| result.status)
        .find(|status| *status != 0)
        .unwrap_or(0);
    context.result(
        &serde_json::json!({"status": status, "nodes": results}),
        String::new,
    );
    for failed in results
        .iter()
        .filter(|result| result.status != 0 && !context.json)
    {
        err(if failed.stderr.is_empty() {
            format!("node `{}`: exit status {}", failed.node, failed.status)
        } else {
            failed.stderr.clone()
        });
    }
    status
}
