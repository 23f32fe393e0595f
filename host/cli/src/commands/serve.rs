use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_server::{OidcConfig, ServerOptions};
use raylift_sys::Environment;
use tokio::signal::unix::{SignalKind, signal};

use crate::context::{BUILTINS, Context};
use crate::environment::raise_descriptor_limit;

/// Each controller holds a few.
const DESCRIPTORS: u64 = 1 << 20;

/// Run a server, through which tenants launch clusters with their own credentials and plugins
#[derive(Args)]
pub(crate) struct ServeArgs {
    /// Where it keeps everything [default: `server` in the state directory]
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::DirPath)]
    directory: Option<PathBuf>,
    /// For the API and the dashboard
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:8470")]
    listen: SocketAddr,
    /// For Ray's dashboards in a browser [default: the next port]
    #[arg(long, value_name = "PORT")]
    ray_port: Option<u16>,
    /// How browsers reach that port, where it is not at the server's own host; best on a domain of its own
    #[arg(long, value_name = "URL")]
    ray_url: Option<reqwest::Url>,
    /// A certificate chain in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Allow plain HTTP beyond loopback, for a proxy that adds TLS
    #[arg(long, conflicts_with = "tls_cert")]
    behind_proxy: bool,
    /// A YAML file that names an OpenID Connect provider, with which users sign in
    #[arg(long, value_name = "FILE")]
    oidc: Option<PathBuf>,
    /// The key that encrypts tenants' credentials [default: `key` in the directory]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// First unpack this backup, into a directory that has only the key
    #[arg(long, value_name = "FILE")]
    restore: Option<PathBuf>,
    /// Write a new token to `operator-token` in the directory, and revoke the one that was there
    #[arg(long)]
    new_operator_token: bool,
    /// Print the OpenAPI document, and start nothing
    #[arg(long)]
    openapi: bool,
}

/// More threads than processors, so that the system shares them out while a plugin computes.
pub(crate) fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from) + 2;
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_stack_size(8 << 20)
        .max_blocking_threads(4096)
        // Linux ends an `ssh` with the thread that started it, and `block_in_place` may leave any thread idle.
        .thread_keep_alive(std::time::Duration::MAX)
        .enable_all()
        .build()
}

pub(super) async fn run(context: &Context, args: ServeArgs) -> Result<u8> {
    if args.openapi {
        crate::output::json(&raylift_server::openapi());
        return Ok(0);
    } else if !args.listen.ip().is_loopback() && args.tls_cert.is_none() && !args.behind_proxy {
        let error = Error::new(
            ErrorKind::Usage,
            format!(
                "on {}, tokens would cross the network in the clear",
                args.listen
            ),
        );
        return Err(error.hint("give `--tls-cert` and `--tls-key`, or `--behind-proxy`"));
    }
    let env = Environment::clone(context.local.env());
    let next_port = if args.listen.port() == 0 {
        0
    } else {
        args.listen.port().wrapping_add(1)
    };
    let read_oidc = |path: PathBuf| {
        let config = OidcConfig::parse(&super::tenant::read_yaml(&path)?);
        config.map_err(|problem| {
            Error::new(
                ErrorKind::InvalidConfig,
                format!("in `{}`, {problem}", path.display()),
            )
        })
    };
    let options = ServerOptions {
        oidc: args.oidc.map(read_oidc).transpose()?,
        directory: args.directory.unwrap_or(env.dirs.state.join("server")),
        key_file: args.key_file,
        listen: args.listen,
        ray_listen: SocketAddr::new(args.listen.ip(), args.ray_port.unwrap_or(next_port)),
        ray_url: args.ray_url.map(String::from),
        tls: args.tls_cert.zip(args.tls_key),
        new_operator_token: args.new_operator_token,
    };
    if let Some(backup) = args.restore {
        raylift_server::restore(&backup, &options).await?;
    }
    raise_descriptor_limit(DESCRIPTORS);
    // With `-vv` there is one already.
    let _ = tracing_subscriber::fmt()
        .json()
        .flatten_event(true)
        .with_target(false)
        .with_writer(std::io::stderr)
        .try_init();
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let shutdown = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    raylift_server::serve(options, env, BUILTINS, shutdown)
        .await
        .map(|()| 0)
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn a_program_outlasts_the_idleness_of_the_thread_that_started_it() {
    use std::time::Duration;

    let outlasts = |runtime: tokio::runtime::Runtime| {
        let task = runtime.spawn(async {
            // Tokio's default is to end a thread after 10 s.
            let mut sleep = tokio::process::Command::new("sleep");
            raylift_sys::os::end_with_parent(sleep.arg("12"));
            let mut child = sleep.spawn().unwrap();
            tokio::task::block_in_place(|| std::thread::sleep(Duration::from_millis(500)));
            child.wait().await.unwrap().success()
        });
        runtime.block_on(task).unwrap()
    };
    let mut impatient = tokio::runtime::Builder::new_multi_thread();
    impatient
        .worker_threads(1)
        .thread_keep_alive(Duration::from_millis(10))
        .enable_all();
    assert!(!outlasts(impatient.build().unwrap()));
    assert!(outlasts(runtime().unwrap()));
}
