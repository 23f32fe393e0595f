//! Building requests and reading responses.

use serde::de::DeserializeOwned;
use serde_json::Value;

pub use crate::wit::raylift::provider::http::{Request, Response};
use crate::{Error, ErrorKind, Result};

/// How much of a failed response's body its error quotes.
const QUOTED_CHARACTERS: usize = 500;

impl Request {
    pub fn new(method: &str, url: impl Into<String>) -> Self {
        Self {
            method: method.to_owned(),
            url: url.into(),
            headers: Vec::new(),
            body: Vec::new(),
            credential: None,
            extra: String::new(),
        }
    }

    pub fn get(url: impl Into<String>) -> Self {
        Self::new("GET", url)
    }

    pub fn post(url: impl Into<String>) -> Self {
        Self::new("POST", url)
    }

    #[must_use]
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Has the host attach the credential of this name.
    #[must_use]
    pub fn credential(self, name: &str) -> Self {
        Self { credential: Some(name.to_owned()), ..self }
    }

    #[must_use]
    pub fn json(self, body: &Value) -> Self {
        Self { body: body.to_string().into_bytes(), ..self }.header("content-type", "application/json")
    }
}

impl Response {
    /// The first header of this name, given in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_slice(&self.body)?)
    }

    /// Turns a status outside 200-299 into an error of the fitting kind, which quotes the body.
    pub fn success(self) -> Result<Self> {
        let kind = match self.status {
            200..=299 => return Ok(self),
            400 | 422 => ErrorKind::InvalidConfig,
            401 | 403 => ErrorKind::Denied,
            404 | 410 => ErrorKind::NotFound,
            429 => ErrorKind::Throttled,
            408 | 500 | 502..=504 => ErrorKind::Transient,
            _ => ErrorKind::Other,
        };
        let body: String = String::from_utf8_lossy(&self.body).chars().take(QUOTED_CHARACTERS).collect();
        let seconds = self.header("retry-after").and_then(|value| value.parse::<u32>().ok());
        Err(Error {
            retry_after_ms: seconds.map(|seconds| seconds.saturating_mul(1000)),
            ..Error::new(kind, format!("HTTP {}: {}", self.status, body.trim()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttled_response_carries_its_words_and_its_wait() {
        let headers = vec![("retry-after".into(), "2".into())];
        let error = Response { status: 429, headers, body: b"slow down\n".to_vec() }.success().unwrap_err();
        assert_eq!(error.kind, ErrorKind::Throttled);
        assert_eq!(error.message, "HTTP 429: slow down");
        assert_eq!(error.retry_after_ms, Some(2000));
    }
}
