//! Telling an edited cluster file from another file with the same `cluster_name`.
//!
//! The local database has one record for each name. A file may use that record, and so reach the
//! places in it, only where it describes the same cluster.

use std::collections::BTreeMap;

use raylift_core::config::{Config, Overrides};
use raylift_core::hash::sha256_hex;
use raylift_core::shell::quote;
use serde_json::Value;

use super::approval::conflict;
use super::load::CheckedFile;
use super::observe::ObserveOptions;
use super::site::plugin_of;
use super::{Cluster, ClusterSource, OpenOptions};
use crate::plugin::v1::Guest;
use crate::spec::{ClusterSpec, FileOrigin};
use crate::{Error, Launcher, Result};

impl ClusterSpec {
    /// Whether it came from the same file, with the same values for its variables.
    fn is_from(&self, origin: &FileOrigin) -> bool {
        let path = self.origin.path.clone().or_else(|| Some(self.file.as_ref()?.display().to_string()));
        let agrees = |(name, value)| self.origin.variables.get(name).is_none_or(|recorded| recorded == value);
        path.is_some() && path == origin.path && origin.variables.iter().all(agrees)
    }

    /// A host is the head of one cluster at a time.
    fn has_head_of(&self, config: &Config) -> bool {
        let head = &config.json()["provider"]["head_ip"];
        head.is_string() && self.config.json()["provider"]["head_ip"] == *head
    }
}

impl Launcher {
    pub(super) fn origin(
        &self,
        source: &ClusterSource,
        variables: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> FileOrigin {
        let (path, values) = match source {
            ClusterSource::Uploaded(sent) => (sent.path.clone(), &sent.variables),
            ClusterSource::Url(url) => (Some(crate::network::label(url)), &self.env.variables),
            _ => (self.file_of(source).map(|file| file.display().to_string()), &self.env.variables),
        };
        let hashed = |name: &str| Some((name.to_owned(), sha256_hex(values.get(name)?)[..16].to_owned()));
        let variables: BTreeMap<_, _> = variables.into_iter().filter_map(|name| hashed(name.as_ref())).collect();
        FileOrigin { path, variables }
    }

    /// Whether the recorded cluster of this name is the one that a file describes. No platform is asked.
    pub async fn is_recorded(&self, name: &str, source: &ClusterSource) -> Result<bool> {
        let Some(record) = self.store.record(name)? else { return Ok(false) };
        let ClusterSource::Uploaded(sent) = source else { return Ok(true) };
        if record.spec.is_from(&self.origin(source, sent.variables.keys())) {
            return Ok(true);
        }
        let overrides = Overrides { cluster_name: Some(name.to_owned()), ..Overrides::default() };
        let CheckedFile { config, plugin, location, .. } =
            self.checked(source, &OpenOptions { overrides, ..OpenOptions::default() }).await?;
        if plugin.manifest.name != record.spec.plugin {
            return Ok(false);
        }
        let launched = Guest::new(self, &plugin_of(self, &record.spec)?, None, record.spec.config.json(), &Value::Null);
        Ok(record.spec.has_head_of(&config) || launched.normalize().await?.location == location)
    }
}

impl Cluster {
    /// Whether this cluster's head says that it has been in that location.
    async fn has_been_in(&self, location: &str) -> Result<bool> {
        let view =
            self.observe(&ObserveOptions { head_only: true, skip_ray: true, ..ObserveOptions::default() }).await?;
        let applied = self.read_head(view.head_shell().as_ref(), false).await?.applied;
        Ok(applied.is_some_and(|applied| applied.places.iter().any(|place| place.location == location)))
    }

    /// Finds out whether the record of this name is about another cluster.
    pub(super) async fn with_namesake(mut self) -> Result<Self> {
        let (store, own) = (&self.launcher.store, &self.site.spec);
        let record = store.record(self.name().as_str()).ok().flatten().filter(|record| !record.removed);
        let Some(recorded) = record.map(|record| record.spec).filter(|spec| !spec.is_from(&own.origin)) else {
            return Ok(self);
        };
        if recorded.plugin == own.plugin {
            let places = store.locations(self.name().as_str())?;
            if recorded.has_head_of(&own.config)
                || places.iter().any(|(spec, vacated)| spec.location == own.location && !vacated)
                || (!self.is_managed() && self.has_been_in(&recorded.location).await.unwrap_or(false))
            {
                return Ok(self);
            }
            // Its processes on this machine are known by the name alone, so they would pass for this cluster's.
            if self.is_local() {
                self.namesake = Some(recorded.into());
                self.refuse_namesake().await?;
                self.namesake = None;
                return Ok(self);
            }
        }
        let (name, location) = (self.name(), &recorded.location);
        self.launcher.note(format!("this file does not describe the cluster `{name}` that was launched in {location}"));
        self.namesake = Some(recorded.into());
        Ok(self)
    }

    /// Fails while another cluster has this one's name, since a launch would take its record.
    pub(super) async fn refuse_namesake(&self) -> Result<()> {
        let Some(spec) = &self.namesake else { return Ok(()) };
        let (name, location) = (self.name(), &spec.location);
        let hint = format!("use another `--cluster-name`, or first remove it: `raylift down {}`", quote(name.as_str()));
        let exists = async { self.launcher.open_recorded(ClusterSpec::clone(spec)).await?.exists().await };
        let unknown = |error: Error| {
            error.context(format!("cluster `{name}` may still be in {location}")).hint(format!("{hint} --forget"))
        };
        if !exists.await.map_err(unknown)? {
            return Ok(());
        }
        let file = spec.origin.path.as_ref().map(|path| format!(", launched from `{path}`")).unwrap_or_default();
        Err(conflict(format!("cluster `{name}` is in {location}{file}, but this file puts it elsewhere"), &hint))
    }
}
