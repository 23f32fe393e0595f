//! Every version that the user has installed, by digest: `plugins/NAME/HEX.wasm`, with its source in
//! `HEX.source`. `plugins/NAME.wasm` is the one for cluster files that ask for no version.

use std::path::PathBuf;
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::is_name;
use raylift_core::ship::is_digest;
use raylift_core::ship::signature::Key;
use raylift_core::text::quoted;
use raylift_sys::files;

use super::Plugins;
use crate::component::{Component, fault, label};
use crate::sandbox::Plugin;

/// For the earlier versions of one plugin on a server. The largest plugin fits.
const TENANTS_OLD_BYTES: u64 = 128 << 20;

impl Plugins {
    fn version_path(&self, found: &Component) -> PathBuf {
        self.directory
            .join(&found.manifest.name)
            .join(found.digest().trim_start_matches("sha256:"))
            .with_extension("wasm")
    }

    pub(crate) fn keep_version(&self, found: &Component, source: Option<&str>) -> Result<()> {
        let path = self.version_path(found);
        source.map_or(Ok(()), |source| {
            files::write_private(&path.with_extension("source"), source.as_bytes())
        })?;
        Ok(files::write_private(&path, &found.bytes)?)
    }

    pub(crate) fn source_of(&self, found: &Component) -> Option<String> {
        self.source_of_version(&found.manifest.name, &found.digest())
    }

    /// Where a removed version is kept while a cluster on record needs it. Nothing is loaded from there.
    pub fn removed_path(&self, digest: &str) -> PathBuf {
        let name = format!("{}.wasm", digest.trim_start_matches("sha256:"));
        self.directory.join(".removed").join(name)
    }

    /// Keeps the versions of this plugin that are `in_use`, and drops all that no longer are.
    pub(crate) fn set_aside(&self, name: &str, in_use: &[String]) -> Result<()> {
        let wanted: Vec<_> = in_use
            .iter()
            .map(|digest| self.removed_path(digest))
            .collect();
        for found in self
            .versions(name, None)?
            .iter()
            .filter(|found| in_use.contains(&found.digest()))
        {
            files::write_private(&self.removed_path(&found.digest()), &found.bytes)?;
        }
        let kept = files::entries(&self.directory.join(".removed"))?;
        Ok(kept
            .iter()
            .filter(|path| !wanted.contains(path))
            .try_for_each(fs_err::remove_file)?)
    }

    /// Where it was installed from.
    pub fn source_of_version(&self, name: &str, digest: &str) -> Option<String> {
        let path = self
            .directory
            .join(name)
            .join(digest.trim_start_matches("sha256:"));
        std::fs::read_to_string(path.with_extension("source")).ok()
    }

    /// Those of a name or an alias, with only this digest where one is given. One that has changed is left out.
    pub(crate) fn versions(&self, name: &str, digest: Option<&str>) -> Result<Vec<Component>> {
        let usual = self
            .find(name)
            .ok()
            .flatten()
            .filter(|found| !found.builtin);
        let name = usual.as_ref().map_or(name, |found| &found.manifest.name);
        if !is_name(name) || digest.is_some_and(|digest| !is_digest(digest)) {
            return Ok(Vec::new());
        }
        let mut paths = files::entries(&self.directory.join(name))?;
        paths.retain(|path| {
            path.extension()
                .is_some_and(|extension| extension == "wasm")
                && digest.is_none_or(|digest| {
                    path.with_extension("")
                        .ends_with(digest.trim_start_matches("sha256:"))
                })
        });
        let kept = paths.iter().filter_map(|path| {
            Component::read(path)
                .ok()
                .filter(|found| self.version_path(found) == *path)
        });
        let usual = usual.filter(|found| {
            digest.map_or_else(
                || self.is_as_installed(found),
                |digest| digest == found.digest(),
            )
        });
        Ok(kept.chain(usual).collect())
    }

    /// A file that was only copied into the directory has no record to differ from.
    fn is_as_installed(&self, found: &Component) -> bool {
        found.builtin
            || !self.directory.join(&found.manifest.name).exists()
            || self.version_path(found).exists()
    }

    pub(crate) fn check_installed(&self, found: &Component) -> Result<()> {
        match self.is_as_installed(found) {
            true => Ok(()),
            false => Err(fault(
                &found.manifest,
                "its file has changed since it was installed",
            )
            .hint("install it again, with `raylift plugin install --replace`")),
        }
    }

    /// The key of the settings that has signed it. It fails where they require one and none has.
    pub(crate) fn check_signature(&self, found: &Component) -> Result<Option<&Key>> {
        let signer = self.keys.iter().find(|key| found.signers.contains(key));
        if signer.is_some() || found.builtin || self.keys.is_empty() {
            return Ok(signer);
        }
        let has = match found.signers.as_slice() {
            [] => "it is not signed".to_owned(),
            signers => format!(
                "it is signed only by {}",
                quoted(signers.iter().map(Key::fingerprint))
            ),
        };
        let message = format!(
            "{has}, and the settings require one of {}",
            quoted(self.keys.iter().map(Key::fingerprint))
        );
        Err(Error::new(ErrorKind::Denied, message)
            .context(label(&found.manifest))
            .hint("once its publisher has signed it with such a key, `raylift plugin update` gets that file"))
    }

    /// One that is being tried stands for every version of its name.
    pub(crate) fn loaded_version(&self, name: &str, digest: Option<&str>) -> Option<Arc<Plugin>> {
        let fits = |plugin: &&Arc<Plugin>| {
            plugin.manifest.names().any(|known| known == name)
                && (plugin.on_trial || Some(&*plugin.digest) == digest)
        };
        self.loaded().iter().find(fits).cloned()
    }

    pub(crate) fn load_pinned(&self, found: &Component) -> Result<Arc<Plugin>> {
        if let Some(plugin) = self.loaded_version(&found.manifest.name, Some(&found.digest())) {
            return Ok(plugin);
        }
        self.check_signature(found)?;
        let mut plugin = self.compile(found)?;
        plugin.details.pinned = true;
        let plugin = Arc::new(plugin);
        self.loaded().push(plugin.clone());
        Ok(plugin)
    }

    /// Where that version is gone, another can still remove the cluster. A head has only one.
    pub fn load_version(&self, name: &str, digest: Option<&str>) -> Result<Option<Arc<Plugin>>> {
        if let Some(plugin) = self.loaded_version(name, digest) {
            return Ok(Some(plugin));
        }
        match digest
            .map(|digest| self.versions(name, Some(digest)))
            .transpose()?
            .unwrap_or_default()
            .first()
        {
            Some(found) => {
                let usable = || {
                    self.versions(name, None).ok()?.into_iter().find(|other| {
                        other.has_code_of(found) && self.check_signature(other).is_ok()
                    })
                };
                self.load_pinned(
                    self.check_signature(found)
                        .err()
                        .and_then(|_| usable())
                        .as_ref()
                        .unwrap_or(found),
                )
                .map(Some)
            }
            None => self.load(name),
        }
    }
}

impl Plugins {
    /// Those with a digest in `pinned` stay, since clusters were launched with them.
    pub(crate) fn drop_old_versions(&self, name: &str, pinned: &[String]) -> Result<()> {
        let mut paths = files::entries(&self.directory.join(name))?;
        paths.retain(|path| {
            !pinned.contains(&format!(
                "sha256:{}",
                path.file_stem().unwrap_or_default().display()
            ))
        });
        files::keep_newest(paths, TENANTS_OLD_BYTES);
        Ok(())
    }
}
