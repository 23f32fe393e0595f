//! The files of runs. Each has a directory, which only the holder of its lock changes.
//!
//! A run that is not over also has a file in `active`, which is that lock. Others ask for a change with a marker file.

use std::fs::{File, TryLockError};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use fs_err::os::unix::fs::OpenOptionsExt;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::names::slug;
use raylift_core::run::{FORMAT, Interruption, Record, Stage, is_run_id};
use raylift_core::text::shorten;
use raylift_sys::{Dirs, files};
use serde_json::{Value, json};

/// A run's record goes this long after its end, or once this many later runs have ended.
pub(crate) const KEPT_FOR_S: u64 = 30 * 24 * 3600;
const MOST_KEPT: usize = 1000;
const RECORD: &str = "run.json";

#[derive(Clone)]
pub(crate) struct RunStore(PathBuf);

#[derive(Clone)]
pub(crate) struct RunDirectory {
    pub(crate) id: String,
    pub(crate) path: PathBuf,
}

fn appending(path: &Path) -> Result<File> {
    let mut options = fs_err::OpenOptions::new();
    Ok(options
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)?
        .into())
}

impl RunStore {
    pub(crate) fn new(dirs: &Dirs) -> Self {
        Self(dirs.state.join("runs"))
    }

    /// It may not exist.
    pub(crate) fn directory(&self, id: &str) -> Result<RunDirectory> {
        match is_run_id(id) {
            true => Ok(RunDirectory {
                id: id.to_owned(),
                path: self.0.join(id),
            }),
            false => Err(unknown(id)),
        }
    }

    fn named_in(&self, directory: &Path) -> Result<Vec<RunDirectory>> {
        let paths = files::entries(directory)?.into_iter();
        Ok(paths
            .filter_map(|path| self.directory(path.file_name()?.to_str()?).ok())
            .collect())
    }

    pub(crate) fn all(&self) -> Result<Vec<RunDirectory>> {
        self.named_in(&self.0)
    }

    pub(crate) fn active(&self) -> Result<Vec<RunDirectory>> {
        self.named_in(&self.0.join("active"))
    }

    /// Those that can be read.
    pub(crate) fn active_records(&self) -> Result<Vec<(RunDirectory, Record)>> {
        let read = |run: RunDirectory| run.read().ok().map(|record| (run, record));
        Ok(self.active()?.into_iter().filter_map(read).collect())
    }

    /// The runs that may yet create or remove a cluster of this name.
    pub(crate) fn with_name(&self, name: &str) -> Vec<(RunDirectory, Record)> {
        let active = self.active().unwrap_or_default().into_iter();
        let named = active.filter(|run| run.has(&name_marker(name)));
        named
            .filter_map(|run| run.read().ok().map(|record| (run, record)))
            .collect()
    }

    /// The runs that have this cluster at the moment.
    pub(crate) fn on_cluster(&self, name: &str, provider: &str) -> Vec<RunDirectory> {
        let has_it = |record: &Record| {
            !matches!(record.stage, Stage::Waiting | Stage::Done)
                && record.launch.cluster == name
                && record.places[record.launch.place].provider == provider
        };
        let named = self.with_name(name).into_iter();
        named
            .filter(|(_, record)| has_it(record))
            .map(|(run, _)| run)
            .collect()
    }

    /// Results that have not reached the user are the only copy, so they do not expire.
    pub(crate) fn expire(&self, now: u64) -> Result<()> {
        let dated = |run: RunDirectory| {
            let written = run
                .path
                .join(RECORD)
                .metadata()
                .or(run.path.metadata())
                .ok()?
                .modified()
                .ok()?;
            Some((written.duration_since(std::time::UNIX_EPOCH).ok()?, run))
        };
        let over = self
            .all()?
            .into_iter()
            .filter(|run| !run.lock_path().exists());
        let mut over: Vec<_> = over.filter_map(dated).collect();
        over.sort_by_key(|(written, _)| std::cmp::Reverse(*written));
        for (rank, (written, run)) in over.into_iter().enumerate() {
            let has_only_copy = || run.files().exists() && !run.has("delivered");
            if (written.as_secs() + KEPT_FOR_S < now || rank >= MOST_KEPT) && !has_only_copy() {
                run.remove()?;
            }
        }
        Ok(())
    }
}

/// Notes in the active runs of a restored state directory that their records may be out of date.
pub fn mark_runs_as_restored(state: &Path) -> Result<()> {
    for (run, mut record) in RunStore(state.join("runs")).active_records()? {
        record.is_from_backup = true;
        run.write(&record)?;
    }
    Ok(())
}

/// With these, a server that has many runs need not read every record to find one by its cluster.
fn name_marker(cluster: &str) -> String {
    format!("names/{}", slug(cluster, 60))
}

fn unknown(id: &str) -> Error {
    let message = format!("there is no run `{}`", shorten(id, 60));
    Error::new(ErrorKind::NotFound, message).hint("`raylift runs list` shows them")
}

impl RunDirectory {
    fn lock_path(&self) -> PathBuf {
        self.path.with_file_name("active").join(&self.id)
    }

    pub(crate) fn is_active(&self) -> bool {
        self.lock_path().exists()
    }

