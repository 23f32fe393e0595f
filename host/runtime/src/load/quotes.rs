//! The prices that a plugin looks up, and their cache.

use std::time::Duration;

use raylift_core::cost::Quotes;
use raylift_core::hash::digest;
use raylift_plugin::provider::PluginProvider;
use raylift_sys::{files, unix_time};
use serde_json::json;
use tokio::time::timeout;

use super::{OpenOptions, Purpose};
use crate::location::{Connector, Location};

const FRESH_FOR_S: u64 = 6 * 3600;
/// A login that may not read prices must not slow every launch down.
const TROUBLE_FRESH_FOR_S: u64 = 600;
const TIMEOUT: Duration = Duration::from_secs(45);

async fn look_up(location: &Location<PluginProvider>, key: String) -> Quotes {
    let found = match timeout(TIMEOUT, location.provider.prices()).await {
        Ok(found) => found.map_err(|error| error.message.clone()),
        Err(_) => Err(format!("no answer within {} s", TIMEOUT.as_secs())),
    };
    let failed = |why| Quotes {
        trouble: Some(why),
        ..Quotes::default()
    };
    Quotes {
        key,
        time: unix_time(),
        ..found.unwrap_or_else(failed)
    }
}

async fn cached_or_new(
    connector: &Connector,
    location: &Location<PluginProvider>,
    key: String,
    open: &OpenOptions,
) -> Quotes {
    let path = connector.env.dirs.cache.join(format!("prices/{key}.json"));
    let failure = path.with_extension("failed");
    let read = |path| serde_json::from_slice::<Quotes>(&std::fs::read(path).ok()?).ok();
    let is_fresh = |quotes: &Option<Quotes>, seconds| {
        let age = |quotes: &Quotes| unix_time().saturating_sub(quotes.time);
        !open.no_config_cache && quotes.as_ref().is_some_and(|it| age(it) < seconds)
    };
    let (whole, partial) = (read(&path), read(&failure));
    if open.purpose == Purpose::Use
        || is_fresh(&whole, FRESH_FOR_S)
        || is_fresh(&partial, TROUBLE_FRESH_FOR_S)
    {
        return whole.or(partial).unwrap_or_default();
    }
    let new = look_up(location, key).await;
    let is_whole = new.trouble.is_none();
    let file = if is_whole { &path } else { &failure };
    files::write_cache(file, json!(new).to_string().as_bytes());
    // Old prices, shown with their date, are better than none.
    whole.filter(|_| !is_whole).unwrap_or(new)
}

/// A running cluster keeps the prices of its launch, so that its autoscaler and every command use the same.
pub(super) async fn find(
    connector: &Connector,
    location: &Location<PluginProvider>,
    open: &OpenOptions,
) -> Option<Quotes> {
    let (plugin, config) = (&location.plugin, &location.config);
    let is_tenant = connector.env.tenant().is_some();
    // A tenant's own plugin could name any price, and so get around a limit.
    let asks = plugin.has_prices && (plugin.builtin || !is_tenant);
    if !asks && !is_tenant {
        return None;
    }
    let record = connector.store.record(config.cluster_name.as_str());
    let launched = record.ok().flatten().filter(|record| !record.removed);
    let launched = launched.map(|record| record.spec.quotes);
    if is_tenant && launched == Some(None) {
        return None;
    }
    if !asks || (!is_tenant && location.prices(&connector.env).unpriced(config).is_empty()) {
        return Some(Quotes::default());
    }
    let types = config.available_node_types.iter();
    let types: Vec<_> = types
        .map(|(name, of_type)| json!([name, of_type.node_config, of_type.zones]))
        .collect();
    let key = digest(&json!([
        plugin.manifest.name,
        location.spec.location,
        types
    ]));
    match launched.flatten() {
        Some(quotes) if quotes.key == key && quotes.trouble.is_none() => Some(quotes),
        _ => Some(cached_or_new(connector, location, key, open).await),
    }
}
