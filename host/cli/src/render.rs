//! Plans, tables and diagnostics as text. All of it reads the same without colour.

mod runs;
mod status;

use console::{Alignment, Style, measure_text_width, pad_str, style};
use raylift_core::api::{Proposal, Status};
use raylift_core::diagnostic::Diagnostic;
use raylift_core::plan::{ClusterState, Line, Verb};
use raylift_core::text::{count, neutralise};
use serde::Serialize;

pub(crate) use self::runs::{has_failed_to_launch, incomplete_logs, run, runs};
pub(crate) use self::status::status;

/// Of one kind in a plan. Beyond these, only `--json` names each file.
const FILES_NAMED: usize = 20;

/// The word that JSON has for a state.
pub(crate) fn word(value: impl Serialize) -> String {
    serde_json::json!(value)
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

/// In the currency of the prices, which has no name in a file.
pub(crate) fn money(amount: f64) -> String {
    match amount {
        0.0001..0.01 => format!("{amount:.4}"),
        _ => format!("{amount:.2}"),
    }
}

/// Seconds since 1970, as in `2027-01-31T12:00:00Z`.
pub(crate) fn timestamp(seconds: u64) -> String {
    let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds.min(1 << 37));
    humantime::format_rfc3339_seconds(time).to_string()
}

fn price_date(priced_at: Option<u64>) -> String {
    let note = |at| format!(" (US dollars, at the prices of {})", &timestamp(at)[..10]);
    priced_at.map(note).unwrap_or_default()
}

fn no_price(node_types: &[String]) -> String {
    format!(
        "there is no price for {}",
        raylift_core::text::quoted(node_types)
    )
}

pub(crate) fn hint(text: &str) -> String {
    let lines: Vec<_> = text
        .lines()
        .map(|line| format!("{} {line}", style("hint:").for_stderr().cyan().bold()))
        .collect();
    lines.join("\n")
}

