use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use clap::{Args, ValueEnum};
use raylift_core::shell::quote;
use raylift_runtime::cluster::{DownOptions, Exec, Multiplexer, Node, Nodes, Purpose, RunEnv, UpOptions};
use raylift_runtime::{Cluster, ErrorKind, Result};
use raylift_server::wire::ExecRequest;
use serde_json::{Map, Value};

use super::remote::{UNREACHABLE, attached, exit_code, on_each, through_server};
use super::{ClusterArg, as_job, interruptible, shell_command};
use crate::context::Context;
use crate::output::{self, err};
use crate::target::Target;

/// Run a command on the head, or on every node, and pass on its exit status
#[derive(Args)]
pub(crate) struct ExecArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    /// One shell command in quotes, or after `--` a program and its arguments
    #[arg(required = true)]
    command: Vec<String>,
    /// Where on the node to run it
    #[arg(long, value_name = "WHERE", default_value = "auto")]
    run_env: Where,
    /// Run it on every node at once, with each line marked by its node
    #[arg(short = 'A', long, conflicts_with_all = ["node", "port_forward", "stop"])]
    all_nodes: bool,
    /// Run it on the node with this name or address
    #[arg(long, alias = "node-ip")]
    node: Option<String>,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Where {
    Auto,
    Host,
    #[value(alias = "container")]
    Docker,
}

/// What `exec`, `submit` and `attach` share.
#[derive(Args)]
pub(super) struct SessionArgs {
    /// First bring the cluster up, if it has no head
    #[arg(long)]
    start: bool,
    /// Use screen
    #[arg(long, conflicts_with = "tmux")]
    pub(super) screen: bool,
    /// Use tmux
    #[arg(long)]
    pub(super) tmux: bool,
    /// Forward this port from this computer to the node, or LOCAL:REMOTE; may be repeated
    #[arg(short, long, value_name = "PORT", value_parser = ports)]
    port_forward: Vec<(u16, u16)>,
    /// With --start, turn off Ray's usage reports
    #[arg(long)]
    disable_usage_stats: bool,
}

#[derive(Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    pub(super) session: SessionArgs,
    /// Remove the cluster once the command has ended
    #[arg(long, visible_alias = "down")]
    stop: bool,
}

fn ports(text: &str) -> Result<(u16, u16), std::num::ParseIntError> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    Ok((local.parse()?, remote.parse()?))
}

impl SessionArgs {
    pub(super) async fn open(&self, context: &Context, cluster: &ClusterArg) -> Result<Target> {
        if !self.start {
            return cluster.target(context).await;
        }
        // As in Ray, a running cluster is left as it is. Only `up` applies an edit, since it can ask.
        let is_pipe = std::fs::metadata(&cluster.cluster).is_ok_and(|found| !found.is_file() && !found.is_dir());
        // A pipe can be read only once.
        if !is_pipe
            && let Ok(cluster) = cluster.target(context).await
            && cluster.is_running().await
        {
            return Ok(cluster);
        }
        let cluster = cluster.target_for(context, Purpose::Launch).await?;
        if is_pipe && cluster.is_running().await {
            return Ok(cluster);
        }
        let options = UpOptions { disable_usage_stats: self.disable_usage_stats, ..UpOptions::default() };
        interruptible(context, &cluster, cluster.up(&options)).await?;
        context.progress.finish();
        Ok(cluster)
    }

    pub(super) fn exec(&self, context: &Context, command: String, run_env: RunEnv) -> Exec {
        let terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal() && !context.json;
        Exec { command, run_env, terminal, detach: None, forwards: self.port_forward.clone() }
    }

    fn refuse_without_shell(&self, cluster: &Target) -> Result<()> {
        as_job::refuse(
            cluster,
            &[("--screen", self.screen), ("--tmux", self.tmux), ("--port-forward", !self.port_forward.is_empty())],
        )
    }

    pub(super) fn multiplexer(&self, screen_args: Option<String>) -> Option<Multiplexer> {
        self.tmux
            .then_some(Multiplexer::Tmux)
            .or(self.screen.then(|| Multiplexer::Screen(screen_args.unwrap_or_default())))
    }
}

