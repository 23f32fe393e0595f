//! Each way to log in, with the signature checked by moto's own code.

use raylift_rig::{Aws, Outcome, Server, User, test};
use serde_json::{Value, json};

use super::{QUICK, each, start, text};

const LIST: &str = "list --provider aws --set region=us-west-2";

fn role(aws: &Aws, name: &str) -> String {
    let made = aws.call(
        "iam",
        "CreateRole",
        json!({"RoleName": name, "AssumeRolePolicyDocument": "{}"}),
    );
    let policy = Aws::administrator_policy().to_string();
    aws.call(
        "iam",
        "PutRolePolicy",
        json!({"RoleName": name, "PolicyName": "all", "PolicyDocument": policy}),
    );
    text(&made["Role"]["Arn"])
}

fn run_with(user: &User, variables: &[(&str, &str)]) -> Outcome {
    let args: Vec<_> = LIST.split(' ').collect();
    Outcome::of(user.command(&args).envs(variables.iter().copied()))
}

/// Whom AWS takes the user for, with these variables.
#[track_caller]
fn caller(aws: &Aws, user: &User, variables: &[(&str, &str)]) -> String {
    aws.take_log();
    run_with(user, variables).ok();
    text(&aws.take_log().last().unwrap()["caller"])
}

#[test]
fn every_login_of_the_aws_cli_works_and_none_falls_through_to_another() {
    test(QUICK, || {
        let (aws, user, _) = start(0, 0);
        let [id, secret] = aws.add_user("bob", &Aws::administrator_policy());
        let [first, second, web, _, instance] =
            ["first", "second", "web", "container", "instance"].map(|name| role(&aws, name));
        user.write(
            "my keys.json",
            json!({"Version": 1, "AccessKeyId": id, "SecretAccessKey": secret}).to_string(),
        );
        user.write("token", "a-web-identity-token\n");
        // As Notepad saves it.
        let config = format!(
            "\u{feff}[profile first]\nrole_arn = {first}\nsource_profile = default\n\
             [profile second]\nrole_arn = {second}\nsource_profile = first\nrole_session_name = ann\n\
             [profile program]\ncredential_process = cat 'my keys.json'\n\
             [profile over-program]\nrole_arn = {first}\nsource_profile = program\n\
             [profile over-container]\nrole_arn = {second}\ncredential_source = EcsContainer\n\
             [profile web]\nrole_arn = {web}\nweb_identity_token_file = ~/token\n\
             [profile broken]\ncredential_process = sh -c 'echo the vault is locked >&2; exit 1'\n\
             [profile circle]\nrole_arn = {first}\nsource_profile = circle\n"
        );
        user.write(".aws/config", config.replace('\n', "\r\n"));
        aws.set(json!({"own_role": instance}));
        let url = format!("{}/container", Aws::URL);
        let container = [
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*url),
            ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "container-token"),
        ];
        let metadata = [
            ("AWS_EC2_METADATA_DISABLED", ""),
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", Aws::URL),
        ];
        let (ambient, no_file) = (
            [container, metadata].concat(),
            ("AWS_SHARED_CREDENTIALS_FILE", "/none"),
        );
        let with_profile = |name| [&ambient[..], &[("AWS_PROFILE", name)]].concat();

        for (profile, expected) in [
            ("default", "user/ann"),
            ("first", "assumed-role/first/raylift"),
            ("second", "assumed-role/second/ann"),
            ("program", "user/bob"),
            ("over-program", "assumed-role/first/raylift"),
            ("over-container", "assumed-role/second/raylift"),
            ("web", "assumed-role/web/raylift"),
        ] {
            assert_eq!(caller(&aws, &user, &with_profile(profile)), expected);
        }
        let keys = [
            ("AWS_ACCESS_KEY_ID", &*id),
            ("AWS_SECRET_ACCESS_KEY", &secret),
            ("AWS_PROFILE", "first"),
        ];
        assert_eq!(caller(&aws, &user, &keys), "user/bob");
        let identity = [
            ("AWS_WEB_IDENTITY_TOKEN_FILE", "token"),
            ("AWS_ROLE_ARN", &*web),
        ];
        assert_eq!(caller(&aws, &user, &identity), "assumed-role/web/raylift");
        assert_eq!(
            caller(&aws, &user, &[&ambient[..], &[no_file]].concat()),
            "assumed-role/container/agent"
        );
        assert_eq!(
            caller(&aws, &user, &[&metadata[..], &[no_file]].concat()),
            "assumed-role/instance/agent"
        );

        for (profile, problem) in [
            ("broken", "the vault is locked"),
            ("circle", "leads back to itself"),
            ("frist", "does not exist"),
        ] {
            run_with(&user, &with_profile(profile)).says(problem);
        }
        run_with(&user, &[no_file]).says("you are not logged in to AWS");
        run_with(&user, &keys[..1]).says("only one of an AWS access key id and its secret");
        assert_eq!(aws.take_log(), [Value::Null; 0]);
        run_with(
            &user,
            &[keys[0], ("AWS_SECRET_ACCESS_KEY", "not-the-right-secret")],
        )
        .exits(1)
        .says("AuthFailure");
    });
}

