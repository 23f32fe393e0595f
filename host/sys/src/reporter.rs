//! The events of one command, with secrets and control characters taken out.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use raylift_core::api::{Error, Event, Phase, Result};
use raylift_core::text::{Redactor, Secret, map_texts, neutralise};
use serde_json::Value;

use crate::lock;

pub type Sink = Box<dyn Fn(&Event) + Send + Sync>;

#[derive(Clone)]
pub struct Reporter(Arc<State>);

struct State {
    redactor: Mutex<Redactor>,
    sink: Sink,
    /// Events that are not in the database yet.
    journal: Mutex<Vec<(SystemTime, Event)>>,
}

impl Reporter {
    pub fn new(sink: Sink) -> Self {
        Self(Arc::new(State {
            redactor: Mutex::default(),
            journal: Mutex::default(),
            sink,
        }))
    }

    /// For work whose events nobody reads.
    pub fn silent() -> Self {
        Self::new(Box::new(|_| {}))
    }

    /// From now on, no event or error shows this value.
    pub fn hide(&self, secret: &Secret) {
        lock(&self.0.redactor).add(secret);
    }

    /// Text from a plugin or a node, made fit to show.
    pub fn clean(&self, text: &str) -> String {
        lock(&self.0.redactor).redact(&neutralise(text))
    }

    /// The same for every text in a value.
    pub fn clean_all(&self, value: &mut Value) {
        map_texts(value, &|text| self.clean(text));
    }

    pub fn emit(&self, event: Event) {
        (self.0.sink)(&event);
        if !matches!(
            event,
            Event::Output { .. } | Event::Trace { .. } | Event::Transfer(_)
        ) {
            lock(&self.0.journal).push((SystemTime::now(), event));
        }
    }

    pub fn take_journal(&self) -> Vec<(SystemTime, Event)> {
        std::mem::take(&mut lock(&self.0.journal))
    }

    pub fn note(&self, message: impl AsRef<str>) {
        self.emit(Event::Note {
            message: self.clean(message.as_ref()),
        });
    }

    /// A note that is not kept in the cluster's events, since it may have a code that is only for the user.
    pub fn tell(&self, message: impl AsRef<str>) {
        (self.0.sink)(&Event::Note {
            message: self.clean(message.as_ref()),
        });
    }

    pub fn warn(&self, message: impl AsRef<str>, hint: Option<&str>) {
        self.emit(Event::Warning {
            message: self.clean(message.as_ref()),
            hint: hint.map(|hint| self.clean(hint)),
        });
    }

    /// Reports an error that does not stop the command.
    pub fn tolerate<T>(&self, result: Result<T, Error>) -> Option<T> {
        result
            .inspect_err(|error| self.warn(&error.message, error.hint.as_deref()))
            .ok()
    }

    pub fn trace(&self, plugin: &str, message: impl AsRef<str>) {
        self.emit(Event::Trace {
            plugin: plugin.to_owned(),
            message: self.clean(message.as_ref()).replace('\n', " "),
        });
    }

    pub fn waiting(&self, message: impl AsRef<str>) {
        self.emit(Event::Waiting {
            message: self.clean(message.as_ref()),
        });
    }

    pub fn progress(&self, node: &str, phase: Phase, detail: impl AsRef<str>) {
        self.step(node, phase, detail.as_ref(), None);
    }

    pub fn step(&self, node: &str, phase: Phase, detail: &str, command: Option<&str>) {
        let (detail, command) = (
            self.clean(detail),
            command.map(|command| self.clean(command)),
        );
        self.emit(Event::Node {
            node: node.to_owned(),
            phase,
            detail,
            command,
        });
    }
}
