//! The deadline of each node that is waited for.

use std::collections::{HashMap, HashSet};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Options;
use raylift_core::plan::Awaiting;
use raylift_plugin::machine::Verdict;
use tokio::time::Instant;

use crate::cluster::Cluster;

#[derive(Default)]
pub(crate) struct Waits(HashMap<String, (Awaiting, Instant, String)>);

impl Waits {
    pub(crate) fn retain(&mut self, keys: &HashSet<String>) {
        self.0.retain(|key, _| keys.contains(key));
    }

    /// Fails once the wait is too long. Until then it returns whether the reason is news.
    pub(crate) fn check(
        &mut self,
        key: &str,
        what: Awaiting,
        reason: &str,
        options: &Options,
    ) -> Result<bool> {
        let wait = self
            .0
            .entry(key.to_owned())
            .or_insert_with(|| (what, Instant::now(), String::new()));
        if wait.0 != what {
            *wait = (what, Instant::now(), String::new());
        }
        let (limit, hint) = match what {
            Awaiting::Queue => (None, ""),
            Awaiting::Machine | Awaiting::Removal => (
                Some(options.boot_timeout()),
                "if it is only slow, raise `raylift.boot_timeout_s`",
            ),
            Awaiting::Ray => (
                Some(options.join_timeout()),
                "check the start commands, and that the workers can reach the head; `raylift logs` has their output",
            ),
        };
        match limit.filter(|limit| wait.1.elapsed() > *limit) {
            Some(limit) => Err(Error::new(
                ErrorKind::Timeout,
                format!("gave up after {} s: {reason}", limit.as_secs()),
            )
            .hint(hint)),
            None => Ok(std::mem::replace(&mut wait.2, reason.to_owned()) != reason),
        }
    }
}

/// Adds what the provider's own checks find wrong, such as a firewall rule that is missing.
pub(super) async fn with_likely_causes(cluster: &Cluster, error: Error) -> Error {
    let checks = cluster.location.provider.checks().await;
    let causes = (checks.into_iter().flatten())
        .filter(|check| check.verdict != Verdict::Ok && check.subject.contains("SSH"))
        .map(|check| {
            let fix = check
                .hint
                .map(|hint| format!("; {hint}"))
                .unwrap_or_default();
            format!("a likely cause is that {}{fix}", check.message)
        });
    let hints: Vec<_> = causes.chain(error.hint.clone()).collect();
    if hints.is_empty() {
        error
    } else {
        error.hint(hints.join("\n"))
    }
}
