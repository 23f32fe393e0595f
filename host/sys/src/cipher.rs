//! Encryption at rest, with the server's key.

use std::sync::Arc;

use data_encoding::BASE64;
use raylift_core::api::{Error, ErrorKind, Result};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::files;

/// A text opens only for the owner and the label that it was closed for, so none can be moved to another's place.
#[derive(Clone)]
pub struct Cipher {
    key: Arc<LessSafeKey>,
    mark: Arc<str>,
    owner: String,
}

impl Cipher {
    pub fn new(key: &[u8; 32]) -> Self {
        let mark = raylift_core::hash::sha256_hex([b"the mark of a server", &key[..]].concat())
            [..12]
            .into();
        let key = UnboundKey::new(&CHACHA20_POLY1305, key).expect("the key has the right length");
        Self {
            key: Arc::new(LessSafeKey::new(key)),
            mark,
            owner: String::new(),
        }
    }

    #[must_use]
    pub fn within(&self, owner: &str) -> Self {
        Self {
            owner: owner.to_owned(),
            ..self.clone()
        }
    }

    /// Tells this server from others, also after a restore. It is no secret.
    pub fn mark(&self) -> &str {
        &self.mark
    }

    fn context(&self, label: &str) -> Aad<String> {
        Aad::from(format!("{}\n{label}", self.owner))
    }

    pub fn close_bytes(&self, label: &str, mut bytes: Vec<u8>) -> Vec<u8> {
        let nonce = files::random_bytes::<NONCE_LEN>();
        let encrypted = self.key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            self.context(label),
            &mut bytes,
        );
        encrypted.expect("no text is too long for the cipher");
        [&nonce, &bytes[..]].concat()
    }

    pub fn open_bytes(&self, label: &str, mut encrypted: Vec<u8>) -> Option<Vec<u8>> {
        let (nonce, rest) = encrypted.split_first_chunk_mut()?;
        Some(
            self.key
                .open_in_place(
                    Nonce::assume_unique_for_key(*nonce),
                    self.context(label),
                    rest,
                )
                .ok()?
                .to_vec(),
        )
    }

    pub fn close(&self, label: &str, text: &str) -> String {
        BASE64.encode(&self.close_bytes(label, text.into()))
    }

    pub fn open(&self, label: &str, encrypted: &str) -> Result<String> {
        let open = || {
            String::from_utf8(self.open_bytes(label, BASE64.decode(encrypted.as_bytes()).ok()?)?)
                .ok()
        };
        open().ok_or_else(|| {
            Error::new(
                ErrorKind::Local,
                format!("the server's key does not open `{label}`"),
            )
        })
    }
}

#[test]
fn a_text_opens_only_in_its_own_place() {
    let cipher = Cipher::new(&[1; 32]).within("a");
    let encrypted = cipher.close("x", "é");
    assert_eq!(cipher.open("x", &encrypted).unwrap(), "é");
    assert_ne!(encrypted, cipher.close("x", "é"));
    for (other, label) in [
        (cipher.within("b"), "x"),
        (cipher.clone(), "y"),
        (Cipher::new(&[2; 32]).within("a"), "x"),
    ] {
        assert!(other.open(label, &encrypted).is_err());
    }
}
