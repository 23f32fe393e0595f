//! The differences between two versions of a `RayCluster`, and the pods that each concerns.

use raylift_sdk::managed::{Change, Effect};
use serde_json::{Map, Value};

use crate::api::{items, text};
use crate::secrets;

/// The fields of a worker group that say how many there are.
pub(crate) const SCALING: [&str; 3] = ["replicas", "minReplicas", "maxReplicas"];
/// The other fields that no running pod depends on.
const HARMLESS: [&str; 4] = ["labels", "annotations", "rayVersion", "upgradeStrategy"];

#[derive(Clone, PartialEq)]
pub(crate) enum Scope {
    /// How many pods there are.
    Size,
    NewGroup,
    NoPod,
    Group(String),
    AllPods,
}

pub(crate) struct Edit {
    pub(crate) change: Change,
    pub(crate) scope: Scope,
}

/// An update for each field that differs, under a short path.
pub(crate) fn differences(path: &str, before: &Value, after: &Value) -> Vec<Change> {
    let tidy = |mut change: Change| {
        change.path = change
            .path
            .replace(".template.spec.containers.", ".")
            .replace(".template.spec.", ".");
        let may_be_secret = change
            .path
            .split('.')
            .any(|key| key == "env" || key.to_lowercase().contains("password"));
        if may_be_secret || change.path.ends_with(".py") {
            change.hidden()
        } else {
            change
        }
    };
    Change::between(Effect::Update, path, before, after)
        .into_iter()
        .map(tidy)
        .collect()
}

/// With this strategy KubeRay itself restarts all pods when the spec changes in anything but sizes.
fn recreates(object: &Value) -> bool {
    object["spec"]["upgradeStrategy"]["type"] == "Recreate"
}

/// The pods that read a value of the cluster's `Secret`, which has changed.
pub(crate) fn for_secret(object: &Value, key: &str) -> Edit {
    let group = items(&object["spec"]["workerGroupSpecs"])
        .iter()
        .find(|group| secrets::is_read_by(group, key));
    let group = group
        .filter(|_| !recreates(object))
        .map(|group| text(&group["groupName"]).to_owned());
    let change = Change::field(Effect::Update, &format!("secrets.env.{key}"), (), ())
        .because("its value has changed");
    Edit {
        change,
        scope: group.map_or(Scope::AllPods, Scope::Group),
    }
}

/// A `RayCluster` under the paths that a plan shows, and its worker groups by name.
fn parts(object: &Value) -> (Value, Map<String, Value>) {
    let mut rest = object["spec"].as_object().cloned().unwrap_or_default();
    let (head, workers) = (
        rest.shift_remove("headGroupSpec"),
        rest.shift_remove("workerGroupSpecs"),
    );
    rest.insert("head".into(), head.into());
    rest.extend(["labels", "annotations"].map(|key| (key.into(), object["metadata"][key].clone())));
    let named = |group: &Value| (text(&group["groupName"]).to_owned(), group.clone());
    (
        rest.into(),
        items(&workers.unwrap_or_default())
            .iter()
            .map(named)
            .collect(),
    )
}

pub(crate) fn between(before: &Value, after: &Value) -> Vec<Edit> {
    let recreates = recreates(after);
    let ((mut before, mut old_groups), (mut after, new_groups)) = (parts(before), parts(after));
    let mut edits = Vec::new();
    let mut add = |scope: Scope, changes: Vec<Change>| {
        edits.extend(changes.into_iter().map(|change| Edit {
            change,
            scope: scope.clone(),
        }))
    };
    let whole = |group: &str, how| {
        vec![Change::field(Effect::Update, &format!("workers.{group}"), (), ()).because(how)]
    };

    for key in HARMLESS {
        add(
            Scope::NoPod,
            differences(key, &before[key].take(), &after[key].take()),
        );
    }
    add(Scope::AllPods, differences("", &before, &after));
    for (group, mut new) in new_groups {
        let Some(mut old) = old_groups.shift_remove(&group) else {
            add(Scope::NewGroup, whole(&group, "added"));
            continue;
        };
        let path = format!("workers.{group}");
        for key in SCALING {
            add(
                Scope::Size,
                differences(&format!("{path}.{key}"), &old[key].take(), &new[key].take()),
            );
        }
        // The autoscaler reads it from the `RayCluster` each time.
        let key = "idleTimeoutSeconds";
        add(
            Scope::NoPod,
            differences(&format!("{path}.{key}"), &old[key].take(), &new[key].take()),
        );
        add(Scope::Group(group), differences(&path, &old, &new));
    }
    old_groups.keys().for_each(|group| {
        add(
            Scope::Group(group.clone()),
            whole(group, "removed, with its pods"),
        )
    });
    let is_in_spec = |edit: &&mut Edit| {
        !["labels", "annotations"]
            .iter()
            .any(|key| edit.change.path.starts_with(key))
    };
    for edit in edits
        .iter_mut()
        .filter(is_in_spec)
        .filter(|edit| recreates && edit.scope != Scope::Size)
    {
        edit.scope = Scope::AllPods;
    }
    edits
}