pub(crate) fn table(indent: &str, rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| measure_text_width(cell))
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0))
        .map(width)
        .collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| pad_str(cell, *width, Alignment::Left, None))
            .collect();
        format!("{indent}{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

pub(crate) fn heading(titles: &[&str]) -> Vec<String> {
    titles
        .iter()
        .map(|title| style(title).dim().to_string())
        .collect()
}

pub(crate) fn listing(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    table(
        "",
        &[heading(titles)]
            .into_iter()
            .chain(rows)
            .collect::<Vec<_>>(),
    )
}

pub(crate) fn diagnostic(file: &str, found: &Diagnostic) -> String {
    let colour = Style::new().for_stderr().bold();
    let (label, colour) = if found.is_error() {
        ("error:", colour.red())
    } else {
        ("warning:", colour.yellow())
    };
    let place: String = [found.line, found.column]
        .iter()
        .flatten()
        .map(|number| format!(":{number}"))
        .collect();
    let mut text = format!(
        "{} {}\n  --> {file}{place}\n",
        colour.apply_to(label),
        neutralise(&found.message)
    );
    if let (Some(line), Some(excerpt)) = (found.line, &found.excerpt) {
        let excerpt = excerpt.replace('\t', " ");
        let before: String = excerpt
            .chars()
            .take(found.column.unwrap_or(1) - 1)
            .collect();
        let word = excerpt[before.len()..]
            .split([' ', ':', ','])
            .next()
            .unwrap_or_default();
        let marker = format!(
            "{}{}",
            " ".repeat(measure_text_width(&before)),
            "^".repeat(measure_text_width(word).max(1))
        );
        text += &format!(
            "{line:>4} | {excerpt}\n     | {}\n",
            colour.apply_to(marker)
        );
    }
    text + &found
        .hint
        .as_ref()
        .map(|text| format!("{}\n", hint(&neutralise(text))))
        .unwrap_or_default()
}

/// `names` may be only the first of the `total`.
pub(crate) fn nodes(names: &[String], total: usize) -> String {
    match names {
        [first, ..] if total > names.len() => format!("{first} … ({})", count(total, "node")),
        [first, .., last] if total > 3 => format!("{first} … {last} ({})", count(total, "node")),
        few => few.join(", "),
    }
}

/// `base` says which stream the colours are for.
pub(crate) fn proposal(proposal: &Proposal, base: &Style) -> String {
    let row = |line: &Line| {
        let (sign, colour) = match line.action {
            Verb::Create | Verb::PowerOn => ("+", base.clone().green()),
            Verb::Terminate | Verb::PowerOff => ("-", base.clone().red()),
            Verb::Replace
            | Verb::Restart
            | Verb::RecreateContainer
            | Verb::Refuse
            | Verb::Stuck => ("!", base.clone().yellow()),
            _ => ("~", base.clone().cyan()),
        };
        let nodes = line.field.as_ref().map_or_else(
            || nodes(&line.nodes, line.count),
            |field| field.path.clone(),
        );
        let explanation = line.explanation();
        let reason = explanation.lines().next().unwrap_or_default();
        vec![
            colour
                .apply_to(format!("{sign} {}", line.action))
                .to_string(),
            nodes,
            base.clone().dim().apply_to(reason).to_string(),
        ]
    };
    let mut text = format!(
        "cluster `{}` (provider `{}`)\n",
        base.clone().bold().apply_to(&proposal.cluster),
        proposal.provider
    );
    text.extend(
        proposal
            .location
            .iter()
            .map(|location| format!("  in {}\n", neutralise(location))),
    );
    text.extend(
        proposal
            .launched_by
            .iter()
            .map(|launcher| format!("  launched by {launcher}\n")),
    );
    text += &table("  ", &proposal.plan.iter().map(row).collect::<Vec<_>>());
    let files: std::collections::BTreeSet<_> =
        proposal.plan.iter().flat_map(|line| &line.files).collect();
    for alike in Vec::from_iter(files).chunk_by(|one, other| one.action == other.action) {
        text += &format!(
            "  {}:\n",
            base.clone().yellow().apply_to(alike[0].action.explain())
        );
        text.extend(
            alike
                .iter()
                .take(FILES_NAMED)
                .map(|file| format!("    {}\n", neutralise(&file.path))),
        );
        text.extend(
            (alike.len() > FILES_NAMED)
                .then(|| format!("    and {} more\n", alike.len() - FILES_NAMED)),
        );
    }
    for job in &proposal.interrupted_jobs {
        text += &format!(
            "  {} {job}\n",
            base.clone().yellow().apply_to("ends the running job:")
        );
    }
    if let Some(cost) = proposal.cost {
        let scaled = if cost.most > cost.hourly {
            format!(", and up to {} at full scale", money(cost.most))
        } else {
            String::new()
        };
        let date = price_date(cost.priced_at);
        text += &format!("  costs {} an hour{scaled}{date}\n", money(cost.hourly));
    } else if !proposal.unpriced.is_empty() {
        text += &format!(
            "  its cost is unknown, since {}\n",
            no_price(&proposal.unpriced)
        );
    }
    if !proposal.sends.is_empty() {
        text += &format!(
            "  leaves this machine: {}\n",
            neutralise(&proposal.sends.join(", "))
        );
    }
    text.trim_end().to_owned()
}

pub(crate) fn state(state: ClusterState) -> String {
    let colour = match state {
        ClusterState::Ready => Style::new().green(),
        ClusterState::Failed => Style::new().red(),
        ClusterState::Absent | ClusterState::Stopped => Style::new(),
        _ => Style::new().yellow(),
    };
    colour.bold().apply_to(word(state)).to_string()
}

pub(crate) fn links(status: &Status) -> Vec<Vec<String>> {
    let links = [
        ("Ray address", &status.address),
        ("Dashboard", &status.dashboard),
    ];
    let links = links
        .into_iter()
        .filter_map(|(label, link)| Some(vec![label.to_owned(), link.clone()?]));
    status
        .details
        .iter()
        .map(|(label, value)| vec![label.clone(), value.clone()])
        .chain(links)
        .collect()
}
