//! `raylift.environment`: the Python, Ray and packages that raylift installs on every node.

use std::sync::LazyLock;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Config;
use crate::diagnostic::Diagnostic;
use crate::text::version_numbers;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PythonEnvironment {
    pub python: Option<String>,
    pub ray: Option<String>,
    pub requirements: Option<Requirements>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Requirements {
    List(Vec<String>),
    /// A requirements file, or a project with a `uv.lock`.
    Path(String),
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged)]
pub(super) enum EnvironmentSetting {
    On(PythonEnvironment),
    Off(#[allow(dead_code, reason = "the schema allows only false")] bool),
}

/// When raylift installs an environment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EnvironmentUse<'a> {
    Always(&'a PythonEnvironment),
    /// The file installs nothing, and expects `ray` on the `PATH`.
    WhereRayIsMissing,
    Never,
}

impl PythonEnvironment {
    /// Ray as a requirement, with what its dashboard, jobs and client need.
    pub fn ray_requirement(&self) -> String {
        match self.ray.as_deref() {
            None => "ray[default]>=2.40".to_owned(),
            Some(version) if version.matches('.').count() == 1 => {
                format!("ray[default]=={version}.*")
            }
            Some(version) => format!("ray[default]=={version}"),
        }
    }
}

/// Whether these commands reach a `ray start` without doing anything that could put a Ray on the `PATH`.
fn starts_ray_from_path(commands: &[String]) -> bool {
    static ASSIGNMENTS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^\s*(export\s+)?(\w+=("[^"]*"|'[^']*'|\$\([^)]*\)|\S)*\s*)*"#)
            .expect("the pattern is valid")
    });
    for part in commands
        .iter()
        .flat_map(|command| command.split(['\n', ';', '&', '|']))
    {
        let assignments = ASSIGNMENTS.find(part).map_or("", |found| found.as_str());
        let mut words = part[assignments.len()..].split_whitespace();
        match (words.next(), words.next()) {
            _ if assignments
                .split_whitespace()
                .any(|word| word.starts_with("PATH=")) =>
            {
                return false;
            }
            (Some("ray"), Some("start")) => return true,
            (None | Some("ray" | "ulimit" | "true" | "echo" | "sleep" | "mkdir"), _) => {}
            _ => return false,
        }
    }
    false
}

impl Config {
    pub fn environment_use(&self) -> EnvironmentUse<'_> {
        self.environment_use_on(false)
    }

    /// `needs_python` says that the provider's image may have no Python in which setup commands could install Ray.
    pub fn environment_use_on(&self, needs_python: bool) -> EnvironmentUse<'_> {
        let has_own_setup = |(head, node_type): (bool, &String)| {
            let recipe = self.recipe(head, node_type);
            let has_commands = !recipe.initialization.is_empty()
                || !recipe.setup.is_empty()
                || !starts_ray_from_path(&recipe.start);
            recipe.container.is_some() || (has_commands && !needs_python)
        };
        let workers = self
            .available_node_types
            .iter()
            .filter(|(_, node_type)| node_type.max_workers > 0);
        let mut roles = workers
            .map(|(name, _)| (false, name))
            .chain([(true, &self.head_node_type)]);
        match &self.raylift.environment {
            Some(EnvironmentSetting::On(environment)) => EnvironmentUse::Always(environment),
            None if self.raylift.wait_for_ray && !roles.any(has_own_setup) => {
                EnvironmentUse::WhereRayIsMissing
            }
            _ => EnvironmentUse::Never,
        }
    }
}

pub(super) fn check(config: &Value, found: &mut Vec<Diagnostic>) {
    static VERSION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^\d+\.\d+(\.\w+)*$").expect("the pattern is valid"));
    let (environment, at) = (&config["raylift"]["environment"], "/raylift/environment");
    if environment.is_object()
        && config["docker"]["container_name"]
            .as_str()
            .is_some_and(|name| !name.is_empty())
    {
        found.push(
            Diagnostic::error(at, "`environment` cannot be used with `docker`")
                .hint("install the packages in the image, or in `setup_commands`"),
        );
    }
    for (key, example, oldest) in [("python", "3.12", [3, 9]), ("ray", "2.61.0", [2, 40])] {
        let message = match environment[key].as_str() {
            Some(version) if !VERSION.is_match(version) => {
                format!("`{key}` must be a version, such as \"{example}\"")
            }
            Some(version) if version_numbers(version)[..] < oldest[..] => {
                format!("`{key}` must be {}.{} or later", oldest[0], oldest[1])
            }
            _ => continue,
        };
        found.push(Diagnostic::error(&format!("{at}/{key}"), message));
    }
}

#[test]
fn only_a_plain_ray_start_gets_an_environment_by_default() {
    for (commands, expected) in [
        (
            &["ray stop", "ulimit -c unlimited; ray start --head"][..],
            true,
        ),
        (
            &[
                "ray stop || true",
                "export A='b c' && RAY_X=$(cat x) ray start",
            ],
            true,
        ),
        (&["source ~/venv/bin/activate; ray start"], false),
        (&["conda activate a && ray stop", "ray start"], false),
        (&["export PATH=/opt/ray/bin:$PATH; ray start"], false),
        (&["/opt/ray/bin/ray start"], false),
        (&["./start.sh"], false),
        (&["ray stop"], false),
    ] {
        let commands: Vec<_> = commands.iter().map(ToString::to_string).collect();
        assert_eq!(starts_ray_from_path(&commands), expected, "{commands:?}");
    }
}
