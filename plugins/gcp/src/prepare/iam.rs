//! The service accounts of the head, which makes workers with it, and of the workers.

use raylift_sdk::http::Request;
use raylift_sdk::{Cluster, Result};
use serde_json::{Value, json};

use super::{Wanted, What, Write, write};
use crate::Gcp;
use crate::api::{Api, Reply, items};
use crate::config::{self, WorkerAccount};

/// Ray's provider uses the same one.
const HEAD_ID: &str = "ray-autoscaler-sa-v1";
const WORKER_ID: &str = "raylift-worker";
const WORKER_ROLES: [&str; 3] = [
    "roles/storage.objectUser",
    "roles/logging.logWriter",
    "roles/monitoring.metricWriter",
];
const HEAD_ROLES: [&str; 4] = [
    "roles/storage.objectAdmin",
    "roles/compute.admin",
    "roles/iam.serviceAccountUser",
    "roles/iam.roleViewer",
];
/// In any lower version the conditions are lost.
const POLICY_VERSION: u8 = 3;

pub(crate) struct Account {
    id: &'static str,
    purpose: &'static str,
    pub(super) email: String,
    roles: Vec<&'static str>,
}

pub(super) fn get_policy(api: &Api) -> Request {
    let request = api.manager(
        "POST",
        &["projects", &format!("{}:getIamPolicy", api.project)],
    );
    request.json(&json!({"options": {"requestedPolicyVersion": POLICY_VERSION}}))
}

/// Adds the member wherever it lacks a role, and gives those roles. A binding with a condition is
/// someone else's rule: it neither counts nor is touched.
pub(crate) fn add_member(
    policy: &mut Value,
    member: &str,
    roles: &[&'static str],
) -> Vec<&'static str> {
    let (mut bindings, mut added) = (items(&policy["bindings"]).to_vec(), Vec::new());
    for role in roles {
        let is_plain = |binding: &Value| binding["role"] == *role && binding["condition"].is_null();
        if bindings
            .iter()
            .any(|binding| is_plain(binding) && items(&binding["members"]).contains(&member.into()))
        {
            continue;
        }
        added.push(*role);
        match bindings.iter_mut().find(|binding| is_plain(binding)) {
            Some(binding) => {
                binding["members"] = items(&binding["members"])
                    .iter()
                    .cloned()
                    .chain([member.into()])
                    .collect()
            }
            None => bindings.push(json!({"role": role, "members": [member]})),
        }
    }
    (policy["bindings"], policy["version"]) = (bindings.into(), POLICY_VERSION.into());
    added
}

impl Account {
    fn new(api: &Api, id: &'static str, purpose: &'static str, roles: Vec<&'static str>) -> Self {
        // An id with a domain, `example.com:lab`, is turned round in addresses.
        let domain = api
            .project
            .split_once(':')
            .map_or(api.project.to_owned(), |(domain, name)| {
                format!("{name}.{domain}")
            });
        Self {
            id,
            purpose,
            email: format!("{id}@{domain}.iam.gserviceaccount.com"),
            roles,
        }
    }

    /// None where the file gives the head an account.
    pub(super) fn of_head(cluster: &Cluster<Gcp>, api: &Api) -> Option<Self> {
        let head = &cluster
            .node_types
            .get(config::head_type(cluster))?
            .node_config;
        let roles = HEAD_ROLES
            .into_iter()
            .chain(config::has_tpus(cluster).then_some("roles/tpu.admin"))
            .collect();
        (!config::has_account(head))
            .then(|| Self::new(api, HEAD_ID, "The heads of Ray clusters", roles))
    }

    /// None unless the file asks raylift to make one.
    pub(super) fn of_workers(cluster: &Cluster<Gcp>, api: &Api) -> Option<Self> {
        matches!(
            cluster.provider.worker_service_account,
            Some(WorkerAccount::Made(true))
        )
        .then(|| {
            Self::new(
                api,
                WORKER_ID,
                "The workers of Ray clusters",
                WORKER_ROLES.into(),
            )
        })
    }

    pub(super) fn get(&self, api: &Api) -> Request {
        api.accounts("GET", &[&self.email])
    }

    pub(super) fn create(&self, api: &Api) -> Wanted {
        let body = json!({"accountId": self.id, "serviceAccount": {"displayName": self.purpose}});
        write(
            What::Account,
            format!("create the service account `{}`", self.email),
            api.accounts("POST", &[]).json(&body),
        )
    }

    /// The policy carries its etag, so a change that came between is never overwritten.
    pub(super) fn grant(&self, api: &Api, mut policy: Value) -> Wanted {
        let added = add_member(
            &mut policy,
            &format!("serviceAccount:{}", self.email),
            &self.roles,
        );
        let request = api
            .manager(
                "POST",
                &["projects", &format!("{}:setIamPolicy", api.project)],
            )
            .json(&json!({"policy": policy}));
        write(
            What::Policy,
            format!("give `{}` {}", self.id, added.join(", ")),
            request,
        )
        .filter(|_| !added.is_empty())
    }

    /// What a user may not read is taken to be in order, as an administrator has left it.
    pub(super) fn missing(
        &self,
        api: &Api,
        existing: Reply,
        policy: Reply,
        read_only: bool,
    ) -> Result<Vec<(Write, Request)>> {
        let create = match existing {
            Err(failure) if failure.status == 404 => self.create(api),
            Err(failure) if !failure.is_forbidden() || failure.is_disabled() => {
                return Err(failure.into());
            }
            _ => None,
        };
        let grant = match policy {
            Ok(policy) => self
                .grant(api, policy)
                .filter(|_| create.is_none() || read_only),
            Err(failure) if failure.is_forbidden() && !failure.is_disabled() => match create {
                // It would be left with no roles.
                Some(_) => return Err(failure.error.hint(crate::failure::USE_ANOTHER_ACCOUNT)),
                None => None,
            },
            Err(failure) => return Err(failure.into()),
        };
        Ok(create.into_iter().chain(grant).collect())
    }
}

/// The `serviceAccounts` of a machine. The scope is wide, and the roles are what limit it.
pub(crate) fn attached(email: &str) -> Value {
    json!([{"email": email, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}])
}
