//! An operation that has not ended: its events, its question, and those who follow it.

use std::collections::VecDeque;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use raylift_runtime::cluster::Question;
use raylift_runtime::{Error, ErrorKind, Result, lock};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::wire::{Operation, OperationState};

/// Older events are dropped. Set-up logs are kept apart.
const MAX_EVENT_BYTES: usize = 1 << 20;
const ANSWER_WITHIN: Duration = Duration::from_secs(600);

pub(crate) struct Feed {
    pub(crate) operation: Operation,
    /// Each with its number, as a line of JSON.
    pub(crate) events: VecDeque<(u64, String)>,
    bytes: usize,
    last: u64,
}

pub(crate) struct Live {
    pub(crate) feed: watch::Sender<Feed>,
    pub(super) uploads: Vec<String>,
    /// Why it is to end.
    pub(super) cancelled: watch::Sender<Option<String>>,
    pub(super) answer: Mutex<Option<(Question, mpsc::Sender<bool>)>>,
}

impl Live {
    /// Events are numbered on from `last`.
    pub(super) fn new(operation: Operation, last: u64, uploads: Vec<String>) -> Self {
        let feed = watch::Sender::new(Feed { operation, events: VecDeque::new(), bytes: 0, last });
        Self { feed, uploads, cancelled: watch::Sender::new(None), answer: Mutex::default() }
    }

    pub(crate) fn operation(&self) -> Operation {
        self.feed.borrow().operation.clone()
    }

    pub(super) fn push(&self, mut event: Value) {
        self.feed.send_modify(|feed| {
            feed.last += 1;
            (event["number"], event["time"]) = (json!(feed.last), json!(crate::now()));
            let line = event.to_string();
            feed.bytes += line.len();
            while feed.bytes > MAX_EVENT_BYTES
                && let Some((_, oldest)) = feed.events.pop_front()
            {
                feed.bytes -= oldest.len();
            }
            feed.events.push_back((feed.last, line));
        });
    }

    pub(super) fn enter(&self, state: OperationState, question: Option<&str>) {
        self.feed.send_if_modified(|Feed { operation, .. }| {
            let goes_on = operation.ended.is_none();
            goes_on.then(|| (operation.state, operation.question) = (state, question.map(str::to_owned))).is_some()
        });
    }

    /// Blocks until there is an answer.
    pub(super) fn ask(&self, asked: &Question) -> Result<bool> {
        let ((sender, receiver), question) = (mpsc::channel(), asked.text.as_str());
        *lock(&self.answer) = Some((asked.clone(), sender));
        self.enter(OperationState::Asking, Some(question));
        self.push(json!({"event": "question", "question": question}));
        let answer = receiver.recv_timeout(ANSWER_WITHIN);
        self.enter(OperationState::Running, None);
        answer.map_err(|_| Error::new(ErrorKind::Cancelled, "nobody answered within ten minutes"))
    }

    pub(crate) fn question(&self) -> Option<Question> {
        lock(&self.answer).as_ref().map(|(question, _)| question.clone())
    }

    pub(crate) fn answer(&self, yes: bool) -> Result<()> {
        let sent = lock(&self.answer).take().and_then(|(_, sender)| sender.send(yes).ok());
        sent.ok_or_else(|| Error::new(ErrorKind::Conflict, "the operation waits for no answer"))
    }

    pub(crate) fn cancel(&self, why: String) {
        self.cancelled.send_modify(|reason| _ = reason.get_or_insert(why));
    }

    pub(crate) async fn ended(&self) {
        let _ = self.feed.subscribe().wait_for(|feed| feed.operation.ended.is_some()).await;
    }
}
