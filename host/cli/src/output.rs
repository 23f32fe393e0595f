//! Writing results to stdout, and errors to stderr. A closed pipe is no error.

use std::fmt::Display;
use std::io::Write;

use console::style;
use raylift_core::api::{Error, ErrorKind};
use serde::Serialize;
use serde_json::Value;

use crate::render;

/// The status of a command that a signal ended, as shells report Ctrl-C.
pub(crate) const INTERRUPTED: u8 = 130;

pub(crate) fn out(text: impl Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// Writes text as it is, at once. Returns whether anyone is still reading.
pub(crate) fn write(text: impl AsRef<[u8]>) -> bool {
    std::io::stdout()
        .write_all(text.as_ref())
        .and_then(|()| std::io::stdout().flush())
        .is_ok()
}

pub(crate) fn err(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub(crate) fn json(value: &impl Serialize) {
    let mut stdout = std::io::BufWriter::new(std::io::stdout().lock());
    let _ = serde_json::to_writer_pretty(&mut stdout, value);
    let _ = writeln!(stdout).and_then(|()| stdout.flush());
}

/// Reports an error, and gives the exit status.
pub(crate) fn failure(error: &Error, as_json: bool, quiet: bool) -> u8 {
    report(
        error,
        as_json.then_some(&serde_json::json!({"error": error})),
        quiet,
    )
}

pub(crate) fn report(error: &Error, document: Option<&Value>, quiet: bool) -> u8 {
    document.into_iter().for_each(json);
    if document.is_some() && quiet {
        status(error)
    } else {
        explain(error)
    }
}

pub(crate) fn explain(error: &Error) -> u8 {
    let mut lines = error.message.lines();
    let headline = format!(
        "{} {}",
        style("error:").for_stderr().red().bold(),
        lines.next().unwrap_or_default()
    );
    if let Some(file) = &error.file {
        error
            .diagnostics
            .iter()
            .for_each(|found| err(render::diagnostic(file, found)));
        err(headline);
    } else {
        err(headline);
        lines.for_each(|line| err(format!("  {line}")));
        error
            .hint
            .iter()
            .for_each(|hint| err(format!("\n{}", render::hint(hint))));
    }
    status(error)
}

fn status(error: &Error) -> u8 {
    match error.kind {
        ErrorKind::Usage | ErrorKind::InvalidConfig => 2,
        ErrorKind::Interrupted => INTERRUPTED,
        _ => 1,
    }
}
