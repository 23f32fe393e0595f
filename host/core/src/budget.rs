//! What a tenant, and each of its users, may spend in a month.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    /// For the whole tenant, in each calendar month of UTC.
    pub monthly: Option<f64>,
    /// The share of this or of a user's budget from which there is a warning.
    pub warn_at: f64,
    /// What happens to running clusters once this or their owner's budget is spent.
    pub when_spent: WhenSpent,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            monthly: None,
            warn_at: 0.8,
            when_spent: WhenSpent::Keep,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WhenSpent {
    Keep,
    Stop,
    Delete,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BudgetState {
    Within,
    Warning,
    Spent,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BudgetStatus {
    /// Null for the whole tenant.
    pub user: Option<String>,
    pub monthly: f64,
    pub spent: f64,
    pub state: BudgetState,
}

impl Budget {
    pub fn status(&self, user: Option<&str>, monthly: f64, spent: f64) -> BudgetStatus {
        let state = if spent >= monthly {
            BudgetState::Spent
        } else if spent >= monthly * self.warn_at {
            BudgetState::Warning
        } else {
            BudgetState::Within
        };
        BudgetStatus {
            user: user.map(str::to_owned),
            monthly,
            spent,
            state,
        }
    }
}

impl std::fmt::Display for BudgetStatus {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let who = self
            .user
            .as_ref()
            .map_or("the tenant".into(), |user| format!("`{user}`"));
        write!(
            out,
            "{who} has spent {:.2} of a monthly budget of {:.2}",
            self.spent, self.monthly
        )
    }
}

#[test]
fn a_budget_warns_before_it_is_spent() {
    use BudgetState::{Spent, Warning, Within};
    let state = |monthly, spent| Budget::default().status(None, monthly, spent).state;
    assert_eq!(
        [79.9, 80.0, 99.9, 100.0].map(|spent| state(100.0, spent)),
        [Within, Warning, Warning, Spent]
    );
    assert_eq!(state(0.0, 0.0), Spent);
}
