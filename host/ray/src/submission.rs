//! From what a user asks of a job to what Ray is sent, with the local files packed.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Result};
use raylift_core::hash::sha256_hex;
use raylift_core::text::neutralise;
use raylift_core::yaml;
use raylift_sys::{UserScope, files};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::package::{self, MAX_BYTES};

/// A key of a job's metadata.
pub(crate) const SUBMITTED_BY: &str = "raylift.submitted_by";

#[derive(Debug, Clone, Default)]
pub struct JobRequest {
    /// A shell command.
    pub entrypoint: String,
    pub id: Option<String>,
    /// As Ray defines it. Local paths in it start from the working directory.
    pub runtime_env: Map<String, Value>,
    /// The other fields of Ray's request, such as `metadata` and `entrypoint_num_cpus`.
    pub fields: Map<String, Value>,
    /// Ray gives jobs with the same files the same working directory, unless this is set.
    pub has_own_directory: bool,
}

/// A job that needs nothing more of this machine.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Submission {
    pub id: String,
    pub body: Map<String, Value>,
    /// By their names in Ray.
    #[serde(skip)]
    pub packages: Vec<(String, Vec<u8>)>,
}

impl Submission {
    /// Records who submits the job.
    #[must_use]
    pub fn by(mut self, submitter: &str) -> Self {
        self.body.entry("metadata").or_insert(Map::new().into())[SUBMITTED_BY] = submitter.into();
        self
    }

    /// Gives the job a variable, which its tasks and actors inherit.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        let runtime_env = self.body.entry("runtime_env").or_insert(Value::Null);
        runtime_env["env_vars"][name] = value.into();
    }

    /// From a request to Ray's Jobs API that a server was sent.
    pub fn from_body(mut body: Map<String, Value>) -> Result<Self> {
        let given = Value::Object(body.clone());
        let is_mapping = |value: &Value| value.is_object() || value.is_null();
        let runtime_env = &given["runtime_env"];
        if ![&given["metadata"], runtime_env, &runtime_env["env_vars"]]
            .into_iter()
            .all(is_mapping)
        {
            return Err(wrong(
                "the job's `metadata`, `runtime_env` and `env_vars` must be objects".into(),
            ));
        }
        let id = body
            .remove("submission_id")
            .and_then(|id| Some(id.as_str()?.to_owned()));
        let id = Self::checked_id(id, given["entrypoint"].as_str().unwrap_or_default())?;
        Ok(Self {
            id,
            body,
            packages: Vec::new(),
        })
    }

    /// Reads the packages, which are the files of this directory.
    pub fn with_packages(&self, directory: &Path) -> Result<Self> {
        let read = |path: PathBuf| {
            let name = path.file_name().unwrap_or_default().display().to_string();
            Ok((name, fs_err::read(&path)?))
        };
        let packages = files::entries(directory)?
            .into_iter()
            .map(read)
            .collect::<Result<_>>()?;
        Ok(Self {
            packages,
            ..self.clone()
        })
    }

    /// The name that Ray gives to the job's working directory on each node, if it has one.
    pub fn package(&self) -> Option<String> {
        package_name(self.body.get("runtime_env")?["working_dir"].as_str()?)
    }

    pub fn submitter(&self) -> &str {
        let metadata = self.body.get("metadata");
        metadata
            .and_then(|it| it[SUBMITTED_BY].as_str())
            .unwrap_or_default()
    }

    pub fn entrypoint(&self) -> &str {
        self.body
            .get("entrypoint")
            .and_then(Value::as_str)
            .unwrap_or_default()
    }
}

pub(crate) fn package_name(uri: &str) -> Option<String> {
    let (scheme, rest) = uri.strip_suffix(".zip").unwrap_or(uri).split_once("://")?;
    let plain = rest.replace(['/', ':', '@', '+', '.', ' ', '(', ')'], "_");
    Some(if scheme == "gcs" {
        plain
    } else {
        format!("{scheme}_{plain}")
    })
}

fn wrong(message: String) -> Error {
    Error::new(ErrorKind::Usage, neutralise(&message))
}

fn read_at_most(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    read.map_err(|error| wrong(format!("cannot read `{}`: {error}", path.display())))?;
    Ok(bytes)
}

fn read_yaml(path: &Path) -> Result<Map<String, Value>> {
    yaml::from_bytes(&read_at_most(path, yaml::MAX_BYTES as u64)?)
        .map_err(|problem| wrong(format!("in `{}`, {problem}", path.display())))
}

/// The lines of a requirements file, as Ray's client would send them.
fn requirements(path: &Path) -> Result<Value> {
    let text = yaml::decode(&read_at_most(path, yaml::MAX_BYTES as u64)?)
        .map_err(|problem| wrong(format!("in `{}`, {}", path.display(), problem.message)))?;
    Ok(text
        .split(['\n', '\r'])
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect())
}

struct Packer<'a> {
    env: &'a UserScope,
    excludes: Vec<String>,
    /// The last entry of a working directory. Whatever is newer on a node was written by a job.
    end_mark: String,
    packages: Vec<(String, Vec<u8>)>,
}

