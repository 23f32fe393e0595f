//! The shared things that a cluster needs: the project, the service accounts, the SSH key and
//! the subnet. Each call reads them all at once, and then makes all that it can of what is missing.

pub(crate) mod iam;
pub(crate) mod keys;
pub(crate) mod node_types;
mod os_login;
pub(crate) mod subnet;

use raylift_sdk::http::Request;
use raylift_sdk::{Cluster, Error, ErrorKind, Level, Prepared, Result, Step};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::iam::Account;
use self::keys::Key;
use crate::api::{Api, Failure, Operation, Reply, pending, text};
use crate::config::WorkerAccount;
use crate::failure::Cause;
use crate::{Gcp, images};

/// Google says that a new role mostly works within two minutes, and may take seven or more.
const ROLE_WORKS_WITHIN_S: u64 = 8 * 60;

/// What earlier calls have done.
#[derive(Default, Serialize, Deserialize)]
struct State {
    round: u32,
    changes: Vec<String>,
    /// The making of the project, or a change of its metadata.
    operation: Option<(Operation, Write)>,
    /// The metadata is full.
    must_trim: bool,
    /// The user may not edit the policy, so it stays as it is.
    policy_refused: bool,
    /// When the roles that were just granted should all work, in Unix time.
    permissions_due_s: Option<u64>,
}

/// A change that is to be made.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Write {
    what: What,
    words: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum What {
    Project,
    Account,
    Policy,
    Key,
}

type Wanted = Option<(Write, Request)>;

fn write(what: What, words: String, request: Request) -> Wanted {
    Some((Write { what, words }, request))
}

/// Google answers 403 both for a project that is missing and for one that is someone else's.
fn project(api: &Api, cluster: &Cluster<Gcp>, record: Reply, compute: &Reply) -> Result<Wanted> {
    let id = api.project;
    let failure = match record {
        Ok(record) if record["lifecycleState"] == "ACTIVE" => return Ok(None),
        Ok(record) => {
            let message = format!(
                "project `{id}` is {}, and not ACTIVE",
                text(&record["lifecycleState"])
            );
            return Err(Error::new(ErrorKind::InvalidConfig, message)
                .hint("restore it with `gcloud projects undelete`, or use another"));
        }
        Err(failure) if failure.is_forbidden() || failure.status == 404 => failure,
        Err(failure) => return Err(failure.into()),
    };
    match compute {
        Ok(_) => Ok(None),
        Err(other) if other.may_pass() => Err(other.clone().into()),
        Err(_) if cluster.provider.create_project => {
            let request = api.manager("POST", &["projects"]).json(&json!({"projectId": id, "name": id}));
            Ok(write(What::Project, format!("create the project `{id}`"), request))
        }
        Err(_) => Err(Error::new(
            ErrorKind::Denied,
            format!("project `{id}` does not exist, or you have no access to it: {}", failure.error.message),
        )
        .hint("check `provider.project_id` and your login; `create_project: true` makes a new project")),
    }
}

impl State {
    /// Takes in how a change has ended. One that another writer got ahead of is simply made again.
    fn settle(
        &mut self,
        cluster: &Cluster<Gcp>,
        write: Write,
        outcome: Result<(), Failure>,
    ) -> Result<()> {
        let Err(failure) = outcome else {
            if write.what == What::Policy {
                self.permissions_due_s = Some(cluster.host.now_ms() / 1000 + ROLE_WORKS_WITHIN_S);
            }
            self.changes
                .extend((!self.changes.contains(&write.words)).then_some(write.words));
            return Ok(());
        };
        let cannot = |hint: &str| {
            let error = Error {
                message: format!("cannot {}: {}", write.words, failure.error.message),
                ..failure.error.clone()
            };
            Err(if hint.is_empty() {
                error
            } else {
                Error {
                    kind: ErrorKind::Denied,
                    ..error
                }
                .hint(hint)
            })
        };
        match (write.what, failure.status) {
            _ if failure.cause == Cause::OrganisationPolicy => cannot(""),
            (What::Project, 409) => {
                cannot("the id is taken, by a project to which you have no access")
            }
            (What::Account | What::Policy, 409) | (What::Key, 412) => Ok(()),
            // A new account takes a while to be known everywhere.
            (What::Policy, 400) if failure.error.message.contains("does not exist") => Ok(()),
            (What::Policy, 403) if failure.is_forbidden() => {
                cluster.host.log(
                    Level::Warning,
                    &format!(
                        "you may not {}, so the head may not be able to scale or stop the cluster",
                        write.words
                    ),
                );
                self.policy_refused = true;
                Ok(())
            }
            (What::Account, 403) if failure.is_forbidden() => {
                cannot(crate::failure::USE_ANOTHER_ACCOUNT)
            }
            (What::Key, 403) if failure.is_forbidden() => cannot(
                "give `auth.ssh_private_key`, and its public half in each `node_config`'s `metadata`",
            ),
            (What::Key, 413)
                if keys::may_trim(cluster) && !std::mem::replace(&mut self.must_trim, true) =>
            {
                Ok(())
            }
            (What::Key, 413) => cannot(
                "remove old SSH keys from the project's metadata; `trim_ssh_keys: true` drops the older half of the launchers' own",
            ),
            _ => cannot(""),
        }
    }
}

