//! Reading what a plugin returns. All of it is untrusted.

use std::time::Duration;

use crate::bindings::exports::raylift::provider::pricing;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::cost::{Price, Quotes};
use raylift_core::diagnostic::Diagnostic;
use raylift_core::manifest::Reach;
use raylift_core::plan::{ClusterState, MachineState};
use raylift_core::shell::is_variable_name;
use raylift_core::tags;
use raylift_core::text::shorten;
use raylift_remote::{process, ssh};
use raylift_sys::Reporter;
use serde_json::Value;

use crate::bindings::exports::raylift::provider::{
    discovery, doctor, infrastructure, machines, provider,
};
use crate::bindings::raylift::provider::types;
use crate::capabilities::Capabilities;
use crate::component::{fault, label};
use crate::machine::{
    Access, CallProgress, Check, Discovered, Host, Machine, Normalized, Prepared, Route, Verdict,
};
use crate::sandbox::Plugin;

const MAX_MESSAGE_CHARACTERS: usize = 4000;
const MAX_DIAGNOSTICS: usize = 500;

type PluginReply<T> = Result<T, types::Error>;

pub(super) struct Reader<'a> {
    pub reporter: &'a Reporter,
    pub plugin: &'a Plugin,
    pub capabilities: Option<&'a Capabilities>,
}

impl From<types::MachineState> for MachineState {
    fn from(state: types::MachineState) -> Self {
        match state {
            types::MachineState::Queued => Self::Queued,
            types::MachineState::Pending => Self::Pending,
            types::MachineState::Running => Self::Running,
            types::MachineState::Stopped => Self::Stopped,
            types::MachineState::Terminating => Self::Terminating,
            types::MachineState::Failed => Self::Failed,
            types::MachineState::Unknown | types::MachineState::Other => Self::Unknown,
        }
    }
}

impl From<types::ClusterState> for ClusterState {
    fn from(state: types::ClusterState) -> Self {
        match state {
            types::ClusterState::Absent => Self::Absent,
            types::ClusterState::Queued => Self::Queued,
            types::ClusterState::Starting => Self::Starting,
            types::ClusterState::Ready => Self::Ready,
            types::ClusterState::Degraded => Self::Degraded,
            types::ClusterState::Stopped => Self::Stopped,
            types::ClusterState::Failed => Self::Failed,
            types::ClusterState::Unknown | types::ClusterState::Other => Self::Unknown,
        }
    }
}

