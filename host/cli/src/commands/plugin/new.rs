use std::path::Path;

use clap::{Args, ValueEnum};
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::{NAME_RULE, is_name};
use raylift_core::text::neutralise;
use serde_json::json;

use crate::context::Context;

/// The SDK and the WIT, by their paths.
pub(super) static KIT: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/kit.rs"));

/// A new project is an example under another name, so what is tested is what users get.
macro_rules! example {
    ($directory:literal: $($path:literal),*) => {
        &[$(($path, include_str!(concat!("../../../../../examples/", $directory, "/", $path)))),*]
    };
}
const SHARED: &[(&str, &str)] = example!("inventory": "plugin.yaml", "cluster.yaml", "service.py");
const RUST: &[(&str, &str)] = example!("inventory": "Cargo.toml", "src/lib.rs", "src/tests.rs");
const MANAGED: &[(&str, &str)] = example!("platform": "plugin.yaml", "cluster.yaml", "service.py", "Cargo.toml", "src/lib.rs", "src/tests.rs");
const CLOUD: &[(&str, &str)] = example!("cloud": "plugin.yaml", "cluster.yaml", "service.py", "Cargo.toml", "src/lib.rs", "src/tests.rs");
const PYTHON: &[(&str, &str)] = example!("inventory-python": "app.py", "api.py", "test_api.py");

/// Start a provider in a new directory: a working one, with tests, the SDK and a service to try it on
#[derive(Args)]
pub(crate) struct NewArgs {
    /// What cluster files will call it in `provider.type`
    name: String,
    #[arg(long, default_value = "rust")]
    language: Language,
    #[arg(long, default_value = "machines")]
    kind: ProviderKind,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ProviderKind {
    /// The platform gives machines, and raylift starts Ray on them
    Machines,
    /// The same, for an API with OAuth2, pages, and operations to poll
    Cloud,
    /// The platform starts and scales Ray itself
    Managed,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Language {
    Rust,
    Python,
}

pub(super) fn write(directory: &Path, path: &str, text: &str) -> Result<()> {
    let path = directory.join(path);
    fs_err::create_dir_all(path.parent().unwrap_or(directory))?;
    Ok(fs_err::write(path, text)?)
}

pub(super) fn run(context: &Context, args: &NewArgs) -> Result<u8> {
    let (name, rust) = (&args.name, args.language == Language::Rust);
    if !is_name(name) {
        return Err(Error::new(
            ErrorKind::Usage,
            format!("`{}` cannot be a plugin's name", neutralise(name)),
        )
        .hint(NAME_RULE));
    }
    let (example, files) = match (args.kind, args.language) {
        (ProviderKind::Machines, Language::Rust) => ("inventory", [SHARED, RUST].concat()),
        (ProviderKind::Machines, Language::Python) => ("inventory", [SHARED, PYTHON].concat()),
        (ProviderKind::Cloud, Language::Rust) => ("cloud", CLOUD.to_vec()),
        (ProviderKind::Cloud, Language::Python) => {
            return Err(
                Error::new(ErrorKind::Usage, "there is such a project only for Rust")
                    .hint("leave out `--kind`"),
            );
        }
        (ProviderKind::Managed, Language::Rust) => ("platform", MANAGED.to_vec()),
        (ProviderKind::Managed, Language::Python) => {
            return Err(Error::new(ErrorKind::Usage, "there is a managed project only for Rust")
                .hint("build a component for the world `managed-plugin`, and give it to `plugin build --component`"));
        }
    };
    let plugins = context
        .local
        .catalog()
        .plugins
        .list()?
        .into_iter()
        .flatten();
    if plugins
        .filter(|plugin| plugin.builtin)
        .any(|plugin| plugin.name == *name || plugin.aliases.contains(name))
    {
        return Err(Error::new(
            ErrorKind::Usage,
            format!("the name `{name}` belongs to a built-in plugin"),
        ));
    }
    let directory = context.user.working_dir.join(name);
    if directory.symlink_metadata().is_ok()
        && directory
            .read_dir()
            .map_or(true, |mut entries| entries.next().is_some())
    {
        return Err(
            Error::new(ErrorKind::Conflict, format!("`{name}` exists already"))
                .hint("choose another name or directory"),
        );
    }
    for (path, text) in files {
        // In quotes, since YAML would read a name such as `no` as something else.
        let text = text.replace(&format!("plugin-{example}"), &format!("plugin-{name}"));
        let text = text.replace(&format!(": {example}\n"), &format!(": \"{name}\"\n"));
        write(&directory, path, &text.replace("../../sdk", "raylift/sdk"))?;
    }
    for (path, text) in KIT
        .iter()
        .filter(|(path, _)| rust || !path.starts_with("sdk/"))
    {
        write(&directory.join("raylift"), path, text)?;
    }
    write(&directory, ".gitignore", "/target\n/*.wasm\n__pycache__\n")?;

    let (source, tests) = if rust {
        ("src/lib.rs", "cargo test")
    } else {
        ("app.py", "python3 -m unittest")
    };
    let program = context.program();
    let steps = [
        (tests.to_owned(), "its own tests"),
        (format!("{program} plugin build"), "make the component"),
        (
            format!("{program} plugin test"),
            "test it against the service that cluster.yaml names",
        ),
        (
            format!("{program} plugin install {name}.wasm"),
            "let cluster files use it",
        ),
    ];
    let steps = crate::render::table(
        "  ",
        &steps.map(|(command, what)| vec![command, format!("# {what}")]),
    );
    Ok(context.result(&json!({"path": directory.to_string_lossy()}), || {
        format!("`{name}/` has a provider for the small service in its `service.py`. Edit `{source}` and `plugin.yaml` for yours.\n\nThere:\n{steps}")
    }))
}
