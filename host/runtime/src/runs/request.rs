//! What a watcher needs besides the record. It may hold secrets, so it is deleted when the run is over.

use std::collections::BTreeMap;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::Config;
use raylift_core::text::Secret;
use raylift_ray::submission::Submission;
use raylift_sys::{Environment, files};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::run_store::RunDirectory;
use crate::spec::{ClusterSpec, InlineCredentials};

/// A cluster file as it was when the run began, so a later edit changes no attempt.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredFile {
    pub(super) spec: ClusterSpec,
    given: BTreeMap<String, String>,
}

fn config_from(json: Value) -> Result<Config> {
    Config::try_from(json)
        .map_err(|problem| Error::new(ErrorKind::InvalidConfig, format!("{problem}")))
}

impl StoredFile {
    pub(super) fn new(spec: ClusterSpec, given: &InlineCredentials) -> Self {
        let exposed = |(name, value): (&String, &Secret)| (name.clone(), value.expose().to_owned());
        Self {
            spec,
            given: given.iter().map(exposed).collect(),
        }
    }

    /// Asks a managed platform to remove the cluster once it has had no work for this long.
    pub(super) fn end_when_idle(&mut self, minutes: f64) -> Result<()> {
        let mut json: Value = self.spec.config.json().clone();
        json["raylift"]["for_run"] = json!({"idle_minutes": minutes});
        self.spec.config = config_from(json)?;
        Ok(())
    }

    pub(super) fn given(&self) -> InlineCredentials {
        self.given
            .iter()
            .map(|(name, value)| (name.clone(), Secret::new(value)))
            .collect()
    }

    /// The spec under this name, with what earlier clusters have cost taken from its `max_cost`.
    pub(super) fn spec_for(&self, name: &str, spent: f64) -> Result<ClusterSpec> {
        let mut json: Value = self.spec.config.json().clone();
        json["cluster_name"] = name.into();
        if let Some(limit) = self
            .spec
            .config
            .raylift
            .autostop
            .and_then(|rule| rule.max_cost)
        {
            if spent >= limit {
                let message = format!("the run has reached the file's `max_cost` of {limit}");
                return Err(Error::new(ErrorKind::Other, message));
            }
            json["raylift"]["autostop"]["max_cost"] = (limit - spent).into();
        }
        Ok(ClusterSpec {
            config: config_from(json)?,
            prepared: None,
            ..self.spec.clone()
        })
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredRequest {
    pub(super) submission: Submission,
    /// One for each of the record's places.
    pub(super) files: Vec<StoredFile>,
}

fn label(run: &RunDirectory) -> String {
    format!("the request of run {}", run.id)
}

impl StoredRequest {
    pub(super) fn write(&self, env: &Environment, run: &RunDirectory) -> Result<()> {
        for (name, contents) in &self.submission.packages {
            files::write_durable(&run.path.join("packages").join(name), contents)?;
        }
        let text = json!(self).to_string();
        let text = env
            .tenant()
            .map(|tenant| tenant.cipher.close(&label(run), &text))
            .unwrap_or(text);
        Ok(files::write_durable(
            &run.path.join("request"),
            text.as_bytes(),
        )?)
    }

    pub(super) fn read(env: &Environment, run: &RunDirectory) -> Result<Self> {
        let mut text = fs_err::read_to_string(run.path.join("request"))?;
        if let Some(tenant) = env.tenant() {
            text = tenant.cipher.open(&label(run), &text)?;
        }
        // The reader's own words could quote a secret.
        serde_json::from_str(&text)
            .map_err(|_| Error::new(ErrorKind::Local, format!("{} is damaged", label(run))))
    }
}
