use serde_json::json;

use super::*;

fn grants(requests: &str, allow: &str, config: Value) -> Grants {
    let manifest =
        Manifest::parse(format!("name: acme\nversion: 1.0.0\nrequests: {requests}").as_bytes())
            .unwrap();
    Grants::resolve(
        &manifest,
        &crate::yaml::from_bytes(allow.as_bytes()).unwrap(),
        &config,
        &Servers::new(),
    )
}

#[test]
fn a_host_must_be_both_requested_and_allowed() {
    let grants = grants(
        "{http: ['https://*.a.test', 'https://b.test']}",
        "http: ['https://x.a.test', 'https://c.test']",
        json!({}),
    );
    assert!(grants.permit("https://X.a.test:443/path").is_ok());
    for url in [
        "https://y.a.test",
        "https://xa.test",
        "http://x.a.test",
        "https://x.a.test:8443",
        "https://x.a.test.evil.test",
        "https://x.a.test@c.test",
        "file:///etc",
    ] {
        assert!(grants.permit(url).is_err(), "{url}");
    }
    let hint = |url| grants.permit(url).unwrap_err().hint.unwrap();
    assert_eq!(
        hint("https://b.test"),
        "to permit it, run `raylift plugin grant acme http:https://b.test`"
    );
    assert_eq!(
        hint("https://c.test"),
        "its manifest does not request that host"
    );
}

#[test]
fn a_service_needs_both_its_host_and_its_credential() {
    let grants = grants(
        "{http: &all ['aws://ec2', 'aws://iam', 'aws://ssm'], credentials: {aws: {kind: aws, hosts: *all}}}",
        "{http: ['aws://ec2', 'aws://iam', 'aws://s3'], credentials: {aws: ['aws://ec2', 'aws://ssm', 'aws://s3']}}",
        json!({}),
    );
    assert!(grants.permit_service("ec2", "aws").is_ok());
    for (service, credential) in [
        ("ec2", "other"),
        ("iam", "aws"),
        ("ssm", "aws"),
        ("s3", "aws"),
    ] {
        assert!(
            grants.permit_service(service, credential).is_err(),
            "{service}"
        );
    }
    assert!(
        grants
            .permit("https://ec2.us-west-2.amazonaws.com")
            .is_err()
    );
    let endpoint = |url: &str| grants.permit_endpoint(url.parse().unwrap());
    assert!(endpoint("http://10.0.0.1:5000").is_ok());
    assert!(endpoint("http://169.254.169.254").is_err());
}

#[test]
fn a_public_name_may_not_resolve_inward() {
    let grants = grants(
        "{http: ['https://a.test']}",
        "{http: ['https://a.test'], networks: [10.1.0.0/16]}",
        json!({}),
    );
    let permitted = grants.permit("https://a.test").unwrap();
    for (address, admitted) in [
        ("93.184.216.34", true),
        ("10.1.2.3", true),
        ("10.2.0.1", false),
        ("127.0.0.1", false),
        ("::ffff:127.0.0.1", false),
        ("64:ff9b::a9fe:a9fe", false),
        ("0.0.0.0", false),
        ("fe80::1", false),
    ] {
        assert_eq!(
            permitted.admits(address.parse().unwrap()),
            admitted,
            "{address}"
        );
    }
}

#[test]
fn a_host_from_the_file_may_be_private_but_not_a_metadata_server() {
    let permit = |url: &str| {
        grants(
            "{http: ['${config:provider.url}']}",
            "http: ['${config:provider.url}']",
            json!({"provider": {"url": url}}),
        )
        .permit(url)
    };
    assert!(permit("http://10.0.0.5:8080/api").is_ok());
    for url in [
        "http://169.254.169.254",
        "http://0xa9fea9fe",
        "http://[::ffff:169.254.169.254]",
    ] {
        assert!(permit(url).is_err(), "{url}");
    }
}

#[test]
fn a_file_alone_cannot_send_the_users_credential_to_a_new_host() {
    let bind = |allowed: &str, given_by_file| {
        let requests = "{http: ['${config:provider.url}'], credentials: {api: {hosts: ['${config:provider.url}']}}}";
        let allow =
            format!("{{http: ['${{config:provider.url}}'], credentials: {{api: ['{allowed}']}}}}");
        let grants = grants(
            requests,
            &allow,
            json!({"provider": {"url": "https://new.test"}}),
        );
        grants
            .bind(
                "api",
                &grants.permit("https://new.test").unwrap(),
                given_by_file,
            )
            .is_ok()
    };
    assert!(!bind("${config:provider.url}", false));
    assert!(bind("${config:provider.url}", true));
    assert!(bind("https://new.test", false));
}

#[test]
fn ssh_reaches_only_the_hosts_that_the_file_names() {
    let config = json!({"types": {"a": {"hosts": ["h1", "h2"]}}});
    let granted = grants("{ssh: ['types.*.hosts']}", "ssh: true", config.clone());
    assert!(granted.permit_ssh(Some("h2")).is_ok());
    assert!(granted.permit_ssh(Some("h3")).is_err());
    assert!(
        grants("{ssh: ['types.*.hosts']}", "", config)
            .permit_ssh(Some("h2"))
            .is_err()
    );
}
