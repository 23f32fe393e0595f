//! Tar archives of files that are made in memory.

use raylift_core::api::Result;
use raylift_sys::unix_time;
use serde_json::Value;

pub(crate) struct Archive(tar::Builder<Vec<u8>>);

impl Archive {
    pub(crate) fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    pub(crate) fn add(&mut self, path: &str, contents: &[u8]) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        header.set_mode(0o600);
        // Sweeps of temporary files go by age, and a date ahead of the head's clock makes tar complain.
        header.set_mtime(unix_time().saturating_sub(24 * 3600));
        Ok(self.0.append_data(&mut header, path, contents)?)
    }

    pub(crate) fn add_json(&mut self, path: &str, value: Value) -> Result<()> {
        self.add(path, value.to_string().as_bytes())
    }

    pub(crate) fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.into_inner()?)
    }
}
