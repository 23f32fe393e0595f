//! TCP forwarding through Google's Identity-Aware Proxy (IAP), as `gcloud compute start-iap-tunnel` does it.
//!
//! Each WebSocket message starts with a 16-bit tag. Data has a 32-bit length, and an acknowledgement
//! has the 64-bit count of the bytes received so far. All numbers are big-endian.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{SinkExt, StreamExt};
use raylift_core::api::{Error, ErrorKind, Result, chain};
use raylift_core::shell::quote;
use raylift_core::text::{Secret, neutralise};
use raylift_remote::ssh::Relay;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::{self, Message};

use super::Capabilities;
use super::websocket::open_websocket;
use crate::machine::IapTarget;
use crate::managed::UrlRoute;

const PROTOCOL: &str = "relay.tunnel.cloudproxy.app";
const DATA: [u8; 2] = [0, 4];
const ACKNOWLEDGEMENT: [u8; 2] = [0, 7];
const MAX_DATA_BYTES: usize = 16 << 10;
const NOT_AUTHORIZED: u16 = 4033;

pub(crate) struct Iap {
    pub(crate) capabilities: Arc<Capabilities>,
    pub(crate) target: IapTarget,
    pub(crate) port: u16,
    pub(crate) time_limit: Duration,
}

impl Iap {
    fn route(&self) -> UrlRoute {
        let target = &self.target;
        let query = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([
                ("project", target.project.as_str()),
                ("zone", &target.zone),
                ("instance", &target.instance),
                ("interface", "nic0"),
                ("port", &self.port.to_string()),
                ("newWebsocket", "True"),
            ])
            .finish();
        UrlRoute {
            url: format!("{}/v4/connect?{query}", target.url.trim_end_matches('/')),
            credential: Some(target.credential.clone()),
            headers: vec![("Origin".into(), Secret::new("bot:iap-tunneler"))],
        }
    }

    fn lost(&self, why: &str) -> Error {
        let message = format!("cannot reach `{}` through IAP: {why}", self.target.instance);
        Error::new(ErrorKind::Transient, neutralise(&message))
    }

    fn closed(&self, frame: Option<CloseFrame>) -> Result<()> {
        let Some((code, reason)) = frame.map(|frame| (u16::from(frame.code), frame.reason)) else {
            return Ok(());
        };
        let error = self.lost(&format!("{reason} (code {code})"));
        match code {
            1000 => Ok(()),
            // A new machine's refusals of a login are waited out, and this one must not be.
            NOT_AUTHORIZED => Err(Error::new(ErrorKind::NodeFailed, error.message.clone()).hint(format!(
                "ask an owner of the project `{}` for the role `roles/iap.tunnelResourceAccessor`",
                self.target.project
            ))),
            _ => Err(error),
        }
    }
}

#[async_trait]
impl Relay for Iap {
    async fn carry(&self, local: &mut TcpStream) -> Result<()> {
        let broken = |error: tungstenite::Error| self.lost(&chain(&error));
        let (route, protocols) = (self.route(), [PROTOCOL.to_owned()]);
        let socket = open_websocket(&self.capabilities, &route, &protocols, self.time_limit);
        let (mut sink, mut source) = socket.await?.map_err(broken)?.split();
        // Nothing may be sent before the first message, which says that the instance has accepted.
        if let Some(Message::Close(frame)) = source.next().await.transpose().map_err(broken)? {
            return self.closed(frame);
        }
        let ((mut reader, mut writer), (count, mut counted)) = (local.split(), watch::channel(0));
        let send = async {
            let mut data = vec![0; MAX_DATA_BYTES];
            loop {
                let message = tokio::select! {
                    read = reader.read(&mut data) => match read {
                        Ok(size @ 1..) => [&DATA[..], &(size as u32).to_be_bytes(), &data[..size]].concat(),
                        _ => return sink.close().await.or(Ok(())),
                    },
                    _ = counted.changed() => {
                        [&ACKNOWLEDGEMENT[..], &u64::to_be_bytes(*counted.borrow_and_update())].concat()
                    }
                };
                if sink.send(Message::binary(message)).await.is_err() {
                    // The cause is still to be read.
                    return std::future::pending().await;
                }
            }
        };
        let receive = async {
            let mut received = 0;
            while let Some(message) = source.next().await {
                let bytes = match message.map_err(broken)? {
                    Message::Binary(bytes) if bytes.starts_with(&DATA) => bytes,
                    Message::Close(frame) => return self.closed(frame),
                    _ => continue,
                };
                let data = bytes.get(6..).unwrap_or_default();
                if writer.write_all(data).await.is_err() {
                    break;
                }
                received += data.len() as u64;
                if received - *count.borrow() > 2 * MAX_DATA_BYTES as u64 {
                    count.send_replace(received);
                }
            }
            Ok(())
        };
        tokio::select! {
            ended = send => ended,
            ended = receive => ended,
        }
    }

    fn proxy_command(&self) -> String {
        let target = &self.target;
        let [instance, project, zone] =
            [&target.instance, &target.project, &target.zone].map(|name| quote(name));
        format!(
            "gcloud compute start-iap-tunnel {instance} %p --listen-on-stdin --project={project} --zone={zone}"
        )
    }
}
