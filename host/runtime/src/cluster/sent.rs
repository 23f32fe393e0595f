//! A cluster file on its way to a server, with what it needs of the user's computer.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;

use raylift_core::config::{Config, Draft, Overrides};
use raylift_core::names::ClusterName;
use raylift_core::ship::is_digest;
use raylift_core::text::Secret;
use raylift_core::yaml;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::site::InlineCredentials;
use super::{ClusterSource, Validation};
use crate::node::mounts;
use crate::spec::ClusterSpec;
use crate::{Environment, Error, ErrorKind, Launcher, Result, files};

/// No secret can have this name.
const GIVEN: &str = "the file's credentials";

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ClusterFile")]
pub struct ClusterFile {
    /// YAML or JSON.
    pub text: String,
    /// What errors call it.
    pub label: Option<String>,
    /// Its full path or URL on the user's machine, which tells an edit from another file with the same `cluster_name`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The digests that this user has uploaded for the cluster before. If they are given, replacing any other mount takes `overwrite`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier_uploads: Option<Vec<String>>,
    /// The values for its `${env:NAME}`.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    /// For each local path in `file_mounts`, the digest of an upload.
    #[serde(default)]
    pub uploads: BTreeMap<String, String>,
}

impl std::fmt::Debug for ClusterFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.label.fmt(f)
    }
}

/// All that a client knows of a file without its plugin.
pub struct ClusterUpload {
    pub sent: ClusterFile,
    pub name: String,
    pub provider: String,
    json: Value,
    directory: Option<PathBuf>,
}

/// An upload holds one file or directory.
pub(super) fn uploaded(env: &Environment, digest: &str) -> Option<PathBuf> {
    files::entries(&env.uploads().join(Some(digest).filter(|digest| is_digest(digest))?)).ok()?.pop()
}

impl ClusterSpec {
    pub(super) fn unseal(&self, launcher: &Launcher) -> Result<InlineCredentials> {
        let Some((tenancy, sealed)) = launcher.tenancy.as_ref().zip(self.sealed.as_ref()) else {
            return Ok(InlineCredentials::new());
        };
        let given: BTreeMap<String, String> =
            serde_json::from_str(&tenancy.seal.open(GIVEN, sealed)?).unwrap_or_default();
        Ok(given.into_iter().map(|(name, value)| (name, Secret::new(value))).collect())
    }
}

impl Launcher {
    pub(super) fn seal(&self, given: &InlineCredentials) -> Option<String> {
        let values: BTreeMap<_, _> = given.iter().map(|(name, value)| (name, value.expose())).collect();
        Some(self.tenancy.as_ref().filter(|_| !given.is_empty())?.seal.close(GIVEN, &json!(values).to_string()))
    }

    /// The uploads that a tenant's file mounts. It fails where one is missing, or the name is too long with the tenant's.
    pub(super) fn received(&self, source: &ClusterSource, config: &Config) -> Result<BTreeMap<String, String>> {
        let ClusterSource::Uploaded(sent) = source else { return Ok(BTreeMap::new()) };
        let wrong = |message| Error::new(ErrorKind::InvalidConfig, message);
        ClusterName::parse(&self.platform_name(config.cluster_name.as_str()))
            .map_err(|why| wrong(why + ", with the tenant's name"))?;
        let upload =
            |typed: &String| match sent.uploads.get(typed).filter(|digest| uploaded(&self.env, digest).is_some()) {
                Some(digest) => Ok((typed.clone(), digest.clone())),
                None => Err(wrong(format!("the mount `{typed}` has not been uploaded"))),
            };
        config.file_mounts.values().map(upload).collect()
    }

    /// Reads a file for a server, with only the variables that it names.
    pub async fn parcel(&self, source: &ClusterSource, overrides: &Overrides) -> Result<ClusterUpload> {
        let (bytes, variables) = (self.read(source).await?, RefCell::new(BTreeMap::new()));
        let variable = |name: &str| {
            self.env.variable(name).inspect(|value| drop(variables.borrow_mut().insert(name.into(), value.clone())))
        };
        let read = Draft::parse(&bytes, overrides, &variable)
            .and_then(|draft| Ok((draft.json().clone(), yaml::decode(&bytes)?)));
        let (json, text) = read.map_err(|problem| {
            let error = Validation { file: source.label(), config: None, diagnostics: vec![*problem] }.error();
            error.expect("what ends the reading is an error")
        })?;
        Ok(ClusterUpload {
            sent: ClusterFile {
                text,
                label: Some(source.label()),
                path: self.origin(source, [""; 0]).path,
                earlier_uploads: None,
                variables: variables.into_inner(),
                uploads: BTreeMap::new(),
            },
            name: json["cluster_name"].as_str().unwrap_or("default").to_owned(),
            provider: json["provider"]["type"].as_str().unwrap_or_default().to_owned(),
            directory: self.file_of(source).and_then(|file| Some(file.parent()?.to_owned())),
            json,
        })
    }
}

impl ClusterUpload {
    /// Each local path of `file_mounts`, as it was typed and as a tar archive of what the filters let through.
    pub fn mounts<'a>(&'a self, env: &'a Environment) -> impl Iterator<Item = Result<(String, Vec<u8>)>> + 'a {
        let texts = |key: &str| Vec::<String>::deserialize(&self.json[key]).unwrap_or_default();
        let (excludes, filters) = (texts("rsync_exclude"), texts("rsync_filter"));
        let typed = self.json["file_mounts"].as_object().into_iter().flatten().filter_map(|(_, typed)| typed.as_str());
        typed.filter(|typed| !typed.is_empty()).map(move |typed| {
            let (here, beside) = (env.resolve(typed), self.directory.as_ref().map(|directory| directory.join(typed)));
            let path = beside.filter(|there| !here.exists() && there.exists()).unwrap_or(here);
            let packed = mounts::pack(&path, &excludes, &filters);
            let wrong =
                |error| Error::new(ErrorKind::InvalidConfig, format!("cannot mount `{}`: {error}", path.display()));
            Ok((typed.to_owned(), packed.map_err(wrong)?))
        })
    }
}
