//! `raylift doctor`: what a launch will need, with the `gcloud` command that supplies each thing.

pub(crate) mod firewall;
mod permissions;
mod quota;

use std::collections::BTreeSet;

use raylift_sdk::{Check, Cluster, Error, ErrorKind, Result, tag};

use crate::api::{Api, Failure, last_part, text};
use crate::private::ChosenSubnet;
use crate::{Gcp, config, images, inventory, private};

fn problem(message: String, hint: String) -> Result<String> {
    Err(Error::new(ErrorKind::InvalidConfig, message).hint(hint))
}

/// What could not be read may well be in order.
fn unchecked(subject: &str, failure: Failure) -> Check {
    let message = format!("this cannot be checked: {}", failure.error.message);
    Check::new(
        subject,
        Err(Error {
            message,
            ..failure.error
        }),
    )
    .only_warns()
}

/// The subnets that the file's machines will be in, as far as it says.
fn subnets(cluster: &Cluster<Gcp>) -> BTreeSet<String> {
    let own = cluster.node_types.values().filter_map(|node_type| {
        let node = &node_type.node_config;
        let interface = node
            .get("networkInterfaces")
            .map(|all| &all[0])
            .or(node.get("networkConfig"))?;
        interface["subnetwork"].as_str().map(str::to_owned)
    });
    own.chain(ChosenSubnet::of(cluster).map(|subnet| subnet.link))
        .collect()
}

/// `prepare` has used the others already.
fn apis(api: &Api, cluster: &Cluster<Gcp>) -> Vec<Check> {
    let (zone, endpoints) = (&cluster.provider.availability_zone, api.endpoints);
    let has_prices = endpoints.compute.is_none() || endpoints.cloudbilling.is_some();
    let [compute, tpu, billing] = api.some([
        Some(api.compute("GET", &[])),
        config::has_tpus(cluster).then(|| api.tpu("GET", &[zone, "nodes"]).query("pageSize", 1)),
        has_prices.then(|| api.skus().query("pageSize", 1)),
    ]);
    let check = |subject: &str, reply| match reply {
        Ok(_) => Check::new(subject, Ok("it is enabled".into())),
        Err::<_, Failure>(failure) if failure.is_disabled() => {
            Check::new(subject, Err(failure.into()))
        }
        Err(failure) => unchecked(subject, failure),
    };
    let needed = [("Compute Engine API", compute), ("TPU API", tpu)];
    (needed.into_iter())
        .filter_map(|(subject, reply)| Some(check(subject, reply?)))
        .chain(billing.map(|reply| check("Cloud Billing API", reply).only_warns()))
        .collect()
}

fn boot_images(api: &Api, cluster: &Cluster<Gcp>) -> Vec<Check> {
    let named = cluster
        .node_types
        .values()
        .flat_map(|node_type| images::of(&node_type.node_config));
    let named: BTreeSet<_> = named.map(|image| images::in_use(cluster, image)).collect();
    let replies = api.all(named.iter().map(|image| images::get(api, image)));
    let check = |(image, reply): (&str, crate::api::Reply)| {
        let project = images::project_of(api, image);
        let list = format!(
            "`gcloud compute images list --project {project} --no-standard-images` shows the current ones"
        );
        let found = match reply {
            Err(failure) if failure.status == 404 => {
                return Check::new(
                    "image",
                    problem(format!("there is no image `{image}`"), list),
                );
            }
            Err(failure) => return unchecked("image", failure),
            Ok(found) => found,
        };
        let name = last_part(&found["name"]);
        match text(&found["deprecated"]["state"]) {
            "" | "ACTIVE" => Check::new("image", Ok(format!("`{name}` is current"))),
            "DEPRECATED" => {
                Check::new("image", problem(format!("`{name}` is deprecated"), list)).only_warns()
            }
            _ => Check::new(
                "image",
                problem(format!("`{name}` can no longer be used"), list),
            ),
        }
    };
    named.into_iter().zip(replies).map(check).collect()
}

pub(crate) fn checks(cluster: &Cluster<Gcp>) -> Result<Vec<Check>> {
    let (api, subnets) = (Api::of(cluster)?, subnets(cluster));
    let shared = permissions::on_shared_subnets(&api, cluster, &subnets);
    // The head's roles in its own project are raylift's to grant, and those on a Shared VPC are not.
    if cluster.on_head {
        return Ok(shared);
    }
    let existing = inventory::list(cluster, false).unwrap_or_default();
    let id = existing.iter().find_map(|one| one.label(tag::CLUSTER_ID));
    let nat = ChosenSubnet::of(cluster)
        .filter(|_| private::is_private(cluster, &existing, id.as_ref()))
        .map(|subnet| {
            let found = subnet.require_nat(&api, cluster);
            Check::new(
                "Cloud NAT",
                found.map(|()| "nothing was found missing".into()),
            )
        });
    Ok([
        permissions::in_project(&api, cluster),
        shared,
        apis(&api, cluster),
        quota::checks(&api, cluster, &existing),
        boot_images(&api, cluster),
        firewall::checks(&api, cluster, &subnets),
        Vec::from_iter(nat),
    ]
    .concat())
}
