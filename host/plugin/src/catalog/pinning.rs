//! The plugin that a cluster file asks for, and its pin in `raylift.lock`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::shell::quote;
use raylift_core::ship::{LOCK_FILE, Pin, PluginLock, Wanted};
use raylift_sys::files;

use super::{Candidate, Catalog, Inspection};
use crate::component::Component;
use crate::sandbox::Plugin;

/// Asks the user whether to install it, and returns whether it gets the permissions that it requests.
pub type Consent = Arc<dyn Fn(&Candidate) -> Result<bool> + Send + Sync>;

/// One cluster file's wish for a plugin.
pub struct PluginRequest {
    pub wanted: Wanted,
    /// None for a config that is in no file, and so has no lock.
    pub file: Option<PathBuf>,
    /// Fail where the lock has no pin for it.
    pub locked: bool,
    /// Take the newest version that will do, in place of the pin.
    pub renew: bool,
}

fn read_lock(path: &Path) -> Result<PluginLock> {
    let Some(bytes) = files::optional(fs_err::read(path))? else {
        return Ok(PluginLock::default());
    };
    PluginLock::parse(&bytes).map_err(|problem| {
        Error::new(
            ErrorKind::InvalidConfig,
            format!("in `{}`, {problem}", path.display()),
        )
        .hint("restore it from version control")
    })
}

impl PluginRequest {
    pub fn new(wanted: Wanted, file: Option<PathBuf>, locked: bool) -> Self {
        Self {
            wanted,
            file,
            locked,
            renew: false,
        }
    }

    fn name(&self) -> &str {
        self.wanted.name.as_deref().unwrap_or_default()
    }

    fn lock_path(&self) -> Option<PathBuf> {
        self.file
            .as_ref()
            .map(|file| file.with_file_name(LOCK_FILE))
    }

    fn install_hint(&self) -> String {
        match &self.file {
            Some(file) => format!(
                "run `raylift plugin install {}`",
                quote(&file.display().to_string())
            ),
            None => "install it with `raylift plugin install`".into(),
        }
    }

    fn pin(&self) -> Result<Option<Pin>> {
        let lock = self
            .lock_path()
            .map(|path| read_lock(&path))
            .transpose()?
            .unwrap_or_default();
        let pin = lock.find(&self.wanted).filter(|_| !self.renew).cloned();
        if pin.is_none() && self.locked {
            let message = format!(
                "`{LOCK_FILE}` has no pin for `{}` {}, which `--locked` needs",
                self.name(),
                self.wanted.version
            );
            return Err(Error::new(ErrorKind::InvalidConfig, message)
                .hint(self.install_hint() + ", and commit the lock"));
        }
        Ok(pin)
    }
}

impl Catalog {
    fn directory_of(&self, request: &PluginRequest) -> Result<PathBuf> {
        let beside = request.file.as_ref().and_then(|file| file.parent());
        Ok(beside.unwrap_or(&self.env.local()?.working_dir).to_owned())
    }

    /// Without a pin, only what came from the file's own source: another file may have installed other bytes under the name.
    fn installed_for(
        &self,
        request: &PluginRequest,
        pin: Option<&Pin>,
    ) -> Result<Option<Component>> {
        if self
            .plugins
            .find(request.name())
            .is_ok_and(|found| found.is_some_and(|found| found.builtin))
        {
            let message = format!(
                "`{}` is built into raylift, so it has no source or version to choose",
                request.name()
            );
            return Err(
                Error::new(ErrorKind::InvalidConfig, message).hint("remove `raylift.plugin`")
            );
        }
        let mut versions = self
            .plugins
            .versions(request.name(), pin.map(|pin| &*pin.digest))?;
        let source = self
            .directory_of(request)
            .and_then(|directory| self.source_of(&request.wanted, &directory))
            .ok();
        // A tenant has no directory, and so no source: its plugins are all its admins' own uploads.
        if let Some(source) = source.filter(|_| pin.is_none()) {
            versions.retain(|found| self.plugins.source_of(found) == Some(source.to_string()));
        }
        // Of two of one version the last is taken, and a key may have been retired.
        versions.sort_by_key(|found| self.plugins.check_signature(found).is_ok());
        Ok(request
            .wanted
            .version
            .best(versions, |found| found.manifest.version.clone())
            .filter(|_| !request.renew))
    }

