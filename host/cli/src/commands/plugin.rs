use clap::Subcommand;
use raylift_runtime::Result;
use raylift_runtime::event::Event;

use crate::context::Context;
use crate::render;

/// Work with provider plugins
#[derive(Subcommand)]
pub(crate) enum PluginCommand {
    /// List the providers that `provider.type` can name
    List,
}

pub(super) fn run(context: &Context, command: PluginCommand) -> Result<u8> {
    let PluginCommand::List = command;
    let warn = |error: raylift_runtime::Error| {
        context.progress.show(&Event::Warning { message: error.message.clone(), hint: None })
    };
    let plugins: Vec<_> =
        context.launcher.plugins.list()?.into_iter().filter_map(|plugin| plugin.map_err(warn).ok()).collect();
    let mut rows = vec![render::heading(&["NAME", "VERSION", "SOURCE", "DIGEST", "DESCRIPTION"])];
    for plugin in &plugins {
        let aliases: String = plugin.aliases.iter().map(|alias| format!(" ({alias})")).collect();
        let source = if plugin.builtin { "built in" } else { "installed" };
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
