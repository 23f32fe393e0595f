//! Telling an edited cluster file from another file with the same `cluster_name`.
//!
//! The local database has one record for each name. A file may use that record, and so reach the
//! locations in it, only where it describes the same cluster.

use std::sync::Arc;

use raylift_core::api::{ClusterFile, Error, Result};
use raylift_core::config::Overrides;
use raylift_core::shell::quote;
use raylift_plugin::Guest;
use serde_json::Value;

use super::Opener;
use crate::backend::Backend;
use crate::load::source::ClusterSource;
use crate::load::{CheckedFile, OpenOptions, check_file};
use crate::location::Connector;
use crate::machines::head::read_head;
use crate::machines::observe::{ObserveOptions, observe};
use crate::spec::ClusterSpec;
use crate::store::ClusterRecord;

impl Opener {
    /// Whether the recorded cluster of this name is the one that a file describes. No platform is asked.
    pub(crate) async fn is_recorded(&self, name: &str, file: ClusterFile) -> Result<bool> {
        let Connector {
            env,
            reporter,
            store,
            ..
        } = &self.connector;
        let Some(ClusterRecord { spec, .. }) = store.record(name)? else {
            return Ok(false);
        };
        let file = Arc::new(file);
        let source = ClusterSource::Uploaded(file.clone());
        if spec.is_from(&source.origin(env, file.variables.keys())) {
            return Ok(true);
        }
        let overrides = Overrides {
            cluster_name: Some(name.to_owned()),
            ..Overrides::default()
        };
        let options = OpenOptions {
            overrides,
            ..OpenOptions::default()
        };
        let CheckedFile {
            config,
            plugin,
            location,
            ..
        } = check_file(&self.connector.catalog(), &source, &options).await?;
        if plugin.manifest.name != spec.plugin {
            return Ok(false);
        }
        let launched = Guest::new(
            env,
            reporter,
            &self.connector.plugin(&spec)?,
            None,
            spec.config.json(),
            &Value::Null,
        );
        Ok(spec.has_head_of(&config) || launched.normalize().await?.location == location)
    }

    /// Finds out whether the record of this name is about another cluster, and if so notes that in the backend.
    pub(crate) async fn check_record(&self, mut backend: Backend) -> Result<Backend> {
        let (store, own) = (&self.connector.store, backend.spec());
        let record = store
            .record(backend.name())
            .ok()
            .flatten()
            .filter(|record| !record.removed);
        let Some(recorded) = record
            .map(|record| record.spec)
            .filter(|spec| !spec.is_from(&own.origin))
        else {
            return Ok(backend);
        };
        if recorded.plugin == own.plugin {
            let locations = store.locations(backend.name())?;
            if recorded.has_head_of(&own.config)
                || locations
                    .iter()
                    .any(|(spec, vacated)| spec.location == own.location && !vacated)
                || has_been_in(&backend, &recorded.location)
                    .await
                    .unwrap_or(false)
            {
                return Ok(backend);
            }
            // Its processes on this machine are known by the name alone, so they would pass for this cluster's.
            if backend.is_local() {
                return self.require_gone(&recorded).await.map(|_| backend);
            }
        }
        let (name, location) = (backend.name(), &recorded.location);
        let message = format!(
            "this file does not describe the cluster `{name}` that was launched in {location}"
        );
        self.connector.reporter.note(message);
        backend.opened_mut().same_name_record = Some(recorded.into());
        Ok(backend)
    }

    /// Fails while the cluster of this record exists, since a launch of another with its name would take the record.
    async fn require_gone(&self, spec: &ClusterSpec) -> Result<Backend> {
        let (name, location) = (&spec.config.cluster_name, &spec.location);
        let hint = format!(
            "use another `--cluster-name`, or first remove it: `raylift down {}`",
            quote(name.as_str())
        );
        let unknown = |error: Error| {
            error
                .context(format!("cluster `{name}` may still be in {location}"))
                .hint(format!("{hint} --forget"))
        };
        let other = self.open_recorded(spec.clone()).await.map_err(unknown)?;
        if !other.exists().await.map_err(unknown)? {
            return Ok(other);
        }
        let file = spec
            .origin
            .path
            .as_ref()
            .map(|path| format!(", launched from `{path}`"))
            .unwrap_or_default();
        Err(Error::conflict(
            format!("cluster `{name}` is in {location}{file}, but this file puts it elsewhere"),
            &hint,
        ))
    }

    /// Before a launch, drops the record of an earlier cluster of this name. It fails if that still exists.
    pub(crate) async fn take_name(&self, mut backend: Backend, dry_run: bool) -> Result<Backend> {
        if let Some(spec) = backend.opened_mut().same_name_record.clone() {
            let gone = self.require_gone(&spec).await?;
            if !dry_run {
                gone.forget().await?;
                backend.opened_mut().same_name_record = None;
            }
        }
        Ok(backend)
    }
}

/// Whether the cluster's head says that it has been in that location.
async fn has_been_in(backend: &Backend, location: &str) -> Result<bool> {
    let Backend::Machines(cluster) = backend else {
        return Ok(false);
    };
    let view = observe(cluster, &ObserveOptions::HEAD).await?;
    let applied = read_head(cluster, view.head_shell().as_ref(), false)
        .await?
        .applied;
    Ok(applied.is_some_and(|applied| {
        applied
            .places
            .iter()
            .any(|place| place.location == location)
    }))
}
