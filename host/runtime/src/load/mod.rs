//! Taking a cluster file through every offline stage.

mod named_files;
pub(crate) mod prepare;
mod quotes;
pub(crate) mod source;
pub(crate) mod upload;

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result, Validation};
use raylift_core::config::prices::OtherPrices;
use raylift_core::config::{Config, Draft, Overrides, Report, controller};
use raylift_core::diagnostic::Diagnostic;
use raylift_core::manifest::{Manifest, Reach};
use raylift_plugin::catalog::{Catalog, Consent, PluginRequest};
use raylift_plugin::{Guest, Plugin, fault};
use serde_json::Value;

use self::source::{ClusterSource, read_source};
use crate::confirm::Confirm;

pub(crate) struct Loaded {
    pub(crate) report: Report,
    /// None where the report has an error.
    plugin: Option<Arc<Plugin>>,
    location: String,
    needs_name: bool,
}

/// A file that has no error.
pub(crate) struct CheckedFile {
    pub(crate) config: Config,
    pub(crate) plugin: Arc<Plugin>,
    pub(crate) location: String,
    /// The file has no name, and its provider numbers such clusters.
    pub(crate) needs_name: bool,
    /// Without its config.
    pub(crate) report: Report,
}

fn needing_a_way_in(config: &Value, manifest: &Manifest) -> Vec<Diagnostic> {
    let used = |key: &&str| {
        config[key].as_object().is_some_and(|map| !map.is_empty()) || config[key].get(0).is_some()
    };
    let refuse = |key: &str| {
        let message = format!(
            "`{key}` needs access to the nodes, and `{}` has none",
            manifest.name
        );
        Diagnostic::error(&format!("/{}", key.replace('.', "/")), message)
    };
    let keys = ["file_mounts", "cluster_synced_files", "docker"].into_iter();
    keys.filter(used)
        .chain(
            config["raylift"]["environment"]
                .is_object()
                .then_some("raylift.environment"),
        )
        .filter(|_| manifest.reach_of(false) == Reach::None)
        .map(refuse)
        .collect()
}

/// What a cluster file's `raylift.plugin` asks for. It fails for a file that asks for nothing.
pub async fn plugin_request(catalog: &Catalog, source: &ClusterSource) -> Result<PluginRequest> {
    let mut draft = Draft::parse(
        &read_source(catalog, source).await?,
        &Overrides::default(),
        &|name| catalog.env.variable(name),
    );
    if let Some(wanted) = draft.as_mut().ok().and_then(Draft::wanted_plugin) {
        return Ok(PluginRequest::new(wanted, source.file(&catalog.env), false));
    }
    let validation = validate(catalog, source, false).await?;
    let is_about_it = |found: &Diagnostic| found.path.starts_with("raylift");
    let error = validation
        .error()
        .filter(|_| draft.is_err() || validation.diagnostics.iter().any(is_about_it));
    Err(error.unwrap_or_else(|| {
        Error::new(
            ErrorKind::Usage,
            format!("`{}` asks for no plugin", source.label()),
        )
        .hint("name its version or its source under `raylift.plugin`")
    }))
}

