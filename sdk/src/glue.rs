//! Connects a [`Provider`] to the generated exports.

use std::marker::PhantomData;

use serde_json::Value;

use crate::host::Imported;
use crate::managed::{Change, Managed, Order};
use crate::nodes::NodeAccess;
use crate::provider::section;
use crate::wit::exports::raylift::provider::provider;
use crate::wit::raylift::provider::{system, types};
use crate::wit_discovery::exports::raylift::provider::discovery;
use crate::wit_doctor::exports::raylift::provider::doctor;
use crate::wit_importing::exports::raylift::provider::importing;
use crate::wit_infrastructure::exports::raylift::provider::infrastructure;
use crate::wit_machines::exports::raylift::provider::machines;
use crate::wit_managed::exports::raylift::provider::managed;
use crate::wit_migration::exports::raylift::provider::migration;
use crate::wit_node_access::exports::raylift::provider::node_access;
use crate::wit_pricing::exports::raylift::provider::pricing;
use crate::wit_stored_jobs::exports::raylift::provider::stored_jobs;
use crate::wit_suspend::exports::raylift::provider::suspend;
use crate::{
    Check, Cluster, Discover, Doctor, Found, Import, Infrastructure, Machine, Machines, Migrate,
    Pricing, Provider, Result, Step, StoredJobs, Suspend, Unit,
};

pub struct Exported<P>(PhantomData<P>);

fn parse(json: &str) -> Result<Value> {
    Ok(if json.is_empty() {
        Value::Null
    } else {
        serde_json::from_str(json)?
    })
}

/// A bare wasm target has no stderr, so a panic's message would be lost.
fn report_panics() {
    std::panic::set_hook(Box::new(|panic| system::panicked(&panic.to_string())));
}

fn enter<P: Provider>(
    cluster: types::Cluster,
    resume: Option<String>,
) -> Result<Cluster<'static, P>> {
    report_panics();
    Ok(Cluster {
        data: parse(&cluster.data)?,
        on_head: cluster.on_head,
        resume: resume.as_deref().map(parse).transpose()?,
        ..Cluster::new(cluster.name, parse(&cluster.config)?, &Imported)?
    })
}

fn answer<T, R>(step: Step<T>, done: impl FnOnce(T) -> R, pending: fn(types::Pending) -> R) -> R {
    match step {
        Step::Done(value) => done(value),
        Step::Pending {
            message,
            wait_ms,
            state,
            queued,
        } => pending(types::Pending {
            message,
            wait_ms,
            state: state.to_string(),
            queued,
        }),
    }
}

fn progress(step: Step<()>) -> types::Progress {
    answer(step, |()| types::Progress::Done, types::Progress::Pending)
}

impl<P: Provider> provider::Guest for Exported<P> {
    fn config_schemas() -> provider::Schemas {
        provider::Schemas {
            provider: schemars::schema_for!(P::Config).to_value().to_string(),
            node_config: schemars::schema_for!(P::NodeConfig).to_value().to_string(),
        }
    }

    fn normalize(cluster: types::Cluster) -> Result<provider::Normalized> {
        let cluster = enter::<P>(cluster, None)?;
        let found = P::normalize(&cluster);
        Ok(provider::Normalized {
            diagnostics: found.diagnostics,
            node_types: found.node_types.to_string(),
            location: P::location(&cluster),
            extra: String::new(),
        })
    }

    fn prepare(
        cluster: types::Cluster,
        read_only: bool,
        resume: Option<String>,
    ) -> Result<provider::PrepareProgress> {
        let done = |prepared: crate::Prepared| {
            provider::PrepareProgress::Done(provider::Prepared {
                node_types: prepared.node_types.to_string(),
                head_node_config: prepared.head_node_config.to_string(),
                data: prepared.data.to_string(),
                account: prepared.account,
                ssh_key: prepared.ssh_key,
                changes: prepared.changes,
                location: prepared.location,
                volatile: prepared.volatile,
                sized_by: prepared.sized_by,
                extra: String::new(),
            })
        };
        let step = P::prepare(&enter(cluster, resume)?, read_only)?;
        Ok(answer(step, done, provider::PrepareProgress::Pending))
    }
}

impl<P: Machines> machines::Guest for Exported<P> {
    fn list(cluster: types::Cluster, head_only: bool) -> Result<Vec<Machine>> {
        P::list(&enter(cluster, None)?, head_only)
    }

