//! The files that a cluster mounts.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;

use raylift_core::api::Result;
use raylift_core::config::controller::Autoscaler;
use raylift_core::shell::under_home;
use raylift_remote::node::docker;
use raylift_remote::node::mounts::{self, Mount};
use raylift_remote::node::transfer::pristine_directory;
use raylift_sys::files;

use crate::cluster::Cluster;

/// The mounted files at one time.
#[derive(Default)]
pub(crate) struct MountScan {
    pub(crate) mounts: Vec<Mount>,
    pub(crate) digest: String,
}

/// Whether the head has an untouched copy of the mounts for new workers. A continuous sync is
/// a request for the head's own edits.
pub(crate) fn keeps_pristine_copies(cluster: &Cluster) -> bool {
    let config = cluster.config();
    cluster.autoscaler() == Autoscaler::Head
        && config.max_workers > 0
        && !config.file_mounts_sync_continuously
}

pub(crate) fn find_mounts(cluster: &Cluster) -> Result<Vec<Mount>> {
    let (config, env) = (cluster.config(), &cluster.env);
    let Some(head) = &cluster.location.spec.on_head else {
        // On a server, `sync` changes the uploads in the record while the controller runs.
        let mut spec = Cow::Borrowed(&cluster.location.spec);
        if let Some(recorded) = (cluster.opened.is_controller && cluster.is_hosted())
            .then(|| cluster.recorded())
            .flatten()
        {
            spec.to_mut().uploads.extend(recorded.uploads);
        }
        let source = |typed: &String| Ok((typed.clone(), spec.path(env, typed)?));
        let sources = config
            .file_mounts
            .values()
            .map(source)
            .collect::<Result<HashMap<_, _>>>()?;
        return mounts::scan(config, |typed| sources[typed].clone());
    };
    let user = env.local()?;
    let in_container = config
        .recipe(true, &config.head_node_type)
        .container
        .is_some();
    let mount = |target: &String| {
        let pristine = head
            .pristine
            .as_ref()
            .map(|node| user.resolve(&pristine_directory(node, target)));
        let single = pristine
            .as_ref()
            .map(|directory| files::entries(&directory.with_added_extension("file")));
        let path = match under_home(target) {
            _ if let Some(path) = single
                .transpose()?
                .and_then(|mut files| files.pop())
                .or(pristine) =>
            {
                path
            }
            _ if in_container => docker::staging_path(config, target).into(),
            Some(rest) => user.home.join(rest),
            None => PathBuf::from(target),
        };
        Mount::of(config, target, fs_err::canonicalize(&path)?, &path)
    };
    head.mounts.iter().map(mount).collect()
}

pub(crate) async fn scan_mounts(cluster: &Cluster) -> Result<MountScan> {
    let cluster = cluster.clone();
    files::in_background(move || {
        let mut mounts = find_mounts(&cluster)?;
        let digest = mounts::read_all(&mut mounts, &cluster.env.dirs)?;
        for mount in mounts.iter_mut().filter(|_| !cluster.is_local()) {
            mount.prepare_patch(&cluster.env.dirs, &cluster.slug());
        }
        Ok(MountScan { mounts, digest })
    })
    .await
}
