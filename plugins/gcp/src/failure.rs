//! What Google's errors mean.

use raylift_sdk::{Error, ErrorKind};
use serde_json::Value;

pub(crate) const USE_ANOTHER_ACCOUNT: &str = "name an account that exists under `serviceAccounts` in the head's `node_config`, and for workers in `provider.worker_service_account`";

/// An error, with what Google says of its cause.
#[derive(Debug, Clone)]
pub(crate) struct Failure {
    /// 0 where no reply came.
    pub(crate) status: u16,
    pub(crate) cause: Cause,
    pub(crate) error: Error,
}

/// The causes that callers treat in their own ways.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    ApiIsOff,
    QuotaPerMinute,
    OrganisationPolicy,
    /// The zone lacks the machine type, the accelerator or TPUs, unless the file has misspelt them.
    NotInZone,
    Other,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

/// The constraint of an organisation policy that an error names, anywhere in it.
fn constraint(error: &Value) -> Option<String> {
    let whole = error.to_string();
    let mut words = whole.split(|c: char| !c.is_ascii_alphanumeric() && !"/.".contains(c));
    let named = words
        .find(|word| word.starts_with("constraints/") || word.starts_with("customConstraints/"))?;
    Some(named.split_once('/')?.1.trim_end_matches('.').to_owned())
}

fn way_to_obey(constraint: &str) -> String {
    match constraint {
        "compute.vmExternalIpAccess" => "set `provider.use_iap: true`, or `provider.use_internal_ips: true` if you can reach the network, so that the machines get no public address".into(),
        "compute.requireShieldedVm" => "add `shieldedInstanceConfig: {enableSecureBoot: true}` to each `node_config`".into(),
        "compute.requireOsLogin" => "remove `enable-oslogin` from each `node_config`'s `metadata`".into(),
        "iam.disableServiceAccountCreation" => USE_ANOTHER_ACCOUNT.into(),
        _ => format!("`gcloud org-policies describe {constraint} --effective --project PROJECT` shows what it allows"),
    }
}

impl Failure {
    pub(crate) fn unanswered(error: Error) -> Self {
        Self {
            status: 0,
            cause: Cause::Other,
            error,
        }
    }

    /// `error` is the object of that name in a reply or an operation.
    pub(crate) fn of(status: u16, error: &Value) -> Self {
        let parts = ["errors", "details"]
            .into_iter()
            .filter_map(|key| error[key].as_array())
            .flatten();
        let reasons = parts
            .flat_map(|part| [&part["reason"], &part["code"]])
            .filter_map(Value::as_str);
        let reasons = reasons
            .collect::<Vec<_>>()
            .join(" ")
            .to_lowercase()
            .replace('_', "");
        let words = error["message"]
            .as_str()
            .or(error["errors"][0]["message"].as_str())
            .or(error.as_str());
        let words = words.unwrap_or("no reason is given").trim();
        let message = format!("{words:.1000} (HTTP {status})");
        if let Some(constraint) = constraint(error) {
            let message = format!("the organisation policy `{constraint}` forbids this: {message}");
            let error = Error::new(ErrorKind::Denied, message).hint(way_to_obey(&constraint));
            return Self {
                status,
                cause: Cause::OrganisationPolicy,
                error,
            };
        }

        let says = |text: &str| words.to_lowercase().contains(text);
        let has = |reason: &str| reasons.contains(reason);
        let cause = match status {
            _ if says("per minute") => Cause::QuotaPerMinute,
            403 if has("accessnotconfigured") || has("servicedisabled") => Cause::ApiIsOff,
            403 if says("is not found or access is unauthorized") => Cause::NotInZone,
            400 if says("machine type") && says("does not exist in zone") => Cause::NotInZone,
            404 if says("/acceleratortypes/") || says("/machinetypes/") => Cause::NotInZone,
            _ => Cause::Other,
        };
        let lacks_capacity = has("resourcepoolexhausted")
            || has("insufficientcapacity")
            // The limit on reading one image or snapshot is a zone's own.
            || has("resourceoperationrateexceeded")
            || says("no more capacity")
            || says("insufficient capacity")
            || (error["code"] == 9 && says("reserv"))
            || ((error["code"] == 3 || has("unsupportedoperation")) && (says("preempted") || says("preemption")));
        let (kind, hint) = match status {
            _ if has("ratelimitexceeded") || cause == Cause::QuotaPerMinute => {
                (ErrorKind::Throttled, None)
            }
            _ if cause == Cause::NotInZone => (
                ErrorKind::InvalidConfig,
                Some("check the name, or choose a zone that offers it"),
            ),
            _ if lacks_capacity => (
                ErrorKind::NoCapacity,
                Some("try later, or list more zones in `provider.fallback_zones`"),
            ),
            _ if has("quotaexceeded") || (says("quota") && says("exceeded")) => (
                ErrorKind::Quota,
                Some(
                    "ask for more at https://console.cloud.google.com/iam-admin/quotas, or lower the number of workers; `raylift doctor` shows how much is needed",
                ),
            ),
            403 => (
                ErrorKind::Denied,
                Some(
                    "check `provider.project_id`, and ask the project's owner for a role with that permission",
                ),
            ),
            401 => (
                ErrorKind::Denied,
                Some(
                    "log in again with `gcloud auth application-default login`, or renew `gcp_credentials`",
                ),
            ),
            400 => (ErrorKind::InvalidConfig, None),
            404 => (ErrorKind::NotFound, None),
            429 => (ErrorKind::Throttled, None),
            408 | 409 | 500.. => (ErrorKind::Transient, None),
            _ => (ErrorKind::Other, None),
        };
        let error = Error {
            hint: hint.map(str::to_owned),
            ..Error::new(kind, message)
        };
        Self {
            status,
            cause,
            error,
        }
    }

    pub(crate) fn may_pass(&self) -> bool {
        matches!(self.error.kind, ErrorKind::Transient | ErrorKind::Throttled)
    }

    /// The resource is in the middle of another change.
    pub(crate) fn is_busy(&self) -> bool {
        let says = |text: &str| self.error.message.contains(text);
        self.error.kind != ErrorKind::NoCapacity
            && (says("unable to queue the operation")
                || says("is not ready")
                || says("is not supported when state is"))
    }

    /// For a request with a fingerprint: someone else has written first.
    pub(crate) fn is_stale(&self) -> bool {
        self.status == 412 && self.cause != Cause::OrganisationPolicy
    }

    pub(crate) fn is_disabled(&self) -> bool {
        self.cause == Cause::ApiIsOff
    }

    /// This caller may not look, which says nothing of what is there.
    pub(crate) fn is_forbidden(&self) -> bool {
        self.status == 403
            && self.error.kind == ErrorKind::Denied
            && self.cause != Cause::OrganisationPolicy
    }
}
