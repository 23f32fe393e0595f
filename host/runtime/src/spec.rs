//! What the database and a controller's config hold of a cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result, UpRequest};
use raylift_core::config::Config;
use raylift_core::config::controller::Ending;
use raylift_core::config::environment::EnvironmentUse;
use raylift_core::cost::Quotes;
use raylift_core::ship::is_digest;
use raylift_core::text::Secret;
use raylift_core::text::is_newer;
use raylift_plugin::credentials::Pins;
use raylift_plugin::machine::Prepared;
use raylift_remote::ssh::Route;
use raylift_sys::{Environment, files};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::python::{RequirementFiles, environment_digest};

/// All that is needed to find a cluster again without its file. It holds no secret.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ClusterSpec {
    /// As the user wrote it, before `prepare`.
    pub(crate) config: Config,
    pub(crate) plugin: String,
    /// Of the plugin, where the file has asked for a version.
    pub(crate) digest: Option<String>,
    /// The version of an installed plugin that has read this config. A record of 0.1 has none until that plugin is replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) read_by: Option<PluginVersion>,
    /// The newer version that this user has gone back from, until an `up` has ended well.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rolled_back_from: Option<String>,
    /// For a cluster that `plugin test` has made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) test: Option<TestRecord>,
    pub(crate) location: String,
    pub(crate) file: Option<PathBuf>,
    #[serde(default)]
    pub(crate) origin: FileOrigin,
    pub(crate) working_dir: PathBuf,
    pub(crate) prepared: Option<Prepared>,
    #[serde(default)]
    pub(crate) pins: Pins,
    /// A tenant's mounts: by the path as it was typed, the digest of its upload.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) uploads: BTreeMap<String, String>,
    /// The credentials that a tenant's file gave, encrypted, since there is no file to read again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "sealed")]
    pub(crate) encrypted: Option<String>,
    /// What a tenant's managed cluster counted as before this config, until the platform has all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) was: Option<raylift_core::tenancy::Usage>,
    #[serde(default)]
    pub(crate) flags: SavedFlags,
    /// Of the file's Python environment, with the requirement files as they were read.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) environment: String,
    /// The plugin's prices. A tenant's cluster has none only if 0.1 launched it, and then its file's prices still count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) quotes: Option<Quotes>,
    #[serde(skip)]
    pub(crate) on_head: Option<OnHead>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PluginVersion {
    pub(crate) version: String,
    pub(crate) digest: String,
    /// Where it was installed from.
    pub(crate) source: Option<String>,
}

/// What `plugin test` needs to remove its machines without listing them.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct TestRecord {
    /// The command that does so.
    pub(crate) remedy: String,
    /// The ids that `create` gave, until each is seen to be gone. It may then become someone else's.
    pub(crate) ids: BTreeSet<String>,
    /// By name, the units whose `create` has had no certain answer: a worker's node type, and the idempotency key.
    pub(crate) unanswered: BTreeMap<String, (Option<String>, String)>,
}

/// What tells an edit of the cluster's file from another file.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct FileOrigin {
    /// The file's path or URL. For a tenant, that is on the user's machine.
    pub(crate) path: Option<String>,
    /// A hash of each variable that it uses.
    pub(crate) variables: BTreeMap<String, String>,
}

/// How a controller on the head differs from the machine that wrote the file.
#[derive(Debug, Clone)]
pub(crate) struct OnHead {
    pub(crate) key: PathBuf,
    /// The targets of the file's mounts.
    pub(crate) mounts: Vec<String>,
    /// The head's own directory, where that has an untouched copy of them. Otherwise the targets are the sources.
    pub(crate) pristine: Option<String>,
    /// The public half of `key`, for a provider that installs it on new machines.
    pub(crate) public_key: Option<String>,
    pub(crate) routes: Arc<BTreeMap<String, Route>>,
}

/// The flags of `up` that `start` and the controller go by too.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SavedFlags {
    pub(crate) normal_shells: bool,
    pub(crate) disable_usage_stats: bool,
    /// It was made for one job, and removes itself.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) one_job: bool,
}

impl SavedFlags {
    pub(crate) fn apply_to(self, request: UpRequest) -> UpRequest {
        let disable_usage_stats = self.disable_usage_stats || request.disable_usage_stats;
        UpRequest {
            normal_shells: self.normal_shells,
            disable_usage_stats,
            ..request
        }
    }
}

