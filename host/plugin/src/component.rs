//! A plugin's file, as far as it can be read without compiling it.

use std::borrow::Cow;
use std::io::Read;
use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::hash::sha256_hex;
use raylift_core::manifest::{self, Manifest};
use raylift_core::ship::signature::{Key, Signed};
use raylift_core::text::{neutralise, shorten, version_numbers};
use raylift_sys::VERSION;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wasmparser::{Parser, Payload};

/// The newest version of `raylift:provider` that this raylift has.
const INTERFACE: &str = "1.1.0";
/// Compiling is not sandboxed, so its input is bounded. A Python plugin takes about 20 MiB.
pub(crate) const MAX_BYTES: usize = 128 << 20;

#[derive(Clone)]
pub struct Component {
    pub manifest: Manifest,
    pub bytes: Cow<'static, [u8]>,
    pub builtin: bool,
    /// None for a built-in or a download.
    pub path: Option<PathBuf>,
    /// Those whose signatures it has. One that does not hold makes the file unusable.
    pub signers: Vec<Key>,
    pub interface: String,
    /// The interfaces of `raylift:provider` that it exports.
    pub exports: Vec<String>,
}

#[derive(Default)]
struct Outline<'a> {
    manifests: Vec<&'a [u8]>,
    built_with: Option<String>,
    /// Each as its name and version.
    imports: Vec<(&'a str, &'a str)>,
    exports: Vec<(&'a str, &'a str)>,
}

fn outline(bytes: &[u8]) -> wasmparser::Result<Outline<'_>> {
    fn ours(name: &str) -> Option<(&str, &str)> {
        name.strip_prefix("raylift:provider/")?.split_once('@')
    }
    let mut found = Outline::default();
    for payload in Parser::new(0).parse_all(bytes) {
        match payload? {
            Payload::CustomSection(section) if section.name() == manifest::SECTION => {
                found.manifests.push(section.data())
            }
            Payload::CustomSection(section) if section.name() == manifest::BUILT_WITH => {
                found.built_with = Some(shorten(&String::from_utf8_lossy(section.data()), 40));
            }
            Payload::ComponentImportSection(imports) => {
                for import in imports {
                    found.imports.extend(ours(import?.name.name));
                }
            }
            Payload::ComponentExportSection(exports) => {
                for export in exports {
                    found.exports.extend(ours(export?.name.name));
                }
            }
            _ => {}
        }
    }
    Ok(found)
}

fn unusable(subject: &str, problem: &str) -> Error {
    Error::new(
        ErrorKind::Plugin,
        format!("cannot use the plugin {subject}: {problem}"),
    )
}

