//! What a command works with: a service, the user's terminal, and the global flags.

use std::fs::File;
use std::io::{BufRead, IsTerminal, Write};
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Question, QuestionKind, Result, Run};
use raylift_core::shell::quote;
use raylift_runtime::{Confirm, LocalRuns, LocalService, Runs, Service};
use raylift_sys::{Reporter, UserScope};
use serde::Serialize;
use serde_json::Value;

use crate::client::Client;
use crate::environment::{DESCRIPTORS, environment, inherited, raise_descriptor_limit};
use crate::options::{Global, LogColor};
use crate::output;
use crate::progress::Progress;
use crate::spool::Spool;

pub(crate) static BUILTINS: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/builtins.rs"));

#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) user: Arc<UserScope>,
    pub(crate) reporter: Reporter,
    /// For what is done from this machine even while the user is logged in to a server.
    pub(crate) local: LocalService,
    pub(crate) local_runs: LocalRuns,
    /// The runs that had no watcher until this command began.
    pub(crate) resumed_runs: Vec<Run>,
    pub(crate) progress: Arc<Progress>,
    pub(crate) json: bool,
    pub(crate) quiet_failure: bool,
    /// Where the user is logged in, or why that cannot be read.
    server: Result<Option<Client>>,
    /// As `--tenant` names it.
    pub(crate) tenant: Option<String>,
}

impl Context {
    pub(crate) fn new(global: &Global, events: Option<File>) -> Result<Self> {
        if global.log_color != LogColor::Auto {
            console::set_colors_enabled(global.log_color == LogColor::True);
            console::set_colors_enabled_stderr(global.log_color == LogColor::True);
        }
        if global.verbose > 1 {
            use tracing_subscriber::prelude::*;
            let own = tracing_subscriber::filter::Targets::new()
                .with_target("raylift", tracing::Level::DEBUG);
            tracing_subscriber::fmt()
                .with_max_level(tracing::Level::DEBUG)
                .with_writer(std::io::stderr)
                .finish()
                .with(own)
                .init();
        }
        raise_descriptor_limit(DESCRIPTORS);
        let progress = Arc::new(Progress::new(global, events));
        let sink = progress.clone();
        let reporter = Reporter::new(Box::new(move |event| sink.show(event)));
        let local = LocalService::for_user(environment()?, BUILTINS, reporter.clone())?;
        let server = if global.no_server {
            Ok(None)
        } else {
            Client::find(&local.catalog(), global.tenant.clone(), global.verbose > 0)
        };
        Ok(Self {
            user: local.env().local()?.clone(),
            reporter,
            local_runs: LocalRuns::of(&local),
            resumed_runs: Vec::new(),
            local,
            progress,
            json: global.json,
            quiet_failure: global.quiet_failure,
            server,
            tenant: global.tenant.clone(),
        })
    }

    /// Ends a command with its result, as JSON or as text. Empty text prints nothing.
    pub(crate) fn result(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> u8 {
        self.progress.finish();
        if self.json {
            output::json(value);
        } else if let text = text()
            && !text.is_empty()
        {
            output::out(text.trim_end());
        }
        0
    }

    /// Ends a command with an error, where its document has keys of its own.
    pub(crate) fn failure(&self, error: &Error, document: &Value) -> u8 {
        self.progress.finish();
        output::report(error, self.json.then_some(document), self.quiet_failure)
    }

    /// The server's if the user is logged in to one, and otherwise the local one.
    pub(crate) fn service(&self) -> Result<&dyn Service> {
        Ok(self
            .server()?
            .map_or(&self.local as &dyn Service, |server| server))
    }

    pub(crate) fn runs(&self) -> Result<&dyn Runs> {
        Ok(self
            .server()?
            .map_or(&self.local_runs as &dyn Runs, |server| server))
    }

    /// None for a user who works from this machine.
    pub(crate) fn server(&self) -> Result<Option<&Client>> {
        self.server
            .as_ref()
            .map(Option::as_ref)
            .map_err(Error::clone)
    }

    pub(crate) fn require_server(&self) -> Result<&Client> {
        self.server()?.ok_or_else(|| {
            Error::new(ErrorKind::Usage, "this command is for a server")
                .hint("run `raylift login URL` first")
        })
    }

    /// Fails for a user who is logged in, and would take this machine for the server.
    pub(crate) fn require_no_server(&self, what: &str) -> Result<()> {
        let Some(server) = self.server()? else {
            return Ok(());
        };
        let message = format!(
            "{what} does not work through a server, and you are logged in to `{}`",
            server.url()
        );
        Err(Error::new(ErrorKind::Usage, message)
            .hint("add `--no-server` to work from this machine"))
    }

    /// Opened before anything else is, which could take the same number.
    pub(crate) fn events(global: &Global) -> Result<Option<File>> {
        global.events_fd.map(inherited).transpose()
    }

    /// How to ask the user, unless the answer is yes already.
    pub(crate) fn confirm(&self, yes: bool) -> Option<Confirm> {
        (!yes).then(|| self.asker("-y"))
    }

    /// Goes on only with the user's permission, which `flag` has `given` or a question gets.
    pub(crate) fn require(&self, given: bool, question: &str, flag: &'static str) -> Result<()> {
        if given || self.asker(flag)(&Question::new(QuestionKind::Other, question, []))? {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Cancelled, "cancelled"))
        }
    }

    pub(crate) fn can_ask(&self) -> bool {
        std::io::stdin().is_terminal()
    }

    fn asker(&self, flag: &'static str) -> Confirm {
        let progress = self.progress.clone();
        let ask = move |Question { text: question, .. }: &Question| {
            if !std::io::stdin().is_terminal() {
                return Err(Error::new(
                    ErrorKind::Usage,
                    format!("there is no terminal on which to ask: {question}"),
                )
                .hint(format!("pass `{flag}` to say yes")));
            }
            progress.time("waiting for your answer");
            progress.suspend(|| {
                write!(
                    std::io::stderr(),
                    "{} [y/N] ",
                    console::style(question).for_stderr().bold()
                )?;
                let answer = std::io::stdin()
                    .lock()
                    .lines()
                    .next()
                    .transpose()?
                    .unwrap_or_default();
                progress.time("going on");
                Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
            })
        };
        Arc::new(ask)
    }

    pub(crate) fn spool(&self) -> Spool {
        Spool::new(&self.local.env().dirs.cache)
    }

    /// Who this is, for the record of a job.
    pub(crate) fn submitter(&self) -> String {
        format!("{}@{}", self.local.env().user, self.local.env().hostname)
    }

    /// This program as the user can type it.
    pub(crate) fn program(&self) -> String {
        let env = self.local.env();
        let on_path = self.user.variables.get("PATH").and_then(|path| {
            std::env::split_paths(path)
                .find_map(|directory| directory.join("raylift").canonicalize().ok())
        });
        if on_path == env.program.canonicalize().ok() {
            "raylift".into()
        } else {
            quote(&env.program.display().to_string())
        }
    }
}
