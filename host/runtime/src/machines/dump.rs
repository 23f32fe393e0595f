//! Archives of logs and state, for a bug report.

use std::io::{Seek, Write};

use futures_util::future::join_all;
use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::config::Config;
use raylift_remote::node::log;
use raylift_remote::scripts;
use raylift_sys::{Reporter, UserScope};
use tokio::io::AsyncWriteExt;

use super::node::NodeHandle;

#[derive(Debug, Clone, Copy)]
pub struct DumpParts {
    pub logs: bool,
    pub debug_state: bool,
    pub pip: bool,
    pub processes: bool,
    /// The processes' arguments.
    pub arguments: bool,
}

impl DumpParts {
    fn names(self) -> Vec<&'static str> {
        let all = [
            (self.logs, "logs"),
            (self.debug_state, "debug-state"),
            (self.pip, "pip"),
            (self.processes, "processes"),
            (self.arguments, "arguments"),
        ];
        all.into_iter()
            .filter_map(|(wanted, name)| wanted.then_some(name))
            .collect()
    }
}

fn script() -> String {
    [scripts::NODE_DIR, scripts::FIND_RAY, scripts::DUMP].concat()
}

fn failed() -> Error {
    Error::new(ErrorKind::NodeFailed, "`tar` could not write the archive")
}

/// A `.tar.gz` of the Ray on this machine, in a file with no name.
pub async fn dump_this_machine(user: &UserScope, parts: DumpParts) -> Result<std::fs::File> {
    let mut file = tempfile::tempfile()?;
    let status = user
        .command("bash")
        .args(["-c", &script(), "raylift-output", "", ""])
        .args(parts.names())
        .stdout(file.try_clone()?)
        .status()
        .await?;
    file.rewind()?;
    if status.success() {
        Ok(file)
    } else {
        Err(failed())
    }
}

async fn dump_node(node: &NodeHandle, parts: DumpParts) -> Result<std::fs::File> {
    let (shell, temp_dir) = (
        node.shell()?,
        node.config().map_or("", Config::ray_temp_dir),
    );
    let args = [vec![shell.node.as_str(), temp_dir], parts.names()].concat();
    let mut session = shell
        .session_in_login_shell(&script(), &args, RunEnv::Auto)
        .await?;
    let mut file = tokio::fs::File::from_std(tempfile::tempfile()?);
    tokio::io::copy_buf(&mut session.output, &mut file).await?;
    file.flush().await?;
    if session.status.await? == 0 {
        Ok(file.into_std().await)
    } else {
        Err(failed())
    }
}

/// Writes a `.tar.gz` that holds one archive for each node, and gives how many it lacks.
/// A node that fails is left out with a warning.
pub async fn write_dump(
    reporter: &Reporter,
    nodes: &[NodeHandle],
    this_machine: Option<&UserScope>,
    parts: DumpParts,
    to: impl Write,
) -> Result<usize> {
    let mut dumps: Vec<_> = nodes
        .iter()
        .map(|node| node.name.as_str())
        .zip(join_all(nodes.iter().map(|node| dump_node(node, parts))).await)
        .collect();
    if let Some(user) = this_machine {
        dumps.push(("this-computer", dump_this_machine(user, parts).await));
    }
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(
        to,
        flate2::Compression::none(),
    ));
    let mut missing = dumps.len();
    for (name, dump) in dumps {
        let Some(mut file) = reporter.tolerate(
            dump.map_err(|error| error.context(format!("`{name}` is not in the archive"))),
        ) else {
            continue;
        };
        file.rewind()?;
        archive.append_file(log::file_name(name).replace(".log", ".tar.gz"), &mut file)?;
        missing -= 1;
    }
    archive.into_inner()?.finish()?;
    Ok(missing)
}
