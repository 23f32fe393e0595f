//! A cluster file on its way to a [`Config`].

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use super::prices::{self, OtherPrices};
use super::references::Expansion;
use super::schema::{CLUSTER, Schema};
use super::{Config, checks, hosted, legacy, managed, merge, patch};
use crate::diagnostic::{Diagnostic, child};
use crate::manifest::{CredentialKind, Manifest, OAUTH2_FORMS, oauth2_client};
use crate::ship::{PluginSource, Requirement, Wanted};
use crate::text::{Secret, quoted};
use crate::yaml::Document;

/// Flags that beat the file.
#[derive(Debug, Clone, Default)]
pub struct Overrides {
    pub cluster_name: Option<String>,
    pub min_workers: Option<u32>,
    pub max_workers: Option<u32>,
}

/// The outcome of reading a cluster file.
#[derive(Debug, Default)]
pub struct Report {
    /// None if any diagnostic is an error.
    pub config: Option<Config>,
    /// In the order of the file.
    pub diagnostics: Vec<Diagnostic>,
    /// The file or a flag gave `cluster_name`.
    pub named: bool,
    /// What each flag replaced.
    pub overridden: Vec<String>,
    /// The variables that were expanded.
    pub variables: BTreeSet<String>,
    /// What the file gave at the manifest's credential paths. The config has only handles.
    pub credentials: BTreeMap<String, Secret>,
}

/// Call the stages in the order in which they are written.
pub struct Draft {
    document: Document,
    json: Value,
    overrides: Overrides,
    /// Where the file gives credentials, so that no excerpt shows one.
    hidden: Vec<String>,
    /// Its platform starts Ray itself.
    managed: bool,
    other_prices: OtherPrices,
    report: Report,
}

