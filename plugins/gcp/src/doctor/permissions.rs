//! The permissions that the caller lacks, and the roles that have them.

use std::collections::BTreeSet;

use raylift_sdk::http::Request;
use raylift_sdk::{Check, Cluster};
use serde_json::json;

use super::{problem, unchecked};
use crate::api::{Api, Failure, items, part_after};
use crate::prepare::subnet;
use crate::{Gcp, config};

const INSTANCE_ADMIN: &str = "roles/compute.instanceAdmin.v1";

/// The caller, as a policy names it.
fn member(api: &Api) -> String {
    let email = api
        .host
        .credential("google")
        .ok()
        .and_then(|login| login.account);
    match email {
        Some(email) if email.ends_with(".gserviceaccount.com") => format!("serviceAccount:{email}"),
        email => format!("user:{}", email.as_deref().unwrap_or("EMAIL")),
    }
}

fn missing<'a>(api: &Api, test: Request, wanted: &[&'a str]) -> Result<Vec<&'a str>, Failure> {
    let held = api.one(test.json(&json!({"permissions": wanted})))?;
    let is_missing = |name: &&str| !items(&held["permissions"]).iter().any(|one| one == name);
    Ok(wanted.iter().copied().filter(is_missing).collect())
}

pub(super) fn in_project(api: &Api, cluster: &Cluster<Gcp>) -> Vec<Check> {
    let mut wanted = vec![
        ("compute.instances.create", INSTANCE_ADMIN),
        ("compute.instances.delete", INSTANCE_ADMIN),
        ("compute.instances.list", INSTANCE_ADMIN),
        ("compute.instances.setLabels", INSTANCE_ADMIN),
        ("compute.instances.setMetadata", INSTANCE_ADMIN),
        ("compute.instances.setServiceAccount", INSTANCE_ADMIN),
        ("compute.instances.start", INSTANCE_ADMIN),
        ("compute.instances.stop", INSTANCE_ADMIN),
        ("compute.disks.create", INSTANCE_ADMIN),
        ("iam.serviceAccounts.actAs", "roles/iam.serviceAccountUser"),
    ];
    if config::has_tpus(cluster) {
        wanted
            .extend(["tpu.nodes.create", "tpu.nodes.delete"].map(|name| (name, "roles/tpu.admin")));
    }
    let for_ssh = [
        (
            cluster.provider.use_iap,
            (
                "iap.tunnelInstances.accessViaIAP",
                "roles/iap.tunnelResourceAccessor",
            ),
        ),
        (
            cluster.data["uses_os_login"] == true,
            (
                "compute.instances.osAdminLogin",
                "roles/compute.osAdminLogin",
            ),
        ),
    ];
    let for_ssh = for_ssh
        .into_iter()
        .filter_map(|(is_needed, one)| is_needed.then_some(one))
        .collect();
    let groups = [("permissions", wanted), ("permissions for SSH", for_ssh)].into_iter();
    groups
        .filter(|(_, wanted)| !wanted.is_empty())
        .map(|(subject, wanted)| check(api, subject, &wanted))
        .collect()
}

/// Each of `wanted` is a permission and a role that has it.
fn check(api: &Api, subject: &str, wanted: &[(&str, &str)]) -> Check {
    let (project, names) = (
        api.project,
        Vec::from_iter(wanted.iter().map(|(name, _)| *name)),
    );
    let test = api.manager(
        "POST",
        &["projects", &format!("{project}:testIamPermissions")],
    );
    let missing = match missing(api, test, &names) {
        Ok(missing) if missing.is_empty() => {
            return Check::new(
                subject,
                Ok(format!("you have the {} that this file needs", names.len())),
            );
        }
        Ok(missing) => missing,
        Err(failure) => return unchecked(subject, failure),
    };
    let roles = wanted
        .iter()
        .filter(|(name, _)| missing.contains(name))
        .map(|(_, role)| *role);
    let member = member(api);
    let grant = |role| {
        format!(
            "`gcloud projects add-iam-policy-binding {project} --member {member} --role {role}`"
        )
    };
    let commands: Vec<_> = BTreeSet::from_iter(roles).into_iter().map(grant).collect();
    let message = format!("you lack {} in the project", missing.join(", "));
    let check = Check::new(
        subject,
        problem(
            message,
            format!("ask an owner to run {}", commands.join(" and ")),
        ),
    );
    // These may also have been granted on a single account or instance.
    let is_certain = |name: &&str| name.starts_with("tpu.") || name.ends_with(".create");
    if missing.iter().any(is_certain) {
        check
    } else {
        check.only_warns()
    }
}

pub(super) fn on_shared_subnets(
    api: &Api,
    cluster: &Cluster<Gcp>,
    subnets: &BTreeSet<String>,
) -> Vec<Check> {
    let check = |link: &String| {
        let host = part_after(link, "projects").filter(|host| *host != api.project)?;
        let (name, region) = (link.rsplit('/').next()?, cluster.provider.region());
        let test = subnet::request(api, cluster, "POST", link, Some("testIamPermissions"));
        let may_use = match missing(api, test, &["compute.subnetworks.use"]) {
            Err(failure) if !failure.is_forbidden() => {
                return Some(unchecked("Shared VPC", failure));
            }
            missing => missing.is_ok_and(|missing| missing.is_empty()),
        };
        if may_use {
            return Some(Check::new(
                "Shared VPC",
                Ok(format!("you may use the subnet `{name}` of `{host}`")),
            ));
        }
        let member = member(api);
        Some(Check::new(
            "Shared VPC",
            problem(
                format!("`{member}` may not use the subnet `{name}` of the project `{host}`"),
                format!(
                    "ask that project's owner to run `gcloud compute networks subnets add-iam-policy-binding {name} --project {host} --region {region} --member {member} --role roles/compute.networkUser`"
                ),
            ),
        ))
    };
    subnets.iter().filter_map(check).collect()
}
