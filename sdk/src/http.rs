//! Building requests, and reading typed responses and pages.
//!
//! ```
//! use raylift_sdk::Host;
//! use raylift_sdk::http::{Next, Request, url};
//! use raylift_sdk::testing::FakeHost;
//! use serde_json::json;
//!
//! #[derive(serde::Deserialize)]
//! struct Page {
//!     names: Vec<String>,
//!     token: Option<String>,
//! }
//!
//! let fake = FakeHost::default();
//! let first = "https://acme.example/racks/a%2Fb/hosts?owner=R%26D";
//! fake.expect_http("GET", first, 200, json!({"names": ["a1"], "token": "2"}));
//! fake.expect_http("GET", &format!("{first}&page=2"), 200, json!({"names": ["a2"]}));
//!
//! let host: &dyn Host = &fake;
//! let request = Request::get(url("https://acme.example", &["racks", "a/b", "hosts"])).query("owner", "R&D");
//! let names = host.pages(request, |page: Page| (page.names, Next::query("page", page.token)));
//! assert_eq!(names.unwrap(), ["a1", "a2"]);
//! ```

use std::collections::BTreeSet;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use crate::wit::raylift::provider::http::{Request, Response};
use crate::{Error, ErrorKind, Host, Result};

/// How much of a failed response's body its error quotes.
const QUOTED_CHARACTERS: usize = 500;