#[test]
fn single_sign_on_is_refreshed_and_says_how_to_log_in_once_that_fails() {
    test(QUICK, || {
        let (aws, user, _) = start(0, 0);
        role(&aws, "AWSReservedSSO_Lab");
        user.write(
            ".aws/config",
            "[profile lab]\nsso_session = work\nsso_account_id = 123456789012\nsso_role_name = AWSReservedSSO_Lab\n\
             [sso-session work]\nsso_region = us-east-1\nsso_start_url = https://lab.example/start\n",
        );
        let (profile, login) = ([("AWS_PROFILE", "lab")], "`aws sso login --profile lab`");
        run_with(&user, &profile).exits(1).says(login);

        let name = user.sh("printf work | sha1sum").stdout;
        let path = format!(".aws/sso/cache/{}.json", &name[..40]);
        let expired = json!({
            "accessToken": "old-access-token", "expiresAt": "2020-01-01T00:00:00Z", "refreshToken": "first-refresh-token",
            "clientId": "client", "clientSecret": "client-secret", "registrationExpiresAt": "2999-01-01T00:00:00Z",
        });
        user.write(&path, expired.to_string());
        // The refresh token works once, so the second run needs what the first has saved.
        for _ in 0..2 {
            assert_eq!(
                caller(&aws, &user, &profile),
                "assumed-role/AWSReservedSSO_Lab/ann@example.com"
            );
        }
        user.write(&path, expired.to_string());
        run_with(&user, &profile)
            .exits(1)
            .says(login)
            .never_says("first-refresh-token");
    });
}

#[test]
fn a_files_keys_stay_secret_and_it_chooses_no_address() {
    test(QUICK, || {
        let (aws, user, mut cluster) = start(1, 0);
        let [id, secret] = aws.add_user("bob", &Aws::administrator_policy());
        cluster["provider"]["aws_credentials"] =
            json!({"aws_access_key_id": id, "aws_secret_access_key": secret});
        user.describe(&cluster);
        user.run("up c.yaml -y -vv")
            .ok()
            .says("ec2:RunInstances")
            .never_says(&secret);
        assert!(
            aws.take_log()
                .iter()
                .all(|call| call["caller"] == "user/bob")
        );
        user.sh("rm c.yaml").ok();
        assert!(!user.has_stored(&secret));

        let mut elsewhere = cluster.clone();
        elsewhere["provider"]["aws_credentials"]["endpoint_url"] = json!(Aws::PLAIN_URL);
        user.write("other.yaml", elsewhere.to_string());
        user.run("up other.yaml -y")
            .says("cannot choose where keys are sent")
            .never_says(&secret);
        user.run("list --provider aws --set region=s3-us-west-2")
            .says("is not an AWS region");
        assert_eq!(aws.take_log(), [Value::Null; 0]);
    });
}

#[test]
fn a_tenant_has_its_own_keys_and_never_the_servers() {
    test(QUICK, || {
        let (aws, mut operator, cluster) = start(1, 0);
        aws.set(json!({"own_role": role(&aws, "server")}));
        operator
            .variables
            .push(("AWS_EC2_METADATA_DISABLED".into(), "false".into()));
        operator
            .variables
            .push(("AWS_EC2_METADATA_SERVICE_ENDPOINT".into(), Aws::URL.into()));
        let server = Server::start(operator, "");
        let lab = server.tenant(
            "lab",
            &json!({"allow": {"ssh": true, "networks": ["10.88.0.0/16"]}}),
        );
        let set = |name: &str, value: &str| {
            drop(lab.run_with_input(&["secret", "set", name], value).ok())
        };
        lab.describe(&cluster);
        set("AWS_ENDPOINT_URL", Aws::URL);
        lab.run("up c.yaml -y").says("this tenant has no AWS login");
        assert_eq!(aws.take_log(), [Value::Null; 0]);

        let [id, secret] = aws.add_user("lab", &Aws::administrator_policy());
        set("AWS_ACCESS_KEY_ID", &id);
        set("AWS_SECRET_ACCESS_KEY", &secret);
        assert_eq!(lab.up(), "create head");
        assert!(each(&aws, "tags")[0].contains("ray-cluster-name:lab-c"));
        lab.run_args(&["exec", "c", "cat ~/trace"])
            .ok()
            .says("setup");
        lab.run("down c -y --delete").ok();
        assert!(aws.instances().is_empty());
        assert!(
            aws.take_log()
                .iter()
                .all(|call| call["caller"] == "user/lab")
        );

        set("AWS_ENDPOINT_URL", "http://127.0.0.1:8700");
        lab.run("up c.yaml -y").says("the operator has not allowed");
    });
}
