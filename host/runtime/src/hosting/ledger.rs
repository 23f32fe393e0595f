//! What each of a tenant's clusters counts as against its limits.
//!
//! A holding is raised and stored before any machine is asked for. It falls only to what a list shows
//! that was made after the last create could have arrived, so it is never below what runs.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use raylift_core::tenancy::Usage;
use tokio::time::Instant;

use crate::launcher::lock;
use crate::{Error, ErrorKind, Launcher, Result};

struct Reserved {
    usage: Usage,
    claims: usize,
    /// When the last claim ended. After a restart, that is the start.
    since: Instant,
    /// When a list was last taken in.
    seen: Instant,
}

pub(crate) struct QuotaTracker(Mutex<HashMap<String, Reserved>>);

/// While it lives, its cluster's holding does not fall.
pub(crate) struct Reservation {
    launcher: Launcher,
    cluster: String,
}

impl Reserved {
    fn new(usage: Usage) -> Self {
        Self { usage, claims: 0, since: Instant::now(), seen: Instant::now() }
    }
}

impl QuotaTracker {
    pub(super) fn new(stored: Vec<(String, Usage)>) -> Self {
        Self(Mutex::new(stored.into_iter().map(|(name, usage)| (name, Reserved::new(usage))).collect()))
    }

    pub(super) fn all(&self) -> Vec<(String, Usage)> {
        lock(&self.0).iter().map(|(name, holding)| (name.clone(), holding.usage)).collect()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(tenancy) = &self.launcher.tenancy
            && let Some(holding) = lock(&tenancy.ledger.0).get_mut(&self.cluster)
        {
            (holding.claims, holding.since) = (holding.claims.saturating_sub(1), Instant::now());
        }
    }
}

impl Launcher {
    /// Makes room for a cluster to be this large, or with `dry` only sees whether there is any.
    pub(crate) fn claim(&self, cluster: &str, wanted: Usage, dry: bool) -> Result<Option<Reservation>> {
        let Some(tenancy) = &self.tenancy else { return Ok(None) };
        let mut all = lock(&tenancy.ledger.0);
        let held = all.get(cluster).map(|holding| holding.usage).unwrap_or_default();
        let others =
            all.iter().filter(|(name, _)| *name != cluster).fold(Usage::default(), |sum, (_, other)| sum + other.usage);
        tenancy.policy().limits.check(others, held, wanted).map_err(|why| {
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
        Ok(Some(Reservation { launcher: self.clone(), cluster: cluster.to_owned() }))
    }

    /// Of this much that a cluster may still have, the part that it is counted as already.
    pub(crate) fn counted_part(&self, cluster: &str, possible: Usage) -> Usage {
        let held = self.tenancy.as_ref().and_then(|tenancy| Some(lock(&tenancy.ledger.0).get(cluster)?.usage));
        held.unwrap_or_default().min(possible)
    }

    /// Takes in what a list has shown that was `asked` for then, and may `lag`.
    pub(crate) fn account(&self, cluster: &str, seen: Usage, asked: Instant, lag: Duration) {
        let Some(tenancy) = &self.tenancy else { return };
        let mut all = lock(&tenancy.ledger.0);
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

    /// Looks at each cluster that nothing has looked at for this long, such as one with no controller.
    pub async fn settle_usage(&self, unseen_for: Duration) {
        let Some(tenancy) = &self.tenancy else { return };
        let is_due = |holding: &Reserved| holding.claims == 0 && holding.seen.max(holding.since).elapsed() > unseen_for;
        let due: Vec<_> = lock(&tenancy.ledger.0)
            .iter()
            .filter(|(_, holding)| is_due(holding))
            .map(|(name, _)| name.clone())
            .collect();
        for name in due {
            let (launcher, asked) = (self.with_sink(Box::new(|_| {})), Instant::now());
            match self.store.record(&name) {
                Ok(Some(record)) => drop(async { launcher.open_recorded(record.spec).await?.status().await }.await),
                // A record is written before any create, so there was none.
                Ok(None) => self.account(&name, Usage::default(), asked, unseen_for),
                Err(_) => {}
            }
        }
    }

    /// For a cluster that is gone.
    pub(crate) fn release(&self, cluster: &str) -> Result<()> {
        let Some(tenancy) = &self.tenancy else { return Ok(()) };
        let mut all = lock(&tenancy.ledger.0);
        self.store.hold(cluster, Usage::default())?;
        all.remove(cluster);
        Ok(())
    }
}
