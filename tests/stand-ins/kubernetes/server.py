"""A real etcd and kube-apiserver, and a client that may do anything."""

import http.client
import json
import ssl
import subprocess
import time
from pathlib import Path

ADDRESS = "10.77.0.1"
PATHS = {
    "rayclusters": "apis/ray.io/v1",
    "appwrappers": "apis/workload.codeflare.dev/v1beta1",
    "workloads": "apis/kueue.x-k8s.io/v1beta2",
    "localqueues": "apis/kueue.x-k8s.io/v1beta2",
    "ingresses": "apis/networking.k8s.io/v1",
    "routes": "apis/route.openshift.io/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
    "validatingadmissionpolicies": "apis/admissionregistration.k8s.io/v1",
    "validatingadmissionpolicybindings": "apis/admissionregistration.k8s.io/v1",
}


class Refused(Exception):
    def __init__(self, status):
        self.code, self.message = status["code"], status["message"]


class Server:
    def __init__(self, tools, directory):
        self.tools, self.directory, self.connection = Path(tools, "bin"), Path(directory), None
        self.shell(f"""
            ip address add {ADDRESS}/24 dev lo
            openssl genrsa -out sa.key 2048
            new="openssl req -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
            $new -x509 -keyout ca.key -out ca.crt -subj /CN=test-ca
            names=subjectAltName=IP:127.0.0.1,DNS:kube.test,DNS:*.apps.test
            for name in server dev; do
              $new -keyout $name.key -subj /CN=$name | openssl x509 -req -CA ca.crt -CAkey ca.key \\
                -out $name.crt -extfile <(echo "$names")
            done
        """)
        url = "http://127.0.0.1:2379"
        flags = f"--listen-client-urls={url} --advertise-client-urls={url} --unsafe-no-fsync"
        self.spawn("etcd", flags)
        self.start("dev-token")

    def shell(self, script):
        done = subprocess.run(["bash", "-ec", script], cwd=self.directory, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    def spawn(self, program, flags):
        log = open(self.directory / f"{program}.log", "a")
        words = [self.tools / program, *flags.split()]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        return subprocess.Popen(words, cwd=self.directory, **quiet)

    def start(self, token, flags=""):
        """`token` is that of the user `dev`."""
        users = f'admin-token,admin,1,"system:masters"\n{token},dev,2\nother-token,other,3\n'
        (self.directory / "tokens.csv").write_text(users)
        self.process = self.spawn(
            "kube-apiserver",
            f"""--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --secure-port=6443
            --advertise-address={ADDRESS} --service-cluster-ip-range=10.96.0.0/20 --cert-dir=.
            --tls-cert-file=server.crt --tls-private-key-file=server.key --client-ca-file=ca.crt
            --token-auth-file=tokens.csv --authorization-mode=RBAC --anonymous-auth=false
            --disable-admission-plugins=ServiceAccount --service-account-issuer=https://test
            --service-account-key-file=sa.key --service-account-signing-key-file=sa.key
            --kubelet-preferred-address-types=InternalIP {flags}""",
        )
        while True:
            assert self.process.poll() is None, (self.directory / "kube-apiserver.log").read_text()
            try:
                if self.exchange("GET", "/readyz")[0] == 200:
                    return
            except (OSError, http.client.HTTPException):
                pass
            time.sleep(0.05)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def exchange(self, verb, path, body=None):
        if not self.connection:
            trust = ssl.create_default_context(cafile=self.directory / "ca.crt")
            trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
            self.connection = http.client.HTTPSConnection("127.0.0.1", 6443, context=trust)
        media = "application/merge-patch+json" if verb == "PATCH" else "application/json"
        headers = {"Authorization": "Bearer admin-token", "Content-Type": media}
        try:
            self.connection.request(verb, path, body and json.dumps(body), headers)
            reply = self.connection.getresponse()
            return reply.status, reply.read()
        except (OSError, http.client.HTTPException):
            self.connection = None
            raise

    def call(self, verb, plural, namespace="", rest="", body=None):
        within = f"namespaces/{namespace}/" if namespace else ""
        status, reply = self.exchange(
            verb, f"/{PATHS.get(plural, 'api/v1')}/{within}{plural}{rest}", body
        )
        if status >= 300:
            is_status = reply.startswith(b"{")
            raise Refused(json.loads(reply) if is_status else {"code": status, "message": ""})
        return json.loads(reply)

    def list(self, plural):
        try:
            return self.call("GET", plural)["items"]
        except Refused as refusal:
            if refusal.code == 404:
                return []
            raise

    def create(self, plural, namespace, body):
        return self.call("POST", plural, namespace, "?fieldManager=operator", body)

    def patch(self, plural, of, body, part=""):
        meta = of["metadata"]
        rest = f"/{meta['name']}{part}?fieldManager=operator"
        return self.call("PATCH", plural, meta["namespace"], rest, body)

    def delete(self, plural, of):
        self.call("DELETE", plural, of["metadata"]["namespace"], f"/{of['metadata']['name']}")

    def add_event(self, about, kind, reason, message):
        meta = about["metadata"]
        reference = {key: meta[key] for key in ("name", "namespace", "uid", "resourceVersion")}
        event = {"type": kind, "reason": reason, "message": message}
        event["involvedObject"] = {"kind": about["kind"], **reference}
        self.create("events", meta["namespace"], {"metadata": {"generateName": "e."}, **event})

    def set_status(self, plural, of, status):
        """Writes it only where it differs. None removes a key."""
        if any(of.get("status", {}).get(key) != value for key, value in status.items()):
            self.patch(plural, of, {"status": status}, "/status")


def owned(owner, name, labels=None):
    """The metadata of an object that goes when its owner does."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference.update(name=owner["metadata"]["name"], uid=owner["metadata"]["uid"], controller=True)
    return {"name": name, "labels": labels or {}, "ownerReferences": [reference]}


def children(owner, objects):
    uid = owner["metadata"]["uid"]
    return [
        o for o in objects if any(r["uid"] == uid for r in o["metadata"].get("ownerReferences", []))
    ]


def condition(kind, holds, reason, message=""):
    state = {"type": kind, "status": str(holds), "reason": reason, "message": message}
    return {**state, "lastTransitionTime": "2024-01-01T00:00:00Z"}
