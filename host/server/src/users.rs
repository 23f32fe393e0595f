//! People, and their role in each tenant.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use raylift_core::api::people::User;
use raylift_core::api::server::Role;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::neutralise;
use raylift_sys::database::from_json;
use raylift_sys::lock;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::database::Database;
use crate::time::{now, timestamp};

/// Stands in the place of a tenant's name, for an operator's role.
pub(crate) const SERVER: &str = "";
/// Groups are learnt only at a sign-in. Without this, the tokens of someone who has left would outlast their groups.
const GROUPS_HOLD_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_OF_A_TENANT: usize = 10_000;

/// By tenant.
pub(crate) type Roles = BTreeMap<String, Role>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    /// Who they are to the identity provider, from their first sign-in on.
    subject: Option<String>,
    signed_in: Option<String>,
    assigned: Roles,
    from_groups: Roles,
    removed_from: BTreeSet<String>,
}

impl Record {
    fn roles(&self) -> Roles {
        let is_fresh = self.signed_in > Some(timestamp(SystemTime::now() - GROUPS_HOLD_FOR));
        let all = self
            .from_groups
            .iter()
            .filter(|_| is_fresh)
            .chain(&self.assigned);
        all.filter(|(scope, _)| {
            !self.removed_from.contains(*scope) && !self.removed_from.contains(SERVER)
        })
        .map(|(scope, role)| (scope.clone(), *role))
        .collect()
    }

    fn is_known_in(&self, scope: &str) -> bool {
        scope == SERVER
            || self.assigned.contains_key(scope)
            || self.from_groups.contains_key(scope)
            || self.removed_from.contains(scope)
    }

    fn describe(&self, name: &str, scope: &str) -> User {
        let role = self.roles().get(scope).copied();
        User {
            name: name.to_owned(),
            role,
            from_groups: role.is_some() && !self.assigned.contains_key(scope),
            removed: self.removed_from.contains(scope) || self.removed_from.contains(SERVER),
            signed_in: self.signed_in.clone(),
        }
    }
}

/// Addresses are typed in any case, so names are kept in lower case.
pub(crate) fn user_name(typed: &str) -> Result<String> {
    let is_plain = (1..=100).contains(&typed.chars().count())
        && neutralise(typed) == typed
        && !typed.contains(char::is_whitespace);
    is_plain.then(|| typed.to_lowercase()).ok_or_else(|| {
        Error::new(
            ErrorKind::Usage,
            "a user's name is one word of 1 to 100 characters, such as an email address",
        )
    })
}

pub(crate) struct Users {
    database: Database,
    by_name: Mutex<BTreeMap<String, Record>>,
    changing: tokio::sync::Mutex<()>,
}

impl Users {
    pub(crate) async fn load(database: &Database) -> Result<Self> {
        let read = database.run(|db| {
            db.prepare("SELECT name, user FROM users")?
                .query_map([], |row| Ok((row.get(0)?, from_json(row, 1)?)))?
                .collect()
        });
        Ok(Self {
            by_name: Mutex::new(read.await?),
            database: database.clone(),
            changing: Default::default(),
        })
    }

    pub(crate) fn roles(&self, name: &str) -> Roles {
        lock(&self.by_name)
            .get(name)
            .map(Record::roles)
            .unwrap_or_default()
    }

    /// By name.
    pub(crate) fn of(&self, scope: &str) -> Vec<User> {
        let all = lock(&self.by_name);
        all.iter()
            .filter(|(_, record)| record.is_known_in(scope))
            .map(|(name, record)| record.describe(name, scope))
            .collect()
    }

    async fn change(
        &self,
        name: &str,
        change: impl FnOnce(&mut Record) -> Result<()>,
    ) -> Result<Record> {
        let _alone = self.changing.lock().await;
        let mut record = lock(&self.by_name).get(name).cloned().unwrap_or_default();
        change(&mut record)?;
        let row = [name.to_owned(), json!(record).to_string()];
        if record == Record::default() {
            self.database
                .run(move |db| db.execute("DELETE FROM users WHERE name = ?", [&row[0]]))
                .await?;
            lock(&self.by_name).remove(name);
        } else {
            self.database
                .run(|db| db.execute("INSERT OR REPLACE INTO users VALUES (?, ?)", row))
                .await?;
            lock(&self.by_name).insert(name.to_owned(), record.clone());
        }
        Ok(record)
    }

