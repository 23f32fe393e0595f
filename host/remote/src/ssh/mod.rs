//! The system's OpenSSH client, with one shared connection to each host.

mod carrier;
mod failure;
pub mod key_pair;
mod relay;
mod second_factor;
pub mod tenant_keys;

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use raylift_core::api::{Error, Result};
use raylift_core::names::slug;
use raylift_core::tenancy::Policy;
use raylift_sys::network::resolve_allowed;
use raylift_sys::{Environment, Reporter, Tool, files, lock, not_run};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

pub use self::carrier::Carrier;
pub use self::relay::Relay;
use self::relay::RelayPort;

/// How long an idle connection stays for the next command.
const KEPT_FOR: &str = "180";
/// Each is a process. Hosts beyond these get a new connection for each command.
const MAX_KEPT: usize = 256;
const HANDSHAKES_AT_ONCE: u32 = 48;
/// A jump host's sshd starts to drop connections when ten are logging in.
const PROXIED_HANDSHAKES_AT_ONCE: u32 = 8;
const SESSIONS_AT_ONCE: usize = 256;
const MAX_PRINTED_BYTES: u64 = 1 << 20;
const FAILURE_REMEMBERED_FOR: Duration = Duration::from_secs(120);
/// Running commands outlast a network cut of this many half `connect_timeout`s, which is 90 s by default.
const KEEPALIVES_MISSED: &str = "18";
/// The status of the first command, which shows that the login shell has run it.
const HAS_RUN: i32 = 42;
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(4);

/// Nothing of the server's own account or machine is used to log in.
const FOR_TENANTS: [&str; 6] = [
    "-F/dev/null",
    "-oIdentityAgent=none",
    "-oGlobalKnownHostsFile=/dev/null",
    "-oPreferredAuthentications=publickey",
    "-oForwardAgent=no",
    "-oUpdateHostKeys=no",
];

/// How to log in. All of it comes from the cluster file.
#[derive(Debug, Clone, Default)]
pub struct SshLogin {
    pub user: Option<String>,
    pub port: Option<u16>,
    pub key: Option<PathBuf>,
    /// For the nodes behind a gateway, whose own key is `key`.
    pub carried_key: Option<PathBuf>,
    pub proxy_command: Option<String>,
    pub proxy_takes_id: bool,
    pub timeout: Duration,
    /// A tenant's clusters share no connection and no host key.
    pub cluster: Option<String>,
    /// For a controller on the head, which does not have the user's ssh config. By the hosts' names.
    pub routes: Arc<BTreeMap<String, Route>>,
}

/// How a host is reached from its own network.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// None where its name does.
    pub address: Option<String>,
    pub port: u16,
    pub user: String,
}

/// Whether text can only be read as a host, by ssh and by the shell of a proxy command.
pub fn is_address(text: &str) -> bool {
    (1..=253).contains(&text.len())
        && !text.starts_with('-')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c))
}

pub struct Pool {
    connections: Mutex<HashMap<PathBuf, Arc<Connection>>>,
    limits: Arc<SshLimits>,
}

/// Whether a plugin may choose this user. ssh may put it into a command of the user's own ssh config.
pub fn is_user_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_alphanumeric() || "._-@".contains(c);
    !name.is_empty() && !name.starts_with('-') && name.chars().all(is_plain)
}

/// How ssh gets to the server.
enum Via {
    Network,
    Carrier(Carrier),
    Relay(RelayPort),
}

struct SshLimits {
    handshakes: Semaphore,
    sessions: Semaphore,
    /// Held while a host asks for a second factor. It is empty where nobody could answer.
    terminal: tokio::sync::Mutex<Option<Reporter>>,
}

impl Default for Pool {
    fn default() -> Self {
        Self::new(None)
    }
}

impl Pool {
    /// With a reporter, a host may ask on the terminal for a password or a second factor.
    pub fn new(reporter: Option<Reporter>) -> Self {
        let limits = SshLimits {
            terminal: reporter.into(),
            handshakes: Semaphore::new(HANDSHAKES_AT_ONCE as usize),
            sessions: Semaphore::new(SESSIONS_AT_ONCE),
        };
        Self {
            connections: Mutex::default(),
            limits: Arc::new(limits),
        }
    }
}

/// Where host keys are pinned, each in a file that is named for its machine.
pub fn pins(env: &Environment, plugin: &str, login: &SshLogin) -> PathBuf {
    env.dirs
        .state
        .join("host-keys")
        .join(plugin)
        .join(login.cluster.as_deref().unwrap_or_default())
}

