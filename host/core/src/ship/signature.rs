//! Signatures in OpenSSH's format, as custom sections at the end of a component. Each covers all that
//! comes before the first, so one file carries them by any route.

use serde::Deserialize;
use ssh_key::{Algorithm, EcdsaCurve, HashAlg, PublicKey, SshSig};

const SECTION: &[u8] = b"\x11raylift:signature";
/// A signature that the same key made for git or a file is none for a plugin.
pub const NAMESPACE: &str = "raylift-plugin";
const HEADER_BYTES: usize = 8;
const MAX_SIGNATURES: usize = 16;
const KINDS: &str =
    "raylift verifies Ed25519 and ECDSA P-256 keys, such as `ssh-keygen -t ed25519` makes";

/// A public key, as a line of a `.pub` file.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Key(PublicKey);

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(line: String) -> Result<Self, String> {
        // It may be the private half by mistake, so it is not repeated.
        Self::new(
            PublicKey::from_openssh(line.trim())
                .map_err(|_| "this is not a line of an SSH `.pub` file")?,
        )
    }
}

impl Key {
    fn new(key: PublicKey) -> Result<Self, String> {
        match key.algorithm() {
            Algorithm::Ed25519
            | Algorithm::SkEd25519
            | Algorithm::SkEcdsaSha2NistP256
            | Algorithm::Ecdsa {
                curve: EcdsaCurve::NistP256,
            } => Ok(Self(key)),
            _ => Err(KINDS.into()),
        }
    }

    pub fn fingerprint(&self) -> String {
        self.0.fingerprint(HashAlg::Sha256).to_string()
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.0.key_data() == other.0.key_data()
    }
}

/// The first top-level section's id and contents, and what follows it.
fn section(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let (id, rest) = bytes.split_first()?;
    let mut digits = 0;
    let size = leb128fmt::decode_uint_slice::<u32, 32>(rest, &mut digits).ok()?;
    let (contents, rest) = rest[digits..].split_at_checked(size.try_into().ok()?)?;
    Some((*id, contents, rest))
}

pub struct Signed<'a> {
    /// What a signature covers.
    pub body: &'a [u8],
    signatures: Vec<&'a [u8]>,
}

impl<'a> Signed<'a> {
    pub fn parse(component: &'a [u8]) -> Result<Self, String> {
        let mut rest = component.get(HEADER_BYTES..).ok_or("it is cut short")?;
        let mut found = Self {
            body: component,
            signatures: Vec::new(),
        };
        while !rest.is_empty() {
            let (id, contents, after) = section(rest).ok_or("it is cut short")?;
            match contents.strip_prefix(SECTION).filter(|_| id == 0) {
                Some(_) if found.signatures.len() == MAX_SIGNATURES => {
                    return Err(format!("it has more than {MAX_SIGNATURES} signatures"));
                }
                Some(signature) => {
                    found.body = &found.body[..found.body.len().min(component.len() - rest.len())];
                    found.signatures.push(signature);
                }
                None if found.signatures.is_empty() => {}
                None => return Err("something was added to it after it was signed".into()),
            }
            rest = after;
        }
        Ok(found)
    }

    fn verify(&self, signature: &[u8]) -> Result<Key, String> {
        let signature = SshSig::from_pem(signature)
            .map_err(|_| format!("a signature on it cannot be read: {KINDS}"))?;
        let key = Key::new(signature.public_key().clone().into())?;
        key.0
            .verify(NAMESPACE, self.body, &signature)
            .map_err(|_| "it has changed since it was signed")?;
        Ok(key)
    }

    /// Fails where any signature does not hold, whoever made it.
    pub fn signers(&self) -> Result<Vec<Key>, String> {
        self.signatures
            .iter()
            .map(|signature| self.verify(signature))
            .collect()
    }

    /// The component with this signature in place of the same key's, and that key.
    pub fn with(&self, signature: &[u8]) -> Result<(Vec<u8>, Key), String> {
        let (key, mut component) = (self.verify(signature)?, self.body.to_vec());
        let others = self
            .signatures
            .iter()
            .filter(|other| self.verify(other).is_ok_and(|other| other != key));
        for signature in others.copied().chain([signature]) {
            // A size may be padded to five digits.
            let size = SECTION.len() + signature.len();
            let digits =
                leb128fmt::encode_fixed_u32(size as u32).expect("five digits hold any size");
            component.extend(
                [0].into_iter()
                    .chain(digits)
                    .chain([SECTION, signature].concat()),
            );
        }
        Signed::parse(&component)?;
        Ok((component, key))
    }
}
