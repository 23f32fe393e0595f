use clap::Args;
use raylift_core::api::Result;
use raylift_core::api::server::AuditRecord;

use crate::context::Context;
use crate::render;

/// Show the audit log, with refused requests too
///
/// An operator who gives no --tenant sees all tenants.
#[derive(Args)]
pub(crate) struct AuditArgs {
    /// The last so many records
    #[arg(long, value_name = "N", default_value_t = 100)]
    lines: usize,
}

pub(super) async fn run(context: &Context, args: AuditArgs) -> Result<u8> {
    let server = context.require_server()?;
    let mut records: Vec<AuditRecord> = server
        .all(&server.scoped("audit").await?, args.lines)
        .await?;
    records.reverse();
    let row = |record: &AuditRecord| {
        let words = [
            &record.time,
            &record.tenant.clone().unwrap_or_default(),
            &record.actor,
            &record.action,
            &record.subject,
            &record.outcome,
            &record.detail,
        ];
        words.map(String::clone).into()
    };
    Ok(context.result(&records, || {
        render::listing(
            &["TIME", "TENANT", "BY", "ACTION", "ON", "OUTCOME"],
            records.iter().map(row),
        )
    }))
}