/// Registers the key with OS Login where a node type uses that. Returns the user that it assigns, and
/// whether another type needs the key in the project's metadata.
fn log_in(
    api: &Api,
    cluster: &Cluster<Gcp>,
    key: &Key,
    metadata: &Value,
    read_only: bool,
    changes: &mut Vec<String>,
) -> Result<(Option<String>, bool)> {
    keys::check_logins(cluster, metadata)?;
    let uses: Vec<_> = cluster
        .node_types
        .values()
        .map(|node_type| keys::uses_os_login(&node_type.node_config, metadata))
        .collect();
    if !uses.contains(&true) {
        return Ok((None, true));
    }
    let login = os_login::register(api, &key.public, read_only)?;
    changes.extend(login.change.filter(|change| !changes.contains(change)));
    Ok((login.user, uses.contains(&false)))
}

pub(crate) fn prepare(cluster: &Cluster<Gcp>, read_only: bool) -> Result<Step<Prepared>> {
    let api = Api::of(cluster)?;
    let mut state = cluster
        .resume
        .as_ref()
        .map(State::deserialize)
        .transpose()?
        .unwrap_or_default();
    let (head, workers) = (
        Account::of_head(cluster, &api),
        Account::of_workers(cluster, &api),
    );
    let mut key = Key::wanted(cluster, &api)?;
    let subnets = subnet::first_request(&api, cluster);
    let [
        operation,
        record,
        compute,
        of_head,
        of_workers,
        policy,
        first_subnets,
        retired_image,
    ] = api.some([
        state
            .operation
            .as_ref()
            .map(|(operation, _)| operation.poll()),
        Some(api.manager("GET", &["projects", api.project])),
        Some(api.compute("GET", &[])),
        head.as_ref().map(|account| account.get(&api)),
        workers.as_ref().map(|account| account.get(&api)),
        head.as_ref()
            .or(workers.as_ref())
            .map(|_| iam::get_policy(&api)),
        subnets.clone(),
        images::get_retired(&api, cluster),
    ]);
    state.round += 1;
    let mut just_done = None;
    if let Some(outcome) = operation.transpose()?.as_ref().and_then(Operation::outcome)
        && let Some((_, write)) = state.operation.take()
    {
        just_done = Some(write.what).filter(|_| outcome.is_ok());
        state.settle(cluster, write, outcome)?;
    }
    let busy_with = state.operation.as_ref().map(|(_, write)| write.what);
    // What was read beside the operation may be from before its end.
    if busy_with == Some(What::Project) || just_done == Some(What::Project) {
        return pending("Google is creating the project".into(), state.round, &state);
    }

    let compute = compute.unwrap_or(Ok(Value::Null));
    let new_project = project(&api, cluster, record.unwrap_or(Ok(Value::Null)), &compute)?;
    let installs_controller_key = compute.as_ref().is_ok_and(|project| {
        keys::can_install_controller_key(cluster, &project["commonInstanceMetadata"])
    });
    let uses_os_login = compute.as_ref().is_ok_and(|project| {
        let mut types = cluster.node_types.values();
        types.any(|node_type| {
            keys::uses_os_login(&node_type.node_config, &project["commonInstanceMetadata"])
        })
    });
    let (mut writes, mut ssh_user) = (Vec::from_iter(new_project.clone()), None);
    if new_project.is_some() && read_only {
        let accounts = head.iter().chain(&workers);
        writes.extend(
            accounts
                .flat_map(|account| [account.create(&api), account.grant(&api, json!({}))])
                .flatten(),
        );
        writes.extend(
            key.as_ref()
                .and_then(|key| key.add(&api, &Value::Null, false)),
        );
    } else if new_project.is_none() {
        let accounts = [head.as_ref().zip(of_head), workers.as_ref().zip(of_workers)];
        if let Some(policy) = policy.filter(|_| !state.policy_refused) {
            // Of two changes to the policy one is refused, and made again in the next round.
            for (account, existing) in accounts.into_iter().flatten() {
                writes.extend(account.missing(&api, existing, policy.clone(), read_only)?);
            }
        }
        if let Some(key) = &mut key {
            let (metadata, needs_metadata);
            metadata = compute?["commonInstanceMetadata"].take();
            (ssh_user, needs_metadata) =
                log_in(&api, cluster, key, &metadata, read_only, &mut state.changes)?;
            key.user = ssh_user.clone().unwrap_or(key.user.clone());
            let is_due = needs_metadata && busy_with.is_none() && just_done.is_none();
            writes.extend(key.add(&api, &metadata, state.must_trim).filter(|_| is_due));
        }
    }

    if read_only {
        state
            .changes
            .extend(writes.into_iter().map(|(write, _)| write.words));
    } else {
        let (writes, requests): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
        let mut again = false;
        for (write, reply) in writes.into_iter().zip(api.all(requests)) {
            // A new account has no roles yet.
            again |= reply.is_err() || write.what == What::Account;
            match reply {
                Ok(started) if matches!(write.what, What::Project | What::Key) => {
                    state.operation = Some((api.operation(&started), write))
                }
                reply => state.settle(cluster, write, reply.map(drop))?,
            }
        }
        if again || state.operation.is_some() {
            return pending(
                format!("preparing project `{}`", api.project),
                state.round,
                &state,
            );
        }
    }
    let subnet = (subnets.zip(first_subnets))
        .filter(|_| new_project.is_none())
        .map(|(request, reply)| subnet::choose(&api, cluster, request, reply?))
        .transpose()?;
    let replaces_image = match retired_image {
        Some(Err(failure)) if failure.may_pass() => return Err(failure.into()),
        reply => reply.is_some_and(|reply| reply.is_err_and(|failure| failure.status == 404)),
    };
    if replaces_image {
        images::warn_of_replacement(&api);
    }
    let worker_account = match &cluster.provider.worker_service_account {
        Some(WorkerAccount::Named(email)) => Some(email.clone()),
        _ => workers.map(|account| account.email),
    };
    let fallbacks: Vec<_> = (cluster.node_types.iter())
        .filter(|(_, of_type)| crate::config::falls_back(cluster, &of_type.node_config))
        .map(|(name, _)| name)
        .collect();
    Ok(Step::Done(Prepared {
        node_types: node_types::patches(
            cluster,
            subnet.as_ref().map(|subnet| subnet.link.as_str()),
        ),
        data: json!({
            "checks_on_head": subnet.as_ref().is_some_and(|subnet| subnet.project(&api) != api.project),
            "subnet": subnet,
            "ssh_user": ssh_user,
            "uses_os_login": uses_os_login,
            "replaces_image": replaces_image,
            "needs_python": replaces_image,
            "head_account": head.as_ref().map(|account| &account.email),
            "worker_account": worker_account,
            "permissions_due_s": state.permissions_due_s,
            // An autoscaler that was set up while the image still existed could no longer create a worker.
            "revision": replaces_image.then_some("without the retired image"),
            "installs_controller_key": installs_controller_key,
            "on_demand_fallbacks": fallbacks,
            "head_cannot_stop": crate::config::head_cannot_stop(cluster),
        }),
        head_node_config: head
            .map(|account| json!({"serviceAccounts": iam::attached(&account.email)}))
            .unwrap_or_default(),
        account: cluster.host.credential("google")?.account,
        ssh_key: key.map(|key| key.name),
        changes: state.changes,
        ..Prepared::default()
    }))
}
