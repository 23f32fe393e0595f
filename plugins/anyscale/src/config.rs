//! What a cluster file may say. These types are also its schema.

use std::collections::BTreeMap;

use raylift_sdk::Normalized;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Cluster;

/// Anyscale's value for a cluster that is never suspended.
pub(crate) const NEVER: i64 = -1;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The project's name. By default, the cloud's default project.
    pub(crate) project: Option<String>,
    /// The cloud's name. By default, the project's, or else the organisation's default.
    pub(crate) cloud: Option<String>,
    /// Anyscale's address, in place of `ANYSCALE_HOST`.
    pub(crate) host: Option<String>,
    /// An API token, in place of your own login.
    #[allow(
        dead_code,
        reason = "the host reads it, and the plugin sees only a handle"
    )]
    token: Option<String>,
    /// The domain of the clusters' own hosts, where it is not `anyscaleuserdata.com`.
    #[allow(dead_code, reason = "the manifest reads it")]
    cluster_domain: Option<String>,
    /// The cluster environment: `NAME`, `NAME:REVISION`, or its contents.
    pub(crate) environment: Option<NameOr<InlineEnvironment>>,
    /// An image in a registry, or `anyscale/image/NAME:REVISION`.
    pub(crate) image_uri: Option<String>,
    /// The name of the cloud's secret with which Anyscale logs in to the registry of `image_uri`.
    pub(crate) registry_login_secret: Option<String>,
    /// The text of a Containerfile, which Anyscale builds.
    pub(crate) containerfile: Option<String>,
    /// An environment that builds Ray from its source.
    pub(crate) ray_source: Option<RaySource>,
    /// With `ray_version`, chooses Anyscale's default environment. Write it in quotes: "3.10".
    pub(crate) python_version: Option<String>,
    /// The version of Ray in `image_uri` or `containerfile`. With `python_version`, it chooses Anyscale's default environment.
    pub(crate) ray_version: Option<String>,
    /// The compute config: `NAME`, `NAME:VERSION`, or its contents in Anyscale's keys.
    pub(crate) compute: Option<NameOr<Map<String, Value>>>,
    /// Minutes without work after which Anyscale stops the cluster, or `off`.
    autosuspend_minutes: Value,
    /// Whether anyone may reach the cluster's Serve endpoints.
    pub(crate) allow_public_internet_traffic: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum NameOr<T> {
    Name(String),
    Inline(T),
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct InlineEnvironment {
    /// With a name, an edit makes a new revision. Without one, it makes a new environment.
    #[serde(skip_serializing)]
    pub(crate) name: Option<String>,
    /// The image that the build starts from.
    base_image: String,
    /// Variables for every node.
    env_vars: Option<BTreeMap<String, String>>,
    /// Packages to install with apt.
    debian_packages: Option<Vec<String>>,
    /// Packages for Python.
    python: Option<PythonPackages>,
    /// Commands that end the build.
    post_build_cmds: Option<Vec<String>>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PythonPackages {
    /// Requirements, as pip takes them.
    pip_packages: Option<Vec<String>>,
    /// Packages, as conda takes them.
    conda_packages: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RaySource {
    /// A commit of ray-project/ray. Write it in quotes.
    #[schemars(regex(pattern = r"^[0-9a-f]{4,40}$"))]
    pub(crate) commit: Option<String>,
    /// The number of a pull request of ray-project/ray.
    pub(crate) pull_request: Option<u32>,
    /// Build it again each time that the cluster starts.
    #[serde(default)]
    pub(crate) force_rebuild: bool,
    /// By default, Ray's nightly image for `python_version`.
    pub(crate) base_image: Option<String>,
}

/// One node type of a compute config.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    /// The cloud's name for the machine, such as `m5.2xlarge`.
    pub(crate) instance_type: Option<String>,
    /// Use spot machines.
    use_spot: Option<bool>,
    /// Use on-demand workers while there are no spot ones.
    fallback_to_ondemand: Option<bool>,
    /// Passed on to the cloud as it is.
    advanced_configurations_json: Option<Map<String, Value>>,
    /// Anyscale's own flags for this type.
    flags: Option<Map<String, Value>>,
}

impl Config {
    /// As Anyscale counts it. None where the file is silent, or wrong.
    pub(crate) fn autosuspend(&self) -> Option<i64> {
        match &self.autosuspend_minutes {
            // YAML reads a bare `off` as false.
            off if *off == false || off == "off" => Some(NEVER),
            minutes => minutes
                .as_i64()
                .filter(|minutes| (1..=i32::MAX.into()).contains(minutes)),
        }
    }
}

/// Takes `NAME:NUMBER` apart. None where what follows the colon is no number from 1.
pub(crate) fn numbered(typed: &str) -> Option<(&str, Option<u32>)> {
    match typed.rsplit_once(':') {
        Some((name, number)) => Some((
            name,
            Some(number.parse().ok().filter(|number| *number > 0)?),
        )),
        None => Some((typed, None)),
    }
    .filter(|(name, _)| !name.trim().is_empty())
}

/// What a schema cannot say.
pub(crate) fn check(cluster: &Cluster) -> Normalized {
    let (config, mut found) = (&cluster.provider, Normalized::default());
    if cluster.name.contains(['*', '?', '[', ']', '%', '\\']) {
        found.error(
            "/cluster_name",
            "Anyscale would read this name as a pattern",
            "use letters, digits, `-` and `_`",
        );
    }
    if config
        .host
        .as_ref()
        .is_some_and(|host| !host.starts_with("https://") && !host.starts_with("http://"))
    {
        found.error(
            "/provider/host",
            "this is not a URL",
            "start it with `https://`",
        );
    }
    if !config.autosuspend_minutes.is_null() && config.autosuspend().is_none() {
        found.error(
            "/provider/autosuspend_minutes",
            "this is neither a whole number from 1 nor `off`",
            "",
        );
    }
    for key in ["environment", "compute"] {
        if cluster.config["provider"][key]
            .as_str()
            .is_some_and(|typed| numbered(typed).is_none())
        {
            found.error(
                &format!("/provider/{key}"),
                "this is neither `NAME` nor `NAME:NUMBER`",
                "numbers start at 1",
            );
        }
    }
    check_environment(config, &mut found);
    check_compute(cluster, &mut found);
    found
}

fn check_environment(config: &Config, found: &mut Normalized) {
    let brings_image = config.image_uri.is_some() || config.containerfile.is_some();
    let is_instruction = |line: &str| line.trim_start().to_uppercase().starts_with("FROM ");
    if config
        .containerfile
        .as_ref()
        .is_some_and(|text| !text.lines().any(is_instruction))
    {
        found.error(
            "/provider/containerfile",
            "this has no `FROM` line",
            "write the Containerfile's text here, after a `|`, and not its path",
        );
    }
    let is_of_uri = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    if config
        .image_uri
        .as_ref()
        .is_some_and(|uri| uri.is_empty() || uri.contains("://") || !uri.chars().all(is_of_uri))
    {
        found.error(
            "/provider/image_uri",
            "this is not an image's name",
            "write `[REGISTRY/]REPOSITORY[:TAG]`",
        );
    }
    if config.registry_login_secret.is_some() && config.image_uri.is_none() {
        found.error(
            "/provider/registry_login_secret",
            "`registry_login_secret` needs an `image_uri`",
            "",
        );
    }
    let ways = [
        ("image_uri", config.image_uri.is_some()),
        ("containerfile", config.containerfile.is_some()),
        ("environment", config.environment.is_some()),
        ("ray_source", config.ray_source.is_some()),
        ("ray_version", config.ray_version.is_some() && !brings_image),
        (
            "python_version",
            config.python_version.is_some() && brings_image,
        ),
    ];
    if let [(first, _), (second, _), ..] =
        ways.iter().filter(|(_, given)| *given).collect::<Vec<_>>()[..]
    {
        found.error(
            &format!("/provider/{second}"),
            format!("`{first}` chooses the environment already"),
            "keep one",
        );
    }
    match (
        &config.python_version,
        &config.ray_version,
        &config.ray_source,
    ) {
        _ if brings_image => {}
        (None, Some(_), _) => found.error(
            "/provider/ray_version",
            "`ray_version` needs a `python_version`",
            "",
        ),
        (Some(_), None, None) => found.error(
            "/provider/python_version",
            "`python_version` needs a `ray_version` or a `ray_source`",
            "",
        ),
        (
            ..,
            Some(RaySource {
                commit: None,
                pull_request: None,
                ..
            }),
        ) => found.error(
            "/provider/ray_source",
            "`ray_source` needs a `commit` or a `pull_request`",
            "",
        ),
        _ => {}
    }
}

fn check_compute(cluster: &Cluster, found: &mut Normalized) {
    if let Some(NameOr::Inline(inline)) = &cluster.provider.compute
        && !inline.get("head_node_type").is_some_and(Value::is_object)
    {
        let hint = "write `head_node_type: {name: head, instance_type: m5.2xlarge}`";
        found.error(
            "/provider/compute",
            "a compute config needs a `head_node_type`",
            hint,
        );
    }
    if cluster.node_types.is_empty() {
        for key in ["min_workers", "max_workers"]
            .into_iter()
            .filter(|key| !cluster.config[key].is_null())
        {
            found.error(
                &format!("/{key}"),
                format!("`{key}` needs `available_node_types`"),
                "or set it in the compute config",
            );
        }
    } else if cluster.provider.compute.is_some() {
        found.error(
            "/provider/compute",
            "`available_node_types` gives the compute config already",
            "keep one",
        );
    }
    for (name, node_type) in &cluster.node_types {
        let (config, at) = (&node_type.node_config, Normalized::node_type(name));
        if config.instance_type.is_none() {
            found.error(
                &format!("{at}/node_config"),
                format!("`{name}` needs an `instance_type`"),
                "",
            );
        }
        if name == cluster.head_node_type() && config.use_spot == Some(true) {
            found.error(
                &format!("{at}/node_config/use_spot"),
                "Anyscale's heads cannot be spot instances",
                "",
            );
        }
    }
}
