//! Everything outside the sandbox, behind one trait.

use crate::wit::raylift::provider as imports;
use crate::wit::raylift::provider::http::{Request, Response};
use crate::wit::raylift::provider::process;
use crate::{Credential, Error, ErrorKind, Level, Result, ssh};

/// The host's capabilities. `wit/capabilities.wit` has the contract of each.
pub trait Host {
    fn log(&self, level: Level, message: &str);
    fn now_ms(&self) -> u64;
    fn random(&self, length: u32) -> Vec<u8>;
    fn random_hex(&self, bytes: u32) -> String {
        self.random(bytes)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }
    fn variable(&self, name: &str) -> Option<String>;
    fn state(&self, key: &str) -> Option<String>;
    fn set_state(&self, key: &str, value: Option<&str>) -> Result<()>;

    /// Sends the requests at once, and answers in their order.
    fn send(&self, requests: &[Request]) -> Vec<Result<Response>>;
    fn credential(&self, name: &str) -> Result<Credential>;

    /// Runs the commands at once, and answers in their order.
    fn ssh(&self, commands: &[ssh::Command]) -> Vec<Result<ssh::Output>>;
    fn key_pair(&self, name: &str) -> Result<String>;

    fn paths(&self) -> Result<process::Directories>;
    fn which(&self, program: &str) -> Result<Option<String>>;
    fn free_ports(&self, count: u8) -> Result<Vec<u16>>;
    fn is_port_free(&self, port: u16) -> Result<bool>;
    fn spawn(
        &self,
        name: &str,
        note: &str,
        files: &[(String, String)],
        command: Option<&process::Command>,
    ) -> Result<()>;
    fn set_note(&self, name: &str, note: &str) -> Result<()>;
    fn trees(&self) -> Result<Vec<process::Tree>>;
    fn kill(&self, names: &[String]) -> Result<()>;

    /// Sends one request, and turns a status outside 200-299 into an error of the fitting kind.
    fn send_one(&self, request: Request) -> Result<Response> {
        let missing = || Err(Error::new(ErrorKind::Other, "the host gave no response"));
        self.send(&[request])
            .pop()
            .unwrap_or_else(missing)?
            .success()
    }
}

/// The real host, as a component imports it.
pub(crate) struct Imported;

impl Host for Imported {
    fn log(&self, level: Level, message: &str) {
        imports::system::log(level, message);
    }
    fn now_ms(&self) -> u64 {
        imports::system::now_ms()
    }
    fn random(&self, length: u32) -> Vec<u8> {
        imports::system::random(length)
    }
    fn variable(&self, name: &str) -> Option<String> {
        imports::system::variable(name)
    }
    fn state(&self, key: &str) -> Option<String> {
        imports::system::get_state(key)
    }
    fn set_state(&self, key: &str, value: Option<&str>) -> Result<()> {
        imports::system::set_state(key, value)
    }
    fn send(&self, requests: &[Request]) -> Vec<Result<Response>> {
        imports::http::send(requests)
    }
    fn credential(&self, name: &str) -> Result<Credential> {
        imports::credentials::describe(name)
    }
    fn ssh(&self, commands: &[ssh::Command]) -> Vec<Result<ssh::Output>> {
        imports::ssh::run(commands)
    }
    fn key_pair(&self, name: &str) -> Result<String> {
        imports::ssh::key_pair(name)
    }
    fn paths(&self) -> Result<process::Directories> {
        imports::process::paths()
    }
    fn which(&self, program: &str) -> Result<Option<String>> {
        imports::process::which(program)
    }
    fn free_ports(&self, count: u8) -> Result<Vec<u16>> {
        imports::process::free_ports(count)
    }
    fn is_port_free(&self, port: u16) -> Result<bool> {
        imports::process::is_port_free(port)
    }
    fn spawn(
        &self,
        name: &str,
        note: &str,
        files: &[(String, String)],
        command: Option<&process::Command>,
    ) -> Result<()> {
        imports::process::spawn(name, note, files, command)
    }
    fn set_note(&self, name: &str, note: &str) -> Result<()> {
        imports::process::set_note(name, note)
    }
    fn trees(&self) -> Result<Vec<process::Tree>> {
        imports::process::trees()
    }
    fn kill(&self, names: &[String]) -> Result<()> {
        imports::process::kill(names)
    }
}
