//! The commands. Each has its arguments, whose comments are its help, and one function.

mod as_job;
mod attach;
mod audit;
mod backup;
mod dashboard;
mod demo;
mod describe;
mod doctor;
mod down;
mod dump;
mod exec;
mod failures;
mod follow_run;
pub(crate) mod help;
mod init;
mod inspect;
mod job;
mod job_files;
mod job_history;
mod kill;
mod list;
mod login;
mod logs;
pub(crate) mod manifests;
mod monitor;
mod operation;
mod plugin;
mod ports;
mod power;
mod proxy;
mod remote;
mod request;
mod rsync;
mod run;
mod runs;
mod secret;
pub(crate) mod serve;
mod status;
mod submit;
mod sync;
mod tenant;
mod terminal;
mod token;
mod tunnel;
mod up;
mod usage;
mod user;
mod validate;
mod wait;

use std::io::IsTerminal;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Overrides;
use raylift_core::shell::quote;
use raylift_core::text::quoted;
use raylift_runtime::{
    ClusterService, ClusterSource, LeftRunning, NodeAccess, OpenOptions, Purpose,
};
use tokio::signal::unix::{SignalKind, signal};

pub(crate) use self::submit::sort_words;
use crate::context::Context;
use crate::options::Global;

/// Launch and run Ray clusters, from the files that you have for `ray up`.
#[derive(Parser)]
#[command(name = "raylift", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) global: Global,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    #[command(aliases = ["create-or-update", "create_or_update"])]
    Up(up::UpArgs),
    #[command(alias = "teardown")]
    Down(down::DownArgs),
    /// Power a cluster's machines off, and keep their disks
    Stop(power::PowerArgs),
    /// Power a stopped cluster on, and start Ray
    Start(power::PowerArgs),
    Status(status::StatusArgs),
    Wait(wait::WaitArgs),
    List(list::ListArgs),
    #[command(subcommand)]
    Job(job::JobCommand),
    Run(Box<run::RunArgs>),
    #[command(subcommand)]
    Runs(runs::RunsCommand),
    Monitor(monitor::MonitorArgs),
    RequestResources(request::RequestArgs),
    Exec(exec::ExecArgs),
    Submit(submit::SubmitArgs),
    Attach(attach::AttachArgs),
    Sync(sync::SyncArgs),
    /// Copy the mounts to every node, or a path to the head or to other nodes
    #[command(alias = "rsync_up")]
    RsyncUp(rsync::RsyncArgs),
    /// Copy files from the head or from other nodes, and keep those that have changed here
    #[command(alias = "rsync_down")]
    RsyncDown(rsync::RsyncArgs),
    Dashboard(dashboard::DashboardArgs),
    Tunnel(tunnel::TunnelArgs),
    /// Print the variables with which Python connects to a local or managed cluster
    Env(ClusterArg),
    Logs(logs::LogsArgs),
    /// Print the head's address
    #[command(alias = "get_head_ip")]
    GetHeadIp(ClusterArg),
    /// Print the workers' addresses
    #[command(alias = "get_worker_ips")]
    GetWorkerIps(ClusterArg),
    /// Print an ssh_config entry for each node, for editors and other tools
    SshConfig(ClusterArg),
    Init(init::InitArgs),
    Validate(validate::ValidateArgs),
    Config(describe::ConfigArgs),
    /// Print a JSON Schema for cluster files, with the sections of every installed provider
    Schema,
    Render(manifests::RenderArgs),
    Import(manifests::ImportArgs),
    /// Check tools, credentials, connections and versions, without creating anything
    Doctor(ClusterArg),
    #[command(alias = "kill_random_node")]
    KillRandomNode(kill::KillArgs),
    #[command(alias = "cluster_dump")]
    ClusterDump(dump::ClusterDumpArgs),
    #[command(alias = "local_dump")]
    LocalDump(dump::LocalDumpArgs),
    #[command(subcommand)]
    Secret(secret::SecretCommand),
    #[command(subcommand)]
    Plugin(plugin::PluginCommand),
    Login(login::LoginArgs),
    /// Forget the server, and work from this machine again
    Logout,
    #[command(subcommand)]
    Operation(operation::OperationCommand),
    #[command(subcommand)]
    Tenant(tenant::TenantCommand),
    #[command(subcommand)]
    Token(token::TokenCommand),
    #[command(subcommand)]
    User(user::UserCommand),
    Usage(usage::UsageArgs),
    Audit(audit::AuditArgs),
    Backup(backup::BackupArgs),
    Serve(serve::ServeArgs),
    /// Bring up three nodes on this machine, run a job on them, and remove them
    Demo,
    /// Carry an SSH connection to a node through a server, as the `ProxyCommand` of `ssh-config`
    #[command(hide = true)]
    SshProxy(proxy::ProxyArgs),
    /// Be rsync's remote shell, for a node behind a server
    #[command(hide = true)]
    RsyncShell(proxy::ProxyArgs),
    /// Write the manual pages
    #[command(hide = true)]
    Man {
        directory: std::path::PathBuf,
    },
    /// Print a completion script for a shell
    Completions {
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Returns the exit status.
    pub(crate) async fn run(self, context: &Context) -> Result<u8> {
        match self {
            Self::Up(args) => up::run(context, args).await,
            Self::Down(args) => down::run(context, args).await,
            Self::Stop(args) => power::stop(context, args).await,
            Self::Start(args) => power::start(context, args).await,
            Self::Status(args) => status::run(context, args).await,
            Self::Wait(args) => wait::run(context, args).await,
            Self::Render(args) => manifests::render(context, args).await,
            Self::Import(args) => manifests::import(context, args).await,
            Self::Job(command) => job::run(context, command).await,
            Self::Run(args) => run::run(context, *args).await,
            Self::Runs(command) => runs::run(context, command).await,
            Self::Monitor(args) => monitor::run(context, args).await,
            Self::RequestResources(args) => request::run(context, args).await,
            Self::List(args) => list::run(context, args).await,
            Self::Exec(args) => exec::run(context, args).await,
            Self::Submit(args) => submit::run(context, args).await,
            Self::Attach(args) => attach::run(context, args).await,
            Self::Sync(args) => sync::run(context, args).await,
            Self::RsyncUp(args) => rsync::up(context, args).await,
            Self::RsyncDown(args) => rsync::down(context, args).await,
            Self::Dashboard(args) => dashboard::run(context, args).await,
            Self::Env(cluster) => inspect::env(context, cluster).await,
            Self::Logs(args) => logs::run(context, args).await,
            Self::GetHeadIp(cluster) => inspect::head_ip(context, cluster).await,
            Self::GetWorkerIps(cluster) => inspect::worker_ips(context, cluster).await,
            Self::SshConfig(cluster) => inspect::ssh_config(context, cluster).await,
            Self::Init(args) => init::run(context, args),
            Self::Validate(args) => validate::run(context, args).await,
            Self::Doctor(cluster) => doctor::run(context, cluster).await,
            Self::KillRandomNode(args) => kill::run(context, args).await,
            Self::ClusterDump(args) => dump::cluster(context, args).await,
            Self::LocalDump(args) => dump::local(context, args).await,
            Self::Secret(command) => secret::run(context, command).await,
            Self::Plugin(command) => plugin::run(context, command).await,
            Self::Tunnel(args) => tunnel::run(context, args).await,
            Self::Config(args) => describe::config(context, args).await,
            Self::Schema => describe::schema(context).await,
            Self::Login(args) => login::run(context, args).await,
            Self::Logout => login::log_out(context).await,
            Self::Operation(command) => operation::run(context, command).await,
            Self::Tenant(command) => tenant::run(context, command).await,
            Self::Token(command) => token::run(context, command).await,
            Self::User(command) => user::run(context, command).await,
            Self::Usage(args) => usage::run(context, args).await,
            Self::Audit(args) => audit::run(context, args).await,
            Self::Backup(args) => backup::run(context, args).await,
            Self::Serve(args) => serve::run(context, args).await,
            Self::SshProxy(args) => proxy::ssh_proxy(context, args).await,
            Self::RsyncShell(args) => proxy::rsync_shell(context, args).await,
            Self::Demo => demo::run(context).await,
            Self::Man { directory } => describe::man(context, &directory),
            Self::Completions { shell } => Ok(describe::completions(context, shell)),
        }
    }
}

