//! The formats that a node's own programs can decompress.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use liblzma::stream::{Check, Filters, LzmaOptions, MtStreamBuilder};
use liblzma::write::XzEncoder;

/// Each block has a thread of its own, which takes about 100 MB.
const BLOCK_BYTES: u64 = 10 << 20;
const MAX_THREADS: usize = 4;

#[derive(Clone, Copy)]
pub enum Format {
    Gzip,
    /// Tuned for a program.
    Xz,
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Gzip => "gz",
            Self::Xz => "xz",
        }
    }

    /// The same input gives the same bytes, so an interrupted upload of them can go on.
    pub fn compress(self, mut from: impl Read, to: impl Write) -> io::Result<()> {
        if let Self::Gzip = self {
            let mut encoder = GzEncoder::new(to, Compression::default());
            return io::copy(&mut from, &mut encoder)
                .and_then(|_| encoder.finish())
                .map(drop);
        }
        let mut filters = Filters::new();
        filters.x86().lzma2(&LzmaOptions::new_preset(6)?);
        let threads =
            std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
        let mut stream = MtStreamBuilder::new();
        stream
            .filters(filters)
            .check(Check::Crc64)
            .block_size(BLOCK_BYTES)
            .threads(threads as u32);
        let mut encoder = XzEncoder::new_stream(to, stream.encoder()?);
        io::copy(&mut from, &mut encoder)
            .and_then(|_| encoder.finish())
            .map(drop)
    }
}

pub fn gzip(from: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Format::Gzip.compress(from, &mut bytes).map(|()| bytes)
}

/// The shell line that gives `line` its input through gzip, which has the redirection `from`. Half an input is a failure.
pub(crate) fn decompressing(from: &str, line: &str) -> String {
    format!(
        "set -o pipefail; gzip -dc {from} | {{ {line}; status=$?; cat >/dev/null; exit $status; }}"
    )
}
