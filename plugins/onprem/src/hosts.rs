//! Machines from the hosts that the file lists. Each host holds its own claim and tags.

use raylift_sdk::{Cluster, Created, Error, ErrorKind, Machine, Result, Tags, Unit, tag};

use crate::Onprem;
use crate::config::{NodeConfig, Place, places};
use crate::survey::{HEAD_TAG, ID_TAG, Use, command, head_key, ray_tags, run, survey};

pub(crate) fn list(cluster: &Cluster<Onprem>, head_only: bool) -> Vec<Machine> {
    let mut places = places(cluster);
    places.retain(|place| place.head || !head_only);
    let machine = |(place, found): (&Place, Use)| {
        let mut machine = Machine::over_ssh(id_of(place, &found), place.address);
        machine.hosts[0].ip = Some(place.host.to_owned());
        match found {
            Use::Free | Use::Taken(_) | Use::OtherRay(_) => None,
            Use::Unknown(error) => Some(
                machine
                    .with_tags(ray_tags(cluster, place))
                    .with_failure(error),
            ),
            Use::Ours(tags) => {
                let head = tags.get(tag::KIND).is_some_and(|kind| kind == "head");
                machine.misplaced = !place.fits(
                    cluster,
                    head,
                    tags.get(tag::NODE_TYPE).map_or("", String::as_str),
                );
                Some(machine.with_tags(tags))
            }
        }
    };
    places
        .iter()
        .zip(survey(cluster, &places))
        .filter_map(machine)
        .collect()
}

fn id_of<'a>(place: &Place<'a>, found: &'a Use) -> &'a str {
    if let Use::Ours(tags) = found {
        tags.get(ID_TAG).map_or(place.host, String::as_str)
    } else {
        place.host
    }
}

/// The places of these machines. Only a host whose spelling has changed needs to be looked for.
fn locate<'a>(cluster: &'a Cluster<Onprem>, ids: &[String]) -> Vec<Place<'a>> {
    let mut places = places(cluster);
    if ids
        .iter()
        .all(|id| places.iter().any(|place| place.host == id))
    {
        places.retain(|place| ids.iter().any(|id| id == place.host));
        return places;
    }
    let uses = survey(cluster, &places);
    places
        .into_iter()
        .zip(&uses)
        .filter(|(place, found)| ids.iter().any(|id| id == id_of(place, found)))
        .map(|(place, _)| place)
        .collect()
}

fn claim_tags(tags: &Tags, head: &str, id: &str) -> Tags {
    tags.clone()
        .into_iter()
        .chain([(HEAD_TAG.into(), head.into()), (ID_TAG.into(), id.into())])
        .collect()
}

fn is_named(found: &Use, unit: &Unit<NodeConfig>) -> bool {
    matches!(found, Use::Ours(tags) if tags.get(tag::NAME) == Some(&unit.name))
}

