//! A node's part in one transfer: its directory, and the line in its `authorized_keys`.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use data_encoding::BASE64;
use raylift_core::api::{Error, Result};
use raylift_sys::files;
use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::failed;
use crate::node::Shell;
use crate::scripts;
use crate::ssh::{is_address, is_user_name};

/// `join.sh` leaves the transfer after a minute without one.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// It is never stored on this machine.
pub(super) struct TransferKey {
    public: String,
    /// In base 64, on one line.
    private: String,
}

impl TransferKey {
    pub(super) fn new() -> Self {
        let key = PrivateKey::from(Ed25519Keypair::from_seed(&files::random_bytes()));
        let private = key
            .to_openssh(LineEnding::LF)
            .expect("a new key can be encoded");
        Self {
            public: key
                .public_key()
                .to_openssh()
                .expect("a new key can be encoded"),
            private: BASE64.encode(private.as_bytes()),
        }
    }
}

/// Dropping it ends the node's script, which then removes all that it has added.
pub(super) struct Member {
    pub(super) directory: String,
    /// How another node logs in to it, as `fetch.sh` takes that.
    pub(super) login: String,
    /// Why it cannot fetch from the head. Finding that out again for each file would take seconds.
    pub(super) cut_off: OnceLock<Error>,
    _heartbeat: JoinSet<()>,
}

impl Member {
    pub(super) async fn join(
        shell: &Shell,
        transfer: &str,
        key: &TransferKey,
    ) -> Result<Arc<Self>> {
        let own_address = format!("own_address() {{\n{}}}\n", scripts::OWN_ADDRESS);
        let script = scripts::joined(&[
            scripts::STATE_DIR,
            &own_address,
            scripts::SPREAD_LEAVE,
            scripts::SPREAD_JOIN,
        ]);
        let (number, serve) = (
            files::random_hex::<4>(),
            scripts::joined(&[scripts::SPREAD_SERVE]),
        );
        let args = [
            &shell.cluster_slug,
            transfer,
            &number,
            key.public.trim(),
            &serve,
        ];
        let mut session = shell.transport.session(&script, &args).await?;
        session
            .input
            .write_all(format!("{}\n", key.private).as_bytes())
            .await?;
        let answer = async { Some((session.line().await?, session.line().await?)) };
        let answer = timeout(shell.transport.time_limit(), answer)
            .await
            .ok()
            .flatten();
        let (directory, route) =
            answer.ok_or_else(|| failed("a node cannot write to `/var/tmp`"))?;

        if directory == "forced" {
            return Err(failed(
                "a node's sshd has a `ForceCommand`, with which a transfer's key could run any command",
            ));
        }

        // The other nodes trust the host key that this machine has pinned, and no other.
        let pin = shell.transport.as_ssh().map(|connection| &connection.pin);
        let host_keys = pin.and_then(|pin| fs_err::read(pin).ok());
        let host_keys =
            host_keys.ok_or_else(|| failed("raylift has not pinned a node's host key"))?;
        let login = match route.split(' ').collect::<Vec<_>>()[..] {
            [address, port, user]
                if is_address(address) && port.parse::<u16>().is_ok() && is_user_name(user) =>
            {
                format!("{user} {address} {port} {}", BASE64.encode(&host_keys))
            }
            _ => return Err(failed("a node does not know its own address")),
        };
        let mut heartbeat = JoinSet::new();
        heartbeat.spawn(async move {
            let mut session = session;
            while session.input.write_all(b"\n").await.is_ok() {
                sleep(HEARTBEAT).await;
            }
        });
        Ok(Arc::new(Self {
            directory,
            login,
            cut_off: OnceLock::new(),
            _heartbeat: heartbeat,
        }))
    }

    pub(super) fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.directory)
    }
}
