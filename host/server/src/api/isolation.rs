//! Keeping each cluster's Ray dashboard apart from every other's in a browser, though all are at one address.
//!
//! A sandboxed page has an origin of its own, so it shares no storage, channel or window with another.

use axum::body::{Body, Bytes};
use axum::http::{HeaderValue, header};
use axum::response::Response;
use futures_util::{StreamExt, stream};

const HEADERS: [(&str, &str); 9] = [
    (
        "content-security-policy",
        "sandbox allow-scripts allow-forms allow-downloads allow-modals allow-popups",
    ),
    ("x-content-type-options", "nosniff"),
    // The link is a secret.
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
    // A sandboxed page's requests to its own dashboard are cross-origin.
    ("access-control-allow-origin", "null"),
    ("access-control-allow-credentials", "true"),
    (
        "access-control-allow-headers",
        "authorization, content-type",
    ),
    ("access-control-allow-methods", "GET, POST, PUT, DELETE"),
    ("access-control-max-age", "3600"),
];

/// In a sandbox the browser's own storage throws, and Ray's pages would stay blank.
const STORAGE_IN_MEMORY: &str = r#"<!doctype html><script>
for (const name of ["localStorage", "sessionStorage"]) {
  const items = new Map();
  const value = { getItem: (key) => items.get(key) ?? null, setItem: (key, text) => void items.set(key, String(text)),
    removeItem: (key) => void items.delete(key), clear: () => items.clear() };
  Object.defineProperty(window, name, { value });
}
Object.defineProperty(document, "cookie", { get: () => "", set() {} });
</script>"#;

pub(super) fn isolate(response: Response) -> Response {
    let (mut parts, mut body) = response.into_parts();
    for (name, value) in HEADERS {
        parts.headers.insert(name, HeaderValue::from_static(value));
    }
    let is_page = parts
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
    if is_page && parts.status.is_success() && !parts.headers.contains_key(header::CONTENT_ENCODING)
    {
        parts.headers.remove(header::CONTENT_LENGTH);
        let start = stream::iter([Ok(Bytes::from_static(STORAGE_IN_MEMORY.as_bytes()))]);
        body = Body::from_stream(start.chain(body.into_data_stream()));
    }
    Response::from_parts(parts, body)
}
