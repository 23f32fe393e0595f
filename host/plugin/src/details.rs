//! What is known of a plugin without calling it.

use std::path::PathBuf;

use raylift_core::manifest::Manifest;

/// What is known of a plugin that has been loaded.
#[derive(Clone)]
pub struct PluginDetails {
    pub manifest: Manifest,
    pub digest: String,
    pub builtin: bool,
    /// It is not installed, and has all that it requests for as long as this process runs.
    pub on_trial: bool,
    /// A cluster file or a record has asked for this very version.
    pub pinned: bool,
    /// Its native code, in the cache.
    pub compiled: PathBuf,
    /// Its platform starts and scales Ray itself.
    pub is_managed: bool,
    pub can_suspend: bool,
    /// Its `prepare` makes things for one cluster, which it can check and remove.
    pub has_infrastructure: bool,
    pub has_prices: bool,
    /// It can rewrite what its other versions have stored.
    pub can_migrate: bool,
    /// It is managed, and describes streams to its nodes.
    pub has_node_access: bool,
}
