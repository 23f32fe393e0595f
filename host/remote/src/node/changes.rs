//! Hearing from the system that a mount has changed, which is sooner than looking would find it.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use notify::{Config, Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use raylift_sys::lock;
use tokio::sync::Notify;

use super::mounts::Mount;

/// It may miss changes, as on a network file system, so its owner still has to look now and then.
pub struct Changes {
    watcher: Option<RecommendedWatcher>,
    watched: HashSet<PathBuf>,
    mounts: Arc<Mutex<Vec<Mount>>>,
    changed: Arc<Notify>,
}

impl Default for Changes {
    fn default() -> Self {
        let (mounts, changed) = (
            Arc::new(Mutex::new(Vec::<Mount>::new())),
            Arc::new(Notify::new()),
        );
        let (known, tell) = (mounts.clone(), changed.clone());
        let on_event = move |event: notify::Result<Event>| {
            let is_mounted = |path: &PathBuf| {
                let holds = |mount: &Mount| {
                    path.strip_prefix(&mount.source)
                        .is_ok_and(|below| !mount.leaves_out(below))
                };
                lock(&known).iter().any(holds)
            };
            if event.is_ok_and(|event| {
                !matches!(event.kind, EventKind::Access(_)) && event.paths.iter().any(is_mounted)
            }) {
                tell.notify_one();
            }
        };
        let watcher =
            RecommendedWatcher::new(on_event, Config::default().with_follow_symlinks(false)).ok();
        Self {
            watcher,
            watched: HashSet::new(),
            mounts,
            changed,
        }
    }
}

impl Changes {
    /// Returns whether all of these mounts are watched.
    pub fn watch(&mut self, mounts: &[Mount]) -> bool {
        *lock(&self.mounts) = mounts.to_vec();
        let Some(watcher) = &mut self.watcher else {
            return false;
        };
        // Linux has a limit on watched directories, which excluded ones must not use up.
        let each = cfg!(target_os = "linux");
        let mode = if each {
            RecursiveMode::NonRecursive
        } else {
            RecursiveMode::Recursive
        };
        let mut wanted = HashSet::new();
        for mount in mounts {
            wanted.insert(
                mount
                    .source
                    .parent()
                    .filter(|_| mount.file_name.is_some())
                    .unwrap_or(&mount.source)
                    .to_owned(),
            );
            wanted.extend(mount.directories().filter(|_| each));
        }
        let count = wanted.len();
        wanted.retain(|path| self.watched.contains(path) || watcher.watch(path, mode).is_ok());
        self.watched = wanted;
        self.watched.len() == count
    }

    pub async fn next(&self) {
        self.changed.notified().await;
    }
}