#[derive(Args)]
pub(crate) struct ClusterArg {
    /// A cluster file, or the name of a known cluster
    #[arg(value_hint = clap::ValueHint::FilePath)]
    cluster: String,
    #[command(flatten)]
    naming: Naming,
}

#[derive(Args)]
struct Naming {
    /// Use this name in place of the file's
    #[arg(short = 'n', long, value_name = "NAME")]
    cluster_name: Option<String>,
    /// Ask the provider again for what an earlier run cached
    #[arg(long)]
    no_config_cache: bool,
    /// Fail unless the plugin is built in, or pinned in raylift.lock
    #[arg(long)]
    locked: bool,
}

impl Naming {
    fn open(&self, context: &Context, purpose: Purpose) -> OpenOptions {
        OpenOptions {
            purpose,
            overrides: Overrides {
                cluster_name: self.cluster_name.clone(),
                ..Overrides::default()
            },
            no_config_cache: self.no_config_cache,
            quiet: false,
            locked: self.locked,
            confirm: None,
            consent: (purpose != Purpose::Use && context.can_ask())
                .then(|| plugin::consent_to_file(context)),
        }
    }
}

impl ClusterArg {
    async fn node_access(&self, context: &Context) -> Result<NodeAccess> {
        self.open(context).await?.node_access().await
    }

