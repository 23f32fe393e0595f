//! A real API server, with `tests/stand-ins/kubernetes` as its controllers.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::stand_in::tools;
use crate::{Need, Outcome, StandIn, User, checkout, sh};

const TOOLS: &str = "RAYLIFT_TEST_KUBERNETES";

pub struct Kubernetes(StandIn);

impl Deref for Kubernetes {
    type Target = StandIn;

    fn deref(&self) -> &StandIn {
        &self.0
    }
}

impl Kubernetes {
    pub const NEEDS: [Need; 4] = [
        Need::Variable(Self::CRDS),
        Need::Namespaces,
        Need::Variable(TOOLS),
        Need::Program("openssl"),
    ];
    pub const CRDS: &str = "RAYLIFT_TEST_CRDS";
    pub const URL: &str = "https://127.0.0.1:6443";
    /// It has `ca.crt`, and `dev.crt` and `dev.key` for the user `dev`.
    pub const DIRECTORY: &str = "/tmp/kubernetes";

    /// With the namespaces `lab` and `other`, and no CRD. In `lab`, `dev` has the Role of docs/reference/providers/kubernetes.md.
    pub fn start() -> Self {
        std::fs::create_dir_all(Self::DIRECTORY).unwrap();
        let this = Self(StandIn::start(
            "python3",
            "kubernetes",
            &[&tools(TOOLS).to_string_lossy(), Self::DIRECTORY],
        ));
        std::fs::write(
            format!("{}/admin", Self::DIRECTORY),
            Self::kubeconfig(json!({"token": "admin-token"})).to_string(),
        )
        .unwrap();
        this.admin(&format!(
            "kubectl create namespace lab; kubectl create namespace other; kubectl apply -f - <<'E'\n{}E\n\
             kubectl create rolebinding dev --role raylift --user dev --user other",
            Self::from_docs("kind: Role\n")
        ));
        this
    }

    /// The block of docs/reference/providers/kubernetes.md that has this text.
    pub fn from_docs(text: &str) -> String {
        let page =
            std::fs::read_to_string(checkout().join("docs/reference/providers/kubernetes.md"))
                .unwrap();
        let mut blocks = page
            .split("```")
            .skip(1)
            .step_by(2)
            .map(|block| block.split_once('\n').unwrap().1);
        blocks
            .find(|block| block.contains(text))
            .expect("the page has it")
            .to_owned()
    }

    /// Those whose files start so, such as `raycluster-kuberay-1.7` or `kueue`.
    pub fn install(&self, names: &[&str]) {
        let files: Vec<_> = names
            .iter()
            .map(|name| format!("'{}'/{name}*", tools(Self::CRDS).display()))
            .collect();
        self.admin(&format!(
            "for file in {}; do echo ---; gzip -dcf \"$file\"; done | kubectl apply --server-side --force-conflicts -f - && \
             until kubectl wait --for condition=established crd --all; do sleep 0.1; done",
            files.join(" ")
        ));
    }

    /// The output of a script in which `kubectl` may do anything, by default in `lab`.
    #[track_caller]
    pub fn admin(&self, script: &str) -> String {
        let mut command = Command::new("bash");
        let path = format!(
            "{}/bin:{}",
            tools(TOOLS).display(),
            std::env::var("PATH").unwrap()
        );
        command
            .env("PATH", path)
            .env("HOME", Self::DIRECTORY)
            .env("KUBECONFIG", format!("{}/admin", Self::DIRECTORY));
        Outcome::of(command.args(["-eo", "pipefail", "-c", script]))
            .ok()
            .stdout
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.admin(&format!("kubectl get {what} -o json"))).unwrap()
    }

    #[track_caller]
    pub fn apply(&self, flags: &str, objects: &Value) -> String {
        self.admin(&format!(
            "kubectl apply --server-side --validate=strict {flags} -f - <<'E'\n{objects}\nE"
        ))
    }

    pub fn kubectl() -> PathBuf {
        tools(TOOLS).join("bin/kubectl")
    }

    /// With one context, `test`, in the namespace `lab`.
    pub fn kubeconfig(user: Value) -> Value {
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "k", "cluster": {"server": Self::URL, "certificate-authority": format!("{}/ca.crt", Self::DIRECTORY)}}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "k", "user": "u", "namespace": "lab"}}],
        })
    }

    /// As `dev`, `other` or `admin`.
    pub fn log_in(&self, user: &User, name: &str) {
        user.write(
            ".kube/config",
            Self::kubeconfig(json!({"token": format!("{name}-token")})).to_string(),
        );
    }

    /// Makes these names lead to the ingress controller, in this test's mount namespace.
    pub fn resolve(&self, hosts: &str) {
        sh(&format!(
            "(cat /etc/hosts; echo 10.77.0.1 {hosts}) >/tmp/hosts && mount --bind /tmp/hosts /etc/hosts"
        ));
    }

    /// A file for the cluster `c`, with a head and a type `w`, and these keys in `provider`.
    pub fn cluster(mut provider: Value, workers: usize) -> Value {
        provider["type"] = "kubernetes".into();
        provider["image"] = provider.get("image").cloned().unwrap_or("ray:1".into());
        let types = json!({"head": {"resources": {"CPU": 0}}, "w": {"resources": {"CPU": 1}, "min_workers": workers}});
        json!({"cluster_name": "c", "provider": provider, "available_node_types": types, "head_node_type": "head"})
    }

    /// Runs `tests/oracles/codeflare.py` with that version of `codeflare-sdk`: `mcad` or `kueue`.
    pub fn codeflare(user: &User, version: &str) -> Command {
        let mut command = user.program(
            tools(&format!(
                "RAYLIFT_TEST_CODEFLARE_{}",
                version.to_uppercase()
            ))
            .join("bin/python"),
        );
        command
            .arg("-B")
            .arg(checkout().join("tests/oracles/codeflare.py"));
        command
    }
}
