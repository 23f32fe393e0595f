use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use raylift_sys::network::Network;
use raylift_sys::{Dirs, Environment, Reporter, Scope, Secrets, UserScope};
use serde_json::Value;

use super::*;

/// A user with these variables, whose home is `home`.
fn settings(home: &Path, variables: &[(&str, &str)]) -> Settings {
    let variables = variables
        .iter()
        .map(|(name, value)| (name.to_string(), value.to_string()));
    let env = Arc::new(Environment {
        user: "ann".into(),
        hostname: "laptop".into(),
        dirs: Dirs {
            config: home.into(),
            data: home.into(),
            state: home.into(),
            cache: home.into(),
            runtime: home.into(),
            system_settings: home.into(),
        },
        program: "raylift".into(),
        scope: Scope::User(Arc::new(UserScope {
            variables: BTreeMap::from_iter(variables),
            home: home.into(),
            working_dir: home.into(),
        })),
    });
    let (settings, reporter) = (Arc::default(), Reporter::silent());
    let sources = LoginSources {
        secrets: Secrets::new(&env, &reporter),
        network: Network::new(&env, &settings),
        env,
        settings,
        reporter,
    };
    Settings::read(&sources).unwrap()
}

#[test]
fn each_partition_has_the_addresses_that_botocore_gives() {
    let home = tempfile::tempdir().unwrap();
    let settings = settings(home.path(), &[]);
    for (service, region, host, signed_for) in [
        (
            "ec2",
            "us-west-2",
            "ec2.us-west-2.amazonaws.com",
            "us-west-2",
        ),
        ("iam", "us-west-2", "iam.amazonaws.com", "us-east-1"),
        (
            "ec2",
            "cn-north-1",
            "ec2.cn-north-1.amazonaws.com.cn",
            "cn-north-1",
        ),
        (
            "iam",
            "cn-northwest-1",
            "iam.cn-north-1.amazonaws.com.cn",
            "cn-north-1",
        ),
        (
            "portal.sso",
            "cn-north-1",
            "portal.sso.cn-north-1.amazonaws.com.cn",
            "cn-north-1",
        ),
        (
            "ssm",
            "us-gov-east-1",
            "ssm.us-gov-east-1.amazonaws.com",
            "us-gov-east-1",
        ),
        (
            "iam",
            "us-gov-east-1",
            "iam.us-gov.amazonaws.com",
            "us-gov-west-1",
        ),
        (
            "iam",
            "eusc-de-east-1",
            "iam.eusc-de-east-1.amazonaws.eu",
            "eusc-de-east-1",
        ),
    ] {
        let found = Endpoint::find(&settings, service, region).unwrap();
        assert_eq!(
            (found.url.to_string(), &*found.signing_region),
            (format!("https://{host}/"), signed_for)
        );
    }
}

#[test]
fn a_region_cannot_lead_to_a_bucket_or_another_host() {
    let home = tempfile::tempdir().unwrap();
    let settings = settings(home.path(), &[]);
    for region in [
        "",
        "s3",
        "s3-us-west-2",
        "s3-external-1",
        "s3.us-west-2",
        "compute-1",
        "execute-api.us-west-2",
        "evil.example/us-west-2",
        "us-west-2.evil.example#",
        "us-west-2@evil.example",
        "US-WEST-2",
    ] {
        assert!(
            Endpoint::find(&settings, "ec2", region).is_err(),
            "{region}"
        );
    }
}

#[test]
fn the_users_own_endpoint_is_taken_in_the_order_of_the_cli() {
    let home = tempfile::tempdir().unwrap();
    fs_err::create_dir(home.path().join(".aws")).unwrap();
    fs_err::write(
        home.path().join(".aws/config"),
        "[default]\nendpoint_url = http://profile.test\n",
    )
    .unwrap();
    let variables = [
        ("AWS_ENDPOINT_URL", "http://all.test"),
        ("AWS_ENDPOINT_URL_CLOUDWATCH", "http://one.test"),
        ("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true"),
    ];
    let hosts = [
        "profile.test",
        "all.test",
        "one.test",
        "monitoring.us-west-2.amazonaws.com",
    ];
    for (count, host) in hosts.into_iter().enumerate() {
        let found = Endpoint::find(
            &settings(home.path(), &variables[..count]),
            "monitoring",
            "us-west-2",
        );
        assert_eq!(found.unwrap().url.host_str(), Some(host));
    }
}

/// AWS's signing test suite comes with the source of the crate that signs.
#[allow(clippy::disallowed_methods, reason = "a test may ask cargo")]
fn signing_suite() -> PathBuf {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    let arguments = [
        "metadata",
        "--format-version=1",
        "--offline",
        "--filter-platform=host-tuple",
    ];
    let output = cargo.args(arguments).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut packages = metadata["packages"].as_array().unwrap().iter();
    let package = packages
        .find(|package| package["name"] == "aws-sigv4")
        .unwrap();
    Path::new(package["manifest_path"].as_str().unwrap())
        .with_file_name("aws-signing-test-suite/v4")
}

fn parse_request(text: &str) -> reqwest::Request {
    let (head, body) = text.split_once("\n\n").unwrap_or((text, ""));
    let head = head.replace("\n ", " ");
    let (start, lines) = head.split_once('\n').unwrap();
    let (method, target) = start
        .strip_suffix(" HTTP/1.1")
        .unwrap()
        .split_once(' ')
        .unwrap();
    let url = format!("https://example.amazonaws.com{target}");
    let mut request = reqwest::Request::new(method.parse().unwrap(), url.parse().unwrap());
    for (name, value) in lines.lines().map(|line| line.split_once(':').unwrap()) {
        let name: reqwest::header::HeaderName = name.parse().unwrap();
        request.headers_mut().append(name, value.parse().unwrap());
    }
    *request.body_mut() = Some(body.to_owned().into());
    request
}

#[test]
fn signatures_are_those_of_the_signing_test_suite() {
    let mut checked = 0;
    for case in fs_err::read_dir(signing_suite()).unwrap() {
        let case = case.unwrap().path();
        let read = |name: &str| fs_err::read_to_string(case.join(name));
        let (Ok(context), Ok(signed)) = (read("context.json"), read("header-signed-request.txt"))
        else {
            continue;
        };
        let context: Value = serde_json::from_str(&context).unwrap();
        let (mut request, expected) = (
            parse_request(&read("request.txt").unwrap()),
            parse_request(&signed),
        );
        // These are for S3's paths, for a token that is added after signing, and for a path that no URL can hold.
        if context["normalize"] == false
            || context["omit_session_token"] == true
            || request.url().path().contains('%')
        {
            continue;
        }
        if let Some(hash) = expected.headers().get("x-amz-content-sha256") {
            request
                .headers_mut()
                .insert("x-amz-content-sha256", hash.clone());
        }
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let given = &context["credentials"];
        let keys = Keys {
            id: text(&given["access_key_id"]).unwrap(),
            secret: Secret::new(text(&given["secret_access_key"]).unwrap()),
            session_token: text(&given["token"]).map(Secret::new),
            expires: None,
        };
        let [region, service, time] =
            ["region", "service", "timestamp"].map(|key| text(&context[key]).unwrap());
        sign::sign(
            &mut request,
            &keys,
            (&region, &service),
            humantime::parse_rfc3339(&time).unwrap(),
        )
        .unwrap();
        assert_eq!(
            request.headers()["authorization"],
            expected.headers()["authorization"],
            "{case:?}"
        );
        checked += 1;
    }
    assert!(checked >= 25, "only {checked} cases were found");
}
