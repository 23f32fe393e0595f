//! What each of a tenant's clusters counts as against its limits.
//!
//! Reserved usage is raised and stored before any machine is asked for. It falls only to what a list shows
//! that was made after the last create could have arrived, so it is never below what runs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::tenancy::Usage;
use raylift_sys::{TenantScope, lock};
use tokio::time::Instant;

use crate::store::Store;

struct Reserved {
    usage: Usage,
    reservations: usize,
    /// When the last reservation ended. After a restart, that is the start.
    since: Instant,
    /// When a list was last taken in.
    seen: Instant,
}

pub(crate) struct QuotaTracker {
    tenant: Arc<TenantScope>,
    store: Store,
    clusters: Mutex<HashMap<String, Reserved>>,
}

/// While it lives, its cluster's reserved usage does not fall.
pub(crate) struct Reservation {
    quota: Arc<QuotaTracker>,
    cluster: String,
}

impl Reserved {
    fn new(usage: Usage) -> Self {
        Self {
            usage,
            reservations: 0,
            since: Instant::now(),
            seen: Instant::now(),
        }
    }
}

impl QuotaTracker {
    pub(crate) fn load(tenant: Arc<TenantScope>, store: Store) -> Result<Self> {
        let clusters = store
            .reserved_usage()?
            .into_iter()
            .map(|(name, usage)| (name, Reserved::new(usage)))
            .collect();
        Ok(Self {
            tenant,
            store,
            clusters: Mutex::new(clusters),
        })
    }

    pub(crate) fn all(&self) -> Vec<(String, Usage)> {
        lock(&self.clusters)
            .iter()
            .map(|(name, reserved)| (name.clone(), reserved.usage))
            .collect()
    }

    /// The clusters that nothing has listed or changed for this long.
    pub(crate) fn unseen_for(&self, time: Duration) -> Vec<String> {
        let is_due = |reserved: &Reserved| {
            reserved.reservations == 0 && reserved.seen.max(reserved.since).elapsed() > time
        };
        lock(&self.clusters)
            .iter()
            .filter(|(_, reserved)| is_due(reserved))
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Reserves quota for a cluster to be this large, or with `dry` only sees whether there is any.
    pub(crate) fn reserve_quota(
        self: &Arc<Self>,
        cluster: &str,
        wanted: Usage,
        dry: bool,
    ) -> Result<Option<Reservation>> {
        let mut all = lock(&self.clusters);
        let held = all
            .get(cluster)
            .map(|reserved| reserved.usage)
            .unwrap_or_default();
        let others = all
            .iter()
            .filter(|(name, _)| *name != cluster)
            .fold(Usage::default(), |sum, (_, other)| sum + other.usage);
        self.tenant
            .policy()
            .limits
            .check(others, held, wanted)
            .map_err(|why| {
                Error::new(ErrorKind::Quota, why)
                    .hint("`raylift tenant show` lists the limits; the operator can raise them")
            })?;
        if dry {
            return Ok(None);
        } else if held.max(wanted) != held {
            self.store.hold(cluster, held.max(wanted))?;
        }
        let reserved = all.entry(cluster.to_owned()).or_insert(Reserved::new(held));
        (reserved.usage, reserved.reservations) = (held.max(wanted), reserved.reservations + 1);
        Ok(Some(Reservation {
            quota: self.clone(),
            cluster: cluster.to_owned(),
        }))
    }

    /// Of this much that a cluster may still have, the part that it is counted as already.
    pub(crate) fn counted_part(&self, cluster: &str, possible: Usage) -> Usage {
        let held = lock(&self.clusters)
            .get(cluster)
            .map(|reserved| reserved.usage);
        held.unwrap_or_default().min(possible)
    }

    /// Takes in what a list has shown that was `asked` for then, and may `lag`.
    pub(crate) fn account(&self, cluster: &str, seen: Usage, asked: Instant, lag: Duration) {
        let mut all = lock(&self.clusters);
        all.get_mut(cluster)
            .into_iter()
            .for_each(|reserved| reserved.seen = Instant::now());
        let (held, usage) = match all.get(cluster) {
            Some(reserved) if reserved.reservations == 0 && asked >= reserved.since + lag => {
                (reserved.usage, seen)
            }
            Some(reserved) => (reserved.usage, reserved.usage.max(seen)),
            // The list may be older than the cluster's removal.
            None if self
                .store
                .record(cluster)
                .is_ok_and(|record| record.is_none_or(|record| record.removed)) =>
            {
                return;
            }
            None => (Usage::default(), seen),
        };
        if usage != held && self.store.hold(cluster, usage).is_ok() {
            all.entry(cluster.to_owned())
                .or_insert(Reserved::new(usage))
                .usage = usage;
            all.retain(|_, reserved| reserved.usage != Usage::default());
        }
    }

    /// For a cluster that is gone.
    pub(crate) fn release(&self, cluster: &str) -> Result<()> {
        let mut all = lock(&self.clusters);
        self.store.hold(cluster, Usage::default())?;
        all.remove(cluster);
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(reserved) = lock(&self.quota.clusters).get_mut(&self.cluster) {
            (reserved.reservations, reserved.since) =
                (reserved.reservations.saturating_sub(1), Instant::now());
        }
    }
}
