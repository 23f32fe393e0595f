//! Sending data to the head once, and from there from node to node.
//!
//! The nodes fetch from each other over SSH, with a key that is made for one transfer and can only read its files. This
//! process tells each node where to fetch from, so the nodes keep no state of their own. Wherever that fails, the caller
//! copies directly.

mod chain;
mod fetch;
mod member;

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::hash::sha256_hex;
use raylift_core::shell::quote;
use raylift_sys::{Meter, files, lock};
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, sleep};

use self::chain::Chain;
use self::member::{Member, TransferKey};
use super::Shell;
use crate::compress::{decompressing, gzip};
use crate::scripts;
use crate::transport::{MAX_BULK_BYTES, script_line};

/// Each node costs a few kilobytes and round trips more than a direct copy, so less than this goes directly.
const MIN_BYTES: u64 = 8 << 10;
const MIN_BYTES_IN_ALL: u64 = 256 << 10;
/// How long a transfer waits for nodes that are slower to boot.
const KEPT_FOR: Duration = Duration::from_secs(30);
/// A transfer takes no new nodes after this, so that no key lasts.
const OPEN_FOR: Duration = Duration::from_secs(600);

/// Each value is made once, by whoever asks first.
type MadeOnce<K, V> = Mutex<HashMap<K, Arc<OnceCell<Result<V>>>>>;

/// A file on the head that the other nodes may fetch.
pub(crate) struct Parcel {
    name: String,
    size: u64,
    sha256: String,
    /// What the script that made it has printed.
    pub(crate) printed: Vec<u8>,
    chain: watch::Sender<Chain>,
}

pub struct Spread {
    pub(crate) head: Shell,
    workers: usize,
    id: String,
    key: TransferKey,
    began: Instant,
    time_limit: Duration,
    members: MadeOnce<PathBuf, Arc<Member>>,
    parcels: MadeOnce<String, Option<Arc<Parcel>>>,
    told: Mutex<HashSet<String>>,
}

/// The transfer that the nodes of one command share.
#[derive(Default)]
pub struct SharedSpread(Arc<Mutex<Option<Arc<Spread>>>>);

impl SharedSpread {
    pub fn get(&self, head: &Shell, workers: usize, time_limit: Duration) -> Option<Arc<Spread>> {
        let mut current = lock(&self.0);
        let is_open =
            |spread: &&Arc<Spread>| spread.is_head(head) && spread.began.elapsed() < OPEN_FOR;
        if let Some(spread) = current.as_ref().filter(is_open) {
            return Some(spread.clone());
        }
        let spread = current.insert(Arc::new(Spread::new(head, workers, time_limit)?));
        let (shared, own) = (Arc::downgrade(&self.0), Arc::downgrade(spread));
        tokio::spawn(async move {
            while own.strong_count() > 0 {
                sleep(KEPT_FOR).await;
                let Some(shared) = shared.upgrade() else {
                    return;
                };
                lock(&shared).take_if(|spread| {
                    Arc::as_ptr(spread) == own.as_ptr() && Arc::strong_count(spread) == 1
                });
            }
        });
        Some(spread.clone())
    }
}

/// The SSH server of an allocation listens only on loopback.
fn can_take_part(shell: &Shell) -> bool {
    shell.transport.as_ssh().is_some() && !shell.is_allocation()
}

fn failed(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::NodeFailed, why)
}

impl Spread {
    /// None where the head cannot be fetched from. Nothing happens on any node until a file is delivered.
    pub fn new(head: &Shell, workers: usize, time_limit: Duration) -> Option<Self> {
        can_take_part(head).then(|| Self {
            head: head.clone(),
            workers,
            id: files::random_hex::<8>(),
            key: TransferKey::new(),
            began: Instant::now(),
            time_limit,
            members: Mutex::default(),
            parcels: Mutex::default(),
            told: Mutex::default(),
        })
    }

    fn is_head(&self, shell: &Shell) -> bool {
        let pin = |shell: &Shell| {
            shell
                .transport
                .as_ssh()
                .map(|connection| connection.pin.clone())
        };
        pin(shell) == pin(&self.head)
    }

    /// Whether this worker should fetch so many bytes from the others.
    pub fn suits(&self, shell: &Shell, bytes: u64) -> bool {
        !self.is_head(shell) && self.suits_any_node(shell, bytes)
    }

    /// The same for what the head needs too. It then reads the copy that it keeps for the workers.
    pub(crate) fn suits_any_node(&self, shell: &Shell, bytes: u64) -> bool {
        can_take_part(shell)
            && bytes >= MIN_BYTES
            && bytes.saturating_mul(self.workers as u64) >= MIN_BYTES_IN_ALL
    }

    async fn member(&self, shell: &Shell) -> Result<Arc<Member>> {
        let pin = shell
            .transport
            .as_ssh()
            .map(|connection| connection.pin.clone());
        let cell = lock(&self.members)
            .entry(pin.unwrap_or_default())
            .or_default()
            .clone();
        cell.get_or_init(|| Member::join(shell, &self.id, &self.key))
            .await
            .clone()
    }

