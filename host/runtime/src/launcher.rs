//! What all the clusters of one user share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use raylift_core::text::{Redactor, Secret, map_texts, neutralise};
use serde_json::Value;

use crate::event::{Event, Phase, Sink};
use crate::hosting::Tenancy;
use crate::plugin::{Engine, Plugins};
use crate::settings::Settings;
use crate::state::Store;
use crate::{Environment, Error, Result, Secrets, ssh};

#[derive(Clone)]
pub struct Launcher {
    shared: Arc<Shared>,
    voice: Arc<Voice>,
}

pub struct Shared {
    pub env: Environment,
    pub plugins: Plugins,
    pub secrets: Secrets,
    pub(crate) settings: Settings,
    pub(crate) store: Store,
    pub(crate) ssh: ssh::Pool,
    /// For a tenant of a server.
    pub(crate) tenancy: Option<Tenancy>,
}

/// What belongs to one command.
struct Voice {
    redactor: Mutex<Redactor>,
    sink: Sink,
    /// Events that are not in the database yet.
    journal: Mutex<Vec<Event>>,
}

impl Voice {
    fn new(sink: Sink) -> Arc<Self> {
        Arc::new(Self { redactor: Mutex::default(), journal: Mutex::default(), sink })
    }
}

impl std::ops::Deref for Launcher {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

/// No lock here guards anything that a panic could leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Launcher {
    /// `builtins` are the components of the built-in plugins.
    pub fn new(env: Environment, builtins: &'static [&'static [u8]], sink: Sink) -> Result<Self> {
        let settings = Settings::load(&env.dirs)?;
        let plugins = Plugins::new(builtins, &env.dirs, &settings, Arc::new(Engine::new(&env, false)));
        let (secrets, store) = (Secrets::new(&env.dirs, None), Store::new(&env.dirs, false));
        Ok(Self::of(Shared { plugins, secrets, settings, store, ssh: ssh::Pool::default(), tenancy: None, env }, sink))
    }

    pub(crate) fn of(shared: Shared, sink: Sink) -> Self {
        Self { shared: Arc::new(shared), voice: Voice::new(sink) }
    }

    /// The same user, for another command that runs at the same time.
    #[must_use]
    pub fn with_sink(&self, sink: Sink) -> Self {
        Self { shared: self.shared.clone(), voice: Voice::new(sink) }
    }

    /// From now on, no event or error shows this value.
    pub(crate) fn hide(&self, secret: &Secret) {
        lock(&self.voice.redactor).add(secret);
    }

    /// The value of a secret, which is hidden from here on.
    pub(crate) fn secret(&self, name: &str) -> Option<String> {
        let secret = self.secrets.get(name).inspect_err(|error| tracing::warn!("{error}")).ok()??;
        self.hide(&secret);
        Some(secret.expose().to_owned())
    }

    /// Every stored secret that is long enough to be told from other text, hidden from here on. A platform
    /// may still have one that the file no longer names.
    pub(crate) fn all_secrets(&self) -> Result<Vec<(String, String)>> {
        let read = |name: String| Some((self.secrets.get(&name).ok()??, name));
        let found = self.secrets.names()?.into_iter().filter_map(read).filter(|(secret, _)| secret.expose().len() >= 6);
        Ok(found
            .inspect(|(secret, _)| self.hide(secret))
            .map(|(secret, name)| (name, secret.expose().into()))
            .collect())
    }

    /// Text from a plugin or a node, made fit to show.
    pub(crate) fn clean(&self, text: &str) -> String {
        lock(&self.voice.redactor).redact(&neutralise(text))
    }

    /// The same for every text in a value.
    pub(crate) fn clean_all(&self, value: &mut Value) {
        map_texts(value, &|text| self.clean(text));
    }

    pub fn emit(&self, event: Event) {
        (self.voice.sink)(&event);
        if !matches!(event, Event::Output { .. } | Event::Trace { .. }) {
            lock(&self.voice.journal).push(event);
        }
    }

    pub(crate) fn take_journal(&self) -> Vec<Event> {
        std::mem::take(&mut lock(&self.voice.journal))
    }

    pub(crate) fn note(&self, message: impl AsRef<str>) {
        self.emit(Event::Note { message: self.clean(message.as_ref()) });
    }

    pub(crate) fn warn(&self, message: impl AsRef<str>, hint: Option<&str>) {
        self.emit(Event::Warning { message: self.clean(message.as_ref()), hint: hint.map(|hint| self.clean(hint)) });
    }

    /// Reports an error that does not stop the command.
    pub(crate) fn tolerate<T>(&self, result: Result<T, Error>) -> Option<T> {
        result.inspect_err(|error| self.warn(&error.message, error.hint.as_deref())).ok()
    }

    pub(crate) fn trace(&self, plugin: &str, message: impl AsRef<str>) {
        self.emit(Event::Trace { plugin: plugin.to_owned(), message: self.clean(message.as_ref()).replace('\n', " ") });
    }

    pub fn waiting(&self, message: impl AsRef<str>) {
        self.emit(Event::Waiting { message: self.clean(message.as_ref()) });
    }

    pub(crate) fn progress(&self, node: &str, phase: Phase, detail: impl AsRef<str>) {
        self.step(node, phase, detail.as_ref(), None);
    }

    pub(crate) fn step(&self, node: &str, phase: Phase, detail: &str, command: Option<&str>) {
        let (detail, command) = (self.clean(detail), command.map(|command| self.clean(command)));
        self.emit(Event::Node { node: node.to_owned(), phase, detail, command });
    }
}
