//! Asking Ray itself, through its GCS. That needs no dashboard and no Python.

pub mod autoscaler;
pub(crate) mod dashboard;
pub mod jobs;
mod package;
pub mod proto;
mod relay;
pub mod submission;

use std::time::Duration;

use hyper_util::rt::TokioIo;
use raylift_core::text::{Secret, neutralise, shorten, version_numbers};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};

use crate::error::chain;
use crate::{Environment, Error, ErrorKind, Result};

/// The oldest Ray that raylift is tested with.
pub(crate) const OLDEST_SUPPORTED: (u32, u32) = (2, 40);

const TIMEOUT: Duration = Duration::from_secs(10);
/// Dead nodes stay listed, so a long-lived cluster's list passes tonic's 4 MiB.
const MAX_REPLY_BYTES: usize = 256 << 20;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// A node that Ray lists as alive.
pub(crate) struct AliveNode {
    pub(crate) id: Vec<u8>,
    /// Empty where the node was started without one.
    pub(crate) instance_id: String,
    pub(crate) ip: String,
}

/// Drivers and submitted jobs.
pub(crate) struct Activity {
    /// The entry point of each that has not ended.
    pub(crate) running: Vec<String>,
    /// How many there have been, which shows one that came and went between two looks.
    pub(crate) ever: usize,
}

#[derive(Clone)]
pub(crate) struct Gcs {
    channel: Channel,
    token: Option<Secret>,
    cluster_id: String,
    max_reply_bytes: usize,
}

fn failure(status: &Status) -> Error {
    match status.code() {
        Code::Unauthenticated => Error::new(ErrorKind::Denied, "Ray does not accept the token that the head holds"),
        _ => Error::new(
            ErrorKind::Transient,
            format!("Ray does not answer: {}", shorten(&neutralise(status.message()), 200)),
        ),
    }
}

fn checked(status: Option<proto::GcsStatus>) -> Result<()> {
    match status.filter(|status| status.code != 0) {
        Some(status) => Err(failure(&Status::unknown(status.message))),
        None => Ok(()),
    }
}

impl Gcs {
    pub(crate) async fn connect(stream: Box<dyn Stream>, token: Option<Secret>, env: &Environment) -> Result<Self> {
        let mut stream = Some(TokioIo::new(stream));
        let once = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or_else(|| std::io::Error::other("the connection was closed")))
        });
        let channel = Endpoint::from_static("http://gcs")
            .connect_with_connector(once)
            .await
            .map_err(|error| failure(&Status::unavailable(chain(&error))))?;
        let mut gcs =
            Self { channel, token, cluster_id: String::new(), max_reply_bytes: env.byte_limit(MAX_REPLY_BYTES) };
        let reply: proto::GetClusterIdReply = match gcs.call("NodeInfoGcsService/GetClusterId", ()).await {
            // A Ray that has tokens turned off may refuse to be sent one.
            Err(error) if error.kind == ErrorKind::Denied && gcs.token.take().is_some() => {
                gcs.call("NodeInfoGcsService/GetClusterId", ()).await?
            }
            other => other?,
        };
        checked(reply.status)?;
        gcs.cluster_id = data_encoding::HEXLOWER.encode(&reply.cluster_id);
        Ok(gcs)
    }

    async fn call<Q: prost::Message + 'static, R: prost::Message + Default + 'static>(
        &self,
        method: &str,
        message: Q,
    ) -> Result<R> {
        let mut request = Request::new(message);
        let bearer = self.token.as_ref().map(|token| format!("Bearer {}", token.expose()));
        for (name, value) in
            [("authorization", bearer), ("ray_cluster_id", Some(self.cluster_id.clone()).filter(|id| !id.is_empty()))]
        {
            value.and_then(|value| value.parse().ok()).map(|value| request.metadata_mut().insert(name, value));
        }
        let mut client = tonic::client::Grpc::new(self.channel.clone()).max_decoding_message_size(self.max_reply_bytes);
        let call = async {
            client.ready().await.map_err(|error| Status::unavailable(chain(&error)))?;
            let path = format!("/ray.rpc.{method}").parse().expect("the path is valid");
            client.unary(request, path, tonic_prost::ProstCodec::default()).await
        };
        let reply = tokio::time::timeout(TIMEOUT, call)
            .await
            .unwrap_or_else(|_| Err(Status::deadline_exceeded("no reply in time")));
        reply.map(tonic::Response::into_inner).map_err(|status| failure(&status))
    }

    pub(crate) async fn alive_nodes(&self) -> Result<Vec<AliveNode>> {
        let reply: proto::GetAllNodeInfoReply = self.call("NodeInfoGcsService/GetAllNodeInfo", ()).await?;
        checked(reply.status)?;
        let alive = reply.node_info_list.into_iter().filter(|node| node.state == proto::ALIVE);
        Ok(alive
            .map(|node| AliveNode { id: node.node_id, instance_id: node.instance_id, ip: node.node_manager_address })
            .collect())
    }

    async fn values(&self, namespace: &str, keys: Vec<Vec<u8>>) -> Result<Vec<serde_json::Value>> {
        let request = proto::InternalKVMultiGetRequest { namespace: namespace.into(), keys };
        let records: proto::InternalKVMultiGetReply =
            self.call("InternalKVGcsService/InternalKVMultiGet", request).await?;
        checked(records.status)?;
        Ok(records.results.iter().filter_map(|entry| serde_json::from_slice(&entry.value).ok()).collect())
    }

    /// Fails for a Ray that is known to be older than the oldest that is supported.
    pub(crate) async fn check_version(&self) -> Result<()> {
        let metadata = self.values("cluster", vec![b"CLUSTER_METADATA".to_vec()]).await?;
        let Some(version) = metadata.first().and_then(|metadata| metadata["ray_version"].as_str()) else {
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

    pub(crate) async fn jobs(&self) -> Result<Activity> {
        // Asking for these fields makes the GCS call every driver.
        let request = proto::GetAllJobInfoRequest {
            skip_submission_job_info_field: Some(true),
            skip_is_running_tasks_field: Some(true),
        };
        let drivers: proto::GetAllJobInfoReply = self.call("JobInfoGcsService/GetAllJobInfo", request).await?;
        checked(drivers.status)?;
        let users_own = |job: &proto::JobTableData| {
            job.config.as_ref().is_none_or(|config| {
                !config.ray_namespace.starts_with("_ray_internal_")
                    && !config.metadata.contains_key("job_submission_id")
            })
        };
        let mut ever = drivers.job_info_list.iter().filter(|job| users_own(job)).count();
        let mut jobs: Vec<_> = drivers
            .job_info_list
            .into_iter()
            .filter(|job| !job.is_dead && users_own(job))
            .map(|job| job.entrypoint)
            .collect();

        // A submitted job need not have a driver, so those are read from the Jobs API's own records.
        let request =
            proto::InternalKVKeysRequest { namespace: b"job".to_vec(), prefix: b"_ray_internal_job_info_".to_vec() };
        let keys: proto::InternalKVKeysReply = self.call("InternalKVGcsService/InternalKVKeys", request).await?;
        checked(keys.status)?;
        ever += keys.results.len();
        if !keys.results.is_empty() {
            let records = self.values("job", keys.results).await?.into_iter();
            let running = records.filter(|job| job["status"] == "RUNNING" || job["status"] == "PENDING");
            jobs.extend(running.map(|job| job["entrypoint"].as_str().unwrap_or_default().to_owned()));
        }
        Ok(Activity { running: jobs, ever })
    }
}
