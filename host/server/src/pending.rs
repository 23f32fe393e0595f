//! The operations that have not ended: their events, their questions, and those who follow them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use raylift_core::api::server::{Operation, OperationState};
use raylift_core::api::{Error, ErrorKind, Question, Result};
use raylift_sys::lock;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::time::now;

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
    pub(crate) uploads: Vec<String>,
    /// Why it is to end.
    pub(crate) cancelled: watch::Sender<Option<String>>,
    pub(crate) answer: Mutex<Option<(Question, mpsc::Sender<bool>)>>,
}

impl Live {
    /// Events are numbered on from `last`.
    pub(crate) fn new(operation: Operation, last: u64, uploads: Vec<String>) -> Self {
        let feed = watch::Sender::new(Feed {
            operation,
            events: VecDeque::new(),
            bytes: 0,
            last,
        });
        Self {
            feed,
            uploads,
            cancelled: watch::Sender::new(None),
            answer: Mutex::default(),
        }
    }

    pub(crate) fn operation(&self) -> Operation {
        self.feed.borrow().operation.clone()
    }

    pub(crate) fn push(&self, mut event: Value) {
        self.feed.send_modify(|feed| {
            feed.last += 1;
            (event["number"], event["time"]) = (json!(feed.last), json!(now()));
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

    pub(crate) fn enter(&self, state: OperationState, question: Option<&str>) {
        self.feed.send_if_modified(|Feed { operation, .. }| {
            let goes_on = operation.ended.is_none();
            goes_on
                .then(|| {
                    (operation.state, operation.question) = (state, question.map(str::to_owned))
                })
                .is_some()
        });
    }

    /// Blocks until there is an answer.
    pub(crate) fn ask(&self, asked: &Question) -> Result<bool> {
        let ((sender, receiver), question) = (mpsc::channel(), asked.text.as_str());
        *lock(&self.answer) = Some((asked.clone(), sender));
        self.enter(OperationState::Asking, Some(question));
        self.push(json!({"event": "question", "question": question}));
        let answer = receiver.recv_timeout(ANSWER_WITHIN);
        self.enter(OperationState::Running, None);
        answer.map_err(|_| Error::new(ErrorKind::Cancelled, "nobody answered within ten minutes"))
    }

    pub(crate) fn question(&self) -> Option<Question> {
        lock(&self.answer)
            .as_ref()
            .map(|(question, _)| question.clone())
    }

    pub(crate) fn answer(&self, yes: bool) -> Result<()> {
        let sent = lock(&self.answer)
            .take()
            .and_then(|(_, sender)| sender.send(yes).ok());
        sent.ok_or_else(|| Error::new(ErrorKind::Conflict, "the operation waits for no answer"))
    }

    pub(crate) fn cancel(&self, why: String) {
        self.cancelled
            .send_modify(|reason| _ = reason.get_or_insert(why));
    }

    pub(crate) async fn ended(&self) {
        let _ = self
            .feed
            .subscribe()
            .wait_for(|feed| feed.operation.ended.is_some())
            .await;
    }
}

const MAX_PENDING: usize = 1000;

/// A tenant's operations that have not ended, the oldest first. None once the tenant is being removed.
pub(crate) struct PendingOperations(Mutex<Option<Vec<Arc<Live>>>>);

impl Default for PendingOperations {
    fn default() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }
}

impl PendingOperations {
    pub(crate) fn all(&self) -> Vec<Arc<Live>> {
        lock(&self.0).clone().unwrap_or_default()
    }

    pub(crate) fn get(&self, id: &str) -> Option<Arc<Live>> {
        lock(&self.0)
            .iter()
            .flatten()
            .find(|live| live.feed.borrow().operation.id == id)
            .cloned()
    }

    pub(crate) fn uploads(&self) -> Vec<String> {
        self.all()
            .iter()
            .flat_map(|live| live.uploads.clone())
            .collect()
    }

    pub(crate) fn close_if(&self, is_empty: impl FnOnce() -> bool) -> bool {
        lock(&self.0)
            .take_if(|pending| pending.is_empty() && is_empty())
            .is_some()
    }

    /// Returns those that must end before it begins. A plan waits for none, and holds none up.
    pub(crate) fn add(&self, live: &Arc<Live>) -> Result<Vec<Arc<Live>>> {
        let (mut pending, own) = (lock(&self.0), live.operation());
        let pending = pending
            .as_mut()
            .ok_or_else(|| Error::new(ErrorKind::NotFound, "the tenant is being removed"))?;
        if pending.len() >= MAX_PENDING {
            return Err(Error::new(
                ErrorKind::Throttled,
                format!("the tenant has its limit of {MAX_PENDING} operations under way"),
            ));
        }
        let is_before =
            |other: &Operation| other.cluster == own.cluster && !other.dry_run && !own.dry_run;
        let earlier = pending
            .iter()
            .filter(|other| is_before(&other.feed.borrow().operation))
            .cloned()
            .collect();
        pending.push(live.clone());
        Ok(earlier)
    }

    pub(crate) fn remove(&self, live: &Arc<Live>) {
        lock(&self.0)
            .iter_mut()
            .for_each(|pending| pending.retain(|other| !Arc::ptr_eq(other, live)));
    }
}
