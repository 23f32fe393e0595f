//! Reading the files that `raylift.environment.requirements` names.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::config::environment::{PythonEnvironment, Requirements};
use raylift_core::text::{decode_text, neutralise};
use raylift_sys::{UserScope, files};
use serde::Serialize;

/// Starts a constraint in the one file that a server is sent.
const INLINE_CONSTRAINT: &str = "--raylift-constraint ";
const MAX_FILES: usize = 100;
const MAX_BYTES: u64 = 32 << 20;

/// All that resolving needs of this machine's files.
#[derive(Debug, Default, PartialEq, Serialize)]
pub(crate) struct RequirementFiles {
    pub(super) requirements: String,
    pub(super) constraints: String,
    /// A uv project's files, by name.
    pub(super) project: BTreeMap<&'static str, String>,
}

fn wrong(message: String) -> Error {
    Error::new(ErrorKind::InvalidConfig, neutralise(&message))
}

fn read_text(path: &Path) -> Result<String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    let read =
        std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| wrong(format!("cannot read the requirements in `{name}`: {error}")))?
        as u64
        > MAX_BYTES
    {
        return Err(wrong(format!(
            "`{name}` is larger than {} MiB",
            MAX_BYTES >> 20
        )));
    }
    let text = decode_text(&bytes).map_err(|line| {
        wrong(format!(
            "{name}:{line}: the file is not UTF-8 or UTF-16 text"
        ))
    })?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The value of an option such as `-r FILE`, `-rFILE` or `--requirement=FILE`.
fn option<'a>(line: &'a str, short: &str, long: &str) -> Option<&'a str> {
    Some(
        line.strip_prefix(long)
            .or_else(|| line.strip_prefix(short))?
            .trim_start_matches([' ', '\t', '=']),
    )
}

impl RequirementFiles {
    /// `find` gives the path on this machine for one that the cluster file names.
    pub(crate) fn read(
        environment: &PythonEnvironment,
        user: Option<&UserScope>,
        find: impl Fn(&str) -> Result<PathBuf>,
    ) -> Result<Self> {
        let mut files = Self::default();
        match &environment.requirements {
            None => {}
            Some(Requirements::List(list)) => {
                files.requirements = list
                    .iter()
                    .map(|item| format!("{}\n", item.trim()))
                    .collect()
            }
            Some(Requirements::Path(typed)) => match find(typed)? {
                // An upload may hold a link to any of the server's files.
                path if user.is_none()
                    && ["", "pyproject.toml", "uv.lock", ".python-version"]
                        .iter()
                        .any(|name| path.join(name).components().as_path().is_symlink()) =>
                {
                    return Err(wrong(format!(
                        "the requirements in `{typed}` are a link, which a server does not follow"
                    )));
                }
                path if path.is_dir() => files.add_project(&path)?,
                path if path.ends_with("uv.lock") || path.ends_with("pyproject.toml") => {
                    files.add_project(path.parent().unwrap_or(&path))?
                }
                path if !typed.contains(['/', '.']) && !path.exists() => {
                    return Err(wrong(format!(
                        "there is no requirements file `{}`",
                        path.display()
                    ))
                    .hint(format!("for a package, write a list: `[{typed}]`")));
                }
                path => files.add_file(&path, user, false, &mut 0)?,
            },
        }
        files.check_hashes().map(|()| files)
    }

    /// uv would ignore the hash of a requirement that does not name one release.
    fn check_hashes(&self) -> Result<()> {
        let text = [&*self.requirements, &self.constraints]
            .concat()
            .replace("\\\n", " ");
        let hashed = text.lines().filter_map(|line| line.split_once("--hash"));
        for (requirement, _) in hashed {
            let named = requirement.split(';').next().unwrap_or_default().trim();
            let (name, rest) =
                named.split_at(named.find(['=', '<', '>', '!', '~', '@', ':']).unwrap_or(0));
            let is_exact = rest.starts_with("==") && !rest.contains(['*', ',']);
            if name.is_empty() || !(is_exact || rest.starts_with('@')) {
                return Err(wrong(format!(
                    "the hash of the requirement `{named}` cannot be checked"
                ))
                .hint("write it as `NAME==VERSION` or `NAME @ URL`"));
            }
        }
        Ok(())
    }

    /// Writes them into an empty directory, and returns the path from which they read back as they are.
    pub(crate) fn save(&self, directory: &Path) -> Result<PathBuf> {
        let saved = directory.join("requirements");
        for (name, text) in &self.project {
            files::write_private(&saved.join(name), text.as_bytes())?;
        }
        if self.project.is_empty() {
            let constraints = self
                .constraints
                .lines()
                .map(|line| format!("{INLINE_CONSTRAINT}{line}\n"));
            files::write_private(
                &saved,
                (self.requirements.clone() + &constraints.collect::<String>()).as_bytes(),
            )?;
        }
        Ok(saved)
    }

    fn add_project(&mut self, directory: &Path) -> Result<()> {
        if !directory.join("uv.lock").exists() {
            return Err(wrong(format!(
                "the project `{}` has no `uv.lock`",
                directory.display()
            ))
            .hint("run `uv lock` there, or name a requirements file"));
        }
        for name in ["pyproject.toml", "uv.lock", ".python-version"] {
            if name != ".python-version" || directory.join(name).exists() {
                self.project.insert(name, read_text(&directory.join(name))?);
            }
        }
        Ok(())
    }

