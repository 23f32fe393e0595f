use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ExitStatus, Stdio};

use clap::{Args, ValueEnum};
use raylift_core::api::{DownRequest, Error, ErrorKind, Event, Result, RunEnv, UpRequest};
use raylift_core::shell::quote;
use raylift_runtime::{ClusterService, Exec, Multiplexer, NodeAccess, NodeHandle, Nodes, Purpose};
use raylift_sys::random_hex;
use serde_json::{Map, Value};

use super::failures::while_watching;
use super::ports::{port_pair, while_forwarding};
use super::remote::{attached, exit_code, on_each};
use super::{ClusterArg, as_job, interruptible, shell_command, sync, unless_interrupted};
use crate::context::Context;
use crate::output::{self, err};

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
    /// Run it on every node at once, with no input, and with each line marked by its node
    #[arg(short = 'A', long, conflicts_with_all = ["node", "port_forward", "stop"])]
    all_nodes: bool,
    /// Run it on the node with this name or address
    #[arg(long, alias = "node-ip")]
    node: Option<String>,
    #[command(flatten)]
    run: CommandArgs,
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
    /// First bring the cluster up if Ray is not running, and copy the mounts if they have changed
    #[arg(long)]
    start: bool,
    /// First copy the mounts to every node, if they have changed
    #[arg(long)]
    sync: bool,
    /// With --start, do not ask before a destructive or project-wide change
    #[arg(short, long, requires = "start")]
    yes: bool,
    /// Use screen
    #[arg(long, conflicts_with = "tmux")]
    pub(super) screen: bool,
    /// Use tmux
    #[arg(long)]
    pub(super) tmux: bool,
    /// Forward this port from this machine to the node, or LOCAL:REMOTE; may be repeated
    #[arg(short, long, value_name = "PORT", value_parser = port_pair)]
    pub(super) port_forward: Vec<(u16, u16)>,
    /// With --start, turn off Ray's usage reports
    #[arg(long)]
    disable_usage_stats: bool,
}

#[derive(Args)]
pub(super) struct CommandArgs {
    #[command(flatten)]
    pub(super) session: SessionArgs,
    /// Remove the cluster once the command has ended, unless it has other work
    #[arg(long, visible_alias = "down")]
    stop: bool,
}

impl SessionArgs {
    pub(super) async fn open(
        &self,
        context: &Context,
        typed: &ClusterArg,
    ) -> Result<Box<dyn ClusterService>> {
        if self.sync && !self.start {
            return sync::open_synced(context, typed).await;
        } else if !self.start {
            return typed.open(context).await;
        }
        let request = UpRequest {
            disable_usage_stats: self.disable_usage_stats,
            for_command: true,
            ..UpRequest::default()
        };
        let (source, for_use) = (
            super::source(context, &typed.cluster)?,
            typed.naming.open(context, Purpose::Use),
        );
        if let Some(cluster) = context
            .service()?
            .open_if_running(&source, &for_use, &request)
            .await?
        {
            return Ok(cluster);
        }
        let (cluster, confirm) = (
            typed.open_to_launch(context, self.yes).await?,
            context.confirm(self.yes),
        );
        interruptible(
            context,
            &*cluster,
            cluster.start_for_command(&request, confirm.as_ref()),
        )
        .await?;
        context.progress.finish();
        Ok(cluster)
    }

    pub(super) fn exec(&self, context: &Context, command: String, run_env: RunEnv) -> Exec {
        let terminal =
            std::io::stdin().is_terminal() && std::io::stdout().is_terminal() && !context.json;
        let id = Some(random_hex::<8>());
        Exec {
            command,
            id,
            marks_end: false,
            run_env,
            terminal,
            detach: None,
        }
    }

    pub(super) fn needs_shell(&self) -> bool {
        self.screen || self.tmux || !self.port_forward.is_empty()
    }

    async fn refuse_without_shell(&self, cluster: &dyn ClusterService) -> Result<()> {
        as_job::refuse(
            cluster,
            &[
                ("--screen", self.screen),
                ("--tmux", self.tmux),
                ("--port-forward", !self.port_forward.is_empty()),
            ],
        )
        .await
    }

    pub(super) fn multiplexer(&self, screen_args: Option<String>) -> Option<Multiplexer> {
        self.tmux.then_some(Multiplexer::Tmux).or(self
            .screen
            .then(|| Multiplexer::Screen(screen_args.unwrap_or_default())))
    }
}

pub(super) async fn run(context: &Context, args: ExecArgs) -> Result<u8> {
    if args.run.stop && args.command.len() > 1 && !std::env::args_os().any(|word| word == "--") {
        return Err(Error::new(
            ErrorKind::Usage,
            "it is not clear whether `--stop` is for raylift or for the command",
        )
        .hint("put the command in quotes, or after `--`"));
    }
    let command = shell_command(&args.command);
    let run_env = match args.run_env {
        Where::Auto => RunEnv::Auto,
        Where::Host => RunEnv::Host,
        Where::Docker => RunEnv::Container,
    };
    let session = &args.run.session;
    let target = session.open(context, &args.cluster).await?;
    let needs_nodes = args.all_nodes || args.node.is_some() || session.needs_shell();
    let Some(cluster) = as_job::node_access(context, &*target, needs_nodes).await? else {
        let flags = [
            ("--all-nodes", args.all_nodes),
            ("--node", args.node.is_some()),
            ("--run-env", run_env != RunEnv::Auto),
        ];
        as_job::refuse(&*target, &flags).await?;
        return args
            .run
            .as_job(context, &*target, &command, Map::new())
            .await;
    };
    let only_forwards = command.is_empty() && !session.port_forward.is_empty();
    let command = if command.is_empty() {
        ":".into()
    } else {
        command
    };
    let exec = Exec {
        detach: session.multiplexer(None),
        ..session.exec(context, command, run_env)
    };
    if args.all_nodes {
        let (nodes, exec) = (
            cluster.nodes(&Nodes::All).await?,
            Exec {
                terminal: false,
                ..exec
            },
        );
        return cluster.while_in_use(on_each(context, &nodes, &exec)).await;
    }
    let node = cluster
        .node(&args.node.map_or(Nodes::Head, Nodes::One))
        .await?;
    if only_forwards {
        let forward = while_forwarding(&node, &session.port_forward, std::future::pending());
        return unless_interrupted(cluster.while_in_use(forward))
            .await?
            .unwrap_or(Ok(0));
    }
    args.run
        .finish(context, &args.cluster, (&*target, &cluster), node, exec)
        .await
}

