//! What each of a tenant's clusters counts as against its limits.
//!
//! Reserved usage is raised and stored before any machine is asked for. It falls only to what a list shows
//! that was made after the last create could have arrived, so it is never below what runs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::budget::{BudgetState, BudgetStatus};
use raylift_core::tenancy::Usage;
use raylift_sys::{TenantScope, lock};
use tokio::time::Instant;

use super::ledger::{Holding, Ledger, Month, now};
use crate::store::Store;

/// On whose behalf a server changes clusters.
#[derive(Clone)]
pub struct Requester {
    /// A user or a service account.
    pub name: String,
    /// A cluster that exists becomes theirs too.
    pub adopts: bool,
}

struct Reserved {
    holding: Holding,
    reservations: usize,
    /// When the last reservation ended. After a restart, that is the start.
    since: Instant,
    /// When a list was last taken in.
    seen: Instant,
}

type Clusters = HashMap<String, Reserved>;

pub(crate) struct QuotaTracker {
    tenant: Arc<TenantScope>,
    store: Store,
    pub(crate) ledger: Ledger,
    clusters: Mutex<Clusters>,
}

/// While it lives, its cluster's reserved usage does not fall.
pub(crate) struct Reservation {
    quota: Arc<QuotaTracker>,
    cluster: String,
}

impl Reserved {
    fn new(holding: Holding) -> Self {
        Self {
            holding,
            reservations: 0,
            since: Instant::now(),
            seen: Instant::now(),
        }
    }
}

impl QuotaTracker {
    /// The ledger is brought in line with the store, which an older version or a kill may have left ahead of it.
    pub(crate) fn load(tenant: Arc<TenantScope>, store: Store, ledger: Ledger) -> Result<Self> {
        let (mut recorded, mut clusters) = (ledger.holdings()?, Clusters::new());
        for (name, usage) in store.reserved_usage()? {
            let was = recorded.remove(&name).unwrap_or(Holding {
                created: now(),
                ..Holding::default()
            });
            let holding = Holding {
                usage,
                ..was.clone()
            };
            if holding != was {
                ledger.record(&name, &holding, now())?;
            }
            clusters.insert(name, Reserved::new(holding));
        }
        for name in recorded.keys() {
            ledger.record(name, &Holding::default(), now())?;
        }
        Ok(Self {
            tenant,
            store,
            ledger,
            clusters: Mutex::new(clusters),
        })
    }

    pub(crate) fn all(&self) -> HashMap<String, Holding> {
        lock(&self.clusters)
            .iter()
            .map(|(name, reserved)| (name.clone(), reserved.holding.clone()))
            .collect()
    }

