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

pub(super) fn encrypt(seal: &Cipher, mut plain: impl Read, mut out: impl Write) -> io::Result<()> {
    let id = random_hex::<16>().into_bytes();
    out.write_all(&[MAGIC, &id].concat())?;
    for index in 0.. {
        let mut chunk = Vec::new();
        let is_last = plain.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? == 0;
        let sealed = seal.close_bytes(&label(&id, index), chunk);
        out.write_all(&(sealed.len() as u32).to_be_bytes()).and_then(|()| out.write_all(&sealed))?;
        if is_last {
            break;
        }
    }
    Ok(())
}

/// `sealed` is what follows `MAGIC`.
pub(super) fn decrypt(seal: &Cipher, mut sealed: impl Read, mut out: impl Write) -> io::Result<()> {
    let cut = |_| io::Error::other("it is incomplete");
    let mut id = [0; 32];
    sealed.read_exact(&mut id).map_err(cut)?;
    for index in 0.. {
        let mut length = [0; 4];
        sealed.read_exact(&mut length).map_err(cut)?;
        let mut chunk = vec![0; u64::from(u32::from_be_bytes(length)).min(2 * CHUNK_BYTES) as usize];
        sealed.read_exact(&mut chunk).map_err(cut)?;
        let why = if index == 0 { "the server's key does not open it, or it is damaged" } else { "it is damaged" };
        match seal.open_bytes(&label(&id, index), chunk).ok_or_else(|| io::Error::other(why))? {
            plain if plain.is_empty() => break,
            plain => out.write_all(&plain)?,
        }
    }
    Ok(())
}

#[test]
fn only_a_whole_backup_opens_and_only_with_its_key() {
    let (seal, plain, mut sealed) = (Cipher::new(&[1; 32]), vec![7; CHUNK_BYTES as usize + 5], Vec::new());
    encrypt(&seal, &plain[..], &mut sealed).unwrap();
    let open = |seal: &Cipher, sealed: &[u8]| {
        let mut opened = Vec::new();
        decrypt(seal, &sealed[MAGIC.len()..], &mut opened).map(|()| opened).map_err(|error| error.to_string())
    };
    assert!(open(&seal, &sealed) == Ok(plain));
    assert!(open(&Cipher::new(&[2; 32]), &sealed).unwrap_err().contains("key does not open"));
    // The last chunk is its length, a nonce and a tag.
    assert_eq!(open(&seal, &sealed[..sealed.len() - 32]).unwrap_err(), "it is incomplete");
    let at = sealed.len() - 40;
    sealed[at] ^= 1;
    assert_eq!(open(&seal, &sealed).unwrap_err(), "it is damaged");
}
