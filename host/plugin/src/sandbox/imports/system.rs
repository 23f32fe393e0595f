//! What every plugin has: a log, a clock, randomness and small notes.

use std::time::{SystemTime, UNIX_EPOCH};

use raylift_core::text::shorten;

use super::{ImportResult, answer};
use crate::bindings::raylift::provider::{credentials, system};
use crate::component::label;
use crate::credentials::Description;
use crate::sandbox::call::{MAX_RANDOM_BYTES, Sandbox};

impl system::Host for Sandbox {
    async fn log(&mut self, level: system::Level, message: String) -> wasmtime::Result<()> {
        self.charge_log(&message)?;
        let line = format!(
            "{}: {}",
            label(&self.plugin.manifest),
            self.reporter.clean(&message)
        );
        match level {
            system::Level::Warning if !self.warnings.insert(line.clone()) => {}
            system::Level::Warning => self.reporter.warn(line, None),
            system::Level::Info => self.reporter.trace(&self.plugin.manifest.name, message),
            system::Level::Debug | system::Level::Other => tracing::debug!("{line}"),
        }
        Ok(())
    }

    async fn panicked(&mut self, message: String) -> wasmtime::Result<()> {
        self.panic = Some(shorten(&self.reporter.clean(&message), 2000));
        Ok(())
    }

    async fn now_ms(&mut self) -> wasmtime::Result<u64> {
        Ok(SystemTime::now()
            .duration_since(UNIX_EPOCH)?
            .as_millis()
            .try_into()?)
    }

    async fn random(&mut self, length: u32) -> wasmtime::Result<Vec<u8>> {
        wasmtime::ensure!(
            length <= MAX_RANDOM_BYTES,
            "it asked for more than {MAX_RANDOM_BYTES} random bytes"
        );
        let mut bytes = vec![0; length as usize];
        getrandom::fill(&mut bytes).map_err(wasmtime::Error::msg)?;
        Ok(bytes)
    }

    async fn variable(&mut self, name: String) -> wasmtime::Result<Option<String>> {
        let capabilities = self
            .capabilities()
            .ok()
            .filter(|capabilities| capabilities.grants.variables.contains(&name));
        Ok(capabilities.and_then(|capabilities| capabilities.host.env.variable(&name)))
    }

    async fn get_state(&mut self, key: String) -> wasmtime::Result<Option<String>> {
        let Ok(capabilities) = self.capabilities() else {
            return Ok(None);
        };
        Ok(capabilities.notes.get(&key).unwrap_or_default())
    }

    async fn set_state(&mut self, key: String, value: Option<String>) -> ImportResult<()> {
        answer(
            self.capabilities()
                .and_then(|capabilities| capabilities.notes.set(&key, value.as_deref())),
        )
    }
}

impl credentials::Host for Sandbox {
    async fn describe(&mut self, name: String) -> ImportResult<credentials::Description> {
        let describe = async {
            let capabilities = self.capabilities()?;
            let request = capabilities.grants.credential(&name)?;
            let Description {
                server,
                namespace,
                account,
            } = capabilities.credentials.describe(&name, request).await?;
            Ok(credentials::Description {
                server,
                namespace,
                account,
                extra: String::new(),
            })
        };
        answer(describe.await)
    }
}
