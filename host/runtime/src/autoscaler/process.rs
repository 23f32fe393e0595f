//! Starting a controller: as a process of its own, or as a task of a server.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, try_join_all};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::plan::{MachineState, Presence};
use raylift_core::text::Secret;
use raylift_plugin::machine::Verdict;
use raylift_remote::ssh::Connection;
use raylift_sys::backoff::Backoff;
use raylift_sys::{Dirs, Environment, Reporter, Sink, files};

use super::Controller;
use crate::cluster::{Cluster, Opened};
use crate::controller::{CREDENTIALS, ControllerConfig, keys, read_json};
use crate::event_log::event_log;
use crate::hosting::Hosting;
use crate::location::Connector;
use crate::machines::observe::{ObserveOptions, View, observe};
use crate::spec::{ClusterSpec, InlineCredentials, OnHead};

/// The argument that makes raylift a controller.
pub const CONTROL: &str = "__controller";

fn controlled(
    connector: &Connector,
    hosting: Option<&Arc<Hosting>>,
    spec: ClusterSpec,
    given: InlineCredentials,
) -> Result<Cluster> {
    let location = connector.connect(spec, given, true)?.convert();
    Ok(Cluster::new(
        connector,
        hosting,
        location,
        Opened {
            is_controller: true,
            ..Opened::default()
        },
    ))
}

/// A tenant's controller, to be run as a task of the server.
pub(crate) fn controller_task(
    tenant: &Connector,
    hosting: &Arc<Hosting>,
    directory: &Path,
) -> Result<BoxFuture<'static, ()>> {
    let connector = Connector {
        reporter: Reporter::new(event_log(directory.join("events.jsonl"))),
        ..tenant.clone()
    };
    let controller_config = ControllerConfig::read(directory)?;
    let given = controller_config.spec.decrypt_credentials(&connector.env)?;
    let cluster = controlled(
        &connector,
        Some(hosting),
        controller_config.spec.clone(),
        given,
    )?;
    Ok(Box::pin(
        Controller::new(&cluster, controller_config, directory).run(),
    ))
}

async fn open(
    mut env: Environment,
    builtins: &'static [&'static [u8]],
    directory: &Path,
    sink: Sink,
) -> Result<(Cluster, ControllerConfig)> {
    let controller_config = ControllerConfig::read(directory)?;
    let home = |name: &str| directory.join("home").join(name);
    let own = || Dirs {
        config: home("config"),
        data: home("data"),
        state: home("state"),
        cache: home("cache"),
        ..env.dirs.clone()
    };
    env.dirs = controller_config.dirs.clone().unwrap_or_else(own);
    let mut spec = controller_config.spec.clone();
    let key = Some(directory.join("secrets/key"))
        .filter(|key| key.exists())
        .unwrap_or_else(|| directory.join("key"));
    let public_key = fs_err::read_to_string(key.with_extension("pub"))
        .ok()
        .and_then(|line| keys::parse_key(&line));
    let (mounts, pristine) = (
        controller_config.mounts.clone(),
        controller_config.pristine.clone(),
    );
    let mut routes = controller_config.routes.clone();
    // A name that the head can look up may lead over a better network than the user's own logins do.
    for (name, route) in &mut routes {
        route.address.take_if(|_| {
            name.parse::<IpAddr>().is_err() && (name.as_str(), 0).to_socket_addrs().is_ok()
        });
    }
    spec.on_head = controller_config.dirs.is_none().then_some(OnHead {
        routes: Arc::new(routes),
        key,
        mounts,
        pristine,
        public_key,
    });

    let connector = Connector::for_user(env, builtins, Reporter::new(sink))?;
    // A head keeps a newer plugin than that of a colleague who is behind.
    if spec.on_head.is_some() {
        spec = connector.for_installed_plugin(spec).await;
    }
    let given: BTreeMap<String, String> = read_json(&directory.join(CREDENTIALS))?;
    let given = given
        .into_iter()
        .map(|(name, value)| (name, Secret::new(value)))
        .collect();
    Ok((
        controlled(&connector, None, spec, given)?,
        controller_config,
    ))
}