    /// Makes the run active. None where another has the lock.
    pub(crate) fn try_lock(&self) -> Result<Option<File>> {
        files::private_dir(&self.path.with_file_name("active"))?;
        let file = appending(&self.lock_path())?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    pub(crate) fn needs_watcher(&self) -> bool {
        File::open(self.lock_path()).is_ok_and(|file| file.try_lock_shared().is_ok())
    }

    pub(crate) fn read(&self) -> Result<Record> {
        let path = self.path.join(RECORD);
        let bytes = files::optional(fs_err::read(&path))?.ok_or_else(|| unknown(&self.id))?;
        let format = || serde_json::from_slice::<Value>(&bytes).ok()?["format"].as_u64();
        match serde_json::from_slice::<Record>(&bytes) {
            Ok(record) if record.format <= FORMAT => Ok(record),
            Err(error) if format().is_none_or(|format| format <= FORMAT.into()) => Err(Error::new(
                ErrorKind::Local,
                format!("cannot read `{}`: {error}", path.display()),
            )),
            _ => Err(Error::conflict(
                format!("run `{}` is of a newer raylift", self.id),
                "upgrade raylift",
            )),
        }
    }

    pub(crate) fn write(&self, record: &Record) -> Result<()> {
        for marker in record
            .places
            .iter()
            .map(|place| name_marker(&place.cluster))
        {
            if !self.has(&marker) {
                self.mark(&marker)?;
            }
        }
        let json = json!(record).to_string();
        Ok(files::aside(|| {
            files::write_durable(&self.path.join(RECORD), json.as_bytes())
        })?)
    }

    pub(crate) fn has(&self, marker: &str) -> bool {
        self.path.join(marker).exists()
    }

    pub(crate) fn mark(&self, marker: &str) -> Result<()> {
        Ok(files::aside(|| {
            files::write_durable(&self.path.join(marker), b"")
        })?)
    }

    pub(crate) fn ask_to_cancel(&self, discards_results: bool) -> Result<()> {
        if discards_results {
            self.mark("discard")?;
        }
        self.mark("cancel")
    }

    /// Whether the user has given up the results that exceed a quota.
    pub(crate) fn discards_results(&self) -> bool {
        self.has("discard")
    }

    /// The user removes or stops its cluster, which is then not to be replaced.
    pub(crate) fn ask_to_release(&self) -> Result<()> {
        self.mark("release")
    }

    pub(crate) fn request(&self) -> Option<Interruption> {
        let cancelled = || self.has("cancel").then_some(Interruption::Cancelled);
        self.has("release")
            .then_some(Interruption::Released)
            .or_else(cancelled)
    }

    /// What has come from one launch's cluster.
    pub(crate) fn results(&self, launch: u32) -> PathBuf {
        self.path.join("results").join(launch.to_string())
    }

    /// The archive of the latest launch that has stored one.
    pub(crate) fn files(&self) -> PathBuf {
        self.path.join("files.tar")
    }

    pub(crate) fn size(&self, file: &str) -> u64 {
        self.path
            .join(file)
            .metadata()
            .map_or(0, |found| found.len())
    }

    pub(crate) fn append_log(&self, text: &[u8], syncs: bool) -> Result<()> {
        let mut file = appending(&self.path.join("log"))?;
        file.write_all(text)?;
        Ok(if syncs {
            files::aside(|| file.sync_all())
        } else {
            Ok(())
        }?)
    }

    /// At most 1 MiB of a file that only grows.
    pub(crate) fn read_from(&self, file: &str, offset: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(mut file) = files::optional(File::open(self.path.join(file)))? {
            file.seek(SeekFrom::Start(offset.min(file.metadata()?.len())))?;
            file.take(1 << 20).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// Drops what only a watcher needs, which includes all that is secret.
    pub(crate) fn deactivate(&self) -> Result<()> {
        for name in ["request", "launch.json"] {
            files::optional(fs_err::remove_file(self.path.join(name)))?;
        }
        for name in ["names", "packages", "results"] {
            files::optional(fs_err::remove_dir_all(self.path.join(name)))?;
        }
        Ok(files::optional(fs_err::remove_file(self.lock_path())).map(drop)?)
    }

    pub(crate) fn remove(&self) -> Result<()> {
        files::optional(fs_err::remove_dir_all(&self.path))?;
        Ok(files::optional(fs_err::remove_file(self.lock_path())).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn old_records_expire_but_no_active_one_and_no_only_copy() {
        let root = tempfile::tempdir().unwrap();
        let (store, now) = (RunStore(root.path().into()), 2 * KEPT_FOR_S);
        let make = |number: u64, age: u64| {
            let run = store.directory(&format!("{number:010x}")).unwrap();
            files::write_private(&run.path.join(RECORD), b"{}").unwrap();
            let file = File::open(run.path.join(RECORD)).unwrap();
            file.set_modified(UNIX_EPOCH + Duration::from_secs(now - age))
                .unwrap();
            run
        };
        let recent: Vec<_> = (0..1002).map(|number| make(number, number)).collect();
        let (old, active) = (make(2000, KEPT_FOR_S + 1), make(2001, KEPT_FOR_S + 1));
        drop(active.try_lock().unwrap());
        let undelivered = make(2002, KEPT_FOR_S + 1);
        for run in [&recent[1001], &old, &undelivered] {
            std::fs::write(run.files(), "").unwrap();
        }
        old.mark("delivered").unwrap();
        store.expire(now).unwrap();
        let stays = [&recent[999], &recent[1000], &recent[1001], &old, &active]
            .map(|run| run.path.exists());
        assert_eq!(stays, [true, false, true, false, true]);
        assert!(undelivered.path.exists());
    }

    #[test]
    fn an_id_cannot_name_another_path() {
        let store = RunStore("/state/runs".into());
        for id in ["..", "active", "../../etc/x", ""] {
            assert_eq!(store.directory(id).err().unwrap().kind, ErrorKind::NotFound);
        }
    }

    #[test]
    fn a_record_of_a_newer_format_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let run = RunStore(root.path().into())
            .directory("0123456789")
            .unwrap();
        files::write_private(&run.path.join(RECORD), br#"{"format": 2}"#).unwrap();
        assert_eq!(run.read().unwrap_err().kind, ErrorKind::Conflict);
    }
}
