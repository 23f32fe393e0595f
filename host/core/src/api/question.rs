//! The questions that raylift asks before a destructive or shared change.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QuestionKind {
    /// Whether to make changes that outlast the cluster, such as a firewall rule.
    Prepare,
    Apply,
    ReplaceHead,
    Restart,
    Stop,
    Remove,
    /// A yes to one of these answers no other.
    #[default]
    Other,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Question {
    #[serde(default)]
    pub kind: QuestionKind,
    pub text: String,
    /// The destructive or shared changes that a yes allows.
    pub changes: BTreeSet<String>,
}

impl Question {
    pub fn new(
        kind: QuestionKind,
        text: impl Into<String>,
        changes: impl IntoIterator<Item = String>,
    ) -> Self {
        Self {
            kind,
            text: text.into(),
            changes: changes.into_iter().collect(),
        }
    }

    /// Whether a yes to this question also answers the other, as when an interrupted operation is repeated.
    pub fn covers(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.kind != QuestionKind::Other
            && other.changes.is_subset(&self.changes)
    }
}

#[test]
fn a_yes_covers_only_the_same_question_about_the_same_changes() {
    let question =
        |kind, changes: &[&str]| Question::new(kind, "?", changes.iter().map(ToString::to_string));
    let agreed = question(QuestionKind::Apply, &["replace a", "replace b"]);
    assert!(agreed.covers(&question(QuestionKind::Apply, &["replace b"])));
    assert!(!agreed.covers(&question(QuestionKind::Apply, &["replace c"])));
    assert!(!agreed.covers(&question(QuestionKind::ReplaceHead, &["replace a"])));
}