/// A role that `up` has just granted can take minutes to work.
async fn observe_once_permitted(cluster: &Cluster) -> Result<View> {
    let due = cluster
        .location
        .spec
        .prepared_data("permissions_due_s")
        .as_u64();
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
    loop {
        match observe(cluster, &ObserveOptions::default()).await {
            Err(error)
                if error.kind == ErrorKind::Denied && due > Some(raylift_sys::unix_time()) =>
            {
                tokio::time::sleep(backoff.next_wait()).await;
            }
            outcome => return outcome,
        }
    }
}

/// Does from the head all that scaling will need: list, log in, and read Ray's demand.
async fn verify(cluster: &Cluster, controller_config: &ControllerConfig) -> Result<()> {
    let view = observe_once_permitted(cluster).await.map_err(|mut error| {
        let hint =
            "the head has only its own identity, and the credentials that the cluster file gives";
        error.hint = Some(
            error
                .hint
                .take()
                .into_iter()
                .chain([hint.into()])
                .collect::<Vec<_>>()
                .join("; "),
        );
        error
    })?;
    let prepared = cluster.location.spec.prepared.as_ref();
    if prepared.is_some_and(|prepared| prepared.data["checks_on_head"] == true) {
        let checks = cluster.location.provider.checks().await?;
        if let Some(failed) = checks.into_iter().find(|it| it.verdict == Verdict::Error) {
            let mut error = Error::new(ErrorKind::Denied, failed.message);
            error.hint = failed.hint;
            return Err(error);
        }
    }
    let named = controller_config
        .hosts
        .iter()
        .map(|host| cluster.location.bare_shell(host));
    let named = named.filter(|shell| shell.transport.as_ssh().is_some_and(Connection::was_tried));
    let serving = view.observed.nodes.iter().zip(view.machines.values());
    let serving = serving
        .filter(|(node, _)| node.state == MachineState::Running && !node.applied.start.is_empty());
    // A few of each type stand for the rest.
    let nodes = serving
        .filter(|(node, _)| node.slot <= 4)
        .filter_map(|(_, found)| found.shell(0));
    try_join_all(named.chain(nodes).map(|shell| async move {
        shell.transport.open().await.map_err(|error| match error.kind {
            ErrorKind::Denied => {
                error.hint("name a key that the hosts accept, with no passphrase, in `raylift.controller_key`")
            }
            _ => error,
        })
    }))
    .await?;
    let problem = |message: &str| Err(Error::new(ErrorKind::NodeFailed, message));
    match (view.head(), &view.gcs) {
        (None, _) => {
            problem("the provider does not list the head there, so it may see another account")
        }
        _ if !cluster.config().raylift.wait_for_ray => Ok(()),
        (Some((head, _)), Some(gcs)) if head.ray == Presence::Alive => gcs.read().await.map(drop),
        _ => problem(
            view.observed
                .ray_trouble
                .as_deref()
                .unwrap_or("Ray cannot be reached"),
        ),
    }
}

/// Does `action` for the controller in `directory`: `load`, `prove`, `accept`, or `run`, which returns once the
/// cluster is gone.
pub async fn control(
    env: Environment,
    builtins: &'static [&'static [u8]],
    action: &str,
    directory: &Path,
) -> Result<()> {
    if action != "run" {
        let (cluster, controller_config) = open(env, builtins, directory, Box::new(|_| {})).await?;
        return match action {
            "prove" => verify(&cluster, &controller_config).await,
            "accept" => super::job::accept(&cluster, directory).await,
            _ => Ok(()),
        };
    }
    // There is only ever one. The locks also keep systemd's sweep of /var/tmp out of the directories.
    let (own, parent) = (File::open(directory)?, File::open(directory.join(".."))?);
    if matches!(own.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
        return Err(Error::new(
            ErrorKind::Conflict,
            "another autoscaler is running",
        ));
    }
    let _ = parent.try_lock_shared();
    let (cluster, controller_config) = open(
        env,
        builtins,
        directory,
        event_log(directory.join("events.jsonl")),
    )
    .await?;
    let controller = Controller::new(&cluster, controller_config, directory);
    files::write_private(
        &directory.join("pid"),
        format!("{}\n", std::process::id()).as_bytes(),
    )?;
    controller.run().await;
    Ok(())
}
