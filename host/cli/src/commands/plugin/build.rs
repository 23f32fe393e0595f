use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Args;
use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::manifest::{BUILT_WITH, Manifest, SECTION};
use raylift_sys::VERSION;
use serde_json::json;

use super::new::{KIT, write};
use crate::context::Context;

const COMPONENTIZE_PY: &str = "componentize-py==0.25.1";

/// Make the component, with its manifest, from the project in this directory
///
/// It builds a `Cargo.toml` with cargo, and an `app.py` with componentize-py.
#[derive(Args)]
pub(crate) struct BuildArgs {
    /// Add the manifest to this component, which another toolchain has made
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    component: Option<PathBuf>,
}

pub(super) struct Project {
    pub(super) directory: PathBuf,
    name: String,
    manifest: Vec<u8>,
}

impl Project {
    /// In the working directory, or one above it.
    pub(super) fn find(context: &Context) -> Result<Option<Self>> {
        let mut above = context.user.working_dir.ancestors();
        let Some(directory) = above.find(|directory| directory.join("plugin.yaml").is_file())
        else {
            return Ok(None);
        };
        let manifest = fs_err::read(directory.join("plugin.yaml"))?;
        let read = Manifest::parse(&manifest).map_err(|problem| {
            Error::new(
                ErrorKind::InvalidConfig,
                format!(
                    "in `{}`, {problem}",
                    directory.join("plugin.yaml").display()
                ),
            )
        })?;
        Ok(Some(Self {
            directory: directory.to_owned(),
            name: read.name,
            manifest,
        }))
    }

    fn python(&self) -> Result<Vec<u8>> {
        let scratch = tempfile::tempdir()?;
        let mut wit = self.directory.join("raylift/wit");
        if !wit.is_dir() {
            KIT.iter()
                .try_for_each(|(path, text)| write(scratch.path(), path, text))?;
            wit = scratch.path().join("wit");
        }
        let suspends =
            fs_err::read_to_string(self.directory.join("app.py"))?.contains("\nclass Suspend");
        let (world, output) = (
            if suspends {
                "suspending-machines-plugin"
            } else {
                "machines-plugin"
            },
            scratch.path().join("app.wasm"),
        );
        let mut command = Command::new("componentize-py");
        command
            .current_dir(&self.directory)
            .arg("-d")
            .arg(wit)
            .args(["-w", world, "componentize", "app", "-o"])
            .arg(&output);
        match command.stdout(std::io::stderr()).status() {
            Ok(status) if status.success() => Ok(fs_err::read(output)?),
            Ok(_) => Err(Error::new(ErrorKind::Other, "the plugin does not compile")),
            Err(error) if error.kind() == NotFound => Err(Error::new(
                ErrorKind::Local,
                "`componentize-py` is not on PATH",
            )
            .hint(format!("run `pip install {COMPONENTIZE_PY}`"))),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns the component's path.
    pub(super) fn build(&self, context: &Context, given: Option<&Path>) -> Result<PathBuf> {
        let with_manifest = |mut component: Vec<u8>| {
            raylift_pack::add_section(&mut component, SECTION, &self.manifest);
            component
        };
        let path = self.directory.join(format!("{}.wasm", self.name));
        let mut component = match given {
            Some(given)
                if given.canonicalize().ok() == path.canonicalize().ok().or(Some(path.clone())) =>
            {
                return Err(Error::new(
                    ErrorKind::Usage,
                    format!("`{}` is where the result goes", given.display()),
                )
                .hint("give your component another name"));
            }
            Some(given) => with_manifest(fs_err::read(given)?),
            // The SDK's `export!` puts the manifest in.
            None if self.directory.join("Cargo.toml").exists() => {
                raylift_pack::build_project(&self.directory)
                    .map_err(|error| Error::new(ErrorKind::Other, format!("{error:#}")))?
            }
            None if self.directory.join("app.py").exists() => with_manifest(self.python()?),
            None => {
                return Err(Error::new(
                    ErrorKind::Usage,
                    "the project has neither a `Cargo.toml` nor an `app.py`",
                )
                .hint("for another language, give its component with `--component`"));
            }
        };
        raylift_pack::add_section(&mut component, BUILT_WITH, VERSION.as_bytes());
        // The last good one stays until this one is known to be a plugin.
        let draft = path.with_extension("new.wasm");
        fs_err::write(&draft, component)?;
        if let Err(mut error) = context
            .local
            .catalog()
            .inspect_plugin(&draft.to_string_lossy())
        {
            error.message = error.message.replace(
                &*draft.to_string_lossy(),
                &given.unwrap_or(&path).to_string_lossy(),
            );
            fs_err::remove_file(&draft)?;
            return Err(error
                .hint("a Rust plugin needs one `raylift_sdk::export!`, and any other must come without a manifest"));
        }
        fs_err::rename(&draft, &path)?;
        Ok(path)
    }
}

pub(super) fn run(context: &Context, args: &BuildArgs) -> Result<u8> {
    let missing = || {
        Error::new(ErrorKind::Usage, "there is no `plugin.yaml` here")
            .hint("`raylift plugin new NAME` starts a project")
    };
    let path = Project::find(context)?
        .ok_or_else(missing)?
        .build(context, args.component.as_deref())?;
    Ok(
        context.result(&json!({"path": path.to_string_lossy()}), || {
            path.display().to_string()
        }),
    )
}
