//! Making typed errors.

use crate::{Error, ErrorKind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            hint: None,
            retry_after_ms: None,
        }
    }

    /// Adds what the user can do about it.
    #[must_use]
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    /// For `terminate`: `result.map(drop).or_else(Error::allow_not_found)`.
    pub fn allow_not_found(self) -> Result<()> {
        if self.kind == ErrorKind::NotFound {
            Ok(())
        } else {
            Err(self)
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(ErrorKind::Other, format!("unexpected JSON: {error}"))
    }
}