impl Draft {
    pub fn parse(
        bytes: &[u8],
        overrides: &Overrides,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Box<Diagnostic>> {
        let mut document = Document::parse(bytes)?;
        let mut expansion = Expansion {
            lookup: variable,
            used: BTreeSet::new(),
            bytes: 0,
            secrets: 0,
            problems: std::mem::take(&mut document.warnings),
        };
        expansion.node(&mut document.root, "");
        let json = document.to_value();
        if !json.is_object() {
            let message = if json.is_null() {
                "the file is empty"
            } else {
                "a cluster file must be a mapping of keys to values"
            };
            return Err(Box::new(Diagnostic {
                line: Some(1),
                ..Diagnostic::error("", message).hint("`raylift init` writes one to start from")
            }));
        }
        let report = Report {
            diagnostics: expansion.problems,
            variables: expansion.used,
            ..Report::default()
        };
        let mut draft = Self {
            document,
            json,
            overrides: overrides.clone(),
            hidden: Vec::new(),
            managed: false,
            other_prices: OtherPrices::None,
            report,
        };
        draft.set("", "cluster_name", overrides.cluster_name.clone());
        draft.set("", "max_workers", overrides.max_workers);
        draft.report.named = draft.json.get("cluster_name").is_some();
        Ok(draft)
    }

    /// Applies a flag to `key` in the section at `pointer`.
    fn set(&mut self, pointer: &str, key: &str, flag: Option<impl Into<Value>>) {
        let (Some(value), Some(section)) = (
            flag.map(Into::into),
            self.json
                .pointer_mut(pointer)
                .and_then(Value::as_object_mut),
        ) else {
            return;
        };
        if let Some(typed) = section
            .insert(key.to_owned(), value.clone())
            .filter(|typed| *typed != value)
        {
            let path = Diagnostic::error(&child(pointer, key), "").path;
            self.report.overridden.push(format!(
                "using {value} for `{path}` from the command line; the file has {typed}"
            ));
        }
    }

    pub fn provider_type(&self) -> Option<&str> {
        self.json["provider"]["type"].as_str()
    }

    /// For a tenant's file.
    pub fn confine(&mut self) {
        self.report
            .diagnostics
            .extend(hosted::confine(&mut self.json));
    }

    /// What `raylift.plugin` asks for. None where the file has no such section, or one with a slip.
    pub fn wanted_plugin(&mut self) -> Option<Wanted> {
        let (name, section) = (
            self.provider_type()?.to_owned(),
            self.json["raylift"]["plugin"].as_object()?,
        );
        if section.iter().any(|(key, value)| {
            !value.is_string() || !["source", "version"].contains(&key.as_str())
        }) {
            return None;
        }
        let text = |key| section.get(key).and_then(Value::as_str);
        let (source, version) = (
            text("source").map(PluginSource::in_a_file).transpose(),
            text("version").map(Requirement::parse).transpose(),
        );
        let problems = [
            ("source", source.as_ref().err()),
            ("version", version.as_ref().err()),
        ]
        .into_iter();
        let errors = problems.filter_map(|(key, problem)| {
            Some(Diagnostic::error(&child("/raylift/plugin", key), problem?))
        });
        self.report.diagnostics.extend(errors);
        Some(Wanted {
            name: Some(name),
            source: source.ok()?,
            version: version.ok()?.unwrap_or_default(),
        })
    }

    /// Ends a draft for which there is no plugin, with all that can be checked without one.
    pub fn without_provider(mut self, installed: &[String]) -> Report {
        // A slip in that section is the cause.
        let name = self
            .provider_type()
            .filter(|_| self.json["raylift"]["plugin"].is_null());
        let unknown = name.map(|name| legacy::unknown_provider(name, installed));
        self.report.diagnostics.extend(unknown);
        self.merge_defaults(&Map::new());
        self.report.diagnostics.retain(Diagnostic::is_error);
        self.locate()
    }

    fn merge_defaults(&mut self, defaults: &Map<String, Value>) {
        if let Some(config) = self.json.as_object_mut() {
            self.report
                .diagnostics
                .extend(merge::add_defaults(config, defaults));
        }
        // A value that could not be expanded has its error already.
        let reported: Vec<_> = self
            .report
            .diagnostics
            .iter()
            .filter(|found| found.is_error())
            .map(|found| found.pointer.clone())
            .collect();
        let problems = CLUSTER
            .check(&self.json, "")
            .into_iter()
            .filter(|problem| !reported.contains(&problem.pointer));
        self.report.diagnostics.extend(problems);
    }

    fn warn_of_default_total(&mut self, manifest: &Manifest) {
        let default = manifest.defaults.get("max_workers").and_then(merge::whole);
        let Some(total) = default.filter(|_| self.json["max_workers"].is_null()) else {
            return;
        };
        let types = self.json["available_node_types"].as_object();
        for (name, node_type) in types.into_iter().flatten() {
            if merge::whole(&node_type["max_workers"]).is_some_and(|most| most > total) {
                let pointer = child(&child("/available_node_types", name), "max_workers");
                let message = format!(
                    "the cluster can have only {total} workers in all, which is the provider's default"
                );
                let warning = Diagnostic::warning(&pointer, message)
                    .hint("set `max_workers` at the top of the file too");
                self.report.diagnostics.push(warning);
            }
        }
    }

    /// Adds the plugin's defaults, swaps credentials for handles and checks the common keys.
    pub fn merge(&mut self, manifest: &Manifest) {
        if let (Some(key), Some(config)) = (&manifest.fill_key, self.json.as_object_mut()) {
            merge::mark_filling(config, key);
        }
        self.warn_of_default_total(manifest);
        self.merge_defaults(&manifest.defaults);
        for (name, request) in &manifest.requests.credentials {
            let Some(pointer) = request.config.as_ref().map(|path| {
                path.split('.')
                    .fold(String::new(), |parent, key| child(&parent, key))
            }) else {
                continue;
            };
            if let Some(value) = self
                .json
                .pointer_mut(&pointer)
                .filter(|value| !value.is_null())
            {
                let given = std::mem::replace(value, format!("${{credential:{name}}}").into());
                if given == *value {
                    let error = Diagnostic::error(
                        &pointer,
                        "this only stands for a credential that raylift left out",
                    );
                    self.report
                        .diagnostics
                        .push(error.hint("put the credential back, or use `${secret:NAME}`"));
                }
                if let (CredentialKind::Oauth2, Err(why)) = (request.kind, oauth2_client(&given)) {
                    let error =
                        Diagnostic::error(&pointer, format!("cannot use this OAuth2 login: {why}"));
                    self.report.diagnostics.push(error.hint(OAUTH2_FORMS));
                }
                self.report.credentials.insert(
                    name.clone(),
                    Secret::new(given.as_str().map_or(given.to_string(), str::to_owned)),
                );
                self.hidden.push(pointer);
            }
        }
        self.override_workers();
    }

    /// [`merge`](Self::merge), for a provider whose platform starts Ray itself.
    pub fn merge_managed(&mut self, manifest: &Manifest) {
        let mut unread = managed::unread(&self.json, manifest);
        // The platform has defaults of its own.
        let untyped = ["upscaling_speed", "idle_timeout_minutes"]
            .into_iter()
            .filter(|key| self.json.get(key).or(manifest.defaults.get(*key)).is_none())
            .collect::<Vec<_>>();
        self.merge(manifest);
        self.json
            .as_object_mut()
            .into_iter()
            .for_each(|config| config.retain(|key, _| !untyped.contains(&&**key)));
        // A misspelled key has its error already.
        unread.retain(|found| {
            self.report
                .diagnostics
                .iter()
                .all(|known| known.pointer != found.pointer)
        });
        self.report.diagnostics.extend(unread);
        self.managed = true;
    }

    /// The flags, which Ray ignores for most providers, apply to the one type of worker.
    fn override_workers(&mut self) {
        let Overrides {
            min_workers,
            max_workers,
            ..
        } = self.overrides;
        let Some(types) = self.json["available_node_types"].as_object() else {
            return self.set("", "min_workers", min_workers);
        };
        let workers: Vec<_> = types
            .keys()
            .filter(|name| types.len() == 1 || self.json["head_node_type"] != **name)
            .cloned()
            .collect();
        if self
            .json
            .as_object_mut()
            .and_then(|config| config.shift_remove("min_workers"))
            .is_some()
        {
            let warning = Diagnostic::warning(
                "/min_workers",
                "a top-level `min_workers` has no effect beside `available_node_types`",
            );
            self.report
                .diagnostics
                .push(warning.hint("move it into a node type"));
        }
        match workers.as_slice() {
            [name] => {
                let pointer = child("/available_node_types", name);
                let typed_max = self
                    .json
                    .pointer(&child(&pointer, "max_workers"))
                    .and_then(merge::whole);
                let raised =
                    min_workers.filter(|min| typed_max.is_some_and(|max| max < u64::from(*min)));
                self.set(&pointer, "min_workers", min_workers);
                self.set(&pointer, "max_workers", max_workers.or(raised));
            }
            _ if min_workers.is_some() => {
                let error = Diagnostic::error(
                    "/available_node_types",
                    format!("`--min-workers` could mean any of {}", quoted(&workers)),
                );
                self.report
                    .diagnostics
                    .push(error.hint("set `min_workers` in the file"));
            }
            _ => {}
        }
    }

    /// Checks the plugin's own sections, and returns whether the plugin can read the config. The
    /// error is a fault of the plugin's.
    pub fn check_sections(&mut self, provider: Value, node_config: Value) -> Result<bool, String> {
        let invalid = |error| format!("its config schema is invalid: {error}");
        let mut section = self.json["provider"].clone();
        section
            .as_object_mut()
            .map(|section| section.shift_remove("type"));
        let mut problems = Schema::of_plugin(provider, &section)
            .map_err(invalid)?
            .check(&section, "/provider");
        let node_config =
            Schema::of_plugin(node_config, &self.json["available_node_types"]).map_err(invalid)?;
        let mut readable = self
            .json
            .get("available_node_types")
            .is_none_or(Value::is_object);
        for (name, node_type) in self.json["available_node_types"]
            .as_object()
            .into_iter()
            .flatten()
        {
            let resources = node_type["resources"].as_object();
            readable &= node_type["node_config"].is_object()
                && resources.is_some_and(|resources| resources.values().all(Value::is_number));
            if node_type["node_config"].is_object() {
                problems.extend(node_config.check(
                    &node_type["node_config"],
                    &child(&child("/available_node_types", name), "node_config"),
                ));
            }
        }
        readable &= !problems.iter().any(Diagnostic::is_error);
        self.report.diagnostics.extend(problems);
        Ok(readable)
    }

    pub fn json(&self) -> &Value {
        &self.json
    }

    /// Takes in what the plugin's `normalize` found. The error is a fault of the plugin's.
    pub fn normalize(
        &mut self,
        diagnostics: Vec<Diagnostic>,
        node_types: &Value,
    ) -> Result<(), String> {
        self.report.diagnostics.extend(diagnostics);
        patch::normalized(&mut self.json, node_types)
    }

    pub fn expect_prices(&mut self, others: OtherPrices) {
        self.other_prices = others;
    }

    pub fn finish(mut self) -> Report {
        let has_errors = |report: &Report| report.diagnostics.iter().any(Diagnostic::is_error);
        if self.json.get("available_node_types").is_none() && !has_errors(&self.report) {
            self.implicit_node_types();
        }
        self.json
            .as_object_mut()
            .map(|config| config.shift_remove("min_workers"));
        merge::fill_limits(&mut self.json);
        self.report
            .diagnostics
            .extend(checks::all(&self.json, self.managed));
        let about_prices = prices::check(&self.json, self.other_prices);
        self.report.diagnostics.extend(about_prices);
        self.blame_flags();
        if !has_errors(&self.report) {
            merge::prepend_setup_commands(&mut self.json);
            match Config::try_from(self.json.take()) {
                Ok(config) => self.report.config = Some(config),
                Err(error) => self
                    .report
                    .diagnostics
                    .push(Diagnostic::error("", error.to_string())),
            }
        }
        self.locate()
    }

    /// An error about a value that a flag gave must not send the user to the file alone.
    fn blame_flags(&mut self) {
        let Overrides {
            cluster_name,
            min_workers,
            max_workers,
        } = &self.overrides;
        let flags = [
            ("/cluster_name", "--cluster-name", cluster_name.is_some()),
            ("/max_workers", "--max-workers", max_workers.is_some()),
            ("/max_workers", "--min-workers", min_workers.is_some()),
        ];
        for found in self
            .report
            .diagnostics
            .iter_mut()
            .filter(|found| found.is_error())
        {
            let given = flags
                .iter()
                .filter(|(pointer, _, given)| *given && found.pointer == *pointer);
            if let given @ [_, ..] = given
                .map(|(_, flag, _)| flag)
                .collect::<Vec<_>>()
                .as_slice()
            {
                found.message = format!("with {}, {}", crate::text::quoted(given), found.message);
            }
        }
    }

    /// A file with no node types gets a head, and as many workers as its `min_workers` says.
    fn implicit_node_types(&mut self) {
        let plain = |min: &Value| json!({"node_config": {}, "resources": {}, "min_workers": min});
        let types = json!({"head": plain(&json!(0)), "worker": plain(&self.json["min_workers"])});
        patch::fill_in(
            &mut self.json,
            &json!({"available_node_types": types, "head_node_type": "head"}),
        );
    }

    fn locate(mut self) -> Report {
        let mut hidden: Vec<_> = self
            .hidden
            .iter()
            .map(|pointer| Diagnostic::error(pointer, ""))
            .collect();
        self.document.locate(&mut hidden);
        let diagnostics = &mut self.report.diagnostics;
        self.document.locate(diagnostics);
        for found in diagnostics.iter_mut().filter(|found| {
            hidden
                .iter()
                .any(|credential| credential.line == found.line)
        }) {
            found.excerpt = None;
        }
        diagnostics.sort_by_key(|found| (found.line, found.severity));
        self.report
    }
}
