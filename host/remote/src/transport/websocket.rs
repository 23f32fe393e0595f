//! A command or a port of a node, carried between a client and a server over a WebSocket.
//!
//! The client's first message is a [`Wanted`]. After it, a binary message starts with the number of its channel, and a
//! text message is a [`Control`]. Each channel has a window, so neither side ever stops reading the socket, and each
//! notices at once when the other has gone.

use std::io;
use std::time::Duration;

use futures_util::{FutureExt, SinkExt, StreamExt};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::network::Stream;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::{Dialed, Process, Reader, TerminalSize, Writer};

const INPUT: usize = 0;
const OUTPUT: usize = 1;
const ERRORS: usize = 2;
/// How much of a channel may be sent before the other side has passed it on.
const WINDOW_BYTES: usize = 1 << 20;
const PIECE_BYTES: usize = 64 << 10;
/// It holds the longest command line that Linux takes, escaped.
const MAX_MESSAGE_BYTES: usize = 512 << 10;
/// Load balancers close a connection that has been quiet for a minute.
const PING_AFTER: Duration = Duration::from_secs(15);
const LOST_AFTER: Duration = Duration::from_secs(120);
/// For a client to say what it wants, and to read the last message.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wanted {
    Command {
        line: String,
        terminal: Option<TerminalSize>,
    },
    Port(u16),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Control {
    /// So many bytes of this channel are passed on.
    Passed(usize, usize),
    End(usize),
    Resize(TerminalSize),
    Connected,
    Refused,
    Exit(i32),
    Failed(Error),
}

fn text(value: &impl Serialize) -> Message {
    Message::text(serde_json::json!(value).to_string())
}

fn lost() -> Error {
    Error::new(
        ErrorKind::Transient,
        "the connection to the server was lost before the command had ended",
    )
    .hint("a command outlasts any outage with `--tmux`, or as a job")
}

/// The value of `Sec-WebSocket-Accept` for a request's `Sec-WebSocket-Key`.
pub fn accept_key(key: &[u8]) -> String {
    derive_accept_key(key)
}

/// The sending half of a [`Socket`].
struct Outbox {
    messages: mpsc::Sender<Message>,
    windows: [Semaphore; 3],
}

impl Outbox {
    fn new() -> (Self, mpsc::Receiver<Message>) {
        let (messages, queue) = mpsc::channel(2);
        let windows = std::array::from_fn(|_| Semaphore::new(WINDOW_BYTES));
        (Self { messages, windows }, queue)
    }

    async fn say(&self, control: Control) {
        let _ = self.messages.send(text(&control)).await;
    }

    /// Sends all that can be read, and then the channel's end.
    async fn send(&self, channel: usize, mut from: Reader) {
        let mut piece = vec![channel as u8; 1 + PIECE_BYTES];
        while let Ok(length @ 1..) = from.read(&mut piece[1..]).await {
            let window = self.windows[channel].acquire_many(length as u32).await;
            window.expect("the semaphore is never closed").forget();
            let _ = self
                .messages
                .send(Message::binary(piece[..=length].to_vec()))
                .await;
        }
        self.say(Control::End(channel)).await;
    }

    /// Passes on what arrives for a channel. What nobody reads any more is dropped.
    async fn deliver(&self, channel: usize, mut inbox: DuplexStream, mut to: Writer) {
        let mut piece = vec![0; PIECE_BYTES];
        while let Ok(length @ 1..) = inbox.read(&mut piece).await {
            let _ = to.write_all(&piece[..length]).await;
            self.say(Control::Passed(channel, length)).await;
        }
        let _ = to.shutdown().await;
    }
}

pub struct Socket(WebSocketStream<Box<dyn Stream>>);

impl Socket {
    async fn new(upgraded: impl Stream, role: Role) -> Self {
        let config = WebSocketConfig::default()
            .read_buffer_size(PIECE_BYTES)
            .max_frame_size(Some(MAX_MESSAGE_BYTES))
            .max_message_size(Some(MAX_MESSAGE_BYTES));
        let stream: Box<dyn Stream> = Box::new(upgraded);
        Self(WebSocketStream::from_raw_socket(stream, role, Some(config)).await)
    }

