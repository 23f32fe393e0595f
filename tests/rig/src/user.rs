//! Someone at a terminal, with a home of their own and a cleared environment.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

pub struct User {
    pub(crate) binary: PathBuf,
    root: TempDir,
    pub variables: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        command
            .output()
            .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"))
            .into()
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(
            self.status,
            Some(status),
            "\nstdout:\n{}\nstderr:\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// Asserts that the text is on one of the two streams.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(
            !self.stdout.contains(text) && !self.stderr.contains(text),
            "{text:?} is in\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error} in\n{}\n{}", self.stdout, self.stderr))
    }

    /// The plan of `up --json`, as "action node node, action node".
    #[track_caller]
    pub fn plan(&self) -> String {
        let line = |line: &Value| {
            let words = [&line["action"]]
                .into_iter()
                .chain(line["nodes"].as_array().unwrap());
            words
                .map(|word| word.as_str().unwrap())
                .collect::<Vec<_>>()
                .join(" ")
        };
        self.json()["plan"]
            .as_array()
            .unwrap_or_else(|| panic!("no plan in {self:?}"))
            .iter()
            .map(line)
            .collect::<Vec<_>>()
            .join(", ")
    }
}

impl From<std::process::Output> for Outcome {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl User {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        // A short path, since Ray's sockets are under it.
        let (binary, root) = (
            binary.into(),
            tempfile::Builder::new()
                .prefix("rl")
                .tempdir_in("/tmp")
                .unwrap(),
        );
        let ray = crate::ray_venv()
            .map(|venv| format!("{}/bin:", venv.display()))
            .unwrap_or_default();
        let at = |path: &str| root.path().join(path).display().to_string();
        let variables = [
            (
                "PATH",
                format!(
                    "{ray}{}:/usr/local/bin:/usr/bin:/bin",
                    binary.parent().unwrap().display()
                ),
            ),
            ("HOME", at("home")),
            ("RAYLIFT_HOME", at("home/raylift")),
            ("RAYLIFT_RUNTIME_DIR", at("run")),
            ("RAYLIFT_SYSTEM_SETTINGS", at("home/system.yaml")),
            ("LANG", "C.UTF-8".into()),
        ];
        // Compiling the plugins takes seconds in a debug build, so all users share that cache.
        let compiled = binary.with_file_name("compiled-plugins");
        fs::create_dir_all(&compiled)
            .and_then(|()| fs::create_dir_all(at("home/raylift/cache")))
            .unwrap();
        fs::write(at("home/system.yaml"), "{}").unwrap();
        std::os::unix::fs::symlink(compiled, at("home/raylift/cache/compiled")).unwrap();
        Self {
            binary,
            variables: variables
                .map(|(name, value)| (name.to_owned(), value))
                .into(),
            root,
        }
    }

    /// A path in the user's home, which is also the working directory.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join("home").join(relative)
    }

    pub fn runtime_dir(&self) -> PathBuf {
        self.root.path().join("run")
    }

    pub fn write(&self, relative: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| fs::write(path, contents))
            .unwrap();
    }

    /// Writes `c.yaml`.
    pub fn describe(&self, cluster: &Value) {
        self.write("c.yaml", serde_json::to_string_pretty(cluster).unwrap());
    }

    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .envs(self.variables.iter().cloned())
            .current_dir(self.path(""))
            .stdin(Stdio::null());
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(&self.binary);
        command.args(args);
        command
    }

    /// Runs raylift with arguments that have no spaces in them.
    pub fn run(&self, args: &str) -> Outcome {
        self.run_args(&args.split(' ').collect::<Vec<_>>())
    }

    pub fn run_args(&self, args: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(args))
    }

    pub fn run_with_input(&self, args: &[&str], input: &str) -> Outcome {
        let mut child = self
            .command(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        child.wait_with_output().unwrap().into()
    }

    pub fn spawn(&self, args: &str) -> Child {
        self.command(&args.split(' ').collect::<Vec<_>>())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    pub fn sh(&self, script: &str) -> Outcome {
        Outcome::of(self.program("bash").args(["-c", script]))
    }

    /// Applies `c.yaml`, and gives the plan.
    #[track_caller]
    pub fn up(&self) -> String {
        self.run("up c.yaml -y --json").ok().plan()
    }

    #[track_caller]
    pub fn status(&self, cluster: &str) -> Value {
        self.run_args(&["status", cluster, "--json"]).ok().json()
    }

    /// Kills raylift as soon as it has reported this many events. False if it ended first.
    pub fn kill_after_events(&self, args: &str, events: usize) -> bool {
        let mut child = self.spawn(&format!("{args} --events-fd 1"));
        let lines = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .map_while(Result::ok);
        let reached = lines
            .filter(|line| line.starts_with("{\"event\""))
            .take(events)
            .count()
            == events;
        child.kill().and_then(|()| child.wait()).unwrap();
        reached
    }

    /// The id and name of each process of this user's `localhost` clusters, as Linux has them.
    pub fn node_processes(&self) -> Vec<(u32, String)> {
        let directory = self.runtime_dir();
        let process = |entry: fs::DirEntry| {
            let name = fs::read_to_string(entry.path().join("comm"))
                .ok()?
                .trim()
                .to_owned();
            fs::read_link(entry.path().join("cwd"))
                .ok()?
                .starts_with(&directory)
                .then_some((entry.file_name().to_str()?.parse().ok()?, name))
        };
        fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(process)
            .collect()
    }

    /// Whether any file that raylift keeps, apart from the secrets themselves, holds this text.
    pub fn has_stored(&self, text: &str) -> bool {
        Outcome::of(self.program("grep").args([
            "-rqF",
            "--exclude-dir=secrets",
            "-e",
            text,
            "raylift",
        ]))
        .status
            == Some(0)
    }
}

/// Outside namespaces, nothing else would end the clusters of a test that failed.
impl Drop for User {
    fn drop(&mut self) {
        // A controller ends by itself once its directory is gone.
        if !crate::is_isolated() && !self.node_processes().is_empty() {
            for cluster in self
                .run("list --json")
                .json()
                .as_array()
                .into_iter()
                .flatten()
            {
                self.run_args(&["down", "-y", cluster["name"].as_str().unwrap_or_default()]);
            }
        }
    }
}
