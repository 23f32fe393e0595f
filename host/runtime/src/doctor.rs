//! Checking, before anything is created, what a launch will need.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::config::environment::EnvironmentUse;
use raylift_core::manifest::Reach;
use raylift_core::text::{count, quoted, version_numbers};
use raylift_plugin::machine::{Check, Prepared};
use raylift_plugin::managed::ObservePurpose;
use raylift_ray::gcs::OLDEST_SUPPORTED;
use raylift_remote::node::Shell;
use raylift_remote::node::mounts::Mount;
use raylift_remote::scripts;
use raylift_remote::ssh::{Connection, is_address};
use raylift_sys::UserScope;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;

use crate::cluster::{Cluster, ManagedCluster};
use crate::machines::controllers::{logins_missing_on_head, plugin_versions};
use crate::machines::mounts::find_mounts;
use crate::machines::observe::{ObserveOptions, observe};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Diagnosis {
    pub checks: Vec<Check>,
    /// Of Ray and Python on the hosts. It is null for a managed cluster.
    pub versions: Option<Vec<String>>,
}

fn or_failure(checks: Result<Vec<Check>>) -> Vec<Check> {
    checks.unwrap_or_else(|error| vec![Check::of("provider's checks", Err(error))])
}

fn problem(message: String) -> Error {
    Error::new(ErrorKind::Other, message)
}

/// What `doctor.sh` printed.
struct Facts(String);

impl Facts {
    fn all<'a>(&'a self, keyword: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .lines()
            .filter_map(move |line| line.strip_prefix(keyword)?.strip_prefix(' '))
    }

    fn versions(&self) -> Option<String> {
        Some(format!(
            "Ray {} on Python {}",
            self.all("ray").next()?,
            self.all("python").next()?
        ))
    }

    fn check_ray(&self) -> Result<String> {
        let versions = self
            .versions()
            .ok_or_else(|| problem("Ray is not installed for `python`".into()))?;
        let (major, minor) = OLDEST_SUPPORTED;
        match self
            .all("ray")
            .any(|version| version_numbers(version) < vec![major, minor])
        {
            true => Err(problem(format!(
                "{versions} is older than Ray {major}.{minor}, the oldest that raylift supports"
            ))),
            false => Ok(versions),
        }
    }
}

/// What a launch needs on this machine.
async fn check_client<P>(cluster: &Cluster<P>, mounts: Option<Result<Vec<Mount>>>) -> Vec<Check> {
    // A server's programs and keys are its operator's business.
    let user = cluster.env.local().ok();
    let capabilities = &cluster.location.capabilities;
    let (over_ssh, has_mounts) = (
        cluster.location.manifest().reach == Reach::Ssh,
        !cluster.config().file_mounts.is_empty(),
    );
    let mut checks = Vec::new();
    for (tool, _) in [
        ("bash", cluster.is_local()),
        ("ssh", over_ssh),
        ("rsync", over_ssh && has_mounts),
    ]
    .into_iter()
    .filter(|(_, needed)| *needed)
    {
        let Some(user) = user else { break };
        let missing = || {
            problem("it is not on PATH".into()).hint(format!("install `{tool}` on this machine"))
        };
        checks.push(Check::of(
            tool,
            user.which(tool)
                .map(|path| path.display().to_string())
                .ok_or_else(missing),
        ));
    }
    if let Some(key) = capabilities
        .login
        .key
        .as_ref()
        .filter(|_| over_ssh && user.is_some())
    {
        checks.push(Check::of(
            "SSH key",
            fs_err::File::open(key)
                .map(|_| key.display().to_string())
                .map_err(Error::from),
        ));
    }
    if let Some(mounts) = mounts.filter(|_| has_mounts) {
        checks.push(Check::of(
            "file mounts",
            mounts.map(|mounts| count(mounts.len(), "path")),
        ));
    }
    if !cluster.secret_names().is_empty() {
        checks.push(Check::of(
            "secrets",
            cluster
                .check_secrets()
                .map(|()| quoted(cluster.secret_names())),
        ));
    }
    for name in cluster.location.manifest().requests.credentials.keys() {
        let found = async {
            Ok(format!(
                "from {}",
                capabilities
                    .credentials
                    .get(name, capabilities.grants.credential(name)?)
                    .await?
                    .source
            ))
        };
        checks.push(Check::of(&format!("credential `{name}`"), found.await));
    }
    checks
}