impl Pool {
    pub fn connection(
        &self,
        env: &Arc<Environment>,
        login: &SshLogin,
        plugin: &str,
        id: &str,
        address: &str,
        port: Option<u16>,
    ) -> Arc<Connection> {
        self.connection_by(env, login, plugin, id, (address, port), Via::Network)
    }

    fn connection_by(
        &self,
        env: &Arc<Environment>,
        login: &SshLogin,
        plugin: &str,
        id: &str,
        (address, port): (&str, Option<u16>),
        via: Via,
    ) -> Arc<Connection> {
        let (carrier, relay) = match via {
            Via::Network => (None, None),
            Via::Carrier(carrier) => (Some(carrier), None),
            Via::Relay(relay) => (None, Some(relay)),
        };
        // A relayed connection ends with this process, so no other may share it.
        let owner = relay
            .as_ref()
            .map(|_| format!(" {}", std::process::id()))
            .unwrap_or_default();
        let is_named = id == address;
        let key = login
            .key
            .clone()
            .or_else(|| env.tenant().map(|_| key_pair::tenant_key(env)));
        let route = login.routes.get(address);
        let host_name = route.and_then(|route| route.address.clone());
        let login = SshLogin {
            port: login.port.or(port).or(route.map(|route| route.port)),
            user: login.user.clone().or(route.map(|route| route.user.clone())),
            routes: Arc::default(),
            carried_key: None,
            key,
            ..login.clone()
        };
        let address = if login.proxy_takes_id && is_address(id) {
            id
        } else {
            address
        };
        let socket = env
            .runtime_path(&format!("{plugin} {id} {address} {login:?}{owner}"), 16)
            .with_extension("ssh");
        let mut connections = lock(&self.connections);
        let connection = connections.entry(socket.clone()).or_insert_with(|| {
            Arc::new(Connection {
                pin: pins(env, plugin, &login).join(format!(
                    "{}.{}",
                    slug(id, 80),
                    login.port.unwrap_or(22)
                )),
                // A relay's own address is checked as any other URL of the plugin's.
                address_policy: env
                    .tenant()
                    .filter(|_| relay.is_none())
                    .map(|tenancy| (tenancy.policy(), Mutex::default())),
                env: env.clone(),
                address: address.to_owned(),
                host_name,
                carrier,
                relay,
                is_named,
                has_asked: AtomicBool::new(false),
                limits: self.limits.clone(),
                opening: tokio::sync::Mutex::default(),
                tried: AtomicBool::new(false),
                failure: Mutex::default(),
                socket,
                login,
            })
        });
        connection.clone()
    }

    pub fn forget_failures(&self, cluster: &str) {
        let connections = lock(&self.connections);
        connections
            .values()
            .filter(|one| one.login.cluster.as_deref() == Some(cluster))
            .for_each(|one| one.forget_failure());
    }

    pub fn clear(&self) {
        lock(&self.connections).clear();
    }

    pub fn forget(&self, connection: &Connection) {
        lock(&self.connections).remove(&connection.socket);
    }
}

pub struct Connection {
    pub env: Arc<Environment>,
    pub address: String,
    /// Where the address is an alias, what it stands for.
    host_name: Option<String>,
    carrier: Option<Carrier>,
    relay: Option<RelayPort>,
    /// The cluster file names it, so it is no new machine that refuses logins while it boots.
    is_named: bool,
    has_asked: AtomicBool,
    pub login: SshLogin,
    pub pin: PathBuf,
    /// A tenant's policy, and the address that has passed it.
    address_policy: Option<(Arc<Policy>, Mutex<Option<IpAddr>>)>,
    socket: PathBuf,
    limits: Arc<SshLimits>,
    opening: tokio::sync::Mutex<()>,
    tried: AtomicBool,
    failure: Mutex<Option<(Instant, Error)>>,
}

/// sshd hands the line to the user's login shell, which may be tcsh or fish. They all read single
/// quotes alike, once nothing in them is a quote, a backslash, a `!` or a line break.
fn for_any_shell(line: &str) -> String {
    let escape = |c: char| {
        if c.is_ascii_control() || "'\\!".contains(c) {
            format!("\\x{:02x}", c as u32)
        } else {
            c.into()
        }
    };
    format!(
        r#"exec bash --norc -c 'exec bash --norc -c "$(printf %b "$0")"' '{}'"#,
        line.chars().map(escape).collect::<String>()
    )
}

/// A path as a value in ssh's own syntax.
pub fn config_path(path: &std::path::Path) -> String {
    format!(
        "\"{}\"",
        path.display()
            .to_string()
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('%', "%%")
    )
}

