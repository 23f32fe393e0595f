//! What the server remembers of Ray's dashboards: where they are, and the links that it has given out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use raylift_ray::jobs::Jobs;
use raylift_runtime::LocalCluster;
use raylift_sys::lock;

use crate::tokens::Principal;

/// Finding the head takes a call to the provider.
const REUSE_FOR: Duration = Duration::from_secs(30);

pub(crate) struct DashboardHandle {
    pub(crate) cluster: LocalCluster,
    pub(crate) jobs: Jobs,
}

/// By cluster.
#[derive(Default)]
pub(crate) struct Dashboards(Mutex<HashMap<String, (Instant, Arc<DashboardHandle>)>>);

impl Dashboards {
    pub(crate) fn get(&self, cluster: &str) -> Option<Arc<DashboardHandle>> {
        let mut all = lock(&self.0);
        all.retain(|_, (found, _)| found.elapsed() < REUSE_FOR);
        all.get(cluster).map(|(_, handle)| handle.clone())
    }

    pub(crate) fn insert(&self, cluster: &str, handle: Arc<DashboardHandle>) {
        lock(&self.0).insert(cluster.to_owned(), (Instant::now(), handle));
    }

    pub(crate) fn forget(&self, cluster: &str) {
        lock(&self.0).remove(cluster);
    }

    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }
}

#[derive(Clone)]
pub(crate) struct Ticket {
    pub(crate) made: Instant,
    pub(crate) principal: Principal,
    pub(crate) tenant: String,
    pub(crate) cluster: String,
}

#[derive(Default)]
pub(crate) struct Tickets(pub(crate) Mutex<HashMap<String, Ticket>>);
