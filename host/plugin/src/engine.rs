//! Compiling components to native code, once for each digest.

use std::collections::hash_map::{Entry, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use raylift_core::api::Result;
use raylift_core::text::shorten;
use raylift_sys::{Environment, files, lock};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sha2::{Digest, Sha256};
use wasmtime::component::Component;

/// How often running wasm is interrupted, to count its time and let other calls run. On a server, another tenant's
/// request may have to wait this long for a processor.
pub(crate) const TICK: Duration = Duration::from_millis(1);

/// The argument that makes raylift compile its input.
pub const COMPILE: &str = "__compile";
const COMPILE_SECONDS: u64 = 300;
const COMPILE_BYTES: u64 = 2 << 30;
/// For the code of all a server's tenants.
const CACHE_BYTES: u64 = 8 << 30;

pub struct Engine {
    /// Started on first use, since many commands call no plugin.
    wasmtime: OnceLock<(wasmtime::Engine, Thread)>,
    /// Each call holds a clone.
    calls: Arc<()>,
    cache: PathBuf,
    /// On a server, the program that compiles what is not built in.
    compiler: Option<PathBuf>,
    /// By digest, so that tenants share their code.
    builtins: Mutex<HashMap<String, (Component, PathBuf)>>,
}

fn config() -> wasmtime::Config {
    wasmtime::Config::new().epoch_interruption(true).clone()
}

/// Writes the native code for the component on standard input, within limits of time and memory.
pub fn compile() -> Result<(), String> {
    let run = || {
        let limits = [
            (Resource::Cpu, COMPILE_SECONDS),
            (Resource::Data, COMPILE_BYTES),
            (Resource::Fsize, 0),
            (Resource::Core, 0),
        ];
        for (resource, limit) in limits {
            let limit = Some(
                getrlimit(resource)
                    .maximum
                    .map_or(limit, |most| most.min(limit)),
            );
            setrlimit(
                resource,
                Rlimit {
                    current: limit,
                    maximum: limit,
                },
            )?;
        }
        rustix::process::nice(5)?;
        let mut bytes = Vec::new();
        std::io::stdin().read_to_end(&mut bytes)?;
        let code = wasmtime::Engine::new(config().parallel_compilation(false))?
            .precompile_component(&bytes)?;
        wasmtime::Result::<()>::Ok(std::io::stdout().write_all(&code)?)
    };
    run().map_err(|error| format!("{error:#}"))
}

fn compile_apart(program: &Path, bytes: &[u8]) -> wasmtime::Result<Vec<u8>> {
    let mut input = tempfile::tempfile()?;
    input.write_all(bytes).and_then(|()| input.rewind())?;
    let output = std::process::Command::new(program)
        .arg(COMPILE)
        .env_clear()
        .current_dir("/")
        .stdin(input)
        .output()?;
    match output.status.code() {
        Some(0) => Ok(output.stdout),
        Some(_) => wasmtime::bail!(
            "{}",
            shorten(String::from_utf8_lossy(&output.stderr).trim(), 1000)
        ),
        None => wasmtime::bail!(
            "compiling it takes more than {COMPILE_SECONDS} s or {} GiB",
            COMPILE_BYTES >> 30
        ),
    }
}

impl Engine {
    pub fn new(env: &Environment, is_shared: bool) -> Self {
        let (cache, compiler) = (
            env.dirs.cache.join("compiled"),
            is_shared.then(|| env.program.clone()),
        );
        Self {
            wasmtime: OnceLock::new(),
            calls: Arc::default(),
            builtins: Mutex::default(),
            cache,
            compiler,
        }
    }

    fn wasmtime(&self) -> wasmtime::Result<&wasmtime::Engine> {
        if let Some((engine, _)) = self.wasmtime.get() {
            return Ok(engine);
        }
        let engine = wasmtime::Engine::new(&config())?;
        let (weak, calls) = (engine.weak(), Arc::downgrade(&self.calls));
        // On a thread of its own, so that a plugin that loops cannot keep the clock from ticking.
        let clock = std::thread::Builder::new()
            .name("epoch".into())
            .spawn(move || {
                while weak
                    .upgrade()
                    .map(|engine| engine.increment_epoch())
                    .is_some()
                {
                    if calls.strong_count() == 1 {
                        std::thread::park_timeout(Duration::from_secs(60));
                    }
                    std::thread::sleep(TICK);
                }
            })?;
        Ok(&self
            .wasmtime
            .get_or_init(|| (engine, clock.thread().clone()))
            .0)
    }

    /// The clock ticks only while one of these is alive, so an idle controller does not wake for it.
    pub(crate) fn ticking(&self) -> Arc<()> {
        let call = self.calls.clone();
        self.wasmtime
            .get()
            .into_iter()
            .for_each(|(_, clock)| clock.unpark());
        call
    }

    /// Also gives the path of the cache entry.
    pub fn compile(
        &self,
        bytes: &[u8],
        digest: &str,
        builtin: bool,
    ) -> wasmtime::Result<(Component, PathBuf)> {
        if !builtin {
            return self.load(bytes, digest, self.compiler.as_deref());
        }
        match lock(&self.builtins).entry(digest.to_owned()) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(place) => Ok(place.insert(self.load(bytes, digest, None)?).clone()),
        }
    }

    fn load(
        &self,
        bytes: &[u8],
        digest: &str,
        compiler: Option<&Path>,
    ) -> wasmtime::Result<(Component, PathBuf)> {
        let engine = self.wasmtime()?;
        let mut compatibility = DefaultHasher::new();
        engine
            .precompile_compatibility_hash()
            .hash(&mut compatibility);
        let path = self.cache.join(format!(
            "{}-{:016x}",
            digest.trim_start_matches("sha256:"),
            compatibility.finish()
        ));
        if let Some(component) = read_cached(engine, &path, digest) {
            return Ok((component, path));
        }
        let keep = |mut entry: Vec<u8>| {
            entry.extend(checksum(digest, &entry));
            files::write_cache(&path, &entry);
        };
        let component = if let Some(compiler) = compiler {
            files::keep_newest(files::entries(&self.cache)?, CACHE_BYTES);
            keep(compile_apart(compiler, bytes)?);
            read_cached(engine, &path, digest)
                .ok_or_else(|| wasmtime::Error::msg("the server cannot keep its code"))?
        } else {
            let component = Component::from_binary(engine, bytes)?;
            keep(component.serialize()?);
            component
        };
        Ok((component, path))
    }
}

/// It covers the plugin's digest, so that no entry passes for another plugin's.
fn checksum(digest: &str, code: &[u8]) -> [u8; 32] {
    Sha256::new()
        .chain_update(digest)
        .chain_update(code)
        .finalize()
        .into()
}

/// An entry is native code followed by its checksum. One that is damaged, or that another user could
/// have written, is a miss.
#[allow(unsafe_code)]
fn read_cached(engine: &wasmtime::Engine, path: &Path, digest: &str) -> Option<Component> {
    let (mut file, mut entry) = (std::fs::File::open(path).ok()?, Vec::new());
    file.metadata().ok().filter(|found| {
        found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0
    })?;
    file.read_to_end(&mut entry).ok()?;
    let (code, sum) = entry.split_last_chunk::<32>()?;
    // SAFETY: only this user has written the file, in a directory that no grant opens to a plugin, and
    // the checksum shows that the bytes are as `compile` wrote them.
    (checksum(digest, code) == *sum)
        .then(|| unsafe { Component::deserialize(engine, code) }.ok())?
}