    async fn install_for(
        &self,
        request: &PluginRequest,
        pin: Option<&Pin>,
        consent: &Consent,
    ) -> Result<Component> {
        let digest = pin.map(|pin| &*pin.digest);
        let mut candidate = self
            .fetch_plugin(&request.wanted, &self.directory_of(request)?, digest)
            .await
            .map_err(|error| match pin {
                Some(pin) if matches!(error.kind, ErrorKind::Plugin | ErrorKind::NotFound) => {
                    error.context(format!("`{LOCK_FILE}` pins `{}` {}", pin.name, pin.version))
                }
                _ => error,
            })?;
        let is_known = !self
            .plugins
            .versions(request.name(), Some(&candidate.inspection.info.digest))?
            .is_empty();
        if is_known {
            self.plugins
                .keep_version(&candidate.component, candidate.inspection.source.as_deref())?;
        } else {
            candidate.offer.beside = candidate.replaces.is_some();
            self.install_plugin(&candidate, consent(&candidate)?, &[])?;
        }
        Ok(candidate.component)
    }

    fn write_pin(&self, request: &PluginRequest, found: &Component) -> Result<()> {
        let Some(path) = request.lock_path() else {
            return Ok(());
        };
        let (mut lock, pin) = (
            read_lock(&path)?,
            Pin::new(&request.wanted, &found.manifest.version, &found.digest()),
        );
        if lock.find(&request.wanted) != Some(&pin) {
            lock.set(&request.wanted, pin);
            files::write_shared(&path, lock.to_text().as_bytes())?;
            self.reporter.note(format!(
                "pinned `{}` {} in `{}`",
                request.name(),
                found.manifest.version,
                path.display()
            ));
        }
        Ok(())
    }

    /// Nothing is fetched where it is installed, or where there is nobody to ask.
    async fn settle(
        &self,
        request: &PluginRequest,
        consent: Option<&Consent>,
        to_pin: bool,
    ) -> Result<Component> {
        let pin = request.pin()?;
        let found = match (self.installed_for(request, pin.as_ref())?, consent) {
            (Some(found), _) => found,
            (None, Some(consent)) => self.install_for(request, pin.as_ref(), consent).await?,
            (None, None) => {
                let version = match pin {
                    Some(pin) => format!(" {} ({})", pin.version, &pin.digest[..19]),
                    None => format!(" {}", request.wanted.version)
                        .trim_end_matches(" *")
                        .to_owned(),
                };
                let (from, hint) = match self.env.tenant().is_some() {
                    true => (
                        "",
                        "a tenant's admin uploads it, with `raylift plugin install SOURCE`".into(),
                    ),
                    false => (" from its source", request.install_hint()),
                };
                let message = format!(
                    "the cluster file needs the plugin `{}`{version}, which is not installed{from}",
                    request.name()
                );
                return Err(Error::new(ErrorKind::Usage, message).hint(hint));
            }
        };
        self.plugins.check_signature(&found)?;
        if to_pin {
            self.write_pin(request, &found)?;
        }
        Ok(found)
    }

    /// Installs and pins what a cluster file asks for.
    pub async fn install_requested(
        &self,
        request: &PluginRequest,
        consent: &Consent,
    ) -> Result<Inspection> {
        self.inspect_component(&self.settle(request, Some(consent), true).await?)
    }

    pub async fn load_requested(
        &self,
        request: &PluginRequest,
        consent: Option<&Consent>,
        to_pin: bool,
    ) -> Result<Arc<Plugin>> {
        match self.plugins.loaded_version(request.name(), None) {
            Some(on_trial) => Ok(on_trial),
            None => self
                .plugins
                .load_pinned(&self.settle(request, consent, to_pin).await?),
        }
    }
}
