"""Tokens: the OAuth endpoints, the metadata server, and who may do what."""

import secrets
import time

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from errors import Refusal
from google.auth import jwt
from world import PROJECT

AUDIENCE = "https://oauth2.googleapis.com/token"
ROLES = {
    "compute.": {"roles/compute.admin"},
    "iam.serviceAccounts.actAs": {"roles/iam.serviceAccountUser"},
    "iap.": {"roles/iap.tunnelResourceAccessor"},
    "tpu.": {"roles/tpu.admin"},
    "iam.projects.serviceAccounts.get": {"roles/iam.serviceAccountUser"},
    "cloudresourcemanager.projects.get": {"roles/compute.admin"},
    "cloudresourcemanager.projects.getIamPolicy": {"roles/iam.roleViewer"},
}


class Logins:
    def __init__(self, world):
        self.world, self.tokens, self.keys = world, {}, {}

    def issue(self, email):
        token, life = f"ya29.{secrets.token_hex(16)}", self.world.settings.token_life
        self.tokens[token] = (email, time.time() + life)
        return {"access_token": token, "expires_in": life, "token_type": "Bearer"}

    def owner(self, token):
        email, expiry = self.tokens.get(token, (None, 0))
        if expiry < time.time():
            raise Refusal(401, "Request had invalid authentication credentials.", "authError")
        return email

    def roles(self, email, project):
        is_new = time.time() < self.world.policy_changed_at + self.world.settings.role_delay
        if is_new and email.endswith(".gserviceaccount.com"):
            return set()
        bindings = self.world.projects.get(project, {}).get("policy", {}).get("bindings", [])
        members = {f"user:{email}", f"serviceAccount:{email}"}
        return {b["role"] for b in bindings if "condition" not in b and members & {*b["members"]}}

    def may(self, email, project, method):
        enough = ROLES.get(method, ROLES.get(method.split(".")[0] + ".", set()))
        return bool(self.roles(email, project) & {"roles/owner", *enough})

    def authorise(self, email, project, method):
        """A project that is missing looks like one that is someone else's."""
        if not self.may(email, project, method):
            message = f"Required '{method}' permission for 'projects/{project}'"
            raise Refusal(403, message, "forbidden")

    def new_key(self, email):
        """A service account's key file."""
        key = rsa.generate_private_key(65537, 2048)
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain).decode()
        self.keys[email] = public
        fields = {"client_email": email, "private_key": private, "private_key_id": "1"}
        return {"type": "service_account", "project_id": PROJECT, "token_uri": AUDIENCE, **fields}

    def holder(self, form):
        match form["grant_type"]:
            case "refresh_token" if form["client_secret"] == "client-secret":
                return {f"refresh-{name}": f"{name}@example.com" for name in USERS}[
                    form["refresh_token"]
                ]
            case "urn:ietf:params:oauth:grant-type:jwt-bearer":
                email = jwt.decode(form["assertion"], verify=False)["iss"]
                claims = jwt.decode(form["assertion"], self.keys[email], audience=AUDIENCE)
                if "/auth/cloud-platform" in claims["scope"]:
                    return email
            case "urn:ietf:params:oauth:grant-type:token-exchange":
                return {"signed-elsewhere": "first@example.com"}[form["subject_token"]]
        raise KeyError

    def oauth(self, path, form, bearer):
        if path.endswith(":generateAccessToken"):
            self.owner(bearer)
            email = path.rpartition("/")[2].partition(":")[0]
            return 200, {"accessToken": self.issue(email)["access_token"]}
        try:
            if path == "tokeninfo":
                return 200, {"email": self.owner(form["access_token"])}
            return 200, self.issue(self.holder(form))
        except (KeyError, ValueError, Refusal):
            return 400, {"error": "invalid_grant", "error_description": "It is expired or revoked."}

    def metadata(self, path, ip):
        """Each machine is told of its own account, if it has one."""
        name = self.world.hosts.owner(ip)
        machine = self.world.instances.get(name) or self.world.nodes.get(name) or {}
        account = machine.get("serviceAccount") or next(
            iter(machine.get("serviceAccounts", [])), {}
        )
        email, last = account.get("email"), path.rstrip("/").rpartition("/")[2]
        if last in ("", "project-id"):
            return 200, PROJECT
        if not email or "service-accounts/" not in path:
            return 404, "Not found"
        if last == "token":
            return 200, self.issue(email)
        return 200, email if last == "email" else {"email": email, "scopes": []}


USERS = ["first", "second", "limited", "stranger"]
