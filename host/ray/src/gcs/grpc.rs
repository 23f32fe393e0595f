//! gRPC to the GCS, over one stream.

use std::time::Duration;

use async_trait::async_trait;
use hyper_util::rt::TokioIo;
use prost::bytes::{Buf, BufMut};
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::text::Secret;
use raylift_sys::Environment;
use raylift_sys::network::Stream;
use tokio::time::timeout;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};

use super::silent;
use super::{Rpc, call, checked};
use crate::proto;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Dead nodes stay listed, so a long-lived cluster's list passes tonic's 4 MiB.
const MAX_REPLY_BYTES: usize = 256 << 20;

pub(super) struct Grpc {
    channel: Channel,
    token: Option<Secret>,
    cluster_id: Option<String>,
    max_reply_bytes: usize,
}

impl Grpc {
    pub(super) async fn connect(
        stream: Box<dyn Stream>,
        token: Option<Secret>,
        env: &Environment,
    ) -> Result<Self> {
        const GET_CLUSTER_ID: &str = "NodeInfoGcsService/GetClusterId";
        let mut stream = Some(TokioIo::new(stream));
        let once = tower::service_fn(move |_| {
            std::future::ready(
                stream
                    .take()
                    .ok_or_else(|| std::io::Error::other("the connection was closed")),
            )
        });
        let channel = Endpoint::from_static("http://gcs")
            .connect_with_connector(once)
            .await;
        let channel = channel.map_err(|error| silent(&chain(&error)))?;
        let mut grpc = Self {
            channel,
            token,
            cluster_id: None,
            max_reply_bytes: env.byte_limit(MAX_REPLY_BYTES),
        };
        let reply: proto::GetClusterIdReply = match call(&grpc, GET_CLUSTER_ID, ()).await {
            // A Ray that has tokens turned off may refuse to be sent one.
            Err(error) if error.kind == ErrorKind::Denied && grpc.token.take().is_some() => {
                call(&grpc, GET_CLUSTER_ID, ()).await?
            }
            other => other?,
        };
        checked(reply.status)?;
        grpc.cluster_id =
            Some(data_encoding::HEXLOWER.encode(&reply.cluster_id)).filter(|id| !id.is_empty());
        Ok(grpc)
    }
}

#[async_trait]
impl Rpc for Grpc {
    async fn call(&self, method: &str, message: Vec<u8>) -> Result<Vec<u8>> {
        let mut request = Request::new(message);
        let bearer = self
            .token
            .as_ref()
            .map(|token| format!("Bearer {}", token.expose()));
        for (name, value) in [
            ("authorization", bearer),
            ("ray_cluster_id", self.cluster_id.clone()),
        ] {
            if let Some(value) = value.and_then(|value| value.parse().ok()) {
                request.metadata_mut().insert(name, value);
            }
        }
        let mut client = tonic::client::Grpc::new(self.channel.clone())
            .max_decoding_message_size(self.max_reply_bytes);
        let exchange = async {
            client
                .ready()
                .await
                .map_err(|error| Status::unavailable(chain(&error)))?;
            let path = format!("/ray.rpc.{method}")
                .parse()
                .expect("the path is valid");
            client.unary(request, path, Encoded).await
        };
        match timeout(TIMEOUT, exchange)
            .await
            .map_err(|_| silent("no reply in time"))?
        {
            Ok(reply) => Ok(reply.into_inner()),
            Err(status) if status.code() == Code::Unauthenticated => Err(Error::new(
                ErrorKind::Denied,
                "Ray does not accept the token that the head holds",
            )),
            Err(status) => Err(silent(status.message())),
        }
    }
}

/// The codec for messages that are encoded already.
struct Encoded;

impl Codec for Encoded {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining()).into()))
    }
}
