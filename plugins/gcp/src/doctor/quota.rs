//! Compute Engine's quotas, beside what the file's instances would use.

use std::collections::BTreeMap;

use raylift_sdk::{Check, Cluster, MachineState, tag};
use serde_json::Value;

use super::{problem, unchecked};
use crate::Gcp;
use crate::api::{Api, items, last_part, text};
use crate::config::{self, NodeConfig};
use crate::failure::Cause;
use crate::inventory::Resource;

struct Quota {
    limit: f64,
    usage: f64,
    is_regional: bool,
}

type Quotas<'a> = BTreeMap<&'a str, Quota>;

fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .or(text(value).parse().ok())
        .unwrap_or_default()
}

/// What one instance counts against each quota. Spot machines use the ordinary quota where they have none.
fn uses(
    node: &NodeConfig,
    machine: &Value,
    quotas: &Quotas,
    is_public: bool,
) -> Vec<(String, f64)> {
    let by_tier = |metric: String, of_spot: String| {
        let has_own = quotas
            .get(of_spot.as_str())
            .is_some_and(|quota| quota.limit > 0.0);
        if config::is_spot(node) && has_own {
            of_spot
        } else {
            metric
        }
    };
    let (cpus, series) = (
        number(&machine["guestCpus"]),
        text(&machine["name"]).split('-').next().unwrap_or_default(),
    );
    let of_cpus = match series {
        "n1" | "e2" | "f1" | "g1" | "custom" => "CPUS".into(),
        _ => format!("{}_CPUS", series.to_uppercase()),
    };
    let mut uses = vec![
        ("INSTANCES".into(), 1.0),
        ("IN_USE_ADDRESSES".into(), f64::from(u8::from(is_public))),
        ("CPUS_ALL_REGIONS".into(), cpus),
        (by_tier(of_cpus, "PREEMPTIBLE_CPUS".into()), cpus),
    ];
    let built_in = items(&machine["accelerators"])
        .iter()
        .map(|gpu| (&gpu["guestAcceleratorType"], &gpu["guestAcceleratorCount"]));
    let attached = node.get("guestAccelerators").map_or(&[][..], items).iter();
    let attached = attached.map(|gpu| (&gpu["acceleratorType"], &gpu["acceleratorCount"]));
    // A file may repeat the GPUs that come with its machine type.
    if let Some((kind, count)) = built_in.chain(attached).next() {
        let model = last_part(kind)
            .replace("tesla-", "")
            .replace('-', "_")
            .to_uppercase();
        uses.push((
            by_tier(format!("{model}_GPUS"), format!("PREEMPTIBLE_{model}_GPUS")),
            number(count),
        ));
        uses.push(("GPUS_ALL_REGIONS".into(), number(count)));
    }
    uses
}

/// `least` and `most` are what the machines that do not run yet would add.
fn shortage(
    api: &Api,
    region: &str,
    metric: &str,
    quota: &Quota,
    [least, most]: [f64; 2],
) -> Option<Check> {
    let left = (quota.limit - quota.usage).max(0.0);
    if most <= left {
        return None;
    }
    let (needed, when) = if least > left {
        (least, "to start")
    } else {
        (most, "at its largest")
    };
    let id = metric.replace('_', "-");
    let place = match quota.is_regional {
        true => format!("{id}-per-project-region --dimensions region={region}"),
        false => format!("{id}-per-project"),
    };
    let check = Check::new(
        "quota",
        problem(
            format!(
                "the cluster needs {needed} more of the quota {metric} {when}, and {left} of {} are left",
                quota.limit
            ),
            format!(
                "run `gcloud beta quotas preferences create --service compute.googleapis.com --project {} --quota-id {place} --preferred-value {}`",
                api.project,
                quota.usage + most
            ),
        ),
    );
    Some(if least > left {
        check
    } else {
        check.only_warns()
    })
}

pub(super) fn checks(api: &Api, cluster: &Cluster<Gcp>, running: &[Resource]) -> Vec<Check> {
    let (provider, region) = (&cluster.provider, cluster.provider.region());
    let owners = api.all([
        api.compute("GET", &[]),
        api.compute("GET", &["regions", region]),
    ]);
    let owners = match owners.into_iter().collect::<Result<Vec<_>, _>>() {
        Ok(owners) => owners,
        Err(failure) => return vec![unchecked("quota", failure)],
    };
    let mut quotas = Quotas::new();
    for (owner, is_regional) in owners.iter().zip([false, true]) {
        for quota in items(&owner["quotas"]) {
            let (limit, usage) = (number(&quota["limit"]), number(&quota["usage"]));
            quotas.insert(
                text(&quota["metric"]),
                Quota {
                    limit,
                    usage,
                    is_regional,
                },
            );
        }
    }

    let (mut checks, mut needs) = (Vec::new(), BTreeMap::<String, [f64; 2]>::new());
    for (name, node_type) in &cluster.node_types {
        let Some(typed) = node_type.node_config.get("machineType").map(last_part) else {
            continue;
        };
        let zone = &provider.availability_zone;
        let machine = match api.one(api.compute("GET", &["zones", zone, "machineTypes", typed])) {
            Ok(machine) => machine,
            Err(failure) if failure.status == 404 || failure.cause == Cause::NotInZone => {
                let check = Check::new(
                    "machine type",
                    problem(
                        format!("`{zone}` does not offer `{typed}`"),
                        format!(
                            "`gcloud compute machine-types list --filter name={typed}` shows the zones that do"
                        ),
                    ),
                );
                checks.push(if provider.zones().len() > 1 {
                    check.only_warns()
                } else {
                    check
                });
                continue;
            }
            Err(failure) => return vec![unchecked("quota", failure)],
        };
        let present = running.iter().filter(|one| {
            one.label(tag::NODE_TYPE).as_ref() == Some(name)
                && one.state().0 == MachineState::Running
        });
        let (present, heads) = (
            present.count() as f64,
            f64::from(u8::from(name == config::head_type(cluster))),
        );
        let in_all = cluster.config["max_workers"].as_f64().unwrap_or(f64::MAX);
        let counts = [node_type.min_workers, node_type.max_workers]
            .map(|workers| (f64::from(workers).min(in_all) + heads - present).max(0.0));
        for (metric, each) in uses(
            &node_type.node_config,
            &machine,
            &quotas,
            !provider.is_private(),
        ) {
            let [least, most] = needs.entry(metric).or_default();
            *least += counts[0] * each;
            *most += counts[1] * each;
        }
    }
    needs.retain(|metric, [_, most]| *most > 0.0 && quotas.contains_key(metric.as_str()));
    checks.extend(needs.iter().filter_map(|(metric, need)| {
        shortage(api, region, metric, &quotas[metric.as_str()], *need)
    }));
    if checks.is_empty() {
        let enough = match Vec::from_iter(needs.keys().map(String::as_str)).join(", ") {
            names if names.is_empty() => "no quota that Compute Engine lists is needed".into(),
            names => format!("there is enough of {names}"),
        };
        let tpus = if config::has_tpus(cluster) {
            "; the quota of TPUs is not checked"
        } else {
            ""
        };
        checks.push(Check::new("quota", Ok(enough + tpus)));
    }
    checks
}
