//! Finding a cluster's controller, on its head or on this machine.

use std::path::PathBuf;

use raylift_core::api::Result;
use raylift_core::config::controller::Autoscaler;
use raylift_remote::ssh::is_address;

use super::observe::View;
use crate::cluster::Cluster;
use crate::controller;
use crate::controller::channel::{ControllerChannel, ControllerProbe};

/// Tells this machine's controller from one that a colleague started for the same cluster.
pub(crate) fn controlling_machine(cluster: &Cluster) -> String {
    if cluster.autoscaler() == Autoscaler::Here {
        cluster.client_id()
    } else {
        String::new()
    }
}

/// The named hosts that the provider has just logged in to.
pub(crate) fn answering_hosts(cluster: &Cluster) -> Vec<String> {
    let answers = |host: &&String| {
        let connection = cluster.location.capabilities.connection(host, host, None);
        connection.was_tried() && connection.recent_failure().is_none()
    };
    let named = cluster
        .location
        .capabilities
        .grants
        .ssh_hosts()
        .iter()
        .filter(|_| cluster.autoscaler() == Autoscaler::Head);
    named
        .filter(|host| is_address(host))
        .filter(answers)
        .cloned()
        .collect()
}

pub(crate) fn local_controller_directory(cluster: &Cluster) -> PathBuf {
    controller::local_directory(&cluster.env.dirs, cluster.provider(), cluster.name())
}

pub(crate) fn local_channel(cluster: &Cluster) -> Result<ControllerChannel> {
    let directory = local_controller_directory(cluster);
    Ok(match cluster.hosting.clone() {
        Some(hosting) => ControllerChannel::Task {
            connector: cluster.connector.clone(),
            hosting,
            directory,
        },
        None => ControllerChannel::Local {
            user: cluster.env.local()?.clone(),
            reporter: cluster.reporter.clone(),
            program: Some(cluster.env.program.clone()),
            directory,
        },
    })
}

pub(crate) fn has_local_controller(cluster: &Cluster) -> bool {
    cluster.opened.same_name_record.is_none() && local_controller_directory(cluster).exists()
}

pub(crate) async fn probe_local_controller(cluster: &Cluster) -> Result<ControllerProbe> {
    if !has_local_controller(cluster) {
        return Ok(ControllerProbe::default());
    }
    Ok(ControllerProbe::parse(
        local_channel(cluster)?.call("show").await?.lines(),
    ))
}

/// Each place that has a controller's files, the file's own choice first.
pub(crate) fn installed_controllers<'a>(
    cluster: &Cluster,
    view: &'a View,
) -> Vec<(Autoscaler, ControllerChannel, &'a ControllerProbe)> {
    let (on_head, local) = (&view.head_files.controller, &view.local_controller);
    let mut found = Vec::new();
    if on_head.installed && !cluster.is_hosted() {
        found.extend(
            view.head_shell()
                .map(|shell| (Autoscaler::Head, ControllerChannel::Head(shell), on_head)),
        );
    }
    if local.installed {
        let place = if cluster.is_hosted() {
            Autoscaler::Server
        } else {
            Autoscaler::Here
        };
        found.extend(local_channel(cluster).map(|channel| (place, channel, local)));
    }
    found.sort_by_key(|(place, ..)| *place != cluster.autoscaler());
    found
}

pub(crate) fn controller_probe<'a>(
    cluster: &Cluster,
    view: &'a View,
) -> Option<&'a ControllerProbe> {
    installed_controllers(cluster, view)
        .first()
        .map(|(.., seen)| *seen)
}
