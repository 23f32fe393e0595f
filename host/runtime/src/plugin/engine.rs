//! Compiling components to native code, once for each digest.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use sha2::{Digest, Sha256};
use wasmtime::component::Component;

use crate::{Dirs, files};

/// How often running wasm is interrupted, to count its time and let other calls run.
pub(super) const TICK: Duration = Duration::from_millis(10);

pub(super) struct Engine {
    /// Started on first use, since many commands call no plugin.
    wasmtime: OnceLock<(wasmtime::Engine, Thread)>,
    /// Each call holds a clone.
    calls: Arc<()>,
    cache: PathBuf,
}

impl Engine {
    pub(super) fn new(dirs: &Dirs) -> Self {
        Self { wasmtime: OnceLock::new(), calls: Arc::default(), cache: dirs.cache.join("compiled") }
    }

    fn wasmtime(&self) -> wasmtime::Result<&wasmtime::Engine> {
        if let Some((engine, _)) = self.wasmtime.get() {
            return Ok(engine);
        }
        let engine = wasmtime::Engine::new(wasmtime::Config::new().epoch_interruption(true))?;
        let (weak, calls) = (engine.weak(), Arc::downgrade(&self.calls));
        // On a thread of its own, so that a plugin that loops cannot keep the clock from ticking.
        let clock = std::thread::Builder::new().name("epoch".into()).spawn(move || {
            while weak.upgrade().map(|engine| engine.increment_epoch()).is_some() {
                if calls.strong_count() == 1 {
                    std::thread::park_timeout(Duration::from_secs(60));
                }
                std::thread::sleep(TICK);
            }
        })?;
        Ok(&self.wasmtime.get_or_init(|| (engine, clock.thread().clone())).0)
    }

    /// The clock ticks only while one of these is alive, so an idle controller does not wake for it.
    pub(super) fn ticking(&self) -> Arc<()> {
        let call = self.calls.clone();
        self.wasmtime.get().into_iter().for_each(|(_, clock)| clock.unpark());
        call
    }

    /// Also gives the path of the cache entry.
    pub(super) fn compile(&self, bytes: &[u8], digest: &str) -> wasmtime::Result<(Component, PathBuf)> {
        let engine = self.wasmtime()?;
        let mut compatibility = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut compatibility);
        let path = self.cache.join(format!("{}-{:016x}", digest.trim_start_matches("sha256:"), compatibility.finish()));
        if let Some(component) = read_cached(engine, &path, digest) {
            return Ok((component, path));
        }
        let component = Component::from_binary(engine, bytes)?;
        let mut entry = component.serialize()?;
        entry.extend(checksum(digest, &entry));
        files::write_cache(&path, &entry);
        Ok((component, path))
    }
}

/// It covers the plugin's digest, so that no entry passes for another plugin's.
fn checksum(digest: &str, code: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(digest).chain_update(code).finalize().into()
}

/// An entry is native code followed by its checksum. One that is damaged, or that another user could
/// have written, is a miss.
#[allow(unsafe_code)]
fn read_cached(engine: &wasmtime::Engine, path: &Path, digest: &str) -> Option<Component> {
    let (mut file, mut entry) = (std::fs::File::open(path).ok()?, Vec::new());
    file.metadata()
        .ok()
        .filter(|found| found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0)?;
    file.read_to_end(&mut entry).ok()?;
    let (code, sum) = entry.split_last_chunk::<32>()?;
    // SAFETY: only this user has written the file, in a directory that no grant opens to a plugin, and
    // the checksum shows that the bytes are as `compile` wrote them.
    (checksum(digest, code) == *sum).then(|| unsafe { Component::deserialize(engine, code) }.ok())?
}
