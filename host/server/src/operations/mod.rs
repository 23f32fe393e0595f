//! Long operations. Each is stored before it is acknowledged, and runs until it has ended, in this server or the next.

pub(crate) mod ownership;
mod request;

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use raylift_core::api::server::{Operation, OperationState, Role};
use raylift_core::api::{Error, ErrorKind, Event, Question, Result};
use raylift_core::hash::digest;
use raylift_runtime::{Confirm, Requester};
use raylift_sys::database::from_json;
use raylift_sys::{Cipher, Reporter, lock, random_hex};
use rusqlite::{OptionalExtension, params};
use serde_json::{Value, json};

pub(crate) use self::ownership::check_may_change;
use self::ownership::{check_owner, warn_of_budgets};
pub(crate) use self::request::OperationRequest;
use crate::database::{Database, audit};
use crate::options::without_paths;
use crate::pending::Live;
use crate::tenants::{Tenant, Tenants};
use crate::time::{now, timestamp};
use crate::tokens::Principal;

/// Each question holds a thread.
const MAX_ASKING: usize = 16;
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_KEPT: u32 = 10_000;
/// Older operations lose their events.
const MAX_EVENT_BYTES: u32 = 256 << 20;
/// One that ends the server must not do so for ever.
const MAX_RESTARTS: u32 = 10;

/// A request as it is stored. A server of 0.1 stored it without answers.
#[derive(serde::Serialize, serde::Deserialize)]
struct Stored {
    #[serde(flatten)]
    order: OperationRequest,
    /// The questions that have had a yes, which a repeat after a restart does not ask again.
    #[serde(default)]
    agreed: Vec<Question>,
    /// Who has asked, unless they may change every cluster.
    #[serde(default)]
    member: Option<String>,
}

fn confirm(tenant: &Arc<Tenant>, live: &Arc<Live>, agreed: Vec<Question>) -> Confirm {
    let (tenant, live) = (tenant.clone(), live.clone());
    Arc::new(move |question| {
        if agreed.iter().any(|earlier| earlier.covers(question)) {
            return Ok(true);
        }
        match tenant
            .operations
            .all()
            .iter()
            .filter(|other| other.operation().state == OperationState::Asking)
            .count()
        {
            MAX_ASKING.. => Err(Error::new(
                ErrorKind::Throttled,
                format!("the tenant has {MAX_ASKING} questions that nobody has answered"),
            )),
            _ => live.ask(question),
        }
    })
}

async fn work(
    tenant: &Arc<Tenant>,
    live: &Arc<Live>,
    stored: Stored,
    earlier: Vec<Arc<Live>>,
) -> Result<Value> {
    let Stored {
        order,
        agreed,
        member,
    } = stored;
    let (own, options, listener) = (live.operation(), order.common(), live.clone());
    let reporter = Reporter::new(Box::new(move |event| {
        if options.verbose || !matches!(event, Event::Trace { .. }) {
            listener.push(json!(event));
        }
    }));
    for other in earlier {
        let Operation {
            id,
            action,
            actor,
            state,
            ..
        } = other.operation();
        // Whoever left a question open must not keep the others out.
        if state == OperationState::Asking {
            other.cancel(format!(
                "{} began another operation on the cluster before there was an answer",
                own.actor
            ));
        }
        reporter.waiting(format!(
            "waiting for the `{action}` of {actor}, which is operation {id}"
        ));
        other.ended().await;
    }
    live.enter(OperationState::Running, None);
    // An earlier operation may have given the cluster an owner.
    check_owner(tenant, &own.cluster, member.as_deref(), &order)?;
    tenant.runtime.forget_host_failures(&own.cluster);
    let launches = matches!(order, OperationRequest::Up(_) | OperationRequest::Start(_));
    if launches {
        let owner = tenant
            .runtime
            .owner(&own.cluster)
            .filter(|_| !options.adopt)
            .or(own.user.clone());
        warn_of_budgets(tenant, owner.as_deref(), &reporter)?;
    }
    let requester = own.user.clone().filter(|_| launches).map(|name| Requester {
        name,
        adopts: options.adopt,
    });
    order
        .perform(
            &tenant.runtime.service_for(reporter, requester),
            &own.cluster,
            options.ask.then(|| confirm(tenant, live, agreed)),
        )
        .await
}

pub(crate) struct Operations {
    pub(crate) database: Database,
    pub(crate) cipher: Cipher,
    /// The server's, which no error may name.
    pub(crate) directory: PathBuf,
}

