//! What each of a tenant's clusters counts as against its limits.
//!
//! A holding is raised and stored before any machine is asked for. It falls only to what a list shows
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
    claims: usize,
    /// When the last claim ended. After a restart, that is the start.
    since: Instant,
    /// When a list was last taken in.
    seen: Instant,
}

pub(crate) struct QuotaTracker {
    tenant: Arc<TenantScope>,
    store: Store,
    clusters: Mutex<HashMap<String, Reserved>>,
}

/// While it lives, its cluster's holding does not fall.
pub(crate) struct Reservation {
    quota: Arc<QuotaTracker>,
    cluster: String,
}

impl Reserved {
    fn new(usage: Usage) -> Self {
        Self { usage, claims: 0, since: Instant::now(), seen: Instant::now() }
    }
}

impl QuotaTracker {
    pub(crate) fn load(tenant: Arc<TenantScope>, store: Store) -> Result<Self> {
        let clusters = store.holdings()?.into_iter().map(|(name, usage)| (name, Reserved::new(usage))).collect();
        Ok(Self { tenant, store, clusters: Mutex::new(clusters) })
    }

    pub(crate) fn all(&self) -> Vec<(String, Usage)> {
        lock(&self.clusters).iter().map(|(name, holding)| (name.clone(), holding.usage)).collect()
    }

    /// The clusters that nothing has listed or changed for this long.
    pub(crate) fn unseen_for(&self, time: Duration) -> Vec<String> {
        let is_due = |holding: &Reserved| holding.claims == 0 && holding.seen.max(holding.since).elapsed() > time;
        lock(&self.clusters).iter().filter(|(_, holding)| is_due(holding)).map(|(name, _)| name.clone()).collect()
    }

    /// Makes room for a cluster to be this large, or with `dry` only sees whether there is any.
    pub(crate) fn claim(self: &Arc<Self>, cluster: &str, wanted: Usage, dry: bool) -> Result<Option<Reservation>> {
        let mut all = lock(&self.clusters);
        let held = all.get(cluster).map(|holding| holding.usage).unwrap_or_default();
        let others =
            all.iter().filter(|(name, _)| *name != cluster).fold(Usage::default(), |sum, (_, other)| sum + other.usage);
        self.tenant.policy().limits.check(others, held, wanted).map_err(|why| {
            Error::new(ErrorKind::Quota, why)
                .hint("`raylift tenant show` lists the limits; the operator can raise them")
        })?;
        if dry {
            return Ok(None);
        } else if held.max(wanted) != held {
            self.store.hold(cluster, held.max(wanted))?;
        }
        let holding = all.entry(cluster.to_owned()).or_insert(Reserved::new(held));
        (holding.usage, holding.claims) = (held.max(wanted), holding.claims + 1);
        Ok(Some(Reservation { quota: self.clone(), cluster: cluster.to_owned() }))
    }

    /// Of this much that a cluster may still have, the part that it is counted as already.
    pub(crate) fn counted_part(&self, cluster: &str, possible: Usage) -> Usage {
        let held = lock(&self.clusters).get(cluster).map(|holding| holding.usage);
        held.unwrap_or_default().min(possible)
    }

    /// Takes in what a list has shown that was `asked` for then, and may `lag`.
    pub(crate) fn account(&self, cluster: &str, seen: Usage, asked: Instant, lag: Duration) {
        let mut all = lock(&self.clusters);
        all.get_mut(cluster).into_iter().for_each(|holding| holding.seen = Instant::now());
        let (held, usage) = match all.get(cluster) {
            Some(holding) if holding.claims == 0 && asked >= holding.since + lag => (holding.usage, seen),
            Some(holding) => (holding.usage, holding.usage.max(seen)),
            // The list may be older than the cluster's removal.
            None if self.store.record(cluster).is_ok_and(|record| record.is_none_or(|record| record.removed)) => return,
            None => (Usage::default(), seen),
        };
        if usage != held && self.store.hold(cluster, usage).is_ok() {
            all.entry(cluster.to_owned()).or_insert(Reserved::new(usage)).usage = usage;
            all.retain(|_, holding| holding.usage != Usage::default());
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
        if let Some(holding) = lock(&self.quota.clusters).get_mut(&self.cluster) {
            (holding.claims, holding.since) = (holding.claims.saturating_sub(1), Instant::now());
        }
    }
}
