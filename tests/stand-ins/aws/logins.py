"""The places that hand out keys: the metadata service, a container's agent, and single sign-on."""

import json
import secrets
from urllib.parse import parse_qs, urlsplit

from judge import ACCOUNT

METADATA = "/latest/meta-data/iam/security-credentials/"


class Logins:
    def __init__(self, moto, region, role_of):
        self.moto, self.region, self.role_of = moto, region, role_of
        self.access_tokens, self.refresh_token = {"valid-access-token"}, "first-refresh-token"

    def assume(self, role, session):
        arn = role if role.startswith("arn:") else f"arn:aws:iam::{ACCOUNT}:role/{role}"
        sts = self.moto.client("sts", self.region)
        return sts.assume_role(RoleArn=arn, RoleSessionName=session)["Credentials"]

    def as_agent(self, role):
        keys = self.assume(role, "agent")
        expires = keys["Expiration"].strftime("%Y-%m-%dT%H:%M:%SZ")
        return {**keys, "Code": "Success", "Token": keys["SessionToken"], "Expiration": expires}

    def answer(self, request, body):
        """The status and the reply, or None for another path."""
        url, headers = urlsplit(request.path), request.headers
        if url.path == "/latest/api/token" and request.command == "PUT":
            return 200, "metadata-token"
        if url.path.startswith(METADATA):
            role = self.role_of(request.client_address[0])
            if headers["x-aws-ec2-metadata-token"] != "metadata-token":
                return 401, "IMDSv2 is required"
            if role is None:
                return 404, "there is no role"
            return 200, role.rpartition("/")[2] if url.path == METADATA else self.as_agent(role)
        if url.path == "/container":
            is_known = headers["Authorization"] == "container-token"
            return (200, self.as_agent("container")) if is_known else (401, "no token")
        if url.path == "/token":
            return self.refresh(json.loads(body))
        if url.path == "/federation/credentials":
            if headers["x-amz-sso_bearer_token"] not in self.access_tokens:
                return 401, {"message": "Session token not found or invalid"}
            keys = self.assume(parse_qs(url.query)["role_name"][0], "ann@example.com")
            named = {name[0].lower() + name[1:]: value for name, value in keys.items()}
            named["expiration"] = int(keys["Expiration"].timestamp() * 1000)
            return 200, {"roleCredentials": named}
        return None

    def refresh(self, asked):
        """A refresh token works once."""
        if asked["refreshToken"] != self.refresh_token:
            return 400, {"error": "invalid_grant"}
        access, self.refresh_token = secrets.token_hex(), secrets.token_hex()
        self.access_tokens.add(access)
        return 200, {"accessToken": access, "refreshToken": self.refresh_token, "expiresIn": 3600}
