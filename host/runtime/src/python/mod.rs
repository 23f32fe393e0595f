//! This machine's part in a cluster's Python environment: what is asked for, and uv for the nodes that lack it.

mod requirements;
mod uv;

use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::config::environment::PythonEnvironment;
use raylift_core::hash::digest;
use raylift_core::text::version_numbers;
use raylift_remote::scripts;
use raylift_sys::Environment;
use serde_json::json;

pub(crate) use self::requirements::RequirementFiles;
pub(crate) use self::uv::UvFinder;
use crate::archive::Archive;

/// Ray has no wheels for a Python before this one.
const OLDEST_PYTHON: [u32; 2] = [3, 9];

/// uv's variables that say where packages come from. Proxies are left out, since a node has its own network.
const INDEX_VARIABLES: [&str; 9] = [
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_HTTP_TIMEOUT",
    "UV_INSECURE_HOST",
    "UV_NATIVE_TLS",
    "UV_OFFLINE",
    "UV_PRERELEASE",
    "UV_PYTHON_INSTALL_MIRROR",
];

/// Those of the user's variables that uv gets on the nodes.
pub(crate) fn index_variables(env: &Environment) -> Vec<(&String, &String)> {
    let all = env.local().into_iter().flat_map(|user| &user.variables);
    all.filter(|(name, _)| name.starts_with("UV_INDEX") || INDEX_VARIABLES.contains(&name.as_str()))
        .collect()
}

/// Versions to use wherever the request allows them.
#[derive(Default)]
pub(crate) struct Preferences {
    pub(crate) python: Option<String>,
    pub(crate) ray: Option<String>,
    /// Of other packages, as requirements.
    pub(crate) packages: String,
}

impl Preferences {
    /// The Python and the Ray on the user's `PATH`, so that a driver on this machine can connect.
    pub(crate) async fn of_this_machine(env: &Environment) -> Self {
        let Ok(user) = env.local() else {
            return Self::default();
        };
        let asked = user
            .command("bash")
            .args(["--norc", "-c", scripts::DOCTOR])
            .output();
        let output = tokio::time::timeout(Duration::from_secs(20), asked)
            .await
            .ok()
            .and_then(Result::ok);
        let printed =
            String::from_utf8_lossy(&output.map(|output| output.stdout).unwrap_or_default())
                .into_owned();
        let value = |key| printed.lines().find_map(|line| line.strip_prefix(key));
        let python = value("python ")
            .map(version_numbers)
            .filter(|numbers| numbers.len() > 1 && numbers[..] >= OLDEST_PYTHON[..]);
        Self {
            python: python.map(|numbers| format!("{}.{}", numbers[0], numbers[1])),
            ray: value("ray ").map(str::to_owned),
            packages: String::new(),
        }
    }
}

/// The same for every user of one file.
pub(crate) fn environment_digest(
    environment: &PythonEnvironment,
    files: &RequirementFiles,
) -> String {
    digest(&json!([environment.python, environment.ray, files]))
}

/// The archive that `environment.sh` resolves.
pub(crate) fn request(
    environment: &PythonEnvironment,
    files: &RequirementFiles,
    preferred: &Preferences,
) -> Result<Vec<u8>> {
    let preferred_ray = preferred
        .ray
        .iter()
        .map(|version| format!("ray=={version}\n"));
    let own = [
        ("digest", environment_digest(environment, files)),
        ("python", environment.python.clone().unwrap_or_default()),
        // Setup commands and Ray's runtime environments expect pip.
        (
            "requirements.in",
            format!(
                "{}\npip\n{}",
                environment.ray_requirement(),
                files.requirements
            ),
        ),
        ("constraints.txt", files.constraints.clone()),
        (
            "preferred-python",
            preferred.python.clone().unwrap_or_default(),
        ),
        (
            "preferred.txt",
            preferred_ray.collect::<String>() + &preferred.packages,
        ),
    ];
    let mut archive = Archive::new();
    for (name, text) in &own {
        archive.add(name, text.as_bytes())?;
    }
    for (name, text) in &files.project {
        archive.add(&format!("project/{name}"), text.as_bytes())?;
    }
    archive.finish()
}
