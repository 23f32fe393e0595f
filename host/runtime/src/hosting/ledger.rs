//! Who has used what, and when. Times are seconds since 1970.

use std::collections::HashMap;
use std::time::SystemTime;

use raylift_core::api::people::UsageRow;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::tenancy::Usage;
use raylift_sys::Dirs;
use raylift_sys::database::{Database, from_json};
use rusqlite::{OptionalExtension, params};
use serde_json::json;

const MIGRATIONS: [&str; 1] = [include_str!("1_ledger.sql")];
const DAY: f64 = 86_400.0;
/// The parts of the spans that lie between `?1` and `?2`.
const WITHIN: &str = "(SELECT *, min(coalesce(ended, ?2), ?2) AS last, max(began, ?1) AS first
    FROM spans WHERE (ended IS NULL OR ended > ?1) AND began < ?2)";

pub(crate) struct Ledger(pub(super) Database);

/// What a cluster counts as now.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Holding {
    pub(crate) owner: Option<String>,
    pub(crate) created: f64,
    pub(crate) usage: Usage,
}

/// A calendar month of UTC, up to now.
#[derive(Clone)]
pub struct Month {
    pub name: String,
    start: f64,
    end: f64,
}

pub(crate) fn now() -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64()
}

impl Month {
    pub fn current() -> Self {
        let today = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        Self::named(&today[..7]).expect("the clock is in a month")
    }

    /// Such as `2027-01`.
    pub fn named(name: &str) -> Result<Self> {
        let start_of = |name: &str| humantime::parse_rfc3339(&format!("{name}-01T00:00:00Z")).ok();
        let seconds = |time: SystemTime| {
            Some(
                time.duration_since(SystemTime::UNIX_EPOCH)
                    .ok()?
                    .as_secs_f64(),
            )
        };
        let bounds = || {
            let start = start_of(name).filter(|_| name < "9999")?;
            let in_next = humantime::format_rfc3339_seconds(
                start + std::time::Duration::from_secs_f64(32.0 * DAY),
            );
            seconds(start).zip(seconds(start_of(&in_next.to_string()[..7])?))
        };
        let (start, end) = bounds()
            .ok_or_else(|| Error::new(ErrorKind::Usage, "a month is written like `2027-01`"))?;
        Ok(Self {
            name: name.to_owned(),
            start,
            end: end.min(now()),
        })
    }
}

impl Ledger {
    pub(crate) fn open(dirs: &Dirs) -> Self {
        Self(Database::new(
            dirs.state.join("ledger.db"),
            &MIGRATIONS,
            true,
        ))
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.0.sync()
    }

    pub(super) fn holdings(&self) -> Result<HashMap<String, Holding>> {
        self.0.read(|db| {
            db.prepare("SELECT cluster, owner, created, usage FROM spans WHERE ended IS NULL")?
                .query_map([], |row| {
                    Ok((
                        row.get(0)?,
                        Holding {
                            owner: row.get(1)?,
                            created: row.get(2)?,
                            usage: from_json(row, 3)?,
                        },
                    ))
                })?
                .collect()
        })
    }

    pub(super) fn last_owner(&self, cluster: &str) -> Result<Option<String>> {
        let query = "SELECT owner FROM spans WHERE cluster = ? ORDER BY rowid DESC LIMIT 1";
        self.0.read(|db| {
            Ok(db
                .query_row(query, [cluster], |row| row.get(0))
                .optional()?
                .flatten())
        })
    }

    pub(super) fn record(&self, cluster: &str, holding: &Holding, time: f64) -> Result<()> {
        self.0.write(|db| {
            db.execute(
                "UPDATE spans SET ended = max(began, ?) WHERE cluster = ? AND ended IS NULL",
                params![time, cluster],
            )?;
            if holding.usage != Usage::default() {
                db.execute(
                    "INSERT INTO spans VALUES (?, ?, ?, ?, NULL, ?)",
                    params![
                        cluster,
                        holding.owner,
                        holding.created,
                        time,
                        json!(holding.usage).to_string()
                    ],
                )?;
            }
            Ok(())
        })
    }

