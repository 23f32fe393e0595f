//! Ray's resources and labels, and what a node type has of them.

use std::collections::BTreeMap;
use std::time::Duration;

pub type Resources = BTreeMap<String, f64>;

pub type Labels = BTreeMap<String, String>;

/// What the file says of a type's machines, for scaling.
#[derive(Debug, Clone, Default)]
pub struct Offer {
    /// The resources of each of a machine's hosts.
    pub hosts: Vec<Resources>,
    pub labels: Labels,
    pub idle_timeout: Duration,
    /// Of two types that suit the work equally, the higher is launched.
    pub priority: i64,
}
