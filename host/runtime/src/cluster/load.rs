//! From what the user typed to a [`Cluster`].

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_core::config::references::expand_secrets_in;
use raylift_core::config::{Config, DEFAULT_FILE, Draft, Overrides, Report, controller};
use raylift_core::diagnostic::Diagnostic;
use raylift_core::manifest::{Manifest, Reach};
use raylift_core::text::{closest, count, neutralise, quoted, shorten};
use raylift_core::yaml;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::site::{Given, Site, plugin_of};
use super::{Cluster, Confirm, Sent, Spec, prepare};
use crate::plugin::v1::Guest;
use crate::plugin::{Consent, Plugin, Request, fault};
use crate::{Error, ErrorKind, Launcher, Result, network};

/// What names a cluster.
#[derive(Debug, Clone)]
pub enum Source {
    File(PathBuf),
    Url(url::Url),
    /// A cluster that this computer has launched.
    Name(String),
    /// A file that a server was sent.
    Sent(Arc<Sent>),
    /// A head and two workers on this computer.
    Default,
}

impl Source {
    pub fn is_input(&self) -> bool {
        matches!(self, Self::File(path) if path == Path::new("/dev/stdin"))
    }

    pub(super) fn label(&self) -> String {
        match self {
            _ if self.is_input() => "the input".into(),
            Self::File(path) => path.display().to_string(),
            Self::Url(url) => network::label(url),
            Self::Name(name) => name.clone(),
            Self::Sent(sent) => {
                sent.label.as_deref().map_or("the cluster file".into(), |label| shorten(&neutralise(label), 300))
            }
            Self::Default => "the default cluster file".into(),
        }
    }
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
pub struct Open {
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

struct Loaded {
    report: Report,
    /// None where the report has an error.
    plugin: Option<Arc<Plugin>>,
    location: String,
    /// The file has no name, and its provider numbers such clusters.
    needs_name: bool,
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
    /// Reads a `CLUSTER` argument: a URL, a file or the name of a known cluster.
    pub fn source(&self, typed: &str) -> Result<Source> {
        if let Some(url) = url::Url::parse(typed).ok().filter(|url| ["http", "https"].contains(&url.scheme())) {
            return Ok(Source::Url(url));
        }
        let path = self.env.working_dir.join(typed);
        if path.exists() && !path.is_dir() {
            return Ok(Source::File(typed.into()));
        }
        if self.store.record(typed)?.is_some() {
            return Ok(Source::Name(typed.to_owned()));
        }
        let known: Vec<_> = self.store.clusters()?.iter().map(|spec| spec.config.cluster_name.to_string()).collect();
        let hint = match closest(typed, known.iter().map(String::as_str)) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None if known.is_empty() => "give the path of a cluster file; `raylift init` writes one".into(),
            None => format!("the known clusters are {}", quoted(&known)),
        };
        Err(Error::new(ErrorKind::Usage, format!("`{}` is neither a file nor a known cluster", neutralise(typed)))
            .hint(hint))
    }

