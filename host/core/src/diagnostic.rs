//! Problems in a file, each with its place.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Diagnostic {
    pub severity: Severity,
    pub message: String,
    /// The keys that lead to the problem, joined by dots.
    pub path: String,
    /// From 1. There is none for what the file leaves to the defaults.
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub hint: Option<String>,
    /// The line itself, with anything that looks like a secret masked.
    pub excerpt: Option<String>,
    #[serde(skip)]
    pub(crate) pointer: String,
}

impl Diagnostic {
    /// An error at a JSON Pointer.
    pub fn error(pointer: &str, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            message: message.into(),
            path: segments(pointer).collect::<Vec<_>>().join("."),
            line: None,
            column: None,
            hint: None,
            excerpt: None,
            pointer: pointer.to_owned(),
        }
    }

    pub fn warning(pointer: &str, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            ..Self::error(pointer, message)
        }
    }

    #[must_use]
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

/// The JSON Pointer to `key` under `parent`.
pub fn child(parent: &str, key: impl ToString) -> String {
    format!(
        "{parent}/{}",
        key.to_string().replace('~', "~0").replace('/', "~1")
    )
}

pub(crate) fn segments(pointer: &str) -> impl Iterator<Item = String> {
    pointer
        .split('/')
        .skip(1)
        .map(|segment| segment.replace("~1", "/").replace("~0", "~"))
}
