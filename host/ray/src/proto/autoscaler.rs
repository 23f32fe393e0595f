//! The messages of `ray.rpc.autoscaler`.

use std::collections::BTreeMap;

use prost::Message;

// Of `NodeState.status`.
pub const RUNNING: i32 = 1;
pub const DEAD: i32 = 2;
pub const IDLE: i32 = 3;
pub const DRAINING: i32 = 4;

// Of `DrainNodeRequest.reason`. Any other value aborts the raylet.
pub const IDLE_TERMINATION: i32 = 1;
pub const PREEMPTION: i32 = 2;

// Of `LabelSelectorConstraint.operator`.
pub const IN: i32 = 1;
pub const NOT_IN: i32 = 2;

#[derive(Clone, PartialEq, Message)]
pub struct AntiAffinityConstraint {
    #[prost(string, tag = "1")]
    pub label_name: String,
    #[prost(string, tag = "2")]
    pub label_value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct AffinityConstraint {
    #[prost(string, tag = "1")]
    pub label_name: String,
    #[prost(string, tag = "2")]
    pub label_value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct PlacementConstraint {
    #[prost(message, optional, tag = "1")]
    pub anti_affinity: Option<AntiAffinityConstraint>,
    #[prost(message, optional, tag = "2")]
    pub affinity: Option<AffinityConstraint>,
}

#[derive(Clone, PartialEq, Message)]
pub struct LabelSelectorConstraint {
    #[prost(string, tag = "1")]
    pub label_key: String,
    #[prost(int32, tag = "2")]
    pub operator: i32,
    #[prost(string, repeated, tag = "3")]
    pub label_values: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct LabelSelector {
    #[prost(message, repeated, tag = "1")]
    pub label_constraints: Vec<LabelSelectorConstraint>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ResourceRequest {
    #[prost(btree_map = "string, double", tag = "1")]
    pub resources_bundle: BTreeMap<String, f64>,
    #[prost(message, repeated, tag = "2")]
    pub placement_constraints: Vec<PlacementConstraint>,
    #[prost(message, repeated, tag = "3")]
    pub label_selectors: Vec<LabelSelector>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ResourceRequestByCount {
    #[prost(message, optional, tag = "1")]
    pub request: Option<ResourceRequest>,
    #[prost(int64, tag = "2")]
    pub count: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct BundleSelector {
    #[prost(message, repeated, tag = "1")]
    pub resource_requests: Vec<ResourceRequest>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GangResourceRequest {
    #[prost(message, repeated, tag = "1")]
    pub requests: Vec<ResourceRequest>,
    #[prost(string, tag = "2")]
    pub details: String,
    #[prost(message, repeated, tag = "3")]
    pub bundle_selectors: Vec<BundleSelector>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ClusterResourceConstraint {
    #[prost(message, repeated, tag = "1")]
    pub resource_requests: Vec<ResourceRequestByCount>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeState {
    #[prost(bytes = "vec", tag = "1")]
    pub node_id: Vec<u8>,
    #[prost(string, tag = "2")]
    pub instance_id: String,
    #[prost(btree_map = "string, double", tag = "4")]
    pub available_resources: BTreeMap<String, f64>,
    #[prost(btree_map = "string, double", tag = "5")]
    pub total_resources: BTreeMap<String, f64>,
    #[prost(btree_map = "string, string", tag = "6")]
    pub dynamic_labels: BTreeMap<String, String>,
    #[prost(int32, tag = "8")]
    pub status: i32,
    #[prost(int64, tag = "9")]
    pub idle_duration_ms: i64,
    #[prost(string, tag = "10")]
    pub node_ip_address: String,
    #[prost(btree_map = "string, string", tag = "13")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ClusterResourceState {
    #[prost(int64, tag = "1")]
    pub cluster_resource_state_version: i64,
    #[prost(message, repeated, tag = "3")]
    pub node_states: Vec<NodeState>,
    #[prost(message, repeated, tag = "4")]
    pub pending_resource_requests: Vec<ResourceRequestByCount>,
    #[prost(message, repeated, tag = "5")]
    pub pending_gang_resource_requests: Vec<GangResourceRequest>,
    #[prost(message, repeated, tag = "6")]
    pub cluster_resource_constraints: Vec<ClusterResourceConstraint>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetClusterResourceStateReply {
    #[prost(message, optional, tag = "1")]
    pub cluster_resource_state: Option<ClusterResourceState>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PendingInstanceRequest {
    #[prost(string, tag = "2")]
    pub ray_node_type_name: String,
    #[prost(int32, tag = "3")]
    pub count: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct FailedInstanceRequest {
    #[prost(string, tag = "2")]
    pub ray_node_type_name: String,
    #[prost(int32, tag = "3")]
    pub count: i32,
    #[prost(string, tag = "4")]
    pub reason: String,
    #[prost(int64, tag = "5")]
    pub start_ts: i64,
    #[prost(int64, tag = "6")]
    pub failed_ts: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct PendingInstance {
    #[prost(string, tag = "2")]
    pub ray_node_type_name: String,
    #[prost(string, tag = "3")]
    pub instance_id: String,
    #[prost(string, tag = "4")]
    pub ip_address: String,
    #[prost(string, tag = "5")]
    pub details: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct AutoscalingState {
    #[prost(int64, tag = "1")]
    pub last_seen_cluster_resource_state_version: i64,
    #[prost(int64, tag = "2")]
    pub autoscaler_state_version: i64,
    #[prost(message, repeated, tag = "3")]
    pub pending_instance_requests: Vec<PendingInstanceRequest>,
    #[prost(message, repeated, tag = "4")]
    pub infeasible_resource_requests: Vec<ResourceRequest>,
    #[prost(message, repeated, tag = "5")]
    pub infeasible_gang_resource_requests: Vec<GangResourceRequest>,
    #[prost(message, repeated, tag = "6")]
    pub infeasible_cluster_resource_constraints: Vec<ClusterResourceConstraint>,
    #[prost(message, repeated, tag = "7")]
    pub pending_instances: Vec<PendingInstance>,
    #[prost(message, repeated, tag = "8")]
    pub failed_instance_requests: Vec<FailedInstanceRequest>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReportAutoscalingStateRequest {
    #[prost(message, optional, tag = "1")]
    pub autoscaling_state: Option<AutoscalingState>,
}

#[derive(Clone, PartialEq, Message)]
pub struct RequestClusterResourceConstraintRequest {
    #[prost(message, optional, tag = "1")]
    pub cluster_resource_constraint: Option<ClusterResourceConstraint>,
}

#[derive(Clone, PartialEq, Message)]
pub struct DrainNodeRequest {
    #[prost(bytes = "vec", tag = "1")]
    pub node_id: Vec<u8>,
    #[prost(int32, tag = "2")]
    pub reason: i32,
    #[prost(string, tag = "3")]
    pub reason_message: String,
    #[prost(int64, tag = "4")]
    pub deadline_timestamp_ms: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct DrainNodeReply {
    #[prost(bool, tag = "1")]
    pub is_accepted: bool,
}
