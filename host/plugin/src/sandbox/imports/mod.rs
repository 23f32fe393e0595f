//! The functions that a plugin imports. Each asks its capabilities, which check the grants.

mod process;
mod system;

use std::sync::atomic::AtomicUsize;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use raylift_core::api::{Error, ErrorCode, ErrorKind, Result};
use raylift_remote::ssh::key_pair;
use raylift_sys::lock;

use super::call::Sandbox;
use crate::bindings::raylift::provider::{http, ssh, types};

/// What an import returns: the outer error ends the call, and the inner one is the plugin's to handle.
pub(crate) type ImportResult<T> = wasmtime::Result<Result<T, types::Error>>;

/// A fault of this machine ends the call, so that no plugin takes it for a dead machine.
pub(crate) fn answer<T>(result: Result<T>) -> ImportResult<T> {
    match result {
        Err(error) if error.kind == ErrorKind::Local => Err(wasmtime::Error::new(error)),
        other => Ok(other.map_err(Error::into)),
    }
}

impl types::Host for Sandbox {}

impl http::Host for Sandbox {
    async fn send(
        &mut self,
        requests: Vec<http::Request>,
    ) -> wasmtime::Result<Vec<Result<http::Response, types::Error>>> {
        let (capabilities, received) = (&self.capabilities(), &AtomicUsize::new(0));
        let is_listing = self.call == "list";
        let send = move |request: http::Request| async move {
            let capabilities = capabilities.clone()?;
            if let Some(name) = request
                .credential
                .as_ref()
                .filter(|name| is_listing && capabilities.grants.credential(name).is_ok())
            {
                lock(&capabilities.credentials.used_to_list).insert(name.clone());
            }
            capabilities
                .send(request, received)
                .await
                .inspect_err(|error| {
                    if error.code == Some(ErrorCode::NotPermitted) {
                        *lock(&capabilities.last_refusal) = Some(error.message.clone());
                    }
                })
        };
        let fetch = |request| async move { answer(send(request).await) };
        stream::iter(requests)
            .map(fetch)
            .buffered(AT_ONCE)
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .collect()
    }
}

const AT_ONCE: usize = 64;

impl ssh::Host for Sandbox {
    async fn run(
        &mut self,
        commands: Vec<ssh::Command>,
    ) -> wasmtime::Result<Vec<Result<ssh::Output, types::Error>>> {
        wasmtime::ensure!(
            commands.len() <= MAX_COMMANDS,
            "it ran more than {MAX_COMMANDS} commands at once"
        );
        let capabilities = &self.capabilities();
        let run = |command| async move {
            answer(async { capabilities.clone()?.run(command).await }.await)
        };
        join_all(commands.into_iter().map(run))
            .await
            .into_iter()
            .collect()
    }

    async fn key_pair(&mut self, name: String) -> ImportResult<String> {
        let public_half = async {
            let capabilities = self.capabilities()?;
            capabilities.grants.permit_ssh(None)?;
            key_pair::public_half(&capabilities.host.env, &capabilities.plugin, &name).await
        };
        answer(public_half.await)
    }
}

const MAX_COMMANDS: usize = 10_000;
