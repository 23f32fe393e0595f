//! The log of who did what. The database refuses to change or cut it.

use raylift_core::api::server::AuditRecord;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::{neutralise, shorten};
use rusqlite::{Connection, params};

use super::Database;
use crate::time::now;

pub(crate) fn outcome_of(error: &Error) -> &'static str {
    match error.kind {
        ErrorKind::Denied
        | ErrorKind::Quota
        | ErrorKind::Throttled
        | ErrorKind::Conflict
        | ErrorKind::InvalidConfig
        | ErrorKind::Usage => "refused",
        ErrorKind::Cancelled => "cancelled",
        _ => "failed",
    }
}

/// `words` are the actor, the action, the subject, the outcome and the detail.
pub(crate) fn append(
    db: &Connection,
    tenant: Option<&str>,
    words: [&str; 5],
) -> rusqlite::Result<()> {
    let [actor, action, subject, outcome, detail] =
        words.map(|text| shorten(&neutralise(text), 500).replace('\n', " "));
    db.execute(
        "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
        params![now(), tenant, actor, action, subject, outcome, detail],
    )
    .map(drop)
}

impl Database {
    pub(crate) async fn audit(
        &self,
        tenant: Option<&str>,
        actor: &str,
        action: &str,
        subject: &str,
        outcome: &str,
        detail: &str,
    ) -> Result<()> {
        let (tenant, words) = (
            tenant.map(str::to_owned),
            [actor, action, subject, outcome, detail].map(str::to_owned),
        );
        self.run(move |db| append(db, tenant.as_deref(), words.each_ref().map(String::as_str)))
            .await
    }

    /// The newest first, of one tenant or of all.
    pub(crate) async fn audit_records(
        &self,
        tenant: Option<String>,
        before: i64,
        limit: u32,
    ) -> Result<Vec<AuditRecord>> {
        let of = if tenant.is_some() {
            "tenant = ?1 AND id > (SELECT audit_after FROM tenants WHERE name = ?1)"
        } else {
            "?1 IS NULL"
        };
        let record = |row: &rusqlite::Row<'_>| {
            let (id, time, tenant, actor, action, subject, outcome, detail) = row.try_into()?;
            Ok(AuditRecord {
                id,
                time,
                tenant,
                actor,
                action,
                subject,
                outcome,
                detail,
            })
        };
        let query = format!("SELECT * FROM audit WHERE {of} AND id < ?2 ORDER BY id DESC LIMIT ?3");
        self.run(move |db| {
            db.prepare(&query)?
                .query_map(params![tenant, before, limit], record)?
                .collect()
        })
        .await
    }
}
