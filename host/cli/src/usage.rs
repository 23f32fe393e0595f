//! A mistake on the command line, in the form of every other error.

use clap::error::{ContextValue, ErrorKind as Mistake};
use raylift_core::api::{Error, ErrorKind};

use crate::output;

/// Returns the exit status. `--help` and `--version` come here too.
pub(crate) fn report(mistake: clap::Error, words: &[std::ffi::OsString]) -> u8 {
    let given = |flag| {
        std::env::args_os()
            .take_while(|word| word != "--")
            .any(|word| word == flag)
    };
    let mut error = reworded(&mistake);
    match mistake.kind() {
        Mistake::DisplayHelpOnMissingArgumentOrSubcommand if given("--json") => {
            error.message = "a command is missing".into();
        }
        Mistake::DisplayHelpOnMissingArgumentOrSubcommand
        | Mistake::DisplayHelp
        | Mistake::DisplayVersion => {
            // Only now is the full help worth the time that it takes to build.
            let full = crate::commands::help::grouped()
                .try_get_matches_from(words)
                .err();
            let mistake = full.unwrap_or(mistake);
            let _ = mistake.print();
            return if mistake.use_stderr() { 2 } else { 0 };
        }
        _ => {}
    }
    output::failure(&error, given("--json"), given("--quiet-failure"))
}

fn reworded(mistake: &clap::Error) -> Error {
    let mut text = mistake.to_string();
    for (_, value) in mistake.context() {
        let words = match value {
            ContextValue::String(word) => std::slice::from_ref(word),
            ContextValue::Strings(words) => words,
            _ => &[],
        };
        text = words.iter().fold(text, |text, word| {
            text.replace(&format!("'{word}'"), &format!("`{word}`"))
        });
    }
    let lines = || text.lines().map(str::trim);
    let message = lines()
        .take_while(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    let usage = lines().find_map(|line| line.strip_prefix("Usage: "));
    let help = usage.map_or("`--help` lists the flags".to_owned(), |usage| {
        format!("the form is `{usage}`; see `--help`")
    });
    let tips = lines()
        .filter_map(|line| line.strip_prefix("tip: "))
        .map(|tip| tip.replace('\'', "`"));
    Error::new(ErrorKind::Usage, message.trim_start_matches("error: "))
        .hint(tips.chain([help]).collect::<Vec<_>>().join("\n"))
}
