//! From a file or a name to a [`Backend`].

mod naming;
mod offline;
mod same_name;

use std::path::Path;
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result, Validation};
use raylift_core::config::Overrides;
use raylift_core::text::quoted;
use raylift_plugin::provider::PluginProvider;

use crate::backend::Backend;
use crate::cluster::Opened;
use crate::hosting::Hosting;
use crate::load::prepare::prepare;
use crate::load::source::ClusterSource;
use crate::load::upload::received_uploads;
use crate::load::{CheckedFile, OpenOptions, Purpose, check_file, load_with};
use crate::location::{Connector, Location};
use crate::spec::{ClusterSpec, InlineCredentials, SavedFlags, encrypt_credentials};

#[derive(Clone)]
pub(crate) struct Opener {
    pub(crate) connector: Connector,
    pub(crate) hosting: Option<Arc<Hosting>>,
}

impl Opener {
    pub(crate) fn backend(&self, location: Location<PluginProvider>, opened: Opened) -> Backend {
        Backend::new(&self.connector, self.hosting.as_ref(), location, opened)
    }

    pub(crate) async fn open(&self, source: &ClusterSource, open: &OpenOptions) -> Result<Backend> {
        let ClusterSource::Name(name) = source else {
            let working_dir = self
                .connector
                .env
                .local()
                .map_or(Path::new("/"), |user| &user.working_dir);
            return self.open_file(source, open, working_dir).await;
        };
        let spec = self
            .connector
            .store
            .record(name)?
            .ok_or_else(|| Error::unknown_cluster(name))?
            .spec;
        open.check_fits_name(name)?;
        let overrides = Overrides {
            cluster_name: Some(name.clone()),
            ..open.overrides.clone()
        };
        let file = spec
            .file
            .clone()
            .filter(|file| file.is_file())
            .map(ClusterSource::File);
        match file {
            Some(file) if open.purpose != Purpose::Use => {
                self.connector
                    .reporter
                    .note(format!("using `{}`", file.label()));
                self.open_file(
                    &file,
                    &OpenOptions {
                        overrides,
                        ..open.clone()
                    },
                    &spec.working_dir,
                )
                .await
            }
            None if open
                .overrides
                .min_workers
                .or(open.overrides.max_workers)
                .is_some() =>
            {
                Err(Error::new(
                    ErrorKind::Usage,
                    format!("cluster `{name}` has no file to which the flags could apply"),
                )
                .hint("give a cluster file; with none, `raylift up` uses the default one"))
            }
            _ if open.locked && spec.digest.is_none() && !self.connector.plugin(&spec)?.builtin => {
                let message = format!(
                    "cluster `{name}` asks for no version of `{}`, so nothing pins it",
                    spec.plugin
                );
                Err(Error::new(ErrorKind::InvalidConfig, message)
                    .hint("set `raylift.plugin.version` in its file"))
            }
            _ if open.purpose != Purpose::Use && spec.is_volatile() => Ok(self.backend(
                prepare(
                    &self.connector,
                    self.connector.for_installed_plugin(spec).await,
                    InlineCredentials::new(),
                    open,
                )
                .await?
                .0,
                Opened::default(),
            )),
            _ => self.open_recorded(spec).await,
        }
    }

    pub(crate) async fn open_recorded(&self, spec: ClusterSpec) -> Result<Backend> {
        let spec = self.connector.for_installed_plugin(spec).await;
        // A credential that the file gave is in no record.
        let mut given = spec.decrypt_credentials(&self.connector.env)?;
        if let Some(file) = spec.file.clone().filter(|file| {
            file.is_file() && spec.config.json().to_string().contains("${credential:")
        }) {
            let (plugin, source) = (self.connector.plugin(&spec)?, ClusterSource::File(file));
            let catalog = self.connector.catalog();
            let report = load_with(
                &catalog,
                &source,
                &OpenOptions::default(),
                Some(plugin.clone()),
            )
            .await?
            .report;
            // Any other error of the file is no obstacle, but a login with a variable that is not set would be sent as it stands.
            let logins: Vec<_> = plugin
                .manifest
                .requests
                .credentials
                .values()
                .filter_map(|request| request.config.as_ref())
                .collect();
            let mut diagnostics = report.diagnostics;
            diagnostics.retain(|found| {
                logins
                    .iter()
                    .any(|path| found.path == **path || found.path.starts_with(&format!("{path}.")))
            });
            let validation = Validation {
                file: source.label(),
                config: None,
                diagnostics,
            };
            validation.error().map_or(Ok(()), Err)?;
            given = report.credentials;
        }
        Ok(self.backend(
            self.connector.connect(spec, given, true)?,
            Opened::default(),
        ))
    }

