//! The stand-in for Anyscale in `tests/stand-ins/anyscale`, and Anyscale's own client.

use std::ops::Deref;
use std::process::Command;

use serde_json::{Value, json};

use crate::stand_in::tools;
use crate::{Need, StandIn, User};

const PACKAGES: &str = "RAYLIFT_TEST_ANYSCALE";
const CLIENT: &str = "RAYLIFT_TEST_ANYSCALE_CLIENT";

pub struct Anyscale(StandIn);

impl Deref for Anyscale {
    type Target = StandIn;

    fn deref(&self) -> &StandIn {
        &self.0
    }
}

impl Anyscale {
    pub const NEED: Need = Need::Variable(PACKAGES);
    pub const NEED_CLIENT: Need = Need::Variable(CLIENT);
    pub const URL: &str = "http://127.0.0.1:8610";

    pub fn start() -> Self {
        Self(StandIn::start(
            "python3",
            "anyscale",
            &["8610", &tools(PACKAGES).to_string_lossy()],
        ))
    }

    /// As `anyscale login` does, for `first` or `second`.
    pub fn log_in(&self, user: &mut User, name: &str) {
        user.write(
            ".anyscale/credentials.json",
            json!({"cli_token": format!("aph0_{name}")}).to_string(),
        );
        user.variables
            .push(("ANYSCALE_HOST".into(), Self::URL.into()));
    }

    /// `anyscale workspace_v2`, with these words.
    pub fn client(user: &User, words: &str) -> Command {
        let mut command = user.program(tools(CLIENT).join("bin/anyscale"));
        command
            .env("PYTHONPATH", tools(CLIENT))
            .env("ANYSCALE_TELEMETRY_SAMPLE_RATE", "0");
        command.arg("workspace_v2").args(words.split(' '));
        command
    }

    /// A file for the cluster `c` in the project `lab`, with these keys in `provider`.
    pub fn cluster(mut provider: Value) -> Value {
        (provider["type"], provider["project"]) = ("anyscale".into(), "lab".into());
        json!({"cluster_name": "c", "provider": provider})
    }
}
