//! The one error type: what failed, why, and what to try.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::diagnostic::Diagnostic;
use crate::grants::Refusal;
use crate::text::neutralise;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The request itself is wrong or incomplete.
    Usage,
    InvalidConfig,
    Denied,
    NotFound,
    Quota,
    NoCapacity,
    Throttled,
    /// No answer came, so the outcome is unknown.
    Transient,
    /// A plugin crashed, passed a limit or broke its contract.
    Plugin,
    NodeFailed,
    Timeout,
    /// Going on would harm something that the request did not give leave to harm.
    Conflict,
    /// The cluster's lock lapsed.
    LockLost,
    Cancelled,
    /// A signal ended the command.
    Interrupted,
    /// A fault of this machine, which says nothing about any node.
    Local,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// There is no record of a cluster with that name.
    UnknownCluster,
    /// A removal failed, and some of the cluster may still be running.
    MayBeRunning,
    /// The head answers, and Ray is certainly not running on it.
    RayNotRunning,
    /// The cluster's provider gives no way to reach its nodes.
    NoNodeAccess,
    /// raylift itself has kept a plugin from doing something. Its platform was not asked.
    NotPermitted,
    /// A code of a newer version.
    #[serde(other)]
    Other,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Error(Box<Details>);

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct Details {
    pub kind: ErrorKind,
    /// One line, and then any that bear it out.
    pub message: String,
    pub hint: Option<String>,
    /// The cluster file that `diagnostics` are about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub diagnostics: Vec<Diagnostic>,
    /// Set for the few errors that a caller treats differently from others of their kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<ErrorCode>,
    #[serde(skip)]
    pub retry_after_ms: Option<u32>,
}

/// Whoever's text is in an error, it cannot drive a terminal.
impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: neutralise(&message.into()),
            hint: None,
            file: None,
            diagnostics: Vec::new(),
            code: None,
            retry_after_ms: None,
        }))
    }

    /// Clients of version 0.1 compare this text, so it must not change.
    pub fn unknown_cluster(name: &str) -> Self {
        let mut error = Self::new(ErrorKind::NotFound, format!("there is no cluster `{name}`"));
        error.code = Some(ErrorCode::UnknownCluster);
        error
    }

    pub fn not_running(name: &str) -> Self {
        Self::new(
            ErrorKind::NotFound,
            format!("cluster `{name}` is not running"),
        )
        .hint("start it with `raylift up`, given the same file or name")
    }

    /// Whether a request that has failed like this may still take effect.
    pub fn may_yet_arrive(&self) -> bool {
        matches!(
            self.kind,
            ErrorKind::Transient | ErrorKind::Timeout | ErrorKind::Plugin
        )
    }

    pub fn conflict(message: String, hint: &str) -> Self {
        Self::new(ErrorKind::Conflict, message).hint(hint)
    }

    /// Marks the failure of a removal, once.
    #[must_use]
    pub fn may_be_running(mut self) -> Self {
        match self.code.replace(ErrorCode::MayBeRunning) {
            Some(ErrorCode::MayBeRunning) => self,
            _ => self.context("some of the cluster may still be running"),
        }
    }

    #[must_use]
    pub fn with_code(mut self, code: ErrorCode) -> Self {
        self.code = Some(code);
        self
    }

    /// Adds a line to the hint.
    #[must_use]
    pub fn also_hint(mut self, advice: &str) -> Self {
        let earlier = self.hint.take().map(|hint| hint + "\n").unwrap_or_default();
        self.hint(earlier + advice)
    }

    #[must_use]
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(neutralise(&hint.into()));
        self
    }

    /// Puts what was being done before the message.
    #[must_use]
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.message = format!("{}: {}", neutralise(&doing.to_string()), self.message);
        self
    }

    pub fn is_retryable(&self) -> bool {
        matches!(self.kind, ErrorKind::Transient | ErrorKind::Throttled)
    }
}

impl std::ops::Deref for Error {
    type Target = Details;

    fn deref(&self) -> &Details {
        &self.0
    }
}

impl std::ops::DerefMut for Error {
    fn deref_mut(&mut self) -> &mut Details {
        &mut self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error
            .downcast()
            .unwrap_or_else(|error| Self::new(ErrorKind::Local, error.to_string()))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal
            .hint
            .into_iter()
            .fold(Self::new(ErrorKind::Denied, refusal.message), Self::hint)
            .with_code(ErrorCode::NotPermitted)
    }
}

/// An error and all its sources on one line.
pub fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut messages: Vec<_> = std::iter::successors(Some(error), |error| error.source())
        .map(ToString::to_string)
        .collect();
    messages.dedup();
    messages.join(": ")
}
