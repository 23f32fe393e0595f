//! TLS, proxies, URLs and the kinds of login.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, OnceLock};

use raylift_core::hash::sha256_hex;
use raylift_rig::{Registry, until};
use serde_json::json;

use super::{Organisation, installed, with_registry};
use crate::fake::{reply, serve};
use crate::user;

/// A proxy at which every name is this machine. It gives its URL, and each request's first line.
pub(crate) fn proxy() -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, asked) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        Arc::new(Mutex::new(Vec::new())),
    );
    let (url, log) = (
        format!("http://{}", listener.local_addr().unwrap()),
        asked.clone(),
    );
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let port: u16 = head[0].split([':', ' ']).nth(2).unwrap().parse().unwrap();
            log.lock().unwrap().push(head[0].clone());
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (mut from, mut to) in [
                (client.try_clone().unwrap(), server.try_clone().unwrap()),
                (server, client),
            ] {
                std::thread::spawn(move || {
                    std::io::copy(&mut from, &mut to)
                        .and_then(|_| to.shutdown(std::net::Shutdown::Write))
                });
            }
        }
    });
    (url, asked)
}

#[test]
fn the_settings_give_the_authority_and_the_proxy_for_registries_urls_and_plugins() {
    with_registry(|| {
        let (mut organisation, (proxy, asked)) =
            (Organisation::on(Registry::with_tls(user())), proxy());
        let digest = organisation.sign("1.0.0", "key");
        organisation
            .publisher
            .run("plugin push f.wasm")
            .exits(1)
            .says("no reply from `https://registry.test:5000");
        organisation.settings["proxy"] = json!(proxy.replace("//", "//me:hunter5@"));
        organisation.enrol(&organisation.publisher);
        organisation
            .publisher
            .run("plugin push f.wasm")
            .exits(1)
            .says("cannot trust")
            .says("`ca_bundle`")
            .never_says("hunter5");
        let keeper = &organisation.registry.keeper;
        organisation.settings["ca_bundle"] = json!(keeper.path("ca.pem"));
        organisation.enrol(&organisation.publisher);
        organisation.publisher.run("plugin push f.wasm").ok();
        organisation
            .colleague()
            .run("plugin install fake")
            .ok()
            .says(&digest);

        let file = organisation.publisher.path("f.wasm");
        keeper.sh(&format!("cp {} . && (openssl s_server -quiet -WWW -accept 127.0.0.1:5001 -cert tls.pem -key tls.key &>/dev/null &)", file.display())).ok();
        until("the web server listens", || {
            TcpStream::connect("127.0.0.1:5001").is_ok()
        });
        let user = organisation.colleague();
        user.run(&format!(
            "plugin install https://registry.test:5001/f.wasm --digest {digest}"
        ))
        .ok();
        organisation.sign("1.0.1", "key");
        std::fs::copy(file, keeper.path("f.wasm")).unwrap();
        user.run("plugin update fake").ok().says("updated to 1.0.1");

        user.describe(&json!({"provider": {"type": "fake", "url": "https://registry.test:5000", "gcs": "", "zone": "a", "token": "t"}}));
        user.run("plugin grant fake").ok();
        user.run("status c.yaml").says("404");
        let before = asked.lock().unwrap().len();
        user.write("raylift/config/settings.yaml", "no_proxy: [.test]");
        user.run("plugin update fake")
            .exits(1)
            .says("no reply from");
        let asked = asked.lock().unwrap();
        assert!(
            asked.len() == before
                && asked
                    .iter()
                    .all(|line| line.starts_with("CONNECT registry.test:500"))
        );
    });
}

/// Debian's registry has no server for tokens, so this stands in for the large registries.
#[test]
fn a_login_from_a_helper_is_traded_for_a_token_that_stays_with_the_registry() {
    let (plugin, seen) = (crate::component("fake"), Arc::new(Mutex::new(Vec::new())));
    let (digest, log) = (format!("sha256:{}", sha256_hex(&plugin)), seen.clone());
    let store = serve(move |request| {
        log.lock().unwrap().push(request.headers);
        Some(("200 OK".into(), plugin.clone()))
    });
    static URL: OnceLock<String> = OnceLock::new();
    let url = serve(move |request| {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let refreshed = String::from_utf8_lossy(&request.body).contains("refresh_token=hunter6");
        match path {
            "/token" if refreshed => reply("200 OK", json!({"access_token": "good"})),
            // The password `hunter6` for `ann`, in lower case.
            "/token"
                if query.contains("repository%3Aa%2Ffake%3Apull")
                    && request.headers.contains("basic yw5uomh1bnrlcjy=") =>
            {
                reply("200 OK", json!({"token": "good"}))
            }
            "/token" => reply(
                "401 No",
                json!({"errors": [{"message": "wrong password hunter7"}]}),
            ),
            _ if !request.headers.contains("authorization: bearer good") => reply(
                &format!(
                    "401 No\r\nwww-authenticate: Bearer realm=\"{}/token\",service=\"r\"",
                    URL.get().unwrap()
                ),
                "",
            ),
            "/v2/a/fake/tags/list" if query.is_empty() => reply(
                "200 OK\r\nlink: </v2/a/fake/tags/list?last=0.9.0>; rel=\"next\"",
                json!({"tags": ["0.9.0"]}),
            ),
            "/v2/a/fake/tags/list" => reply("200 OK", json!({"tags": ["1.0.0", "latest"]})),
            "/v2/a/fake/manifests/1.0.0" => reply(
                "200 OK",
                json!({"layers": [{"mediaType": "application/wasm", "digest": digest}]}),
            ),
            "/v2/a/fake/manifests/latest" => reply(
                "200 OK",
                json!({"layers": [{"mediaType": "application/x-tar", "digest": digest}]}),
            ),
            "/v2/a/fake/manifests/huge" => reply("200 OK", " ".repeat(5 << 20)),
            _ => reply(&format!("307 Elsewhere\r\nlocation: {store}/blob"), ""),
        }
    });
    let place = format!("{}/a/fake", URL.get_or_init(|| url).replace("http", "oci"));
    let user = crate::user_without_ray();
    user.write(
        ".docker/config.json",
        json!({"credsStore": "ring"}).to_string(),
    );
    let install = |name: &str, secret: &str, tag: &str| {
        user.write(
            "bin/docker-credential-ring",
            format!(
                "#!/bin/sh\necho '{}'",
                json!({"Username": name, "Secret": secret})
            ),
        );
        user.sh(&format!(
            "chmod +x bin/* && raylift plugin install {place}{tag} --grant"
        ))
    };
    install("ann", "hunter7", "")
        .exits(1)
        .says("wrong password ***");
    install("ann", "hunter6", ":latest")
        .exits(1)
        .says("not one WebAssembly component");
    install("ann", "hunter6", ":huge")
        .exits(1)
        .says("more than 4 MiB");
    install("ann", "hunter6", "").ok();
    install("<token>", "hunter6", "")
        .ok()
        .says("installed already");
    assert_eq!(installed(&user), "1.0.0");
    let seen = seen.lock().unwrap();
    assert!(
        seen.len() == 2
            && seen
                .iter()
                .all(|headers| !headers.contains("authorization")),
        "{seen:?}"
    );
}
