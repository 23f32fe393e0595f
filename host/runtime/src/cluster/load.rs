//! Taking a cluster file through every offline stage.

use std::sync::Arc;

use raylift_core::config::references::expand_secrets_in;
use raylift_core::config::{Config, Draft, Overrides, Report, controller};
use raylift_core::diagnostic::Diagnostic;
use raylift_core::manifest::{Manifest, Reach};
use raylift_core::text::count;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ClusterSource, OpenOptions, Purpose};
use crate::plugin::v1::Guest;
use crate::plugin::{Plugin, PluginRequest, fault};
use crate::{Error, ErrorKind, Launcher, Result};

/// What `validate` found.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Validation {
    pub file: String,
    #[schemars(with = "Option<Value>")]
    pub config: Option<Config>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Validation {
    /// The error that these diagnostics amount to, if any is one.
    pub fn error(&self) -> Option<Error> {
        let errors: Vec<_> = self.diagnostics.iter().filter(|found| found.is_error()).collect();
        let first = errors.first()?;
        let place = first.line.map(|line| format!("line {line}: ")).unwrap_or_default();
        let mut error = Error::new(
            ErrorKind::InvalidConfig,
            format!("`{}` has {}\n{place}{}", self.file, count(errors.len(), "error"), first.message),
        );
        (error.hint, error.file, error.diagnostics) =
            (first.hint.clone(), Some(self.file.clone()), self.diagnostics.clone());
        Some(error)
    }
}

pub(super) struct Loaded {
    pub(super) report: Report,
    /// None where the report has an error.
    plugin: Option<Arc<Plugin>>,
    location: String,
    needs_name: bool,
}

/// A file that has no error.
pub(super) struct CheckedFile {
    pub(super) config: Config,
    pub(super) plugin: Arc<Plugin>,
    pub(super) location: String,
    /// The file has no name, and its provider numbers such clusters.
    pub(super) needs_name: bool,
    /// Without its config.
    pub(super) report: Report,
}

fn needing_a_way_in(config: &Value, manifest: &Manifest) -> Vec<Diagnostic> {
    let used = |key: &&str| config[key].as_object().is_some_and(|map| !map.is_empty()) || config[key].get(0).is_some();
    let refuse = |key| {
        let message = format!("`{key}` needs a way into the nodes, and `{}` has none", manifest.name);
        Diagnostic::error(&format!("/{key}"), message)
    };
    let keys = ["file_mounts", "cluster_synced_files", "docker"].into_iter();
    keys.filter(|_| manifest.reach_of(false) == Reach::None).filter(used).map(refuse).collect()
}

impl Launcher {
    /// What a cluster file's `raylift.plugin` asks for. It fails for a file that asks for nothing.
    pub async fn plugin_request(&self, source: &ClusterSource) -> Result<PluginRequest> {
        let mut draft = Draft::parse(&self.read(source).await?, &Overrides::default(), &|name| self.env.variable(name));
        if let Some(wanted) = draft.as_mut().ok().and_then(Draft::wanted_plugin) {
            return Ok(PluginRequest::new(wanted, self.file_of(source), false));
        }
        let validation = self.validate(source, false).await?;
        let is_about_it = |found: &Diagnostic| found.path.starts_with("raylift");
        let error = validation.error().filter(|_| draft.is_err() || validation.diagnostics.iter().any(is_about_it));
        Err(error.unwrap_or_else(|| {
            Error::new(ErrorKind::Usage, format!("`{}` asks for no plugin", source.label()))
                .hint("name its version or its source under `raylift.plugin`")
        }))
    }

    async fn plugin_for(
        &self,
        draft: &mut Draft,
        source: &ClusterSource,
        open: &OpenOptions,
    ) -> Result<Option<Arc<Plugin>>> {
        if let Some(wanted) = draft.wanted_plugin() {
            let request = PluginRequest::new(wanted, self.file_of(source), open.locked);
            return self
                .load_requested(&request, open.consent.as_ref(), open.purpose == Purpose::Launch)
                .await
                .map(Some);
        }
        match draft.provider_type().map(|name| self.plugins.load(name)).transpose()?.flatten() {
            Some(plugin) if open.locked && !plugin.builtin => {
                let message = format!(
                    "`{}` asks for no version of `{}`, so nothing pins it",
                    source.label(),
                    plugin.manifest.name
                );
                Err(Error::new(ErrorKind::InvalidConfig, message).hint("set `raylift.plugin.version`"))
            }
            found => Ok(found),
        }
    }