    /// `make` writes the file at the path that it is given, and returns its size, its hash and what else there is to know.
    async fn parcel(
        &self,
        identity: &[u8],
        make: impl AsyncFnOnce(String) -> Result<Option<(u64, String, Vec<u8>)>>,
    ) -> Result<Option<Arc<Parcel>>> {
        let name = sha256_hex(identity)[..32].to_owned();
        let cell = lock(&self.parcels).entry(name.clone()).or_default().clone();
        let parcel = async {
            let head = self.member(&self.head).await?;
            let made = make(head.path_of(&name)).await?;
            Ok(made.map(|(size, sha256, printed)| {
                let chain = watch::Sender::new(Chain::from_head(head, size));
                Arc::new(Parcel {
                    name,
                    size,
                    sha256,
                    printed,
                    chain,
                })
            }))
        };
        cell.get_or_init(|| parcel).await.clone()
    }

    /// Runs a script on the head that writes the file `$parcel`. None where it has written none.
    pub(crate) async fn make_on_head(
        &self,
        script: &str,
        args: &[&str],
        input: &[u8],
    ) -> Result<Option<Arc<Parcel>>> {
        let identity = [script.as_bytes(), args.join("\0").as_bytes(), input].concat();
        self.parcel(&identity, async |path| {
            let script = format!(
                r#"umask 077; parcel={}
                ({script}
                ) || {{ rm -f "$parcel"; exit 1; }}
                printf '\0'; [ ! -e "$parcel" ] || echo "$(wc -c <"$parcel") $(sha256sum <"$parcel")""#,
                quote(&path)
            );
            let input = input.to_vec();
let input = files::in_background(move || gzip(&input[..])).await?;
let line = decompressing("", &script_line(&script, args));
            let limit = self.head.env.byte_limit(MAX_BULK_BYTES as usize) as u64;
            let output = self.head.transport.capture_bytes(&line, &input, self.time_limit, limit);
            let mut printed = output.await?.or_fail("pack the files on the head")?;
            let last = printed.split_off(memchr::memrchr(0, &printed).unwrap_or_default());
            let last = String::from_utf8_lossy(&last);
            let mut words = last.trim_start_matches('\0').split_whitespace();
            let size = words.next().and_then(|size| size.parse().ok());
            Ok(size.zip(words.next()).map(|(size, sum)| (size, sum.to_owned(), printed)))
        })
        .await
    }

    /// Uploads what `open` gives to the head, compressed with gzip.
    pub(crate) async fn upload<R: Read + Send + 'static>(
        &self,
        identity: &[u8],
        what: &str,
        open: impl FnOnce() -> std::io::Result<R>,
    ) -> Result<Option<Arc<Parcel>>> {
        self.parcel(identity, async |path| {
            let source = open()?;
            let packed = files::in_background(move || gzip(source)).await?;
            let (size, sum) = (packed.len() as u64, sha256_hex(&packed));
            let script = format!("{}umask 077; receive_pieces \"$@\" 2>&1", scripts::RECEIVE);
            let mut session = self.head.transport.session(&script, &[&path, &sum]).await?;
            let meter = Meter::start(&self.head.reporter, "head", what, Some(size));
            let sent = session
                .send_paced(std::io::Cursor::new(packed), &meter)
                .await;
            sent.map_err(|said| failed(format!("cannot upload it to the head: {said}")))?;
            match session.status.await? {
                0 => Ok(Some((size, sum, Vec::new()))),
                _ => Err(failed("it did not reach the head whole")),
            }
        })
        .await
    }

    /// Returns the path of the parcel on this node, once it has arrived there whole.
    pub(crate) async fn deliver(
        &self,
        shell: &Shell,
        parcel: &Parcel,
        node: &str,
        what: &str,
    ) -> Result<String> {
        let member = self.member(shell).await?;
        if let Some(error) = member.cut_off.get() {
            return Err(error.clone());
        } else if !self.is_head(shell) {
            let meter = Meter::start(
                &shell.reporter,
                node,
                &format!("{what} from other nodes"),
                Some(parcel.size),
            );
            fetch::fetch(shell, &member, parcel, &meter).await?;
        }
        Ok(member.path_of(&parcel.name))
    }

    /// The same for an upload that many nodes need, which may be none of the caller's concern if it fails.
    pub(crate) async fn deliver_bytes(
        &self,
        shell: &Shell,
        bytes: &[u8],
        node: &str,
        what: &str,
    ) -> Option<String> {
        let deliver = async {
            match self
                .upload(bytes, what, || Ok(std::io::Cursor::new(bytes.to_vec())))
                .await?
            {
                Some(parcel) => self.deliver(shell, &parcel, node, what).await.map(Some),
                None => Ok(None),
            }
        };
        self.or_directly(node, what, deliver.await).flatten()
    }

    /// Says why a node gets a copy of its own. Each reason is given once, whatever the address in it.
    pub(crate) fn or_directly<T>(&self, node: &str, what: &str, outcome: Result<T>) -> Option<T> {
        let tell = |error: &Error| {
            if lock(&self.told).insert(error.message.replace(|c: char| c.is_ascii_digit(), "")) {
                let why = &error.message;
                let message = format!(
                    "node `{node}` gets {what} directly and not from the other nodes, as does any node for which this holds: {why}"
                );
                self.head.reporter.warn(message, error.hint.as_deref());
            }
        };
        outcome.inspect_err(tell).ok()
    }
}