    pub(crate) fn owner(&self, cluster: &str) -> Option<String> {
        lock(&self.clusters).get(cluster)?.holding.owner.clone()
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

    fn set(&self, all: &mut Clusters, cluster: &str, holding: Holding) -> Result<()> {
        if all
            .get(cluster)
            .is_some_and(|reserved| reserved.holding == holding)
        {
            return Ok(());
        }
        self.ledger.record(cluster, &holding, now())?;
        self.store.hold(cluster, holding.usage)?;
        match all.get_mut(cluster) {
            _ if holding.usage == Usage::default() => drop(all.remove(cluster)),
            Some(reserved) => reserved.holding = holding,
            None => drop(all.insert(cluster.to_owned(), Reserved::new(holding))),
        }
        Ok(())
    }

    /// The tenant's budget, and that of each user who has spent something this month or is `also`.
    pub(crate) fn budgets(&self, also: Option<&str>) -> Result<Vec<BudgetStatus>> {
        self.budgets_under(&self.tenant.policy(), also)
    }

    pub(crate) fn budgets_under(
        &self,
        policy: &raylift_core::tenancy::Policy,
        also: Option<&str>,
    ) -> Result<Vec<BudgetStatus>> {
        if !policy.has_budget() {
            return Ok(Vec::new());
        }
        let mut spent = self.ledger.spent(&Month::current())?;
        spent.entry(also.map(str::to_owned)).or_default();
        let total = spent.values().fold(0.0, |sum, cost| sum + cost);
        let of_tenant = policy
            .budget
            .monthly
            .map(|monthly| policy.budget.status(None, monthly, total));
        let of_users = spent.iter().filter_map(|(user, spent)| {
            let monthly = policy.limits_of(user.as_ref()?).monthly?;
            Some(policy.budget.status(user.as_deref(), monthly, *spent))
        });
        let mut all: Vec<_> = of_tenant.into_iter().chain(of_users).collect();
        all.sort_by(|one, other| one.user.cmp(&other.user));
        Ok(all)
    }

    /// The budgets that a cluster of this owner counts against.
    pub(crate) fn budgets_of(&self, owner: Option<&str>) -> Result<Vec<BudgetStatus>> {
        let mut budgets = self.budgets(owner)?;
        budgets.retain(|budget| budget.user.is_none() || budget.user.as_deref() == owner);
        Ok(budgets)
    }

    fn check(&self, all: &Clusters, cluster: &str, held: &Holding, wanted: &Holding) -> Result<()> {
        let (policy, owner) = (self.tenant.policy(), wanted.owner.as_deref());
        let others = |user: Option<&str>| {
            let others = all.iter().filter(|(name, other)| {
                *name != cluster && (user.is_none() || other.holding.owner.as_deref() == user)
            });
            others.fold(Usage::default(), |sum, (_, other)| {
                sum + other.holding.usage
            })
        };
        let refusal = |why| {
            Error::new(ErrorKind::Quota, why)
                .hint("`raylift tenant show` lists the limits; the operator can raise them")
        };
        policy
            .limits
            .check(others(None), held.usage, wanted.usage)
            .map_err(refusal)?;
        // All of an adopted cluster is new to its owner.
        let had = if held.owner == wanted.owner {
            held.usage
        } else {
            Usage::default()
        };
        if let Some(user) = owner {
            policy
                .limits_of(user)
                .check(user, others(owner), had, wanted.usage)
                .map_err(refusal)?;
        }
        let grows =
            |from: Usage| wanted.usage.nodes > from.nodes || wanted.usage.hourly > from.hourly;
        if !grows(had) {
            return Ok(());
        }
        let is_passed = |budget: &BudgetStatus| {
            budget.state == BudgetState::Spent && (budget.user.is_some() || grows(held.usage))
        };
        match self.budgets_of(owner)?.into_iter().find(is_passed) {
            Some(budget) => Err(Error::new(
                ErrorKind::Quota,
                format!("{budget}, so no machine is added"),
            )
            .hint("`raylift usage` shows what it was spent on; the operator can raise it")),
            None => Ok(()),
        }
    }

    /// Reserves quota for a cluster to be this large, or with `dry` only sees whether there is any.
    pub(crate) fn reserve_quota(
        self: &Arc<Self>,
        cluster: &str,
        by: Option<&Requester>,
        usage: Usage,
        dry: bool,
    ) -> Result<Option<Reservation>> {
        let mut all = lock(&self.clusters);
        let known = all.get(cluster).map(|reserved| reserved.holding.clone());
        let owner = match (by, &known) {
            (Some(by), _) if by.adopts || known.is_none() => Some(by.name.clone()),
            // Or a cluster from before there were owners would be a way around every user's limits.
            (Some(by), Some(held))
                if held.owner.is_none() && held.usage.max(usage) != held.usage =>
            {
                Some(by.name.clone())
            }
            (_, Some(held)) => held.owner.clone(),
            (_, None) => self.ledger.last_owner(cluster)?,
        };
        let held = known.unwrap_or(Holding {
            created: now(),
            ..Holding::default()
        });
        let wanted = Holding {
            owner,
            usage,
            ..held
        };
        self.check(&all, cluster, &held, &wanted)?;
        if dry {
            return Ok(None);
        }
        self.set(
            &mut all,
            cluster,
            Holding {
                usage: held.usage.max(usage),
                ..wanted
            },
        )?;
        if let Some(reserved) = all.get_mut(cluster) {
            reserved.reservations += 1;
        }
        Ok(Some(Reservation {
            quota: self.clone(),
            cluster: cluster.to_owned(),
        }))
    }

    /// Of this much that a cluster may still have, the part that it is counted as already.
    pub(crate) fn counted_part(&self, cluster: &str, possible: Usage) -> Usage {
        let held = lock(&self.clusters)
            .get(cluster)
            .map(|reserved| reserved.holding.usage);
        held.unwrap_or_default().min(possible)
    }

    /// Takes in what a list has shown that was `asked` for then, and may `lag`.
    pub(crate) fn account(&self, cluster: &str, seen: Usage, asked: Instant, lag: Duration) {
        let mut all = lock(&self.clusters);
        let is_gone = || {
            self.store
                .record(cluster)
                .is_ok_and(|record| record.is_none_or(|record| record.removed))
        };
        let holding = match all.get_mut(cluster) {
            Some(reserved) => {
                reserved.seen = Instant::now();
                let is_settled = reserved.reservations == 0 && asked >= reserved.since + lag;
                let usage = if is_settled {
                    seen
                } else {
                    reserved.holding.usage.max(seen)
                };
                Holding {
                    usage,
                    ..reserved.holding.clone()
                }
            }
            // The list may be older than the cluster's removal.
            None if seen == Usage::default() || is_gone() => return,
            None => Holding {
                owner: self.ledger.last_owner(cluster).unwrap_or_default(),
                created: now(),
                usage: seen,
            },
        };
        if let Err(error) = self.set(&mut all, cluster, holding) {
            tracing::warn!("cannot record the usage of `{cluster}`: {error}");
        }
    }

    /// For a cluster that is gone.
    pub(crate) fn release(&self, cluster: &str) -> Result<()> {
        self.ledger.remove_requested(cluster, |_| true)?;
        self.set(&mut lock(&self.clusters), cluster, Holding::default())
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
