//! The `raylift` command. It is the only code that prints, or reads the user's environment.

mod client;
mod commands;
mod context;
mod environment;
mod options;
mod output;
mod progress;
mod render;
mod spool;
mod timings;
mod transfers;
mod usage;

use std::process::ExitCode;

use clap::Parser;
use raylift_core::api::Error;

use crate::commands::{Cli, Command};
use crate::context::Context;

/// A server spends a third of its time in glibc's allocator, on JSON trees and plugins' replies.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

/// This process as a cluster's controller. `up` and `status` pass on what it prints.
fn control(action: &str, directory: &std::path::Path) -> ExitCode {
    environment::raise_descriptor_limit(environment::DESCRIPTORS);
    let run = || {
        runtime()?.block_on(raylift_runtime::control(
            environment::environment()?,
            context::BUILTINS,
            action,
            directory,
        ))
    };
    let Err::<_, Error>(error) = run() else {
        return ExitCode::SUCCESS;
    };
    output::err(&error.message);
    error
        .hint
        .iter()
        .filter(|_| action != "run")
        .for_each(|hint| output::err(format!("{}{hint}", raylift_runtime::HINT_FIELD)));
    ExitCode::FAILURE
}

/// This process as a run's watcher. What goes wrong is in the run's record and its events.
fn watch(id: &str) -> ExitCode {
    environment::raise_descriptor_limit(environment::DESCRIPTORS);
    let run = || {
        let (env, reporter) = (environment::environment()?, raylift_sys::Reporter::silent());
        let service = raylift_runtime::LocalService::for_user(env, context::BUILTINS, reporter)?;
        runtime()?.block_on(raylift_runtime::LocalRuns::of(&service).watch_unattended(id))
    };
    run().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    if std::env::args_os()
        .nth(1)
        .is_some_and(|word| word == raylift_remote::process::supervisor::SUPERVISE)
    {
        return raylift_remote::process::supervisor::supervise()
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    if std::env::args_os()
        .nth(1)
        .is_some_and(|word| word == raylift_plugin::COMPILE)
    {
        return raylift_plugin::compile()
            .map_err(output::err)
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    if let [word, action, directory] = &std::env::args_os().skip(1).collect::<Vec<_>>()[..]
        && word == raylift_runtime::CONTROL
    {
        return control(&action.to_string_lossy(), directory.as_ref());
    }
    if let [word, id] = &std::env::args_os().skip(1).collect::<Vec<_>>()[..]
        && word == raylift_runtime::WATCH
    {
        return watch(&id.to_string_lossy());
    }
    // The YAML reader catches these, and reports the place in the file.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic
            .location()
            .is_some_and(|place| place.file().contains("libyaml-safer"))
        {
            report_panic(panic);
        }
    }));
    let words = commands::sort_words(std::env::args_os().collect());
    let Cli { command, global } = match Cli::try_parse_from(&words) {
        Ok(cli) => cli,
        Err(mistake) => return usage::report(mistake, &words).into(),
    };
    let run = || {
        let events = Context::events(&global)?;
        global.while_fd.map_or(Ok(()), environment::end_with)?;
        let runtime = if matches!(command, Command::Serve(_)) {
            commands::serve::runtime()
        } else {
            runtime()
        }?;
        let mut context = Context::new(&global, events)?;
        let resumed = runtime.block_on(context.local_runs.resume_runs());
        let resumed =
            resumed.map_err(|error| error.context("cannot go on with this machine's runs"));
        context.resumed_runs = context.reporter.tolerate(resumed).unwrap_or_default();
        let outcome = runtime.block_on(command.run(&context));
        context.progress.finish();
        // A question may still be waiting for its answer.
        runtime.shutdown_background();
        outcome
    };
    run()
        .unwrap_or_else(|error: Error| output::failure(&error, global.json, global.quiet_failure))
        .into()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    /// One line for each command and argument, hidden ones and aliases included.
    fn describe(command: &clap::Command, path: &str, lines: &mut Vec<String>) {
        lines.push(format!(
            "{path} {:?}",
            command.get_all_aliases().collect::<Vec<_>>()
        ));
        for argument in command.get_arguments() {
            let values: Vec<_> = argument
                .get_possible_values()
                .iter()
                .map(|value| value.get_name().to_owned())
                .collect();
            let name = argument
                .get_long()
                .map_or("(operand)".to_owned(), |long| format!("--{long}"));
            let (short, aliases) = (
                argument.get_short(),
                argument.get_all_aliases().unwrap_or_default(),
            );
            let defaults = argument.get_default_values();
            lines.push(format!(
                "{path} {name} {short:?} {aliases:?} {:?} {values:?} {defaults:?}",
                argument.get_action()
            ));
        }
        for child in command.get_subcommands() {
            describe(child, &format!("{path} {}", child.get_name()), lines);
        }
    }

    #[test]
    fn commands_and_flags_keep_their_names() {
        let mut lines = Vec::new();
        describe(&super::Cli::command(), "raylift", &mut lines);
        let (path, actual) = (
            raylift_rig::checkout().join("tests/golden/commands.txt"),
            lines.join("\n") + "\n",
        );
        if std::env::var_os("RAYLIFT_TEST_REWRITE").is_some() {
            std::fs::write(&path, &actual).unwrap();
        }
        assert_eq!(std::fs::read_to_string(path).unwrap(), actual);
    }
}