impl Component {
    fn parse(bytes: Cow<'static, [u8]>, subject: &str) -> Result<Self> {
        if bytes.len() > MAX_BYTES {
            return Err(unusable(
                subject,
                &format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20),
            ));
        }
        let rebuild =
            |problem: &str| unusable(subject, problem).hint("make it with `raylift plugin build`");
        if !Parser::is_component(&bytes) {
            return Err(rebuild("it is not a WebAssembly component"));
        }
        let found = outline(&bytes)
            .map_err(|error| unusable(subject, &format!("it is damaged: {error}")))?;
        let signers = Signed::parse(&bytes)
            .and_then(|signed| signed.signers())
            .map_err(|why| unusable(subject, &why))?;
        let versions = found
            .imports
            .iter()
            .chain(&found.exports)
            .map(|(_, version)| *version);
        let interface = shorten(
            versions
                .max_by_key(|version| version_numbers(version))
                .unwrap_or_default(),
            40,
        );
        let newer = found
            .built_with
            .filter(|version| version_numbers(version) > version_numbers(VERSION));
        let too_new = |problem: &str| {
            let needed = match &newer {
                Some(version) => format!("raylift {version}, which built it, or a newer one"),
                None => format!(
                    "a raylift whose `plugin inspect localhost` shows interface {interface} or newer"
                ),
            };
            unusable(subject, &format!("{problem}; it needs {needed}")).hint("upgrade raylift")
        };
        let mismatch =
            format!("it is built for interface {interface}, and raylift {VERSION} has {INTERFACE}");
        match (version_numbers(&interface), version_numbers(INTERFACE)) {
            (built, own) if built > own => return Err(too_new(&mismatch)),
            (built, own) if !interface.is_empty() && built.first() != own.first() => {
                return Err(rebuild(&mismatch));
            }
            _ => {}
        }
        let [section] = found.manifests[..] else {
            return Err(rebuild(&format!(
                "it needs exactly one `{}` section",
                manifest::SECTION
            )));
        };
        let manifest = Manifest::parse(section).map_err(|problem| {
            let problem = format!("in its manifest, {problem}");
            if newer.is_some() {
                too_new(&problem)
            } else {
                unusable(subject, &problem)
            }
        })?;
        let exports = found
            .exports
            .iter()
            .map(|(name, _)| neutralise(name))
            .collect();
        Ok(Self {
            manifest,
            bytes,
            builtin: false,
            path: None,
            signers,
            interface,
            exports,
        })
    }

    pub fn builtin(bytes: &'static [u8]) -> Result<Self> {
        Ok(Self {
            builtin: true,
            ..Self::parse(Cow::Borrowed(bytes), "built into raylift")?
        })
    }

    pub fn from_bytes(bytes: Vec<u8>, source: &impl std::fmt::Display) -> Result<Self> {
        Self::parse(bytes.into(), &format!("`{source}`"))
    }

    /// It stops one byte past the limit.
    pub(crate) fn bytes_of(path: &Path) -> Result<Vec<u8>> {
        let unreadable = |error: std::io::Error| {
            Error::new(
                ErrorKind::Usage,
                format!("cannot read `{}`: {error}", path.display()),
            )
        };
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(unusable(
                &format!("`{}`", path.display()),
                "it is not a file",
            ));
        }
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(unreadable)?;
        Ok(bytes)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self {
            path: Some(path.to_owned()),
            ..Self::from_bytes(Self::bytes_of(path)?, &path.display())?
        })
    }

    /// All that it imports and exports, without what its inner components do.
    pub(crate) fn interfaces(&self) -> (Vec<&str>, Vec<&str>) {
        let (mut imports, mut exports, mut depth) = (Vec::new(), Vec::new(), 0);
        for payload in Parser::new(0).parse_all(&self.bytes).map_while(Result::ok) {
            match payload {
                Payload::Version { .. } => depth += 1,
                Payload::End(_) => depth -= 1,
                Payload::ComponentImportSection(found) if depth == 1 => {
                    imports.extend(
                        found
                            .into_iter()
                            .map_while(Result::ok)
                            .map(|import| import.name.name),
                    );
                }
                Payload::ComponentExportSection(found) if depth == 1 => {
                    exports.extend(
                        found
                            .into_iter()
                            .map_while(Result::ok)
                            .map(|export| export.name.name),
                    );
                }
                _ => {}
            }
        }
        (imports, exports)
    }

    pub fn digest(&self) -> String {
        format!("sha256:{}", sha256_hex(&self.bytes))
    }

    /// Whether the two differ in their signatures at most.
    pub(crate) fn has_code_of(&self, other: &Self) -> bool {
        Signed::parse(&self.bytes)
            .ok()
            .zip(Signed::parse(&other.bytes).ok())
            .is_some_and(|(one, other)| one.body == other.body)
    }

    pub fn info(&self) -> PluginInfo {
        let Manifest {
            name,
            version,
            aliases,
            description,
            ..
        } = self.manifest.clone();
        let description = neutralise(&description).replace('\n', " ");
        PluginInfo {
            digest: self.digest(),
            builtin: self.builtin,
            name,
            version,
            aliases,
            description,
        }
    }

    pub(crate) fn answers_to(&self, name: &str) -> bool {
        self.manifest.names().any(|known| known == name)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PluginInfo {
    pub name: String,
    pub version: String,
    pub digest: String,
    pub builtin: bool,
    pub aliases: Vec<String>,
    pub description: String,
}

pub fn label(manifest: &Manifest) -> String {
    format!("plugin `{}` {}", manifest.name, manifest.version)
}

/// An error for which the plugin itself is to blame.
pub fn fault(manifest: &Manifest, problem: &str) -> Error {
    Error::new(ErrorKind::Plugin, problem).context(label(manifest))
}