    fn create(
        cluster: types::Cluster,
        units: Vec<machines::Unit>,
        resume: Option<String>,
    ) -> Result<machines::CreateProgress> {
        let cluster = enter(cluster, resume)?;
        let typed = |unit: machines::Unit| {
            Ok(Unit {
                zone: unit.zone,
                avoid: unit.avoid,
                node_config: section(&parse(&unit.node_config)?, "node_config")?,
                name: unit.name,
                key: unit.key,
                node_type: unit.node_type,
                head: unit.head,
                tags: unit.tags.into_iter().collect(),
                boot: unit.boot,
            })
        };
        let units = units.into_iter().map(typed).collect::<Result<Vec<_>>>()?;
        let step = P::create(&cluster, &units)?;
        Ok(answer(
            step,
            machines::CreateProgress::Done,
            machines::CreateProgress::Pending,
        ))
    }

    fn set_tags(
        cluster: types::Cluster,
        id: String,
        tags: types::Tags,
        resume: Option<String>,
    ) -> Result<types::Progress> {
        P::set_tags(&enter(cluster, resume)?, &id, &tags.into_iter().collect()).map(progress)
    }

    fn terminate(
        cluster: types::Cluster,
        ids: Vec<String>,
        resume: Option<String>,
    ) -> Result<types::Progress> {
        P::terminate(&enter(cluster, resume)?, &ids).map(progress)
    }
}

impl<P: Managed> managed::Guest for Exported<P> {
    fn observe(cluster: types::Cluster, purpose: managed::Purpose) -> Result<managed::Observation> {
        let seen = P::observe(&enter(cluster, None)?, purpose)?;
        Ok(managed::Observation {
            state: seen.state,
            reason: seen.reason,
            tags: seen.tags.into_iter().collect(),
            nodes: seen.nodes,
            least_nodes: seen.least_nodes,
            endpoints: seen.endpoints,
            client_tls: seen.client_tls,
            details: seen.details,
            snapshot: serde_json::to_string(&seen.snapshot)?,
            extra: String::new(),
        })
    }

    fn diff(
        cluster: types::Cluster,
        observed: managed::Observation,
    ) -> Result<Vec<managed::Change>> {
        let lower = |Change {
                         effect,
                         path,
                         before,
                         after,
                         reason,
                     }| managed::Change {
            before: before.to_string(),
            after: after.to_string(),
            effect,
            path,
            reason,
        };
        let changes = P::diff(
            &enter(cluster, None)?,
            &serde_json::from_str(&observed.snapshot)?,
        )?;
        Ok(changes.into_iter().map(lower).collect())
    }

    fn render(cluster: types::Cluster) -> Result<String> {
        Ok(Value::from(P::render(&enter(cluster, None)?)?).to_string())
    }

    fn apply(
        cluster: types::Cluster,
        observed: managed::Observation,
        changes: Vec<managed::Change>,
        tags: types::Tags,
        key: String,
        resume: Option<String>,
    ) -> Result<types::Progress> {
        let lift = |managed::Change {
                        effect,
                        path,
                        before,
                        after,
                        reason,
                    }| {
            Ok(Change {
                before: parse(&before)?,
                after: parse(&after)?,
                effect,
                path,
                reason,
            })
        };
        let order = Order {
            snapshot: serde_json::from_str(&observed.snapshot)?,
            changes: changes.into_iter().map(lift).collect::<Result<_>>()?,
            tags: tags.into_iter().collect(),
            key,
        };
        P::apply(&enter(cluster, resume)?, &order).map(progress)
    }

    fn delete(cluster: types::Cluster, resume: Option<String>) -> Result<types::Progress> {
        P::delete(&enter(cluster, resume)?).map(progress)
    }
}

impl<P: Suspend> suspend::Guest for Exported<P> {
    fn stop(
        cluster: types::Cluster,
        ids: Vec<String>,
        resume: Option<String>,
    ) -> Result<types::Progress> {
        P::stop(&enter(cluster, resume)?, &ids).map(progress)
    }

    fn start(
        cluster: types::Cluster,
        ids: Vec<String>,
        resume: Option<String>,
    ) -> Result<types::Progress> {
        P::start(&enter(cluster, resume)?, &ids).map(progress)
    }
}

impl<P: Infrastructure> infrastructure::Guest for Exported<P> {
    fn is_current(cluster: types::Cluster) -> Result<bool> {
        P::is_current(&enter(cluster, None)?)
    }

