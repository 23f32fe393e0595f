//! What was lately found out about a cluster, since finding a node takes a call to the provider.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use raylift_sys::lock;

const REUSE_FOR: Duration = Duration::from_secs(30);

type Found<T> = (Instant, Arc<T>);

/// By cluster and node.
pub(crate) struct Recent<T>(Mutex<HashMap<(String, String), Found<T>>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Recent<T> {
    pub(crate) fn get(&self, cluster: &str, node: &str) -> Option<Arc<T>> {
        let mut all = lock(&self.0);
        all.retain(|_, (found, _)| found.elapsed() < REUSE_FOR);
        let found = all.get(&(cluster.to_owned(), node.to_owned()));
        found.map(|(_, value)| value.clone())
    }

    pub(crate) fn insert(&self, cluster: &str, node: &str, value: T) -> Arc<T> {
        let (key, value) = ((cluster.to_owned(), node.to_owned()), Arc::new(value));
        lock(&self.0).insert(key, (Instant::now(), value.clone()));
        value
    }

    pub(crate) fn forget(&self, cluster: &str) {
        lock(&self.0).retain(|(known, _), _| known != cluster);
    }

    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }
}
