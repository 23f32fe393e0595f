//! Checking and removing what `prepare` made for one cluster.

use raylift_sdk::json::text;
use raylift_sdk::{Cluster, Result, Step, tag};
use serde_json::{Value, json};

use crate::api::{Api, EC2, Tolerate, filter, tag_of};
use crate::data::Data;
use crate::rules::{self, MADE};
use crate::{Aws, cloudwatch, instance};

/// The default images are published anew every few days.
const CURRENT_FOR_MS: u64 = 24 * 3600 * 1000;
/// A terminated instance holds on to its security group for a moment.
const MAX_WAITS: u64 = 10;
const WAIT_MS: u32 = 2000;

pub(crate) fn is_current(cluster: &Cluster<Aws>) -> Result<bool> {
    let data = Data::of(cluster)?;
    if data.may_change || data.prepared_at_ms + CURRENT_FOR_MS < cluster.host.now_ms() {
        return Ok(false);
    }
    let Some(group) = &data.group else {
        return Ok(true);
    };
    let listed =
        rules::list(Api::of(cluster), &[&group.id]).tolerate(&["InvalidGroup.NotFound"])?;
    let listed = listed.unwrap_or_default();
    let difference = group.compare(&listed, &[]);
    Ok(!listed.is_empty() && difference.missing.is_empty() && difference.unwanted.is_empty())
}

pub(crate) fn clean_up(cluster: &Cluster<Aws>) -> Result<Step<Vec<String>>> {
    let api = Api::of(cluster);
    let waits = cluster
        .resume
        .as_ref()
        .and_then(Value::as_u64)
        .unwrap_or_default();
    for group in own_groups(cluster)? {
        let id = text(&group["GroupId"]);
        if !instance::describe(
            api,
            vec![filter("instance.group-id", [id]), instance::live()],
        )?
        .is_empty()
        {
            continue;
        }
        let deleted = api.send(EC2.call("DeleteSecurityGroup", json!({"GroupId": id})));
        match deleted.tolerate(&["InvalidGroup.NotFound"]) {
            Ok(_) => {}
            Err(failure) if failure.code == "DependencyViolation" && waits < MAX_WAITS => {
                let message = "waiting for EC2 to release the security group";
                return Ok(Step::pending(message, WAIT_MS, json!(waits + 1)));
            }
            Err(failure) if failure.code == "DependencyViolation" || failure.is_forbidden() => {
                let why = failure.error.message;
                api.warn(&format!(
                    "the security group `{id}` stays, which costs nothing: {why}"
                ));
            }
            Err(failure) => return Err(failure.into()),
        }
    }
    let mut billed = kept_volumes(cluster)?;
    billed.extend(cloudwatch::clean_up(cluster)?);
    Ok(Step::Done(billed))
}

/// Those that raylift made, for this cluster or under the name that its file gives.
fn own_groups(cluster: &Cluster<Aws>) -> Result<Vec<Value>> {
    let input = json!({"Filter": [filter("tag-key", [MADE])]});
    let groups = Api::of(cluster).list("DescribeSecurityGroups", input, "SecurityGroupInfo");
    let mut groups = groups.if_permitted()?.unwrap_or_default();
    let name = cluster.provider.group_name(&cluster.name);
    groups.retain(|group| {
        group["GroupName"] == name || tag_of(group, tag::CLUSTER) == Some(&cluster.name)
    });
    Ok(groups)
}

fn kept_volumes(cluster: &Cluster<Aws>) -> Result<Vec<String>> {
    let of_cluster = filter(&format!("tag:{}", tag::CLUSTER), [&cluster.name]);
    let input = json!({"Filter": [of_cluster, filter("status", ["available"])]});
    let volumes = Api::of(cluster).list("DescribeVolumes", input, "VolumeSet");
    let describe = |volume: &Value| {
        let (id, size) = (text(&volume["VolumeId"]), text(&volume["Size"]));
        format!("the volume `{id}` of {size} GiB, which `DeleteOnTermination: false` has kept")
    };
    Ok(volumes
        .if_permitted()?
        .iter()
        .flatten()
        .map(describe)
        .collect())
}
