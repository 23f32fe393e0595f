//! Nodes whose SSH server this process reaches itself, as through a cloud's tunnel service.
//!
//! ssh connects to a private port on loopback, so no credential leaves this process.

use std::sync::{Arc, Mutex, OnceLock};

use async_trait::async_trait;
use raylift_core::api::{Error, Result};
use raylift_sys::{Environment, PrivatePort, lock};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::{Connection, Pool, SshLogin, Via};

#[async_trait]
pub trait Relay: Send + Sync {
    /// Carries one connection to the SSH server, and returns when either side has closed it.
    async fn carry(&self, local: &mut TcpStream) -> Result<()>;

    /// Does the same for another SSH client, when this process is gone.
    fn proxy_command(&self) -> String;
}

struct Shared {
    /// The newest has the newest login.
    relay: Mutex<Arc<dyn Relay>>,
    failure: Mutex<Option<Error>>,
}

pub(super) struct RelayPort {
    shared: Arc<Shared>,
    /// Dropping the task closes the port and its connections.
    listening: OnceLock<(u16, JoinSet<()>)>,
}

async fn serve(port: PrivatePort, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok(mut local) = port.accept().await else {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let (relay, shared) = (lock(&shared.relay).clone(), shared.clone());
        connections.spawn(async move {
            // The cause is on record before ssh sees its connection close.
            let failure = relay.carry(&mut local).await.err();
            *lock(&shared.failure) = failure;
        });
    }
}

impl RelayPort {
    pub(super) async fn listen(&self) -> Result<()> {
        if self.listening.get().is_none() {
            let (port, mut task) = (PrivatePort::bind(0).await?, JoinSet::new());
            let number = port.address()?.port();
            task.spawn(serve(port, self.shared.clone()));
            let _ = self.listening.set((number, task));
        }
        Ok(())
    }

    /// These come before all other options of ssh, and so take their place.
    pub(super) fn options(&self) -> [(&'static str, String); 2] {
        let port = self.listening.get().map_or(0, |(port, _)| *port);
        [("Port", port.to_string()), ("ProxyCommand", "none".into())]
    }

    pub(super) fn proxy_command(&self) -> String {
        lock(&self.shared.relay).proxy_command()
    }

    /// Why the relay has ended the last connection.
    pub(super) fn take_failure(&self) -> Option<Error> {
        lock(&self.shared.failure).take()
    }
}

impl Pool {
    pub fn relayed(
        &self,
        env: &Arc<Environment>,
        login: &SshLogin,
        plugin: &str,
        (id, name): (&str, &str),
        relay: Arc<dyn Relay>,
    ) -> Arc<Connection> {
        let shared = Shared {
            relay: Mutex::new(relay.clone()),
            failure: Mutex::default(),
        };
        let port = RelayPort {
            shared: Arc::new(shared),
            listening: OnceLock::new(),
        };
        let connection = self.connection_by(env, login, plugin, id, (name, None), Via::Relay(port));
        if let Some(port) = &connection.relay {
            *lock(&port.shared.relay) = relay;
        }
        connection
    }
}
