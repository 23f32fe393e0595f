//! The GCS's autoscaler service: what Ray wants, and what it is told in return.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use raylift_core::api::{ResourceUsage, Result};
use raylift_core::scale::{Condition, Demand, HostResources, Request, Resources, is_of_group};

use super::{AliveNode, Gcs};
use crate::proto;

/// Where `request_resources` writes for a program that does not know of this service.
const OLD_FLOOR_KEY: &str = "autoscaler_resource_request";

/// The cluster's resources and demand at one moment.
#[derive(Clone, Default)]
pub struct ResourceState(pub proto::ClusterResourceState);

pub fn now_ms() -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis() as i64
}

fn request(raw: &proto::ResourceRequest) -> Request {
    let condition = |raw: &proto::LabelSelectorConstraint| Condition {
        label: raw.label_key.clone(),
        values: raw.label_values.clone(),
        negated: raw.operator == proto::NOT_IN,
    };
    // Ray sends an empty selector for work that has none.
    let selectors = raw
        .label_selectors
        .iter()
        .map(|selector| selector.label_constraints.iter().map(condition).collect());
    let any_condition = raw
        .label_selectors
        .iter()
        .any(|selector| !selector.label_constraints.is_empty());
    let constraints = || raw.placement_constraints.iter();
    Request {
        resources: raw.resources_bundle.clone(),
        selectors: selectors.filter(|_| any_condition).collect(),
        apart: constraints()
            .find_map(|one| one.anti_affinity.as_ref())
            .map(|on| mark(&on.label_name, &on.label_value)),
        together: constraints()
            .find_map(|one| one.affinity.as_ref())
            .map(|on| mark(&on.label_name, &on.label_value)),
    }
}

fn mark(label: &str, value: &str) -> String {
    format!("{label}={value}")
}

fn counted(raw: &proto::ResourceRequestByCount) -> (Request, u64) {
    (
        raw.request.as_ref().map(request).unwrap_or_default(),
        raw.count.try_into().unwrap_or(0),
    )
}

pub fn host_resources(node: &proto::NodeState) -> HostResources {
    let idle = Duration::from_millis(node.idle_duration_ms.try_into().unwrap_or(0));
    HostResources {
        total: node.total_resources.clone(),
        available: node.available_resources.clone(),
        labels: node.labels.clone(),
        marks: node
            .dynamic_labels
            .iter()
            .map(|(label, value)| mark(label, value))
            .collect(),
        idle: (node.status == proto::IDLE).then_some(idle),
    }
}

impl From<&proto::NodeState> for AliveNode {
    fn from(node: &proto::NodeState) -> Self {
        Self {
            id: node.node_id.clone(),
            instance_id: node.instance_id.clone(),
            ip: node.node_ip_address.clone(),
        }
    }
}

impl ResourceState {
    pub fn alive(&self) -> impl Iterator<Item = &proto::NodeState> {
        self.0
            .node_states
            .iter()
            .filter(|node| node.status != proto::DEAD)
    }

    /// Its requests and groups are in the order of the reading's own.
    pub fn demand(&self) -> Demand {
        let group = |raw: &proto::GangResourceRequest| {
            let bundles = raw
                .bundle_selectors
                .first()
                .map_or(&raw.requests, |first| &first.resource_requests);
            bundles.iter().map(request).collect()
        };
        Demand {
            requests: self
                .0
                .pending_resource_requests
                .iter()
                .map(counted)
                .collect(),
            groups: self
                .0
                .pending_gang_resource_requests
                .iter()
                .map(group)
                .collect(),
            floor: self
                .0
                .cluster_resource_constraints
                .iter()
                .flat_map(|floor| &floor.resource_requests)
                .map(counted)
                .collect(),
            ..Demand::default()
        }
    }

    fn amounts(&self) -> impl Iterator<Item = (&String, f64, f64)> {
        self.alive().flat_map(|node| {
            let totals = node
                .total_resources
                .iter()
                .filter(|(name, _)| !is_of_group(name));
            totals.map(|(name, total)| {
                (
                    name,
                    total - node.available_resources.get(name).unwrap_or(&0.0),
                    *total,
                )
            })
        })
    }