fn encode(text: &str) -> String {
    let encode = |byte: u8| match byte {
        b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'-' | b'.' | b'_' | b'~' => {
            char::from(byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(encode).collect()
}

/// `base` with these segments after it. Each stays one segment, whatever it holds. `.` and `..`
/// would be steps in the path, so their dots are sent as the text `%2E`.
pub fn url(base: &str, segments: &[&str]) -> String {
    let segment = |text: &&str| match *text {
        "." | ".." => format!("/{}", "%252E".repeat(text.len())),
        _ => format!("/{}", encode(text)),
    };
    format!(
        "{}{}",
        base.trim_end_matches('/'),
        segments.iter().map(segment).collect::<String>()
    )
}

/// Where the page after this one is.
#[derive(Debug, Clone, PartialEq)]
pub enum Next {
    /// At the first page's URL, with this parameter added.
    Query(&'static str, String),
    /// At this URL, or at this path on the same host.
    Url(String),
    None,
}

impl Next {
    /// For a page token, which is missing or empty on the last page.
    pub fn query(name: &'static str, token: Option<impl ToString>) -> Self {
        let token = token
            .map(|token| token.to_string())
            .filter(|token| !token.is_empty());
        token.map_or(Self::None, |token| Self::Query(name, token))
    }

    /// For a link, which is missing or empty on the last page.
    pub fn url(link: Option<String>) -> Self {
        link.filter(|link| !link.is_empty())
            .map_or(Self::None, Self::Url)
    }
}

impl dyn Host + '_ {
    /// Sends a request and reads its JSON. For a reply that is of no use, ask for
    /// [`IgnoredAny`](serde::de::IgnoredAny).
    pub fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.send_one(request)?.json()
    }

    /// Like [`call`](Self::call) for many requests at once, with a result for each.
    pub fn call_all<T: DeserializeOwned>(
        &self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Vec<Result<T>> {
        let responses = self.send(&requests.into_iter().collect::<Vec<_>>());
        responses
            .into_iter()
            .map(|response| response?.success()?.json())
            .collect()
    }

    /// The items of every page, or an error: never a part. `split` takes a page apart.
    pub fn pages<P: DeserializeOwned, T>(
        &self,
        first: Request,
        split: impl Fn(P) -> (Vec<T>, Next),
    ) -> Result<Vec<T>> {
        follow(first, |request| self.call(request).map(&split))
    }

    /// For an API whose pages are plain lists, joined by `Link` headers.
    pub fn linked_pages<T: DeserializeOwned>(&self, first: Request) -> Result<Vec<T>> {
        follow(first, |request| {
            let response = self.send_one(request)?;
            Ok((response.json()?, Next::url(response.next_link())))
        })
    }
}

/// The items of every page, for a provider that sends each request in a way of its own.
pub fn follow<T>(
    first: Request,
    mut fetch: impl FnMut(Request) -> Result<(Vec<T>, Next)>,
) -> Result<Vec<T>> {
    let (mut all, mut seen, mut request) = (Vec::new(), BTreeSet::new(), first.clone());
    while seen.insert(request.url.clone()) {
        let (items, next) = fetch(request)?;
        all.extend(items);
        request = match next {
            Next::None => return Ok(all),
            Next::Query(name, token) => first.clone().query(name, token),
            Next::Url(path) if path.starts_with('/') => {
                let origin: Vec<_> = first.url.split(['/', '?']).take(3).collect();
                Request {
                    url: origin.join("/") + &path,
                    ..first.clone()
                }
            }
            Next::Url(url) => Request {
                url,
                ..first.clone()
            },
        };
    }
    Err(Error::new(
        ErrorKind::Other,
        "the service's pages go round in a circle",
    ))
}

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

    pub fn put(url: impl Into<String>) -> Self {
        Self::new("PUT", url)
    }

    pub fn patch(url: impl Into<String>) -> Self {
        Self::new("PATCH", url)
    }

    pub fn delete(url: impl Into<String>) -> Self {
        Self::new("DELETE", url)
    }

    #[must_use]
    pub fn query(mut self, name: &str, value: impl ToString) -> Self {
        let joint = if self.url.contains('?') { '&' } else { '?' };
        self.url += &format!("{joint}{}={}", encode(name), encode(&value.to_string()));
        self
    }

    #[must_use]
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Has the host attach the credential of this name.
    #[must_use]
    pub fn credential(self, name: &str) -> Self {
        Self {
            credential: Some(name.to_owned()),
            ..self
        }
    }

    /// Sends these names and values as an HTML form does.
    #[must_use]
    pub fn form(self, fields: &[(impl AsRef<str>, impl AsRef<str>)]) -> Self {
        let fields: Vec<_> = fields
            .iter()
            .map(|(name, value)| format!("{}={}", encode(name.as_ref()), encode(value.as_ref())))
            .collect();
        let body = fields.join("&").replace("%20", "+").into_bytes();
        Self { body, ..self }.header("content-type", "application/x-www-form-urlencoded")
    }

    /// # Panics
    ///
    /// Where `body` has no JSON form, as for a map whose keys are not text.
    #[must_use]
    #[track_caller]
    pub fn json(self, body: &impl Serialize) -> Self {
        let body = serde_json::to_vec(body).expect("the body should have a JSON form");
        Self { body, ..self }.header("content-type", "application/json")
    }
}

impl Response {
    /// The first header of this name, given in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }

    /// An empty body reads as `null`. The error names the place in the reply that does not fit.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let mut json = serde_json::Deserializer::from_slice(if self.body.is_empty() {
            b"null"
        } else {
            &self.body
        });
        let read = serde_path_to_error::deserialize(&mut json)
            .map_err(|error| Error::new(ErrorKind::Other, format!("unexpected JSON: {error}")))?;
        json.end()?;
        Ok(read)
    }

    fn next_link(&self) -> Option<String> {
        let headers = self.headers.iter().filter(|(name, _)| name == "link");
        let mut links = headers
            .flat_map(|(_, links)| links.split('<'))
            .filter_map(|link| link.split_once('>'));
        let is_next = |parameter: &str| {
            let relations = parameter.trim().strip_prefix("rel=").unwrap_or_default();
            relations
                .split(['"', ' ', ','])
                .any(|relation| relation == "next")
        };
        links
            .find(|(_, parameters)| parameters.split(';').any(is_next))
            .map(|(url, _)| url.to_owned())
    }

    /// Turns a status outside 200-299 into an error of the fitting kind, which quotes the body.
    pub fn success(self) -> Result<Self> {
        self.success_or(|_| None)
    }

    /// The same, but it quotes only the platform's own words, where `words` finds them in the body.
    pub fn success_or(self, words: impl FnOnce(&Value) -> Option<&str>) -> Result<Self> {
        let kind = match self.status {
            200..=299 => return Ok(self),
            400 | 422 => ErrorKind::InvalidConfig,
            401 | 403 => ErrorKind::Denied,
            404 | 410 => ErrorKind::NotFound,
            429 => ErrorKind::Throttled,
            408 | 500 | 502..=504 => ErrorKind::Transient,
            _ => ErrorKind::Other,
        };
        let said = self
            .json()
            .ok()
            .and_then(|body: Value| words(&body).map(str::to_owned));
        let said = said.unwrap_or_else(|| {
            String::from_utf8_lossy(&self.body)
                .chars()
                .take(QUOTED_CHARACTERS)
                .collect()
        });
        let message = format!(
            "{} (HTTP {})",
            Some(said.trim())
                .filter(|said| !said.is_empty())
                .unwrap_or("no reason is given"),
            self.status
        );
        Err(Error {
            retry_after_ms: self.retry_after_ms(),
            ..Error::new(kind, message)
        })
    }

    /// The wait that the server asks for.
    pub fn retry_after_ms(&self) -> Option<u32> {
        Some(
            self.header("retry-after")?
                .parse::<u32>()
                .ok()?
                .saturating_mul(1000),
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::FakeHost;

    #[test]
    fn links_are_followed_and_a_failed_or_repeated_page_fails_the_list() {
        let fake = FakeHost::default();
        let (host, first): (&dyn Host, _) = (&fake, Request::get("https://a.example?x=1"));
        let page = |link: &str, body: &str| {
            Ok(Response {
                status: 200,
                headers: vec![("link".into(), link.into())],
                body: body.into(),
            })
        };
        let links = r#"</0>; rel="prev", </2?a=1,2>; rel="next last""#;
        fake.expect_response("GET", &first.url, page(links, "[1]"));
        fake.expect_response(
            "GET",
            "https://a.example/2?a=1,2",
            page("</1>; rel=prev", "[2]"),
        );
        assert_eq!(host.linked_pages::<u8>(first.clone()).unwrap(), [1, 2]);

        fake.expect_response("GET", &first.url, page(links, "[1]"));
        fake.expect_http("GET", "https://a.example/2?a=1,2", 200, json!([2, "three"]));
        assert!(
            host.linked_pages::<u8>(first.clone())
                .unwrap_err()
                .message
                .contains("[1]: invalid type")
        );

        fake.expect_response(
            "GET",
            &first.url,
            page("<https://a.example?x=1>; rel=next", "[1]"),
        );
        assert!(
            host.linked_pages::<u8>(first)
                .unwrap_err()
                .message
                .contains("circle")
        );
    }

    #[test]
    fn text_stays_one_segment() {
        assert_eq!(
            url("http://a/", &["é?#", "..", "a.b"]),
            "http://a/%C3%A9%3F%23/%252E%252E/a.b"
        );
    }

    #[test]
    fn a_throttled_response_carries_its_words_and_its_wait() {
        let headers = vec![("retry-after".into(), "2".into())];
        let error = Response {
            status: 429,
            headers,
            body: b"slow down\n".to_vec(),
        }
        .success()
        .unwrap_err();
        assert_eq!(error.kind, ErrorKind::Throttled);
        assert_eq!(error.message, "slow down (HTTP 429)");
        assert_eq!(error.retry_after_ms, Some(2000));
    }
}