    /// The client's end, over a connection that has been upgraded.
    pub async fn open(upgraded: impl Stream, wanted: &Wanted) -> Result<Self> {
        let mut socket = Self::new(upgraded, Role::Client).await;
        socket.0.send(text(wanted)).await.map_err(|_| lost())?;
        Ok(socket)
    }

    /// The server's end. None where the client does not say what it wants.
    pub async fn accept(upgraded: impl Stream) -> Option<(Self, Wanted)> {
        let mut socket = Self::new(upgraded, Role::Server).await;
        let first = timeout(GRACE, socket.0.next()).await.ok()??.ok()?;
        Some((socket, serde_json::from_slice(&first.into_data()).ok()?))
    }

    /// Returns once `on_control` gives a value, and with none once the connection is gone.
    async fn carry<T>(
        self,
        (outbox, mut queue): (&Outbox, mpsc::Receiver<Message>),
        mut inboxes: [Option<DuplexStream>; 3],
        mut on_control: impl FnMut(Control) -> Option<T>,
    ) -> Option<T> {
        let (mut sink, mut source) = self.0.split();
        let write = async {
            let ping = || Message::Ping(Default::default());
            while let Some(message) = timeout(PING_AFTER, queue.recv())
                .await
                .unwrap_or(Some(ping()))
                && sink.send(message).await.is_ok()
            {}
            // What has arrived is still to be read.
            std::future::pending().await
        };
        let read = async {
            loop {
                match timeout(LOST_AFTER, source.next()).await.ok()??.ok()? {
                    Message::Binary(bytes) => {
                        let (channel, data) = bytes.split_first()?;
                        let inbox = inboxes.get_mut(usize::from(*channel))?.as_mut()?;
                        // Only a peer that ignores the window can fill an inbox.
                        timeout(GRACE, inbox.write_all(data)).await.ok()?.ok()?;
                    }
                    Message::Text(control) => match serde_json::from_str(&control).ok()? {
                        Control::Passed(channel, bytes) => {
                            let window = outbox.windows.get(channel)?;
                            let taken = WINDOW_BYTES.saturating_sub(window.available_permits());
                            window.add_permits(bytes.min(taken));
                        }
                        Control::End(channel) => *inboxes.get_mut(channel)? = None,
                        other => {
                            if let Some(outcome) = on_control(other) {
                                return Some(outcome);
                            }
                        }
                    },
                    _ => {}
                }
            }
        };
        tokio::select! {
            outcome = read => outcome,
            never = write => never,
        }
    }

    /// On the server: tells the client why it gets nothing.
    pub async fn fail(self, error: Error) {
        self.end_with(Control::Failed(error)).await;
    }

    async fn end_with(mut self, control: Control) {
        let _ = self.0.send(text(&control)).await;
        // Closing with bytes unread would reset the connection, and could lose the message.
        let _ = timeout(GRACE, async {
            while let Some(Ok(_)) = self.0.next().await {}
        })
        .await;
    }

    /// On the server: joins the client to a command, until either has ended.
    pub async fn serve(self, process: Process, sizes: Option<watch::Sender<TerminalSize>>) {
        let ((outbox, queue), (inbox, arrived)) = (Outbox::new(), duplex(WINDOW_BYTES));
        let on_control = |control| {
            if let (Control::Resize(size), Some(sizes)) = (control, &sizes) {
                sizes.send_replace(size);
            }
            None::<()>
        };
        let report = async {
            let ((), (), status) = tokio::join!(
                outbox.send(OUTPUT, process.output),
                outbox.send(ERRORS, process.errors),
                process.status
            );
            let ending = status.map_or_else(|error| Control::Failed(error.into()), Control::Exit);
            outbox.say(ending).await;
            // The client closes the connection once it has read that.
            sleep(LOST_AFTER).await;
        };
        let feed = outbox
            .deliver(INPUT, arrived, process.input)
            .then(|()| std::future::pending());
        tokio::select! {
            _ = self.carry((&outbox, queue), [Some(inbox), None, None], on_control) => {}
            () = report => {}
            () = feed => {}
        }
    }

