//! From a file or a name to a [`Cluster`].

use std::path::Path;

use raylift_core::config::Overrides;
use raylift_core::text::quoted;

use super::load::CheckedFile;
use super::site::{InlineCredentials, Location, plugin_of};
use super::{Cluster, ClusterSource, Confirm, prepare};
use crate::plugin::Consent;
use crate::spec::{ClusterSpec, SavedFlags};
use crate::{Error, ErrorKind, Launcher, Result};

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Purpose {
    /// Look at the cluster, use it or remove it. Nothing shared is made, and a name needs no file.
    #[default]
    Use,
    DryRun,
    Launch,
}

#[derive(Clone, Default)]
pub struct OpenOptions {
    pub purpose: Purpose,
    pub overrides: Overrides,
    pub no_config_cache: bool,
    /// Say nothing of the overrides or of the file's warnings.
    pub quiet: bool,
    /// Fail unless the plugin is built in, or pinned in `raylift.lock`.
    pub locked: bool,
    /// With none, a plugin that the file asks for is not fetched.
    pub consent: Option<Consent>,
    /// Asked before a launch changes what clusters share. With none, the answer is yes.
    pub confirm: Option<Confirm>,
}

impl OpenOptions {
    /// Fails for flags that need a file, where the cluster is given by its name.
    pub fn check_fits_name(&self, name: &str) -> Result<()> {
        if self.overrides.cluster_name.as_ref().is_none_or(|other| other == name) {
            return Ok(());
        }
        let message = format!("`{name}` is a cluster's name already, so `--cluster-name` has no use");
        Err(Error::new(ErrorKind::Usage, message).hint("give its file"))
    }
}

impl Launcher {
    pub async fn open(&self, source: &ClusterSource, open: &OpenOptions) -> Result<Cluster> {
        let ClusterSource::Name(name) = source else {
            return self.open_file(source, open, &self.env.working_dir).await;
        };
        let spec = self.store.record(name)?.ok_or_else(|| Error::unknown_cluster(name))?.spec;
        open.check_fits_name(name)?;
        let overrides = Overrides { cluster_name: Some(name.clone()), ..open.overrides.clone() };
        let file = spec.file.clone().filter(|file| file.is_file()).map(ClusterSource::File);
        match file {
            Some(file) if open.purpose != Purpose::Use => {
                self.note(format!("using `{}`", file.label()));
                self.open_file(&file, &OpenOptions { overrides, ..open.clone() }, &spec.working_dir).await
            }
            None if open.overrides.min_workers.or(open.overrides.max_workers).is_some() => Err(Error::new(
                ErrorKind::Usage,
                format!("cluster `{name}` has no file to which the flags could apply"),
            )
            .hint("give a cluster file; with none, `raylift up` uses the default one")),
            _ if open.locked && spec.digest.is_none() && !plugin_of(self, &spec)?.builtin => {
                let message = format!("cluster `{name}` asks for no version of `{}`, so nothing pins it", spec.plugin);
                Err(Error::new(ErrorKind::InvalidConfig, message).hint("set `raylift.plugin.version` in its file"))
            }
            _ if open.purpose != Purpose::Use && spec.is_volatile() => {
                Ok(Cluster::new(self, prepare::prepare(self, spec, InlineCredentials::new(), open).await?.0))
            }
            _ => self.open_recorded(spec).await,
        }
    }

    pub(crate) async fn open_recorded(&self, spec: ClusterSpec) -> Result<Cluster> {
        // A credential that the file gave is in no record.
        let mut given = spec.unseal(self)?;
        if let Some(file) =
            spec.file.clone().filter(|file| file.is_file() && spec.config.json().to_string().contains("${credential:"))
        {
            given = self
                .load_with(&ClusterSource::File(file), &OpenOptions::default(), Some(plugin_of(self, &spec)?))
                .await?
                .report
                .credentials;
        }
        Ok(Cluster::new(self, Location::new(self, spec, given, true)?))
    }

    pub(super) async fn open_file(
        &self,
        source: &ClusterSource,
        open: &OpenOptions,
        working_dir: &Path,
    ) -> Result<Cluster> {
        let file = self.file_of(source);
        // The file may have been broken or renamed since it launched a cluster that still runs.
        let mut launched = if open.purpose == Purpose::Use && file.is_some() {
            self.store.clusters().unwrap_or_default()
        } else {
            Vec::new()
        };
        launched.retain(|spec| {
            spec.file == file
                && open.overrides.cluster_name.as_ref().is_none_or(|name| name == spec.config.cluster_name.as_str())
        });
        let checked = self.checked(source, open).await;
        let CheckedFile { config, plugin, location, needs_name, report } = match (checked, launched.as_slice()) {
            (Err(error), [spec]) if !open.locked => {
                let why = error.message.replace('\n', ": ");
                self.warn(format!("{why}; using the config that was last applied from it"), None);
                return self.open_recorded(spec.clone()).await;
            }
            (checked, _) => checked?,
        };
        if needs_name {
            return Box::pin(self.open_nameless(source, open, working_dir, file.as_deref())).await;
        }
        let names: Vec<_> = launched.iter().map(|spec| &spec.config.cluster_name).collect();
        if !names.is_empty() && !names.contains(&&config.cluster_name) {
            self.warn(
                format!("this file was launched as {}, which is not its name now", quoted(names)),
                Some("give that name in place of the file"),
            );
        }
        if open.purpose != Purpose::Use && !open.quiet {
            report.overridden.iter().for_each(|message| self.note(message));
            for found in &report.diagnostics {
                self.warn(
                    format!("{}:{}: {}", source.label(), found.line.unwrap_or(1), found.message),
                    found.hint.as_deref(),
                );
            }
        }
        let (plugin, digest) = (plugin.manifest.name.clone(), plugin.pinned.then(|| plugin.digest.clone()));
        let (working_dir, pins) = (working_dir.to_owned(), Default::default());
        let (uploads, sealed) = (self.received(source, &config)?, self.seal(&report.credentials));
        let spec = ClusterSpec {
            origin: self.origin(source, &report.variables),
            config,
            plugin,
            digest,
            location,
            file,
            working_dir,
            pins,
            uploads,
            sealed,
            prepared: None,
            was: None,
            flags: SavedFlags::default(),
            on_head: None,
        };
        let (site, cache_entry) = prepare::prepare(self, spec, report.credentials, open).await?;
        let variables = report.variables.into_iter().collect();
        Box::pin(Cluster { variables, cache_entry, ..Cluster::new(self, site) }.with_namesake()).await
    }
}
