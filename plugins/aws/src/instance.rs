//! Listing instances, and reading each as a machine.

use raylift_sdk::json::{items, text};
use raylift_sdk::{Access, Cluster, Error, ErrorKind, Machine, MachineState, Result};
use raylift_sdk::{SshAccess, Tags, tag};
use serde_json::{Value, json};

use crate::Aws;
use crate::api::{Api, Call, EC2, STS, filter, number, tag_list};

/// The node's name. EC2's own `Name` belongs to the user.
pub(crate) const NAME: &str = "raylift-name";
/// Instances that one request launches have the same tags. This one lists their slots in launch
/// order, and [`NAME`] is then what their names start with.
pub(crate) const SLOTS: &str = "raylift-slots";
/// On an instance of a spot type that was launched on demand.
pub(crate) const ON_DEMAND: &str = "raylift-on-demand";

pub(crate) const LIVE_STATES: [&str; 5] =
    ["pending", "running", "shutting-down", "stopping", "stopped"];

pub(crate) struct Instance {
    pub(crate) id: String,
    /// With its own name and slot.
    pub(crate) tags: Tags,
    /// As EC2 describes it.
    pub(crate) fields: Value,
}

/// Like `1-3,7`.
pub(crate) fn write_slots(slots: impl IntoIterator<Item = u32>) -> String {
    let slots: Vec<_> = slots.into_iter().collect();
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let ranges: Vec<_> = slots
        .chunk_by(|one, next| one + 1 == *next)
        .map(range)
        .collect();
    ranges.join(",")
}

pub(crate) fn read_slots(text: &str) -> impl Iterator<Item = u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.split(',').filter_map(range).flatten().take(1000)
}

impl Instance {
    pub(crate) fn read(fields: &Value) -> Self {
        let entry = |tag: &Value| (text(&tag["Key"]).to_owned(), text(&tag["Value"]).to_owned());
        let mut tags: Tags = items(&fields["TagSet"]).iter().map(entry).collect();
        let mut name = tags
            .get(NAME)
            .or(tags.get("Name"))
            .cloned()
            .unwrap_or_default();
        let index = number(&fields["AmiLaunchIndex"]).unwrap_or_default() as usize;
        if let Some(slot) = tags
            .get(SLOTS)
            .and_then(|slots| read_slots(slots).nth(index))
        {
            name += &slot.to_string();
            tags.insert(tag::SLOT.into(), slot.to_string());
        }
        tags.insert(tag::NAME.into(), name);
        Self {
            id: text(&fields["InstanceId"]).to_owned(),
            tags,
            fields: fields.clone(),
        }
    }

    /// Empty where it has none.
    pub(crate) fn tag(&self, key: &str) -> &str {
        self.tags.get(key).map_or("", String::as_str)
    }

    pub(crate) fn field(&self, key: &str) -> &str {
        text(&self.fields[key])
    }

    pub(crate) fn state(&self) -> &str {
        text(&self.fields["InstanceState"]["Name"])
    }

    pub(crate) fn is_ending(&self) -> bool {
        ["shutting-down", "terminated"].contains(&self.state())
    }

    pub(crate) fn is_head(&self) -> bool {
        self.tag(tag::KIND) == "head"
    }

    pub(crate) fn is_from_ray(&self) -> bool {
        self.tag(tag::CLUSTER_ID).is_empty()
    }

    /// Unlike its tags, its token is the same after a takeover. Ray's is a UUID.
    pub(crate) fn is_launched_by_raylift(&self) -> bool {
        self.field("ClientToken").matches('-').count() == 1
    }

    pub(crate) fn is_spot(&self) -> bool {
        self.field("InstanceLifecycle") == "spot"
    }

    pub(crate) fn can_stop(&self) -> bool {
        !self.is_spot() && self.field("RootDeviceType") != "instance-store"
    }

    /// Ray keeps no record that raylift can compare, so only the instance type and the image are.
    pub(crate) fn resembles(&self, node: &Value) -> bool {
        let image = text(&node["ImageId"]);
        node.get("InstanceType")
            .is_none_or(|wanted| *wanted == self.fields["InstanceType"])
            && (!image.starts_with("ami-") || image == self.field("ImageId"))
    }

    /// Whether it was stopped to be used again, by raylift or by Ray. `all` are the cluster's instances.
    pub(crate) fn is_cached(&self, cluster: &Cluster<Aws>, all: &[Self]) -> bool {
        if !["stopping", "stopped"].contains(&self.state()) {
            return false;
        } else if !self.is_from_ray() {
            return !self.tag(tag::CACHED).is_empty();
        }
        // After an edit, Ray stops the head and launches another.
        let rank = |head: &Self| {
            (
                !head.state().starts_with("stop"),
                head.field("LaunchTime").to_owned(),
            )
        };
        let mut heads = all
            .iter()
            .filter(|other| other.is_head() && !other.is_ending());
        let wanted = cluster.node_types.get(self.tag(tag::NODE_TYPE));
        !self.is_head()
            || heads.any(|other| rank(other) > rank(self))
            || wanted.is_none_or(|wanted| !self.resembles(&wanted.node_config))
    }

    pub(crate) fn machine_state(&self) -> (MachineState, String) {
        let state = match self.state() {
            "running" => MachineState::Running,
            "pending" | "stopping" => MachineState::Pending,
            // Only an interruption stops a spot instance, and only EC2 can start it again.
            "stopped" if self.is_spot() => MachineState::Failed,
            "stopped" => MachineState::Stopped,
            "shutting-down" => MachineState::Terminating,
            _ => MachineState::Unknown,
        };
        let reason = match self.cause() {
            Some(cause) => format!("it is {} ({cause})", self.state()),
            None => format!("it is {}", self.state()),
        };
        (state, reason)
    }