pub(super) async fn run(context: &Context, args: ExecArgs) -> Result<u8> {
    let command = shell_command(&args.command);
    let run_env = match args.run_env {
        Where::Auto => RunEnv::Auto,
        Where::Host => RunEnv::Host,
        Where::Docker => RunEnv::Container,
    };
    let session = &args.run.session;
    let target = session.open(context, &args.cluster).await?;
    if let Target::There(remote) = &target
        && remote.status().await?.controller.is_some()
    {
        session.refuse_without_shell(&target)?;
        let request = ExecRequest { command, node: args.node, all_nodes: args.all_nodes, run_env };
        let status = through_server(context, remote, &request).await?;
        return Ok(args.run.end(context, &target, status).await);
    }
    let Some(cluster) = target.here().filter(|_| target.has_shells()) else {
        let flags =
            [("--all-nodes", args.all_nodes), ("--node", args.node.is_some()), ("--run-env", run_env != RunEnv::Auto)];
        as_job::refuse(&target, &flags)?;
        return args.run.as_job(context, &target, &command, Map::new()).await;
    };
    // With no command, forwarded ports stay open until Ctrl-C.
    let command = if command.is_empty() && session.port_forward.is_empty() { ":".into() } else { command };
    let exec = Exec { detach: session.multiplexer(None), ..session.exec(context, command, run_env) };
    if args.all_nodes {
        let (nodes, exec) = (cluster.nodes(&Nodes::All).await?, Exec { terminal: false, ..exec });
        return cluster.while_in_use(on_each(context, &nodes, &exec)).await;
    }
    let node = cluster.node(&args.node.map_or(Nodes::Head, Nodes::One)).await?;
    args.run.finish(context, &args.cluster, cluster, node, exec).await
}

impl RunArgs {
    /// Runs the command, and then does what `--stop` and a multiplexer call for.
    pub(super) async fn finish(
        &self,
        context: &Context,
        typed: &ClusterArg,
        cluster: &Cluster,
        node: Node,
        mut exec: Exec,
    ) -> Result<u8> {
        let done = format!("/tmp/raylift-done-{:016x}", fastrand::u64(..));
        if self.stop && exec.detach.is_some() {
            exec.command = format!("(:; {}\n); touch {done}", exec.command);
        }
        let run =
            async { if context.json { on_each(context, &[node], &exec).await } else { attached(&node, &exec).await } };
        let status = cluster.while_in_use(run).await?;
        let (program, name) = (context.program(), quote(cluster.name().as_str()));
        match &exec.detach {
            Some(multiplexer) if status == 0 => {
                err(format!(
                    "it is running; see it with `{program} attach {name} --{}`",
                    if *multiplexer == Multiplexer::Tmux { "tmux" } else { "screen" }
                ));
                if self.stop {
                    stop_later(context, typed, &done)?;
                    err(
                        "this computer will remove the cluster when the command ends, so it must stay awake and connected",
                    );
                }
            }
            None => return Ok(self.end(context, &Target::Here(cluster.clone()), status).await),
            Some(_) => {}
        }
        Ok(status)
    }

    pub(super) async fn as_job(
        &self,
        context: &Context,
        cluster: &Target,
        command: &str,
        runtime_env: Map<String, Value>,
    ) -> Result<u8> {
        self.session.refuse_without_shell(cluster)?;
        let status = as_job::run(context, cluster, command, runtime_env).await?;
        Ok(self.end(context, cluster, status).await)
    }

    /// Does what `--stop` says. With `--json`, stdout has had its one document.
    async fn end(&self, context: &Context, cluster: &Target, status: u8) -> u8 {
        if !self.stop {
            return status;
        }
        let removal = interruptible(context, cluster, cluster.down(&DownOptions::default())).await;
        context.progress.finish();
        removal.map_or_else(|error| output::explain(&error), |_| status)
    }
}

fn stop_later(context: &Context, typed: &ClusterArg, file: &str) -> Result<()> {
    let mut waiter = std::process::Command::new("nohup");
    waiter.arg(&context.launcher.env.program).args(["down", "--no-server", "--yes", "--after", file]);
    waiter
        .args(typed.naming.cluster_name.iter().map(|name| format!("--cluster-name={name}")))
        .args(["--", &typed.cluster]);
    let input = if context.launcher.source(&typed.cluster)?.is_input() { Stdio::inherit() } else { Stdio::null() };
    waiter.stdin(input).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()?;
    Ok(())
}

/// Outlasts a lost connection, but not the cluster.
pub(super) async fn await_file(cluster: &Cluster, file: &str) -> Result<()> {
    let command = format!("until rm {} 2>/dev/null; do sleep 0.5; done", quote(file));
    let exec = Exec { command, ..Exec::default() };
    loop {
        match async { Ok(cluster.node(&Nodes::Head).await?.command(&exec).await?.status().await?) }.await {
            Ok(status) if status.success() => return Ok(()),
            Ok(status) if exit_code(status) != UNREACHABLE => {
                return Err(raylift_runtime::Error::new(ErrorKind::Cancelled, "the wait was ended"));
            }
            Err::<_, raylift_runtime::Error>(error) if error.kind == ErrorKind::NotFound => return Err(error),
            _ => tokio::time::sleep(Duration::from_secs(10)).await,
        }
    }
}
