//! What a plan is made of.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::names::node_name;
use crate::open_enum::open_enum;
use crate::scale::Unmet;
use crate::text::shorten;
use crate::transfer::FileChange;

/// The parts of set-up to run on a node, in this order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Work {
    /// Nothing is done on it yet.
    pub first: bool,
    pub adopt: bool,
    pub files: bool,
    pub container: bool,
    pub setup: bool,
    pub start: bool,
}

/// What a node is waited for, which decides the deadline.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Awaiting {
    Queue,
    Machine,
    Removal,
    Ray,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Create,
    /// Terminate it. A later plan creates its successor.
    Replace,
    Terminate,
    /// Terminate it if Ray agrees that it is idle.
    Retire,
    Update(Work),
    /// Copy the files that are synced continuously.
    Refresh,
    Suspend,
    Resume,
    /// Make the controller as the file wants it, and check that it works.
    Control,
    Wait(Awaiting),
    /// Nothing can be done for it now. The other nodes go on.
    Stuck,
    /// The request cannot be met, so nothing at all is done.
    Refuse,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Step {
    pub action: Action,
    pub reason: String,
    /// None for a node that is yet to be created.
    pub id: Option<String>,
    pub name: String,
    pub head: bool,
    pub node_type: String,
    pub slot: u32,
    /// It ends a Ray that may be running.
    pub interrupts: bool,
}

impl Step {
    pub fn create(head: bool, node_type: &str, slot: u32, reason: String) -> Self {
        let (name, node_type) = (node_name(head, node_type, slot), node_type.to_owned());
        Self {
            action: Action::Create,
            reason,
            id: None,
            name,
            head,
            node_type,
            slot,
            interrupts: false,
        }
    }
}

impl Step {
    /// The word for it in `--json`. An update is named for its most disruptive part.
    pub fn verb(&self) -> Verb {
        match self.action {
            Action::Create => Verb::Create,
            Action::Replace => Verb::Replace,
            Action::Terminate | Action::Retire => Verb::Terminate,
            Action::Suspend => Verb::PowerOff,
            Action::Resume => Verb::PowerOn,
            Action::Control => Verb::Controller,
            Action::Update(Work {
                container: true,
                first: false,
                ..
            }) => Verb::RecreateContainer,
            Action::Update(Work { start: true, .. }) if self.interrupts => Verb::Restart,
            Action::Update(Work { adopt: true, .. }) => Verb::Adopt,
            Action::Update(Work { setup: true, .. }) => Verb::Setup,
            Action::Update(Work { start: true, .. }) => Verb::Start,
            Action::Update(_) | Action::Refresh => Verb::SyncFiles,
            Action::Wait(_) => Verb::Wait,
            Action::Stuck => Verb::Stuck,
            Action::Refuse => Verb::Refuse,
        }
    }

    pub fn changes(&self) -> bool {
        !matches!(
            self.action,
            Action::Wait(_) | Action::Stuck | Action::Refuse
        )
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Edits that the flags leave for a later run.
    pub deferred: Vec<String>,
    /// Demand that these steps do not meet.
    pub unmet: Vec<Unmet>,
}

open_enum!(Verb {
    Create = "create",
    Replace = "replace",
    Terminate = "terminate",
    PowerOff = "power-off",
    PowerOn = "power-on",
    Controller = "controller",
    RecreateContainer = "recreate-container",
    Restart = "restart",
    Adopt = "adopt",
    Setup = "setup",
    Start = "start",
    SyncFiles = "sync-files",
    Wait = "wait",
    Stuck = "stuck",
    Refuse = "refuse",
    Update = "update",
});

/// The steps that are alike, as they are shown.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Line {
    #[schemars(with = "String")]
    pub action: Verb,
    pub node_type: String,
    pub count: usize,
    pub reason: String,
    pub nodes: Vec<String>,
    /// For a change to one field of a managed cluster.
    #[serde(flatten)]
    pub field: Option<Field>,
    /// The files that a copy to these nodes saves, moves to the trash or keeps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileChange>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Field {
    pub path: String,
    pub before: serde_json::Value,
    pub after: serde_json::Value,
}

impl Line {
    pub fn only_copies_files(&self) -> bool {
        self.action == Verb::SyncFiles && self.files.is_empty()
    }

    /// The reason, after the two values where it is about a field.
    pub fn explanation(&self) -> String {
        let show = |value: &serde_json::Value| match value {
            serde_json::Value::Null => "(none)".to_owned(),
            serde_json::Value::String(text) if !text.is_empty() && !text.contains('\n') => {
                shorten(text, 120)
            }
            other => shorten(&other.to_string(), 120),
        };
        match self
            .field
            .as_ref()
            .filter(|field| field.before != field.after)
        {
            Some(Field { before, after, .. }) if self.reason.is_empty() => {
                format!("{} -> {}", show(before), show(after))
            }
            Some(Field { before, after, .. }) => {
                format!("{} -> {} ({})", show(before), show(after), self.reason)
            }
            None => self.reason.clone(),
        }
    }
}

impl std::fmt::Display for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.field
            .iter()
            .try_for_each(|field| write!(f, "`{}`: ", field.path))?;
        f.write_str(&self.explanation())
    }
}

impl Plan {
    pub fn changes(&self) -> bool {
        self.steps.iter().any(Step::changes)
    }

    pub fn lines(&self) -> Vec<Line> {
        Line::all(&self.steps)
    }
}

impl Line {
    pub fn all<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Vec<Self> {
        let mut groups = IndexMap::<_, Vec<String>>::new();
        for step in steps {
            groups
                .entry((step.verb(), &step.node_type, &step.reason))
                .or_default()
                .push(step.name.clone());
        }
        let line = |((action, node_type, reason), nodes): ((_, &String, &String), Vec<_>)| Self {
            action,
            node_type: node_type.clone(),
            count: nodes.len(),
            reason: reason.clone(),
            nodes,
            field: None,
            files: Vec::new(),
        };
        groups.into_iter().map(line).collect()
    }
}