    /// Also tells the user of the file's warnings.
    fn spec_of(
        &self,
        source: &ClusterSource,
        open: &OpenOptions,
        working_dir: &Path,
        checked: &CheckedFile,
    ) -> Result<ClusterSpec> {
        let CheckedFile {
            config,
            plugin,
            location,
            report,
            ..
        } = checked;
        if open.purpose != Purpose::Use && !open.quiet {
            report
                .overridden
                .iter()
                .for_each(|message| self.connector.reporter.note(message));
            for found in &report.diagnostics {
                self.connector.reporter.warn(
                    format!(
                        "{}:{}: {}",
                        source.label(),
                        found.line.unwrap_or(1),
                        found.message
                    ),
                    found.hint.as_deref(),
                );
            }
        }
        let read_by = self.connector.version_of(plugin);
        let rolled_back_from = self
            .connector
            .rolled_back_from(config.cluster_name.as_str(), plugin);
        let (plugin, digest) = (
            plugin.manifest.name.clone(),
            plugin.pinned.then(|| plugin.digest.clone()),
        );
        let (working_dir, pins) = (working_dir.to_owned(), Default::default());
        let (uploads, encrypted) = (
            received_uploads(&self.connector.env, source, config)?,
            encrypt_credentials(&self.connector.env, &report.credentials),
        );
        Ok(ClusterSpec {
            environment: String::new(),
            origin: source.origin(&self.connector.env, &report.variables),
            config: config.clone(),
            plugin,
            digest,
            read_by,
            rolled_back_from,
            test: None,
            location: location.clone(),
            file: source.file(&self.connector.env),
            working_dir,
            pins,
            uploads,
            encrypted,
            prepared: None,
            was: None,
            quotes: None,
            flags: SavedFlags::default(),
            on_head: None,
        })
    }

    pub(crate) async fn open_file(
        &self,
        source: &ClusterSource,
        open: &OpenOptions,
        working_dir: &Path,
    ) -> Result<Backend> {
        let file = source.file(&self.connector.env);
        // The file may have been broken or renamed since it launched a cluster that still runs.
        let mut launched = if open.purpose == Purpose::Use && file.is_some() {
            self.connector.store.clusters().unwrap_or_default()
        } else {
            Vec::new()
        };
        launched.retain(|spec| {
            spec.file == file
                && open
                    .overrides
                    .cluster_name
                    .as_ref()
                    .is_none_or(|name| name == spec.config.cluster_name.as_str())
        });
        let checked = check_file(&self.connector.catalog(), source, open).await;
        let checked = match (checked, launched.as_slice()) {
            (Err(error), [spec]) if !open.locked => {
                let why = error.message.replace('\n', ": ");
                self.connector.reporter.warn(
                    format!("{why}; using the config that was last applied from it"),
                    None,
                );
                return self.open_recorded(spec.clone()).await;
            }
            (checked, _) => checked?,
        };
        if checked.needs_name {
            return Box::pin(self.open_nameless(source, open, working_dir, file.as_deref())).await;
        }
        let names: Vec<_> = launched
            .iter()
            .map(|spec| &spec.config.cluster_name)
            .collect();
        if !names.is_empty() && !names.contains(&&checked.config.cluster_name) {
            self.connector.reporter.warn(
                format!(
                    "this file was launched as {}, which is not its name now",
                    quoted(names)
                ),
                Some("give that name in place of the file"),
            );
        }
        let mut spec = self.spec_of(source, open, working_dir, &checked)?;
        // A cluster whose requirements file is gone must still be usable and removable.
        spec.environment = match spec.environment_digest(&self.connector.env) {
            Err(_) if open.purpose == Purpose::Use => launched
                .first()
                .map(|spec| spec.environment.clone())
                .unwrap_or_default(),
            digest => digest?,
        };
        let report = checked.report;
        let (location, cache_entry) =
            prepare(&self.connector, spec, report.credentials, open).await?;
        let variables = report.variables.into_iter().collect();
        Box::pin(self.check_record(self.backend(
            location,
            Opened {
                variables,
                cache_entry,
                ..Opened::default()
            },
        )))
        .await
    }
}
