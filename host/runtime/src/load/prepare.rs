//! The plugin's `prepare`, and the config cache that keeps its result.

use std::path::PathBuf;

use futures_util::future::BoxFuture;
use raylift_core::api::{Question, QuestionKind, Result};
use raylift_core::hash::digest;
use raylift_core::manifest::Reach;
use raylift_plugin::Guest;
use raylift_plugin::capabilities::Capabilities;
use raylift_plugin::machine::Prepared;
use raylift_plugin::provider::PluginProvider;
use raylift_remote::ssh::key_pair;
use raylift_sys::files;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::named_files::with_named_files;
use super::{OpenOptions, Purpose, quotes};
use crate::cluster::Cluster;
use crate::confirm::{Confirm, ask};
use crate::location::{Connector, Location};
use crate::spec::{ClusterSpec, InlineCredentials};

/// Part of the key, so an entry of another format is a miss.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct CacheEntry {
    prepared: Prepared,
    /// Of `prepared`. Damage that is still JSON is a miss too.
    digest: String,
}

/// Tells one user's credentials from another's. It goes only into the key, which is a hash.
pub(crate) async fn identity(capabilities: &Capabilities) -> Vec<Option<String>> {
    let mut identity = Vec::new();
    for name in capabilities.grants.credential_names() {
        let Ok(request) = capabilities.grants.credential(name) else {
            continue;
        };
        identity.push(capabilities.credentials.identity(name, request).await.ok());
    }
    identity
}

/// Also gives the cache entry, where the result came from one.
pub(crate) fn prepare<'a>(
    connector: &'a Connector,
    spec: ClusterSpec,
    given: InlineCredentials,
    open: &'a OpenOptions,
) -> BoxFuture<'a, Result<(Location<PluginProvider>, Option<PathBuf>)>> {
    Box::pin(async move {
        let spec = ClusterSpec {
            quotes: None,
            ..spec
        };
        let (mut location, cache_entry) = prepare_or_recall(connector, spec, given, open).await?;
        location.spec.quotes = quotes::find(connector, &location, open).await;
        Ok((location, cache_entry))
    })
}

async fn prepare_or_recall(
    connector: &Connector,
    mut spec: ClusterSpec,
    given: InlineCredentials,
    open: &OpenOptions,
) -> Result<(Location<PluginProvider>, Option<PathBuf>)> {
    let plugin = connector.plugin(&spec)?;
    let capabilities = connector.capabilities(&plugin, &spec, &given)?;
    spec.pins = capabilities.credentials.pins.clone();
    let config = with_named_files(connector, &capabilities, &spec, open.purpose)?;
    let key = digest(&json!([
        FORMAT,
        config,
        plugin.digest,
        identity(&capabilities).await
    ]));
    let path = connector
        .env
        .dirs
        .cache
        .join("configs")
        .join(format!("{key}.json"));

    let entry = std::fs::read(&path)
        .ok()
        .filter(|_| !open.no_config_cache)
        .and_then(|bytes| serde_json::from_slice::<CacheEntry>(&bytes).ok());
    let has_key = |name: &String| key_pair::path(&connector.env, &spec.plugin, name).exists();
    if let Some(entry) = entry.filter(|entry| {
        entry.digest == digest(&json!(entry.prepared))
            && entry.prepared.ssh_key.as_ref().is_none_or(has_key)
    }) {
        tracing::debug!(
            "using the cached result of `prepare` in `{}`",
            path.display()
        );
        let cached = ClusterSpec {
            prepared: Some(entry.prepared),
            ..spec.clone()
        };
        let location = connector.connect(cached, given.clone(), true)?;
        if open.purpose == Purpose::Use || location.provider.is_current().await? {
            return Ok((location, Some(path)));
        }
    }

    let guest = Guest::new(
        &connector.env,
        &connector.reporter,
        &plugin,
        Some(&capabilities),
        &config,
        &Value::Null,
    );
    let provider = PluginProvider::new(guest, spec.config.raylift.boot_timeout());
    let read_only = open.purpose != Purpose::Launch;
    // What a provider starts on this machine ends with the cluster.
    let asks =
        !read_only && open.confirm.is_some() && plugin.manifest.reach_of(true) != Reach::Local;
    let mut outcome = provider.prepare(read_only || asks).await;
    if let Some(needed) = outcome
        .as_ref()
        .ok()
        .filter(|found| asks && (found.volatile || !found.changes.is_empty()))
    {
        needed
            .changes
            .iter()
            .for_each(|change| connector.reporter.note(format!("would prepare: {change}")));
        // It comes before the plan, which depends on the result.
        let question = Question::new(
            QuestionKind::Prepare,
            "Make these changes, which outlast the cluster?",
            needed.changes.clone(),
        );
        ask(
            open.confirm.as_ref().filter(|_| !needed.changes.is_empty()),
            question,
        )
        .await?;
        outcome = provider.prepare(false).await;
    }
    let prepared = match outcome {
        Ok(prepared) => prepared,
        // A cluster whose subnet or key has since been deleted must still be removable.
        Err(error) => {
            let record = connector
                .store
                .record(spec.config.cluster_name.as_str())
                .ok()
                .flatten()
                .filter(|record| record.spec.plugin == spec.plugin);
            spec.prepared = record
                .and_then(|record| record.spec.prepared)
                .filter(|_| open.purpose == Purpose::Use);
            return if spec.prepared.is_some() {
                Ok((connector.connect(spec, given, true)?, None))
            } else {
                Err(error)
            };
        }
    };
    for change in prepared
        .changes
        .iter()
        .filter(|_| open.purpose != Purpose::Use)
    {
        connector.reporter.note(format!(
            "{}: {change}",
            if read_only {
                "would prepare"
            } else {
                "prepared"
            }
        ));
    }
    // A read-only result that leaves changes undone must not spare a later `up` from making them.
    let complete = !prepared.volatile
        && prepared.launch_error().is_none()
        && (!read_only || prepared.changes.is_empty());
    let entry = json!(CacheEntry {
        digest: digest(&json!(prepared)),
        prepared: prepared.clone()
    })
    .to_string();
    spec.prepared = Some(prepared);
    let location = connector.connect(spec, given, true)?;
    if complete && connector.reporter.clean(&entry) == entry {
        files::write_cache(&path, entry.as_bytes());
    }
    Ok((location, None))
}

/// For a provider that has contradicted `prepare`. None where its result cannot have gone stale.
pub(crate) async fn prepare_again<P: From<PluginProvider>>(
    cluster: &Cluster<P>,
    purpose: Purpose,
    confirm: Option<Confirm>,
) -> Result<Option<Cluster<P>>> {
    if let Some(entry) = &cluster.opened.cache_entry {
        cluster
            .reporter
            .note("the provider contradicts the config cache, so the cluster is prepared again");
        files::optional(fs_err::remove_file(entry))?;
    } else if !cluster.location.spec.is_volatile() && !cluster.location.plugin.has_infrastructure {
        return Ok(None);
    }
    let open = OpenOptions {
        purpose,
        confirm,
        no_config_cache: true,
        ..OpenOptions::default()
    };
    let (location, _) = prepare(
        &cluster.connector,
        cluster.location.spec.clone(),
        cluster.location.given.clone(),
        &open,
    )
    .await?;
    Ok(Some(cluster.at(location.convert())))
}