    pub fn usage(&self) -> Vec<ResourceUsage> {
        let mut sums = BTreeMap::<_, (f64, f64)>::new();
        for (name, used, total) in self
            .amounts()
            .filter(|(name, ..)| !name.starts_with("node:"))
        {
            let sum = sums.entry(name).or_default();
            *sum = (sum.0 + used, sum.1 + total);
        }
        let round = |amount: f64| (amount * 1e4).round() / 1e4;
        sums.into_iter()
            .map(|(name, (used, total))| ResourceUsage {
                resource: name.clone(),
                used: round(used),
                total: round(total),
            })
            .collect()
    }

    /// Ray calls a node busy for any actor, its own detached ones too, so resources are the measure.
    pub fn resources_in_use(&self) -> BTreeSet<&String> {
        let in_use = self
            .amounts()
            .filter(|(name, used, _)| *used > 0.0 && *name != "object_store_memory");
        in_use.map(|(name, ..)| name).collect()
    }
}

impl Gcs {
    async fn autoscaler<R: prost::Message + Default>(
        &self,
        method: &str,
        message: impl prost::Message,
    ) -> Result<R> {
        self.call(
            &format!("autoscaler.AutoscalerStateService/{method}"),
            message,
        )
        .await
    }

    pub async fn read(&self) -> Result<ResourceState> {
        // The empty request says that no version was seen. One that is too high aborts the GCS.
        let reply: proto::GetClusterResourceStateReply =
            self.autoscaler("GetClusterResourceState", ()).await?;
        Ok(ResourceState(
            reply.cluster_resource_state.unwrap_or_default(),
        ))
    }

    pub async fn report(&self, mut state: proto::AutoscalingState) -> Result<()> {
        // A version lower than the last is dropped, and the last may be an earlier controller's.
        state.autoscaler_state_version = now_ms();
        let request = proto::ReportAutoscalingStateRequest {
            autoscaling_state: Some(state),
        };
        self.autoscaler("ReportAutoscalingState", request).await
    }

    /// Returns whether Ray agrees. It does for a busy node only when that is `forced`.
    pub async fn drain(&self, node_id: &[u8], forced: bool, reason: &str) -> Result<bool> {
        let request = proto::DrainNodeRequest {
            node_id: node_id.to_vec(),
            reason: if forced {
                proto::PREEMPTION
            } else {
                proto::IDLE_TERMINATION
            },
            reason_message: format!("raylift removes this node: {reason}"),
            deadline_timestamp_ms: 0,
        };
        Ok(self
            .autoscaler::<proto::DrainNodeReply>("DrainNode", request)
            .await?
            .is_accepted)
    }

    async fn put(&self, namespace: &str, key: &str, value: &str) -> Result<()> {
        let request = proto::InternalKVPutRequest {
            key: key.into(),
            value: value.into(),
            overwrite: true,
            namespace: namespace.into(),
        };
        self.call("InternalKVGcsService/InternalKVPut", request)
            .await
    }

    /// Makes `ray status` and `request_resources` use this service on a head that `ray up` started
    /// with Ray's first autoscaler, and carries a request over that was made the old way.
    pub async fn take_over(&self) -> Result<()> {
        self.put("__autoscaler", "__autoscaler_v2_enabled", "1")
            .await?;
        let old = self.values("", vec![OLD_FLOOR_KEY.into()]).await?.pop();
        if let Some(bundles) =
            old.and_then(|old| serde_json::from_value::<Vec<Resources>>(old).ok())
        {
            let runs = bundles
                .chunk_by(|one, other| one == other)
                .map(|run| (run[0].clone(), run.len() as u64));
            self.set_floor(runs).await?;
            self.put("", OLD_FLOOR_KEY, "null").await?;
        }
        Ok(())
    }

    /// Replaces the last `request_resources`.
    pub async fn set_floor(
        &self,
        bundles: impl IntoIterator<Item = (Resources, u64)>,
    ) -> Result<()> {
        let counted = |(resources_bundle, count): (Resources, u64)| proto::ResourceRequestByCount {
            request: Some(proto::ResourceRequest {
                resources_bundle,
                ..Default::default()
            }),
            count: count.try_into().unwrap_or(i64::MAX),
        };
        let floor = proto::ClusterResourceConstraint {
            resource_requests: bundles.into_iter().map(counted).collect(),
        };
        let request = proto::RequestClusterResourceConstraintRequest {
            cluster_resource_constraint: Some(floor),
        };
        self.autoscaler("RequestClusterResourceConstraint", request)
            .await
    }
}
