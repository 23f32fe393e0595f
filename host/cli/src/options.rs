//! The flags that every command has.

use clap::{ArgAction, Args, ValueEnum};

#[derive(Args, Clone)]
#[command(next_help_heading = "Output options")]
pub(crate) struct Global {
    /// Write one JSON document to stdout, on failure too
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Report a failure only in the JSON, for a caller that reports it again
    #[arg(long, global = true, hide = true)]
    pub(crate) quiet_failure: bool,
    /// End once this descriptor ends, so that a caller that dies leaves no process
    #[arg(long, global = true, hide = true, value_parser = clap::value_parser!(i32).range(0..))]
    pub(crate) while_fd: Option<i32>,
    /// Write live events to this descriptor, as JSON lines
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    pub(crate) events_fd: Option<i32>,
    /// Show the output of commands on the nodes, and plugins' requests; -vv adds retries and the requests' bodies
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub(crate) verbose: u8,
    /// Live progress (pretty) or plain lines (record)
    #[arg(
        long,
        global = true,
        value_name = "STYLE",
        default_value = "auto",
        ignore_case = true
    )]
    pub(crate) log_style: LogStyle,
    /// Whether to use colour
    #[arg(
        long,
        global = true,
        value_name = "WHEN",
        default_value = "auto",
        ignore_case = true
    )]
    pub(crate) log_color: LogColor,
    /// Work from this machine, also while you are logged in to a server
    #[arg(long, global = true, help_heading = "Server options")]
    pub(crate) no_server: bool,
    /// The tenant to act in, for an operator or a member of several
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        help_heading = "Server options",
        conflicts_with = "no_server"
    )]
    pub(crate) tenant: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum LogStyle {
    Auto,
    Record,
    Pretty,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum LogColor {
    Auto,
    True,
    False,
}
