//! The dashboard's own files.

use axum::Router;
use axum::routing::get;

/// No script but its own runs, and that cannot turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// `dist` is built from `src` by `cargo xtask web`, and committed, so that building raylift needs no Node.js.
const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html", include_str!("../../web/index.html")),
    (
        "/style.css",
        "text/css",
        include_str!("../../web/dist/style.css"),
    ),
    (
        "/app.js",
        "text/javascript",
        include_str!("../../web/dist/app.js"),
    ),
    (
        "/icon.svg",
        "image/svg+xml",
        include_str!("../../web/icon.svg"),
    ),
];

pub(super) fn router() -> Router {
    FILES
        .into_iter()
        .fold(Router::new(), |router, (path, kind, text)| {
            let headers = [
                ("content-security-policy", POLICY),
                ("x-content-type-options", "nosniff"),
                ("referrer-policy", "no-referrer"),
                ("cross-origin-opener-policy", "same-origin"),
                ("cache-control", "no-cache"),
            ];
            router.route(
                path,
                get((
                    [("content-type", format!("{kind}; charset=utf-8"))],
                    headers,
                    text,
                )),
            )
        })
}
