//! What the file says to do on one kind of node, once every override is applied.

use serde_json::{Map, Value};

use super::{Config, NodeType};

#[derive(Debug, Clone)]
pub struct Recipe {
    pub initialization: Vec<String>,
    pub container: Option<Container>,
    pub setup: Vec<String>,
    pub start: Vec<String>,
    pub resources: Map<String, Value>,
    pub labels: Map<String, Value>,
}

#[derive(Debug, Clone)]
pub struct Container {
    /// `docker` or `podman`.
    pub engine: &'static str,
    pub name: String,
    pub image: String,
    pub pull: bool,
    /// Pieces of a shell command, as Ray takes them.
    pub run_options: Vec<String>,
    pub detect_runtime: bool,
    pub detect_shm_size: bool,
}

impl Container {
    /// One that is only entered, and never started.
    pub fn running(engine: &'static str, name: String) -> Self {
        Self {
            engine,
            name,
            image: String::new(),
            pull: false,
            run_options: Vec::new(),
            detect_runtime: false,
            detect_shm_size: false,
        }
    }
}

impl Config {
    /// As in Ray, a type's own commands and Docker settings apply to its workers, not to the head.
    pub fn recipe(&self, head: bool, node_type: &str) -> Recipe {
        let none = NodeType::default();
        let of_type = self.available_node_types.get(node_type).unwrap_or(&none);
        let own = if head { &none } else { of_type };
        let docker = &self.docker;
        let (setup, start, image, run_options) = if head {
            (
                &self.head_setup_commands,
                &self.head_start_ray_commands,
                docker.head_image.as_ref(),
                Some(&docker.head_run_options),
            )
        } else {
            (
                own.worker_setup_commands
                    .as_ref()
                    .unwrap_or(&self.worker_setup_commands),
                &self.worker_start_ray_commands,
                own.docker
                    .worker_image
                    .as_ref()
                    .or(docker.worker_image.as_ref()),
                own.docker
                    .worker_run_options
                    .as_ref()
                    .or(docker.worker_run_options.as_ref()),
            )
        };
        let container = (!docker.container_name.is_empty()).then(|| Container {
            engine: if docker.use_podman {
                "podman"
            } else {
                "docker"
            },
            name: docker.container_name.clone(),
            image: image.unwrap_or(&docker.image).clone(),
            pull: own
                .docker
                .pull_before_run
                .or(docker.pull_before_run)
                .unwrap_or(true),
            run_options: docker
                .run_options
                .iter()
                .chain(run_options.into_iter().flatten())
                .cloned()
                .collect(),
            detect_runtime: !docker.disable_automatic_runtime_detection,
            detect_shm_size: !docker.disable_shm_size_detection,
        });
        Recipe {
            initialization: own
                .initialization_commands
                .as_ref()
                .unwrap_or(&self.initialization_commands)
                .clone(),
            container,
            setup: setup.clone(),
            start: start.clone(),
            resources: of_type.resources.clone(),
            labels: of_type.labels.clone(),
        }
    }
}