/// What a plugin that is not built in needs of the autoscaler.
async fn check_controller(cluster: &Cluster, has_head: bool) -> Vec<Check> {
    let view = match has_head && !cluster.location.plugin.builtin {
        true => observe(cluster, &ObserveOptions::default()).await.ok(),
        false => None,
    };
    let works = view
        .as_ref()
        .is_some_and(|view| view.head_files.controller.verified);
    let logins = logins_missing_on_head(cluster)
        .into_iter()
        .filter(|_| !works);
    let logins = logins
        .map(|(error, is_certain)| Check::of("login on the head", Err(error)).mild(!is_certain));
    let versions = view.and_then(|view| plugin_versions(cluster, &view));
    let versions = versions.map(|versions| {
        Check::of(
            "plugin version",
            Err(problem(versions.describe()).hint(versions.hint())),
        )
        .mild(true)
    });
    logins.chain(versions).collect()
}

/// Changes nothing, here or on any host.
pub(crate) async fn check_machines(cluster: &Cluster) -> Diagnosis {
    let (capabilities, over_ssh) = (
        &cluster.location.capabilities,
        cluster.location.manifest().reach == Reach::Ssh,
    );
    let mut checks = check_client(cluster, Some(find_mounts(cluster))).await;
    let view = observe(cluster, &ObserveOptions::LIST).await;
    let listed = view.as_ref().map_err(Error::clone).and_then(|view| {
        let failures: Option<Vec<_>> = view
            .machines
            .values()
            .map(|found| found.machine.failure.as_ref())
            .collect();
        // A list in which nothing answered shows nothing. One of workers alone leaves out a free host, which did.
        match failures.as_deref() {
            Some([first, ..]) if view.machines.values().any(|found| found.machine.is_head()) => {
                Err((*first).clone())
            }
            _ => Ok(format!(
                "`{}` can list {}",
                cluster.provider(),
                cluster.location.spec.location
            )),
        }
    });
    checks.push(Check::of("provider", listed));
    checks.extend(
        check_controller(
            cluster,
            view.as_ref().is_ok_and(|view| view.head().is_some()),
        )
        .await,
    );
    let prepared = cluster.location.spec.prepared.as_ref();
    if let Some(error) = prepared.and_then(Prepared::launch_error) {
        checks.push(Check::of("cluster file", Err(error)));
    }
    checks.extend(or_failure(cluster.location.provider.checks().await));

    let named = capabilities
        .grants
        .ssh_hosts()
        .iter()
        .filter(|host| is_address(host));
    let mut shells: BTreeMap<_, _> = named
        .map(|host| (host.clone(), cluster.location.bare_shell(host)))
        .collect();
    for (found, node) in view
        .iter()
        .flat_map(|view| view.machines.values().zip(&view.observed.nodes))
        .filter(|_| over_ssh && capabilities.grants.ssh_hosts().is_empty())
    {
        shells.extend(found.shell(0).map(|shell| (node.name.clone(), shell)));
    }
    // A host may have a second address that is only for the other nodes. The provider has just
    // logged in to each that is for this machine.
    shells.retain(|_, shell| {
        capabilities.grants.ssh_hosts().is_empty()
            || shell.transport.as_ssh().is_none_or(Connection::was_tried)
    });
    let versions = Some(check_hosts(cluster, shells, &mut checks).await);
    Diagnosis { checks, versions }
}

