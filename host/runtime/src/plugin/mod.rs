//! Finding plugins, and calling them in a sandbox.

mod engine;
pub(crate) mod machine;
pub(crate) mod provider;
pub(crate) mod sandbox;
pub(crate) mod v0;

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use raylift_core::hash::sha256_hex;
use raylift_core::manifest::{self, Manifest};
use raylift_core::text::neutralise;
use serde::Serialize;
use wasmparser::{Parser, Payload};

use self::engine::Engine;
use crate::launcher::lock;
use crate::{Dirs, Error, ErrorKind, Result, files};

/// Compiling is not sandboxed, so its input is bounded. A Python plugin takes about 40 MiB.
const MAX_COMPONENT_BYTES: u64 = 128 << 20;

pub struct Plugins {
    builtins: &'static [&'static [u8]],
    directory: PathBuf,
    engine: Engine,
    loaded: Mutex<Vec<Arc<Plugin>>>,
}

/// A plugin that is ready to be called.
pub(crate) struct Plugin {
    pub(crate) manifest: Manifest,
    pub(crate) digest: String,
    pub(crate) builtin: bool,
    /// Its native code, in the cache.
    pub(crate) compiled: PathBuf,
    exports: v0::Exports,
}

impl Plugin {
    pub(crate) fn can_suspend(&self) -> bool {
        self.exports.can_suspend()
    }
}

#[derive(Debug, Serialize)]
pub struct PluginInfo {
    pub name: String,
    pub version: String,
    pub digest: String,
    pub builtin: bool,
    pub aliases: Vec<String>,
    pub description: String,
}

struct Found {
    manifest: Manifest,
    bytes: Cow<'static, [u8]>,
}

impl Found {
    fn read(bytes: Cow<'static, [u8]>) -> Result<Self, String> {
        if !Parser::is_component(&bytes) {
            return Err("it is not a WebAssembly component".into());
        }
        let mut sections = Vec::new();
        for payload in Parser::new(0).parse_all(&bytes) {
            match payload.map_err(|error| format!("it is damaged: {error}"))? {
                Payload::CustomSection(section) if section.name() == manifest::SECTION => sections.push(section.data()),
                _ => {}
            }
        }
        let [section] = sections[..] else {
            return Err(format!("it needs exactly one `{}` section", manifest::SECTION));
        };
        let manifest = Manifest::parse(section).map_err(|problem| format!("in its manifest, {problem}"))?;
        Ok(Self { manifest, bytes })
    }

    fn builtin(&self) -> bool {
        matches!(self.bytes, Cow::Borrowed(_))
    }

    fn digest(&self) -> String {
        format!("sha256:{}", sha256_hex(&self.bytes))
    }
}

impl Plugins {
    pub(crate) fn new(builtins: &'static [&'static [u8]], dirs: &Dirs) -> Self {
        Self { builtins, directory: dirs.data.join("plugins"), engine: Engine::new(dirs), loaded: Mutex::default() }
    }

    /// Reads each only when it is reached. The built-ins come first, so no file can stand in for one.
    fn all(&self) -> Result<impl Iterator<Item = Result<Found>>> {
        let unusable = |name: &str, problem: String| {
            Error::new(ErrorKind::Plugin, format!("cannot use the plugin {name}: {}", neutralise(&problem)))
        };
        let builtins = self.builtins.iter().map(move |bytes| {
            Found::read(Cow::Borrowed(bytes)).map_err(|problem| unusable("built into raylift", problem))
        });
        let paths = files::entries(&self.directory)?
            .into_iter()
            .filter(|path| path.extension().is_some_and(|extension| extension == "wasm"));
        Ok(builtins.chain(paths.map(move |path| {
            let found = match fs_err::metadata(&path)?.len() {
                ..=MAX_COMPONENT_BYTES => Found::read(fs_err::read(&path)?.into()),
                _ => Err(format!("it is larger than the limit of {} MiB", MAX_COMPONENT_BYTES >> 20)),
            };
            found.map_err(|problem| unusable(&format!("`{}`", path.display()), problem))
        })))
    }

    /// Each plugin, or why a file is not one.
    pub fn list(&self) -> Result<Vec<Result<PluginInfo>>> {
        let info = |found: Found| PluginInfo {
            digest: found.digest(),
            builtin: found.builtin(),
            description: neutralise(&found.manifest.description),
            name: found.manifest.name,
            version: found.manifest.version,
            aliases: found.manifest.aliases,
        };
        Ok(self.all()?.map(|found| found.map(info)).collect())
    }

    pub(crate) fn component(&self, plugin: &Plugin) -> Result<Vec<u8>> {
        let found = self.all()?.flatten().find(|found| found.manifest.name == plugin.manifest.name);
        let found = found.filter(|found| found.digest() == plugin.digest);
        Ok(found.ok_or_else(|| fault(&plugin.manifest, "its file has just changed"))?.bytes.into_owned())
    }

    /// Every value that `provider.type` may have.
    pub(crate) fn names(&self) -> Result<Vec<String>> {
        Ok(self
            .all()?
            .flatten()
            .flat_map(|found| found.manifest.names().map(str::to_owned).collect::<Vec<_>>())
            .collect())
    }

    /// The plugin with this name or alias. A broken file matters only if no other has the name.
    pub(crate) fn load(&self, name: &str) -> Result<Option<Arc<Plugin>>> {
        let mut loaded = lock(&self.loaded);
        if let Some(plugin) = loaded.iter().find(|plugin| plugin.manifest.names().any(|known| known == name)) {
            return Ok(Some(plugin.clone()));
        }
        let mut broken = None;
        for found in self.all()? {
            match found {
                Ok(found) if found.manifest.names().any(|known| known == name) => {
                    let digest = found.digest();
                    let link = |(component, path)| Ok((v0::Exports::link(&component)?, path));
                    let (exports, compiled) = (self.engine.compile(&found.bytes, &digest).and_then(link))
                        .map_err(|error| fault(&found.manifest, &format!("it cannot be loaded: {error:#}")))?;
                    loaded.push(Arc::new(Plugin {
                        builtin: found.builtin(),
                        manifest: found.manifest,
                        digest,
                        compiled,
                        exports,
                    }));
                    return Ok(loaded.last().cloned());
                }
                Ok(_) => {}
                Err(error) => broken = Some(error),
            }
        }
        broken.map_or(Ok(None), |error| Err(error.context(format!("no plugin is named `{}`", neutralise(name)))))
    }
}

pub(crate) fn label(manifest: &Manifest) -> String {
    format!("plugin `{}` {}", manifest.name, manifest.version)
}

/// An error for which the plugin itself is to blame.
pub(crate) fn fault(manifest: &Manifest, problem: &str) -> Error {
    Error::new(ErrorKind::Plugin, neutralise(problem)).context(label(manifest))
}
