//! Marks around the output of a command that has no terminal.
//!
//! They tell a command's own output and status from what the login printed, from a lost connection, and from a
//! background process that keeps the streams open.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// It starts and ends each mark. Text has none, so a prompt is never held back as the possible start of one.
const SEPARATOR: u8 = 0x1e;
const MAX_PREAMBLE_BYTES: usize = 4096;

use crate::scripts::HANG_UP;

/// The second `cat` takes what a background process prints once the connection is closed. A subshell would keep the
/// command's label, and so count as the command.
const RELAY: &str = "exec sh -c 'cat; exec cat >/dev/null'";

/// Its word, and its whole length.
type Mark<'a> = (&'a [u8], usize);

pub struct Framing {
    id: String,
}

#[derive(Debug, PartialEq)]
pub enum Ending {
    Exited(u8),
    /// The stream ended before the command did.
    Cut,
    /// With the last that was printed instead.
    NeverBegan(String),
}

impl Framing {
    pub fn new(id: String) -> Self {
        Self { id }
    }

    /// With `hangs_up`, the line also ends once nothing reads its output.
    pub fn wrap(&self, line: &str, hangs_up: bool) -> String {
        let (watch, unwatch) = match hangs_up {
            true => (
                format!("{HANG_UP} & watcher=$!"),
                "{ kill $watcher; wait $watcher; } 2>/dev/null; ",
            ),
            false => Default::default(),
        };
        format!(
            r#"mark() {{ printf '\036%s:%s\036' {} $1; printf '\036%s:%s\036' {0} $1 >&2; }}; {watch}
{{ mark begin; {line}; status=$?; {unwatch}mark $status; }} > >({RELAY}) 2> >({RELAY} >&2); exit $status"#,
            self.id
        )
    }

    /// Where the first mark starts, or may start once more has arrived.
    fn find<'a>(&self, bytes: &'a [u8]) -> Option<(usize, Option<Mark<'a>>)> {
        let start = [&[SEPARATOR], self.id.as_bytes(), b":"].concat();
        memchr::memchr_iter(SEPARATOR, bytes).find_map(|at| {
            match bytes[at..].strip_prefix(&start[..]) {
                Some(rest) => {
                    let end = rest.iter().position(|byte| *byte == SEPARATOR);
                    Some((at, end.map(|end| (&rest[..end], start.len() + end + 1))))
                }
                None => start.starts_with(&bytes[at..]).then_some((at, None)),
            }
        })
    }

    /// Copies what lies between the marks. The error is one of writing.
    pub async fn copy(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<Ending> {
        let (mut pending, mut preamble) = (Vec::new(), Some(Vec::new()));
        loop {
            pending.reserve(1 << 16);
            let is_open = matches!(from.read_buf(&mut pending).await, Ok(1..));
            loop {
                let found = self
                    .find(&pending)
                    .filter(|(_, mark)| is_open || mark.is_some());
                let (plain, mark) = found.unwrap_or((pending.len(), None));
                match &mut preamble {
                    Some(kept) => {
                        kept.extend(&pending[..plain]);
                        kept.drain(..kept.len().saturating_sub(MAX_PREAMBLE_BYTES));
                    }
                    None => to.write_all(&pending[..plain]).await?,
                }
                let Some((word, length)) = mark else {
                    pending.drain(..plain);
                    break;
                };
                if let Some(status) = str::from_utf8(word).ok().and_then(|word| word.parse().ok()) {
                    return to.flush().await.map(|()| Ending::Exited(status));
                }
                preamble = None;
                pending.drain(..plain + length);
            }
            to.flush().await?;
            if !is_open {
                return Ok(preamble.map_or(Ending::Cut, |kept| {
                    Ending::NeverBegan(String::from_utf8_lossy(&kept).into_owned())
                }));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn copied(sent: &'static [u8], chunk: usize) -> (Vec<u8>, Ending) {
        let ((mut near, far), mut kept) = (tokio::io::duplex(chunk), Vec::new());
        tokio::spawn(async move { near.write_all(sent).await });
        let ending = Framing::new("id".into())
            .copy(far, &mut kept)
            .await
            .unwrap();
        (kept, ending)
    }

    #[tokio::test]
    async fn only_the_commands_own_bytes_pass_however_they_are_split() {
        for chunk in 1..40 {
            let whole = b"welcome\n\x1eid:begin\x1ea\x1e\x1ei\xff\x1eid:255\x1elater";
            assert_eq!(
                copied(whole, chunk).await,
                (b"a\x1e\x1ei\xff".to_vec(), Ending::Exited(255))
            );
            assert_eq!(
                copied(b"\x1eid:begin\x1ea\x1ei", chunk).await,
                (b"a\x1ei".to_vec(), Ending::Cut)
            );
            assert_eq!(
                copied(b"no route", chunk).await,
                (Vec::new(), Ending::NeverBegan("no route".into()))
            );
        }
    }
}