impl CommandArgs {
    /// Runs the command, and then does what `--stop` and a multiplexer call for.
    pub(super) async fn finish(
        &self,
        context: &Context,
        typed: &ClusterArg,
        (target, cluster): (&dyn ClusterService, &NodeAccess),
        node: NodeHandle,
        mut exec: Exec,
    ) -> Result<u8> {
        exec.marks_end = self.stop;
        if self.stop {
            cluster
                .check_may_remove()
                .map_err(|error| error.hint("leave out `--stop`"))?;
        }
        if self.stop && exec.detach.is_some() {
            let refusal = cluster.require_machines("`--stop` with `--tmux` or `--screen`");
            refusal.map_err(|error| error.hint("use `raylift run`, or `raylift.autostop`"))?;
        }
        let run = async {
            match context.json {
                true => Ok(ExitStatus::from_raw(
                    i32::from(on_each(context, std::slice::from_ref(&node), &exec).await?) << 8,
                )),
                false => attached(&node, &exec).await,
            }
        };
        let run = while_forwarding(&node, &self.session.port_forward, run);
        // A warning would garble a program that has the terminal.
        let outcome = match exec.terminal {
            true => cluster.while_in_use(run).await?,
            false => {
                cluster
                    .while_in_use(while_watching(context, target, run))
                    .await?
            }
        };
        let status = exit_code(outcome);
        let (program, name) = (context.program(), quote(cluster.name()));
        match &exec.detach {
            Some(multiplexer) if status == 0 => {
                err(format!(
                    "it is running; see it with `{program} attach {name} --{}`",
                    if *multiplexer == Multiplexer::Tmux {
                        "tmux"
                    } else {
                        "screen"
                    }
                ));
                if self.stop {
                    let id = exec.id.as_deref().unwrap_or_default();
                    cluster.defer_removal(id, &exec.command).await?;
                    stop_later(context, typed, id, &node)?;
                    err(
                        "this machine will remove the cluster when the command ends, so it must stay awake and connected",
                    );
                }
            }
            None => {
                let has_ended = self.stop && node.is_status_certain(&exec, outcome).await;
                return Ok(self.end(context, target, status, has_ended).await);
            }
            Some(_) => {}
        }
        Ok(status)
    }

    pub(super) async fn as_job(
        &self,
        context: &Context,
        cluster: &dyn ClusterService,
        command: &str,
        runtime_env: Map<String, Value>,
    ) -> Result<u8> {
        self.session.refuse_without_shell(cluster).await?;
        let status = as_job::run(context, cluster, command, runtime_env).await?;
        Ok(self.end(context, cluster, status, true).await)
    }

    /// Does what `--stop` says. With `--json`, stdout has had its one document.
    async fn end(
        &self,
        context: &Context,
        cluster: &dyn ClusterService,
        status: u8,
        has_ended: bool,
    ) -> u8 {
        if !self.stop {
            return status;
        } else if !has_ended {
            let (name, program) = (cluster.name(), context.program());
            let message = format!(
                "cluster `{name}` is left running, since it is not known whether the command has ended"
            );
            let hint = format!("remove it with `{program} down {}`", quote(name));
            context.reporter.emit(Event::Warning {
                message,
                hint: Some(hint),
            });
            return status;
        }
        let options = DownRequest {
            unless_busy: true,
            ..DownRequest::default()
        };
        let removal = interruptible(context, cluster, cluster.down(&options, None)).await;
        context.progress.finish();
        match removal {
            Err(error) if error.kind == ErrorKind::Conflict => {
                context.reporter.emit(Event::Warning {
                    message: error.message.clone(),
                    hint: error.hint.clone(),
                });
                status
            }
            removal => removal.map_or_else(|error| output::explain(&error), |_| status),
        }
    }
}

fn stop_later(context: &Context, typed: &ClusterArg, id: &str, node: &NodeHandle) -> Result<()> {
    let mut waiter = std::process::Command::new("nohup");
    waiter
        .arg(&context.local.env().program)
        .args(["down", "--yes", "--after", id]);
    waiter.args(context.server()?.is_none().then_some("--no-server"));
    waiter.args(
        context
            .tenant
            .iter()
            .map(|tenant| format!("--tenant={tenant}")),
    );
    waiter.args((!node.head).then(|| format!("--after-on={}", node.name)));
    waiter
        .args(
            typed
                .naming
                .cluster_name
                .iter()
                .map(|name| format!("--cluster-name={name}")),
        )
        .args(["--", &typed.cluster]);
    let input = if super::source(context, &typed.cluster)?.is_input() {
        Stdio::inherit()
    } else {
        Stdio::null()
    };
    waiter
        .stdin(input)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    Ok(())
}
