//! A cluster file that is sent to a server, with what it needs of the user's machine.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;

use raylift_core::api::{ClusterFile, Error, ErrorKind, Result, Validation};
use raylift_core::config::environment::{EnvironmentUse, PythonEnvironment, Requirements};
use raylift_core::config::{Config, Draft, Overrides};
use raylift_core::names::ClusterName;
use raylift_core::yaml;
use raylift_plugin::catalog::Catalog;
use raylift_remote::node::mounts;
use raylift_sys::{Environment, UserScope};
use serde::Deserialize;
use serde_json::Value;

use super::source::{ClusterSource, read_source};
use crate::python::RequirementFiles;
use crate::spec::uploaded;

/// All that a client knows of a file without its plugin.
#[derive(Clone)]
pub struct ClusterUpload {
    pub sent: ClusterFile,
    pub name: String,
    pub provider: String,
    json: Value,
    directory: Option<PathBuf>,
}

/// The uploads that a tenant's file mounts. It fails where one is missing, or the name is too long with the tenant's.
pub(crate) fn received_uploads(
    env: &Environment,
    source: &ClusterSource,
    config: &Config,
) -> Result<BTreeMap<String, String>> {
    let ClusterSource::Uploaded(sent) = source else {
        return Ok(BTreeMap::new());
    };
    let wrong = |message| Error::new(ErrorKind::InvalidConfig, message);
    ClusterName::parse(&env.platform_name(config.cluster_name.as_str()))
        .map_err(|why| wrong(why + ", with the tenant's name"))?;
    let upload = |typed: &String| match sent
        .uploads
        .get(typed)
        .filter(|digest| uploaded(env, digest).is_some())
    {
        Some(digest) => Ok((typed.clone(), digest.clone())),
        None => Err(wrong(format!("the mount `{typed}` has not been uploaded"))),
    };
    let requirements = match config.environment_use() {
        EnvironmentUse::Always(PythonEnvironment {
            requirements: Some(Requirements::Path(typed)),
            ..
        }) => Some(typed),
        _ => None,
    };
    config
        .file_mounts
        .values()
        .chain(requirements)
        .map(upload)
        .collect()
}

/// Reads a file for a server, with only the variables that it names.
pub async fn read_for_server(
    catalog: &Catalog,
    source: &ClusterSource,
    overrides: &Overrides,
) -> Result<ClusterUpload> {
    let (bytes, variables) = (
        read_source(catalog, source).await?,
        RefCell::new(BTreeMap::new()),
    );
    let variable = |name: &str| {
        catalog
            .env
            .variable(name)
            .inspect(|value| drop(variables.borrow_mut().insert(name.into(), value.clone())))
    };
    let read = Draft::parse(&bytes, overrides, &variable)
        .and_then(|draft| Ok((draft.json().clone(), yaml::decode(&bytes)?)));
    let (json, text) = read.map_err(|problem| {
        let error = Validation {
            file: source.label(),
            config: None,
            diagnostics: vec![*problem],
        }
        .error();
        error.expect("what ends the reading is an error")
    })?;
    Ok(ClusterUpload {
        sent: ClusterFile {
            text,
            label: Some(source.label()),
            path: source.origin(&catalog.env, []).path,
            earlier_uploads: None,
            variables: variables.into_inner(),
            uploads: BTreeMap::new(),
        },
        name: json["cluster_name"]
            .as_str()
            .unwrap_or("default")
            .to_owned(),
        provider: json["provider"]["type"]
            .as_str()
            .unwrap_or_default()
            .to_owned(),
        directory: source
            .file(&catalog.env)
            .and_then(|file| Some(file.parent()?.to_owned())),
        json,
    })
}

impl ClusterUpload {
    /// Puts this file's mounts and filters in place of those that a cluster was launched with.
    pub fn replace_mounts(&self, config: &mut Value) {
        for key in ["file_mounts", "rsync_exclude", "rsync_filter"] {
            if let Some(value) = self.json.get(key).filter(|value| !value.is_null()) {
                config[key] = value.clone();
            }
        }
    }

    pub fn find(&self, env: &UserScope, typed: &str) -> PathBuf {
        let (here, beside) = (
            env.resolve(typed),
            self.directory
                .as_ref()
                .map(|directory| directory.join(typed)),
        );
        beside
            .filter(|there| !here.exists() && there.exists())
            .unwrap_or(here)
    }

    /// The files of the Python environment, unless they are part of a mount of the same name.
    fn requirements(&self, env: &UserScope) -> Option<Result<(String, Vec<u8>)>> {
        let typed = self.json["raylift"]["environment"]["requirements"].as_str()?;
        if self.json["file_mounts"]
            .as_object()
            .is_some_and(|mounts| mounts.values().any(|mounted| mounted == typed))
        {
            return None;
        }
        let wanted = PythonEnvironment {
            requirements: Some(Requirements::Path(typed.into())),
            ..PythonEnvironment::default()
        };
        let pack = || {
            let directory = tempfile::tempdir()?;
            let files =
                RequirementFiles::read(&wanted, Some(env), |typed| Ok(self.find(env, typed)))?;
            Ok((
                typed.to_owned(),
                mounts::pack(&files.save(directory.path())?, &[], &[])
                    .map_err(|error| Error::new(ErrorKind::Local, error.to_string()))?,
            ))
        };
        Some(pack())
    }

    /// Each local path of `file_mounts` and of the requirements, as it was typed and as a tar archive of what the
    /// filters let through.
    pub fn mounts<'a>(
        &'a self,
        env: &'a UserScope,
    ) -> impl Iterator<Item = Result<(String, Vec<u8>)>> + 'a {
        let texts = |key: &str| Vec::<String>::deserialize(&self.json[key]).unwrap_or_default();
        let (excludes, filters) = (texts("rsync_exclude"), texts("rsync_filter"));
        let typed = self.json["file_mounts"]
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(_, typed)| typed.as_str());
        typed
            .filter(|typed| !typed.is_empty())
            .map(move |typed| {
                let path = self.find(env, typed);
                let packed = mounts::pack(&path, &excludes, &filters);
                let wrong = |error| {
                    Error::new(
                        ErrorKind::InvalidConfig,
                        format!("cannot mount `{}`: {error}", path.display()),
                    )
                };
                Ok((typed.to_owned(), packed.map_err(wrong)?))
            })
            .chain(self.requirements(env))
    }
}
