//! Requests to Anyscale, and what its replies have in common.

use raylift_sdk::http::{Next, Request, Response, url};
use raylift_sdk::{Error, ErrorKind, Host, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The manifest says where the host finds it, and how it is sent.
const CREDENTIAL: &str = "api";
/// The most that every list allows.
const PAGE_SIZE: u32 = 50;

pub(crate) struct Api<'a> {
    host: &'a dyn Host,
    pub(crate) base: String,
}

#[derive(Deserialize)]
struct One<T> {
    result: T,
}

#[derive(Deserialize)]
struct Page<T> {
    results: Vec<T>,
    metadata: Option<Paging>,
}

#[derive(Deserialize)]
struct Paging {
    next_paging_token: Option<String>,
}

/// Anything of which only the id matters.
#[derive(Deserialize)]
pub(crate) struct Id {
    pub(crate) id: String,
}

pub(crate) fn not_found(message: String) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}

impl<'a> Api<'a> {
    /// At the cluster file's `host`, or else at that of the user's login.
    pub(crate) fn new(host: &'a dyn Host, typed: Option<&str>) -> Result<Self> {
        let login = host.credential(CREDENTIAL).map_err(|error| {
            let places = error.hint.clone().unwrap_or_default();
            if error.kind == ErrorKind::NotFound {
                error.hint(format!("run `anyscale login`; {places}"))
            } else {
                error
            }
        })?;
        let base = typed.or(login.server.as_deref()).unwrap_or_default();
        Ok(Self::at(host, base.trim_end_matches('/')))
    }

    pub(crate) fn at(host: &'a dyn Host, base: &str) -> Self {
        Self {
            host,
            base: base.to_owned(),
        }
    }

    /// Each `{}` in the path takes the next of `ids`.
    pub(crate) fn request(&self, method: &str, path: &str, ids: &[&str]) -> Request {
        let mut ids = ids.iter();
        let fill = |segment| {
            if segment == "{}" {
                ids.next().copied().unwrap_or_default()
            } else {
                segment
            }
        };
        let segments: Vec<_> = path.split('/').skip(1).map(fill).collect();
        Request::new(method, url(&self.base, &segments)).credential(CREDENTIAL)
    }

    pub(crate) fn get(&self, path: &str, ids: &[&str]) -> Request {
        self.request("GET", path, ids)
    }

    pub(crate) fn post(&self, path: &str, ids: &[&str], body: &Value) -> Request {
        self.request("POST", path, ids).json(body)
    }

    /// A status outside 200-299 becomes an error in Anyscale's own words.
    pub(crate) fn send(&self, request: Request) -> Result<Response> {
        let response = self.host.send(&[request]).remove(0)?;
        let status = response.status;
        response.success_or(|body| body["error"]["detail"].as_str().or(body["detail"].as_str())).map_err(|error| {
            match status {
                401 => Error::new(error.kind, format!("{} refuses the token: {}", self.base, error.message)).hint(
                    "run `anyscale login`, or set ANYSCALE_CLI_TOKEN; `raylift doctor` shows which token is used",
                ),
                // Someone else was first. The host looks again.
                409 => Error { kind: ErrorKind::Transient, ..error },
                _ => error,
            }
        })
    }

    pub(crate) fn one<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        Ok(self.send(request)?.json::<One<T>>()?.result)
    }

    /// The same, with what to say where there is none.
    pub(crate) fn named<T: DeserializeOwned>(
        &self,
        request: Request,
        missing: String,
    ) -> Result<T> {
        self.one(request).map_err(|error| match error.kind {
            ErrorKind::NotFound | ErrorKind::InvalidConfig => {
                not_found(format!("{missing}: {}", error.message))
            }
            _ => error,
        })
    }

    /// The items of every page.
    pub(crate) fn all<T: DeserializeOwned>(&self, request: Request) -> Result<Vec<T>> {
        raylift_sdk::http::follow(request.query("count", PAGE_SIZE), |request| {
            let page: Page<T> = self.send(request)?.json()?;
            Ok((
                page.results,
                Next::query(
                    "paging_token",
                    page.metadata.and_then(|paging| paging.next_paging_token),
                ),
            ))
        })
    }
}

/// Without what Anyscale takes for left out, so that a request and its echo compare as equal.
pub(crate) fn essence(value: &Value) -> Value {
    match value {
        Value::Object(entries) => {
            // These are the user's own, where an empty value may mean something.
            let is_opaque = |key: &str| {
                key.ends_with("configurations_json") || key == "flags" || key == "env_vars"
            };
            let inner = |(key, value): (&String, &Value)| {
                (
                    key.clone(),
                    if is_opaque(key) {
                        value.clone()
                    } else {
                        essence(value)
                    },
                )
            };
            entries
                .iter()
                .map(inner)
                .filter(|(_, value)| !is_blank(value))
                .collect()
        }
        Value::Array(items) => items.iter().map(essence).collect(),
        other => other.clone(),
    }
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        _ => false,
    }
}