    /// Comments and blank lines are dropped, so that editing them changes no node.
    fn add_file(
        &mut self,
        path: &Path,
        user: Option<&UserScope>,
        constrains: bool,
        count: &mut usize,
    ) -> Result<()> {
        *count += 1;
        if *count > MAX_FILES {
            return Err(wrong(format!(
                "`{}` includes itself, or more than {MAX_FILES} files",
                path.display()
            )));
        }
        for (line, number) in read_text(path)?.lines().zip(1..) {
            let comment = line.match_indices('#').find(|(at, _)| {
                line[..*at]
                    .chars()
                    .next_back()
                    .is_none_or(char::is_whitespace)
            });
            let line = line[..comment.map_or(line.len(), |(at, _)| at)].trim();
            let includes = [
                (option(line, "-r", "--requirement"), constrains),
                (option(line, "-c", "--constraint"), true),
            ];
            if let Some(constraint) = line.strip_prefix(INLINE_CONSTRAINT) {
                self.constraints += &format!("{constraint}\n");
            } else if let Some((name, constrains)) = includes
                .into_iter()
                .find_map(|(name, constrains)| Some((name?, constrains)))
            {
                // Only a user's own machine is trusted with a path out of a file.
                let Some(user) = user else {
                    return Err(wrong(format!(
                        "line {number} of the requirements names a file, which a server does not read"
                    )));
                };
                self.add_file(
                    &user.resolve(&path.with_file_name("").join(name).to_string_lossy()),
                    Some(user),
                    constrains,
                    count,
                )?;
            } else if option(line, "-e", "--editable")
                .unwrap_or(line)
                .starts_with('.')
            {
                return Err(wrong(format!(
                    "{}:{number}: `{line}` is a path on this machine, which the nodes do not have",
                    path.display()
                ))
                .hint("mount it with `file_mounts`, and install it in `setup_commands`"));
            } else if !line.is_empty() {
                *if constrains {
                    &mut self.constraints
                } else {
                    &mut self.requirements
                } += &format!("{line}\n");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[(&str, &[u8])], typed: &str) -> Result<RequirementFiles> {
        let directory = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            files::write_private(&directory.path().join(name), bytes).unwrap();
        }
        let environment = PythonEnvironment {
            requirements: Some(Requirements::Path(typed.into())),
            ..PythonEnvironment::default()
        };
        let user = UserScope {
            variables: BTreeMap::new(),
            home: "/".into(),
            working_dir: "/".into(),
        };
        let found = RequirementFiles::read(&environment, Some(&user), |typed| {
            Ok(directory.path().join(typed))
        })?;
        // A server gets the same, and follows no include.
        let saved = found.save(directory.path()).unwrap();
        assert_eq!(
            RequirementFiles::read(&environment, None, |_| Ok(saved.clone())).unwrap(),
            found
        );
        let on_server =
            RequirementFiles::read(&environment, None, |typed| Ok(directory.path().join(typed)));
        assert_eq!(on_server.is_err(), files.len() > 1);
        Ok(found)
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = read(&[("r.txt", b"a==1\nb @ https://h/b.zip#egg=b\n")], "r.txt").unwrap();
        assert_eq!(clean.requirements, "a==1\nb @ https://h/b.zip#egg=b\n");
        let untidy = "\u{feff}# pinned\r\na==1  # why\r\n\r\n  b @ https://h/b.zip#egg=b";
        let utf16: Vec<_> = untidy.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [untidy.as_bytes(), &utf16] {
            assert_eq!(read(&[("r.txt", bytes)], "r.txt").unwrap(), clean);
        }
    }

    #[test]
    fn a_hash_needs_one_named_release() {
        let with_hash = |requirement: &str| {
            let text = format!("{requirement} \\\n  --hash=sha256:00");
            read(&[("r.txt", text.as_bytes())], "r.txt")
        };
        for exact in [
            "a[b]==1",
            "a == 1 ; python_version >= '3'",
            "a @ https://h/a.whl",
        ] {
            assert!(with_hash(exact).is_ok(), "{exact}");
        }
        for loose in [
            "a",
            "a>=1",
            "a==1.*",
            "a; os_name == 'posix'",
            "https://h/a.whl",
        ] {
            assert!(
                with_hash(loose)
                    .unwrap_err()
                    .message
                    .contains("cannot be checked")
            );
        }
    }

    #[test]
    fn includes_start_from_their_own_file() {
        let files: [(_, &[u8]); 3] = [
            ("r.txt", b"-r sub/base.txt\nb"),
            ("sub/base.txt", b"a\n--constraint=../c.txt"),
            ("c.txt", b"a<2"),
        ];
        let found = read(&files, "r.txt").unwrap();
        assert_eq!(
            (&*found.requirements, &*found.constraints),
            ("a\nb\n", "a<2\n")
        );
    }

    #[test]
    fn what_no_node_could_install_is_refused_with_its_place() {
        for (text, typed, expected) in [
            (
                "a\n-e .",
                "r.txt",
                "r.txt:2: `-e .` is a path on this machine",
            ),
            ("-r r.txt", "r.txt", "includes itself"),
            ("-r gone.txt", "r.txt", "gone.txt`: No such file"),
            ("", ".", "has no `uv.lock`"),
        ] {
            let message = read(&[("r.txt", text.as_bytes())], typed)
                .unwrap_err()
                .message
                .clone();
            assert!(message.contains(expected), "{message}");
        }
    }
}