    async fn open_to_launch(
        &self,
        context: &Context,
        yes: bool,
    ) -> Result<Box<dyn ClusterService>> {
        let options = OpenOptions {
            confirm: context.confirm(yes),
            ..self.naming.open(context, Purpose::Launch)
        };
        open(context, Some(&self.cluster), options).await
    }

    async fn open(&self, context: &Context) -> Result<Box<dyn ClusterService>> {
        open(
            context,
            Some(&self.cluster),
            self.naming.open(context, Purpose::Use),
        )
        .await
    }
}

/// On a server, any word that is no file may be a cluster's name.
fn source(context: &Context, typed: &str) -> Result<ClusterSource> {
    let found = context.local.source(typed);
    if context.server()?.is_some() {
        Ok(found.unwrap_or(ClusterSource::Name(typed.to_owned())))
    } else {
        found
    }
}

async fn open(
    context: &Context,
    typed: Option<&str>,
    options: OpenOptions,
) -> Result<Box<dyn ClusterService>> {
    let source = typed.map_or(Ok(ClusterSource::Default), |typed| source(context, typed))?;
    context.service()?.open(&source, &options).await
}

/// Seconds, or a time with its unit. It is capped, so that a deadline cannot overflow.
fn duration(typed: &str) -> Result<Duration, &'static str> {
    let read = typed
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(typed));
    read.map(|time| time.min(Duration::from_secs(u32::MAX.into())))
        .or(Err("give seconds, or a time such as 5m or 30d"))
}

/// Words after `--` as one shell command. A single word is one already.
fn shell_command(words: &[String]) -> String {
    match words {
        [command] => command.clone(),
        words => words
            .iter()
            .map(|word| quote(word))
            .collect::<Vec<_>>()
            .join(" "),
    }
}

/// None where a signal to end, other than Ctrl-C, came first.
async fn unless_ended<T>(work: impl Future<Output = T>) -> Result<Option<T>> {
    let mut terminate = signal(SignalKind::terminate())?;
    // Under `nohup`, which leaves no terminal, a hang-up must stay ignored.
    let mut hangup = signal(if std::io::stderr().is_terminal() {
        SignalKind::hangup()
    } else {
        SignalKind::terminate()
    })?;
    Ok(tokio::select! {
        outcome = work => Some(outcome),
        _ = hangup.recv() => None,
        _ = terminate.recv() => None,
    })
}

/// None where Ctrl-C, or a signal to end, came first.
async fn unless_interrupted<T>(work: impl Future<Output = T>) -> Result<Option<T>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        outcome = unless_ended(work) => outcome,
        _ = interrupt.recv() => Ok(None),
    }
}

/// Runs a change to a cluster. Ctrl-C ends it, and says what is left running.
async fn interruptible<T>(
    context: &Context,
    cluster: &dyn ClusterService,
    change: impl Future<Output = Result<T>>,
) -> Result<T> {
    if let Some(outcome) = unless_interrupted(change).await? {
        return outcome;
    }
    let left = match unless_interrupted(cluster.left_running()).await? {
        Some(LeftRunning::Operation(id)) => {
            return Err(operation::left_running(context, id.as_deref()));
        }
        Some(LeftRunning::Nodes(nodes)) => nodes,
        None => None,
    };
    let (program, name) = (context.program(), quote(cluster.name()));
    let message = match left.as_deref() {
        Some([]) => "interrupted; the provider lists no node so far".to_owned(),
        Some(nodes) => format!(
            "interrupted; these nodes are left running: {}",
            quoted(nodes)
        ),
        None => "interrupted; the provider could not be asked what is left running".to_owned(),
    };
    Err(Error::new(ErrorKind::Interrupted, message).hint(format!(
        "run the command again to go on, or `{program} down {name}` to remove the cluster"
    )))
}
