//! What `raylift doctor` asks AWS: the identity, permissions, quotas, images and network reach.

use std::collections::{BTreeMap, BTreeSet};

use raylift_sdk::json::{items, text};
use raylift_sdk::{Check, Cluster, Error, ErrorKind, Result, Tags, tag};
use serde_json::{Value, json};

use crate::Aws;
use crate::api::{Api, EC2, IAM, QUOTAS, Reply, STS, Tolerate};
use crate::config::invalid;
use crate::create::request::Request;
use crate::data::{Data, Launch};
use crate::prepare::network::{self, Exit, Routes};
use crate::prepare::{group, ssh_port};
use crate::quota::Quota;
use crate::rules::{self, ITSELF, Rule};

/// A node type that the cluster may have.
struct Kind<'a> {
    name: &'a str,
    is_head: bool,
    /// Its `node_config` over its template.
    node: Value,
    launch: &'a Launch,
    /// The fewest and the most instances.
    count: (i64, i64),
}

pub(crate) fn checks(cluster: &Cluster<Aws>) -> Result<Vec<Check>> {
    let (api, data) = (Api::of(cluster), Data::of(cluster)?);
    let identity = api.send(STS.call("GetCallerIdentity", json!({})));
    let identity = identity.map(|identity| text(&identity["Arn"]).to_owned());
    let mut checks = vec![Check::new("identity", identity.map_err(Error::from))];

    let total = cluster.config["max_workers"].as_i64().unwrap_or(i64::MAX);
    let mut kinds = Vec::new();
    for (name, launch) in &data.node_types {
        let (typed, is_head) = (&cluster.node_types[name], name == cluster.head_node_type());
        let workers = [typed.min_workers, typed.max_workers];
        let [least, most] = workers.map(|count| i64::from(count).min(total) + i64::from(is_head));
        if most > 0 {
            let node = launch.merged(&typed.node_config);
            kinds.push(Kind {
                name,
                is_head,
                node,
                launch,
                count: (least, most),
            });
        }
    }
    for kind in &kinds {
        let image = &kind.launch.image;
        let found = match image.name.as_str() {
            "" => Err(invalid(format!(
                "`{}` is not found, so no instance can be launched",
                image.id
            ))),
            name => Ok(format!("`{}`, {name}", image.id)),
        };
        checks.push(Check::new(format!("image of `{}`", kind.name), found));
        checks.push(Check::new(
            format!("launching `{}`", kind.name),
            dry_run(cluster, &data, kind),
        ));
        checks.extend(reach(cluster, kind));
    }
    checks.extend(preparation(cluster, &data, &kinds));
    checks.extend(quotas(api, &kinds));
    Ok(checks)
}

fn permitted(reply: Reply) -> Result<String> {
    reply.tolerate(&["DryRunOperation"])?;
    Ok("EC2 permits it".into())
}

/// What `up` has yet to make is left out of the request.
fn dry_run(cluster: &Cluster<Aws>, data: &Data, kind: &Kind) -> Result<String> {
    let api = Api::of(cluster);
    let tags =
        Tags::from([tag::CLUSTER, tag::CLUSTER_ID].map(|key| (key.into(), cluster.name.clone())));
    let request = Request::new(cluster, data, kind.name, kind.is_head, None)?;
    let mut input = request.input(&cluster.node_types[kind.name].node_config, &tags, 1);
    input["DryRun"] = true.into();
    if data.key_name.is_some() {
        input["KeyName"] = Value::Null;
    }
    if kind.node["IamInstanceProfile"].is_null()
        && let Some(name) = input["IamInstanceProfile"]["Name"].as_str()
        && is_missing(api, name)
    {
        input["IamInstanceProfile"] = Value::Null;
    }
    permitted(api.send(EC2.call("RunInstances", input)))
}

fn is_missing(api: Api, profile: &str) -> bool {
    let reply = api.send(IAM.call(
        "GetInstanceProfile",
        json!({"InstanceProfileName": profile}),
    ));
    reply.is_err_and(|failure| failure.code == "NoSuchEntity")
}

fn preparation(cluster: &Cluster<Aws>, data: &Data, kinds: &[Kind]) -> Vec<Check> {
    let (api, mut checks) = (Api::of(cluster), Vec::new());
    let place = kinds.first().and_then(|kind| kind.launch.places.first());
    if let Some((group, place)) = data.group.as_ref().filter(|it| it.id.is_empty()).zip(place) {
        let mut input = group::creation(group, &place.vpc);
        input["DryRun"] = true.into();
        let reply = api.send(EC2.call("CreateSecurityGroup", input));
        checks.push(Check::new("creating the security group", permitted(reply)));
    }
    for name in [&data.head_profile, &data.worker_profile]
        .into_iter()
        .flatten()
    {
        let found = match is_missing(api, name) {
            false => Ok(format!("the instance profile `{name}` is used")),
            true => Err(invalid(format!(
                "`up` will create the role `{name}`, and IAM cannot say beforehand whether you may"
            ))
            .hint("without that permission, name a profile of your own in `IamInstanceProfile`")),
        };
        checks.push(Check::new("role", found).only_warns());
    }
    checks
}

