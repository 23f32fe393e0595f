//! The calls of `managed` and `importing`, and reading their replies.

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::references::escape_in;
use raylift_core::tags::Tags;
use raylift_core::text::{MASK, Secret};
use serde_json::Value;

use super::Guest;
use super::replies::Reader;
use crate::bindings::exports::raylift::provider::{importing, managed as wit};
use crate::bindings::raylift::provider::types;
use crate::machine::CallProgress;
use crate::managed::{
    Change, DashboardRoute, Effect, Imported, ManagedNode, Observation, ObservePurpose, UrlRoute,
};
use crate::sandbox::call::PluginCall;

const MAX_DETAILS: usize = 50;

impl Guest {
    fn managed(&self) -> Result<&wit::GuestIndices> {
        let message = || {
            format!(
                "`{}` provides machines, and has no manifests",
                self.plugin.manifest.name
            )
        };
        self.plugin
            .exports
            .managed
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::Usage, message()))
    }

    /// With no permissions, as the interface promises for the calls that decide.
    pub(super) fn offline(&self) -> Self {
        Self {
            capabilities: None,
            ..self.clone()
        }
    }

    pub async fn observe(&self, purpose: ObservePurpose) -> Result<Observation> {
        let purpose = match purpose {
            ObservePurpose::Status => wit::Purpose::Status,
            ObservePurpose::Plan => wit::Purpose::Plan,
            ObservePurpose::Client => wit::Purpose::Client,
        };
        let managed = self.managed()?;
        let reply = call!(
            self,
            "observe",
            managed,
            call_observe(&self.cluster, purpose)
        );
        self.reader().observation(self.reader().ok(reply)?)
    }

    pub async fn diff(&self, seen: &Observation) -> Result<Vec<Change>> {
        let (guest, managed) = (self.offline(), self.managed()?);
        let reply = call!(guest, "diff", managed, call_diff(&self.cluster, &seen.raw));
        self.reader()
            .ok(reply)?
            .into_iter()
            .map(|change| self.reader().change(change))
            .collect()
    }

    pub async fn render(&self) -> Result<Vec<Value>> {
        let (guest, managed) = (self.offline(), self.managed()?);
        let reply = call!(guest, "render", managed, call_render(&self.cluster));
        match self.reader().json(&self.reader().ok(reply)?)? {
            Value::Array(objects) => Ok(objects),
            other => Err(self.reader().invalid("list of objects", &other.to_string())),
        }
    }

    pub async fn apply(
        &self,
        seen: &Observation,
        changes: &[Change],
        tags: &Tags,
        key: &str,
        resume: Option<String>,
    ) -> Result<CallProgress<()>> {
        let changes: Vec<_> = changes.iter().map(|change| change.raw.clone()).collect();
        let (tags, managed) = (tags.clone().into_iter().collect(), self.managed()?);
        let reply = call!(
            self,
            "apply",
            managed,
            call_apply(
                &self.cluster,
                &seen.raw,
                &changes,
                &tags,
                key,
                resume.as_ref()
            )
        );
        self.reader().progress(reply)
    }

    pub async fn delete(&self, resume: Option<String>) -> Result<CallProgress<()>> {
        let managed = self.managed()?;
        let reply = call!(
            self,
            "delete",
            managed,
            call_delete(&self.cluster, resume.as_ref())
        );
        self.reader().progress(reply)
    }

    fn importing(&self) -> Result<&importing::GuestIndices> {
        let message = || {
            format!(
                "`{}` cannot write a cluster file for what exists",
                self.plugin.manifest.name
            )
        };
        self.plugin
            .exports
            .importing
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::Usage, message()))
    }

    pub async fn import_cluster(&self, name: &str, provider: &Value) -> Result<Imported> {
        let (importing, provider) = (self.importing()?, provider.to_string());
        let reply = call!(
            self,
            "import-cluster",
            importing,
            call_import_cluster(name, &provider)
        );
        self.reader().imported(self.reader().ok(reply)?)
    }

    pub async fn import_objects(&self, objects: Vec<Value>) -> Result<Imported> {
        let (guest, importing, objects) = (
            self.offline(),
            self.importing()?,
            Value::from(objects).to_string(),
        );
        let reply = call!(
            guest,
            "import-objects",
            importing,
            call_import_objects(&objects)
        );
        self.reader().imported(self.reader().ok(reply)?)
    }
}

