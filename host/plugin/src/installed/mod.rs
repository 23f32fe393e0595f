//! The plugins that are built in or installed.

mod versions;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use raylift_core::api::Result;
use raylift_core::manifest::is_name;
use raylift_core::ship::signature::Key;
use raylift_sys::settings::Settings;
use raylift_sys::{Dirs, files, lock};

use crate::component::{Component, PluginInfo, fault};
use crate::details::PluginDetails;
use crate::engine::Engine;
use crate::limiter::PluginLimiter;
use crate::sandbox::{Plugin, Runner};

pub struct Plugins {
    builtins: &'static [&'static [u8]],
    pub(crate) directory: PathBuf,
    /// With any, one of them must have signed each plugin that is not built in.
    keys: Vec<Key>,
    runner: Arc<Runner>,
    loaded: Mutex<Vec<Arc<Plugin>>>,
}

impl Plugins {
    pub fn new(
        builtins: &'static [&'static [u8]],
        dirs: &Dirs,
        settings: &Settings,
        engine: Arc<Engine>,
        limiter: Option<Arc<PluginLimiter>>,
    ) -> Self {
        Self {
            builtins,
            keys: settings.signing_keys.clone(),
            directory: dirs.data.join("plugins"),
            runner: Arc::new(Runner {
                engine,
                limits: settings.limits(),
                limiter,
            }),
            loaded: Mutex::default(),
        }
    }

    /// Whoever holds it may be compiling.
    pub(crate) fn loaded(&self) -> MutexGuard<'_, Vec<Arc<Plugin>>> {
        self.loaded
            .try_lock()
            .unwrap_or_else(|_| files::aside(|| lock(&self.loaded)))
    }

    /// Reads each only when it is reached. The built-ins come first, so no file can stand in for one,
    /// and then the file that is named for `wanted`.
    pub(crate) fn all(
        &self,
        wanted: &str,
    ) -> Result<impl Iterator<Item = Result<Component>> + use<>> {
        let mut paths = files::entries(&self.directory)?;
        paths.retain(|path| {
            path.extension()
                .is_some_and(|extension| extension == "wasm")
        });
        paths.sort_by_key(|path| path.file_stem().is_none_or(|stem| stem != wanted));
        let builtins = self.builtins.iter().map(|bytes| Component::builtin(bytes));
        Ok(builtins.chain(paths.into_iter().map(|path| Component::read(&path))))
    }

    /// The plugin with this name or alias. A broken file matters only if it is named for that.
    pub(crate) fn find(&self, name: &str) -> Result<Option<Component>> {
        let found = self
            .all(name)?
            .flatten()
            .find(|found| found.answers_to(name));
        let own_file = self.directory.join(format!("{name}.wasm"));
        if found.is_none() && is_name(name) && own_file.exists() {
            Component::read(&own_file)?;
        }
        Ok(found)
    }

    /// Each plugin, or why a file is not one.
    pub fn list(&self) -> Result<Vec<Result<PluginInfo>>> {
        Ok(self.all("")?.map(|found| Ok(found?.info())).collect())
    }

    pub fn builtins_except(&self, name: &str) -> Vec<&'static [u8]> {
        let is_other = |bytes: &&'static [u8]| {
            Component::builtin(bytes).is_ok_and(|found| !found.answers_to(name))
        };
        self.builtins.iter().copied().filter(is_other).collect()
    }

    pub fn component(&self, plugin: &PluginDetails) -> Result<Vec<u8>> {
        let found = self
            .versions(&plugin.manifest.name, Some(&plugin.digest))?
            .pop();
        Ok(found
            .ok_or_else(|| fault(&plugin.manifest, "its file has just changed"))?
            .bytes
            .into_owned())
    }

    /// Every value that `provider.type` may have.
    pub fn names(&self) -> Result<Vec<String>> {
        let names = |found: Component| {
            found
                .manifest
                .names()
                .map(str::to_owned)
                .collect::<Vec<_>>()
        };
        Ok(self.all("")?.flatten().flat_map(names).collect())
    }

    /// The names of those that export this interface.
    pub fn exporting(&self, interface: &str) -> Result<Vec<String>> {
        let found = self
            .all("")?
            .flatten()
            .filter(|found| found.exports.iter().any(|name| name == interface));
        Ok(found.map(|found| found.manifest.name).collect())
    }

    pub fn compile(&self, found: &Component) -> Result<Plugin> {
        Plugin::compile(&self.runner, found)
    }

    pub fn load(&self, name: &str) -> Result<Option<Arc<Plugin>>> {
        let mut loaded = self.loaded();
        if let Some(plugin) = loaded
            .iter()
            .find(|plugin| !plugin.pinned && plugin.manifest.names().any(|known| known == name))
        {
            return Ok(Some(plugin.clone()));
        }
        let Some(found) = self.find(name)? else {
            return Ok(None);
        };
        self.check_installed(&found)?;
        self.check_signature(&found)?;
        loaded.push(Arc::new(self.compile(&found)?));
        Ok(loaded.last().cloned())
    }
}
