//! Plugins as text.

use console::style;
use raylift_core::api::Result;
use raylift_core::config::keys::ConfigKey;
use raylift_core::text::neutralise;
use raylift_plugin::PluginInfo;
use raylift_plugin::catalog::{Inspection, InstallPlan};
use serde_json::json;

use crate::context::Context;
use crate::render;

pub(super) fn title(info: &PluginInfo) -> String {
    let description = if info.description.is_empty() {
        String::new()
    } else {
        format!(": {}", info.description)
    };
    format!("plugin `{}` {}{description}", info.name, info.version)
}

fn section(heading: &str, lines: impl Iterator<Item = String>) -> String {
    let lines: String = lines.map(|line| format!("  {line}\n")).collect();
    if lines.is_empty() {
        lines
    } else {
        format!("\n{heading}\n{lines}")
    }
}

const DEFAULTS: &str = "Where a cluster file gives none of its own, it gets:";

/// With `installed`, it tells the permissions that are granted from those that are not.
pub(super) fn permissions(inspection: &Inspection, installed: bool) -> String {
    let lines = |granted: bool| {
        let permissions = inspection
            .permissions
            .iter()
            .filter(move |info| info.granted == granted);
        permissions.map(|info| {
            format!(
                "{}\n      {}",
                info.description,
                style(neutralise(&info.permission.to_string())).dim()
            )
        })
    };
    let rest = if installed {
        "It requests, but may not:"
    } else {
        "It asks to:"
    };
    section("It may:", lines(true)) + &section(rest, lines(false))
}

/// What the user is asked to agree to. For a new version, what is new is marked.
pub(super) fn request(candidate: &InstallPlan) -> String {
    let inspection = &candidate.inspection;
    let mark = |is_new: bool, text: &str| {
        format!(
            "{}{text}",
            if is_new && candidate.replaces.is_some() {
                "(new) "
            } else {
                ""
            }
        )
    };
    let permissions = inspection.permissions.iter().map(|info| {
        match (
            candidate.new_permissions.contains(&info.permission),
            candidate.revoked.contains(&info.permission),
        ) {
            (false, true) => format!("(stays without permission) {}", info.description),
            (is_new, _) => mark(is_new, &info.description),
        }
    });
    let commands = inspection
        .defaults
        .iter()
        .map(|command| mark(candidate.new_defaults.contains(command), command));
    let aliases: String = inspection
        .info
        .aliases
        .iter()
        .map(|alias| format!("  also named `{alias}`\n"))
        .collect();
    let (title, digest) = (title(&inspection.info), &inspection.info.digest);
    let source = inspection
        .source
        .iter()
        .map(|source| format!("  from {}\n", neutralise(source)));
    let signers = inspection
        .signed_by
        .iter()
        .map(|key| format!("  signed by {key}\n"));
    let unsigned = inspection
        .signed_by
        .is_empty()
        .then(|| "  not signed\n".to_owned());
    let approved = candidate
        .approved
        .then(|| "  approved by your organisation, whose settings say what it may do\n".to_owned());
    let facts: String = source
        .chain(signers)
        .chain(unsigned)
        .chain(approved)
        .collect();
    let clusters = candidate.clusters.iter().map(|cluster| match &cluster.problem {
        None => format!("`{}`: it can read the stored config, and `up` updates the autoscaler", cluster.name),
        Some(problem) => format!(
            "`{}` stays with its version until `up` has an edited file, since this one cannot read the stored config: {problem}",
            cluster.name
        ),
    });
    format!(
        "{title}\n  {digest}\n{facts}{aliases}{}{}{}",
        section("It asks to:", permissions),
        section(DEFAULTS, commands),
        section("The clusters that use it:", clusters)
    )
}

fn key_line(key: &ConfigKey) -> String {
    let default = key
        .default
        .as_ref()
        .map(|value| format!(", by default {value}"));
    let need = if key.required {
        ", required".into()
    } else {
        default.unwrap_or_default()
    };
    format!(
        "{} ({}{need})\n      {}",
        key.path,
        key.takes,
        style(&key.description).dim()
    )
    .trim_end()
    .to_owned()
}

pub(super) async fn versions(context: &Context, typed: &str) -> Result<u8> {
    let versions = context.local.catalog().published_versions(typed).await?;
    Ok(context.result(&versions, || versions.join("\n")))
}

pub(super) async fn inspect(
    context: &Context,
    typed: &str,
    as_markdown: bool,
    time: bool,
) -> Result<u8> {
    let timings = if time {
        Some(context.local.catalog().time_plugin(typed).await?)
    } else {
        None
    };
    let service = context.service()?;
    let service = if raylift_core::manifest::is_name(typed) && !time {
        service
    } else {
        &context.local
    };
    let inspection = service.inspect_plugin(typed).await?;
    if as_markdown {
        let page = super::markdown::page(&inspection);
        return Ok(context.result(&json!({"markdown": page}), || page.clone()));
    }
    let mut value = json!(inspection);
    value["timings"] = json!(timings);
    let info = &inspection.info;
    let facts = [
        (
            "File",
            inspection
                .path
                .as_ref()
                .map_or(if info.builtin { "built in" } else { "" }.into(), |path| {
                    path.display().to_string()
                }),
        ),
        (
            "Source",
            neutralise(inspection.source.as_deref().unwrap_or_default()),
        ),
        ("Signed by", inspection.signed_by.join(", ")),
        ("Digest", info.digest.clone()),
        ("Also kept", inspection.also_kept.join("; ")),
        ("Aliases", info.aliases.join(", ")),
        (
            "Interface",
            format!(
                "{} ({})",
                inspection.interface,
                inspection.exports.join(", ")
            ),
        ),
        (
            "Speed",
            timings
                .map(|it| {
                    format!(
                        "loads in {:.1} ms; a call takes {:.2} ms",
                        it.load_ms, it.call_ms
                    )
                })
                .unwrap_or_default(),
        ),
    ];
    let facts: Vec<_> = facts
        .into_iter()
        .filter(|(_, fact)| !fact.is_empty())
        .map(|(label, fact)| vec![label.into(), fact])
        .collect();
    let (permissions, commands) = (
        permissions(&inspection, raylift_core::manifest::is_name(typed)),
        inspection.defaults.iter().cloned(),
    );
    Ok(context.result(&value, || {
        format!(
            "{}\n{}{}{permissions}{}",
            title(info),
            render::table("  ", &facts),
            section("Its keys:", inspection.config_keys.iter().map(key_line)),
            section(DEFAULTS, commands)
        )
    }))
}

pub(super) async fn list(context: &Context) -> Result<u8> {
    let plugins = context.service()?.list_plugins().await?;
    let mut rows = vec![render::heading(&[
        "NAME",
        "VERSION",
        "SOURCE",
        "DIGEST",
        "DESCRIPTION",
    ])];
    for plugin in &plugins {
        let aliases: String = plugin
            .aliases
            .iter()
            .map(|alias| format!(" ({alias})"))
            .collect();
        let source = if plugin.builtin {
            "built in"
        } else {
            "installed"
        };
        rows.push(vec![
            format!("{}{aliases}", plugin.name),
            plugin.version.clone(),
            source.into(),
            plugin.digest[..19].into(),
            plugin.description.clone(),
        ]);
    }
    Ok(context.result(&plugins, || render::table("", &rows)))
}
