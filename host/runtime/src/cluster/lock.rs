//! One actor at a time: a lease on the head, or a lock on this machine.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::sync::{Arc, Weak};
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_remote::node::Shell;
use raylift_remote::node::setup::Guard;
use raylift_remote::scripts;
use raylift_remote::transport::Session;
use raylift_sys::backoff::Backoff;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;

const LAPSES_AFTER: Duration = Duration::from_secs(30);
const MAX_APPLIED_BYTES: u64 = 4 << 20;
const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub(crate) enum ClusterLock {
    /// Before there is a head to hold it. Units' names keep creates safe meanwhile.
    #[default]
    None,
    /// The system releases it when the process ends.
    Local {
        _file: Arc<File>,
        /// Those who wait share a lock on it.
        queue: Arc<File>,
    },
    Lease(Arc<Lease>),
}

pub(crate) struct Lease {
    /// None once it is lost. The instant is when the last answered question was sent.
    line: Mutex<Option<(Session, Instant)>>,
}

impl Lease {
    /// Asks the head. No clock here can tell, since this machine may have been asleep. With
    /// `about_queue`, it returns whether anyone is waiting.
    async fn confirm(&self, about_queue: bool) -> Result<bool> {
        let wanted = Instant::now();
        let (mut line, mut queued) = (self.line.lock().await, false);
        // Taken out, so that a question that is abandoned halfway cannot leave its answer to the next.
        if let Some((mut session, confirmed)) = line.take() {
            let asked = Instant::now();
            if confirmed > wanted && !about_queue {
                *line = Some((session, confirmed));
            } else if let Ok(Some(answer)) =
                timeout(LAPSES_AFTER / 2, ask(&mut session, about_queue)).await
            {
                (*line, queued) = (Some((session, asked)), answer);
            }
        }
        line.as_ref().map(|_| queued).ok_or_else(lost)
    }

    /// Replaces the head's `applied.json` with this line, which happens only while the lease is held.
    pub(crate) async fn write_applied(&self, json: &str) -> Result<()> {
        let mut line = self.line.lock().await;
        let mut held = line.take().ok_or_else(lost)?;
        let write = async {
            held.0
                .input
                .write_all(format!("{json}\n").as_bytes())
                .await
                .ok()?;
            held.0.line().await
        };
        let answer = timeout(LAPSES_AFTER, write)
            .await
            .ok()
            .flatten()
            .ok_or_else(lost)?;
        *line = Some(held);
        match &*answer {
            "held" => Ok(()),
            _ => Err(Error::new(
                ErrorKind::NodeFailed,
                "cannot record the config on the head",
            )
            .hint("its disk may be full")),
        }
    }
}

fn lost() -> Error {
    Error::new(ErrorKind::LockLost, "the cluster's lock was lost")
}

/// None where the lock is no longer held.
async fn ask(session: &mut Session, about_queue: bool) -> Option<bool> {
    session
        .input
        .write_all(if about_queue { b"?\n" } else { b"\n" })
        .await
        .ok()?;
    session
        .line()
        .await
        .filter(|answer| answer == "held" || answer == "wanted")
        .map(|answer| answer == "wanted")
}

async fn beat(lease: Weak<Lease>) {
    loop {
        sleep(HEARTBEAT).await;
        let Some(lease) = lease.upgrade() else { return };
        if lease.confirm(false).await.is_err() {
            return;
        }
    }
}

impl Guard for ClusterLock {
    async fn confirm(&self) -> Result<()> {
        let Self::Lease(lease) = self else {
            return Ok(());
        };
        // On a task of its own, so that a cancelled caller does not lose the lease for the others.
        let lease = lease.clone();
        tokio::spawn(async move { lease.confirm(false).await.map(drop) })
            .await
            .map_err(|error| Error::new(ErrorKind::LockLost, error.to_string()))?
    }
}

impl ClusterLock {
    pub(crate) fn is_held(&self) -> bool {
        !matches!(self, Self::None)
    }

    /// Whether someone is waiting for it.
    pub(crate) async fn is_wanted(&self) -> Result<bool> {
        match self {
            Self::None => Ok(false),
            Self::Local { queue, .. } => Ok(queue.try_lock().map(|()| queue.unlock()).is_err()),
            Self::Lease(lease) => lease.confirm(true).await,
        }
    }
}

