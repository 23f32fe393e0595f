use std::collections::BTreeMap;

use clap::{Args, ValueEnum};
use raylift_core::api::people::{UsageReport, UsageRow};
use raylift_core::api::{Event, Result};
use raylift_core::budget::BudgetState;

use crate::client::escape;
use crate::context::Context;
use crate::{output, render};

const HEADINGS: [&str; 9] = [
    "tenant",
    "user",
    "cluster",
    "hours",
    "node_hours",
    "cpu_hours",
    "accelerator_hours",
    "cost",
    "unpriced_hours",
];

/// Show a month's cost and machine hours
///
/// An operator who gives no --tenant sees all tenants.
#[derive(Args)]
pub(crate) struct UsageArgs {
    /// Such as 2027-01 [default: the current month of UTC]
    #[arg(long)]
    month: Option<String>,
    /// Add up the rows of each of these
    #[arg(long, value_enum, default_value = "cluster")]
    by: Grouping,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
enum Grouping {
    Tenant,
    User,
    Cluster,
}

fn grouped(rows: Vec<UsageRow>, by: Grouping) -> Vec<UsageRow> {
    let mut sums = BTreeMap::new();
    for row in rows {
        let (user, cluster) = (
            row.user.filter(|_| by >= Grouping::User),
            if by == Grouping::Cluster {
                row.cluster
            } else {
                String::new()
            },
        );
        let key = (row.tenant.clone(), user.clone(), cluster.clone());
        let sum = sums.entry(key).or_insert(UsageRow {
            tenant: row.tenant,
            user,
            cluster,
            ..UsageRow::default()
        });
        sum.hours += row.hours;
        sum.node_hours += row.node_hours;
        sum.cpu_hours += row.cpu_hours;
        sum.accelerator_hours += row.accelerator_hours;
        sum.cost += row.cost;
        sum.unpriced_hours += row.unpriced_hours;
    }
    sums.into_values().collect()
}

fn cells(row: &UsageRow, decimals: usize) -> Vec<String> {
    let names = [
        row.tenant.clone(),
        row.user.clone().unwrap_or_default(),
        row.cluster.clone(),
    ];
    let amounts = [
        row.hours,
        row.node_hours,
        row.cpu_hours,
        row.accelerator_hours,
        row.cost,
        row.unpriced_hours,
    ];
    names
        .into_iter()
        .chain(amounts.map(|amount| format!("{amount:.decimals$}")))
        .collect()
}

/// A spreadsheet takes a cell that starts with one of these for a formula. Some also split cells at a semicolon.
fn as_text(cell: String) -> String {
    let part = |part: &str| match part
        .trim_start_matches(|c: char| c.is_whitespace() || c == '"')
        .starts_with(['=', '+', '-', '@'])
    {
        true => format!("'{part}"),
        false => part.to_owned(),
    };
    cell.split_inclusive([';', '\t']).map(part).collect()
}

fn to_csv(rows: &[UsageRow]) -> std::io::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(HEADINGS)?;
    for row in rows {
        writer.write_record(cells(row, 4).into_iter().map(as_text))?;
    }
    writer.into_inner().map_err(|error| error.into_error())
}

pub(super) async fn run(context: &Context, args: UsageArgs) -> Result<u8> {
    let server = context.require_server()?;
    let query = args
        .month
        .map(|month| format!("?month={}", escape(&month)))
        .unwrap_or_default();
    let mut report: UsageReport = server
        .get(&(server.scoped("usage").await? + &query))
        .await?;
    report.rows = grouped(report.rows, args.by);
    for budget in &report.budgets {
        match budget.state {
            BudgetState::Within => context.progress.note(budget.to_string()),
            _ => context.progress.show(&Event::Warning {
                message: budget.to_string(),
                hint: None,
            }),
        }
    }
    if args.csv && !context.json {
        output::write(to_csv(&report.rows)?);
        return Ok(0);
    }
    Ok(context.result(&report, || {
        let headings = HEADINGS.map(|heading| heading.replace('_', " ").to_uppercase());
        let table = render::listing(
            &headings.each_ref().map(String::as_str),
            report.rows.iter().map(|row| cells(row, 2)),
        );
        let total = report.rows.iter().fold(0.0, |sum, row| sum + row.cost);
        let rest = match report.rows.iter().any(|row| row.unpriced_hours > 0.0) {
            true => ", without the nodes that have no price",
            false => "",
        };
        let (month, total) = (&report.month, render::money(total));
        format!("{table}\nthe cost in {month} is {total}{rest}")
    }))
}

#[test]
fn no_name_becomes_a_formula_or_another_cell() {
    let row = |user: &str| UsageRow {
        tenant: "lab".into(),
        user: Some(user.into()),
        cluster: "c".into(),
        cost: 1.5,
        ..UsageRow::default()
    };
    let rows = grouped(
        ["=1+1", " @a,\"b\"", "a;-2", "=1+1"].map(row).into(),
        Grouping::User,
    );
    let text = String::from_utf8(to_csv(&rows).unwrap())
        .unwrap()
        .replace(",0.0000", "");
    assert_eq!(
        Vec::from_iter(text.lines().skip(1)),
        [
            r#"lab,"' @a,""b""",,1.5000"#,
            "lab,'=1+1,,3.0000",
            "lab,a;'-2,,1.5000"
        ]
    );
}
