//! The server's own database. Each tenant's clusters are in one of its own.

pub(crate) mod audit;

use std::path::Path;
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_sys::{Cipher, files};
use rusqlite::Connection;
use tokio::sync::Mutex;

pub(crate) const FILE: &str = "server.db";
const MIGRATIONS: [&str; 2] = [include_str!("1_initial.sql"), include_str!("2_users.sql")];
/// What has been acknowledged outlasts a loss of power.
const PRAGMAS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";

#[derive(Clone)]
pub(crate) struct Database(Arc<Mutex<Connection>>);

pub(crate) fn failure(error: rusqlite::Error) -> Error {
    Error::new(
        ErrorKind::Local,
        format!("cannot use the server's database: {error}"),
    )
}

impl Database {
    pub(crate) async fn open(path: &Path, cipher: &Cipher) -> Result<Self> {
        let opened = raylift_sys::database::open(path, &MIGRATIONS, PRAGMAS);
        let opened = opened.map_err(|error| {
            if error.kind == ErrorKind::Local {
                error.hint("`--restore` takes a backup")
            } else {
                error
            }
        })?;
        let (database, encrypted) = (
            Self(Arc::new(Mutex::new(opened))),
            cipher.close("the database", ""),
        );
        let stored = database.run(move |db| {
            db.execute(
                "INSERT INTO key_check SELECT ? WHERE NOT EXISTS (SELECT * FROM key_check)",
                [encrypted],
            )?;
            db.query_row("SELECT sealed FROM key_check", [], |row| {
                row.get::<_, String>(0)
            })
        });
        cipher
            .open("the database", &stored.await?)
            .map_err(|error| error.hint("give the key with which it was made"))?;
        Ok(database)
    }

    /// One transaction, on a thread that may wait for the disk.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut connection = self.0.clone().lock_owned().await;
        let transact = move || {
            let transaction = connection.transaction()?;
            work(&transaction).and_then(|result| transaction.commit().map(|()| result))
        };
        files::in_background(transact).await.map_err(failure)
    }
}
