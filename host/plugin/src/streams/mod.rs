//! Commands and ports on a managed cluster's nodes. The plugin describes each stream, and the host runs it.

pub(crate) mod socket;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_remote::scripts;
use raylift_remote::transport::{Dialed, Process, Reader, Terminal, TerminalSize, Transport};
use raylift_sys::network::Stream;
use tokio::io::{DuplexStream, duplex};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::io::{ReaderStream, StreamReader};

use self::socket::{Socket, message};
use crate::managed::AccessNode;
use crate::sandbox::Guest;

/// The most that is sent in one message.
const PIECE_BYTES: usize = 256 << 10;

type Output = mpsc::Sender<io::Result<Bytes>>;

fn output_pipe() -> (Output, Reader) {
    let (sender, mut receiver) = mpsc::channel(16);
    let received = stream::poll_fn(move |context| receiver.poll_recv(context));
    (sender, Box::new(StreamReader::new(received)))
}

/// The end to write to, and what is written there.
fn input_pipe() -> (DuplexStream, BoxStream<'static, Bytes>) {
    let (near, far) = duplex(PIECE_BYTES);
    let pieces = ReaderStream::with_capacity(far, PIECE_BYTES)
        .filter_map(|piece| std::future::ready(piece.ok()));
    (near, pieces.boxed())
}

/// The input of [`scripts::STREAM`].
fn with_sizes(line: &str, pieces: BoxStream<'static, Bytes>) -> BoxStream<'static, Bytes> {
    let sized =
        pieces.map(|piece| Bytes::from([format!("{}\n", piece.len()).as_bytes(), &piece].concat()));
    let (first, last) = (Bytes::from(format!("{line}\0")), Bytes::from("0\n"));
    stream::iter([first])
        .chain(sized)
        .chain(stream::iter([last]))
        .boxed()
}

/// Opens one connection to a node's port. If nothing listens there, the first read says so.
pub async fn connect_to_port(
    guest: &Guest,
    node_id: &str,
    port: u16,
    time_limit: Duration,
) -> Result<Box<dyn Stream>> {
    let socket = Socket::open(guest, guest.forward(node_id, port).await?, time_limit).await?;
    let ((input, pieces), (output, reader)) = (input_pipe(), output_pipe());
    let (channel, reporter) = (socket.channels.input, guest.reporter.clone());
    let messages = pieces.map(move |piece| message(channel, &piece)).boxed();
    tokio::spawn(async move {
        let ended = socket.carry(messages, &output, None).await;
        // After an answer, the platform also reports an ordinary reset of the connection.
        if !ended.has_output && !ended.ending.is_empty() {
            let why = reporter.clean(String::from_utf8_lossy(&ended.ending).trim());
            let _ = output
                .send(Err(io::Error::new(io::ErrorKind::ConnectionRefused, why)))
                .await;
        }
    });
    Ok(Box::new(tokio::io::join(reader, input)))
}

/// One node of a managed cluster.
#[derive(Clone)]
pub struct StreamedNode {
    pub guest: Arc<Guest>,
    pub node: AccessNode,
    pub time_limit: Duration,
}

impl StreamedNode {
    async fn execute(
        self,
        script: String,
        pieces: BoxStream<'static, Bytes>,
        sizes: Option<watch::Receiver<TerminalSize>>,
        (output, errors): (Output, Output),
    ) -> Result<i32> {
        let command = ["bash", "--norc", "-c", &script, "raylift-stream"].map(str::to_owned);
        let described = self
            .guest
            .exec(&self.node, &command, sizes.is_some())
            .await?;
        let socket = Socket::open(&self.guest, described, self.time_limit).await?;
        let (channel, guest) = (socket.channels.input, self.guest.clone());
        let resizes = stream::unfold(sizes.zip(socket.channels.resize), move |state| {
            let guest = guest.clone();
            async move {
                let (mut sizes, channel) = state?;
                sizes.changed().await.ok()?;
                let size = *sizes.borrow_and_update();
                let bytes = guest.resize(size.columns, size.rows).await.ok()?;
                Some((message(channel, &bytes), Some((sizes, channel))))
            }
        });
        let messages = stream::select(resizes, pieces.map(move |piece| message(channel, &piece)));
        let ended = socket
            .carry(
                messages.chain(stream::pending()).boxed(),
                &output,
                Some(&errors),
            )
            .await;
        if ended.ending.is_empty() {
            return Err(self.lost("it ended before the command did"));
        }
        self.guest.read_ending(&ended.ending).await.map(i32::from)
    }

    fn start(&self, line: &str, sizes: Option<watch::Receiver<TerminalSize>>) -> Process {
        let ((input, pieces), (to_output, output), (to_errors, errors)) =
            (input_pipe(), output_pipe(), output_pipe());
        let (script, pieces) = match sizes {
            Some(_) => (line.to_owned(), pieces),
            None => (scripts::STREAM.to_owned(), with_sizes(line, pieces)),
        };
        let mut task = JoinSet::new();
        task.spawn(
            self.clone()
                .execute(script, pieces, sizes, (to_output, to_errors)),
        );
        let status = async move { task.join_all().await.remove(0).map_err(io::Error::other) };
        Process {
            input: Box::new(input),
            output,
            errors,
            status: status.boxed(),
        }
    }
}

#[async_trait]
impl Transport for StreamedNode {
    async fn open(&self) -> Result<()> {
        Ok(())
    }

    fn run(&self, line: &str, _: Terminal) -> Result<Process> {
        Ok(self.start(line, None))
    }

    fn run_in_terminal(
        &self,
        line: &str,
        mut sizes: watch::Receiver<TerminalSize>,
    ) -> Result<Process> {
        sizes.mark_changed();
        Ok(self.start(line, Some(sizes)))
    }

    async fn dial(&self, _: Option<&str>, port: u16, limit: Duration) -> Result<Dialed> {
        connect_to_port(&self.guest, &self.node.id, port, limit)
            .await
            .map(Dialed::Open)
    }

    fn time_limit(&self) -> Duration {
        2 * self.time_limit
    }

    fn lost(&self, printed: &str) -> Error {
        let why = self.guest.reporter.clean(printed.trim());
        Error::new(
            ErrorKind::Transient,
            format!("the connection to `{}` was lost: {why}", self.node.id),
        )
    }

    fn is_streamed(&self) -> bool {
        true
    }
}
