//! SQLite databases, with numbered migrations.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use fs_err::os::unix::fs::OpenOptionsExt;
use raylift_core::api::{Error, ErrorKind, Result};
use rusqlite::types::Type;
use rusqlite::{Connection, Row, TransactionBehavior};
use serde::de::DeserializeOwned;

use crate::{files, lock};

/// It is opened on first use. Each call is one short transaction, so none spans a network call.
pub struct Database {
    path: PathBuf,
    migrations: &'static [&'static str],
    /// A server's disk is local, and it writes too often to wait for the disk each time.
    logs_ahead: bool,
    connection: Mutex<Option<Connection>>,
}

impl Database {
    pub fn new(path: PathBuf, migrations: &'static [&'static str], logs_ahead: bool) -> Self {
        Self {
            path,
            migrations,
            logs_ahead,
            connection: Mutex::default(),
        }
    }

    /// One that ends with the process.
    pub fn in_memory(migrations: &'static [&'static str]) -> rusqlite::Result<Self> {
        let connection = Connection::open_in_memory()?;
        connection.execute_batch(&migrations.concat())?;
        Ok(Self {
            connection: Mutex::new(Some(connection)),
            ..Self::new(PathBuf::new(), migrations, false)
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut slot = lock(&self.connection);
        let connection = match &mut *slot {
            Some(connection) => connection,
            none => {
                let pragmas = if self.logs_ahead {
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
                } else {
                    ""
                };
                none.insert(open(&self.path, self.migrations, pragmas)?)
            }
        };
        work(connection).map_err(|error| failure(&self.path, self.logs_ahead, &error))
    }

    /// Makes no database where there is none.
    pub fn read<T: Default>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        if lock(&self.connection).is_some() || self.path.exists() {
            self.with(|connection| query(connection))
        } else {
            Ok(T::default())
        }
    }

    pub fn write<T>(&self, change: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.with(|connection| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let result = change(&transaction)?;
            transaction.commit().map(|()| result)
        })
    }

    /// Makes all that was written outlast a loss of power.
    pub fn sync(&self) -> Result<()> {
        let log = files::optional(fs_err::File::open(self.path.with_extension("db-wal")))?;
        Ok(log.map_or(Ok(()), |log| log.sync_data())?)
    }
}

pub fn failure(path: &Path, is_servers: bool, error: &rusqlite::Error) -> Error {
    let failure = Error::new(
        ErrorKind::Local,
        format!("cannot use the database `{}`: {error}", path.display()),
    );
    match error.sqlite_error_code() {
        Some(rusqlite::ErrorCode::NotADatabase | rusqlite::ErrorCode::DatabaseCorrupt) => {
            failure.hint(match is_servers {
                true => {
                    "restore the server from a backup: this file is the only record of a tenant's clusters and quota"
                }
                false => "move it away, and each cluster is found again from its file",
            })
        }
        _ => failure,
    }
}

/// The schema's version is the number of `migrations` that have run. A released one is never edited.
/// Only a server gives `pragmas`. Without them the journal stays in SQLite's default mode, since a write-ahead log does not work on NFS.
pub fn open(path: &Path, migrations: &[&str], pragmas: &str) -> Result<Connection> {
    if !path.exists() {
        files::private_dir(path.parent().unwrap_or(path))?;
        fs_err::OpenOptions::new()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)?;
    }
    let version = |db: &Connection| {
        db.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))
            .map(|found| found as usize)
    };
    let migrate = || {
        let mut connection = Connection::open(path)?;
        connection.busy_timeout(Duration::from_secs(30))?;
        // What is deleted must not stay in the file's free pages.
        connection.pragma_update(None, "secure_delete", true)?;
        connection.execute_batch(pragmas)?;
        if version(&connection)? < migrations.len() {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            // Another raylift may have got here first.
            for (number, migration) in (1..).zip(migrations).skip(version(&transaction)?) {
                transaction.execute_batch(migration)?;
                transaction.pragma_update(None, "user_version", number)?;
            }
            transaction.commit()?;
        }
        Ok((version(&connection)?, connection))
    };
    match migrate().map_err(|error| failure(path, !pragmas.is_empty(), &error))? {
        (found, _) if found > migrations.len() => Err(Error::new(
            ErrorKind::Conflict,
            format!("`{}` was written by a newer raylift", path.display()),
        )
        .hint("upgrade raylift")),
        (_, connection) => Ok(connection),
    }
}

pub fn from_json<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(column)?).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_users_damaged_database_may_be_moved_away() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "damaged ".repeat(100)).unwrap();
        let hint = |pragmas| {
            open(file.path(), &[], pragmas)
                .unwrap_err()
                .hint
                .clone()
                .unwrap()
        };
        assert!(hint("").starts_with("move it away"));
        assert!(hint("PRAGMA journal_mode = WAL").starts_with("restore the server from a backup"));
    }

    #[test]
    fn a_newer_schema_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        open(&path, &[], "")
            .unwrap()
            .pragma_update(None, "user_version", 99)
            .unwrap();
        assert!(
            open(&path, &[], "")
                .unwrap_err()
                .message
                .contains("newer raylift")
        );
    }
}
