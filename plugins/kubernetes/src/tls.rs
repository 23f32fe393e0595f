//! TLS within Ray. A cluster has an authority of its own, which signs for each pod and for each client.

use data_encoding::BASE64;
use p256::ecdsa::signature::Signer;
use p256::ecdsa::{DerSignature, SigningKey};
use p256::pkcs8::{DecodePrivateKey, EncodePrivateKey, LineEnding};
use raylift_sdk::managed::ClientTls;
use raylift_sdk::{Error, ErrorKind, Host, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyIdMethod,
};
use serde_json::{Value, json};
use std::time::Duration;

use crate::api::{name, text};
use crate::merge::overlay;
use crate::pods::head_service;
use crate::pods::{self, variables};

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_DAYS: u32 = 3650;
const CLIENT_DAYS: u32 = 30;

pub(crate) fn authority_name(cluster: &str) -> String {
    format!("ca-secret-{cluster}")
}

/// Gives each pod of a `RayCluster` a certificate, and tells Ray of it. `host` is the client's.
pub(crate) fn equip(object: &mut Value, namespace: &str, host: &str) {
    let service = head_service(object);
    let names = format!(
        "DNS:{service}, DNS:{service}.{namespace}.svc, DNS:{service}.{namespace}.svc.cluster.local, DNS:{host}"
    );
    let own = json!({"name": "ray-tls", "mountPath": "/etc/ray/tls"});
    let uses = json!({"volumeMounts": [own], "env": variables([
        ("RAY_USE_TLS", "1"),
        ("RAY_TLS_SERVER_CERT", "/etc/ray/tls/tls.crt"),
        ("RAY_TLS_SERVER_KEY", "/etc/ray/tls/tls.key"),
        ("RAY_TLS_CA_CERT", "/etc/ray/tls/ca.crt"),
    ])});
    let volumes = json!([{"name": "ray-ca", "secret": {"secretName": authority_name(name(object))}}, {"name": "ray-tls", "emptyDir": {}}]);
    let equip = |group: &mut Value| {
        // Only this container sees the authority's key.
        let signer = json!({
            "name": "create-cert",
            "image": pods::container(&group["template"])["image"],
            "command": ["sh", "-c", include_str!("node_certificate.sh")],
            "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}, {"name": "NAMES", "value": names}],
            "volumeMounts": [{"name": "ray-ca", "mountPath": "/etc/ray/ca", "readOnly": true}, own],
        });
        pods::add(
            &mut group["template"],
            &json!({"spec": {"containers": [uses], "initContainers": [signer], "volumes": volumes}}),
        );
    };
    let spec = &mut object["spec"];
    equip(&mut spec["headGroupSpec"]);
    spec.get_mut("workerGroupSpecs")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .for_each(equip);
    if spec["enableInTreeAutoscaling"] == true {
        overlay(&mut spec["autoscalerOptions"], &uses);
    }
}

struct Key {
    private: SigningKey,
    public: Box<[u8]>,
}

impl rcgen::PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        &self.public
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Signer::<DerSignature>::sign(&self.private, message)
            .as_bytes()
            .to_vec())
    }
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Other,
        format!("cannot make a certificate: {error}"),
    )
}

impl Key {
    fn of(private: SigningKey) -> Self {
        Self {
            public: private
                .verifying_key()
                .to_sec1_point(false)
                .as_bytes()
                .into(),
            private,
        }
    }

    fn new(host: &dyn Host) -> Result<Self> {
        SigningKey::from_slice(&host.random(32))
            .map(Self::of)
            .map_err(failed)
    }

    fn pem(&self) -> Result<String> {
        Ok(self
            .private
            .to_pkcs8_pem(LineEnding::LF)
            .map_err(failed)?
            .to_string())
    }

    /// It starts a day early, since the pods' clocks are not this computer's.
    fn params(&self, host: &dyn Host, subject: &str, days: u32) -> CertificateParams {
        let (mut params, now) = (
            CertificateParams::default(),
            rcgen::date_time_ymd(1970, 1, 1) + Duration::from_millis(host.now_ms()),
        );
        (
            params.not_before,
            params.not_after,
            params.distinguished_name,
        ) = (now - DAY, now + DAY * days, DistinguishedName::new());
        params.distinguished_name.push(DnType::CommonName, subject);
        params.serial_number = Some(host.random(16).into());
        params.key_identifier_method = KeyIdMethod::PreSpecified(self.public[1..21].to_vec());
        params
    }
}

/// Also for an authority that is read back, whose name a client's certificate must repeat.
fn authority(host: &dyn Host, key: &Key) -> CertificateParams {
    let mut params = key.params(host, "ray-ca", AUTHORITY_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params
}

/// The `data` for a new `Secret` of this cluster's. It is null for one that something else fills.
pub(crate) fn secret_data(host: &dyn Host, cluster: &str, secret: &str) -> Result<Value> {
    let encode = |text: String| BASE64.encode(text.as_bytes());
    if secret == format!("{cluster}-oauth-proxy") {
        return Ok(json!({"cookie": encode(BASE64.encode(&host.random(24)))}));
    } else if secret != authority_name(cluster) {
        return Ok(Value::Null);
    }
    let key = Key::new(host)?;
    let certificate = authority(host, &key).self_signed(&key).map_err(failed)?;
    Ok(json!({"ca.crt": encode(certificate.pem()), "ca.key": encode(key.pem()?)}))
}

pub(crate) fn read(secret: &Value, key: &str) -> Option<String> {
    String::from_utf8(BASE64.decode(text(&secret["data"][key]).as_bytes()).ok()?)
        .ok()
        .filter(|text| !text.is_empty())
}

pub(crate) fn client(host: &dyn Host, secret: &Value) -> Result<ClientTls> {
    let signer = read(secret, "ca.key")
        .and_then(|pem| SigningKey::from_pkcs8_pem(&pem).ok())
        .map(Key::of);
    let unfit = || {
        failed(format!(
            "the Secret `{}` has no P-256 key in PKCS #8",
            name(secret)
        ))
    };
    let (signer, own_certificate) = signer.zip(read(secret, "ca.crt")).ok_or_else(unfit)?;
    let (key, issuer) = (
        Key::new(host)?,
        Issuer::new(authority(host, &signer), signer),
    );
    let certificate = key
        .params(host, "ray-client", CLIENT_DAYS)
        .signed_by(&key, &issuer)
        .map_err(failed)?;
    Ok(ClientTls {
        authority: own_certificate,
        certificate: certificate.pem(),
        key: key.pem()?,
    })
}