impl Connection {
    /// What any client needs to reach this host as raylift does, as in `ssh_config`.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let login = &self.login;
        let mut settings = Vec::new();
        settings.extend(login.user.as_ref().map(|user| {
            (
                "User",
                format!("\"{}\"", user.replace('\\', "\\\\").replace('"', "\\\"")),
            )
        }));
        settings.extend(login.port.map(|port| ("Port", port.to_string())));
        settings.extend(login.key.iter().flat_map(|key| {
            [
                ("IdentityFile", config_path(key)),
                ("IdentitiesOnly", "yes".into()),
            ]
        }));
        settings.extend(
            login
                .proxy_command
                .as_ref()
                .map(|command| ("ProxyCommand", command.trim().replace('\n', " "))),
        );
        settings.extend(
            (self.carrier.as_ref()).map(|carrier| ("ProxyCommand", carrier.proxy_command())),
        );
        settings.extend(
            self.is_carried()
                .then(|| ("SendEnv", "LC_RAYLIFT_TERMINAL".into())),
        );
        settings.extend((self.relay.as_ref()).map(|relay| ("ProxyCommand", relay.proxy_command())));
        // Clouds reuse addresses, so the key is pinned to the machine's id, in a file of its own.
        settings.extend([
            ("HostKeyAlias", "raylift-node".into()),
            ("UserKnownHostsFile", config_path(&self.pin)),
        ]);
        settings.extend([
            ("StrictHostKeyChecking", "accept-new".into()),
            ("CheckHostIP", "no".into()),
        ]);
        settings
    }

    /// The options of an `ssh` that uses the shared connection, or a new one where there is none.
    pub fn options(&self) -> Vec<String> {
        let seconds = self.login.timeout.as_secs().max(1);
        let own = [
            ("BatchMode", "yes".into()),
            ("LogLevel", "ERROR".into()),
            ("RemoteCommand", "none".into()),
            ("ConnectTimeout", seconds.to_string()),
            ("ServerAliveInterval", (seconds / 2).max(2).to_string()),
            ("ServerAliveCountMax", KEEPALIVES_MISSED.into()),
            // These are for the user's own sessions, and would fail or print in each of raylift's.
            ("ClearAllForwardings", "yes".into()),
            ("PermitLocalCommand", "no".into()),
            ("ControlMaster", "no".into()),
            ("ControlPath", config_path(&self.socket)),
        ];
        let options = (self.relay.iter().flat_map(RelayPort::options))
            .chain(self.settings())
            .chain(own)
            .map(|(name, value)| format!("-o{name}={value}"));
        options
            .chain(
                FOR_TENANTS
                    .iter()
                    .filter(|_| self.env.tenant().is_some())
                    .map(ToString::to_string),
            )
            .collect()
    }

    /// What ssh is given. For a tenant that is never a name, which could resolve to another address.
    pub(crate) fn destination(&self) -> String {
        match &self.address_policy {
            Some((_, checked)) => {
                lock(checked).map_or("unchecked.invalid".into(), |address| address.to_string())
            }
            None if self.relay.is_some() => "127.0.0.1".into(),
            None => self.host_name.as_ref().unwrap_or(&self.address).clone(),
        }
    }

    /// Of two values for one option ssh takes the first, so `flags` win.
    pub fn ssh(&self, flags: &[&str], line: &str) -> Command {
        let mut command = self.env.tool(Tool::Ssh);
        command
            .args(flags)
            .args(self.options())
            .args(["--", &self.destination()])
            .args((!line.is_empty()).then(|| for_any_shell(line)));
        command
    }

    pub(crate) async fn session_permit(&self) -> SemaphorePermit<'_> {
        self.limits
            .sessions
            .acquire()
            .await
            .expect("the semaphore is never closed")
    }

    /// The error, where the host has just failed to answer.
    pub fn recent_failure(&self) -> Option<Error> {
        let failure = lock(&self.failure);
        failure
            .as_ref()
            .filter(|(at, _)| at.elapsed() < FAILURE_REMEMBERED_FOR)
            .map(|(_, error)| error.clone())
    }

    /// Whether it is time to see, in the background, if a host that failed is back.
    pub fn is_due_for_a_try(&self) -> bool {
        let mut failure = lock(&self.failure);
        failure
            .as_mut()
            .filter(|(at, _)| at.elapsed() > TRY_AGAIN_AFTER)
            .map(|(at, _)| *at = Instant::now())
            .is_some()
    }

    pub fn forget_failure(&self) {
        *lock(&self.failure) = None;
    }

    pub fn was_tried(&self) -> bool {
        self.tried.load(Ordering::Relaxed)
    }

    /// The error for what ssh printed, which is remembered.
    pub fn failed(&self, printed: &str) -> Error {
        let of_relay = self.relay.as_ref().and_then(RelayPort::take_failure);
        let error = of_relay.unwrap_or_else(|| failure::explain(self, printed));
        *lock(&self.failure) = Some((Instant::now(), error.clone()));
        error
    }

    /// Tells one shared connection from the next. None where there is none.
    pub(crate) fn shared_since(&self) -> Option<SystemTime> {
        self.socket
            .metadata()
            .and_then(|socket| socket.modified())
            .ok()
    }

    /// Makes sure that the shared connection is there.
    pub async fn connect(&self) -> Result<()> {
        let _one_at_a_time = self.opening.lock().await;
        self.tried.store(true, Ordering::Relaxed);
        self.env.check_runtime_dir()?;
        if let Some(relay) = &self.relay {
            relay.listen().await?;
        }
        let is_open = UnixStream::connect(&self.socket).is_ok();
        if let Some((policy, checked)) = self
            .address_policy
            .as_ref()
            .filter(|(_, checked)| !is_open || lock(checked).is_none())
        {
            let addresses = resolve_allowed(policy, &self.address).await?;
            *lock(checked) = addresses.into_iter().min();
        }
        if is_open {
            return Ok(());
        }
        self.forget_lasting_connection()?;
        if let Some(gateway) = self.carrier.as_ref().and_then(|it| it.gateway.as_ref()) {
            Box::pin(gateway.connect()).await?;
        }
        // The system may have cleaned up the runtime directory.
        if self.login.key.as_ref().is_some_and(|key| !key.exists()) {
            tenant_keys::unlock(&self.env)?;
        }
        let weight = if self.login.proxy_command.is_some() || self.is_carried() {
            HANDSHAKES_AT_ONCE / PROXIED_HANDSHAKES_AT_ONCE
        } else {
            1
        };
        let turn = self.limits.handshakes.acquire_many(weight).await;
        if let Err(error) = files::private_dir(self.pin.parent().unwrap_or(&self.pin)) {
            tracing::debug!("{error}");
        }
        let kept = files::entries(&self.env.dirs.runtime)?
            .iter()
            .filter(|path| path.extension().is_some_and(|extension| extension == "ssh"))
            .count();
        let seconds = if self.is_carried() {
            carrier::KEPT_FOR
        } else {
            KEPT_FOR
        };
        let persist = format!("-oControlPersist={seconds}");
        let flags: &[&str] = if kept < MAX_KEPT {
            &["-T", "-oControlMaster=auto", &persist]
        } else {
            &["-T"]
        };
        let mut complaint = self.log_in(flags).await?;
        // For a connection that is to be kept, ssh drops what a proxy command says.
        if complaint.as_deref().is_some_and(failure::ended_early) {
            complaint = self.log_in(&["-T"]).await?;
        }
        drop(turn);
        if complaint.as_deref().is_some_and(failure::wants_an_answer)
            && self.log_in_with_second_factor().await?
        {
            complaint = None;
        }
        complaint
            .map_or(Ok(()), |printed| Err(self.failed(&printed)))
            .inspect(|()| self.forget_failure())
    }

    /// Returns what ssh printed, where it failed.
    async fn log_in(&self, flags: &[&str]) -> Result<Option<String>> {
        // A file and not a pipe, which a proxy command would hold open for the connection's life.
        let mut printed = tempfile::tempfile_in(&self.env.dirs.runtime)?;
        let run = self
            .ssh(flags, &format!("exit {HAS_RUN}"))
            .stdout(Stdio::null())
            .stderr(printed.try_clone()?)
            .status();
        let flood = async {
            while printed
                .metadata()
                .is_ok_and(|found| found.len() <= MAX_PRINTED_BYTES)
            {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let ended = tokio::select! {
            ended = timeout(2 * self.login.timeout, run) => ended,
            () = flood => return Ok(Some("it prints more than 1 MiB at a login".into())),
        };
        match ended {
            Err(_) => Ok(Some("it does not answer".into())),
            Ok(Err(error)) => Err(not_run("ssh", &error)),
            Ok(Ok(status)) if status.code() == Some(HAS_RUN) => Ok(None),
            Ok(Ok(status)) if status.success() => {
                // The next try must not take the connection that this has left for a sound one.
                self.retire().await?;
                Err(failure::runs_no_command(self))
            }
            Ok(Ok(_)) => {
                let mut bytes = Vec::new();
                printed
                    .rewind()
                    .and_then(|()| printed.take(64 << 10).read_to_end(&mut bytes))?;
                Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
            }
        }
    }

    /// Makes the next command log in afresh. Those that are running go on.
    pub async fn retire(&self) -> Result<()> {
        if self.is_lasting() {
            return Ok(());
        }
        self.ssh(&["-O", "stop"], "")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .await?;
        Ok(())
    }
}