    /// Why EC2 has ended or stopped it, where no user asked for that.
    pub(crate) fn cause(&self) -> Option<&str> {
        let cause = text(&self.fields["StateReason"]["Message"]);
        Some(cause).filter(|cause| !cause.is_empty() && !cause.contains("UserInitiated"))
    }

    fn machine(&self, cluster: &Cluster<Aws>, all: &[Self]) -> Machine {
        let given = |key| Some(self.field(key)).filter(|address| !address.is_empty());
        let private = given("PrivateIpAddress").or(given("Ipv6Address"));
        let public = given("IpAddress").filter(|_| !cluster.provider.use_internal_ips);
        let access = public.or(private).map_or(Access::None, |address| {
            Access::Ssh(SshAccess {
                address: address.to_owned(),
                port: None,
            })
        });
        let mut machine = Machine::new(&self.id, private, access).with_tags(self.tags.clone());
        if self.is_head() && serves_dashboard(cluster) {
            let option = (
                "RAYLIFT_DASHBOARD_OPTION".into(),
                "--dashboard-host=0.0.0.0".into(),
            );
            machine.hosts[0].start_env.push(option);
        }
        let on_demand = !self.tag(ON_DEMAND).is_empty();
        let extra = json!({
            "cannot_stop": !self.can_stop(),
            "on_demand": on_demand,
            "cacheable": cluster.provider.cache_stopped_nodes && self.can_stop() && !on_demand,
            "cached": self.is_cached(cluster, all),
        });
        machine.extra = extra.to_string();
        let (state, reason) = self.machine_state();
        machine.with_state(state, reason)
    }
}

/// The call that sets these tags. An instance that still has the tags of its batch also gets its own.
pub(crate) fn tagging(instance: &Instance, tags: &Tags) -> Call {
    let mut tags = tags.clone();
    let is_in_batch = !instance.tag(SLOTS).is_empty();
    if is_in_batch {
        tags.insert(SLOTS.into(), String::new());
        for key in [tag::NAME, tag::SLOT] {
            tags.entry(key.into())
                .or_insert_with(|| instance.tag(key).into());
        }
    }
    if let Some(name) = tags.remove(tag::NAME) {
        if instance.tag("Name") == instance.tag(NAME).trim_end_matches('-') {
            tags.insert("Name".into(), name.clone());
        }
        tags.insert(NAME.into(), name);
    }
    let tags = tag_list(tags.iter().map(|(key, value)| (&**key, &**value)));
    EC2.call(
        "CreateTags",
        json!({"ResourceId": [instance.id], "Tag": tags}),
    )
}

/// Ray's default start command offers the dashboard to the network. That is of use only where the file opens a port.
fn serves_dashboard(cluster: &Cluster<Aws>) -> bool {
    let head = cluster.node_types.get(cluster.head_node_type());
    let has_own_groups = head.is_some_and(|head| {
        let keys = ["SecurityGroupIds", "NetworkInterfaces", "LaunchTemplate"];
        keys.iter().any(|key| head.node_config.get(key).is_some())
    });
    has_own_groups || cluster.config["provider"]["security_group"].is_object()
}

pub(crate) fn describe(api: Api, filters: Vec<Value>) -> Result<Vec<Instance>> {
    let input = json!({"Filter": filters, "MaxResults": 500});
    let reservations = api.list("DescribeInstances", input, "ReservationSet")?;
    let instances = reservations
        .iter()
        .flat_map(|it| items(&it["InstancesSet"]));
    Ok(instances.map(Instance::read).collect())
}

/// The cluster's instances that pass these filters too. Terminated ones stay listed for about an hour.
pub(crate) fn of_cluster(cluster: &Cluster<Aws>, mut filters: Vec<Value>) -> Result<Vec<Instance>> {
    filters.push(filter(&format!("tag:{}", tag::CLUSTER), [&cluster.name]));
    let mut instances = describe(Api::of(cluster), filters)?;
    instances.retain(|instance| instance.tag(tag::CLUSTER) == cluster.name);
    Ok(instances)
}

pub(crate) fn live() -> Value {
    filter("instance-state-name", LIVE_STATES)
}

pub(crate) fn machines(cluster: &Cluster<Aws>, head_only: bool) -> Result<Vec<Machine>> {
    let mut filters = vec![live()];
    filters.extend(head_only.then(|| filter(&format!("tag:{}", tag::KIND), ["head"])));
    let instances = of_cluster(cluster, filters)?;
    if instances.is_empty() {
        check_account(cluster)?;
    }
    Ok(instances
        .iter()
        .map(|it| it.machine(cluster, &instances))
        .collect())
}

/// With the login of another account, a cluster that is running would seem to be gone.
fn check_account(cluster: &Cluster<Aws>) -> Result<()> {
    let identity = Api::of(cluster).send(STS.call("GetCallerIdentity", json!({})))?;
    match (
        text(&cluster.data["account_id"]),
        text(&identity["Account"]),
    ) {
        (known, current) if known.is_empty() || known == current => Ok(()),
        (known, current) => {
            let name = &cluster.name;
            let message = format!(
                "cluster `{name}` is in the AWS account {known}, and you are logged in to {current}"
            );
            Err(Error::new(ErrorKind::Denied, message)
                .hint("set AWS_PROFILE to a profile of that account"))
        }
    }
}
