//! Follows each guide of the manual. The tutorials on providers are followed in `providers` and `shipping`.

mod hosts;
mod platforms;

use raylift_rig::{Hosts, Need, Outcome, User, sh};

const WHEELS: &str = "RAYLIFT_TEST_LIBRARY_WHEELS";
const WITH_RAY: &[Need] = &[Need::Full, Need::Hosts, Need::Ray];
/// For hosts on which raylift installs Ray.
const WITHOUT_RAY: &[Need] = &[
    Need::Full,
    Need::Hosts,
    Need::Ray,
    crate::daily::UV,
    Need::Variable(WHEELS),
];

/// A guide as one script: its `sh` blocks, and each block whose first line is a comment with a file's name.
fn script(page: &str) -> String {
    let mut script = String::new();
    for block in page.split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').unwrap();
        let name = text.lines().next().unwrap().strip_prefix("# ");
        match (language, name) {
            ("sh", _) => script += text,
            ("yaml" | "python", Some(name)) => {
                script += &format!("cat >{name} <<'END'\n{text}END\n")
            }
            ("text", _) => {}
            _ => panic!("this block would not be tested:\n{block}"),
        }
    }
    script
}

/// Follows a guide in an empty directory, with the test's own values in place of the reader's.
#[track_caller]
fn follow(user: &User, guide: &str, replacements: &[(&str, &str)]) -> Outcome {
    let mut script = script(&crate::source(&format!("docs/guides/{guide}.md")));
    for (readers, own) in replacements {
        assert!(script.contains(readers), "the guide has no `{readers}`");
        script = script.replace(readers, own);
    }
    // A background command that is left running would keep the output open.
    let start =
        "set -e -o pipefail; trap 'kill $(jobs -p) 2>/dev/null || :' EXIT; mkdir guide; cd guide";
    user.sh(&format!("{start}\n{script}")).ok()
}

/// Someone whose plain `ssh` logs in to the hosts, which must have been started.
fn with_ssh_login() -> User {
    let config = format!(
        "IdentityFile {}\nStrictHostKeyChecking accept-new",
        Hosts::KEY
    );
    sh(&format!("echo '{config}' >/run/rig/laptop/.ssh/config"));
    let user = crate::user();
    user.sh("mkdir .ssh").ok();
    user
}