/// Whether the nodes can get out, and the user can get in.
fn reach(cluster: &Cluster<Aws>, kind: &Kind) -> Vec<Check> {
    let (api, subject) = (Api::of(cluster), format!("network of `{}`", kind.name));
    let is_private = cluster.provider.use_internal_ips;
    let routes = match Routes::read(api) {
        Ok(routes) => routes,
        Err(error) => return vec![Check::new(subject, Err(error)).only_warns()],
    };
    let mut checks = Vec::new();
    for place in kind.launch.places.iter().filter(|place| !place.on_demand) {
        let subnet = &place.subnet;
        match (routes.exit(subnet, &place.vpc), is_private) {
            (Exit::Unknown | Exit::Nat, true) | (Exit::Unknown | Exit::InternetGateway, false) => {}
            (Exit::InternetGateway, true) if network::asks_for_public_ip(&kind.node) => {}
            (Exit::Endpoints, true) => {
                let problem = invalid(format!(
                    "`{subnet}` reaches AWS through VPC endpoints, but not the internet"
                ));
                let problem =
                    problem.hint("the image or a mirror must supply Ray and your packages");
                checks.push(Check::new(&subject, Err(problem)).only_warns());
            }
            (_, true) => {
                checks.push(Check::new(&subject, Err(network::cut_off(subnet))).only_warns())
            }
            (_, false) => {
                let problem = invalid(format!("`{subnet}` has no route to an internet gateway"));
                let problem =
                    problem.hint("name a public subnet in `SubnetIds`, or set `use_internal_ips`");
                checks.push(Check::new(&subject, Err(problem)));
            }
        }
    }
    checks.extend(
        own_groups(cluster, kind)
            .err()
            .map(|error| Check::new(&subject, Err(error))),
    );
    if checks.is_empty() {
        let zones: Vec<_> = kind
            .launch
            .places
            .iter()
            .map(|place| place.label.as_str())
            .collect();
        checks.push(Check::new(
            subject,
            Ok(format!("routes are in order in {}", zones.join(", "))),
        ));
    }
    checks
}

/// raylift never changes the groups that a `node_config` names.
fn own_groups(cluster: &Cluster<Aws>, kind: &Kind) -> Result<()> {
    let groups: BTreeSet<_> = network::groups_of(&kind.node).collect();
    let groups = Vec::from_iter(groups);
    if groups.is_empty() {
        return Ok(());
    }
    let Some(listed) = rules::list(Api::of(cluster), &groups).if_permitted()? else {
        return Ok(());
    };
    let (port, names) = (ssh_port(cluster), groups.join("`, `"));
    let has_proxy = cluster.config["auth"]["ssh_proxy_command"].is_string();
    if !listed
        .iter()
        .any(|it| it.rule.admits(port) && (has_proxy || it.rule.peer != ITSELF))
    {
        return Err(invalid(format!("no rule of `{names}` lets you reach port {port}")).hint(format!(
            "run `aws ec2 authorize-security-group-ingress --group-id {} --protocol tcp --port {port} --cidr YOUR_ADDRESS/32`",
            groups[0]
        )));
    }
    let needed = [
        Rule::all_traffic(ITSELF),
        Rule::all_traffic(ITSELF).outbound(),
    ];
    let has_efa = items(&kind.node["NetworkInterfaces"])
        .iter()
        .any(network::is_efa);
    match needed
        .iter()
        .find(|rule| has_efa && !listed.iter().any(|it| it.rule == **rule))
    {
        Some(rule) => Err(invalid(format!("EFA needs a rule in `{names}` for {rule}"))),
        None => Ok(()),
    }
}

fn quotas(api: Api, kinds: &[Kind]) -> Vec<Check> {
    let mut needs = BTreeMap::<Quota, (i64, i64)>::new();
    for kind in kinds {
        if let Some(quota) = Quota::of(&kind.node) {
            let need = needs.entry(quota).or_default();
            need.0 += kind.count.0 * kind.launch.vcpus;
            need.1 += kind.count.1 * kind.launch.vcpus;
        }
    }
    let check = |(quota, (least, most)): (Quota, (i64, i64))| {
        let input = json!({"ServiceCode": "ec2", "QuotaCode": quota.code});
        let limit = match api.send(QUOTAS.call("GetServiceQuota", input)) {
            Ok(reply) => reply["Quota"]["Value"].as_f64().unwrap_or_default() as i64,
            Err(failure) => return Check::new("quota", Err(failure.error)).only_warns(),
        };
        let needs = if least == most {
            least.to_string()
        } else {
            format!("{least} to {most}")
        };
        let message = format!(
            "`{}` allows {limit} vCPUs, and this cluster needs {needs}",
            quota.name
        );
        if limit >= most {
            return Check::new("quota", Ok(message));
        }
        let error = Error::new(ErrorKind::Quota, message).hint(quota.how_to_raise(api.region));
        let check = Check::new("quota", Err(error));
        if limit >= least.max(1) {
            check.only_warns()
        } else {
            check
        }
    };
    needs.into_iter().map(check).collect()
}
