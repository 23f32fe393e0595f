//! The documents of the HTTP API about users, signing in, and what users have used.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::server::Role;
use crate::budget::BudgetStatus;
use crate::hash::sha256_hex;
use crate::tenancy::Usage;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct User {
    pub name: String,
    /// In the tenant that was asked about. For the whole server it is `operator` or null.
    pub role: Option<Role>,
    /// The role comes from the user's groups, and was not set by hand.
    pub from_groups: bool,
    /// The user's groups give no role here until the user is set again.
    pub removed: bool,
    pub signed_in: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UserRequest {
    /// Null for the role that the user's groups give.
    pub role: Option<Role>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SignInMethods {
    pub single_sign_on: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SignInStarted {
    /// Where to send the browser.
    pub url: String,
    /// The browser keeps this, and shows it when it comes back.
    pub ticket: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignInReturn {
    pub ticket: String,
    /// From the address to which the identity provider has sent the browser back.
    pub code: String,
    pub state: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalApproval {
    /// As `raylift login` shows it.
    pub code: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSecret {
    pub secret: String,
}

impl TerminalSecret {
    /// What the user approves in a browser. Only the holder of the secret can then collect the session.
    pub fn code(&self) -> String {
        let digest = sha256_hex(&self.secret).to_uppercase();
        [0, 4, 8, 12].map(|at| &digest[at..at + 4]).join("-")
    }
}

/// A cluster as the server's own records have it. No provider is asked.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ClusterOverview {
    pub name: String,
    pub provider: String,
    /// Null for a cluster from before there were owners.
    pub owner: Option<String>,
    /// What it counts as against the limits.
    pub usage: Usage,
    /// In seconds since 1970.
    pub created: Option<f64>,
    pub can_stop: bool,
    /// The platform starts Ray itself.
    pub managed: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct UsageReport {
    /// Such as `2027-01`.
    pub month: String,
    pub rows: Vec<UsageRow>,
    /// The cost of each day of the month, up to today.
    pub days: Vec<f64>,
    /// For the current month of one tenant.
    pub budgets: Vec<BudgetStatus>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    pub tenant: String,
    pub user: Option<String>,
    pub cluster: String,
    /// In which it had a node.
    pub hours: f64,
    pub node_hours: f64,
    pub cpu_hours: f64,
    pub accelerator_hours: f64,
    pub cost: f64,
    /// The hours in which it had a node with no price, which `cost` leaves out.
    pub unpriced_hours: f64,
}