    pub(super) async fn read(&self, source: &Source) -> Result<Vec<u8>> {
        let unreadable = |why: String| Error::new(ErrorKind::Usage, format!("cannot read `{}`: {why}", source.label()));
        match source {
            Source::Sent(sent) => Ok(sent.text.clone().into()),
            _ if self.env.confined => Err(unreadable("a server reads only the file that it is sent".into())),
            Source::File(path) => {
                let mut bytes = Vec::new();
                let file = std::fs::File::open(self.env.working_dir.join(path));
                // On macOS, /dev/stdin is where the last reader left it. A pipe cannot be rewound.
                file.inspect(|mut file| drop(file.rewind()))
                    .and_then(|file| file.take(yaml::MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
                    .map_err(|error| unreadable(error.to_string()))?;
                Ok(bytes)
            }
            Source::Url(url) => {
                self.download(url, yaml::MAX_BYTES).await.map_err(|error| unreadable(error.message.clone()))
            }
            Source::Default => Ok(DEFAULT_FILE.into()),
            Source::Name(_) => Err(unreadable("it is a cluster's name, not a file".into())),
        }
    }

    /// The whole path of a source that is a file on a disk.
    pub(super) fn file_of(&self, source: &Source) -> Option<PathBuf> {
        let Source::File(path) = source else { return None };
        let file = self.env.working_dir.join(path).canonicalize().ok();
        file.filter(|file| file.is_file() && !file.starts_with("/dev/fd"))
    }

    /// What a cluster file's `raylift.plugin` asks for. It fails for a file that asks for nothing.
    pub async fn plugin_request(&self, source: &Source) -> Result<Request> {
        let mut draft = Draft::parse(&self.read(source).await?, &Overrides::default(), &|name| self.env.variable(name));
        if let Some(wanted) = draft.as_mut().ok().and_then(Draft::wanted_plugin) {
            return Ok(Request::new(wanted, self.file_of(source), false));
        }
        let validation = self.validate(source, false).await?;
        let is_about_it = |found: &Diagnostic| found.path.starts_with("raylift");
        let error = validation.error().filter(|_| draft.is_err() || validation.diagnostics.iter().any(is_about_it));
        Err(error.unwrap_or_else(|| {
            Error::new(ErrorKind::Usage, format!("`{}` asks for no plugin", source.label()))
                .hint("name its version or its source under `raylift.plugin`")
        }))
    }

    async fn plugin_for(&self, draft: &mut Draft, source: &Source, open: &Open) -> Result<Option<Arc<Plugin>>> {
        if let Some(wanted) = draft.wanted_plugin() {
            let request = Request::new(wanted, self.file_of(source), open.locked);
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

    /// Takes a file through every offline stage.
    async fn load(&self, source: &Source, open: &Open) -> Result<Loaded> {
        self.load_with(source, open, None).await
    }

    /// `launched` is a plugin to use in place of the one that the file asks for.
    async fn load_with(&self, source: &Source, open: &Open, launched: Option<Arc<Plugin>>) -> Result<Loaded> {
        let failed = |report| Ok(Loaded { report, plugin: None, location: String::new(), needs_name: false });
        let variable = |name: &str| match source {
            Source::Sent(sent) => sent.variables.get(name).cloned(),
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
    pub async fn validate(&self, source: &Source, locked: bool) -> Result<Validation> {
        let Report { config, diagnostics, .. } = self.load(source, &Open { locked, ..Open::default() }).await?.report;
        Ok(Validation { file: source.label(), config, diagnostics })
    }

    /// The config and the plugin of a file that has no error, and whether that is still to name the cluster.
    pub(super) async fn checked(&self, source: &Source, overrides: &Overrides) -> Result<(Config, Arc<Plugin>, bool)> {
        let Loaded { report: Report { config, diagnostics, .. }, needs_name, plugin, .. } =
            self.load(source, &Open { overrides: overrides.clone(), ..Open::default() }).await?;
        let validation = Validation { file: source.label(), config, diagnostics };
        validation.error().map_or(Ok(()), Err)?;
        let (config, plugin) = validation.config.zip(plugin).expect("a file with no error has both");
        Ok((config, plugin, needs_name))
    }

    /// What a managed provider would send for a new cluster. Secrets stay references. It asks the
    /// platform only where the plugin says that it must.
    pub async fn render(&self, source: &Source, overrides: &Overrides) -> Result<Vec<Value>> {
        let (config, plugin, _) = self.checked(source, overrides).await?;
        let mut json = config.json().clone();
        // This only undoes the escapes, as `up` does.
        expand_secrets_in(&mut json, &|name| Some(format!("${{secret:{name}}}"))).expect("each has a value");
        match Guest::new(self, &plugin, None, &json, &Value::Null).render().await {
            Err(error) if error.kind == ErrorKind::NotFound => {
                let cluster = self.open(source, &Open { overrides: overrides.clone(), ..Open::default() }).await?;
                let data = cluster.site.spec.prepared.clone().unwrap_or_default().data;
                Guest::new(self, &plugin, None, &json, &data).render().await
            }
            rendered => rendered,
        }
    }

    pub async fn open(&self, source: &Source, open: &Open) -> Result<Cluster> {
        let Source::Name(name) = source else { return self.open_file(source, open, &self.env.working_dir).await };
        let unknown = || Error::new(ErrorKind::NotFound, format!("there is no cluster `{name}`"));
        let spec = self.store.record(name)?.ok_or_else(unknown)?.spec;
        if open.overrides.cluster_name.as_ref().is_some_and(|other| other != name) {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("`{name}` is a cluster's name already, so `--cluster-name` has no use"),
            )
            .hint("give its file"));
        }
        let overrides = Overrides { cluster_name: Some(name.clone()), ..open.overrides.clone() };
        let file = spec.file.clone().filter(|file| file.is_file()).map(Source::File);
        match file {
            Some(file) if open.purpose != Purpose::Use => {
                self.note(format!("using `{}`", file.label()));
                self.open_file(&file, &Open { overrides, ..open.clone() }, &spec.working_dir).await
            }
            None if open.overrides.min_workers.or(open.overrides.max_workers).is_some() => Err(Error::new(
                ErrorKind::Usage,
                format!("cluster `{name}` has no file to which the flags could apply"),
            )
            .hint("give a cluster file; with none, `raylift up` uses the default one")),
            _ if open.purpose != Purpose::Use && spec.is_volatile() => {
                Ok(Cluster::new(self, prepare::prepare(self, spec, Given::new(), open).await?.0))
            }
            _ => self.open_recorded(spec).await,
        }
    }

    pub(crate) async fn open_recorded(&self, spec: Spec) -> Result<Cluster> {
        // A credential that the file gave is in no record.
        let mut given = spec.unseal(self)?;
        if let Some(file) =
            spec.file.clone().filter(|file| file.is_file() && spec.config.json().to_string().contains("${credential:"))
        {
            given = self
                .load_with(&Source::File(file), &Open::default(), Some(plugin_of(self, &spec)?))
                .await?
                .report
                .credentials;
        }
        Ok(Cluster::new(self, Site::new(self, spec, given, true)?))
    }

    pub(super) async fn open_file(&self, source: &Source, open: &Open, working_dir: &Path) -> Result<Cluster> {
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
        let loaded = self.load(source, open).await.and_then(|Loaded { mut report, plugin, location, needs_name }| {
            let (config, diagnostics) = (report.config.take(), std::mem::take(&mut report.diagnostics));
            let validation = Validation { file: source.label(), config, diagnostics };
            validation.error().map_or(Ok((validation, report, plugin, location, needs_name)), Err)
        });
        let (validation, report, plugin, location, needs_name) = match (loaded, launched.as_slice()) {
            (Err(error), [spec]) if !open.locked => {
                let why = error.message.replace('\n', ": ");
                self.warn(format!("{why}; using the config that was last applied from it"), None);
                return self.open_recorded(spec.clone()).await;
            }
            (loaded, _) => loaded?,
        };
        if needs_name {
            return Box::pin(self.open_nameless(source, open, working_dir, file.as_deref())).await;
        }
        let names: Vec<_> = launched.iter().map(|spec| &spec.config.cluster_name).collect();
        if !names.is_empty() && validation.config.as_ref().is_some_and(|config| !names.contains(&&config.cluster_name))
        {
            self.warn(
                format!("this file was launched as {}, which is not its name now", quoted(names)),
                Some("give that name in place of the file"),
            );
        }
        if open.purpose != Purpose::Use && !open.quiet {
            report.overridden.iter().for_each(|message| self.note(message));
            for found in &validation.diagnostics {
                self.warn(
                    format!("{}:{}: {}", validation.file, found.line.unwrap_or(1), found.message),
                    found.hint.as_deref(),
                );
            }
        }
        let (config, plugin) = validation.config.zip(plugin).expect("a file with no error has both");
        let (plugin, digest) = (plugin.manifest.name.clone(), plugin.pinned.then(|| plugin.digest.clone()));
        let (working_dir, pins) = (working_dir.to_owned(), Default::default());
        let (uploads, sealed) = (self.received(source, &config)?, self.seal(&report.credentials));
        let spec = Spec {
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
            on_head: None,
        };
        let (site, cache_entry) = prepare::prepare(self, spec, report.credentials, open).await?;
        Ok(Cluster { variables: report.variables.into_iter().collect(), cache_entry, ..Cluster::new(self, site) })
    }
}
