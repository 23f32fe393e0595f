//! Asking Ray itself, through its GCS. That needs no dashboard and no Python.

pub mod autoscaler;
mod grpc;

use std::sync::Arc;

use async_trait::async_trait;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::{Secret, neutralise, shorten, version_numbers};
use raylift_sys::Environment;
use raylift_sys::network::Stream;

use crate::proto;

/// The oldest Ray that raylift is tested with.
pub const OLDEST_SUPPORTED: (u32, u32) = (2, 40);

/// A node that Ray lists as alive.
pub struct AliveNode {
    pub id: Vec<u8>,
    /// Empty where the node was started without one.
    pub instance_id: String,
    pub ip: String,
}

/// Drivers and submitted jobs.
pub struct Activity {
    /// The entry point of each that has not ended.
    pub running: Vec<String>,
    /// How many there have been, which shows one that came and went between two checks.
    pub ever: usize,
}

/// Carries one call to the GCS. The request and the reply are encoded as protobuf.
#[async_trait]
pub trait Rpc: Send + Sync {
    async fn call(&self, method: &str, request: Vec<u8>) -> Result<Vec<u8>>;
}

#[derive(Clone)]
pub struct Gcs(Arc<dyn Rpc>);

fn silent(why: &str) -> Error {
    Error::new(
        ErrorKind::Transient,
        format!("Ray does not answer: {}", shorten(&neutralise(why), 200)),
    )
}

async fn call<R: prost::Message + Default>(
    rpc: &dyn Rpc,
    method: &str,
    message: impl prost::Message,
) -> Result<R> {
    let reply = rpc.call(method, message.encode_to_vec()).await?;
    R::decode(reply.as_slice()).map_err(|error| silent(&error.to_string()))
}

fn checked(status: Option<proto::GcsStatus>) -> Result<()> {
    match status.filter(|status| status.code != 0) {
        Some(status) => Err(silent(&status.message)),
        None => Ok(()),
    }
}

impl Gcs {
    pub fn new(rpc: Arc<dyn Rpc>) -> Self {
        Self(rpc)
    }

    /// Speaks gRPC over the stream.
    pub async fn connect(
        stream: Box<dyn Stream>,
        token: Option<Secret>,
        env: &Environment,
    ) -> Result<Self> {
        Ok(Self(Arc::new(
            grpc::Grpc::connect(stream, token, env).await?,
        )))
    }

    async fn call<R: prost::Message + Default>(
        &self,
        method: &str,
        message: impl prost::Message,
    ) -> Result<R> {
        call(&*self.0, method, message).await
    }

    pub async fn alive_nodes(&self) -> Result<Vec<AliveNode>> {
        let reply: proto::GetAllNodeInfoReply =
            self.call("NodeInfoGcsService/GetAllNodeInfo", ()).await?;
        checked(reply.status)?;
        let alive = reply
            .node_info_list
            .into_iter()
            .filter(|node| node.state == proto::ALIVE);
        Ok(alive
            .map(|node| AliveNode {
                id: node.node_id,
                instance_id: node.instance_id,
                ip: node.node_manager_address,
            })
            .collect())
    }

    async fn values(&self, namespace: &str, keys: Vec<Vec<u8>>) -> Result<Vec<serde_json::Value>> {
        let request = proto::InternalKVMultiGetRequest {
            namespace: namespace.into(),
            keys,
        };
        let records: proto::InternalKVMultiGetReply = self
            .call("InternalKVGcsService/InternalKVMultiGet", request)
            .await?;
        checked(records.status)?;
        Ok(records
            .results
            .iter()
            .filter_map(|entry| serde_json::from_slice(&entry.value).ok())
            .collect())
    }

    /// Fails for a Ray that is known to be older than the oldest that is supported.
    pub async fn check_version(&self) -> Result<()> {
        let metadata = self
            .values("cluster", vec![b"CLUSTER_METADATA".to_vec()])
            .await?;
        let Some(version) = metadata
            .first()
            .and_then(|metadata| metadata["ray_version"].as_str())
        else {
            return Ok(());
        };
        let (major, minor) = OLDEST_SUPPORTED;
        if version_numbers(version) >= vec![major, minor] {
            return Ok(());
        }
        let version = shorten(&neutralise(version), 40);
        Err(Error::new(
            ErrorKind::Conflict,
            format!("the head runs Ray {version}, and raylift needs {major}.{minor} or newer"),
        )
        .hint("take the cluster down, and launch it again with a newer Ray"))
    }

    /// Whether Ray Serve has stored anything, which it does as it starts.
    pub async fn has_serve(&self) -> Result<bool> {
        let request = proto::InternalKVKeysRequest {
            namespace: b"serve".to_vec(),
            prefix: Vec::new(),
        };
        let keys: proto::InternalKVKeysReply = self
            .call("InternalKVGcsService/InternalKVKeys", request)
            .await?;
        Ok(!keys.results.is_empty())
    }

    pub async fn jobs(&self) -> Result<Activity> {
        // Asking for these fields makes the GCS call every driver.
        let request = proto::GetAllJobInfoRequest {
            skip_submission_job_info_field: Some(true),
            skip_is_running_tasks_field: Some(true),
        };
        let drivers: proto::GetAllJobInfoReply = self
            .call("JobInfoGcsService/GetAllJobInfo", request)
            .await?;
        checked(drivers.status)?;
        let users_own = |job: &proto::JobTableData| {
            job.config.as_ref().is_none_or(|config| {
                !config.ray_namespace.starts_with("_ray_internal_")
                    && !config.metadata.contains_key("job_submission_id")
            })
        };
        let mut ever = drivers
            .job_info_list
            .iter()
            .filter(|job| users_own(job))
            .count();
        let mut jobs: Vec<_> = drivers
            .job_info_list
            .into_iter()
            .filter(|job| !job.is_dead && users_own(job))
            .map(|job| job.entrypoint)
            .collect();

        // A submitted job need not have a driver, so those are read from the Jobs API's own records.
        let request = proto::InternalKVKeysRequest {
            namespace: b"job".to_vec(),
            prefix: b"_ray_internal_job_info_".to_vec(),
        };
        let keys: proto::InternalKVKeysReply = self
            .call("InternalKVGcsService/InternalKVKeys", request)
            .await?;
        checked(keys.status)?;
        ever += keys.results.len();
        if !keys.results.is_empty() {
            let records = self.values("job", keys.results).await?.into_iter();
            let running =
                records.filter(|job| job["status"] == "RUNNING" || job["status"] == "PENDING");
            jobs.extend(
                running.map(|job| job["entrypoint"].as_str().unwrap_or_default().to_owned()),
            );
        }
        Ok(Activity {
            running: jobs,
            ever,
        })
    }
}
