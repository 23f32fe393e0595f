use std::io::Read;
use std::path::PathBuf;

use clap::Subcommand;
use raylift_core::api::server::{Named, TenantInfo};
use raylift_core::api::{Error, ErrorKind, Event, Result};
use raylift_core::tenancy::{Policy, Price, Usage};
use raylift_core::text::neutralise;
use raylift_core::yaml;
use reqwest::Method;
use serde_json::json;

use crate::client::escape;
use crate::context::Context;
use crate::render;

/// See a tenant's limits and usage, or as an operator manage a server's tenants
#[derive(Subcommand)]
pub(crate) enum TenantCommand {
    /// Show the tenant's usage and limits, the networks that it may use, and its SSH key
    Show {
        /// [default: your own]
        name: Option<String>,
    },
    /// List the tenants
    List,
    /// Make a tenant, or replace its policy
    Set {
        name: String,
        /// A YAML file with `allow`, `limits`, `prices`, `budget` and the limits of users
        #[arg(value_hint = clap::ValueHint::FilePath)]
        policy: PathBuf,
        /// Do not ask before a spent budget stops or deletes running clusters
        #[arg(short, long)]
        yes: bool,
    },
    /// Remove a tenant that has no cluster, with its tokens, secrets and plugins
    Remove {
        name: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

fn used(tenant: &TenantInfo) -> impl Iterator<Item = String> {
    let limits = tenant.policy.limits.amounts();
    tenant
        .usage
        .amounts()
        .into_iter()
        .zip(limits)
        .map(|(used, limit)| limit.map_or(used.to_string(), |limit| format!("{used} of {limit}")))
}

/// The rows for the budget and for users, where the policy has any.
fn rules(policy: &Policy) -> Vec<Vec<String>> {
    let budget = policy.has_budget().then(|| {
        let monthly = policy
            .budget
            .monthly
            .map_or("only for users".into(), |monthly| {
                format!("{monthly} a month")
            });
        let (percent, action) = (
            policy.budget.warn_at * 100.0,
            render::word(policy.budget.when_spent),
        );
        vec![
            "budget".into(),
            format!(
                "{monthly}, with a warning at {percent:.0}%; when spent, {action} running clusters"
            ),
        ]
    });
    let named = policy
        .users
        .keys()
        .map(|name| (format!("user {name}"), policy.limits_of(name)));
    let users = [("each user".to_owned(), policy.per_user)]
        .into_iter()
        .chain(named)
        .filter_map(|(label, limits)| {
            let amounts = Usage::NAMES
                .into_iter()
                .zip(limits.amounts())
                .chain([("monthly", limits.monthly)]);
            let given: Vec<_> = amounts
                .filter_map(|(name, limit)| Some(format!("{name} {}", limit?)))
                .collect();
            (!given.is_empty()).then(|| vec![neutralise(&label), given.join(", ")])
        });
    let adopt = policy
        .forbid_adopt
        .then(|| vec!["--adopt".into(), "forbidden to members".into()]);
    budget.into_iter().chain(users).chain(adopt).collect()
}

fn describe(tenant: &TenantInfo) -> String {
    let (allow, limits) = (&tenant.policy.allow, &tenant.policy.limits);
    let reach: Vec<_> = allow
        .internet
        .then(|| "the internet".to_owned())
        .into_iter()
        .chain(allow.networks.iter().map(ToString::to_string))
        .collect();
    let facts = [
        (
            "requests_per_second",
            limits.requests_per_second.to_string(),
        ),
        ("plugin_calls", limits.plugin_calls.to_string()),
        ("upload_mib", limits.upload_mib.to_string()),
        (
            "may reach",
            if reach.is_empty() {
                "no address".into()
            } else {
                reach.join(", ")
            },
        ),
        (
            "own plugins",
            if allow.plugins {
                "allowed"
            } else {
                "not allowed"
            }
            .into(),
        ),
        (
            "SSH key",
            tenant
                .ssh_key
                .clone()
                .unwrap_or("none, since SSH is not allowed".into()),
        ),
    ];
    let rows: Vec<_> = Usage::NAMES
        .into_iter()
        .zip(used(tenant))
        .chain(facts)
        .map(|(label, fact)| vec![label.into(), fact])
        .chain(rules(&tenant.policy))
        .collect();
    let price = |price: &Price| {
        let (provider, kind) = (
            price.provider.clone().unwrap_or("any provider".into()),
            json!(price.node_config),
        );
        vec![
            neutralise(&provider),
            neutralise(&kind.to_string()),
            format!("{} an hour", price.hourly),
        ]
    };
    let prices: Vec<_> = tenant.policy.prices.iter().map(price).collect();
    let prices = if prices.is_empty() {
        String::new()
    } else {
        format!("\nprices\n{}", render::table("  ", &prices))
    };
    format!(
        "tenant `{}`\n{}{prices}",
        tenant.name,
        render::table("  ", &rows)
    )
}

/// What is allowed, and is more likely a slip.
fn warn_of_slips(context: &Context, policy: &Policy) -> Result<()> {
    let warn = |message| {
        context.progress.show(&Event::Warning {
            message,
            hint: None,
        })
    };
    if policy.has_limit_on("hourly") && policy.prices.is_empty() {
        warn("with a budget or a limit on `hourly` and no `prices`, a launch is refused unless a built-in plugin knows its prices".into());
    }
    let built_in = context
        .local
        .catalog()
        .plugins
        .list()?
        .into_iter()
        .flatten()
        .filter(|plugin| plugin.builtin);
    let names: Vec<_> = built_in
        .flat_map(|plugin| plugin.aliases.into_iter().chain([plugin.name]))
        .collect();
    for name in policy
        .prices
        .iter()
        .filter_map(|price| price.provider.as_ref())
        .filter(|name| !names.contains(name))
    {
        warn(format!(
            "no provider `{}` is built in, so its price is only for an uploaded one",
            neutralise(name)
        ));
    }
    Ok(())
}

/// No more of it than the parser needs to refuse a file that is too large.
pub(super) fn read_yaml(path: &PathBuf) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| {
        file.take(yaml::MAX_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
    });
    read.map_err(|error| {
        Error::new(
            ErrorKind::Usage,
            format!("cannot read `{}`: {error}", path.display()),
        )
    })?;
    Ok(bytes)
}

fn read_policy(path: &PathBuf) -> Result<Policy> {
    let bytes = read_yaml(path)?;
    // More likely a redirection that failed than a wish to lift every limit.
    if yaml::Document::parse(&bytes).is_ok_and(|document| document.to_value().is_null()) {
        let error = Error::new(
            ErrorKind::InvalidConfig,
            format!("`{}` is empty", path.display()),
        );
        return Err(error.hint("for a tenant that may reach nothing and has no limits, write `{}`"));
    }
    let policy =
        yaml::from_bytes::<Policy>(&bytes).and_then(|policy| policy.check().map(|()| policy));
    policy.map_err(|problem| {
        Error::new(
            ErrorKind::InvalidConfig,
            format!("in `{}`, {problem}", path.display()),
        )
    })
}

pub(super) async fn run(context: &Context, command: TenantCommand) -> Result<u8> {
    let (server, path) = (context.require_server()?, |name: &str| {
        format!("/v1/tenants/{}", escape(name))
    });
    let tenant: TenantInfo = match command {
        TenantCommand::Show { name } => {
            server
                .get(&name.map_or("~".into(), |name| path(&name)))
                .await?
        }
        TenantCommand::Set { name, policy, yes } => {
            let policy = read_policy(&policy)?;
            warn_of_slips(context, &policy)?;
            match server.call(Method::PUT, &path(&name), &policy).await {
                Err(error) if error.kind == ErrorKind::Conflict => {
                    context.require(
                        yes,
                        &format!("In tenant `{name}`, {}. Go on?", error.message),
                        "-y",
                    )?;
                    server
                        .call(Method::PUT, &(path(&name) + "?end_clusters=true"), &policy)
                        .await?
                }
                outcome => outcome?,
            }
        }
        TenantCommand::List => {
            let all: Vec<TenantInfo> = server.all("/v1/tenants", usize::MAX).await?;
            let rows = all.iter().map(|tenant| {
                [tenant.name.clone()]
                    .into_iter()
                    .chain(used(tenant))
                    .collect()
            });
            return Ok(context.result(&all, || {
                render::listing(
                    &[
                        "NAME",
                        "CLUSTERS",
                        "NODES",
                        "CPUS",
                        "ACCELERATORS",
                        "HOURLY",
                    ],
                    rows,
                )
            }));
        }
        TenantCommand::Remove { name, yes } => {
            context.require(
                yes,
                &format!("Remove tenant `{name}`, with its tokens, secrets and plugins?"),
                "-y",
            )?;
            let removed: Named = server.delete(&path(&name)).await?;
            return Ok(context.result(&removed, || format!("tenant `{name}` is removed")));
        }
    };
    Ok(context.result(&tenant, || describe(&tenant)))
}
