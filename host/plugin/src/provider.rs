//! A plugin's calls carried through to their end. Waiting, retries and deadlines are here, and not
//! in any plugin.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::cost::Quotes;
use raylift_core::tags::Tags;
use raylift_sys::Reporter;
use raylift_sys::backoff::{MAX_RETRIES, Retries};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::component::label;
use crate::machine::{CallProgress, Check, Discovered, Machine, Machines, Prepared, Unit};
use crate::managed::{Change, Imported, NodeList, Observation, ObservePurpose};
use crate::sandbox::Guest;

const MAX_PAGES: usize = 1000;

#[derive(Clone)]
pub struct Provider<C> {
    pub guest: C,
    pub reporter: Reporter,
    /// How errors name the plugin.
    pub label: String,
    /// How long a call may stay pending.
    pub time_limit: Duration,
}

pub type MachineProvider = Provider<Arc<dyn Machines>>;
/// It has every call of the plugin, those for a managed platform too.
pub type PluginProvider = Provider<Arc<Guest>>;

impl<C: std::ops::Deref<Target: Machines>> Provider<C> {
    async fn finish<T, F: Future<Output = Result<CallProgress<T>>>>(
        &self,
        retries: u32,
        call: impl Fn(Option<String>) -> F,
    ) -> Result<T> {
        let mut deadline = Instant::now() + self.time_limit;
        let (mut resume, mut shown, mut tries) = (None, String::new(), Retries::new(retries));
        loop {
            match call(resume.clone()).await {
                Ok(CallProgress::Done(value)) => return Ok(value),
                Ok(CallProgress::Pending {
                    message,
                    wait,
                    state,
                    queued,
                }) => {
                    if queued {
                        deadline = Instant::now() + self.time_limit;
                    } else if Instant::now() > deadline {
                        return Err(Error::new(
                            ErrorKind::Timeout,
                            format!("gave up after {} s: {message}", self.time_limit.as_secs()),
                        )
                        .context(&self.label)
                        .hint("run the command again, or raise `raylift.boot_timeout_s`"));
                    }
                    if message != shown {
                        self.reporter.waiting(&message);
                    }
                    (resume, shown, tries) = (Some(state), message, Retries::new(retries));
                    sleep(wait).await;
                }
                Err(error) if tries.allow(&error).await => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub async fn prepare(&self, read_only: bool) -> Result<Prepared> {
        self.finish(MAX_RETRIES, |resume| self.guest.prepare(read_only, resume))
            .await
    }

    /// Someone who only asks for the status should soon hear that it is unknown.
    pub async fn list(&self, head_only: bool, persist: bool) -> Result<Vec<Machine>> {
        self.finish(if persist { MAX_RETRIES } else { 4 }, |_| async {
            self.guest.list(head_only).await.map(CallProgress::Done)
        })
        .await
    }

    /// None for a plugin that cannot find clusters.
    pub async fn discover(&self, provider: &Value) -> Result<Option<Vec<Discovered>>> {
        let (mut all, mut cursor) = (Vec::new(), None);
        for _ in 0..MAX_PAGES {
            let page = self
                .finish(4, |_| async {
                    self.guest
                        .discover(provider, cursor.clone())
                        .await
                        .map(CallProgress::Done)
                })
                .await?;
            let Some((found, next)) = page else {
                return Ok(None);
            };
            all.extend(found);
            cursor = next;
            if cursor.is_none() {
                return Ok(Some(all));
            }
        }
        Err(Error::new(ErrorKind::Plugin, "its list of clusters does not end").context(&self.label))
    }

    /// One result for each unit. Only those whose error can be retried are sent again.
    pub async fn create(&self, units: &[Unit]) -> Vec<Result<String>> {
        let mut results: Vec<_> = units
            .iter()
            .map(|_| Err(Error::new(ErrorKind::Transient, "not sent")))
            .collect();
        let mut tries = Retries::new(MAX_RETRIES);
        loop {
            let open: Vec<_> = (0..units.len())
                .filter(|at| results[*at].as_ref().is_err_and(Error::is_retryable))
                .collect();
            let batch: Vec<_> = open.iter().map(|at| units[*at].clone()).collect();
            match self
                .finish(MAX_RETRIES, |resume| self.guest.create(&batch, resume))
                .await
            {
                Ok(answers) => open
                    .into_iter()
                    .zip(answers)
                    .for_each(|(at, answer)| results[at] = answer),
                Err(error) => {
                    open.into_iter()
                        .for_each(|at| results[at] = Err(error.clone()));
                    return results;
                }
            }
            let passing = results
                .iter()
                .filter_map(|result| result.as_ref().err())
                .filter(|error| error.is_retryable());
            match passing.max_by_key(|error| error.retry_after_ms).cloned() {
                Some(error) if tries.allow(&error).await => {}
                _ => return results,
            }
        }
    }

    pub async fn set_tags(&self, id: &str, tags: &Tags) -> Result<()> {
        self.finish(MAX_RETRIES, |resume| self.guest.set_tags(id, tags, resume))
            .await
    }

    pub async fn power(&self, on: bool, ids: &[String]) -> Result<()> {
        self.finish(MAX_RETRIES, |resume| self.guest.power(on, ids, resume))
            .await
    }

    pub async fn terminate(&self, ids: &[String]) -> Result<()> {
        self.finish(MAX_RETRIES, |resume| self.guest.terminate(ids, resume))
            .await
    }

    pub async fn is_current(&self) -> Result<bool> {
        self.finish(MAX_RETRIES, |_| async {
            self.guest.is_current().await.map(CallProgress::Done)
        })
        .await
    }

    pub async fn clean_up(&self) -> Result<Vec<String>> {
        self.finish(MAX_RETRIES, |resume| self.guest.clean_up(resume))
            .await
    }

    pub async fn checks(&self) -> Result<Vec<Check>> {
        self.finish(4, |_| async {
            self.guest.checks().await.map(CallProgress::Done)
        })
        .await
    }
}

impl From<PluginProvider> for MachineProvider {
    fn from(
        Provider {
            guest,
            reporter,
            label,
            time_limit,
        }: PluginProvider,
    ) -> Self {
        Self {
            guest,
            reporter,
            label,
            time_limit,
        }
    }
}

impl PluginProvider {
    pub fn new(guest: Guest, time_limit: Duration) -> Self {
        let (reporter, label) = (guest.reporter.clone(), label(&guest.plugin.manifest));
        Self {
            guest: Arc::new(guest),
            reporter,
            label,
            time_limit,
        }
    }

    /// For a cluster that has just been seen. The server may have restarted since, unnoticed.
    pub async fn observe_again(&self) -> Result<Observation> {
        let mut tries = Retries::doubting(MAX_RETRIES);
        loop {
            match self.guest.observe(ObservePurpose::Status).await {
                Err(error) if tries.allow(&error).await => {}
                seen => return seen,
            }
        }
    }

    /// Without `persist`, a platform that does not answer is soon given up on.
    pub async fn observe(&self, purpose: ObservePurpose, persist: bool) -> Result<Observation> {
        let retries = if persist { MAX_RETRIES } else { 4 };
        self.finish(retries, |_| async {
            self.guest.observe(purpose).await.map(CallProgress::Done)
        })
        .await
    }

    pub async fn list_nodes(&self) -> Result<NodeList> {
        self.finish(4, |_| async {
            self.guest.list_nodes().await.map(CallProgress::Done)
        })
        .await
    }

    /// With no retry, since the cluster must first be observed again.
    pub async fn apply(
        &self,
        seen: &Observation,
        changes: &[Change],
        tags: &Tags,
        key: &str,
    ) -> Result<()> {
        self.apply_while(seen, changes, tags, key, || async { Ok(()) })
            .await
    }

    /// `still_allowed` is asked after each wait in a queue or for a build, which may have been long.
    pub async fn apply_while<F: Future<Output = Result<()>>>(
        &self,
        seen: &Observation,
        changes: &[Change],
        tags: &Tags,
        key: &str,
        still_allowed: impl Fn() -> F,
    ) -> Result<()> {
        let has_queued = AtomicBool::new(false);
        let call = |resume| async {
            if has_queued.load(Ordering::Relaxed) {
                still_allowed().await?;
            }
            let progress = self.guest.apply(seen, changes, tags, key, resume).await?;
            has_queued.store(
                matches!(progress, CallProgress::Pending { queued: true, .. }),
                Ordering::Relaxed,
            );
            Ok(progress)
        };
        self.finish(0, call).await
    }

    /// With few retries, since a launch is waiting.
    pub async fn prices(&self) -> Result<Quotes> {
        self.finish(2, |resume| self.guest.prices(resume)).await
    }

    pub async fn delete(&self) -> Result<()> {
        self.finish(MAX_RETRIES, |resume| self.guest.delete(resume))
            .await
    }

    pub async fn import(&self, name: &str, provider: &Value) -> Result<Imported> {
        self.finish(4, |_| async {
            self.guest
                .import_cluster(name, provider)
                .await
                .map(CallProgress::Done)
        })
        .await
    }
}