async fn plugin_for(
    catalog: &Catalog,
    draft: &mut Draft,
    source: &ClusterSource,
    open: &OpenOptions,
) -> Result<Option<Arc<Plugin>>> {
    if let Some(wanted) = draft.wanted_plugin() {
        let request = PluginRequest::new(wanted, source.file(&catalog.env), open.locked);
        return catalog
            .load_requested(
                &request,
                open.consent.as_ref(),
                open.purpose == Purpose::Launch,
            )
            .await
            .map(Some);
    }
    match draft
        .provider_type()
        .map(|name| catalog.plugins.load(name))
        .transpose()?
        .flatten()
    {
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

async fn load_file(
    catalog: &Catalog,
    source: &ClusterSource,
    open: &OpenOptions,
) -> Result<Loaded> {
    load_with(catalog, source, open, None).await
}

/// `launched` is a plugin to use in place of the one that the file asks for.
pub(crate) async fn load_with(
    catalog: &Catalog,
    source: &ClusterSource,
    open: &OpenOptions,
    launched: Option<Arc<Plugin>>,
) -> Result<Loaded> {
    let failed = |report| {
        Ok(Loaded {
            report,
            plugin: None,
            location: String::new(),
            needs_name: false,
        })
    };
    let variable = |name: &str| source.variable(&catalog.env, name);
    let bytes = read_source(catalog, source).await?;
    let mut draft = match Draft::parse(&bytes, &open.overrides, &variable) {
        Ok(draft) => draft,
        Err(problem) => {
            return failed(Report {
                diagnostics: vec![*problem],
                ..Report::default()
            });
        }
    };
    if catalog.env.tenant().is_some() {
        draft.confine();
    }
    let plugin = match launched.filter(|plugin| {
        plugin
            .manifest
            .names()
            .any(|name| Some(name) == draft.provider_type())
    }) {
        None => plugin_for(catalog, &mut draft, source, open).await?,
        launched => launched,
    };
    let Some(plugin) = plugin else {
        return failed(draft.without_provider(&catalog.plugins.names()?));
    };
    let manifest = &plugin.manifest;
    catalog.permissions().admit(manifest)?;
    if plugin.is_managed {
        draft.merge_managed(manifest)
    } else {
        draft.merge(manifest)
    }
    let guest = Guest::new(
        &catalog.env,
        &catalog.reporter,
        &plugin,
        None,
        draft.json(),
        &Value::Null,
    );
    let (provider, node_config) = guest.schemas().await?;
    let mut location = String::new();
    if draft
        .check_sections(provider, node_config)
        .map_err(|problem| fault(manifest, &problem))?
    {
        let (mut diagnostics, node_types) = match guest.normalize().await {
            Ok(found) => {
                location = found.location;
                (found.diagnostics, found.node_types)
            }
            Err(error) if error.kind == ErrorKind::InvalidConfig => (
                vec![Diagnostic::error("/provider", &error.message)],
                Value::Null,
            ),
            Err(error) => return Err(error),
        };
        if plugin.is_managed {
            diagnostics.extend(controller::check_limits(draft.json()));
        } else {
            diagnostics.extend(needing_a_way_in(draft.json(), manifest));
            diagnostics.extend(controller::check(
                draft.json(),
                manifest,
                plugin.can_suspend,
                catalog.env.tenant().is_some(),
            ));
        }
        draft
            .normalize(diagnostics, &node_types)
            .map_err(|problem| fault(manifest, &problem))?;
        draft.expect_prices(match catalog.env.tenant() {
            Some(_) => OtherPrices::Server,
            None if plugin.has_prices => OtherPrices::Plugin,
            None => OtherPrices::None,
        });
    }
    let report = draft.finish();
    let needs_name = plugin.is_managed
        && manifest.numbered_names
        && !report.named
        && catalog.env.tenant().is_none();
    Ok(Loaded {
        report,
        plugin: Some(plugin),
        location,
        needs_name,
    })
}

/// Checks a file without the network, and without reading its keys or mounts.
pub(crate) async fn validate(
    catalog: &Catalog,
    source: &ClusterSource,
    locked: bool,
) -> Result<Validation> {
    let Report {
        config,
        diagnostics,
        ..
    } = load_file(
        catalog,
        source,
        &OpenOptions {
            locked,
            ..OpenOptions::default()
        },
    )
    .await?
    .report;
    Ok(Validation {
        file: source.label(),
        config,
        diagnostics,
    })
}

pub(crate) async fn check_file(
    catalog: &Catalog,
    source: &ClusterSource,
    open: &OpenOptions,
) -> Result<CheckedFile> {
    let Loaded {
        mut report,
        plugin,
        location,
        needs_name,
    } = load_file(catalog, source, open).await?;
    let validation = Validation {
        file: source.label(),
        config: None,
        diagnostics: report.diagnostics.clone(),
    };
    validation.error().map_or(Ok(()), Err)?;
    let (config, plugin) = report
        .config
        .take()
        .zip(plugin)
        .expect("a file with no error has both");
    Ok(CheckedFile {
        config,
        plugin,
        location,
        needs_name,
        report,
    })
}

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
        if self
            .overrides
            .cluster_name
            .as_ref()
            .is_none_or(|other| other == name)
        {
            return Ok(());
        }
        let message =
            format!("`{name}` is a cluster's name already, so `--cluster-name` has no use");
        Err(Error::new(ErrorKind::Usage, message).hint("give its file"))
    }
}
