use std::path::PathBuf;

use clap::Args;
use fs_err::os::unix::fs::OpenOptionsExt;
use raylift_core::api::{Error, ErrorKind, Event, Result};
use raylift_core::names::slug;
use raylift_runtime::{DumpParts, Nodes, Purpose, dump_this_machine, write_dump};
use raylift_sys::unix_time;

use super::Naming;
use crate::context::Context;

/// Collect the nodes' logs and state into an archive
#[derive(Args)]
#[command(disable_help_flag = true)]
pub(crate) struct ClusterDumpArgs {
    /// A cluster file, or the name of a known cluster
    #[arg(required_unless_present = "host", value_hint = clap::ValueHint::FilePath)]
    cluster: Option<String>,
    #[command(flatten)]
    naming: Naming,
    /// These hosts, separated by commas. With a cluster, only these of its nodes
    #[arg(short, long, visible_alias = "node", value_delimiter = ',')]
    host: Vec<String>,
    /// The user for --host
    #[arg(short = 'U', long, conflicts_with = "cluster")]
    ssh_user: Option<String>,
    /// The private key for --host
    #[arg(short = 'K', long, conflicts_with = "cluster")]
    ssh_key: Option<String>,
    /// The container in which Ray runs, for --host
    #[arg(short, long, value_name = "NAME", conflicts_with = "cluster")]
    docker: Option<String>,
    /// Include this machine [default: without a cluster]
    #[arg(short = 'L', long)]
    local: bool,
    #[command(flatten)]
    contents: ArchiveArgs,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
}

/// Collect this machine's Ray logs and state into an archive
#[derive(Args)]
pub(crate) struct LocalDumpArgs {
    /// Write the archive to stdout
    #[arg(short = 'S', long, conflicts_with_all = ["output", "json"])]
    stream: bool,
    #[command(flatten)]
    contents: ArchiveArgs,
}

#[derive(Args)]
struct ArchiveArgs {
    /// Where to write the archive
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Leave out Ray's logs
    #[arg(long)]
    no_logs: bool,
    /// Leave out Ray's debug state
    #[arg(long)]
    no_debug_state: bool,
    /// Leave out the list of Python packages
    #[arg(long)]
    no_pip: bool,
    /// Leave out the list of Ray's processes
    #[arg(long)]
    no_processes: bool,
    /// Leave out those processes' arguments
    #[arg(long)]
    no_processes_verbose: bool,
    // Ray also has a flag for each default, and one for a temporary file that raylift does not need.
    #[arg(long, hide = true, overrides_with = "no_logs")]
    logs: bool,
    #[arg(long, hide = true, overrides_with = "no_debug_state")]
    debug_state: bool,
    #[arg(long, hide = true, overrides_with = "no_pip")]
    pip: bool,
    #[arg(long, hide = true, overrides_with = "no_processes")]
    processes: bool,
    #[arg(long, hide = true, overrides_with = "no_processes_verbose")]
    processes_verbose: bool,
    #[arg(short = 'T', long, hide = true)]
    tempfile: Option<PathBuf>,
}

impl ArchiveArgs {
    fn parts(&self, context: &Context) -> DumpParts {
        let parts = DumpParts {
            logs: !self.no_logs,
            debug_state: !self.no_debug_state,
            pip: !self.no_pip,
            processes: !self.no_processes,
            arguments: !self.no_processes_verbose,
        };
        let held = [
            (parts.logs, "Ray's logs, with what your programs printed"),
            (parts.debug_state, "Ray's debug state"),
            (parts.pip, "the installed Python packages"),
            (
                parts.processes && parts.arguments,
                "Ray's processes, with their arguments",
            ),
            (parts.processes && !parts.arguments, "Ray's processes"),
        ];
        let held: Vec<_> = held
            .into_iter()
            .filter_map(|(included, what)| included.then_some(what))
            .collect();
        context.progress.show(&Event::Warning {
            message: format!("the archive holds {}", held.join("; ")),
            hint: Some("look through it before you share it".into()),
        });
        parts
    }

    fn create(&self, name: &str) -> Result<fs_err::File> {
        let seconds = unix_time();
        let path = self
            .output
            .clone()
            .unwrap_or_else(|| format!("{}-{seconds}.tar.gz", slug(name, 60)).into());
        Ok(fs_err::OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path)?)
    }
}

fn created(context: &Context, file: &fs_err::File) -> u8 {
    let path = file.path().display().to_string();
    context.result(&serde_json::json!({"path": path}), || {
        format!("created `{path}`")
    })
}

pub(super) async fn cluster(context: &Context, args: ClusterDumpArgs) -> Result<u8> {
    let (mut name, mut nodes) = ("ray-dump".to_owned(), Vec::new());
    if let Some(typed) = &args.cluster {
        let cluster = super::open(
            context,
            Some(typed),
            args.naming.open(context, Purpose::Use),
        )
        .await?;
        let cluster = cluster.node_access().await?;
        name = cluster.name().to_string();
        for which in args
            .host
            .iter()
            .cloned()
            .map(Nodes::One)
            .chain(args.host.is_empty().then_some(Nodes::All))
        {
            nodes.extend(cluster.nodes(&which).await?);
        }
    } else {
        for host in &args.host {
            nodes.push(context.local.bare_host(
                host.trim(),
                args.ssh_user.clone(),
                args.ssh_key.as_deref(),
                args.docker.clone(),
            )?);
        }
    }
    let (parts, file) = (args.contents.parts(context), args.contents.create(&name)?);
    match write_dump(
        &context.reporter,
        &nodes,
        (args.local || args.cluster.is_none()).then_some(&context.user),
        parts,
        &file,
    )
    .await?
    {
        0 => Ok(created(context, &file)),
        missing => Err(Error::new(
            ErrorKind::NodeFailed,
            format!(
                "created `{}`, but it lacks {}",
                file.path().display(),
                raylift_core::text::count(missing, "host")
            ),
        )),
    }
}

pub(super) async fn local(context: &Context, args: LocalDumpArgs) -> Result<u8> {
    let mut archive = dump_this_machine(&context.user, args.contents.parts(context)).await?;
    if args.stream {
        std::io::copy(&mut archive, &mut std::io::stdout())?;
        return Ok(0);
    }
    let mut file = args.contents.create("ray-dump")?;
    std::io::copy(&mut archive, &mut file)?;
    Ok(created(context, &file))
}