    async fn load(&self, source: &ClusterSource, open: &OpenOptions) -> Result<Loaded> {
        self.load_with(source, open, None).await
    }

    /// `launched` is a plugin to use in place of the one that the file asks for.
    pub(super) async fn load_with(
        &self,
        source: &ClusterSource,
        open: &OpenOptions,
        launched: Option<Arc<Plugin>>,
    ) -> Result<Loaded> {
        let failed = |report| Ok(Loaded { report, plugin: None, location: String::new(), needs_name: false });
        let variable = |name: &str| match source {
            ClusterSource::Uploaded(sent) => sent.variables.get(name).cloned(),
            _ => self.env.variable(name),
        };
        let bytes = self.read(source).await?;
        let mut draft = match Draft::parse(&bytes, &open.overrides, &variable) {
            Ok(draft) => draft,
            Err(problem) => return failed(Report { diagnostics: vec![*problem], ..Report::default() }),
        };
        if self.env.confined {
            draft.confine();
        }
        let plugin =
            match launched.filter(|plugin| plugin.manifest.names().any(|name| Some(name) == draft.provider_type())) {
                None => self.plugin_for(&mut draft, source, open).await?,
                launched => launched,
            };
        let Some(plugin) = plugin else {
            return failed(draft.without_provider(&self.plugins.names()?));
        };
        let manifest = &plugin.manifest;
        self.admit(manifest)?;
        if plugin.is_managed() {
            draft.merge_managed(manifest)
        } else {
            draft.merge(manifest)
        }
        let guest = Guest::new(self, &plugin, None, draft.json(), &Value::Null);
        let (provider, node_config) = guest.schemas().await?;
        let mut location = String::new();
        if draft.check_sections(provider, node_config).map_err(|problem| fault(manifest, &problem))? {
            let (mut diagnostics, node_types) = match guest.normalize().await {
                Ok(found) => {
                    location = found.location;
                    (found.diagnostics, found.node_types)
                }
                Err(error) if error.kind == ErrorKind::InvalidConfig => {
                    (vec![Diagnostic::error("/provider", &error.message)], Value::Null)
                }
                Err(error) => return Err(error),
            };
            if !plugin.is_managed() {
                diagnostics.extend(needing_a_way_in(draft.json(), manifest));
                diagnostics.extend(controller::check(draft.json(), manifest, plugin.can_suspend(), self.env.confined));
            }
            draft.normalize(diagnostics, &node_types).map_err(|problem| fault(manifest, &problem))?;
        }
        let report = draft.finish();
        let needs_name = plugin.is_managed() && manifest.numbered_names && !report.named && !self.env.confined;
        Ok(Loaded { report, plugin: Some(plugin), location, needs_name })
    }

    /// Checks a file without the network, and without reading its keys or mounts.
    pub async fn validate(&self, source: &ClusterSource, locked: bool) -> Result<Validation> {
        let Report { config, diagnostics, .. } =
            self.load(source, &OpenOptions { locked, ..OpenOptions::default() }).await?.report;
        Ok(Validation { file: source.label(), config, diagnostics })
    }

    pub(super) async fn checked(&self, source: &ClusterSource, open: &OpenOptions) -> Result<CheckedFile> {
        let Loaded { mut report, plugin, location, needs_name } = self.load(source, open).await?;
        let validation = Validation { file: source.label(), config: None, diagnostics: report.diagnostics.clone() };
        validation.error().map_or(Ok(()), Err)?;
        let (config, plugin) = report.config.take().zip(plugin).expect("a file with no error has both");
        Ok(CheckedFile { config, plugin, location, needs_name, report })
    }

    /// What a managed provider would send for a new cluster. Secrets stay references. It asks the
    /// platform only where the plugin says that it must.
    pub async fn render(&self, source: &ClusterSource, open: &OpenOptions) -> Result<Vec<Value>> {
        let CheckedFile { config, plugin, .. } = self.checked(source, open).await?;
        let mut json = config.json().clone();
        super::site::list_secret_paths(&mut json);
        // This only undoes the escapes, as `up` does.
        expand_secrets_in(&mut json, &|name| Some(format!("${{secret:{name}}}"))).expect("each has a value");
        match Guest::new(self, &plugin, None, &json, &Value::Null).render().await {
            Err(error) if error.kind == ErrorKind::NotFound => {
                let cluster = self.open(source, open).await?;
                let data = cluster.site.spec.prepared.clone().unwrap_or_default().data;
                Guest::new(self, &plugin, None, &json, &data).render().await
            }
            rendered => rendered,
        }
    }
}
