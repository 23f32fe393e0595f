//! What a cluster file says about its controller.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Config;
use crate::diagnostic::{Diagnostic, child};
use crate::manifest::{Manifest, Reach};
use crate::resources::{Offer, Resources};

/// Where the controller runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Autoscaler {
    Head,
    Here,
    /// A tenant's, whatever its file says but `off`.
    Server,
    Off,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Autostop {
    pub action: Ending,
    pub idle_minutes: Option<f64>,
    pub max_age_minutes: Option<f64>,
    pub max_cost: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Delete,
    Stop,
}

fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

impl Autostop {
    pub fn idle(&self) -> Option<Duration> {
        self.idle_minutes.map(|minutes| seconds(minutes * 60.0))
    }

    pub fn max_age(&self) -> Option<Duration> {
        self.max_age_minutes.map(|minutes| seconds(minutes * 60.0))
    }
}

fn resolve(typed: Option<Autoscaler>, starts_ray: bool, reach: Reach, hosted: bool) -> Autoscaler {
    match (typed, reach) {
        _ if hosted && typed.map_or(starts_ray, |typed| typed != Autoscaler::Off) => {
            Autoscaler::Server
        }
        // The head of a cluster on this machine is here.
        (Some(Autoscaler::Head), Reach::Local) => Autoscaler::Here,
        (Some(typed), _) => typed,
        (None, Reach::Ssh) if starts_ray => Autoscaler::Head,
        (None, Reach::Local) if starts_ray => Autoscaler::Here,
        (None, _) => Autoscaler::Off,
    }
}

impl Config {
    pub fn autoscaler(&self, manifest: &Manifest, hosted: bool) -> Autoscaler {
        resolve(
            self.raylift.autoscaler,
            self.raylift.wait_for_ray,
            manifest.reach,
            hosted,
        )
    }

    pub fn offer(&self, node_type: &str) -> Offer {
        let of_type = &self.available_node_types[node_type];
        let host = |own: &Map<String, Value>| -> Resources {
            let all = of_type.resources.iter().chain(own);
            all.filter_map(|(name, amount)| Some((name.clone(), amount.as_f64()?)))
                .collect()
        };
        let labels = of_type
            .labels
            .iter()
            .filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned())));
        Offer {
            hosts: match of_type.host_resources.as_slice() {
                [] => vec![host(&Map::new())],
                hosts => hosts.iter().map(host).collect(),
            },
            labels: labels.collect(),
            idle_timeout: seconds(
                of_type
                    .idle_timeout_s
                    .unwrap_or(self.idle_timeout_minutes * 60.0),
            ),
            priority: of_type.priority as i64,
        }
    }
}

/// Refuses an `autostop` that has no limit.
pub fn check_limits(config: &Value) -> Option<Diagnostic> {
    let autostop = &config["raylift"]["autostop"];
    let has_none = ["idle_minutes", "max_age_minutes", "max_cost"]
        .iter()
        .all(|key| autostop[key].is_null());
    (autostop.is_object() && has_none).then(|| {
        Diagnostic::error(
            "/raylift/autostop",
            "`autostop` needs `idle_minutes`, `max_age_minutes` or `max_cost`",
        )
    })
}

/// Refuses what nothing would carry out. It tolerates values of the wrong type.
pub fn check(
    config: &Value,
    manifest: &Manifest,
    can_suspend: bool,
    hosted: bool,
) -> Vec<Diagnostic> {
    let (options, provider, mut found) = (&config["raylift"], &manifest.name, Vec::new());
    let (typed, starts_ray) = (
        Autoscaler::deserialize(&options["autoscaler"]).ok(),
        options["wait_for_ray"] != false,
    );
    let place = resolve(typed, starts_ray, manifest.reach, hosted);
    let turn_on = format!(
        "set `raylift.autoscaler: {}`",
        if manifest.reach == Reach::Ssh {
            "head"
        } else {
            "here"
        }
    );
    if place == Autoscaler::Head && manifest.reach == Reach::None {
        let message =
            format!("`{provider}` gives no access to the head, so no autoscaler can run there");
        found.push(Diagnostic::error("/raylift/autoscaler", message).hint("use `here` or `off`"));
    }
    if place == Autoscaler::Off && config["file_mounts_sync_continuously"] == true {
        let message = "nothing keeps the files in sync, since the cluster has no autoscaler";
        found.push(Diagnostic::warning("/file_mounts_sync_continuously", message).hint(&turn_on));
    }

    let (autostop, at) = (&options["autostop"], "/raylift/autostop");
    if !autostop.is_object() {
        return found;
    }
    found.extend(check_limits(config));
    if place == Autoscaler::Off {
        let message = "nothing would enforce `autostop`, since the cluster has no autoscaler";
        found.push(Diagnostic::error(at, message).hint(turn_on));
    } else if place == Autoscaler::Here && manifest.reach != Reach::Local {
        found.push(Diagnostic::warning(
            at,
            "`autostop` is enforced only while this machine is awake and connected",
        ));
    }
    if !starts_ray && !autostop["idle_minutes"].is_null() {
        let message = "without Ray, nothing can tell whether the cluster is idle";
        found.push(
            Diagnostic::error(&child(at, "idle_minutes"), message).hint("use `max_age_minutes`"),
        );
    }
    if autostop["action"] == "stop" && !can_suspend {
        let message = format!("`{provider}` cannot stop machines and keep their disks");
        found.push(Diagnostic::error(&child(at, "action"), message).hint("use `action: delete`"));
    }
    found
}
