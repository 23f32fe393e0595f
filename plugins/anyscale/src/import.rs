//! `raylift import`: a cluster file for a workspace, or for the file that `anyscale workspace_v2 create` reads.

use raylift_sdk::json::{items, text};
use raylift_sdk::{Error, ErrorKind, Host, Imported, Result};
use serde_json::{Map, Value, json};

use crate::api::{Api, essence};
use crate::compute::{CROSS_ZONE, Compute};
use crate::config::Config;
use crate::environment::Build;
use crate::place::Place;
use crate::workspace::Target;

/// What is no number stays as it was typed, for `validate` to report.
fn autosuspend(minutes: Value) -> Value {
    match minutes.as_i64() {
        Some(..=0) => "off".into(),
        _ => minutes,
    }
}

pub(crate) fn from_workspace(host: &dyn Host, name: &str, section: &Value) -> Result<Imported> {
    let config: Config = raylift_sdk::provider_section(section)?;
    let api = Api::new(host, config.host.as_deref())?;
    let place = Place::find(&api, &config)?;
    let missing = || {
        let message = format!(
            "the project `{}` has no workspace `{name}`",
            place.project_name
        );
        Error::new(ErrorKind::NotFound, message)
            .hint("choose another project with `--set project=NAME`")
    };
    let session = Target::find(&api, &place.project_id, name)?
        .ok_or_else(missing)?
        .session;
    let mut provider = json!({
        "type": "anyscale", "host": config.host, "project": place.project_name, "cloud": session.cloud.name,
        "autosuspend_minutes": autosuspend(session.idle_timeout.into()),
        "allow_public_internet_traffic": session.allow_public_internet_traffic,
    });
    if let Some(own) = &session.build {
        let build = Build::get(&api, &own.id)?;
        if let Some(text) = &build.containerfile {
            provider["containerfile"] = text.as_str().into();
            provider["ray_version"] = build.ray_version.into();
        } else if build.config_json.is_null() && build.docker_image_name.is_some() {
            provider["image_uri"] = build.docker_image_name.into();
            provider["registry_login_secret"] = build.registry_login_secret.into();
            provider["ray_version"] = build.ray_version.into();
        } else {
            provider["environment"] = build.label().into();
        }
    }
    if let Some(id) = &session.compute_template_id {
        let compute = Compute::get(&api, id)?;
        provider["compute"] = match compute.anonymous {
            true => compute.as_inline(),
            false => compute.label().into(),
        };
    }
    Ok(Imported {
        config: json!({"cluster_name": name, "provider": essence(&provider)}),
        skipped: Vec::new(),
    })
}

/// Takes keys out of a part of the file, so that what is left can be reported.
struct Section(String, Map<String, Value>);

impl Section {
    fn of(path: &str, value: &Value) -> Self {
        Self(
            path.to_owned(),
            value.as_object().cloned().unwrap_or_default(),
        )
    }

    fn take(&mut self, key: &str) -> Value {
        self.1.shift_remove(key).unwrap_or_default()
    }

    fn finish(self, skipped: &mut Vec<String>) {
        skipped.extend(self.1.keys().map(|key| format!("{}{key}", self.0)));
    }
}

/// The keys that a head and a group of workers share, in the API's names.
fn node_type(node: &mut Section, name: Value) -> Value {
    let mut resources = json!({});
    for (resource, amount) in node.take("resources").as_object().into_iter().flatten() {
        *crate::compute::slot_of(&mut resources, resource) = amount.clone();
    }
    json!({
        "name": name, "instance_type": node.take("instance_type"), "resources": resources, "labels": node.take("labels"),
        "flags": node.take("flags"), "advanced_configurations_json": node.take("advanced_instance_config"),
    })
}

/// With the defaults of Anyscale's client.
fn compute(typed: &Value, skipped: &mut Vec<String>) -> Value {
    let mut config = Section::of("compute_config.", typed);
    let worker = |(at, typed): (usize, &Value)| {
        let mut group = Section::of(&format!("compute_config.worker_nodes.{at}."), typed);
        let name = Some(group.take("name"))
            .filter(Value::is_string)
            .unwrap_or(typed["instance_type"].clone());
        let (mut node, market) = (node_type(&mut group, name), group.take("market_type"));
        for (key, typed, default) in [
            ("min_workers", "min_nodes", 0),
            ("max_workers", "max_nodes", 10),
        ] {
            node[key] = group.1.shift_remove(typed).unwrap_or(default.into());
        }
        node["use_spot"] = text(&market).ends_with("SPOT").into();
        node["fallback_to_ondemand"] = (market == "PREFER_SPOT").into();
        group.finish(skipped);
        node
    };
    let workers: Vec<_> = items(&config.take("worker_nodes"))
        .iter()
        .enumerate()
        .map(worker)
        .collect();
    let (typed_head, selects) = (
        config.take("head_node"),
        config.take("auto_select_worker_config"),
    );
    let mut section = Section::of("compute_config.head_node.", &typed_head);
    let mut head = node_type(&mut section, "head-node".into());
    if typed_head["resources"].is_null() && (!workers.is_empty() || selects == true) {
        head["resources"] = json!({"cpu": 0, "gpu": 0});
    }
    let mut flags = Section::of("", &config.take("flags")).1;
    for (flag, key) in [
        ("min_resources", "min_resources"),
        ("max_resources", "max_resources"),
        (CROSS_ZONE, "enable_cross_zone_scaling"),
    ] {
        flags.extend(
            config
                .1
                .shift_remove(key)
                .map(|value| (flag.to_owned(), value)),
        );
    }
    let inline = json!({
        "head_node_type": head, "worker_node_types": workers, "allowed_azs": config.take("zones"), "flags": flags,
        "auto_select_worker_config": selects, "advanced_configurations_json": config.take("advanced_instance_config"),
    });
    config.take("cloud");
    section.finish(skipped);
    config.finish(skipped);
    inline
}

pub(crate) fn from_file(objects: Vec<Value>) -> Result<Imported> {
    let [typed @ Value::Object(_)] = &objects[..] else {
        return Err(Error::new(
            ErrorKind::InvalidConfig,
            "a workspace's file is one mapping",
        ));
    };
    let (mut file, mut skipped) = (Section::of("", typed), Vec::new());
    let name = file.take("name");
    if !name.is_string() {
        return Err(Error::new(
            ErrorKind::InvalidConfig,
            "a workspace's file needs a `name`",
        ));
    }
    let mut provider = json!({"type": "anyscale", "autosuspend_minutes": autosuspend(file.take("idle_termination_minutes"))});
    for key in [
        "project",
        "cloud",
        "image_uri",
        "registry_login_secret",
        "ray_version",
    ] {
        provider[key] = file.take(key);
    }
    if provider["cloud"].is_null() {
        provider["cloud"] = typed["compute_config"]["cloud"].clone();
    }
    provider["compute"] = match file.take("compute_config") {
        inline @ Value::Object(_) => compute(&inline, &mut skipped),
        name => name,
    };
    if let Some(path) = file.take("containerfile").as_str() {
        skipped.push(format!(
            "containerfile: put the text of `{path}` in `provider.containerfile`"
        ));
    }
    if typed["image_uri"].is_null() && typed["containerfile"].is_null() {
        skipped.push("the default image: a new workspace needs `image_uri`, or `python_version` and `ray_version`".into());
    }
    file.finish(&mut skipped);
    Ok(Imported {
        config: json!({"cluster_name": name, "provider": essence(&provider)}),
        skipped,
    })
}
