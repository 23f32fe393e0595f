//! A cluster's status as text.

use std::time::Duration;

use raylift_core::api::{
    Application, ControllerStatus, Countdown, DemandKind, Pending, RecentFailure, ResourceUsage,
    Status,
};
use raylift_core::config::controller::{Autoscaler, Ending};
use raylift_core::plan::ClusterState;
use raylift_core::text::{count, span};

use super::{heading, links, money, state, table, word};

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

fn usage(usage: &ResourceUsage) -> String {
    let gib = |bytes: f64| bytes / f64::from(1 << 30);
    match usage.resource.as_str() {
        "memory" => format!("{:.1}/{:.1} GiB memory", gib(usage.used), gib(usage.total)),
        "object_store_memory" => format!(
            "{:.1}/{:.1} GiB object store",
            gib(usage.used),
            gib(usage.total)
        ),
        name => format!("{}/{} {name}", usage.used, usage.total),
    }
}

fn pending(pending: &Pending) -> String {
    format!(
        "{}{}",
        pending.demand,
        pending
            .obstacle
            .map(|obstacle| format!(" ({})", obstacle.explain()))
            .unwrap_or_default()
    )
}

fn controller(controller: &ControllerStatus) -> String {
    let place = match controller.place {
        Autoscaler::Head => "on the head",
        Autoscaler::Server => "in the server",
        _ => "on this machine",
    };
    let trouble = controller.trouble.as_deref().map(first_line);
    match (controller.running, trouble) {
        (Some(true), None) if controller.ends_at_reboot => {
            format!(
                "running {place}, but a reboot would end it, since the head has neither cron nor systemd to use"
            )
        }
        (Some(true), None) => format!("running {place}"),
        (Some(true), Some(trouble)) => format!("running {place}, but held back: {trouble}"),
        _ if controller.place == Autoscaler::Off => {
            "off, so nothing scales or heals the cluster".into()
        }
        (Some(false), _) => {
            let said = trouble.map(|said| format!(" ({said})")).unwrap_or_default();
            format!(
                "{}{said}: nothing scales, heals or stops the cluster until the next `up`",
                console::style("not running").yellow()
            )
        }
        (None, _) => trouble.unwrap_or("unknown").into(),
    }
}

fn autostop(autostop: &Countdown) -> String {
    let minutes =
        |minutes: f64| span(Duration::try_from_secs_f64(minutes * 60.0).unwrap_or_default());
    let idle = autostop
        .idle_minutes
        .map(|limit| format!("after {} without work", minutes(limit)));
    let age = autostop
        .max_age_minutes
        .map(|limit| format!("at an age of {}", minutes(limit)));
    let cost = autostop
        .max_cost
        .map(|limit| format!("at a cost of {}", money(limit)));
    let left = autostop
        .seconds_left
        .map(|left| format!("; {} left", span(Duration::from_secs(left))));
    let verb = if autostop.action == Ending::Stop {
        "stops"
    } else {
        "removes"
    };
    let kept = autostop
        .kept_by
        .as_ref()
        .map(|work| format!("; it is not idle, because of {work}"));
    format!(
        "{verb} the cluster {}{}{}",
        idle.into_iter()
            .chain(age)
            .chain(cost)
            .collect::<Vec<_>>()
            .join(" or "),
        left.unwrap_or_default(),
        kept.unwrap_or_default()
    )
}

fn application(application: &Application) -> String {
    let route = application
        .route_prefix
        .as_ref()
        .zip(application.port)
        .map(|(route, port)| format!(" at {route} on port {port}"));
    format!(
        "`{}` is {}{}",
        application.name,
        application.status.to_lowercase().replace('_', " "),
        route.unwrap_or_default()
    )
}

/// Only the latest has its command and output.
fn failure(failure: &RecentFailure, is_latest: bool) -> Vec<String> {
    let headline = format!(
        "{} ago, `{}`: {}",
        span(Duration::from_secs(failure.seconds_ago)),
        failure.node,
        first_line(&failure.message)
    );
    let details = failure
        .message
        .lines()
        .skip(1)
        .filter(|_| is_latest)
        .map(|line| format!("  {line}"));
    [headline].into_iter().chain(details).collect()
}

