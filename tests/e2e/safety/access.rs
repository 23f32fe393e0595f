//! The ports that raylift opens on the user's machine are closed to its other users.

use std::io::{BufRead, BufReader};

use raylift_rig::{Anyscale, Need, sh, test};
use serde_json::json;

/// The first line of the reply that this user gets.
fn get_as(uid: u32, url: &str) -> String {
    let address = url.trim().trim_start_matches("http://").replace(':', "/");
    let get = format!(
        r#"exec 3<>/dev/tcp/{address} && printf "GET /api/jobs/ HTTP/1.0\r\nHost: localhost\r\n\r\n" >&3 && head -c 12 <&3"#
    );
    sh(&format!(
        "setpriv --reuid {uid} bash -c '{get}' 2>/dev/null || true"
    ))
}

#[test]
fn another_local_user_cannot_use_a_dashboard_or_an_open_tunnel() {
    test(&[Need::Hosts, Anyscale::NEED], || {
        let (anyscale, mut user) = (Anyscale::start(), crate::user());
        anyscale.log_in(&mut user, "first");
        user.describe(&Anyscale::cluster(
            json!({"environment": "base:2", "compute": "small"}),
        ));
        user.up();
        for command in ["dashboard c --port 0", "tunnel c --open"] {
            let mut child = user.spawn(command);
            let line = BufReader::new(child.stdout.take().unwrap())
                .lines()
                .next()
                .unwrap()
                .unwrap();
            let url = line[line.find("http").unwrap()..].trim_matches('\'');
            assert_eq!(
                [get_as(4444, url), get_as(0, url)],
                ["", "HTTP/1.0 200"],
                "{command}"
            );
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    });
}