    pub(crate) async fn set(&self, name: &str, scope: &str, role: Option<Role>) -> Result<User> {
        if role.is_some_and(|role| (role == Role::Operator) != (scope == SERVER)) {
            let message = "`operator` is the role for the whole server, and the others are for the tenant that `--tenant` names";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let known = self.of(scope);
        if known.len() >= MAX_OF_A_TENANT && known.iter().all(|user| user.name != name) {
            return Err(Error::new(
                ErrorKind::Quota,
                format!("there are {MAX_OF_A_TENANT} users already"),
            ));
        }
        let changed = self.change(name, |record| {
            if scope != SERVER && record.removed_from.contains(SERVER) {
                let error = Error::new(
                    ErrorKind::Conflict,
                    format!("`{name}` was removed from the whole server"),
                );
                return Err(
                    error.hint("an operator undoes that with `raylift user set` and no `--tenant`")
                );
            }
            record.removed_from.remove(scope);
            match role {
                Some(role) => record.assigned.insert(scope.to_owned(), role),
                None => record.assigned.remove(scope),
            };
            Ok(())
        });
        Ok(changed.await?.describe(name, scope))
    }

    /// The removal stays on record, or the user's groups would let them in again.
    pub(crate) async fn remove(&self, name: &str, scope: &str) -> Result<User> {
        let changed = self.change(name, |record| {
            if *record == Record::default() || !record.is_known_in(scope) {
                return Err(Error::new(ErrorKind::NotFound, "there is no such user")
                    .hint("`raylift user list` shows them"));
            } else if scope == SERVER {
                *record = Record::default();
            }
            record.assigned.remove(scope);
            record.removed_from.insert(scope.to_owned());
            Ok(())
        });
        Ok(changed.await?.describe(name, scope))
    }

    pub(crate) async fn sign_in(
        &self,
        name: &str,
        subject: &str,
        from_groups: Roles,
    ) -> Result<Roles> {
        let changed = self.change(name, |record| {
            if *record == Record::default() && from_groups.is_empty() {
                return Ok(());
            } else if record.subject.get_or_insert(subject.to_owned()) != subject {
                let error = Error::new(ErrorKind::Denied, format!("another account of the identity provider has signed in as `{name}`"));
                return Err(error.hint("an operator frees the name with `raylift user remove`, and then `raylift user set`"));
            }
            (record.signed_in, record.from_groups) = (Some(now()), from_groups);
            Ok(())
        });
        Ok(changed.await?.roles())
    }

    /// So that a later tenant of this name starts with no users.
    pub(crate) async fn forget_tenant(&self, tenant: &str) -> Result<()> {
        for user in self.of(tenant) {
            let forget = |record: &mut Record| {
                record.assigned.remove(tenant);
                record.from_groups.remove(tenant);
                record.removed_from.remove(tenant);
                Ok(())
            };
            self.change(&user.name, forget).await?;
        }
        Ok(())
    }
}

#[test]
fn a_role_set_by_hand_beats_the_groups_which_expire() {
    let roles = |pairs: &[(&str, Role)]| {
        Roles::from_iter(
            pairs
                .iter()
                .map(|(tenant, role)| (tenant.to_string(), *role)),
        )
    };
    let mut record = Record {
        signed_in: Some(now()),
        assigned: roles(&[("a", Role::Viewer)]),
        from_groups: roles(&[("a", Role::Admin), ("b", Role::Member), ("c", Role::Member)]),
        removed_from: ["c".to_owned()].into(),
        subject: None,
    };
    assert_eq!(
        record.roles(),
        roles(&[("a", Role::Viewer), ("b", Role::Member)])
    );
    record.signed_in = Some(timestamp(SystemTime::now() - GROUPS_HOLD_FOR));
    assert_eq!(record.roles(), roles(&[("a", Role::Viewer)]));
    record.removed_from.insert(SERVER.into());
    assert!(record.roles().is_empty());
}