    /// One row for each owner and cluster.
    pub(crate) fn rows(&self, tenant: &str, month: &Month) -> Result<Vec<UsageRow>> {
        let sums = [
            "usage ->> 'nodes' > 0",
            "usage ->> 'nodes'",
            "usage ->> 'cpus'",
            "usage ->> 'accelerators'",
            "usage ->> 'hourly'",
            "usage ->> 'unpriced_nodes' > 0",
        ]
        .map(|amount| format!("total((last - first) * ({amount})) / 3600"))
        .join(", ");
        let query = format!(
            "SELECT owner, cluster, {sums} FROM {WITHIN} WHERE last > first GROUP BY 1, 2 ORDER BY 1, 2"
        );
        let row = |row: &rusqlite::Row<'_>| {
            let (
                user,
                cluster,
                hours,
                node_hours,
                cpu_hours,
                accelerator_hours,
                cost,
                unpriced_hours,
            ) = row.try_into()?;
            Ok(UsageRow {
                tenant: tenant.to_owned(),
                user,
                cluster,
                hours,
                node_hours,
                cpu_hours,
                accelerator_hours,
                cost,
                unpriced_hours,
            })
        };
        self.0.read(|db| {
            db.prepare(&query)?
                .query_map([month.start, month.end], row)?
                .collect()
        })
    }

    fn cost_by_owner(&self, start: f64, end: f64) -> Result<HashMap<Option<String>, f64>> {
        let query = format!(
            "SELECT owner, total((last - first) * (usage ->> 'hourly')) / 3600 FROM {WITHIN} GROUP BY 1"
        );
        self.0.read(|db| {
            db.prepare_cached(&query)?
                .query_map([start, end], |row| row.try_into())?
                .collect()
        })
    }

    /// By owner.
    pub(super) fn spent(&self, month: &Month) -> Result<HashMap<Option<String>, f64>> {
        self.cost_by_owner(month.start, month.end)
    }

    pub(crate) fn daily_costs(&self, month: &Month) -> Result<Vec<f64>> {
        let starts = (0..31).map(|day| month.start + f64::from(day) * DAY);
        let cost = |start: f64| {
            Ok(self
                .cost_by_owner(start, month.end.min(start + DAY))?
                .values()
                .fold(0.0, |sum, cost| sum + cost))
        };
        starts
            .filter(|start| *start < month.end)
            .map(cost)
            .collect()
    }
}

#[test]
fn time_is_divided_between_owners_days_and_months() {
    let ledger = Ledger(Database::in_memory(&MIGRATIONS).unwrap());
    let [december, january] = ["2023-12", "2024-01"].map(|name| Month::named(name).unwrap());
    let hold = |hours: f64, owner: &str, nodes: u32| {
        let node = Usage {
            cpus: 4.0,
            hourly: 0.5,
            unpriced_nodes: 0.0,
            ..Usage::NODE
        };
        let holding = Holding {
            owner: Some(owner.into()),
            created: 0.0,
            usage: Usage::CLUSTER + node * nodes,
        };
        ledger
            .record("c", &holding, january.start + hours * 3600.0)
            .unwrap();
    };
    hold(-1.0, "first", 2);
    hold(2.0, "second", 4);
    hold(26.0, "second", 0);
    let rows = |month| {
        let rows = ledger.rows("lab", month).unwrap().into_iter();
        Vec::from_iter(rows.map(|row| {
            (
                row.user.unwrap(),
                [row.hours, row.node_hours, row.cpu_hours, row.cost],
            )
        }))
    };
    assert_eq!(rows(&december), [("first".into(), [1.0, 2.0, 8.0, 1.0])]);
    assert_eq!(
        rows(&january),
        [
            ("first".into(), [2.0, 4.0, 16.0, 2.0]),
            ("second".into(), [24.0, 96.0, 384.0, 48.0])
        ]
    );
    let days = ledger.daily_costs(&january).unwrap();
    assert_eq!((days.len(), &days[..3]), (31, &[46.0, 4.0, 0.0][..]));
    assert_eq!(
        ledger
            .daily_costs(&Month::named("2024-02").unwrap())
            .unwrap()
            .len(),
        29
    );
    let partly_priced = Holding {
        usage: Usage {
            hourly: 0.5,
            nodes: 1.0,
            ..Usage::CLUSTER
        } + Usage::NODE,
        ..Holding::default()
    };
    ledger
        .record("d", &partly_priced, january.start - 7200.0)
        .unwrap();
    let unpriced = Holding {
        usage: Usage::CLUSTER + Usage::NODE * 2,
        ..Holding::default()
    };
    ledger
        .record("e", &unpriced, january.start - 3.0 * 3600.0)
        .unwrap();
    let unpriced = ledger.rows("lab", &december).unwrap().into_iter();
    assert_eq!(
        Vec::from_iter(unpriced.map(|row| row.unpriced_hours)),
        [2.0, 3.0, 0.0]
    );
    assert!(rows(&Month::named("9000-01").unwrap()).is_empty());
    assert!(
        ["2024-13", "2024", "9999-12", "2024-01-01"]
            .iter()
            .all(|name| Month::named(name).is_err())
    );
}