pub(crate) fn status(status: &Status) -> String {
    let mut text = format!(
        "cluster `{}` (provider `{}`) is {}\n",
        status.name,
        status.provider,
        state(status.state)
    );
    text.extend(
        status
            .reason
            .iter()
            .flat_map(|reason| reason.lines())
            .map(|line| format!("  {line}\n")),
    );
    text.extend(
        status
            .hint
            .iter()
            .flat_map(|hint| hint.lines())
            .map(|line| format!("  hint: {line}\n")),
    );
    match (status.nodes.is_empty(), status.details.is_empty()) {
        (true, true) => return text,
        (true, false) => return format!("{text}\n{}", table("  ", &links(status))),
        (false, _) => {}
    }
    let mut rows = vec![heading(&["NODE", "TYPE", "MACHINE", "RAY", "IP"])];
    for node in &status.nodes {
        let (ip, reason) = (
            node.ip.clone().unwrap_or_default(),
            first_line(node.reason.as_deref().unwrap_or_default()),
        );
        let time_left = node.seconds_left.filter(|_| reason.is_empty());
        let time_left = time_left.map(|left| format!("{} left", span(Duration::from_secs(left))));
        rows.push(vec![
            node.name.clone(),
            node.node_type.clone(),
            word(node.state),
            node.ray.to_string(),
            ip,
            time_left.unwrap_or(reason.into()),
        ]);
    }

    let mut facts = Vec::new();
    let mut add = |label: &str, lines: Vec<String>| {
        let labels = std::iter::once(label).chain(std::iter::repeat(""));
        facts.extend(
            labels
                .zip(lines)
                .map(|(label, line)| vec![label.to_owned(), line]),
        );
    };
    let (ray, own) = (&status.ray, status.controller.as_ref());
    let pending = |standing: bool| {
        ray.pending
            .iter()
            .filter(|one| (one.kind == DemandKind::Request) == standing)
            .take(20)
            .map(pending)
            .collect()
    };
    add(
        "Ray lists",
        ray.alive_nodes
            .map(|alive| count(alive, "live node"))
            .into_iter()
            .collect(),
    );
    add(
        "In use",
        ray.usage
            .chunks(4)
            .map(|some| some.iter().map(usage).collect::<Vec<_>>().join(", "))
            .collect(),
    );
    add("Waiting", pending(false));
    add("Keeping capacity for", pending(true));
    if status.state != ClusterState::Stopped {
        add("Autoscaler", own.into_iter().map(controller).collect());
        let versions = own.and_then(|own| own.plugin_versions.as_ref());
        add(
            "Plugin",
            versions
                .iter()
                .flat_map(|versions| [versions.describe(), versions.hint().into()])
                .collect(),
        );
    }
    let spent = |spent: Option<f64>| {
        spent
            .map(|spent| format!(", {} so far", money(spent)))
            .unwrap_or_default()
    };
    add(
        "Cost",
        match &status.cost {
            Some(cost) => {
                let (hourly, date) = (money(cost.hourly), super::price_date(cost.priced_at));
                vec![format!("{hourly} an hour{}{date}", spent(cost.spent))]
            }
            None if status.unpriced.is_empty() => Vec::new(),
            None => vec![format!(
                "unknown, since {}",
                super::no_price(&status.unpriced)
            )],
        },
    );
    add(
        "Autostop",
        own.into_iter()
            .flat_map(|own| &own.autostop)
            .map(autostop)
            .collect(),
    );
    add("Deferred", status.deferred.clone());
    add(
        "Serve",
        status.applications.iter().map(application).collect(),
    );
    let failures = own.into_iter().flat_map(|own| &own.failures).rev().take(5);
    add(
        "Failures",
        failures
            .enumerate()
            .flat_map(|(index, one)| failure(one, index == 0))
            .collect(),
    );
    facts.extend(links(status));
    format!("{text}\n{}\n{}", table("  ", &rows), table("  ", &facts))
}
