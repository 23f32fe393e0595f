//! A host for a provider's native tests.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use serde_json::Value;

use crate::http::{Request, Response};
use crate::{Cluster, Credential, Error, ErrorKind, Host, Level, Provider, Result, process, ssh};

/// Answers HTTP and SSH from a script, and keeps state and process trees in memory.
///
/// It panics on a call that the script does not have next, and when it is dropped with calls
/// left over.
///
/// ```
/// use raylift_sdk::http::Request;
/// use raylift_sdk::testing::FakeHost;
/// use raylift_sdk::{ErrorKind, Host};
/// use serde_json::json;
///
/// let host = FakeHost::default();
/// host.expect_http("POST", "https://acme.example/hosts", 429, json!("slow down"));
/// let sent = host.send_one(Request::post("https://acme.example/hosts").json(&json!({"name": "a"})));
/// assert_eq!(sent.unwrap_err().kind, ErrorKind::Throttled);
/// assert_eq!(host.bodies(), [json!({"name": "a"})]);
/// ```
#[derive(Default)]
pub struct FakeHost {
    pub variables: BTreeMap<String, String>,
    /// The programs on `PATH`, by name.
    pub programs: BTreeMap<String, String>,
    pub trees: RefCell<Vec<process::Tree>>,
    /// What the provider did, in order.
    pub requests: RefCell<Vec<Request>>,
    pub ssh_commands: RefCell<Vec<ssh::Command>>,
    pub spawned: RefCell<Vec<process::Command>>,
    pub logs: RefCell<Vec<String>>,
    http_script: RefCell<VecDeque<(String, Result<Response>)>>,
    ssh_script: RefCell<VecDeque<(String, Result<ssh::Output>)>>,
    state: RefCell<BTreeMap<String, String>>,
}

impl FakeHost {
    /// The cluster that a provider is given for this cluster file. It is named `test` by default.
    pub fn cluster<P: Provider>(&self, config: Value) -> Cluster<'_, P> {
        let name = config["cluster_name"].as_str().unwrap_or("test").to_owned();
        Cluster::new(name, config, self).expect("the config should fit the provider's types")
    }

    /// Expects this request next, and answers it with JSON.
    pub fn expect_http(&self, method: &str, url: &str, status: u16, body: Value) {
        self.expect_response(
            method,
            url,
            Ok(Response {
                status,
                headers: Vec::new(),
                body: body.to_string().into(),
            }),
        );
    }

    /// For a response with headers or another body, or for the error of a request that gets none.
    pub fn expect_response(&self, method: &str, url: &str, response: Result<Response>) {
        self.http_script
            .borrow_mut()
            .push_back((format!("{method} {url}"), response));
    }

    /// The JSON body of each request so far, with `null` where it had none.
    pub fn bodies(&self) -> Vec<Value> {
        self.requests
            .borrow()
            .iter()
            .map(|request| serde_json::from_slice(&request.body).unwrap_or_default())
            .collect()
    }

    /// Expects a command on `host`, which prints `stdout` or cannot be run.
    pub fn expect_ssh(&self, host: &str, stdout: Result<&str>) {
        let output = stdout.map(|stdout| ssh::Output {
            status: 0,
            stdout: stdout.to_owned(),
            stderr: String::new(),
        });
        self.ssh_script
            .borrow_mut()
            .push_back((host.to_owned(), output));
    }
}

fn next<T>(script: &RefCell<VecDeque<(String, T)>>, call: &str) -> T {
    let (expected, answer) = script
        .borrow_mut()
        .pop_front()
        .unwrap_or_else(|| panic!("unexpected call: {call}"));
    assert_eq!(
        call, expected,
        "the provider made another call than the script has next"
    );
    answer
}

impl Drop for FakeHost {
    fn drop(&mut self) {
        let mut left: Vec<_> = self
            .http_script
            .take()
            .into_iter()
            .map(|(call, _)| call)
            .collect();
        left.extend(self.ssh_script.take().into_iter().map(|(call, _)| call));
        assert!(
            left.is_empty() || std::thread::panicking(),
            "expected calls were not made: {left:?}"
        );
    }
}

impl Host for FakeHost {
    fn log(&self, _: Level, message: &str) {
        self.logs.borrow_mut().push(message.to_owned());
    }

    fn now_ms(&self) -> u64 {
        1_700_000_000_000
    }

    fn random(&self, length: u32) -> Vec<u8> {
        (1..=u8::MAX).cycle().take(length as usize).collect()
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.variables.get(name).cloned()
    }

    fn state(&self, key: &str) -> Option<String> {
        self.state.borrow().get(key).cloned()
    }

    fn set_state(&self, key: &str, value: Option<&str>) -> Result<()> {
        match value {
            Some(value) => self
                .state
                .borrow_mut()
                .insert(key.to_owned(), value.to_owned()),
            None => self.state.borrow_mut().remove(key),
        };
        Ok(())
    }

    fn send(&self, requests: &[Request]) -> Vec<Result<Response>> {
        self.requests.borrow_mut().extend_from_slice(requests);
        let answer = |request: &Request| {
            next(
                &self.http_script,
                &format!("{} {}", request.method, request.url),
            )
        };
        requests.iter().map(answer).collect()
    }

    fn credential(&self, _: &str) -> Result<Credential> {
        Ok(Credential {
            server: None,
            namespace: None,
            account: None,
            extra: String::new(),
        })
    }

    fn ssh(&self, commands: &[ssh::Command]) -> Vec<Result<ssh::Output>> {
        self.ssh_commands.borrow_mut().extend_from_slice(commands);
        commands
            .iter()
            .map(|command| next(&self.ssh_script, &command.host))
            .collect()
    }

    fn key_pair(&self, name: &str) -> Result<String> {
        Ok(format!("ssh-ed25519 AAAA {name}"))
    }

    fn paths(&self) -> Result<process::Directories> {
        Ok(process::Directories {
            cluster: "/cluster".into(),
            cache: "/cache".into(),
        })
    }

    fn which(&self, program: &str) -> Result<Option<String>> {
        Ok(self.programs.get(program).cloned())
    }

    fn free_ports(&self, count: u8) -> Result<Vec<u16>> {
        Ok((20_001..).take(count.into()).collect())
    }

    fn is_port_free(&self, _: u16) -> Result<bool> {
        Ok(true)
    }

    fn spawn(
        &self,
        name: &str,
        note: &str,
        _: &[(String, String)],
        command: Option<&process::Command>,
    ) -> Result<()> {
        let mut trees = self.trees.borrow_mut();
        if trees.iter().all(|tree| tree.name != name) {
            self.spawned.borrow_mut().extend(command.cloned());
            trees.push(process::Tree {
                name: name.to_owned(),
                directory: format!("/cluster/{name}"),
                note: note.to_owned(),
                programs: command
                    .iter()
                    .map(|command| command.program.clone())
                    .collect(),
                exit_status: None,
                output: String::new(),
            });
        }
        Ok(())
    }

    fn set_note(&self, name: &str, note: &str) -> Result<()> {
        let mut trees = self.trees.borrow_mut();
        let tree = trees.iter_mut().find(|tree| tree.name == name);
        note.clone_into(
            &mut tree
                .ok_or_else(|| Error::new(ErrorKind::NotFound, name))?
                .note,
        );
        Ok(())
    }

    fn trees(&self) -> Result<Vec<process::Tree>> {
        Ok(self.trees.borrow().clone())
    }

    fn kill(&self, names: &[String]) -> Result<()> {
        self.trees
            .borrow_mut()
            .retain(|tree| !names.contains(&tree.name));
        Ok(())
    }
}
