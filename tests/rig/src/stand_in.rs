//! A Python program that plays a service, and is steered by lines of JSON.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use serde_json::{Value, json};

use crate::{checkout, ray_venv};

/// A directory that `cargo xtask test` has filled.
pub(crate) fn tools(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .expect("the xtask has set it")
        .into()
}

/// A program that answers each line of JSON with another.
pub struct Dialogue(Mutex<Child>);

impl Dialogue {
    pub fn start(command: &mut Command) -> Self {
        Self(Mutex::new(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        ))
    }

    pub fn say(&self, words: &Value) -> Value {
        let (mut child, mut line) = (self.0.lock().unwrap(), String::new());
        writeln!(child.stdin.as_mut().unwrap(), "{words}").unwrap();
        BufReader::new(child.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        serde_json::from_str(&line).expect("the program has ended")
    }
}

pub struct StandIn(Dialogue);

impl StandIn {
    /// `name` is its directory under `tests/stand-ins`.
    pub(crate) fn start(python: impl AsRef<Path>, name: &str, args: &[&str]) -> Self {
        let (all, mut command) = (
            checkout().join("tests/stand-ins"),
            Command::new(python.as_ref()),
        );
        let ray = ray_venv()
            .map(|venv| format!("{}/bin:", venv.display()))
            .unwrap_or_default();
        command
            .env("PATH", ray + &std::env::var("PATH").unwrap())
            .env("PYTHONPATH", all.join("common"));
        let stand_in = Self(Dialogue::start(
            command.arg("-B").arg(all.join(name)).args(args),
        ));
        stand_in.set(json!({}));
        stand_in
    }

    /// Calls a method of the stand-in's `Control`.
    pub fn ask(&self, method: &str, arguments: Value) -> Value {
        self.0.say(&json!([method, arguments]))
    }

    pub fn set(&self, settings: Value) {
        self.ask("set", settings);
    }

    pub fn fault(&self, method: &str, kinds: Value) {
        self.ask("fault", json!({"method": method, "kinds": kinds}));
    }

    pub fn state(&self) -> Value {
        self.ask("state", json!({}))
    }

    /// The requests since this was last called.
    pub fn take_log(&self) -> Vec<Value> {
        serde_json::from_value(self.ask("take_log", json!({}))).unwrap()
    }
}

/// So every test also shows that no request was malformed, and that each of its faults was met.
impl Drop for StandIn {
    fn drop(&mut self) {
        let state = self.state();
        if std::thread::panicking() {
            eprintln!("the stand-in has refused {:#}", state["misuses"]);
        } else {
            assert_eq!(
                (&state["misuses"], &state["faults"]),
                (&json!([]), &json!([]))
            );
        }
    }
}