impl Operations {
    async fn run(
        self: Arc<Self>,
        tenant: Arc<Tenant>,
        live: Arc<Live>,
        order: Stored,
        earlier: Vec<Arc<Live>>,
    ) {
        let mut cancelled = live.cancelled.subscribe();
        let outcome = tokio::select! {
            biased;
            why = async { cancelled.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()) } => {
                Err(Error::new(ErrorKind::Cancelled, why.unwrap_or_default()).hint("`raylift status` shows what is left running"))
            }
            outcome = AssertUnwindSafe(Box::pin(work(&tenant, &live, order, earlier))).catch_unwind() => {
                outcome.unwrap_or_else(|_| Err(Error::new(ErrorKind::Local, "the server has met a bug, which its log shows")))
            }
        };
        lock(&live.answer).take();
        let mut operation = Operation {
            ended: Some(now()),
            question: None,
            ..live.operation()
        };
        (operation.state, operation.result, operation.error) =
            match tenant.runtime.sync().await.and(outcome) {
                Ok(result) => (OperationState::Done, Some(result), None),
                Err(error) if error.kind == ErrorKind::Cancelled => {
                    (OperationState::Cancelled, None, Some(error))
                }
                Err(error) => (
                    OperationState::Failed,
                    None,
                    Some(without_paths(&self.directory, error)),
                ),
            };
        let (name, ended, events) = (
            tenant.name.clone(),
            operation.clone(),
            json!(live.feed.borrow().events).to_string(),
        );
        let stored = self.database.run(move |db| {
            let update =
                "UPDATE operations SET request = NULL, operation = ?, events = ? WHERE id = ?";
            db.execute(update, params![json!(ended).to_string(), events, ended.id])?;
            let (outcome, detail) = ended.error.as_ref().map_or(("done", &ended.id), |error| {
                (audit::outcome_of(error), &error.message)
            });
            let action = format!(
                "cluster.{}",
                if ended.dry_run { "plan" } else { &ended.action }
            );
            audit::append(
                db,
                Some(&name),
                [&ended.actor, &action, &ended.cluster, outcome, detail],
            )
        });
        if let Err(error) = stored.await {
            tracing::error!(operation = operation.id, "{error}");
        }
        tracing::info!(tenant = tenant.name, operation = operation.id, action = operation.action, state = ?operation.state, "ended");
        tenant.dashboards.forget(&operation.cluster);
        tenant.nodes.forget(&operation.cluster);
        tenant.operations.remove(&live);
        live.feed.send_modify(|feed| feed.operation = operation);
    }

    /// A repeat with the same `key` gives the first one's operation.
    pub(crate) async fn submit(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        principal: &Principal,
        cluster: &str,
        order: OperationRequest,
        key: Option<String>,
    ) -> Result<Operation> {
        let member = (principal.role < Role::Admin).then(|| principal.account.clone());
        check_owner(tenant, cluster, member.as_deref(), &order)?;
        let operation = Operation {
            id: random_hex::<8>(),
            user: Some(principal.account.clone()),
            cluster: cluster.to_owned(),
            action: order.action().into(),
            dry_run: order.common().dry_run,
            state: OperationState::Queued,
            created: now(),
            ended: None,
            question: None,
            result: None,
            error: None,
            actor: principal.user.clone(),
        };
        let live = Arc::new(Live::new(operation.clone(), 0, order.uploads()));
        let (earlier, own) = (
            tenant.operations.add(&live)?,
            digest(&json!([cluster, order])),
        );
        let stored = Stored {
            order,
            agreed: Vec::new(),
            member,
        };
        let (name, new, digest, encrypted) = (
            tenant.name.clone(),
            operation.clone(),
            own.clone(),
            self.cipher.close(&operation.id, &json!(stored).to_string()),
        );
        let first = self.database.run(move |db| {
            let insert = "INSERT INTO operations (id, tenant, cluster, idempotency_key, digest, request, operation) VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
            if db.execute(insert, params![new.id, name, new.cluster, key, digest, encrypted, json!(new).to_string()])? == 0 {
                let query = "SELECT id, digest FROM operations WHERE tenant = ? AND idempotency_key = ?";
                return db.query_row(query, params![name, key], |row| <(String, String)>::try_from(row)).map(Some);
            }
            let action = format!("cluster.{}", if new.dry_run { "plan" } else { &new.action });
            audit::append(db, Some(&name), [&new.actor, &action, &new.cluster, "accepted", &new.id]).map(|()| None)
        });
        let Some(first) = first.await.transpose() else {
            tokio::spawn(self.clone().run(tenant.clone(), live, stored, earlier));
            return Ok(operation);
        };
        tenant.operations.remove(&live);
        live.feed
            .send_modify(|feed| feed.operation.ended = Some(now()));
        match first? {
            (id, digest) if digest == own => Ok(self.get(tenant, &id).await?.0),
            _ => Err(Error::new(
                ErrorKind::Conflict,
                "that idempotency key was used for another request",
            )),
        }
    }

    /// With its events, where it has ended.
    pub(crate) async fn get(
        &self,
        tenant: &Tenant,
        id: &str,
    ) -> Result<(Operation, Vec<(u64, String)>)> {
        if let Some(live) = tenant.operations.get(id) {
            return Ok((live.operation(), Vec::new()));
        }
        let (query, key) = (
            "SELECT operation, events FROM operations WHERE tenant = ? AND id = ?",
            [tenant.name.clone(), id.to_owned()],
        );
        let found = self.database.run(move |db| {
            db.query_row(query, key, |row| {
                Ok((from_json(row, 0)?, from_json(row, 1)?))
            })
            .optional()
        });
        found.await?.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "there is no such operation")
                .hint("`raylift operation list` shows the ids")
        })
    }

    /// The newest first, each with its number.
    pub(crate) async fn list(
        &self,
        tenant: &Tenant,
        cluster: Option<String>,
        before: i64,
        limit: u32,
    ) -> Result<Vec<(i64, Operation)>> {
        let query = "SELECT number, json_remove(operation, '$.result') FROM operations
            WHERE tenant = ?1 AND (?2 IS NULL OR cluster = ?2) AND number < ?3 ORDER BY number DESC LIMIT ?4";
        let name = tenant.name.clone();
        let stored = self.database.run(move |db| {
            db.prepare(query)?
                .query_map(params![name, cluster, before, limit], |row| {
                    Ok((row.get(0)?, from_json(row, 1)?))
                })?
                .collect()
        });
        let stored: Vec<(i64, Operation)> = stored.await?;
        let present = |stored: Operation| {
            stored
                .ended
                .is_none()
                .then(|| tenant.operations.get(&stored.id))
                .flatten()
                .map_or(stored, |live| live.operation())
        };
        Ok(stored
            .into_iter()
            .map(|(number, stored)| (number, present(stored)))
            .collect())
    }

    /// So that the next server does not ask again.
    pub(crate) async fn record_agreement(&self, id: &str, question: Question) -> Result<()> {
        let (cipher, id) = (self.cipher.clone(), id.to_owned());
        let agree = self.database.run(move |db| {
            let encrypted: Option<String> = db.query_row(
                "SELECT request FROM operations WHERE id = ?",
                [&id],
                |row| row.get(0),
            )?;
            let Some(mut order) = encrypted.and_then(|encrypted| {
                serde_json::from_str::<Stored>(&cipher.open(&id, &encrypted).ok()?).ok()
            }) else {
                return Ok(0);
            };
            order.agreed.push(question);
            db.execute(
                "UPDATE operations SET request = ? WHERE id = ?",
                [cipher.close(&id, &json!(order).to_string()), id],
            )
        });
        agree.await.map(drop)
    }

    pub(crate) async fn resume(self: &Arc<Self>, tenants: &Tenants) -> Result<()> {
        let stored = self.database.run(|db| {
            db.execute("UPDATE operations SET starts = starts + 1 WHERE request NOT NULL", [])?;
            let row = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, row.get(1)?, row.get(2)?, from_json(row, 3)?));
            db.prepare(
                "SELECT tenant, request, starts, operation FROM operations WHERE request NOT NULL ORDER BY number",
            )?
            .query_map([], row)?
            .collect()
        });
        let stored: Vec<(String, String, u32, Operation)> = stored.await?;
        for (tenant, encrypted, starts, operation) in stored {
            let order =
                serde_json::from_str::<Stored>(&self.cipher.open(&operation.id, &encrypted)?);
            let order = order.map_err(|_| {
                Error::new(
                    ErrorKind::Local,
                    format!("cannot read operation {}", operation.id),
                )
            })?;
            // Past any number that a client has had from an earlier server.
            let (tenant, live) = (
                tenants.get(&tenant)?,
                Arc::new(Live::new(
                    operation,
                    u64::from(starts) << 32,
                    order.order.uploads(),
                )),
            );
            live.push(json!(Event::Note {
                message: "the server has restarted, and the operation goes on".into()
            }));
            if starts > MAX_RESTARTS {
                live.cancel(format!(
                    "the server has restarted {starts} times during this operation"
                ));
            }
            let earlier = tenant.operations.add(&live)?;
            tokio::spawn(self.clone().run(tenant, live, order, earlier));
        }
        Ok(())
    }

    pub(crate) async fn drop_old(&self, tenant: &str) -> Result<()> {
        let delete = "DELETE FROM operations WHERE tenant = ?1 AND request IS NULL AND (operation ->> 'ended' < ?2
            OR number <= (SELECT number FROM operations WHERE tenant = ?1 ORDER BY number DESC LIMIT 1 OFFSET ?3))";
        let thin = "UPDATE operations SET events = '[]' WHERE number IN (SELECT number FROM (
            SELECT number, octet_length(events) AS own, sum(octet_length(events)) OVER (ORDER BY number DESC) AS newer
            FROM operations WHERE tenant = ?) WHERE own > 2 AND newer > ?)";
        let (tenant, long_ago) = (tenant.to_owned(), timestamp(SystemTime::now() - KEPT_FOR));
        let both = move |db: &rusqlite::Connection| {
            db.execute(delete, params![tenant, long_ago, MAX_KEPT])?;
            db.execute(thin, params![tenant, MAX_EVENT_BYTES]).map(drop)
        };
        self.database.run(both).await
    }
}
