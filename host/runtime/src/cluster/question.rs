//! Questions for the user.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// Puts a yes-or-no question to the user. It may block.
pub type Confirm = Arc<dyn Fn(&Question) -> Result<bool> + Send + Sync>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Question {
    pub text: String,
    /// The destructive or shared changes that a yes allows.
    pub changes: BTreeSet<String>,
}

impl Question {
    pub fn new(text: impl Into<String>, changes: impl IntoIterator<Item = String>) -> Self {
        Self { text: text.into(), changes: changes.into_iter().collect() }
    }

    /// Whether a yes to this question also answers the other, as when an interrupted operation is repeated.
    pub fn covers(&self, other: &Self) -> bool {
        self.text == other.text && other.changes.is_subset(&self.changes)
    }
}

/// Anything but a yes is an error.
pub(super) async fn ask(confirm: Option<&Confirm>, question: Question) -> Result<()> {
    let Some(confirm) = confirm.cloned() else { return Ok(()) };
    match tokio::task::spawn_blocking(move || confirm(&question)).await {
        Ok(Ok(true)) => Ok(()),
        Ok(Err(error)) => Err(error),
        _ => Err(Error::new(ErrorKind::Cancelled, "cancelled")),
    }
}

#[test]
fn a_yes_covers_only_the_same_question_about_the_same_changes() {
    let question = |text: &str, changes: &[&str]| Question::new(text, changes.iter().map(ToString::to_string));
    let agreed = question("Apply this plan?", &["replace a", "replace b"]);
    assert!(agreed.covers(&question("Apply this plan?", &["replace b"])));
    assert!(!agreed.covers(&question("Apply this plan?", &["replace c"])));
    assert!(!agreed.covers(&question("Replace the head?", &["replace a"])));
}
