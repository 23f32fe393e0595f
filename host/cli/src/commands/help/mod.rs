//! The parts of `--help` that clap does not derive: the commands in groups, and examples.

use clap::{Command, CommandFactory};

use crate::commands::Cli;

/// Each heading, and its commands.
const GROUPS: [(&str, &str); 9] = [
    ("Get started", "demo init validate doctor"),
    ("Manage clusters", "up down stop start status list wait"),
    ("Run work", "job run runs exec submit attach"),
    ("Copy files", "sync rsync-up rsync-down"),
    (
        "Connect to a cluster",
        "dashboard tunnel env ssh-config get-head-ip get-worker-ips",
    ),
    (
        "Scale and debug",
        "request-resources monitor logs cluster-dump local-dump kill-random-node",
    ),
    (
        "Configure",
        "config schema render import secret plugin completions",
    ),
    ("Use a team server", "login logout operation token usage"),
    ("Administer a team server", "serve tenant user audit backup"),
];

/// Each paragraph belongs to the command on its first line.
const EXAMPLES: &str = include_str!("examples.txt");

fn examples() -> impl Iterator<Item = (&'static str, &'static str)> {
    EXAMPLES
        .split("\n\n")
        .filter_map(|paragraph| paragraph.trim_end().split_once('\n'))
}

fn with_examples(command: Command, path: &str) -> Command {
    let header = *command.get_styles().get_header();
    let command = match examples().find(|(owner, _)| *owner == path) {
        Some((_, lines)) => command.after_help(format!("{header}Examples:{header:#}\n{lines}")),
        None => command,
    };
    command.mut_subcommands(|child| {
        let path = format!("{path} {}", child.get_name());
        with_examples(child, &path)
    })
}

/// The parser with its examples, as the manual pages show it.
pub(crate) fn documented() -> Command {
    with_examples(Cli::command(), "raylift")
}

/// clap has one heading for all subcommands, so each group is rendered as a command of its own.
pub(crate) fn grouped() -> Command {
    let cli = documented();
    let header = *cli.get_styles().get_header();
    let mut template = "{about}\n\n{usage-heading} raylift [OPTIONS] <COMMAND>\n\n".to_owned();
    for (heading, names) in GROUPS {
        let members = names
            .split(' ')
            .filter_map(|name| cli.find_subcommand(name));
        let members = members
            .zip(0..)
            .map(|(member, place)| member.clone().display_order(place));
        let list = Command::new("group")
            .subcommands(members)
            .disable_help_subcommand(true)
            .help_template("  {subcommands}")
            .render_help();
        let list = list.ansi().to_string();
        template += &format!("{header}{heading}:{header:#}\n  {}\n\n", list.trim());
    }
    cli.mut_subcommands(|command| command.hide(true))
        .help_template(template + "{all-args}{after-help}")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn every_command_is_in_one_group() {
        let cli = Cli::command();
        let shown = cli.get_subcommands().filter(|it| !it.is_hide_set());
        let mut shown: Vec<_> = shown.map(Command::get_name).collect();
        let mut grouped: Vec<_> = GROUPS.iter().flat_map(|it| it.1.split(' ')).collect();
        shown.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(shown, grouped);
    }

    #[test]
    fn every_example_is_a_valid_use_of_its_command() {
        for (owner, text) in examples() {
            // A longer line would be wrapped on a terminal, and could then not be pasted.
            assert!(text.lines().all(|line| line.len() <= 80), "{owner}");
            let text = text.replace("\\\n    ", "");
            let lines = text.lines().map(str::trim);
            let lines: Vec<_> = lines.filter(|line| !line.starts_with('#')).collect();
            assert!(lines.iter().any(|line| line.starts_with(owner)), "{owner}");
            for line in lines {
                let words = line.split(' ').map(Into::into).collect();
                if let Err(error) = Cli::try_parse_from(crate::commands::sort_words(words)) {
                    panic!("`{line}`: {error}");
                }
            }
        }
    }
}
