//! A day's work on SSH hosts that nobody has prepared or tidied.

mod environment;
mod libraries;
mod ray;
mod untidy_hosts;

use std::net::TcpStream;

use raylift_rig::{Need, User, checkout, until};

pub(crate) const UV: Need = Need::Variable("RAYLIFT_TEST_UV");

/// Serves uv, and the wheels in the directories that these variables name, and has the user's uv look there.
pub(crate) fn start_index(user: &mut User, variables: &[&str]) {
    user.sh("touch made-up no-uv-for").ok();
    let directories = ["RAYLIFT_TEST_UV"]
        .iter()
        .chain(variables)
        .map(|name| std::env::var(name).unwrap());
    let mut index = user.program("python3");
    index
        .arg(checkout().join("tests/stand-ins/index.py"))
        .args(directories);
    #[allow(clippy::zombie_processes, reason = "it runs until the namespaces end")]
    index
        .stderr(std::fs::File::create(user.path("index.log")).unwrap())
        .spawn()
        .unwrap();
    until("the index listens", || {
        TcpStream::connect("10.88.0.1:8000").is_ok()
    });
    user.variables.push((
        "UV_DEFAULT_INDEX".into(),
        "http://10.88.0.1:8000/simple".into(),
    ));
}

fn read(user: &User, path: &str) -> String {
    std::fs::read_to_string(user.path(path)).unwrap_or_default()
}
