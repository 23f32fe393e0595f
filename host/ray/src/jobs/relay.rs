//! The dashboard on a port of this machine, with the credentials that the connection to it needs.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::{HeaderMap, Request, Response, StatusCode, header};
use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::tenancy::MAX_UPLOAD_BYTES;
use raylift_sys::PrivatePort;
use tokio::io::AsyncReadExt;

use super::Jobs;
use crate::dashboard::silent;

/// Ray's own clients refuse to run without a token. They can be given this one, which the relay leaves out.
pub const STAND_IN_TOKEN: &str = "supplied-by-raylift-tunnel";

struct Relay {
    jobs: Jobs,
    /// What every path must start with.
    prefix: String,
    refused: AtomicBool,
}

/// The credential may open more than the dashboard, so no path may lead out of it.
fn stays_inside(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    path.starts_with('/') && !decoded.split(['/', '\\']).any(|segment| segment == "..")
}

/// A page from elsewhere must not use the credential, by its own name for this port or from afar.
fn is_from_here(headers: &HeaderMap) -> bool {
    let text = |name| {
        headers
            .get(name)
            .map(|value| value.to_str().unwrap_or_default())
    };
    let host = text(header::HOST).unwrap_or_default();
    ["127.0.0.1", "localhost"].contains(&host.split(':').next().unwrap_or_default())
        && text(header::ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host))
}

impl Jobs {
    /// Sends a request on to `target`, a path and a query of the dashboard. A WebSocket ends with `until`.
    pub async fn pass_on<B>(
        &self,
        mut request: Request<B>,
        target: &str,
        renew: bool,
        until: impl Future + Send + 'static,
    ) -> Result<Response<Incoming>>
    where
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        if !stays_inside(target.split('?').next().unwrap_or_default()) {
            return Err(Error::new(
                ErrorKind::Denied,
                "that path leads out of the dashboard",
            ));
        }
        let way = self.dashboard.connect(renew).await?;
        *request.uri_mut() = format!("{}{target}", way.prefix)
            .parse()
            .map_err(|error| silent(&error))?;
        // Cookies for `localhost` are of other programs, and a token for a server is not Ray's to see.
        request.headers_mut().remove(header::COOKIE);
        let authorization = request.headers().get(header::AUTHORIZATION);
        if self.is_for_tenant
            || authorization
                .is_some_and(|value| value.as_bytes().ends_with(STAND_IN_TOKEN.as_bytes()))
        {
            request.headers_mut().remove(header::AUTHORIZATION);
        }
        way.identify(request.headers_mut());
        let near = hyper::upgrade::on(&mut request);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(way.stream))
                .await
                .map_err(|error| silent(&error))?;
        tokio::spawn(connection.with_upgrades());
        let mut response = sender
            .send_request(request)
            .await
            .map_err(|error| silent(&error))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let most = if self.is_for_tenant {
                MAX_UPLOAD_BYTES
            } else {
                u64::MAX
            };
            let far = hyper::upgrade::on(&mut response);
            let copy = async move {
                let (near, far) = tokio::try_join!(near, far).ok()?;
                let (from_ray, to_ray) = tokio::io::split(TokioIo::new(far));
                let mut far = tokio::io::join(from_ray.take(most), to_ray);
                tokio::io::copy_bidirectional(&mut TokioIo::new(near), &mut far)
                    .await
                    .ok()
            };
            tokio::spawn(async move {
                tokio::select! {
                    _ = copy => {}
                    _ = until => {}
                }
            });
        }
        Ok(response)
    }
}

impl Relay {
    async fn pass_on(&self, request: Request<Incoming>) -> Result<Response<Incoming>> {
        let target = request
            .uri()
            .path_and_query()
            .map_or("/", |target| &target.as_str()[self.prefix.len()..])
            .to_owned();
        let mut response = self
            .jobs
            .pass_on(
                request,
                &target,
                self.refused.swap(false, Ordering::Relaxed),
                std::future::pending::<()>(),
            )
            .await?;
        // A server adds this so that the pages cannot pass for its own. Here they have an origin to themselves.
        if response
            .headers()
            .get(header::CONTENT_SECURITY_POLICY)
            .is_some_and(|policy| policy == "sandbox")
        {
            response
                .headers_mut()
                .remove(header::CONTENT_SECURITY_POLICY);
        }
        self.refused.fetch_or(
            response.status() == StatusCode::UNAUTHORIZED,
            Ordering::Relaxed,
        );
        Ok(response)
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Either<Incoming, Full<Bytes>>> {
        let path = request.uri().path().strip_prefix(&self.prefix);
        let (status, words) = if !is_from_here(request.headers()) || !path.is_some_and(stays_inside)
        {
            (
                StatusCode::FORBIDDEN,
                "raylift serves only the dashboard, and only to this machine".to_owned(),
            )
        } else {
            match self.pass_on(request).await {
                Ok(response) => return response.map(Either::Left),
                Err(error) => (
                    StatusCode::BAD_GATEWAY,
                    self.jobs.reporter.clean(&error.message),
                ),
            }
        };
        let mut response = Response::new(Either::Right(Full::from(words)));
        *response.status_mut() = status;
        response
    }
}

impl Jobs {
    /// Serves the dashboard under `prefix` until the listener fails.
    pub async fn relay(self, listener: PrivatePort, prefix: String) -> Result<Infallible> {
        let relay = Arc::new(Relay {
            jobs: self,
            prefix,
            refused: AtomicBool::new(false),
        });
        loop {
            let (stream, relay) = (listener.accept().await?, relay.clone());
            let service = service_fn(move |request| {
                let relay = relay.clone();
                async move { Ok::<_, Infallible>(relay.answer(request).await) }
            });
            let connection = hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service);
            tokio::spawn(connection.with_upgrades());
        }
    }
}
