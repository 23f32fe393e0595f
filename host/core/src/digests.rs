//! What a node should have had done to it, and what it has had, as one digest per step.

use serde::Serialize;
use serde_json::{Value, json};

use crate::config::Config;
use crate::hash::digest;
use crate::manifest::Manifest;
use crate::tags::{self, Tags};

/// An empty digest means that the step is not done, or for `container` that there is none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct StepDigests {
    pub launch: String,
    pub files: String,
    pub container: String,
    pub setup: String,
    pub start: String,
}

impl StepDigests {
    /// The digests that `config` asks of a node. They hold only what every user of the file has
    /// alike: no local path, key, plugin version or result of `prepare`.
    ///
    /// `mounts` is a digest of the mounted files.
    pub fn wanted(
        config: &Config,
        head: bool,
        node_type: &str,
        mounts: &str,
        manifest: &Manifest,
    ) -> Self {
        let recipe = config.recipe(head, node_type);
        let mut node_config = config
            .available_node_types
            .get(node_type)
            .map(|found| found.node_config.clone())
            .unwrap_or_default();
        node_config.retain(|key, _| !manifest.placement_keys.contains(key));
        let of_provider = |key: &String| {
            Some((
                format!("provider.{key}"),
                config.json()["provider"].get(key)?.clone(),
            ))
        };
        node_config.extend(manifest.launch_keys.iter().filter_map(of_provider));
        let container = recipe.container.as_ref().map(|container| {
            let mut targets: Vec<_> = config
                .file_mounts
                .keys()
                .map(|target| target.trim_end_matches('/'))
                .collect();
            targets.sort_unstable();
            json!([
                container.engine,
                container.name,
                container.image,
                container.run_options,
                targets
            ])
        });
        // The head's setup may write the files that the workers copy from it.
        let from_head = (!head && !config.cluster_synced_files.is_empty())
            .then(|| json!([config.cluster_synced_files, config.head_setup_commands]));
        Self {
            launch: digest(&Value::Object(node_config)),
            files: digest(&json!([mounts, from_head])),
            container: container.as_ref().map(digest).unwrap_or_default(),
            setup: digest(&json!([recipe.initialization, recipe.setup])),
            start: digest(&json!([
                recipe.start,
                recipe.resources,
                recipe.labels,
                config.uses_token()
            ])),
        }
    }

    /// A new Python environment needs the setup commands again, and a restart. Its digest is appended to theirs, so that
    /// a cluster without one keeps its digests.
    #[must_use]
    pub fn with_environment(mut self, digest: &str) -> Self {
        if !digest.is_empty() {
            self.setup += &format!("-{digest}");
            self.start += &format!("-{digest}");
        }
        self
    }

    pub fn environment(&self) -> &str {
        self.start.split_once('-').unwrap_or_default().1
    }

    pub fn from_tags(tags: &Tags) -> Self {
        let digest = |key| tags.get(key).cloned().unwrap_or_default();
        Self {
            launch: digest(tags::LAUNCH),
            files: digest(tags::FILES),
            container: digest(tags::CONTAINER),
            setup: digest(tags::SETUP),
            start: digest(tags::START),
        }
    }

    pub fn to_tags(&self) -> Tags {
        tags::from([
            (tags::LAUNCH, &self.launch),
            (tags::FILES, &self.files),
            (tags::CONTAINER, &self.container),
            (tags::SETUP, &self.setup),
            (tags::START, &self.start),
        ])
    }
}