impl ClusterSpec {
    /// Whether this user has gone back from a controller's newer plugin, and is not merely behind a colleague.
    pub(crate) fn rolls_back(&self, newer: &str) -> bool {
        self.rolled_back_from
            .as_ref()
            .is_some_and(|had| !is_newer(newer, had))
    }

    /// Whether it came from the same file, with the same values for its variables.
    pub(crate) fn is_from(&self, origin: &FileOrigin) -> bool {
        let path = self
            .origin
            .path
            .clone()
            .or_else(|| Some(self.file.as_ref()?.display().to_string()));
        let agrees = |(name, value)| {
            self.origin
                .variables
                .get(name)
                .is_none_or(|recorded| recorded == value)
        };
        path.is_some() && path == origin.path && origin.variables.iter().all(agrees)
    }

    /// A host is the head of one cluster at a time.
    pub(crate) fn has_head_of(&self, config: &Config) -> bool {
        let head = &config.json()["provider"]["head_ip"];
        head.is_string() && self.config.json()["provider"]["head_ip"] == *head
    }

    /// A path from the file. As in Ray, a relative one starts from the working directory, but where that finds nothing,
    /// the file's own directory is tried. For a tenant it can only be an upload.
    pub(crate) fn path(&self, env: &Environment, typed: &str) -> Result<PathBuf> {
        if let Some(digest) = self.uploads.get(typed) {
            let gone = || {
                Error::new(
                    ErrorKind::InvalidConfig,
                    format!("the mount `{typed}` has not been uploaded"),
                )
            };
            return uploaded(env, digest).ok_or_else(gone);
        }
        let user = env.local()?;
        if typed.starts_with('~') {
            return Ok(user.resolve(typed));
        }
        let here = self.working_dir.join(typed);
        let beside = self
            .file
            .as_ref()
            .and_then(|file| Some(file.parent()?.join(typed)));
        Ok(beside
            .filter(|there| !here.exists() && there.exists())
            .unwrap_or(here))
    }

    /// Reads the requirement files again.
    pub(crate) fn environment_digest(&self, env: &Environment) -> Result<String> {
        let EnvironmentUse::Always(wanted) = self.config.environment_use() else {
            return Ok(String::new());
        };
        Ok(environment_digest(
            wanted,
            &RequirementFiles::read(wanted, env.local().ok().map(|user| &**user), |typed| {
                self.path(env, typed)
            })?,
        ))
    }

    pub(crate) fn removes_itself(&self) -> bool {
        self.flags.one_job
            || self
                .config
                .raylift
                .autostop
                .is_some_and(|rule| rule.action == Ending::Delete)
    }

    pub(crate) fn decrypt_credentials(&self, env: &Environment) -> Result<InlineCredentials> {
        let Some((tenant, encrypted)) = env.tenant().zip(self.encrypted.as_ref()) else {
            return Ok(InlineCredentials::new());
        };
        let given: BTreeMap<String, String> =
            serde_json::from_str(&tenant.cipher.open(GIVEN, encrypted)?).unwrap_or_default();
        Ok(given
            .into_iter()
            .map(|(name, value)| (name, Secret::new(value)))
            .collect())
    }

    /// One of the keys of `prepared.data` that the host reads.
    pub(crate) fn prepared_data(&self, key: &str) -> &serde_json::Value {
        let data = self.prepared.as_ref().map(|prepared| &prepared.data[key]);
        data.unwrap_or(&serde_json::Value::Null)
    }

    pub(crate) fn is_volatile(&self) -> bool {
        self.prepared
            .as_ref()
            .is_some_and(|prepared| prepared.volatile)
    }
}

pub(crate) type InlineCredentials = BTreeMap<String, Secret>;

/// No secret can have this name.
const GIVEN: &str = "the file's credentials";

/// An upload holds one file or directory.
pub(crate) fn uploaded(env: &Environment, digest: &str) -> Option<PathBuf> {
    files::entries(
        &env.uploads()
            .join(Some(digest).filter(|digest| is_digest(digest))?),
    )
    .ok()?
    .pop()
}

/// A tenant's, as they are stored. A user's stay in the cluster file.
pub(crate) fn encrypt_credentials(env: &Environment, given: &InlineCredentials) -> Option<String> {
    let values: BTreeMap<_, _> = given
        .iter()
        .map(|(name, value)| (name, value.expose()))
        .collect();
    Some(
        env.tenant()
            .filter(|_| !given.is_empty())?
            .cipher
            .close(GIVEN, &json!(values).to_string()),
    )
}
