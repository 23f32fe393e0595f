//! Boot images, and what takes the place of the one that Ray's files name.

use raylift_sdk::http::Request;
use raylift_sdk::{Cluster, Level};
use serde_json::Value;

use crate::Gcp;
use crate::api::{Api, items, part_after};
use crate::config::NodeConfig;

/// Ray's default, and so raylift's. A machine is replaced when its `node_config` changes, so the name
/// stays there, and the image is exchanged only in the request that creates a machine.
const RETIRED: &str = "projects/deeplearning-platform-release/global/images/family/common-cpu";
const REPLACEMENT: &str = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64";
const SOURCE: &str = "/initializeParams/sourceImage";

pub(crate) fn of(node: &NodeConfig) -> impl Iterator<Item = &str> {
    let disks = node.get("disks").map_or(&[][..], items);
    disks
        .iter()
        .filter_map(|disk| disk.pointer(SOURCE)?.as_str())
}

/// The project that has an image, or an image family.
pub(crate) fn project_of<'a>(api: &Api<'a>, image: &'a str) -> &'a str {
    part_after(image, "projects").unwrap_or(api.project)
}

pub(crate) fn get(api: &Api, image: &str) -> Request {
    let name = image.rsplit_once("images/").map_or(image, |(_, name)| name);
    let path: Vec<_> = ["global", "images"]
        .into_iter()
        .chain(name.split('/'))
        .collect();
    api.in_project(project_of(api, image)).compute("GET", &path)
}

/// Asks whether the retired family still has an image, if the file names it.
pub(crate) fn get_retired(api: &Api, cluster: &Cluster<Gcp>) -> Option<Request> {
    let mut images = cluster
        .node_types
        .values()
        .flat_map(|node_type| of(&node_type.node_config));
    images
        .any(|image| image.ends_with(RETIRED))
        .then(|| get(api, RETIRED))
}

pub(crate) fn warn_of_replacement(api: &Api) {
    let message = "Google has retired the image family `common-cpu`, so new machines boot Ubuntu 24.04 in its place, which has no conda";
    api.host.log(Level::Warning, message);
}

/// The image that a new machine boots where the file names this one.
pub(crate) fn in_use<'a>(cluster: &Cluster<Gcp>, image: &'a str) -> &'a str {
    if cluster.data["replaces_image"] == true && image.ends_with(RETIRED) {
        REPLACEMENT
    } else {
        image
    }
}

pub(crate) fn replace_retired(cluster: &Cluster<Gcp>, instance: &mut Value) {
    let disks = instance
        .get_mut("disks")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten();
    for source in disks.filter_map(|disk| disk.pointer_mut(SOURCE)) {
        if let Some(image) = source.as_str() {
            *source = in_use(cluster, image).into();
        }
    }
}