/// Returns the versions that the hosts have.
async fn check_hosts(
    cluster: &Cluster,
    shells: BTreeMap<String, Shell>,
    checks: &mut Vec<Check>,
) -> Vec<String> {
    let config = cluster.config();
    let recipe = config.recipe(true, &config.head_node_type);
    let mut tools = vec!["flock", "pgrep"];
    tools.extend((!config.file_mounts.is_empty()).then_some("rsync"));
    tools.extend(recipe.container.as_ref().map(|container| container.engine));
    let tools = &tools;
    let ask = |shell: Shell| async move {
        shell.transport.recall_failure()?;
        let (mut session, mut text) = (
            shell
                .session_in_login_shell(scripts::DOCTOR, tools, RunEnv::Host)
                .await?,
            String::new(),
        );
        let _ = tokio::time::timeout(
            shell.transport.time_limit(),
            (&mut session.output)
                .take(64 << 10)
                .read_to_string(&mut text),
        )
        .await;
        Ok(Facts(cluster.reporter.clean(&text)))
    };
    let answers: Vec<Result<Facts>> = join_all(shells.values().cloned().map(ask)).await;

    // Any command may be the one that installs or activates what is missing now.
    let may_change = !recipe.setup.is_empty()
        || !recipe.initialization.is_empty()
        || !config
            .head_start_ray_commands
            .iter()
            .any(|command| command.trim_start().starts_with("ray "));
    let mut versions = BTreeMap::<String, Vec<&str>>::new();
    for (host, answer) in shells.keys().zip(&answers) {
        let facts = match answer {
            Ok(facts) => facts,
            Err(error) => {
                checks.push(Check::of(host, Err(error.clone())));
                continue;
            }
        };
        if facts.all("missing").next().is_some() {
            checks.push(
                Check::of(
                    host,
                    Err(problem(format!(
                        "it lacks {}",
                        quoted(facts.all("missing"))
                    ))),
                )
                .mild(!recipe.initialization.is_empty()),
            );
        }
        if recipe.container.is_some() || !config.raylift.wait_for_ray {
            checks.push(Check::of(host, Ok("reachable".into())));
        } else if match cluster.environment_use() {
            EnvironmentUse::Always(_) => true,
            EnvironmentUse::WhereRayIsMissing => facts.versions().is_none(),
            EnvironmentUse::Never => false,
        } {
            checks.push(Check::of(
                host,
                Ok("reachable; `up` installs Python and Ray".into()),
            ));
        } else {
            checks.push(Check::of(host, facts.check_ray()).mild(may_change));
            facts
                .versions()
                .into_iter()
                .for_each(|found| versions.entry(found).or_default().push(host));
        }
    }
    if versions.len() > 1 {
        let each: Vec<_> = versions
            .iter()
            .map(|(found, hosts)| format!("{found} on {}", quoted(hosts)))
            .collect();
        checks.push(
            Check::of(
                "versions",
                Err(problem(each.join("; "))
                    .hint("Ray refuses a worker whose Ray or Python differs from the head's")),
            )
            .mild(may_change),
        );
    }
    versions.into_keys().collect()
}

/// The Ray and the Python of the user's own machine.
pub struct OwnRay {
    facts: Facts,
    is_on_path: bool,
}

impl OwnRay {
    pub async fn find(user: &UserScope) -> Self {
        let output = user
            .command("bash")
            .args(["-c", scripts::DOCTOR])
            .output()
            .await;
        let printed = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
        Self {
            facts: Facts(printed.unwrap_or_default()),
            is_on_path: user.which("ray").is_some(),
        }
    }

    /// All checks. `is_local` is whether the cluster runs on this machine.
    pub fn compare(
        &self,
        Diagnosis {
            mut checks,
            versions,
        }: Diagnosis,
        is_local: bool,
    ) -> Vec<Check> {
        let Some(versions) = versions else {
            return checks;
        };
        let check = |outcome| Check::of("this machine", outcome);
        checks.extend(match self.facts.versions() {
            Some(own) if !versions.is_empty() && !versions.contains(&own) => {
                let differs = problem(format!("{own} differs from the hosts"));
                Some(
                    check(Err(differs.hint(
                        "that matters only to a driver that runs on this machine",
                    )))
                    .mild(true),
                )
            }
            Some(_) => Some(check(self.facts.check_ray()).mild(!is_local)),
            None if is_local && !self.is_on_path => {
                let python = self
                    .facts
                    .all("python")
                    .next()
                    .map(|version| format!("Python {version}; `up` installs Ray"));
                Some(check(python.ok_or_else(|| {
                    problem("neither Ray nor Python is on PATH".into())
                })))
            }
            None => None,
        });
        checks
    }
}

pub(crate) async fn check_managed(cluster: &ManagedCluster) -> Diagnosis {
    let mut checks = check_client(cluster, None).await;
    let found = cluster
        .location
        .provider
        .observe(ObservePurpose::Plan, false)
        .await;
    let fits = format!(
        "{} has all that the file names",
        cluster.location.spec.location
    );
    checks.push(Check::of("provider", found.map(|_| fits)));
    checks.extend(or_failure(cluster.location.provider.checks().await));
    Diagnosis {
        checks,
        versions: None,
    }
}
