//! Accepting connections, with TLS, and with limits on how many and how slow.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::middleware::AddExtension;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::decode_text;
use raylift_sys::os::end_when_unread;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tower::Layer;

use crate::anonymous::{AnonymousConnection, AnonymousConnections};
use crate::state::Server;

/// For a handshake, for a request's headers, and for the start of its body.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_CONNECTIONS: u32 = 4096;
/// How many of those may have shown no token.
const MAX_ANONYMOUS: usize = 2048;
/// A client that reads nothing of its replies loses its connection.
const UNREAD_FOR: Duration = Duration::from_secs(60);

pub(crate) fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket
            .set_reuseaddr(true)
            .and_then(|()| socket.bind(address))?;
        socket.listen(MAX_CONNECTIONS)
    };
    listen().map_err(|error| {
        Error::new(
            ErrorKind::Local,
            format!("cannot listen on {address}: {error}"),
        )
    })
}

pub(crate) fn tls(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let wrong = |path: &Path, what: &str| {
        Error::new(
            ErrorKind::Usage,
            format!("`{}` is not {what} in PEM", path.display()),
        )
    };
    let read = |path| {
        fs_err::read(path).map(|bytes| decode_text(&bytes).unwrap_or_default().as_bytes().to_vec())
    };
    let certificates: Option<Vec<_>> = CertificateDer::pem_slice_iter(&read(chain)?)
        .map(Result::ok)
        .collect();
    let certificates = certificates
        .filter(|found| !found.is_empty())
        .ok_or_else(|| wrong(chain, "a certificate"))?;
    let private = PrivateKeyDer::from_pem_slice(&read(key)?)
        .map_err(|_| wrong(key, "an unencrypted private key"))?;
    #[allow(
        deprecated,
        reason = "`ring` has no post-quantum key exchange, but builds with any C compiler"
    )]
    let builder = rustls::ServerConfig::builder_with_provider(Arc::new(
        rustls::crypto::ring::default_provider(),
    ));
    let config = builder
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder
                .with_no_client_auth()
                .with_single_cert(certificates, private)
        });
    Ok(Arc::new(config.map_err(|error| {
        Error::new(
            ErrorKind::Usage,
            format!("cannot use the certificate: {error}"),
        )
    })?)
    .into())
}

async fn converse(
    server: &Server,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    router: AddExtension<Router, Arc<AnonymousConnection>>,
) {
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES);
    let mut connection = std::pin::pin!(
        builder
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
            .with_upgrades()
    );
    tokio::select! {
        _ = connection.as_mut() => return,
        () = server.stopped() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

/// Returns once the server is stopping and its connections have ended.
pub(crate) async fn accept(
    server: Arc<Server>,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
) {
    let (places, anonymous) = (
        Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)),
        AnonymousConnections::new(MAX_ANONYMOUS),
    );
    loop {
        let (place, accepted) = tokio::select! {
            next = async { (places.clone().acquire_owned().await, listener.accept().await) } => next,
            () = server.stopped() => break,
        };
        let Ok((stream, peer)) =
            accepted.inspect_err(|error| tracing::warn!("cannot accept a connection: {error}"))
        else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (server, tls, anonymous_connection) = (
            server.clone(),
            tls.clone(),
            Arc::new(anonymous.add(peer.ip())),
        );
        let router = axum::Extension(anonymous_connection.clone()).layer(router.clone());
        let serve = async move {
            let (_place, _, _) = (
                place,
                stream.set_nodelay(true),
                end_when_unread(&stream, UNREAD_FOR),
            );
            let Some(tls) = tls else {
                return converse(&server, stream, router).await;
            };
            if let Ok(Ok(stream)) = tokio::time::timeout(TIMEOUT, tls.accept(stream)).await {
                converse(&server, stream, router).await;
            }
        };
        tokio::spawn(async move {
            tokio::select! {
            () = serve => {}
            () = anonymous_connection.evicted() => {}
            }
        });
    }
    drop(listener);
    let _ = places.acquire_many(MAX_CONNECTIONS).await;
}