    fn clean_up(
        cluster: types::Cluster,
        resume: Option<String>,
    ) -> Result<infrastructure::CleanUpProgress> {
        Ok(answer(
            P::clean_up(&enter(cluster, resume)?)?,
            infrastructure::CleanUpProgress::Done,
            infrastructure::CleanUpProgress::Pending,
        ))
    }
}

impl<P: Doctor> doctor::Guest for Exported<P> {
    fn run_checks(cluster: types::Cluster) -> Result<Vec<Check>> {
        P::checks(&enter(cluster, None)?)
    }
}

impl<P: Pricing> pricing::Guest for Exported<P> {
    fn list_prices(
        cluster: types::Cluster,
        resume: Option<String>,
    ) -> Result<pricing::PriceProgress> {
        Ok(answer(
            P::prices(&enter(cluster, resume)?)?,
            pricing::PriceProgress::Done,
            pricing::PriceProgress::Pending,
        ))
    }
}

impl<P: Discover> discovery::Guest for Exported<P> {
    fn list_clusters(provider: String, _: Option<String>) -> Result<discovery::Page> {
        report_panics();
        let lower = |found: Found| discovery::Found {
            name: found.name,
            provider: found.provider.to_string(),
            state: found.state,
            reason: found.reason,
            tags: found.tags.into_iter().collect(),
            machines: found.machines.map(|count| count as u32),
            extra: String::new(),
        };
        Ok(discovery::Page {
            clusters: P::clusters(&Imported, &parse(&provider)?)?
                .into_iter()
                .map(lower)
                .collect(),
            next: None,
        })
    }
}

fn imported(found: crate::Imported) -> importing::Imported {
    importing::Imported {
        config: found.config.to_string(),
        skipped: found.skipped,
    }
}

impl<P: Import> importing::Guest for Exported<P> {
    fn import_cluster(name: String, provider: String) -> Result<importing::Imported> {
        report_panics();
        P::from_cluster(&Imported, &name, &parse(&provider)?).map(imported)
    }

    fn import_objects(objects: String) -> Result<importing::Imported> {
        report_panics();
        P::from_objects(serde_json::from_str(&objects)?).map(imported)
    }
}

impl<P: NodeAccess> node_access::Guest for Exported<P> {
    fn list_nodes(cluster: types::Cluster) -> Result<node_access::NodeList> {
        P::list_nodes(&enter(cluster, None)?)
    }

    fn exec(
        cluster: types::Cluster,
        node: node_access::Node,
        command: Vec<String>,
        terminal: bool,
    ) -> Result<node_access::Socket> {
        P::exec(&enter(cluster, None)?, &node, &command, terminal)
    }

    fn forward(cluster: types::Cluster, node_id: String, port: u16) -> Result<node_access::Socket> {
        P::forward(&enter(cluster, None)?, &node_id, port)
    }

    fn read_ending(ending: Vec<u8>) -> Result<u8> {
        report_panics();
        P::read_ending(&ending)
    }

    fn resize(columns: u16, rows: u16) -> Vec<u8> {
        report_panics();
        P::resize(columns, rows)
    }

    fn read_log(cluster: types::Cluster, node: node_access::Node) -> Result<String> {
        P::read_log(&enter(cluster, None)?, &node)
    }
}

impl<P: Migrate> migration::Guest for Exported<P> {
    fn migrate_config(
        from_version: String,
        stored: migration::StoredConfig,
    ) -> Result<migration::StoredConfig> {
        report_panics();
        let (mut config, mut data) = (parse(&stored.config)?, parse(&stored.data)?);
        P::config(&from_version, &mut config, &mut data)?;
        Ok(migration::StoredConfig {
            config: config.to_string(),
            data: data.to_string(),
        })
    }

    fn migrate_state(
        from_version: String,
        notes: Vec<(String, String)>,
    ) -> Result<Vec<(String, String)>> {
        report_panics();
        let mut notes = notes.into_iter().collect();
        P::state(&from_version, &mut notes)?;
        Ok(notes.into_iter().collect())
    }
}

impl<P: StoredJobs> stored_jobs::Guest for Exported<P> {
    fn read_stored_jobs(cluster: types::Cluster) -> Result<Option<stored_jobs::Stored>> {
        P::stored_jobs(&enter(cluster, None)?)
    }
}