impl Packer<'_> {
    fn path(&self, key: &str, typed: &str) -> Result<PathBuf> {
        let path = self.env.resolve(typed);
        path.metadata()
            .map_err(|error| wrong(format!("cannot use `{typed}` as `{key}`: {error}")))?;
        // A module keeps the name by which it was typed, also where that is a link.
        Ok(if path.file_name().is_some() {
            path.components().collect()
        } else {
            path.canonicalize()?
        })
    }

    /// Replaces a local path with the address that its package will have.
    fn upload(&mut self, key: &str, value: &mut Value) -> Result<()> {
        let typed = value
            .as_str()
            .ok_or_else(|| wrong(format!("`{key}` needs a path or a URL, not {value}")))?;
        if typed.contains("://") {
            return Ok(());
        }
        let (path, module) = (self.path(key, typed)?, key == "py_modules");
        let (name, contents) = match path.extension().and_then(|extension| extension.to_str()) {
            _ if path.is_dir() => (
                None,
                package::pack(
                    &path,
                    module,
                    &self.excludes,
                    (!module).then_some(&self.end_mark),
                )?,
            ),
            Some("py") if module => (None, package::pack(&path, true, &[], None)?),
            // pip reads a wheel's name.
            Some("whl") if module => (path.file_name(), read_at_most(&path, MAX_BYTES)?),
            Some("zip") if !module => (None, read_at_most(&path, MAX_BYTES)?),
            _ if module => {
                return Err(wrong(format!(
                    "`{typed}` is not a directory, a .py file or a wheel"
                )));
            }
            _ => {
                return Err(wrong(format!(
                    "`{typed}` is not a directory or a .zip file"
                )));
            }
        };
        if contents.len() as u64 > MAX_BYTES {
            return Err(wrong(format!(
                "`{typed}` is larger than the {} MiB that Ray takes",
                MAX_BYTES >> 20
            )));
        }
        let name = match name.map(|name| name.to_string_lossy().into_owned()) {
            Some(name)
                if name
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "._-+".contains(c)) =>
            {
                name
            }
            Some(name) => return Err(wrong(format!("`{name}` is not a wheel's name"))),
            None => format!("_ray_pkg_{}.zip", &sha256_hex(&contents)[..32]),
        };
        *value = format!("gcs://{name}").into();
        self.packages.push((name, contents));
        Ok(())
    }

    fn runtime_env(&mut self, runtime_env: &mut Map<String, Value>) -> Result<()> {
        for (key, value) in runtime_env.iter_mut().filter(|(_, value)| !value.is_null()) {
            match (key.as_str(), value) {
                ("working_dir", value) => self.upload(key, value)?,
                ("py_modules", Value::Array(modules)) => modules
                    .iter_mut()
                    .try_for_each(|module| self.upload(key, module))?,
                ("pip" | "uv", value) => {
                    let list = if value.is_object() {
                        value.get_mut("packages")
                    } else {
                        Some(value)
                    };
                    if let Some((typed, list)) =
                        list.and_then(|list| Some((list.as_str()?.to_owned(), list)))
                    {
                        *list = requirements(&self.path(key, &typed)?)?;
                    }
                }
                ("env_vars", Value::Object(variables)) => {
                    if let Some((name, _)) = variables.iter().find(|(_, value)| !value.is_string())
                    {
                        return Err(wrong(format!(
                            "in `env_vars`, the value of `{name}` is not text"
                        ))
                        .hint("put it in quotes"));
                    }
                }
                ("conda", value) => {
                    // Any other text is the name of an environment on the nodes.
                    if let Some(typed) = value
                        .as_str()
                        .filter(|text| text.ends_with(".yml") || text.ends_with(".yaml"))
                    {
                        *value = read_yaml(&self.path(key, typed)?)?.into();
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Submission {
    pub fn read_runtime_env(user: &UserScope, typed: &str) -> Result<Map<String, Value>> {
        read_yaml(&user.resolve(typed))
    }

    fn checked_id(id: Option<String>, entrypoint: &str) -> Result<String> {
        let id = id.unwrap_or_else(|| format!("raylift-{}", files::random_hex::<5>()));
        // Ray puts it into URLs and file names as it is.
        if !id.starts_with(char::is_alphanumeric)
            || id.len() > 200
            || !id.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
        {
            return Err(
                wrong(format!("`{}` cannot be a job's id", id.escape_debug())).hint(
                    "start with a letter or digit, and use up to 200 of those, `.`, `_` and `-`",
                ),
            );
        }
        if entrypoint.trim().is_empty() {
            return Err(wrong("the job has no command".into()));
        }
        Ok(id)
    }

    /// Reads and packs all that the job needs, so that a slip shows before any machine is made.
    pub async fn pack(user: &Arc<UserScope>, request: JobRequest) -> Result<Self> {
        let JobRequest {
            entrypoint,
            id,
            mut runtime_env,
            fields: mut body,
            has_own_directory,
        } = request;
        let id = Self::checked_id(id, &entrypoint)?;
        let excludes = serde_json::from_value::<Option<_>>(
            runtime_env.get("excludes").cloned().unwrap_or_default(),
        )
        .map_err(|_| wrong("`excludes` must be a list of patterns".into()))?;
        let user = user.clone();
        files::in_background(move || {
            let mut packer = Packer {
                env: &user,
                excludes: excludes.unwrap_or_default(),
                end_mark: if has_own_directory {
                    format!(".raylift/{id}")
                } else {
                    ".raylift".to_owned()
                },
                packages: Vec::new(),
            };
            packer.runtime_env(&mut runtime_env)?;
            body.extend([
                ("entrypoint".into(), entrypoint.into()),
                ("runtime_env".into(), runtime_env.into()),
            ]);
            Ok(Submission {
                id,
                body,
                packages: packer.packages,
            })
        })
        .await
    }
}
