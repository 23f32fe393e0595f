//! Calling a plugin, with a fresh instance for each call.

pub(crate) mod call;
pub(crate) mod imports;
mod v1;

use std::sync::Arc;

use raylift_core::api::Result;
use raylift_sys::files;
use raylift_sys::settings::PluginLimits;

pub use self::v1::Guest;
use crate::component::{Component, fault};
use crate::details::PluginDetails;
use crate::engine::Engine;
use crate::limiter::PluginLimiter;

/// What the calls of one user's or tenant's plugins share.
pub struct Runner {
    pub engine: Arc<Engine>,
    pub limits: PluginLimits,
    /// Only a tenant has one.
    pub limiter: Option<Arc<PluginLimiter>>,
}

/// A plugin that is ready to be called.
pub struct Plugin {
    pub details: PluginDetails,
    runner: Arc<Runner>,
    exports: v1::Exports,
}

impl std::ops::Deref for Plugin {
    type Target = PluginDetails;

    fn deref(&self) -> &PluginDetails {
        &self.details
    }
}

impl Plugin {
    pub fn compile(runner: &Arc<Runner>, found: &Component) -> Result<Self> {
        let (digest, manifest) = (found.digest(), found.manifest.clone());
        let link = |(component, path)| Ok((v1::Exports::link(&component)?, path));
        let compiled = files::aside(|| {
            runner
                .engine
                .compile(&found.bytes, &digest, found.builtin)
                .and_then(link)
        });
        let (exports, compiled) = compiled
            .map_err(|error| fault(&manifest, &format!("it cannot be loaded: {error:#}")))?;
        let details = PluginDetails {
            manifest,
            digest,
            compiled,
            builtin: found.builtin,
            on_trial: false,
            pinned: false,
            is_managed: exports.is_managed(),
            can_suspend: exports.can_suspend(),
            has_infrastructure: exports.has_infrastructure(),
            has_prices: exports.has_prices(),
            can_migrate: exports.can_migrate(),
            has_node_access: exports.has_node_access(),
        };
        Ok(Self {
            details,
            runner: runner.clone(),
            exports,
        })
    }
}