/// Gives each unit the first free host that fits. Two launchers that race choose alike, so each
/// unit still ends up on one host.
pub(crate) fn create(cluster: &Cluster<Onprem>, units: &[Unit<NodeConfig>]) -> Result<Created> {
    let places = places(cluster);
    let mut uses = survey(cluster, &places);
    let head = head_key(&places, uses.first()).to_owned();
    let mut results = Created::new();
    let mut claims = Vec::new();
    for (index, unit) in units.iter().enumerate() {
        let fits = |at: &usize| places[*at].fits(cluster, unit.head, &unit.node_type);
        let existing = uses.iter().position(|found| is_named(found, unit));
        let free = || {
            // A node that has just failed may come back, whatever else was started on its host meanwhile.
            let is_free = |at: &usize| match uses[*at] {
                Use::OtherRay(_) => unit.avoid.iter().any(|id| id == places[*at].host),
                ref other => matches!(other, Use::Free),
            };
            let free = (0..places.len()).filter(fits).filter(is_free);
            // A host that has just failed is the last choice, and the one that failed first comes first.
            free.min_by_key(|at| unit.avoid.iter().position(|id| id == places[*at].host))
        };
        let Some(at) = existing.or_else(free) else {
            let refusal = no_host(
                unit,
                (0..places.len())
                    .filter(fits)
                    .map(|at| (&places[at], &uses[at])),
            );
            // Workers are of no use without their head.
            if unit.head {
                return Err(Error {
                    message: format!("the head cannot be placed: {}", refusal.message),
                    ..refusal
                });
            }
            results.push(Err(refusal));
            continue;
        };
        if existing.is_none() {
            uses[at] = Use::Ours(unit.tags.clone());
            claims.push((index, at));
        }
        results.push(Ok(id_of(&places[at], &uses[at]).to_owned()));
    }

    let commands: Vec<_> = claims
        .iter()
        .map(|&(index, at)| {
            command(
                cluster,
                &places[at],
                "claim",
                &claim_tags(&units[index].tags, &head, places[at].host),
            )
        })
        .collect();
    for ((index, at), report) in claims.into_iter().zip(run(cluster, &commands)) {
        match report.map(|report| report.claim(cluster)) {
            Ok(Some(found)) if is_named(&found, &units[index]) => {}
            Ok(_) => {
                results[index] = Err(Error::new(
                    ErrorKind::Transient,
                    format!("`{}` was just taken", places[at].host),
                ))
            }
            Err(error) => results[index] = Err(error),
        }
    }
    Ok(results)
}

fn no_host<'a>(
    unit: &Unit<NodeConfig>,
    fitting: impl Iterator<Item = (&'a Place<'a>, &'a Use)>,
) -> Error {
    let mut reasons = Vec::new();
    let mut hint = "list more hosts, or lower `min_workers`";
    for (place, found) in fitting {
        match found {
            Use::Taken(owner) => {
                reasons.push(format!("`{}` belongs to {owner}", place.host));
                hint = "a host can be in one cluster only: take that cluster down, or list another host";
            }
            Use::OtherRay(gcs) => {
                reasons.push(format!(
                    "`{}` belongs to the Ray cluster at {gcs}",
                    place.host
                ));
                hint = "a host can be in one cluster only: take that cluster down, or list another host";
            }
            Use::Unknown(error) => {
                reasons.push(error.message.clone());
                hint = error
                    .hint
                    .as_deref()
                    .unwrap_or("bring the host back, or remove it from the file");
            }
            Use::Free | Use::Ours(_) => {}
        }
    }
    if reasons.is_empty() {
        reasons.push(format!(
            "every host for `{}` is already a node",
            unit.node_type
        ));
    }
    Error::new(ErrorKind::NoCapacity, reasons.join("; ")).hint(hint)
}

pub(crate) fn set_tags(cluster: &Cluster<Onprem>, id: &str, tags: &Tags) -> Result<()> {
    let gone = || {
        Error::new(
            ErrorKind::NotFound,
            format!("`{id}` is no longer a node of this cluster"),
        )
    };
    let place = locate(cluster, &[id.to_owned()]).pop().ok_or_else(gone)?;
    // With the cluster's name, these tags adopt the host.
    let adopted = tags
        .contains_key(tag::CLUSTER)
        .then(|| claim_tags(tags, head_key(&places(cluster), None), id));
    let tags = adopted.as_ref().unwrap_or(tags);
    let report = run(cluster, &[command(cluster, &place, "tag", tags)])
        .pop()
        .ok_or_else(gone)??;
    if report.says("gone") {
        Err(gone())
    } else {
        Ok(())
    }
}

pub(crate) fn terminate(cluster: &Cluster<Onprem>, ids: &[String]) -> Result<()> {
    let places = locate(cluster, ids).into_iter();
    let commands: Vec<_> = places
        .map(|place| command(cluster, &place, "release", &Tags::new()))
        .collect();
    run(cluster, &commands)
        .into_iter()
        .try_for_each(|report| report.map(drop))
}
