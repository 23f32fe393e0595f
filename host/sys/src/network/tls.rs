//! How a login says to trust its server, and the certificate with which it proves itself.

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::Secret;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

/// The certificates and the key are in PEM. The default trusts the system's CA certificates, and shows no certificate.
#[derive(Clone, Default, PartialEq)]
pub struct Tls {
    pub authority: Option<String>,
    /// A certificate and its key.
    pub identity: Option<(String, Secret)>,
    /// What the server's certificate must name, in place of the URL's host.
    pub server_name: Option<String>,
    pub insecure: bool,
    /// The login's own proxy, in place of the settings'. Its URL may have a password.
    pub proxy: Option<Secret>,
}

fn unusable(what: &str, why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidConfig,
        format!("cannot use the login's {what}: {why}"),
    )
}

fn certificates(what: &str, pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .map(Result::ok)
        .collect();
    found
        .filter(|found| !found.is_empty())
        .ok_or_else(|| unusable(what, "it is not a certificate in PEM"))
}

impl Tls {
    fn trust(
        &self,
        provider: &Arc<CryptoProvider>,
        more: &[u8],
    ) -> Result<Option<Arc<dyn ServerCertVerifier>>> {
        let what = "certificate authority";
        Ok(match &self.authority {
            _ if self.insecure => None,
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates(what, pem)?);
                let verifier =
                    WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone())
                        .build();
                Some(verifier.map_err(|error| unusable(what, error))?)
            }
            None => {
                let more = CertificateDer::pem_slice_iter(more).flatten();
                let verifier = rustls_platform_verifier::Verifier::new_with_extra_roots(
                    more,
                    provider.clone(),
                );
                Some(Arc::new(verifier.map_err(|error| {
                    Error::new(
                        ErrorKind::Local,
                        format!("cannot read the system's certificates: {error}"),
                    )
                })?))
            }
        })
    }

    /// Starts TLS for gRPC on a stream to `localhost`.
    pub async fn for_grpc(&self, stream: Box<dyn super::Stream>) -> Result<Box<dyn super::Stream>> {
        let mut config = self.config(&[])?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        let name = ServerName::try_from("localhost").expect("the name is valid");
        let secured = tokio_rustls::TlsConnector::from(Arc::new(config))
            .connect(name, stream)
            .await;
        Ok(Box::new(secured.map_err(|error| {
            Error::new(
                ErrorKind::Transient,
                format!("the TLS handshake failed: {error}"),
            )
        })?))
    }

    /// `more` are CA certificates in PEM, to trust beside the system's.
    pub fn config(&self, more: &[u8]) -> Result<ClientConfig> {
        #[allow(
            deprecated,
            reason = "`ring` has no post-quantum key exchange, but builds with any C compiler"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let name = self
            .server_name
            .clone()
            .map(ServerName::try_from)
            .transpose();
        let name = name.map_err(|error| unusable("server name", error))?;
        let verifier = Verifier {
            trust: self.trust(&provider, more)?,
            name,
            provider: provider.clone(),
        };
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| unusable("TLS", error))?;
        let builder = builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        // The parser's own error could quote the key.
        let key = PrivateKeyDer::from_pem_slice(key.expose().as_bytes())
            .map_err(|_| unusable("client key", "it is not an unencrypted private key in PEM"))?;
        let chain = certificates("client certificate", certificate)?;
        let key = provider
            .key_provider
            .load_private_key(key)
            .map_err(|error| unusable("client key", error))?;
        // rustls's own way would parse the certificate, and refuse the X.509 version 1 that MicroK8s issues.
        let identity = SingleCertAndKey::from(CertifiedKey::new(chain, key));
        Ok(builder.with_client_cert_resolver(Arc::new(identity)))
    }
}

#[derive(Debug)]
struct Verifier {
    /// None where the login says to take any certificate.
    trust: Option<Arc<dyn ServerCertVerifier>>,
    name: Option<ServerName<'static>>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trust) = &self.trust else {
            return Ok(ServerCertVerified::assertion());
        };
        trust.verify_server_cert(
            own,
            intermediates,
            self.name.as_ref().unwrap_or(host),
            ocsp,
            now,
        )
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}
