//! Tagging, terminating, stopping and starting instances.

use raylift_sdk::json::{items, text};
use raylift_sdk::{Cluster, Error, ErrorKind, Result, Step, Tags, tag};
use serde_json::json;

use crate::api::{Api, EC2, Tolerate, filter, flag, is_passing};
use crate::config::invalid;
use crate::instance::{self, Instance, tagging};
use crate::{Aws, cloudwatch};

/// EC2 takes 200 values in all the filters of a request together.
const IDS_AT_ONCE: usize = 190;
const GONE: [&str; 1] = ["InvalidInstanceID.NotFound"];

/// Those of these instances that are the cluster's, and are not terminated.
fn find(cluster: &Cluster<Aws>, ids: &[String]) -> Result<Vec<Instance>> {
    let mut found = Vec::new();
    for ids in ids.chunks(IDS_AT_ONCE) {
        let filters = vec![filter("instance-id", ids), instance::live()];
        found.extend(instance::of_cluster(cluster, filters)?);
    }
    Ok(found)
}

pub(crate) fn set_tags(cluster: &Cluster<Aws>, id: &str, tags: &Tags) -> Result<Step<()>> {
    // EC2 would also tag an instance that is terminated.
    let Some(instance) = find(cluster, &[id.to_owned()])?.pop() else {
        return Err(Error::new(
            ErrorKind::NotFound,
            format!("the instance `{id}` is gone"),
        ));
    };
    if cluster.resume.is_none() {
        Api::of(cluster).send(tagging(&instance, tags))?;
    }
    Ok(match tags.get(tag::STATUS) {
        Some(status) if status == tag::UP_TO_DATE => cloudwatch::set_up_node(cluster, &instance),
        _ => Step::Done(()),
    })
}

/// One id that EC2 refuses fails its whole batch, so each is then tried alone.
fn for_each(api: Api, action: &'static str, ids: &[&String], harmless: &[&str]) -> Result<()> {
    let call = |ids: &[&String]| EC2.call(action, json!({"InstanceId": ids}));
    let mut first_error = None;
    for ids in ids.chunks(IDS_AT_ONCE) {
        let replies = match api.send(call(ids)) {
            Err(failure) if ids.len() > 1 && !is_passing(&failure.error) => {
                api.send_all(&Vec::from_iter(ids.chunks(1).map(call)))
            }
            reply => vec![reply],
        };
        let error = replies
            .into_iter()
            .find_map(|reply| reply.tolerate(harmless).err());
        first_error = first_error.or(error);
    }
    first_error.map_or(Ok(()), |failure| Err(failure.into()))
}

/// An instance that EC2 does not list yet is left for the host to ask about again.
pub(crate) fn terminate(cluster: &Cluster<Aws>, ids: &[String]) -> Result<()> {
    let (api, mut instances) = (Api::of(cluster), find(cluster, ids)?);
    instances.retain(|instance| !instance.is_ending());
    // First, since the caller may be running on one of them.
    cloudwatch::remove_alarms(cluster, &instances);
    cancel_persistent_requests(api, &instances)?;
    for instance in &instances {
        let volumes = items(&instance.fields["BlockDeviceMapping"])
            .iter()
            .map(|it| &it["Ebs"]);
        for volume in volumes.filter(|it| flag(&it["DeleteOnTermination"]) == Some(false)) {
            let (volume, id) = (text(&volume["VolumeId"]), &instance.id);
            api.warn(&format!(
                "the volume `{volume}` outlives `{id}`, and is still billed"
            ));
        }
    }
    let ids: Vec<_> = instances.iter().map(|instance| &instance.id).collect();
    for_each(api, "TerminateInstances", &ids, &GONE)
}

/// A persistent spot request would launch its instance again.
fn cancel_persistent_requests(api: Api, instances: &[Instance]) -> Result<()> {
    let ids = instances
        .iter()
        .map(|instance| instance.field("SpotInstanceRequestId"));
    let ids: Vec<_> = ids.filter(|id| !id.is_empty()).collect();
    for ids in ids.chunks(IDS_AT_ONCE) {
        let input = json!({"Filter": [filter("spot-instance-request-id", ids)]});
        let requests = api.list(
            "DescribeSpotInstanceRequests",
            input,
            "SpotInstanceRequestSet",
        );
        let requests = requests.if_permitted()?.unwrap_or_default();
        let persistent = requests
            .iter()
            .filter(|request| request["Type"] == "persistent");
        let ids: Vec<_> = persistent
            .map(|request| &request["SpotInstanceRequestId"])
            .collect();
        if !ids.is_empty() {
            api.send(EC2.call(
                "CancelSpotInstanceRequests",
                json!({"SpotInstanceRequestId": ids}),
            ))?;
        }
    }
    Ok(())
}

pub(crate) fn stop(cluster: &Cluster<Aws>, ids: &[String]) -> Result<()> {
    let instances = find(cluster, ids)?;
    let running = instances
        .iter()
        .filter(|instance| instance.state() == "running");
    let (able, unable): (Vec<_>, Vec<_>) = running.partition(|instance| instance.can_stop());
    let ids: Vec<_> = able.iter().map(|instance| &instance.id).collect();
    for_each(Api::of(cluster), "StopInstances", &ids, &GONE)?;
    unable.first().map_or(Ok(()), |instance| {
        let why = if instance.is_spot() {
            "is a spot instance"
        } else {
            "has no root volume on EBS"
        };
        Err(invalid(format!(
            "`{}` cannot be stopped, since it {why}",
            instance.id
        ))
        .hint("`raylift down` terminates it"))
    })
}

pub(crate) fn start(cluster: &Cluster<Aws>, ids: &[String]) -> Result<()> {
    let instances = find(cluster, ids)?;
    let stopped = instances
        .iter()
        .filter(|instance| instance.state() == "stopped");
    let ids: Vec<_> = stopped.map(|instance| &instance.id).collect();
    for_each(Api::of(cluster), "StartInstances", &ids, &[])
}
