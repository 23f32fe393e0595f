//! The chart in `docs/performance.md`, drawn from that page's tables so that each figure is written once.

use std::fmt::Write;

use super::is_current;

/// Where the scale begins, and the width of each factor of ten.
const LEFT: f64 = 470.0;
const DECADE: f64 = 160.0;
const LINE: usize = 22;

#[derive(Debug)]
struct Bar {
    section: String,
    label: String,
    target: f64,
    measured: f64,
}

/// The rows that end with a cell such as `3 times faster: 8.4`.
fn bars(page: &str) -> Vec<Bar> {
    let (mut section, mut column, mut what, mut bars) = ("", "", "", Vec::new());
    for line in page.lines() {
        section = line.strip_prefix("## ").unwrap_or(section);
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let [_, first, _, peer, verdict, _] = cells[..] else {
            continue;
        };
        if first == "What" {
            column = peer;
        }
        what = if first.is_empty() { what } else { first };
        let Some((target, measured)) = verdict.split_once(" times faster: ") else {
            continue;
        };
        column = peer.split_once(", ").map_or(column, |(_, name)| name);
        bars.push(Bar {
            section: section.to_owned(),
            label: format!("{what} · {column}").replace('`', ""),
            target: target.parse().expect(line),
            measured: measured.split(',').next().unwrap().parse().expect(line),
        });
    }
    bars
}

fn chart(bars: &[Bar]) -> String {
    let (x, mut y, mut rows) = (
        |ratio: f64| (LEFT + DECADE * ratio.log10()).round(),
        2 * LINE,
        String::new(),
    );
    for section in bars.chunk_by(|one, next| one.section == next.section) {
        y += LINE + 6;
        writeln!(
            rows,
            r#"<text x="12" y="{y}" font-weight="bold">{}</text>"#,
            section[0].section
        )
        .unwrap();
        for Bar {
            label,
            target,
            measured,
            ..
        } in section
        {
            y += LINE;
            let (top, width, mark) = (y - 12, x(*measured) - LEFT, x(*target));
            writeln!(
                rows,
                r#"<text x="24" y="{y}">{label}</text><rect x="{LEFT}" y="{top}" width="{width}" height="15"/><path d="M{mark} {}v21" class="target"/><text x="{}" y="{y}">{measured}×</text>"#,
                top - 3,
                x(measured.max(*target)) + 6.0,
            )
            .unwrap();
        }
    }
    let (height, top) = (y + LINE, 2 * LINE);
    let scale = [1.0, 10.0, 100.0].map(|ratio| {
        let (x, end) = (x(ratio), y + 8);
        format!(r#"<path d="M{x} {}V{end}"/><text x="{x}" y="{top}" text-anchor="middle">{ratio}×</text>"#, top + 8)
    });
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="13">
<style>
svg {{ color: #1f2328; background: #fff }} text {{ fill: currentColor }} rect {{ fill: #4c8edb }}
path {{ stroke: #8886 }} .target {{ stroke: currentColor; stroke-width: 2 }}
@media (prefers-color-scheme: dark) {{ svg {{ color: #e6edf3; background: #0d1117 }} }}
</style>
<text x="12" y="{LINE}">How many times faster raylift is than each peer, on a logarithmic scale. The upright mark is the target.</text>
{}
{rows}</svg>
"#,
        scale.join("\n"),
    )
}

#[test]
fn the_chart_of_figures_is_current() {
    let bars = bars(&crate::source("docs/performance.md"));
    assert!(bars.len() >= 10, "{bars:?}");
    is_current("performance.svg", &chart(&bars));
}
