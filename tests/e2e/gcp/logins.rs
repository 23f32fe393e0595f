//! Where the token comes from, and where it never goes.

use raylift_rig::{Google, User, test};
use serde_json::{Value, json};

use super::{QUICK, down_leaves_nothing, start};

/// Whom Google takes the user for.
#[track_caller]
fn caller(google: &Google, user: &User) -> Value {
    google.take_log();
    user.run("status c.yaml");
    google
        .take_log()
        .iter()
        .rev()
        .find_map(|call| call.get("caller").cloned())
        .expect("no call has a valid token")
}

#[test]
fn credentials_are_found_in_googles_order() {
    test(QUICK, || {
        let (google, mut user, mut cluster) = start(0, 0);
        let login = |email: &str| google.ask("login", json!({"email": email}));
        assert_eq!(caller(&google, &user), "first@example.com");
        let with_bom =
            format!("\u{feff}{:#}", login("robot@example.com")["key"]).replace('\n', "\r\n");
        user.write("key.json", with_bom);
        user.variables
            .push(("GOOGLE_APPLICATION_CREDENTIALS".into(), "key.json".into()));
        assert_eq!(caller(&google, &user), "robot@example.com");

        user.write("subject", "signed-elsewhere\n");
        let oauth = format!("{}/oauth", Google::url());
        let mut federated = json!({"type": "external_account", "token_url": format!("{oauth}/token"), "credential_source": {"file": user.path("subject")}});
        user.write("key.json", federated.to_string());
        assert_eq!(caller(&google, &user), "first@example.com");
        federated["service_account_impersonation_url"] = json!(format!(
            "{oauth}/serviceAccounts/deputy@example.com:generateAccessToken"
        ));
        user.write("key.json", federated.to_string());
        assert_eq!(caller(&google, &user), "deputy@example.com");

        for (kind, value) in [
            (
                "service_account",
                login("a@example.com")["key"].to_string().into(),
            ),
            (
                "credentials_token",
                login("b@example.com")["access_token"].take(),
            ),
        ] {
            cluster["provider"]["gcp_credentials"] = json!({"type": kind, "credentials": value});
            user.describe(&cluster);
            assert_eq!(
                caller(&google, &user),
                if kind == "service_account" {
                    "a@example.com"
                } else {
                    "b@example.com"
                }
            );
        }
    });
}

#[test]
fn without_a_usable_login_it_says_how_to_get_one() {
    test(QUICK, || {
        let (google, mut user, cluster) = start(0, 0);
        user.sh("sed -i s/refresh-first/revoked-token/ .config/gcloud/*.json")
            .ok();
        user.run("up c.yaml -y")
            .exits(1)
            .says("expired or revoked")
            .says("application-default login")
            .never_says("revoked-token");
        user.sh("rm -r .config/gcloud").ok();
        google.take_log();
        user.run("up c.yaml -y")
            .exits(1)
            .says("not logged in to Google")
            .says("application-default login");
        user.write("key.json", "{\n\"private_key\": hunter2");
        user.variables
            .push(("GOOGLE_APPLICATION_CREDENTIALS".into(), "key.json".into()));
        user.run("up c.yaml -y")
            .exits(2)
            .says("`key.json`")
            .says("not JSON, at line 2")
            .never_says("hunter2");
        assert_eq!(google.take_log(), [Value::Null; 0]);

        // A file that names an endpoint does not thereby get the user's token.
        let user = super::person(&google, "first", &cluster);
        user.run(&format!(
            "plugin revoke gcp credential:google={}",
            Google::url()
        ))
        .ok();
        user.run("up c.yaml -y")
            .exits(1)
            .says("raylift plugin grant gcp");
        assert!(
            google
                .take_log()
                .iter()
                .all(|call| call["caller"].is_null())
        );
    });
}

#[test]
fn a_key_in_the_file_and_its_tokens_stay_out_of_the_plugin_and_of_all_that_is_kept() {
    test(QUICK, || {
        let (google, user, mut cluster) = start(1, 0);
        let key = google.ask("login", json!({"email": "second@example.com"}))["key"].take();
        let line = key["private_key"]
            .as_str()
            .unwrap()
            .lines()
            .nth(5)
            .unwrap()
            .to_owned();
        cluster["provider"]["gcp_credentials"] =
            json!({"type": "service_account", "credentials": key.to_string()});
        user.describe(&cluster);
        google.set(json!({"token_life": 2}));
        let said = [
            "up c.yaml -y -v",
            "validate c.yaml --json",
            "status c --json",
        ]
        .map(|args| format!("{:?}", user.run(args).ok()))
        .concat();
        let handed_over =
            user.run("validate c.yaml --json").json()["config"]["provider"]["gcp_credentials"]
                .take();
        assert_eq!(handed_over, "${credential:google}");
        user.run("list --provider gcp --set gcp_credentials.credentials=x")
            .exits(2)
            .says("only a cluster file can give");
        let tokens: Vec<String> = serde_json::from_value(google.state()["tokens"].take()).unwrap();
        assert!(
            google.take_log().iter().all(|call| call["status"] != 401),
            "tokens are renewed before they expire"
        );
        for secret in tokens.iter().chain([&line]) {
            assert!(!said.contains(secret) && !user.has_stored(secret));
            assert_eq!(
                google.hosts[0].root(&format!(
                    "grep -rlsF -e '{secret}' /home/rig /tmp /var/tmp; :"
                )),
                ""
            );
        }
        down_leaves_nothing(&google, &user);
    });
}
