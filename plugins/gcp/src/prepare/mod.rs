//! The shared things that a cluster needs: the project, the head's service account, the SSH key and
//! the subnet. Each call reads them all at once, and then makes all that it can of what is missing.

pub(crate) mod iam;
pub(crate) mod keys;
pub(crate) mod node_types;

use raylift_sdk::http::Request;
use raylift_sdk::{Cluster, Error, ErrorKind, Level, Prepared, Result, Step};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::iam::Account;
use self::keys::Key;
use crate::api::{Api, Failure, Operation, Reply, items, pending, text};
use crate::{Gcp, config, inventory};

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
            (What::Account, 403) if failure.is_forbidden() => cannot(iam::USE_ANOTHER),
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

/// Google's limit is set when an instance is made, and an edit of the file does not move it.
fn warn_of_old_limits(cluster: &Cluster<Gcp>, page: &Value) {
    let wanted = config::longest_run(cluster).unwrap_or(u64::MAX);
    let is_own = |instance: &Value| {
        let node_type = cluster
            .node_types
            .get(text(&instance["labels"][raylift_sdk::tag::NODE_TYPE]));
        node_type.is_some_and(|node_type| {
            !config::scheduling(&node_type.node_config).contains_key("maxRunDuration")
        })
    };
    let limit = |instance: &Value| {
        text(&instance["scheduling"]["maxRunDuration"]["seconds"])
            .parse::<u64>()
            .ok()
    };
    if let Some(seconds) = items(&page["items"])
        .iter()
        .filter(|one| is_own(one))
        .filter_map(limit)
        .min()
        .filter(|limit| *limit < wanted)
    {
        let message = format!(
            "Google still ends this cluster's present instances {} minutes after their start, by an earlier `max_age_minutes`",
            seconds / 60
        );
        cluster.host.log(Level::Warning, &message);
    }
}

pub(crate) fn prepare(cluster: &Cluster<Gcp>, read_only: bool) -> Result<Step<Prepared>> {
    let api = Api::of(cluster)?;
    let mut state = cluster
        .resume
        .as_ref()
        .map(State::deserialize)
        .transpose()?
        .unwrap_or_default();
    let (account, key, zone) = (
        Account::wanted(cluster, &api),
        Key::wanted(cluster, &api)?,
        &cluster.provider.availability_zone,
    );
    let subnets = api.compute("GET", &["regions", config::region_of(zone), "subnetworks"]);
    let [
        operation,
        record,
        compute,
        existing,
        policy,
        first_subnets,
        instances,
    ] = api.some([
        state
            .operation
            .as_ref()
            .map(|(operation, _)| operation.poll()),
        Some(api.manager("GET", &["projects", api.project])),
        Some(api.compute("GET", &[])),
        account.as_ref().map(|account| account.get(&api)),
        account.as_ref().map(|_| iam::get_policy(&api)),
        node_types::needs_subnet(cluster).then(|| subnets.clone()),
        (!read_only && state.round == 0)
            .then(|| inventory::instance_list(&api, zone, &cluster.name, false)),
    ]);
    instances
        .into_iter()
        .flatten()
        .for_each(|page| warn_of_old_limits(cluster, &page));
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
    let mut writes = Vec::new();
    if new_project.is_some() && read_only {
        writes.extend(new_project.clone());
        writes.extend(
            account
                .iter()
                .flat_map(|account| [account.create(&api), account.grant(&api, json!({}))])
                .flatten(),
        );
        writes.extend(
            key.as_ref()
                .and_then(|key| key.add(&api, &Value::Null, false)),
        );
    } else if new_project.is_some() {
        writes.extend(new_project.clone());
    } else {
        if let (Some(account), Some(existing), Some(policy), false) =
            (&account, existing, policy, state.policy_refused)
        {
            writes.extend(account.missing(&api, existing, policy, read_only)?);
        }
        if let Some(key) = &key {
            let metadata = &compute?["commonInstanceMetadata"];
            keys::check_logins(cluster, metadata)?;
            writes.extend(
                key.add(&api, metadata, state.must_trim)
                    .filter(|_| busy_with.is_none() && just_done.is_none()),
            );
        }
    }

    if read_only {
        state.changes = writes.into_iter().map(|(write, _)| write.words).collect();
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
    let subnet = first_subnets
        .filter(|_| new_project.is_none())
        .map(|first| node_types::subnet(&api, cluster, subnets, first?))
        .transpose()?;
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
            "subnet": subnet,
            "installs_controller_key": installs_controller_key,
            "on_demand_fallbacks": fallbacks,
            "head_cannot_stop": crate::config::head_cannot_stop(cluster),
        }),
        head_node_config: account
            .map(|account| account.for_head())
            .unwrap_or_default(),
        account: cluster.host.credential("google")?.account,
        ssh_key: key.map(|key| key.name),
        changes: state.changes,
        ..Prepared::default()
    }))
}
