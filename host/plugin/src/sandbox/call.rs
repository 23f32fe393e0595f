//! The state of one call: a fresh store, with its limits and its permissions.

use std::sync::Arc;
use std::time::Duration;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::text::shorten;
use raylift_sys::Reporter;
use raylift_sys::settings::PluginLimits;
use wasmtime::component::ResourceTable;
use wasmtime::{ResourceLimiter, Store, Trap, UpdateDeadline, bail};
use wasmtime_wasi::p2::pipe::MemoryOutputPipe;
use wasmtime_wasi::{FsPerms, WasiCtx, WasiCtxView, WasiView};

use super::Plugin;
use crate::capabilities::Capabilities;
use crate::component::{fault, label};
use crate::engine::TICK;

const MAX_TABLE_ELEMENTS: usize = 100_000;
const MAX_HANDLES: usize = 1000;
/// A tenant's calls together may have the memory of so many.
const FULL_CALLS: usize = 4;
pub(crate) const MAX_RANDOM_BYTES: u32 = 4096;

pub(crate) struct Sandbox {
    pub reporter: Reporter,
    pub plugin: Arc<Plugin>,
    /// None for the calls that have no capabilities.
    capabilities: Option<Arc<Capabilities>>,
    /// The name of the function that is being called.
    pub call: &'static str,
    pub panic: Option<String>,
    /// Those of this call, so that each is shown once.
    pub warnings: std::collections::HashSet<String>,
    limits: PluginLimits,
    memory_bytes: usize,
    log_bytes: usize,
    ticks: u32,
    output: MemoryOutputPipe,
    wasi: WasiCtx,
    handles: ResourceTable,
}

impl Sandbox {
    /// Also gives back the tick that passes while the plugin waits for the host.
    pub(crate) fn capabilities(&mut self) -> Result<Arc<Capabilities>> {
        self.ticks = self.ticks.saturating_sub(1);
        self.capabilities
            .clone()
            .ok_or_else(|| Error::new(ErrorKind::Denied, "this call has no capabilities"))
    }

    pub(crate) fn charge_log(&mut self, message: &str) -> wasmtime::Result<()> {
        // An empty line costs the reader something too.
        self.log_bytes += message.len() + 64;
        if self.log_bytes > usize::from(self.limits.log_kib) << 10 {
            bail!("it logged past its limit of {} KiB", self.limits.log_kib);
        }
        Ok(())
    }

    fn grow(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        let limit = usize::from(self.limits.memory_mib) << 20;
        if self.memory_bytes.saturating_add(bytes) > limit {
            bail!(
                "it passed its memory limit of {} MiB",
                self.limits.memory_mib
            );
        }
        self.memory_bytes += bytes;
        let limiter = self.plugin.runner.limiter.as_ref();
        if limiter.is_some_and(|limiter| limiter.grow(bytes) > FULL_CALLS * limit) {
            bail!(
                "the tenant's plugins together passed their memory limit of {} MiB",
                (FULL_CALLS * limit) >> 20
            );
        }
        Ok(true)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if let Some(limiter) = &self.plugin.runner.limiter {
            limiter.free(self.memory_bytes);
        }
    }
}

/// Counts all of an instance's memories and tables together.
impl ResourceLimiter for Sandbox {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(desired - current)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        Ok(desired <= MAX_TABLE_ELEMENTS && self.grow((desired - current) * size_of::<usize>())?)
    }

    fn instances(&self) -> usize {
        200
    }

    fn memories(&self) -> usize {
        8
    }
}

impl WasiView for Sandbox {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView {
            ctx: &mut self.wasi,
            table: &mut self.handles,
        }
    }
}

