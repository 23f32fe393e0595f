//! Watching a tenant's budgets. The runtime refuses new machines by itself, and this ends those that run.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use raylift_core::api::server::Role;
use raylift_core::api::{DownRequest, PowerRequest, Result};
use raylift_core::budget::{BudgetState, BudgetStatus, WhenSpent};
use raylift_sys::files;

use crate::operations::{OperationRequest, Operations};
use crate::tenants::Tenant;
use crate::tokens::Principal;

const CHECK_EVERY: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(300);
const ACTOR: &str = "budget";

struct Watcher {
    operations: Arc<Operations>,
    /// What the audit log has been told, for as long as it holds.
    announced: HashSet<(Option<String>, BudgetState)>,
    /// By cluster.
    tried: HashMap<String, Instant>,
}

impl Watcher {
    async fn announce(&mut self, tenant: &Tenant, budgets: &[BudgetStatus]) -> Result<()> {
        let key = |budget: &BudgetStatus| (budget.user.clone(), budget.state);
        for budget in budgets
            .iter()
            .filter(|budget| !self.announced.contains(&key(budget)))
        {
            let action = if budget.state == BudgetState::Spent {
                "budget.spent"
            } else {
                "budget.warning"
            };
            let subject = budget.user.as_deref().unwrap_or_default();
            tracing::warn!(tenant = tenant.name, "{budget}");
            self.operations
                .database
                .audit(
                    Some(&tenant.name),
                    ACTOR,
                    action,
                    subject,
                    "done",
                    &budget.to_string(),
                )
                .await?;
        }
        self.announced = budgets.iter().map(key).collect();
        Ok(())
    }

    async fn check(&mut self, tenant: &Arc<Tenant>) -> Result<()> {
        let runtime = tenant.runtime.clone();
        let mut budgets = files::in_background(move || runtime.budgets()).await?;
        budgets.retain(|budget| budget.state != BudgetState::Within);
        self.announce(tenant, &budgets).await?;
        budgets.retain(|budget| budget.state == BudgetState::Spent);
        let (runtime, policy) = (tenant.runtime.clone(), tenant.runtime.policy());
        let request = match policy.budget.when_spent {
            WhenSpent::Keep => return Ok(()),
            WhenSpent::Stop => OperationRequest::Stop(PowerRequest::default()),
            WhenSpent::Delete => OperationRequest::Down(DownRequest::default()),
        };
        let principal = Principal {
            tenant: Some(tenant.name.clone()),
            user: ACTOR.into(),
            account: ACTOR.into(),
            role: Role::Admin,
            token_id: String::new(),
        };
        let over = files::in_background(move || runtime.over_budget(&policy)).await?;
        self.tried
            .retain(|_, tried| !budgets.is_empty() && tried.elapsed() < RETRY_AFTER);
        for cluster in over {
            if !self.tried.contains_key(&cluster) {
                // A launch that is under way would hold the request up for as long as it likes.
                for live in tenant.operations.all() {
                    let operation = live.operation();
                    if operation.cluster == cluster && matches!(&*operation.action, "up" | "start")
                    {
                        live.cancel("the budget is spent".into());
                    }
                }
                self.operations
                    .submit(tenant, &principal, &cluster, request.clone(), None)
                    .await?;
                self.tried.insert(cluster, Instant::now());
            }
        }
        Ok(())
    }
}

pub(crate) async fn watch(operations: Arc<Operations>, tenant: Weak<Tenant>) {
    let mut watcher = Watcher {
        operations,
        announced: HashSet::new(),
        tried: HashMap::new(),
    };
    while let Some(tenant) = tenant.upgrade() {
        if let Err(error) = watcher.check(&tenant).await {
            tracing::warn!(tenant = tenant.name, "cannot enforce the budget: {error}");
        }
        drop(tenant);
        tokio::time::sleep(CHECK_EVERY).await;
    }
}
