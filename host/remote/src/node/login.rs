//! Running a command as Ray does, after the user's startup files, whatever those do.

use raylift_core::shell::quote;

use crate::transport::Terminal;

/// Reads the startup files of a login shell. They cannot print, read input, or replace or end the shell, as a final
/// `exec zsh` would. It has no single quote, since it is quoted several times over.
pub const READ_PROFILE: &str = concat!(
    r#"exec() { [ $BASH_SUBSHELL = 0 ] || builtin exec "$@"; }; exit() { [ $BASH_SUBSHELL = 0 ] || builtin exit "$@"; }; "#,
    "{ . /etc/profile; if [ -r ~/.bash_profile ]; then . ~/.bash_profile; elif [ -r ~/.bash_login ]; then . ~/.bash_login; ",
    "else . ~/.profile; fi; [[ $- = *i* ]] && . ~/.bashrc; } </dev/null &>/dev/null; unset -f exec exit\n",
);

const NOT_RUN: &str = "raylift: the command did not run, since a startup file such as ~/.bashrc ended the shell first";

/// Most `.bashrc` files set up conda and the like only for an interactive shell.
pub(super) fn in_login_shell(command: &str, terminal: Terminal) -> String {
    // Without a terminal, bash complains about job control as it starts.
    let (hide_errors, show_errors) = match terminal {
        Terminal::Yes => ("", ""),
        Terminal::No => (" 3>&2 2>/dev/null", "exec 2>&3 3>&-; "),
    };
    // The command has a line of its own, so that a syntax error in it is reported as one.
    let inner = format!(
        "{READ_PROFILE}kill -USR1 $PPID; {show_errors}export OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore\n(:; {command}\n)"
    );
    let outer = format!(
        r#"ran=; trap ran=1 USR1; bash --login --noprofile -i -c "$1"{hide_errors}; status=$?; [ -z "$ran" ] || exit $status; echo "{NOT_RUN}" >&2; exit 126"#
    );
    format!("bash --norc -c {} login {}", quote(&outer), quote(&inner))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(bashrc: &str, command: &str) -> (Option<i32>, String, String) {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join(".bashrc"), bashrc).unwrap();
        let line = format!("echo input | {}", in_login_shell(command, Terminal::No));
        let mut bash = std::process::Command::new("setsid");
        let output = bash
            .args(["-w", "bash", "-c", &line])
            .env("HOME", home.path())
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (
            output.status.code(),
            text(output.stdout),
            text(output.stderr),
        )
    }

    #[test]
    fn the_command_runs_with_its_input_whatever_the_bashrc_ends_with() {
        for ending in [
            "exec sh",
            "sh",
            "sh; exit",
            "echo welcome; echo news >&2",
            "read answer",
            "exit 0",
        ] {
            let bashrc = format!("export WHO=$(exec echo me); alias say=echo\n{ending}\n");
            let expected = (Some(3), "me input\n".to_owned(), "oops\n".to_owned());
            assert_eq!(
                run(&bashrc, "say $WHO $(cat); echo oops >&2; exit 3"),
                expected,
                "{ending}"
            );
        }
    }

    #[test]
    fn a_syntax_error_is_the_commands_own() {
        let (status, _, said) = run("", "echo (1)");
        assert!(
            status == Some(2) && said.contains("syntax error") && !said.contains(NOT_RUN),
            "{status:?} {said}"
        );
    }

    #[test]
    fn a_command_that_did_not_run_is_no_success() {
        assert_eq!(
            run("builtin exec true", "true"),
            (Some(126), String::new(), format!("{NOT_RUN}\n"))
        );
    }
}
