//! Sending a controller's large files to the head: compressed, and not at all where the head has kept them.

use std::io::{self, Read, Seek};
use std::path::PathBuf;

use fs_err::File;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::hash::sha256_hex;
use raylift_remote::compress::Format;
use raylift_sys::{Dirs, Meter, files};
use tokio::io::AsyncReadExt;
use tokio::time::{Duration, timeout};

use super::channel::ControllerChannel;

/// A larger binary is a debug build, which would take minutes to compress.
const MAX_COMPRESSED_BYTES: u64 = 128 << 20;
const CACHE_BYTES: u64 = 100 << 20;

/// The binary, or a plugin. It arrives as `KIND.new` in the controller's directory.
pub(crate) struct LargeFile {
    pub(crate) kind: &'static str,
    pub(crate) file: File,
    pub(crate) digest: String,
    unused_plugins: Vec<&'static [u8]>,
}

impl LargeFile {
    pub(crate) fn open(kind: &'static str, mut file: File) -> Result<Self> {
        let digest = files::sha256_of(&mut file)?;
        file.rewind()?;
        Ok(Self {
            kind,
            file,
            digest,
            unused_plugins: Vec::new(),
        })
    }

    /// The binary for an autoscaler that has no use for these built-in plugins.
    pub(crate) fn without(self, unused_plugins: Vec<&'static [u8]>) -> Self {
        let sizes: Vec<_> = unused_plugins.iter().map(|plugin| plugin.len()).collect();
        Self {
            digest: sha256_hex(format!("{} {sizes:?}", self.digest)),
            unused_plugins,
            ..self
        }
    }

    pub(crate) fn is_debug_build(&self) -> bool {
        self.file
            .metadata()
            .is_ok_and(|found| found.len() > MAX_COMPRESSED_BYTES)
    }

    /// Compressing takes seconds, so this machine keeps the result.
    pub(crate) fn compressed(&mut self, dirs: &Dirs, format: Format) -> io::Result<PathBuf> {
        let directory = dirs.cache.join("compressed");
        let path = directory.join(format!("{}.{}", self.digest, format.extension()));
        files::private_dir(&directory)?;
        let turn = std::fs::File::open(&directory)?;
        turn.lock()?;
        if !path.exists() {
            files::keep_newest(files::entries(&directory)?, CACHE_BYTES);
            let draft = File::create(directory.join("draft"))?;
            let mut bytes = Vec::new();
            self.file.read_to_end(&mut bytes)?;
            super::trim::trim(&mut bytes, &self.unused_plugins);
            format.compress(&bytes[..], &draft)?;
            draft.sync_all()?;
            fs_err::rename(draft.path(), &path)?;
        }
        Ok(path)
    }
}

impl ControllerChannel {
    pub(crate) async fn upload(
        &self,
        mut large: LargeFile,
        dirs: &Dirs,
        limit: Duration,
    ) -> Result<()> {
        let (kind, digest) = (large.kind, large.digest.clone());
        let what = if kind == "plugin" {
            "the autoscaler's plugin"
        } else {
            "the autoscaler"
        };
        if large.is_debug_build() {
            return self
                .send_file(large.file, &format!("{kind}.new"), what, limit)
                .await;
        }
        let format = match self
            .send("restore", &[kind, &digest], b"", limit)
            .await?
            .trim()
        {
            "restored" => return Ok(()),
            "xz" => Format::Xz,
            _ => Format::Gzip,
        };
        let dirs = dirs.clone();
        let compress = move || {
            let mut bytes = Vec::new();
            File::open(large.compressed(&dirs, format)?)?
                .read_to_end(&mut bytes)
                .map(|_| bytes)
        };
        let bytes = files::in_background(compress).await?;
        let args = [kind, &digest, format.extension(), &sha256_hex(&bytes)];
        let send = async || {
            let mut session = self.start("upload", &args).await?;
            let meter = Meter::start(self.reporter(), "head", what, None);
            let first = session
                .send_paced(io::Cursor::new(&bytes), &meter)
                .await
                .err();
            drop((meter, session.input));
            let mut rest = Vec::new();
            session.output.take(4096).read_to_end(&mut rest).await?;
            let first = first.map(|line| line + "\n").unwrap_or_default();
            self.outcome(&[first.as_bytes(), &rest].concat()).map(drop)
        };
        // The second try goes on where a lost connection has left off, or starts afresh after a part that was damaged.
        let sent = timeout(limit, async {
            if send().await.is_ok() {
                Ok(())
            } else {
                send().await
            }
        });
        let late = |_| {
            Error::new(
                ErrorKind::Timeout,
                format!("{what} was not uploaded within {} s", limit.as_secs()),
            )
        };
        sent.await.map_err(late)?
    }
}
