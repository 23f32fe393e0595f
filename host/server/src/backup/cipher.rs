//! Encrypting a backup with the server's key, a chunk at a time.
//!
//! After `MAGIC` and a random id come the chunks, each with its length. An empty chunk is the last.
//! A chunk is bound to the id and to its position, so none can be dropped, moved or taken from another backup.

use std::io::{self, Read, Write};

use raylift_sys::{Cipher, random_hex};

pub(super) const MAGIC: &[u8] = b"raylift backup 2\n";
const CHUNK_BYTES: u64 = 1 << 20;

fn label(id: &[u8], index: u64) -> String {
    format!("backup {} {index}", id.escape_ascii())
}

pub(super) fn encrypt(
    cipher: &Cipher,
    mut plain: impl Read,
    mut out: impl Write,
) -> io::Result<()> {
    let id = random_hex::<16>().into_bytes();
    out.write_all(&[MAGIC, &id].concat())?;
    for index in 0.. {
        let mut chunk = Vec::new();
        let is_last = plain.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? == 0;
        let encrypted = cipher.close_bytes(&label(&id, index), chunk);
        out.write_all(&(encrypted.len() as u32).to_be_bytes())
            .and_then(|()| out.write_all(&encrypted))?;
        if is_last {
            break;
        }
    }
    Ok(())
}

/// `sealed` is what follows `MAGIC`.
pub(super) fn decrypt(
    cipher: &Cipher,
    mut encrypted: impl Read,
    mut out: impl Write,
) -> io::Result<()> {
    let cut = |_| io::Error::other("it is incomplete");
    let mut id = [0; 32];
    encrypted.read_exact(&mut id).map_err(cut)?;
    for index in 0.. {
        let mut length = [0; 4];
        encrypted.read_exact(&mut length).map_err(cut)?;
        let mut chunk =
            vec![0; u64::from(u32::from_be_bytes(length)).min(2 * CHUNK_BYTES) as usize];
        encrypted.read_exact(&mut chunk).map_err(cut)?;
        let why = if index == 0 {
            "the server's key does not open it, or it is damaged"
        } else {
            "it is damaged"
        };
        match cipher
            .open_bytes(&label(&id, index), chunk)
            .ok_or_else(|| io::Error::other(why))?
        {
            plain if plain.is_empty() => break,
            plain => out.write_all(&plain)?,
        }
    }
    Ok(())
}

#[test]
fn only_a_whole_backup_opens_and_only_with_its_key() {
    let (cipher, plain, mut encrypted) = (
        Cipher::new(&[1; 32]),
        vec![7; CHUNK_BYTES as usize + 5],
        Vec::new(),
    );
    encrypt(&cipher, &plain[..], &mut encrypted).unwrap();
    let open = |cipher: &Cipher, encrypted: &[u8]| {
        let mut opened = Vec::new();
        decrypt(cipher, &encrypted[MAGIC.len()..], &mut opened)
            .map(|()| opened)
            .map_err(|error| error.to_string())
    };
    assert!(open(&cipher, &encrypted) == Ok(plain));
    assert!(
        open(&Cipher::new(&[2; 32]), &encrypted)
            .unwrap_err()
            .contains("key does not open")
    );
    // The last chunk is its length, a nonce and a tag.
    assert_eq!(
        open(&cipher, &encrypted[..encrypted.len() - 32]).unwrap_err(),
        "it is incomplete"
    );
    let at = encrypted.len() - 40;
    encrypted[at] ^= 1;
    assert_eq!(open(&cipher, &encrypted).unwrap_err(), "it is damaged");
}