    /// On the server: joins the client to a port.
    pub async fn serve_port(mut self, dialed: Dialed) {
        let stream = match dialed {
            Dialed::Open(stream) => stream,
            Dialed::Refused => return self.end_with(Control::Refused).await,
            Dialed::Failed(why) => return self.fail(Error::new(ErrorKind::Transient, why)).await,
        };
        let _ = self.0.send(text(&Control::Connected)).await;
        let (output, input) = tokio::io::split(stream);
        let process = Process {
            input: Box::new(input),
            output: Box::new(output),
            errors: Box::new(tokio::io::empty()),
            status: Box::pin(std::future::ready(Ok(0))),
        };
        self.serve(process, None).await;
    }

    /// On the client. `after_input` starts once the server has passed all input on, and the connection is closed when it ends.
    async fn join(
        self,
        (input, output, errors): (Reader, Writer, Writer),
        mut sizes: Option<watch::Receiver<TerminalSize>>,
        after_input: impl Future<Output = ()>,
    ) -> Result<i32> {
        let (outbox, queue) = Outbox::new();
        let ((output_inbox, output_arrived), (errors_inbox, errors_arrived)) =
            (duplex(WINDOW_BYTES), duplex(WINDOW_BYTES));
        let on_control = |control| match control {
            Control::Exit(status) => Some(Ok(status)),
            Control::Failed(error) => Some(Err(Error::new(error.kind, &error.message))),
            _ => None,
        };
        let resize = async {
            while let Some(sizes) = &mut sizes
                && sizes.changed().await.is_ok()
            {
                let size = *sizes.borrow_and_update();
                outbox.say(Control::Resize(size)).await;
            }
            std::future::pending().await
        };
        let send_all = async {
            outbox.send(INPUT, input).await;
            drop(
                outbox.windows[INPUT]
                    .acquire_many(WINDOW_BYTES as u32)
                    .await,
            );
            after_input.await;
        };
        let inboxes = [None, Some(output_inbox), Some(errors_inbox)];
        let converse = async {
            tokio::select! {
                ending = self.carry((&outbox, queue), inboxes, on_control) => ending,
                () = send_all => None,
                never = resize => never,
            }
        };
        let (ending, (), ()) = tokio::join!(
            converse,
            outbox.deliver(OUTPUT, output_arrived, output),
            outbox.deliver(ERRORS, errors_arrived, errors)
        );
        ending.unwrap_or_else(|| Err(lost()))
    }

    /// On the client: the command of a socket that is being opened.
    pub fn into_process(
        opening: impl Future<Output = Result<Self>> + Send + 'static,
        sizes: Option<watch::Receiver<TerminalSize>>,
    ) -> Process {
        let [
            (input, from_input),
            (to_output, output),
            (to_errors, errors),
        ] = std::array::from_fn(|_| duplex(PIECE_BYTES));
        let ends: (Reader, Writer, Writer) = (
            Box::new(from_input),
            Box::new(to_output),
            Box::new(to_errors),
        );
        let (mut task, (tell, told)) = (JoinSet::new(), oneshot::channel());
        task.spawn(async move {
            let run = async {
                opening
                    .await?
                    .join(ends, sizes, std::future::pending())
                    .await
            };
            let _ = tell.send(run.await);
        });
        let status = async move {
            let _ends_when_dropped = task;
            told.await
                .unwrap_or_else(|_| Err(lost()))
                .map_err(io::Error::other)
        };
        Process {
            input: Box::new(input),
            output: Box::new(output),
            errors: Box::new(errors),
            status: status.boxed(),
        }
    }

