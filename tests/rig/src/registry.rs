//! Debian's `docker-registry` on loopback, with a login. It ends with the test's namespaces.

use serde_json::json;

use crate::{Need, User, until};

/// bcrypt, for `ann` and [`Registry::PASSWORD`].
const HTPASSWD: &str = "ann:$2y$04$3jmSI88JAnbrgUj8JFQBUejyB1uDSdH5EEjoAiTFd2WRAsWXz7sui";
const PACKED_LOGIN: &str = "YW5uOmh1bnRlcjItcmVnaXN0cnk=";

pub struct Registry {
    /// With its port.
    pub host: String,
    /// In whose home it keeps `registry/` and `registry.log`.
    pub keeper: User,
}

impl Registry {
    pub const NEEDS: [Need; 3] = [
        Need::Namespaces,
        Need::Program("docker-registry"),
        Need::Program("ssh-keygen"),
    ];
    pub const PASSWORD: &str = "hunter2-registry";

    pub fn start(keeper: User) -> Self {
        Self::listen(keeper, "127.0.0.1:5000", json!({"addr": "127.0.0.1:5000"}))
    }

    /// For the name `registry.test`, which does not resolve. Its authority is the keeper's `ca.pem`.
    pub fn with_tls(keeper: User) -> Self {
        let request =
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let leaf = "-addext subjectAltName=DNS:registry.test -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key";
        keeper.sh(&format!("{request} -subj /CN=ca -keyout ca.key -out ca.pem && {request} -subj /CN=registry {leaf} -keyout tls.key -out tls.pem")).ok();
        Self::listen(
            keeper,
            "registry.test:5000",
            json!({"addr": "127.0.0.1:5000", "tls": {"certificate": "tls.pem", "key": "tls.key"}}),
        )
    }

    fn listen(keeper: User, host: &str, http: serde_json::Value) -> Self {
        let storage = json!({"filesystem": {"rootdirectory": keeper.path("registry")}});
        let auth = json!({"htpasswd": {"realm": "rig", "path": "htpasswd"}});
        keeper.write("htpasswd", HTPASSWD);
        keeper.write(
            "registry.yaml",
            json!({"version": "0.1", "storage": storage, "http": http, "auth": auth}).to_string(),
        );
        keeper
            .sh("docker-registry serve registry.yaml &>registry.log & echo $! >registry.pid")
            .ok();
        until("the registry listens", || {
            std::net::TcpStream::connect("127.0.0.1:5000").is_ok()
        });
        Self {
            host: host.to_owned(),
            keeper,
        }
    }

    /// Leaves what `docker login` does.
    pub fn log_in(&self, user: &User) {
        user.write(
            ".docker/config.json",
            json!({"auths": {&self.host: {"auth": PACKED_LOGIN}}}).to_string(),
        );
    }

    /// The file in which it keeps the bytes of a digest.
    pub fn blob(&self, digest: &str) -> std::path::PathBuf {
        let hex = digest.trim_start_matches("sha256:");
        self.keeper.path(&format!(
            "registry/docker/registry/v2/blobs/sha256/{}/{hex}/data",
            &hex[..2]
        ))
    }

    pub fn stop(&self) {
        self.keeper.sh("kill $(cat registry.pid)").ok();
        until("the registry has ended", || {
            std::net::TcpStream::connect("127.0.0.1:5000").is_err()
        });
    }
}
