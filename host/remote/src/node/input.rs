//! A script's input, and the cheapest way for it to reach a node.

use raylift_core::api::Result;
use raylift_core::shell::quote;
use raylift_sys::files;

use super::Shell;
use super::spread::Spread;
use crate::compress::{decompressing, gzip};

const COMPRESSED_FROM_BYTES: usize = 1024;

pub(crate) enum Input<'a> {
    Bytes(&'a [u8]),
    Compressed(Vec<u8>),
    /// The path of a compressed file on the node.
    Delivered(String),
}

impl<'a> Input<'a> {
    /// `node` and `what` are for messages.
    pub(crate) async fn cheapest(
        shell: &Shell,
        spread: Option<&Spread>,
        bytes: &'a [u8],
        node: &str,
        what: &str,
    ) -> Result<Self> {
        if shell.transport.as_ssh().is_none() || bytes.len() < COMPRESSED_FROM_BYTES {
            return Ok(Self::Bytes(bytes));
        }
        // Lists and archives of text shrink to about a third.
        if let Some(spread) =
            spread.filter(|spread| spread.suits_any_node(shell, bytes.len() as u64 / 3))
            && let Some(path) = spread.deliver_bytes(shell, bytes, node, what).await
        {
            return Ok(Self::Delivered(path));
        }
        let bytes = bytes.to_vec();
        Ok(Self::Compressed(
            files::in_background(move || gzip(&bytes[..])).await?,
        ))
    }

    /// The line that runs `line` with this input, and what to send to that.
    pub(crate) fn feed(&self, line: String) -> (String, &[u8]) {
        match self {
            Self::Bytes(bytes) => (line, bytes),
            Self::Compressed(bytes) => (decompressing("", &line), bytes),
            Self::Delivered(path) => (decompressing(&format!("<{}", quote(path)), &line), b""),
        }
    }
}