    /// On the client: the port that was asked for.
    pub async fn into_port(mut self) -> Result<Dialed> {
        let first = timeout(LOST_AFTER, self.0.next())
            .await
            .ok()
            .flatten()
            .and_then(Result::ok);
        match first.and_then(|first| serde_json::from_slice(&first.into_data()).ok()) {
            Some(Control::Connected) => {}
            Some(Control::Refused) => return Ok(Dialed::Refused),
            Some(Control::Failed(error)) => return Err(Error::new(error.kind, &error.message)),
            _ => {
                return Ok(Dialed::Failed(
                    "the connection to the server was lost".into(),
                ));
            }
        }
        let (near, far) = duplex(PIECE_BYTES);
        let (input, output) = tokio::io::split(far);
        let ends: (Reader, Writer, Writer) = (
            Box::new(input),
            Box::new(output),
            Box::new(tokio::io::sink()),
        );
        tokio::spawn(async move { self.join(ends, None, sleep(Duration::from_secs(1))).await });
        Ok(Dialed::Open(Box::new(near)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::communicate;

    /// The client's end of a command that a server runs, and the server's task.
    fn through_server(line: &str) -> (Process, tokio::task::JoinHandle<()>) {
        let (near, far) = duplex(4096);
        let server = tokio::spawn(async move {
            let Some((socket, Wanted::Command { line, .. })) = Socket::accept(far).await else {
                panic!("the client wants no command")
            };
            let mut bash = tokio::process::Command::new("bash");
            bash.args(["-c", &line]).kill_on_drop(true);
            socket.serve(Process::spawn(bash).unwrap(), None).await;
        });
        let wanted = Wanted::Command {
            line: line.into(),
            terminal: None,
        };
        (
            Socket::into_process(async move { Socket::open(near, &wanted).await }, None),
            server,
        )
    }

    #[tokio::test]
    async fn a_slow_port_gets_all_that_was_sent_before_the_client_left() {
        let ((near, far), (port, mut listener)) = (duplex(4096), duplex(4096));
        tokio::spawn(async move {
            let (socket, _) = Socket::accept(far).await.unwrap();
            socket.serve_port(Dialed::Open(Box::new(port))).await;
        });
        let socket = Socket::open(near, &Wanted::Port(1)).await.unwrap();
        let Ok(Dialed::Open(mut stream)) = socket.into_port().await else {
            panic!("it is not open")
        };
        stream.write_all(&vec![7; WINDOW_BYTES / 2]).await.unwrap();
        drop(stream);
        sleep(Duration::from_millis(1500)).await;
        assert_eq!(
            listener.read_to_end(&mut Vec::new()).await.unwrap(),
            WINDOW_BYTES / 2
        );
    }

    #[tokio::test]
    async fn more_than_a_window_passes_both_ways_with_its_end_and_the_status() {
        let sent = Vec::from_iter((0..3 * WINDOW_BYTES).map(|at| (at % 251) as u8));
        let (process, _server) = through_server("cat; echo done >&2; exit 7");
        let (status, output, errors) = communicate(process, &sent, u64::MAX).await.unwrap();
        assert!(output == sent);
        assert_eq!((status, errors.as_str()), (7, "done\n"));
    }

    #[tokio::test]
    async fn a_client_that_leaves_is_noticed_although_its_input_is_unread() {
        let (mut process, server) = through_server("exec sleep 1000");
        process
            .input
            .write_all(&vec![0; WINDOW_BYTES])
            .await
            .unwrap();
        drop(process);
        server.await.unwrap();
    }

    #[tokio::test]
    async fn a_server_that_leaves_is_an_error_and_no_status() {
        let (mut process, server) = through_server("echo; exec sleep 1000");
        process.output.read_u8().await.unwrap();
        server.abort();
        assert_eq!(
            Error::from(process.status.await.unwrap_err()).kind,
            ErrorKind::Transient
        );
    }
}
