//! `plugin`: writing, testing and using providers.

mod build;
mod install;
mod markdown;
mod new;
mod show;
mod test;

use std::path::PathBuf;

use clap::Subcommand;
use raylift_core::api::Result;
use raylift_core::manifest::Permission;
use serde_json::json;

pub(super) use self::install::consent_to_file;
use crate::context::Context;

/// Write, test and install provider plugins
#[derive(Subcommand)]
pub(crate) enum PluginCommand {
    /// List the providers that `provider.type` can name
    List,
    New(new::NewArgs),
    Build(build::BuildArgs),
    Test(test::TestArgs),
    Install(install::InstallArgs),
    Update(install::UpdateArgs),
    /// Add a signature to a plugin's file
    Sign {
        file: PathBuf,
        /// An SSH private key, or the public half of one in your agent
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// Publish a plugin in an OCI registry, with the login of `docker login`
    Push {
        file: PathBuf,
        /// oci://HOST/PATH[:TAG] [default: its name and version in your registry]
        place: Option<String>,
        /// Replace other bytes that are published under this tag
        #[arg(long)]
        replace: bool,
    },
    /// List the versions of a plugin in a registry, the newest first
    Versions {
        /// A plugin's name, or oci://HOST/PATH
        plugin: String,
    },
    /// Show what a plugin is, its config keys, what it may do, and which commands it would run on nodes
    Inspect {
        /// An installed plugin's name, a file, NAME@VERSION in your registry, oci://HOST/PATH[:TAG] or an https URL
        plugin: String,
        /// Print a reference page for its users, in Markdown
        #[arg(long, conflicts_with = "timings")]
        markdown: bool,
        /// Also measure how long it takes to load and to call
        #[arg(long)]
        timings: bool,
    },
    /// Remove an installed plugin, with its grants
    Remove {
        name: String,
        /// Remove it even though a cluster may still need it
        #[arg(long)]
        force: bool,
    },
    /// Give a plugin permissions
    Grant {
        name: String,
        /// As `plugin inspect` or a refusal spells them [default: all that it requests]
        #[arg(value_parser = permission)]
        permissions: Vec<Permission>,
    },
    /// Take permissions from a plugin
    Revoke {
        name: String,
        /// As `plugin inspect` spells them [default: all]
        #[arg(value_parser = permission)]
        permissions: Vec<Permission>,
    },
}

fn permission(text: &str) -> Result<Permission, String> {
    let forms = "http:URL, credential:NAME=URL, network:CIDR, ssh, process:PROGRAM, env:NAME, read:PATH or write:PATH";
    Permission::try_from(text.to_owned()).map_err(|_| format!("write {forms}"))
}

pub(super) async fn run(context: &Context, command: PluginCommand) -> Result<u8> {
    let catalog = &context.local.catalog();
    let inspection = match command {
        PluginCommand::List => return show::list(context).await,
        PluginCommand::New(args) => return new::run(context, &args),
        PluginCommand::Build(args) => return build::run(context, &args),
        PluginCommand::Test(args) => return test::run(context, args).await,
        PluginCommand::Install(args) => return install::install(context, &args).await,
        PluginCommand::Update(args) => return install::update(context, &args).await,
        PluginCommand::Sign { file, key } => {
            let key = catalog.sign_plugin(&file, &key).await?;
            let inspection =
                catalog.inspect_plugin(&context.user.working_dir.join(&file).to_string_lossy())?;
            let digest = &inspection.info.digest;
            return Ok(context.result(&inspection, || {
                format!(
                    "`{}` is signed by {key}, and is now {digest}",
                    file.display()
                )
            }));
        }
        PluginCommand::Push {
            file,
            place,
            replace,
        } => {
            let pushed = catalog
                .push_plugin(&file, place.as_deref(), replace)
                .await?;
            let (info, already) = (&pushed.info, if pushed.changed { "" } else { " already" });
            let text = format!(
                "plugin `{}` {} is published{already} at {}\n  {}",
                info.name, info.version, pushed.source, info.digest
            );
            return Ok(context.result(&pushed, || text));
        }
        PluginCommand::Versions { plugin } => return show::versions(context, &plugin).await,
        PluginCommand::Inspect {
            plugin,
            markdown,
            timings,
        } => {
            return show::inspect(context, &plugin, markdown, timings).await;
        }
        PluginCommand::Remove { name, force } => {
            let name = context.service()?.remove_plugin(&name, force).await?;
            return Ok(context.result(&json!({"name": name}), || {
                format!("plugin `{name}` is removed")
            }));
        }
        PluginCommand::Grant { name, permissions } => {
            context.service()?.grant(&name, &permissions).await?
        }
        PluginCommand::Revoke { name, permissions } => {
            context.service()?.revoke(&name, &permissions).await?
        }
    };
    Ok(context.result(&inspection, || {
        format!(
            "{}\n{}",
            show::title(&inspection.info),
            show::permissions(&inspection, true)
        )
    }))
}
