//! Finding plugins, and calling them in a sandbox.

pub mod catalog;
mod component;
mod engine;
mod fetch;
pub(crate) mod machine;
pub(crate) mod managed;
mod pinning;
pub(crate) mod provider;
mod publish;
mod registry;
pub(crate) mod sandbox;
pub(crate) mod v1;
mod versions;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use raylift_core::manifest::{Manifest, is_name};
use raylift_core::ship::signature::Key;
use raylift_core::text::neutralise;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::component::Component;
pub(crate) use self::engine::Engine;
pub use self::engine::{COMPILE, compile};
pub use self::pinning::{Consent, PluginRequest};
pub use self::publish::Published;
use crate::launcher::lock;
use crate::settings::Settings;
use crate::{Dirs, Error, ErrorKind, Result, files};

pub struct Plugins {
    builtins: &'static [&'static [u8]],
    directory: PathBuf,
    /// With any, one of them must have signed each plugin that is not built in.
    keys: Vec<Key>,
    engine: Arc<Engine>,
    loaded: Mutex<Vec<Arc<Plugin>>>,
}

/// A plugin that is ready to be called.
pub(crate) struct Plugin {
    pub(crate) manifest: Manifest,
    pub(crate) digest: String,
    pub(crate) builtin: bool,
    /// It is not installed, and has all that it requests for as long as this process runs.
    pub(crate) on_trial: bool,
    /// A cluster file or a record has asked for this very version.
    pub(crate) pinned: bool,
    /// Its native code, in the cache.
    pub(crate) compiled: PathBuf,
    exports: v1::Exports,
}

impl Plugin {
    /// Whether its platform starts and scales Ray itself.
    pub(crate) fn is_managed(&self) -> bool {
        self.exports.is_managed()
    }

    pub(crate) fn can_suspend(&self) -> bool {
        self.exports.can_suspend()
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PluginInfo {
    pub name: String,
    pub version: String,
    pub digest: String,
    pub builtin: bool,
    pub aliases: Vec<String>,
    pub description: String,
}

impl Component {
    fn info(&self) -> PluginInfo {
        let Manifest { name, version, aliases, description, .. } = self.manifest.clone();
        let description = neutralise(&description).replace('\n', " ");
        PluginInfo { digest: self.digest(), builtin: self.builtin, name, version, aliases, description }
    }
}

impl Plugins {
    pub(crate) fn new(
        builtins: &'static [&'static [u8]],
        dirs: &Dirs,
        settings: &Settings,
        engine: Arc<Engine>,
    ) -> Self {
        Self {
            builtins,
            keys: settings.signing_keys.clone(),
            directory: dirs.data.join("plugins"),
            engine,
            loaded: Mutex::default(),
        }
    }

    /// Whoever holds it may be compiling.
    fn loaded(&self) -> MutexGuard<'_, Vec<Arc<Plugin>>> {
        self.loaded.try_lock().unwrap_or_else(|_| files::aside(|| lock(&self.loaded)))
    }

    /// Reads each only when it is reached. The built-ins come first, so no file can stand in for one,
    /// and then the file that is named for `wanted`.
    fn all(&self, wanted: &str) -> Result<impl Iterator<Item = Result<Component>> + use<>> {
        let mut paths = files::entries(&self.directory)?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "wasm"));
        paths.sort_by_key(|path| path.file_stem().is_none_or(|stem| stem != wanted));
        let builtins = self.builtins.iter().map(|bytes| Component::builtin(bytes));
        Ok(builtins.chain(paths.into_iter().map(|path| Component::read(&path))))
    }

    /// The plugin with this name or alias. A broken file matters only if it is named for that.
    fn find(&self, name: &str) -> Result<Option<Component>> {
        let found = self.all(name)?.flatten().find(|found| found.answers_to(name));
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

    pub(crate) fn component(&self, plugin: &Plugin) -> Result<Vec<u8>> {
        let found = self.versions(&plugin.manifest.name, Some(&plugin.digest))?.pop();
        Ok(found.ok_or_else(|| fault(&plugin.manifest, "its file has just changed"))?.bytes.into_owned())
    }

    /// Every value that `provider.type` may have.
    pub(crate) fn names(&self) -> Result<Vec<String>> {
        let names = |found: Component| found.manifest.names().map(str::to_owned).collect::<Vec<_>>();
        Ok(self.all("")?.flatten().flat_map(names).collect())
    }

    /// The names of those that export this interface.
    pub(crate) fn exporting(&self, interface: &str) -> Result<Vec<String>> {
        let found = self.all("")?.flatten().filter(|found| found.exports.iter().any(|name| name == interface));
        Ok(found.map(|found| found.manifest.name).collect())
    }

    fn compile(&self, found: &Component) -> Result<Plugin> {
        let (digest, manifest) = (found.digest(), found.manifest.clone());
        let link = |(component, path)| Ok((v1::Exports::link(&component)?, path));
        let (exports, compiled) =
            files::aside(|| self.engine.compile(&found.bytes, &digest, found.builtin).and_then(link))
                .map_err(|error| fault(&manifest, &format!("it cannot be loaded: {error:#}")))?;
        Ok(Plugin { builtin: found.builtin, on_trial: false, pinned: false, manifest, digest, compiled, exports })
    }

    pub(crate) fn load(&self, name: &str) -> Result<Option<Arc<Plugin>>> {
        let mut loaded = self.loaded();
        if let Some(plugin) =
            loaded.iter().find(|plugin| !plugin.pinned && plugin.manifest.names().any(|known| known == name))
        {
            return Ok(Some(plugin.clone()));
        }
        let Some(found) = self.find(name)? else { return Ok(None) };
        self.check_installed(&found)?;
        self.check_signature(&found)?;
        loaded.push(Arc::new(self.compile(&found)?));
        Ok(loaded.last().cloned())
    }
}

pub(crate) fn label(manifest: &Manifest) -> String {
    format!("plugin `{}` {}", manifest.name, manifest.version)
}

/// An error for which the plugin itself is to blame.
pub(crate) fn fault(manifest: &Manifest, problem: &str) -> Error {
    Error::new(ErrorKind::Plugin, problem).context(label(manifest))
}
