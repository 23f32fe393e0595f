//! The calls of `node-access` and `stored-jobs`, and reading their replies.

use raylift_core::api::{Error, ErrorKind, Result};

use super::Guest;
use super::replies::Reader;
use crate::bindings::exports::raylift::provider::node_access as wit;
use crate::capabilities::Capabilities;
use crate::managed::{AccessNode, Channels, NodeList, SocketRoute, StoredJob, StoredJobs};
use crate::sandbox::call::PluginCall;

impl Guest {
    fn node_access(&self) -> Result<&wit::GuestIndices> {
        let missing = || {
            format!(
                "`{}` gives no access to its nodes",
                self.plugin.manifest.name
            )
        };
        self.plugin
            .exports
            .node_access
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::Usage, missing()))
    }

    pub(crate) fn capabilities(&self) -> Result<&Capabilities> {
        self.capabilities
            .as_deref()
            .ok_or_else(|| Error::new(ErrorKind::Denied, "this call has no capabilities"))
    }

    pub async fn list_nodes(&self) -> Result<NodeList> {
        let (exports, reader) = (self.node_access()?, self.reader());
        let listed = reader.ok(call!(
            self,
            "list-nodes",
            exports,
            call_list_nodes(&self.cluster)
        ))?;
        let node = |raw: wit::Node| {
            Ok(AccessNode {
                id: reader.exact("node id", raw.id.clone())?,
                head: raw.head,
                ip: raw.ip.as_ref().map(|ip| reader.line(ip)),
                unavailable: raw.unavailable.as_ref().map(|why| reader.text(why)),
                raw,
            })
        };
        Ok(NodeList {
            nodes: listed.nodes.into_iter().map(node).collect::<Result<_>>()?,
            exec_denied: listed
                .exec_denied
                .and_then(|error| reader.ok::<()>(Err(error)).err()),
        })
    }

    pub(crate) async fn exec(
        &self,
        node: &AccessNode,
        command: &[String],
        terminal: bool,
    ) -> Result<SocketRoute> {
        let (guest, exports) = (self.offline(), self.node_access()?);
        let reply = call!(
            guest,
            "exec",
            exports,
            call_exec(&self.cluster, &node.raw, command, terminal)
        );
        Ok(self.reader().socket(self.reader().ok(reply)?))
    }

    pub(crate) async fn forward(&self, node_id: &str, port: u16) -> Result<SocketRoute> {
        let (guest, exports) = (self.offline(), self.node_access()?);
        let reply = call!(
            guest,
            "forward",
            exports,
            call_forward(&self.cluster, node_id, port)
        );
        Ok(self.reader().socket(self.reader().ok(reply)?))
    }

    pub(crate) async fn read_ending(&self, ending: &[u8]) -> Result<u8> {
        let (guest, exports) = (self.offline(), self.node_access()?);
        self.reader().ok(call!(
            guest,
            "read-ending",
            exports,
            call_read_ending(ending)
        ))
    }

    pub(crate) async fn resize(&self, columns: u16, rows: u16) -> Result<Vec<u8>> {
        let (guest, exports) = (self.offline(), self.node_access()?);
        Ok(call!(guest, "resize", exports, call_resize(columns, rows)))
    }

    pub async fn read_log(&self, node: &AccessNode) -> Result<String> {
        let exports = self.node_access()?;
        let reply = call!(
            self,
            "read-log",
            exports,
            call_read_log(&self.cluster, &node.raw)
        );
        Ok(self.reporter.clean(&self.reader().ok(reply)?))
    }

    /// None where the cluster has stored nothing, or the plugin cannot have it do so.
    pub async fn stored_jobs(&self) -> Result<Option<StoredJobs>> {
        let (Some(exports), reader) = (&self.plugin.exports.stored_jobs, self.reader()) else {
            return Ok(None);
        };
        let reply = call!(
            self,
            "read-stored-jobs",
            exports,
            call_read_stored_jobs(&self.cluster)
        );
        let Some(stored) = reader.ok(reply)? else {
            return Ok(None);
        };
        let mut jobs = Vec::new();
        for job in stored.jobs {
            jobs.push(StoredJob {
                details: reader.json(&job.details)?,
                log: job.log,
                log_offset: job.log_offset,
            });
        }
        Ok(Some(StoredJobs {
            jobs,
            reason: reader.line(&stored.reason),
            at_limit: stored.at_limit,
        }))
    }
}

impl Reader<'_> {
    fn socket(&self, raw: wit::Socket) -> SocketRoute {
        SocketRoute {
            route: self.url_route(&raw.route),
            protocols: raw.protocols,
            channels: Channels {
                input: raw.input,
                output: raw.output,
                errors: raw.errors,
                resize: raw.resize,
                ending: raw.ending,
                preamble: raw.preamble,
            },
        }
    }
}