impl Reader<'_> {
    pub(super) fn line(&self, text: &str) -> String {
        self.text(text).replace('\n', " ")
    }

    pub(super) fn url_route(&self, route: &types::UrlRoute) -> UrlRoute {
        let header = |(name, value): &(String, String)| {
            let value = Secret::new(value);
            self.reporter.hide(&value);
            (name.clone(), value)
        };
        UrlRoute {
            url: route.url.clone(),
            credential: route.credential.clone(),
            headers: route.headers.iter().map(header).collect(),
        }
    }

    fn observation(&self, raw: wit::Observation) -> Result<Observation> {
        let routes = |name: &'static str| {
            let named = raw
                .endpoints
                .iter()
                .filter(move |endpoint| endpoint.name == name);
            named.filter_map(|endpoint| match &endpoint.route {
                types::Route::Url(route) => Some(DashboardRoute::Url(self.url_route(route))),
                types::Route::Port(port) if self.plugin.has_node_access => {
                    Some(DashboardRoute::Port(*port))
                }
                _ => None,
            })
        };
        // First, so that their secrets are hidden in all the rest.
        let dashboards = routes("dashboard").take(8).collect();
        let (mut client_route, mut client_port) = (None, None);
        for route in routes("client").take(8) {
            match route {
                DashboardRoute::Url(route) => client_route = client_route.or(Some(route)),
                DashboardRoute::Port(port) => client_port = client_port.or(Some(port)),
            }
        }
        let node = |node: &wit::Node| ManagedNode {
            id: self.line(&node.id),
            head: node.head,
            node_type: self.line(&node.node_type),
            state: node.state.into(),
            reason: node.reason.as_ref().map(|reason| self.text(reason)),
            ip: node.ip.as_ref().map(|ip| self.line(ip)),
        };
        let detail = |(label, value): &(String, String)| (self.line(label), self.line(value));
        Ok(Observation {
            reason: raw.reason.as_ref().map(|reason| self.text(reason)),
            tags: raw.tags.iter().map(detail).collect(),
            nodes: raw.nodes.iter().map(node).collect(),
            least_nodes: raw.least_nodes.max(1) as usize,
            client_port,
            client: client_route
                .as_ref()
                .map(|route| self.exact("address", route.url.clone()))
                .transpose()?,
            client_tls: raw
                .client_tls
                .as_ref()
                .map(|tls| [&tls.authority, &tls.certificate, &tls.key].map(Secret::new)),
            details: raw.details.iter().take(MAX_DETAILS).map(detail).collect(),
            state: raw.state.into(),
            raw: Arc::new(raw),
            client_route,
            dashboards,
        })
    }

    fn change(&self, raw: wit::Change) -> Result<Change> {
        let effect = match raw.effect {
            wit::Effect::Create => Effect::Create,
            wit::Effect::Start => Effect::Start,
            wit::Effect::Update => Effect::Update,
            wit::Effect::Restart | wit::Effect::Other => Effect::Restart,
            wit::Effect::Refused => Effect::Refused,
        };
        let (mut before, mut after) = (self.json(&raw.before)?, self.json(&raw.after)?);
        self.reporter.clean_all(&mut before);
        self.reporter.clean_all(&mut after);
        // What a secret replaces is most likely its last value.
        if !before.is_null() && after.to_string().contains(MASK) {
            before = MASK.into();
        }
        Ok(Change {
            path: self.line(&raw.path),
            reason: self.text(&raw.reason),
            effect,
            before,
            after,
            raw,
        })
    }

    fn imported(&self, raw: importing::Imported) -> Result<Imported> {
        let mut config = self.json(&raw.config)?;
        escape_in(&mut config);
        Ok(Imported {
            config,
            skipped: raw.skipped.iter().map(|what| self.line(what)).collect(),
        })
    }
}