fn wasi(capabilities: Option<&Capabilities>, output: &MemoryOutputPipe) -> Result<WasiCtx> {
    let mut wasi = WasiCtx::builder();
    wasi.stdout(output.clone())
        .stderr(output.clone())
        .max_random_size(MAX_RANDOM_BYTES.into());
    wasi.allow_tcp(false)
        .allow_udp(false)
        .allow_ip_name_lookup(false);
    let Some(capabilities) = capabilities else {
        return Ok(wasi.build());
    };
    for (name, value) in capabilities
        .grants
        .variables
        .iter()
        .filter_map(|name| Some((name, capabilities.host.env.variable(name)?)))
    {
        wasi.env(name, value);
    }
    let dirs = &capabilities.host.env.dirs;
    for directory in &capabilities.grants.directories {
        let path = fs_err::canonicalize(capabilities.host.env.local()?.resolve(&directory.path))?;
        // These hold secrets, grants and native code.
        let own = [
            &dirs.config,
            &dirs.data,
            &dirs.state,
            &dirs.cache,
            &dirs.runtime,
        ]
        .map(|own| own.canonicalize().unwrap_or(own.clone()));
        if own
            .iter()
            .any(|own| own.starts_with(&path) || path.starts_with(own))
        {
            return Err(Error::new(
                ErrorKind::Denied,
                format!(
                    "may not open `{}`, which overlaps raylift's own files",
                    directory.path
                ),
            ));
        }
        let access = if directory.writable {
            FsPerms::ReadWrite
        } else {
            FsPerms::ReadOnly
        };
        wasi.preopened_dir(&path, &directory.path, access)
            .map_err(|error| {
                Error::new(
                    ErrorKind::Local,
                    format!("cannot open `{}`: {error}", path.display()),
                )
            })?;
    }
    Ok(wasi.build())
}

/// One call of a plugin.
pub(crate) struct PluginCall {
    pub(super) store: Store<Sandbox>,
}

impl PluginCall {
    pub(crate) fn new(
        reporter: &Reporter,
        plugin: &Arc<Plugin>,
        capabilities: Option<&Arc<Capabilities>>,
        name: &'static str,
    ) -> Result<Self> {
        let limits = plugin.runner.limits;
        let output = MemoryOutputPipe::new(usize::from(limits.log_kib) << 10);
        let wasi = wasi(capabilities.map(Arc::as_ref), &output)
            .map_err(|error| error.context(label(&plugin.manifest)))?;
        let mut handles = ResourceTable::new();
        handles.set_max_capacity(MAX_HANDLES);
        let (reporter, capabilities) = (reporter.clone(), capabilities.cloned());
        let sandbox = Sandbox {
            reporter,
            plugin: plugin.clone(),
            capabilities,
            call: name,
            panic: None,
            warnings: Default::default(),
            limits,
            memory_bytes: 0,
            log_bytes: 0,
            ticks: 0,
            output,
            wasi,
            handles,
        };

        let mut store = Store::new(plugin.exports.engine(), sandbox);
        store.limiter(|sandbox| sandbox);
        store.set_hostcall_fuel(limits.reply_bytes());
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(move |mut store| {
            store.data_mut().ticks += 1;
            if TICK * store.data().ticks > Duration::from_millis(limits.compute_ms.into()) {
                bail!(
                    "it computed past its time limit of {} ms",
                    limits.compute_ms
                );
            }
            Ok(UpdateDeadline::Yield(1))
        });
        Ok(Self { store })
    }

    pub(super) fn time_limit(&self) -> Duration {
        Duration::from_millis(self.store.data().limits.call_ms.into())
    }

    /// Turns a trap, or no answer in time, into an error that names the plugin.
    pub(super) fn finish<T>(self, outcome: Option<wasmtime::Result<T>>) -> Result<T> {
        let sandbox = self.store.data();
        let printed = sandbox
            .reporter
            .clean(&String::from_utf8_lossy(&sandbox.output.contents()));
        printed
            .lines()
            .for_each(|line| sandbox.reporter.trace(&sandbox.plugin.manifest.name, line));
        let problem = match outcome {
            Some(Ok(value)) => return Ok(value),
            Some(Err(error)) if error.is::<Error>() => {
                return Err(error.downcast().expect("the type was checked"));
            }
            None => format!(
                "it gave no answer within its time limit of {} ms",
                sandbox.limits.call_ms
            ),
            Some(Err(error)) => match (&sandbox.panic, error.downcast_ref::<Trap>()) {
                (Some(panic), _) => format!("it {}", panic.replacen('\n', " ", 1)),
                // Other languages print their stack before they trap.
                (None, Some(trap)) => {
                    let last: Vec<_> = printed
                        .lines()
                        .rev()
                        .take(20)
                        .map(|line| shorten(line, 300))
                        .collect();
                    format!(
                        "it crashed: {trap}\n{}",
                        last.into_iter().rev().collect::<Vec<_>>().join("\n")
                    )
                }
                (None, None) if error.root_cause().to_string().contains("fuel") => {
                    format!(
                        "it handed over more than its limit of {} MiB",
                        sandbox.limits.reply_mib
                    )
                }
                (None, None) => error.root_cause().to_string(),
            },
        };
        Err(fault(
            &sandbox.plugin.manifest,
            &format!(
                "`{}` failed: {}",
                sandbox.call,
                sandbox.reporter.clean(problem.trim_end())
            ),
        ))
    }
}
