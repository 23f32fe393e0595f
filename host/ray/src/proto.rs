//! The parts of Ray's `ray.rpc` messages that raylift uses, under Ray's own names. A test compares
//! each field with the descriptors in the installed `ray` package.

mod autoscaler;

use std::collections::HashMap;

use prost::Message;

pub use self::autoscaler::*;

pub const ALIVE: i32 = 0;

#[derive(Clone, Message)]
pub struct GcsStatus {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Clone, Message)]
pub struct GetClusterIdReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<GcsStatus>,
    #[prost(bytes = "vec", tag = "2")]
    pub cluster_id: Vec<u8>,
}

#[derive(Clone, Message)]
pub struct GetAllNodeInfoReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<GcsStatus>,
    #[prost(message, repeated, tag = "2")]
    pub node_info_list: Vec<GcsNodeInfo>,
}

#[derive(Clone, Message)]
pub struct GcsNodeInfo {
    #[prost(bytes = "vec", tag = "1")]
    pub node_id: Vec<u8>,
    #[prost(string, tag = "2")]
    pub node_manager_address: String,
    #[prost(int32, tag = "7")]
    pub state: i32,
    #[prost(string, tag = "13")]
    pub instance_id: String,
}

#[derive(Clone, Message)]
pub struct GetAllJobInfoRequest {
    #[prost(bool, optional, tag = "3")]
    pub skip_submission_job_info_field: Option<bool>,
    #[prost(bool, optional, tag = "4")]
    pub skip_is_running_tasks_field: Option<bool>,
}

#[derive(Clone, Message)]
pub struct GetAllJobInfoReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<GcsStatus>,
    #[prost(message, repeated, tag = "2")]
    pub job_info_list: Vec<JobTableData>,
}

#[derive(Clone, Message)]
pub struct JobTableData {
    #[prost(bool, tag = "2")]
    pub is_dead: bool,
    #[prost(message, optional, tag = "6")]
    pub config: Option<JobConfig>,
    #[prost(string, tag = "9")]
    pub entrypoint: String,
}

#[derive(Clone, Message)]
pub struct JobConfig {
    #[prost(string, tag = "5")]
    pub ray_namespace: String,
    #[prost(map = "string, string", tag = "6")]
    pub metadata: HashMap<String, String>,
}

#[derive(Clone, Message)]
pub struct InternalKVKeysRequest {
    #[prost(bytes = "vec", tag = "2")]
    pub namespace: Vec<u8>,
    #[prost(bytes = "vec", tag = "1")]
    pub prefix: Vec<u8>,
}

#[derive(Clone, Message)]
pub struct InternalKVKeysReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<GcsStatus>,
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub results: Vec<Vec<u8>>,
}

#[derive(Clone, Message)]
pub struct InternalKVMultiGetRequest {
    #[prost(bytes = "vec", tag = "2")]
    pub namespace: Vec<u8>,
    #[prost(bytes = "vec", repeated, tag = "1")]
    pub keys: Vec<Vec<u8>>,
}

#[derive(Clone, Message)]
pub struct InternalKVMultiGetReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<GcsStatus>,
    #[prost(message, repeated, tag = "2")]
    pub results: Vec<MapFieldEntry>,
}

#[derive(Clone, Message)]
pub struct MapFieldEntry {
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Clone, Message)]
pub struct InternalKVPutRequest {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
    #[prost(bool, tag = "3")]
    pub overwrite: bool,
    #[prost(bytes = "vec", tag = "4")]
    pub namespace: Vec<u8>,
}
