//! Output that a `--json` document needs whole. Past a small size it waits on disk.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::sync::Mutex;

use raylift_sys::{files, lock};
use serde::{Serialize, Serializer};
use tempfile::SpooledTempFile;

const IN_MEMORY_BYTES: usize = 256 << 10;

/// Serializes as one string.
pub(crate) struct Spool {
    file: Mutex<SpooledTempFile>,
    failure: Option<io::Error>,
}

impl Spool {
    /// `directory` is on a disk, which the system's temporary directory may not be.
    pub(crate) fn new(directory: &Path) -> Self {
        // A failure shows once the file is needed.
        let _ = files::private_dir(directory);
        Self {
            file: Mutex::new(SpooledTempFile::new_in(IN_MEMORY_BYTES, directory)),
            failure: None,
        }
    }

    pub(crate) fn push(&mut self, text: &str) {
        if self.failure.is_none() {
            self.failure = lock(&self.file).write_all(text.as_bytes()).err();
        }
    }

    /// Fails if anything could not be kept.
    pub(crate) fn check(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |error| {
            Err(io::Error::other(format!(
                "cannot keep the output for `--json`: {error}"
            )))
        })
    }
}

/// Takes from the start of `pending` all but a character that is not complete yet.
pub(crate) fn take_text(pending: &mut Vec<u8>) -> String {
    let incomplete = pending
        .utf8_chunks()
        .last()
        .map_or(0, |chunk| chunk.invalid().len());
    let rest = pending.split_off(pending.len() - incomplete);
    String::from_utf8_lossy(&std::mem::replace(pending, rest)).into_owned()
}

impl fmt::Display for Spool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut file, mut pending) = (lock(&self.file), Vec::new());
        let mut reader = BufReader::new(
            file.rewind()
                .map(|()| &mut *file)
                .expect("a file can be rewound"),
        );
        while !reader
            .fill_buf()
            .expect("the output can be read back")
            .is_empty()
        {
            (&mut reader)
                .take(1 << 16)
                .read_to_end(&mut pending)
                .expect("the output can be read back");
            f.write_str(&take_text(&mut pending))?;
        }
        Ok(())
    }
}

impl Serialize for Spool {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[test]
fn long_text_comes_back_whole() {
    let (directory, text) = (tempfile::tempdir().unwrap(), "a€\"".repeat(100_000));
    let mut spool = Spool::new(directory.path());
    spool.push(&text);
    assert_eq!(
        serde_json::to_string(&spool).unwrap(),
        serde_json::to_string(&text).unwrap()
    );
}
