use std::ffi::OsString;
use std::path::Path;

use clap::{Arg, Args, CommandFactory};
use raylift_core::api::{Error, ErrorKind, Result, RunEnv};
use raylift_core::shell::quote;
use raylift_runtime::{Exec, Nodes};

use super::ClusterArg;
use super::exec::CommandArgs;
use crate::context::Context;

/// Copy a Python script to the head, run it there, and pass on its exit status
#[derive(Args)]
pub(crate) struct SubmitArgs {
    #[command(flatten)]
    cluster: ClusterArg,
    #[arg(value_hint = clap::ValueHint::FilePath)]
    script: String,
    /// The script's arguments; put `--` before any that raylift also has
    script_args: Vec<String>,
    /// The script's arguments as one piece of shell text
    #[arg(
        long,
        hide = true,
        allow_hyphen_values = true,
        conflicts_with = "script_args"
    )]
    args: Option<String>,
    #[command(flatten)]
    run: CommandArgs,
    /// More arguments for screen
    #[arg(
        long,
        value_name = "ARGS",
        requires = "screen",
        allow_hyphen_values = true
    )]
    extra_screen_args: Option<String>,
}

/// Ray's `submit` takes its own flags from anywhere before `--`, and leaves the others to the script.
/// clap cannot, so the script's words are moved behind a `--` first.
pub(crate) fn sort_words(words: Vec<OsString>) -> Vec<OsString> {
    // Every command passes through here, and building the parser a second time is not free.
    if !words.iter().any(|word| word == "submit") {
        return words;
    }
    let mut cli = crate::commands::Cli::command();
    let first = words
        .iter()
        .skip(1)
        .position(|word| cli.find_subcommand(word).is_some());
    let Some(at) = first.map(|at| at + 1).filter(|at| words[*at] == "submit") else {
        return words;
    };
    cli.build();
    let flags: Vec<_> = cli
        .find_subcommand("submit")
        .into_iter()
        .flat_map(|submit| submit.get_arguments())
        .collect();
    let (mut own, mut scripts, mut operands) = (words[..=at].to_vec(), Vec::new(), 0);
    let mut rest = words[at + 1..].iter().cloned();
    while let Some(word) = rest.next().filter(|word| word != "--") {
        let text = word.to_string_lossy().into_owned();
        let is = |flag: &&&Arg| match text.strip_prefix("--") {
            Some(long) => flag.get_long() == long.split('=').next(),
            None => flag.get_short().is_some_and(|short| {
                text.starts_with(&format!("-{short}"))
                    && (text.len() == 2
                        || short == 'v' && text[1..].bytes().all(|byte| byte == b'v'))
            }),
        };
        match flags.iter().find(is) {
            Some(flag) => own.extend(
                [word].into_iter().chain(
                    (flag.get_action().takes_values() && !text.contains('='))
                        .then(|| rest.next())
                        .flatten(),
                ),
            ),
            None if operands < 2 => {
                operands += usize::from(!text.starts_with('-'));
                own.push(word);
            }
            None => scripts.push(word),
        }
    }
    own.into_iter()
        .chain(["--".into()])
        .chain(scripts)
        .chain(rest)
        .collect()
}

pub(super) async fn run(context: &Context, args: SubmitArgs) -> Result<u8> {
    let script = Path::new(&args.script);
    let name = script
        .file_name()
        .filter(|_| script.is_file())
        .map(|name| name.to_string_lossy());
    let name = name.ok_or_else(|| {
        Error::new(
            ErrorKind::Usage,
            format!("the script `{}` is not a file", args.script),
        )
    })?;
    let target = args.run.session.open(context, &args.cluster).await?;
    let arguments = args.args.unwrap_or_else(|| {
        args.script_args
            .iter()
            .map(|word| quote(word))
            .collect::<Vec<_>>()
            .join(" ")
    });
    let python = |directory: &str| {
        format!(
            "\"$(command -v python || echo python3)\" -u {directory}/{} {arguments}",
            quote(&name)
        )
    };
    // A pod's home may be read-only, and a job needs no copy there.
    let needs_shell = args.run.session.needs_shell();
    let nodes = target.optional_node_access().await?;
    let Some(cluster) = nodes.filter(|nodes| needs_shell || !nodes.is_managed()) else {
        let upload = tempfile::tempdir()?;
        fs_err::copy(script, upload.path().join(&*name))?;
        let runtime_env = [(
            "working_dir".to_owned(),
            upload.path().display().to_string().into(),
        )]
        .into_iter()
        .collect();
        return args
            .run
            .as_job(context, &*target, &python("."), runtime_env)
            .await;
    };
    let (head, command) = (cluster.node(&Nodes::Head).await?, python("~"));
    cluster
        .upload_path(&Nodes::Head, &args.script, &format!("~/{name}"))
        .await?;
    let session = &args.run.session;
    let exec = Exec {
        detach: session.multiplexer(args.extra_screen_args),
        ..session.exec(context, command, RunEnv::Container)
    };
    args.run
        .finish(context, &args.cluster, (&*target, &cluster), head, exec)
        .await
}