fn holder<P>(cluster: &Cluster<P>) -> String {
    let who = if cluster.opened.is_controller {
        "the autoscaler".to_owned()
    } else {
        cluster.actor()
    };
    format!("{who} (process {})", std::process::id())
}

fn announce_wait<P>(cluster: &Cluster<P>, holder: &str) {
    let holder = raylift_core::text::shorten(
        if holder.is_empty() {
            "another raylift"
        } else {
            holder
        },
        100,
    );
    cluster.reporter.waiting(format!(
        "waiting for {holder}, which is changing the cluster"
    ));
}

pub(crate) async fn lock_locally<P>(cluster: &Cluster<P>) -> Result<ClusterLock> {
    let env = &cluster.env;
    env.check_runtime_dir()?;
    let path = env
        .runtime_path(cluster.name().as_str(), 16)
        .with_extension("lock");
    let open = |path| {
        fs_err::OpenOptions::new()
            .create(true)
            .append(true)
            .open(path)
            .map(File::from)
    };
    let (mut file, queue) = (open(path.clone())?, open(path.with_extension("queue"))?);
    let (mut backoff, mut announced) = (
        Backoff::new(Duration::from_millis(10), Duration::from_millis(200)),
        false,
    );
    loop {
        match file.try_lock() {
            Ok(()) => break,
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) if std::mem::replace(&mut announced, true) => {
                // It fails only in the instant in which the holder looks, and is then tried again.
                let _ = queue.try_lock_shared();
                sleep(backoff.next_wait()).await;
            }
            Err(TryLockError::WouldBlock) => {
                announce_wait(cluster, &fs_err::read_to_string(&path).unwrap_or_default())
            }
        }
    }
    // A full disk must not keep anyone from removing a cluster.
    let _ = file
        .set_len(0)
        .and_then(|()| file.write_all(holder(cluster).as_bytes()));
    queue.unlock()?;
    Ok(ClusterLock::Local {
        _file: Arc::new(file),
        queue: Arc::new(queue),
    })
}

/// A dry run holds nobody up.
pub(crate) async fn lock_unless<P>(cluster: &Cluster<P>, dry_run: bool) -> Result<ClusterLock> {
    if dry_run {
        Ok(ClusterLock::None)
    } else {
        lock_locally(cluster).await
    }
}

pub(crate) async fn lease<P>(cluster: &Cluster<P>, head: &Shell) -> Result<ClusterLock> {
    Ok(take_lease(cluster, head, false).await?.lock)
}

pub(crate) struct Leased {
    pub(crate) lock: ClusterLock,
    /// Someone else held it first, and may have changed the cluster.
    pub(crate) has_waited: bool,
    /// The head's `applied.json`, if that was asked for.
    pub(crate) applied: Vec<u8>,
}

pub(crate) async fn take_lease<P>(
    cluster: &Cluster<P>,
    head: &Shell,
    with_applied: bool,
) -> Result<Leased> {
    let script = format!("{}{}", scripts::STATE_DIR, scripts::LEASE);
    let mut session = head
        .transport
        .session(
            &script,
            &[
                &head.cluster_slug,
                &holder(cluster),
                &LAPSES_AFTER.as_secs().to_string(),
                if with_applied { "with-applied" } else { "" },
            ],
        )
        .await?;
    let (mut has_waited, mut applied) = (false, Vec::new());
    loop {
        let line = session.line().await.ok_or_else(|| {
            Error::new(
                ErrorKind::Transient,
                "the head closed the connection while its lock was taken",
            )
        })?;
        match line.split_once(' ').unwrap_or((&line, "")) {
            ("granted", _) => break,
            ("held", holder) => {
                has_waited = true;
                announce_wait(cluster, holder);
            }
            (_, why) => {
                return Err(Error::new(
                    ErrorKind::NodeFailed,
                    format!("cannot lock the cluster: {}", cluster.reporter.clean(why)),
                ));
            }
        }
    }
    if with_applied {
        (&mut session.output)
            .take(MAX_APPLIED_BYTES)
            .read_until(b'\n', &mut applied)
            .await?;
    }
    let lease = Arc::new(Lease {
        line: Mutex::new(Some((session, Instant::now()))),
    });
    tokio::spawn(beat(Arc::downgrade(&lease)));
    Ok(Leased {
        lock: ClusterLock::Lease(lease),
        has_waited,
        applied,
    })
}
