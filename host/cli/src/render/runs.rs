//! Runs as text.

use std::time::Duration;

use console::Style;
use raylift_core::api::{Attempt, AttemptOutcome, Run, RunState};
use raylift_core::text::{quoted, shorten, span};
use raylift_sys::unix_time;

use super::{listing, money, table, timestamp, word};

fn state(state: RunState) -> String {
    let colour = match state {
        RunState::Succeeded => Style::new().green(),
        RunState::Failed => Style::new().red(),
        RunState::Cancelled => Style::new(),
        _ => Style::new().yellow(),
    };
    colour.bold().apply_to(word(state)).to_string()
}

fn took(started: u64, ended: Option<u64>) -> String {
    span(Duration::from_secs(
        ended.unwrap_or_else(unix_time).saturating_sub(started),
    ))
}

fn cost(amount: Option<f64>) -> String {
    amount.map_or("unknown".into(), money)
}

fn first_line(text: Option<&String>) -> &str {
    text.and_then(|text| text.lines().next())
        .unwrap_or_default()
}

pub(crate) fn runs(runs: &[Run]) -> String {
    let row = |run: &Run| {
        vec![
            run.id.clone(),
            state(run.state),
            run.exit_code
                .map(|code| code.to_string())
                .unwrap_or_default(),
            timestamp(run.created),
            took(run.created, run.ended),
            cost(run.cost),
            run.name.clone(),
            shorten(&run.command.replace('\n', " "), 60),
        ]
    };
    listing(
        &[
            "ID", "STATE", "EXIT", "STARTED", "TOOK", "COST", "CLUSTER", "COMMAND",
        ],
        runs.iter().map(row),
    )
}

/// One line for each attempt whose log may lack its end.
pub(crate) fn incomplete_logs(run: &Run) -> Vec<String> {
    let is_cut = |attempt: &Attempt| {
        attempt.job.is_some() && attempt.outcome.is_some() && !attempt.log_is_complete
    };
    let over = run.attempts.len() - usize::from(!run.state.is_final() && !run.attempts.is_empty());
    let attempts = run
        .attempts
        .iter()
        .take(over)
        .zip(1..)
        .filter(|(attempt, _)| is_cut(attempt));
    let line = |(attempt, number): (&Attempt, usize)| match attempt.outcome {
        Some(AttemptOutcome::MachinesLost) => {
            format!("the log of attempt {number} may be incomplete, since its machines were lost")
        }
        _ => format!("the log of attempt {number} may be incomplete"),
    };
    attempts.map(line).collect()
}

fn files(run: &Run) -> Option<String> {
    let download = run.download.as_ref()?;
    let (paths, command) = (
        quoted(&download.paths),
        format!("`raylift runs download {}`", run.id),
    );
    Some(match () {
        () if !download.missing.is_empty() => {
            format!(
                "the job wrote nothing at {}; {command} copies what is stored",
                quoted(&download.missing)
            )
        }
        () if download.incomplete => {
            format!("only part of {paths} is stored; {command} copies that")
        }
        () if download.delivered => format!("{paths}, downloaded"),
        () if download.stored => format!("{paths}, stored; {command} copies them"),
        () if run.state.is_final() => format!("{paths} could not be stored"),
        () => format!("{paths}, to be stored when the job ends"),
    })
}

/// It may then have had no cluster, and the one of that name may be someone else's.
pub(crate) fn has_failed_to_launch(run: &Run) -> bool {
    run.state == RunState::Failed && run.job.is_none()
}

fn cluster(run: &Run) -> String {
    match (
        run.kept_until,
        run.state.is_final(),
        run.removed,
        run.active,
    ) {
        (Some(until), ..) => format!("`{}` is kept until {}", run.name, timestamp(until)),
        (_, false, ..) => format!("`{}`", run.name),
        (_, _, true, _) if has_failed_to_launch(run) => "the run has left no machines".into(),
        (_, _, true, _) => format!("`{}` is removed", run.name),
        (.., true) => format!(
            "`{}` is not removed yet, and raylift keeps trying",
            run.name
        ),
        _ => format!(
            "`{}` was left to its users, who may have removed it",
            run.name
        ),
    }
}

pub(crate) fn run(run: &Run) -> String {
    let facts = [
        (
            "Command",
            Some(shorten(&run.command.replace('\n', " "), 200)),
        ),
        (
            "Started",
            Some(format!(
                "{} by {}",
                timestamp(run.created),
                run.submitted_by
            )),
        ),
        (
            "Last seen",
            run.checked.filter(|_| !run.state.is_final()).map(timestamp),
        ),
        ("Ended", run.ended.map(timestamp)),
        ("Exit code", run.exit_code.map(|code| code.to_string())),
        ("Cost", Some(cost(run.cost))),
        ("Cluster", Some(cluster(run))),
        ("Checkpoints", Some(run.checkpoints.clone())),
        ("Files", files(run)),
    ];
    let facts: Vec<_> = facts
        .into_iter()
        .filter_map(|(label, text)| Some(vec![label.to_owned(), text?]))
        .collect();
    let row = |(attempt, number): (&Attempt, usize)| {
        vec![
            number.to_string(),
            attempt.file.clone(),
            format!("{} in {}", attempt.provider, shorten(&attempt.location, 50)),
            took(attempt.started, attempt.ended),
            cost(attempt.cost),
            attempt
                .outcome
                .map(|outcome| word(outcome).replace('_', " "))
                .unwrap_or_default(),
            shorten(first_line(attempt.reason.as_ref()), 200),
        ]
    };
    let reason = run
        .reason
        .as_ref()
        .map(|reason| format!(": {}", reason.replace('\n', "\n  ")));
    let lost = run
        .download
        .iter()
        .flat_map(|download| download.lost.clone());
    let notes: String = incomplete_logs(run)
        .into_iter()
        .chain(lost)
        .map(|note| format!("note: {note}\n"))
        .collect();
    format!(
        "run `{}` {} {}{}\n{}\n{}{notes}",
        run.id,
        match run.state {
            RunState::Succeeded | RunState::Failed => "has",
            RunState::Cancelled => "was",
            _ => "is",
        },
        state(run.state),
        reason.unwrap_or_default(),
        table("  ", &facts),
        listing(
            &[
                "ATTEMPT", "FILE", "WHERE", "TOOK", "COST", "OUTCOME", "REASON"
            ],
            run.attempts.iter().zip(1..).map(row)
        ),
    )
}
