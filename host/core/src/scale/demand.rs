//! What Ray wants, and what its nodes have to spare.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::time::Duration;

use serde::Deserialize;

use crate::resources::{Labels, Resources};
use crate::text::{count, neutralise, shorten};

/// The accelerators that Ray knows. A node with one is kept for work that asks for it.
pub const ACCELERATORS: [&str; 10] = [
    "GPU",
    "TPU",
    "HPU",
    "NPU",
    "MLU",
    "RBLN",
    "MBLT",
    "TTNPU",
    "FURIOSA",
    "neuron_cores",
];

/// A task, an actor or a placement group's bundle: what one machine must have capacity for.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Request {
    pub resources: Resources,
    /// Alternatives, the preferred one first. All the conditions of one must hold.
    pub selectors: Vec<Vec<Condition>>,
    /// Requests with the same mark may not share a host, as in `STRICT_SPREAD`.
    pub apart: Option<String>,
    /// Requests with the same mark must share one, as in `STRICT_PACK`.
    pub together: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Condition {
    pub label: String,
    pub values: Vec<String>,
    pub negated: bool,
}

/// One of Ray's live nodes.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HostResources {
    pub total: Resources,
    pub available: Resources,
    pub labels: Labels,
    /// The `apart` marks of the requests that it already holds.
    pub marks: Vec<String>,
    /// None while it is busy.
    pub idle: Option<Duration>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Demand {
    /// Tasks and actors that wait for capacity, each with how many there are.
    pub requests: Vec<(Request, u64)>,
    /// Placement groups, each of which is met whole or not at all.
    pub groups: Vec<Vec<Request>>,
    /// `request_resources`: what the cluster must be able to hold, however busy it is.
    pub floor: Vec<(Request, u64)>,
    /// By machine id. A machine that is not here is yet to join, and one with none is draining.
    #[serde(rename = "computers")]
    pub hosts: HashMap<String, Vec<HostResources>>,
    /// By node type, what its machines were seen to have. A file need not say.
    pub seen: HashMap<String, Vec<HostResources>>,
    /// The types that have just failed, and get no new machine for now.
    #[serde(rename = "set_aside")]
    pub backing_off: HashSet<String>,
}

impl Request {
    /// 0 where no selector fits these labels, and more the more preferred the one that does.
    pub(super) fn preference(&self, labels: &Labels) -> usize {
        let holds = |condition: &Condition| {
            labels
                .get(&condition.label)
                .is_some_and(|value| condition.values.contains(value))
                != condition.negated
        };
        self.selectors
            .iter()
            .position(|selector| selector.iter().all(holds))
            .map_or(0, |at| self.selectors.len() - at)
    }

    /// It waits for capacity inside a placement group, which no new node would give it.
    pub(crate) fn is_inside_group(&self) -> bool {
        self.resources.keys().any(|name| is_of_group(name))
    }
}

/// Ray names a placement group's share of a resource `NAME_group_ID` or `NAME_group_INDEX_ID`.
pub fn is_of_group(resource: &str) -> bool {
    let id = resource.rsplit('_').next().unwrap_or_default();
    resource.contains("_group_")
        && id.len() >= 32
        && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let amounts: Vec<_> = self
            .resources
            .iter()
            .map(|(name, amount)| format!("{name}: {amount}"))
            .collect();
        let condition = |condition: &Condition| {
            format!(
                " {}{}{}",
                condition.label,
                if condition.negated { "!=" } else { "=" },
                condition.values.join("|")
            )
        };
        let conditions: String = self
            .selectors
            .iter()
            .take(1)
            .flatten()
            .map(condition)
            .collect();
        // Any program on the cluster chooses these names.
        f.write_str(&shorten(
            &neutralise(&format!("{{{}}}{conditions}", amounts.join(", "))).replace('\n', " "),
            200,
        ))
    }
}

/// "3 × {CPU: 1}, 1 × {GPU: 2}", cut short where there are many kinds.
pub fn describe<'a>(requests: impl IntoIterator<Item = (&'a Request, u64)>) -> String {
    const SHOWN: usize = 3;
    let mut kinds = indexmap::IndexMap::<String, u64>::new();
    for (request, number) in requests {
        let total = kinds.entry(request.to_string()).or_default();
        *total = total.saturating_add(number);
    }
    let shown: Vec<_> = kinds
        .iter()
        .take(SHOWN)
        .map(|(kind, number)| format!("{number} × {kind}"))
        .collect();
    match kinds.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {}", shown.join(", "), count(more, "other kind")),
    }
}

pub(crate) fn describe_group(group: &[Request]) -> String {
    let strategy = match group.first() {
        Some(Request { apart: Some(_), .. }) => "STRICT_SPREAD",
        Some(Request {
            together: Some(_), ..
        }) => "STRICT_PACK",
        _ => "placement",
    };
    format!(
        "a {strategy} group of {}",
        describe(group.iter().map(|request| (request, 1)))
    )
}

impl Demand {
    /// Keeps only the tasks and groups that were also waiting in an earlier reading. Ray reports work
    /// as waiting for a moment while it finds it a place, and that should buy no machine.
    pub fn keep_steady(&mut self, requests: &[(Request, u64)], groups: &[Vec<Request>]) {
        if self.requests != requests {
            let mut before = HashMap::<_, u64>::new();
            for (request, number) in requests {
                *before.entry(format!("{request:?}")).or_default() += number;
            }
            self.requests.retain_mut(|(request, number)| {
                *number = before
                    .get(&format!("{request:?}"))
                    .map_or(0, |earlier| *earlier.min(number));
                *number > 0
            });
        }
        self.groups.retain(|group| groups.contains(group));
    }
}