impl Reader<'_> {
    pub(super) fn text(&self, text: &str) -> String {
        shorten(&self.reporter.clean(text), MAX_MESSAGE_CHARACTERS)
    }

    pub(super) fn invalid(&self, what: &str, value: &str) -> Error {
        fault(
            &self.plugin.manifest,
            &format!(
                "its reply has an invalid {what}: `{}`",
                shorten(&self.reporter.clean(value), 60)
            ),
        )
    }

    /// Text that is used as it is, and so cannot be cleaned.
    pub(super) fn exact(&self, what: &str, value: String) -> Result<String> {
        if value.len() > 512 || value.contains(char::is_control) {
            Err(self.invalid(what, &value))
        } else {
            Ok(value)
        }
    }

    pub(super) fn json(&self, json: &str) -> Result<Value> {
        if json.is_empty() {
            Ok(Value::Null)
        } else {
            serde_json::from_str(json)
                .map_err(|error| self.invalid("JSON document", &error.to_string()))
        }
    }

    fn error(&self, error: types::Error) -> Error {
        let kind = match error.kind {
            types::ErrorKind::InvalidConfig => ErrorKind::InvalidConfig,
            types::ErrorKind::Denied => ErrorKind::Denied,
            types::ErrorKind::NotFound => ErrorKind::NotFound,
            types::ErrorKind::Quota => ErrorKind::Quota,
            types::ErrorKind::NoCapacity => ErrorKind::NoCapacity,
            types::ErrorKind::Throttled => ErrorKind::Throttled,
            types::ErrorKind::Transient => ErrorKind::Transient,
            types::ErrorKind::Other => ErrorKind::Other,
        };
        let mut read = Error::new(kind, self.text(&error.message));
        (read.hint, read.retry_after_ms) = (
            error.hint.map(|hint| self.text(&hint)),
            error.retry_after_ms,
        );
        let refusal = self
            .capabilities
            .and_then(|capabilities| raylift_sys::lock(&capabilities.last_refusal).clone());
        match refusal {
            Some(refusal) if error.message.contains(&refusal) => {
                read.with_code(raylift_core::api::ErrorCode::NotPermitted)
            }
            _ => read,
        }
    }

    pub(super) fn ok<T>(&self, reply: PluginReply<T>) -> Result<T> {
        reply.map_err(|error| self.error(error).context(label(&self.plugin.manifest)))
    }

    fn pending<T>(&self, pending: types::Pending) -> CallProgress<T> {
        let wait = Duration::from_millis(pending.wait_ms.clamp(10, 60_000).into());
        CallProgress::Pending {
            message: self.text(&pending.message),
            wait,
            state: pending.state,
            queued: pending.queued,
        }
    }

    pub(super) fn progress(&self, reply: PluginReply<types::Progress>) -> Result<CallProgress<()>> {
        Ok(match self.ok(reply)? {
            types::Progress::Done => CallProgress::Done(()),
            types::Progress::Pending(pending) => self.pending(pending),
        })
    }

    pub(super) fn normalized(
        &self,
        reply: PluginReply<provider::Normalized>,
    ) -> Result<Normalized> {
        let reply = self.ok(reply)?;
        let diagnostic = |found: provider::Diagnostic| {
            let (path, message) = (self.text(&found.path), self.text(&found.message));
            let mut read = if found.severity == provider::Severity::Error {
                Diagnostic::error(&path, message)
            } else {
                Diagnostic::warning(&path, message)
            };
            read.hint = found.hint.map(|hint| self.text(&hint));
            read
        };
        Ok(Normalized {
            diagnostics: reply
                .diagnostics
                .into_iter()
                .take(MAX_DIAGNOSTICS)
                .map(diagnostic)
                .collect(),
            node_types: self.json(&reply.node_types)?,
            location: self.reporter.clean(&reply.location),
        })
    }

    pub(super) fn prepared(
        &self,
        reply: PluginReply<provider::PrepareProgress>,
    ) -> Result<CallProgress<Prepared>> {
        Ok(match self.ok(reply)? {
            provider::PrepareProgress::Pending(pending) => self.pending(pending),
            provider::PrepareProgress::Done(prepared) => CallProgress::Done(Prepared {
                node_types: self.json(&prepared.node_types)?,
                head_node_config: self.json(&prepared.head_node_config)?,
                data: self.json(&prepared.data)?,
                account: prepared
                    .account
                    .map(|account| self.exact("account", account))
                    .transpose()?,
                ssh_key: prepared.ssh_key,
                location: prepared.location.map(|location| self.text(&location)),
                volatile: prepared.volatile,
                sized_by: prepared.sized_by.map(|what| self.text(&what)),
                changes: prepared
                    .changes
                    .iter()
                    .take(MAX_DIAGNOSTICS)
                    .map(|change| self.text(change))
                    .collect(),
            }),
        })
    }

    pub(super) fn created(
        &self,
        reply: PluginReply<machines::CreateProgress>,
        units: usize,
    ) -> Result<CallProgress<Vec<Result<String>>>> {
        match self.ok(reply)? {
            machines::CreateProgress::Pending(pending) => Ok(self.pending(pending)),
            machines::CreateProgress::Done(results) if results.len() != units => {
                Err(self.invalid("number of results", &results.len().to_string()))
            }
            machines::CreateProgress::Done(results) => Ok(CallProgress::Done(
                results
                    .into_iter()
                    .map(|id| self.exact("id", self.ok(id)?))
                    .collect(),
            )),
        }
    }

    pub(super) fn cleaned_up(
        &self,
        reply: PluginReply<infrastructure::CleanUpProgress>,
    ) -> Result<CallProgress<Vec<String>>> {
        Ok(match self.ok(reply)? {
            infrastructure::CleanUpProgress::Pending(pending) => self.pending(pending),
            infrastructure::CleanUpProgress::Done(left) => {
                let left = left.iter().take(MAX_DIAGNOSTICS);
                CallProgress::Done(left.map(|what| self.text(what)).collect())
            }
        })
    }

    pub(super) fn prices(
        &self,
        reply: PluginReply<pricing::PriceProgress>,
    ) -> Result<CallProgress<Quotes>> {
        let listed = match self.ok(reply)? {
            pricing::PriceProgress::Pending(pending) => return Ok(self.pending(pending)),
            pricing::PriceProgress::Done(listed) => listed,
        };
        let mut quotes = Quotes::default();
        for price in listed {
            let (hourly, on_demand) = (price.hourly, price.on_demand);
            let mut amounts = hourly.into_iter().chain(on_demand);
            if let Some(amount) = amounts.find(|amount| !(0.0..=1e12).contains(amount)) {
                return Err(self.invalid("price", &amount.to_string()));
            }
            let reason = price.reason.map(|reason| self.text(&reason));
            quotes.trouble = quotes.trouble.or(reason);
            let name = self.exact("node type", price.node_type)?;
            quotes.prices.insert(name, Price { hourly, on_demand });
        }
        Ok(CallProgress::Done(quotes))
    }

    pub(super) fn checks(&self, reply: PluginReply<Vec<doctor::Check>>) -> Result<Vec<Check>> {
        let read = |check: doctor::Check| Check {
            subject: self.text(&check.subject),
            verdict: match check.verdict {
                doctor::Verdict::Ok => Verdict::Ok,
                doctor::Verdict::Warning | doctor::Verdict::Other => Verdict::Warning,
                doctor::Verdict::Error => Verdict::Error,
            },
            message: self.text(&check.message),
            hint: check.hint.map(|hint| self.text(&hint)),
        };
        let checks = self.ok(reply)?.into_iter().take(MAX_DIAGNOSTICS);
        Ok(checks.map(read).collect())
    }

    pub(super) fn discovered(
        &self,
        reply: PluginReply<discovery::Page>,
    ) -> Result<(Vec<Discovered>, Option<String>)> {
        let page = self.ok(reply)?;
        let read = |found: discovery::Found| {
            Ok(Discovered {
                name: self.exact("name", found.name)?,
                provider: self.json(&found.provider)?,
                state: found.state.into(),
                creator: found
                    .tags
                    .iter()
                    .find(|(key, _)| key == tags::CREATOR)
                    .map(|(_, creator)| self.text(creator)),
                machines: found.machines.map(|count| count as usize),
                reason: found.reason.map(|reason| self.text(&reason)),
            })
        };
        Ok((
            page.clusters.into_iter().map(read).collect::<Result<_>>()?,
            page.next,
        ))
    }

    pub(super) fn machines(
        &self,
        reply: PluginReply<Vec<machines::Machine>>,
    ) -> Result<Vec<Machine>> {
        self.ok(reply)?
            .into_iter()
            .map(|machine| self.machine(machine))
            .collect()
    }

    fn machine(&self, machine: machines::Machine) -> Result<Machine> {
        let state = machine.state.into();
        let route = |name: &str| match &machine
            .endpoints
            .iter()
            .find(|endpoint| endpoint.name == name)?
            .route
        {
            types::Route::Port(port) => Some(Route::Port(*port)),
            types::Route::Url(route) => Some(Route::Url(self.text(&route.url))),
            types::Route::Other(_) => None,
        };
        let tags: tags::Tags = machine
            .tags
            .into_iter()
            .map(|(key, value)| (key, raylift_core::text::neutralise(&value)))
            .collect();
        let reach = self
            .plugin
            .manifest
            .reach_of(tags.get(tags::KIND).is_some_and(|kind| kind == "head"));
        let hosts = machine
            .hosts
            .into_iter()
            .map(|host| self.host(host, reach))
            .collect::<Result<Vec<_>>>()?;
        // One machine with a bad address or variable must not keep `down` from all the others.
        let (hosts, state, reason, failure) =
            match hosts.iter().try_for_each(|host| self.check(host)) {
                Ok(()) => (
                    hosts,
                    state,
                    machine
                        .reason
                        .filter(|_| state != MachineState::Running)
                        .map(|reason| self.text(&reason)),
                    machine
                        .failure
                        .filter(|_| state == MachineState::Unknown)
                        .map(|error| self.error(error)),
                ),
                Err(error) => (Vec::new(), MachineState::Unknown, None, Some(error)),
            };
        let in_words = |error: &Error| {
            error.hint.iter().fold(error.message.clone(), |said, hint| {
                format!("{said}; {hint}")
            })
        };
        let extra = self.json(&machine.extra)?;
        Ok(Machine {
            cannot_stop: extra["cannot_stop"] == true,
            cacheable: self.plugin.can_suspend && extra["cacheable"] == true,
            cached: extra["cached"] == true,
            on_demand: extra["on_demand"] == true,
            launch_error: crate::machine::launch_error(&extra),
            gcs: route("gcs"),
            dashboard: route("dashboard"),
            client: route("client"),
            time_limit: serde_json::from_value(extra["time_limit"].clone()).ok(),
            id: self.exact("id", machine.id)?,
            reason: reason.or_else(|| failure.as_ref().map(in_words)),
            failure,
            hosts,
            outlives: machine.outlives,
            misplaced: machine.misplaced,
            state,
            tags,
        })
    }

    fn check(&self, host: &Host) -> Result<()> {
        let (address, node_env): (_, Vec<_>) = match &host.access {
            Access::Ssh { address, .. } => (Some(address), Vec::new()),
            Access::Carried(carried) if !ssh::is_user_name(&carried.user) => {
                return Err(self.invalid("user", &carried.user));
            }
            Access::Carried(carried) if carried.command.contains('\0') => {
                return Err(self.invalid("command", &carried.command));
            }
            Access::Carried(carried) => (Some(&carried.name), Vec::new()),
            Access::Iap(target) => {
                // These go into a command in the output of `ssh-config`.
                let is_plain = |c: char| c.is_ascii_alphanumeric() || "-.:".contains(c);
                let names = [&target.project, &target.zone, &target.instance];
                if let Some(name) = names.iter().find(|name| !name.chars().all(is_plain)) {
                    return Err(self.invalid("name", name));
                }
                (Some(&target.instance), Vec::new())
            }
            Access::Local { tree, .. } if !process::is_tree_name(tree) => {
                return Err(self.invalid("tree", tree));
            }
            Access::Local {
                env, client_env, ..
            } => (None, env.iter().chain(client_env).collect()),
            Access::None => (None, Vec::new()),
        };
        if let Some(address) = host
            .ip
            .iter()
            .chain(address)
            .find(|address| !ssh::is_address(address))
        {
            return Err(self.invalid("address", address));
        }
        match host
            .start_env
            .iter()
            .chain(node_env)
            .find(|(name, value)| !is_variable_name(name) || value.contains('\0'))
        {
            Some((name, _)) => Err(self.invalid("variable", name)),
            None => Ok(()),
        }
    }

    fn host(&self, host: machines::Host, reach: Reach) -> Result<Host> {
        let grants = self
            .capabilities
            .map(|capabilities| &capabilities.grants)
            .ok_or_else(|| self.invalid("machine", "no permissions"))?;
        let denied = |refusal| Error::from(refusal).context(label(&self.plugin.manifest));
        let access = match (host.access, reach) {
            (machines::Access::Ssh(ssh), Reach::Ssh) => {
                grants.permit_ssh(None).map_err(denied)?;
                Access::Ssh {
                    address: ssh.address,
                    port: ssh.port,
                }
            }
            (machines::Access::Local(local), Reach::Local) => {
                grants.permit_process(None).map_err(denied)?;
                Access::Local {
                    tree: local.tree,
                    env: local.env,
                    client_env: local.client_env,
                }
            }
            (machines::Access::Other(other), Reach::Ssh)
                if let Ok(carried) = serde_json::from_value::<crate::machine::Carried>(
                    self.json(&other)?["carried"].take(),
                ) =>
            {
                let gateway = carried.gateway.as_deref();
                grants.permit_carrier(gateway).map_err(denied)?;
                if let Some(gateway) = gateway.filter(|gateway| !ssh::is_address(gateway)) {
                    return Err(self.invalid("gateway", gateway));
                }
                Access::Carried(carried)
            }
            (machines::Access::Other(other), Reach::Ssh)
                if let Ok(target) = serde_json::from_value(self.json(&other)?["iap"].take()) =>
            {
                grants.permit_ssh(None).map_err(denied)?;
                Access::Iap(target)
            }
            (machines::Access::None | machines::Access::Other(_), _) => Access::None,
            _ => {
                return Err(fault(
                    &self.plugin.manifest,
                    "a machine's access does not agree with the `reach` of its manifest",
                ));
            }
        };
        Ok(Host {
            ip: host.ip,
            start_env: host.start_env,
            resources: self
                .json(&host.resources)?
                .as_object()
                .cloned()
                .unwrap_or_default(),
            access,
        })
    }
}
