"""Claude through Bedrock and Vertex, whose stand-ins check signatures and tokens."""

import hashlib
import hmac
import json
import pkgutil
import re
from urllib.parse import parse_qsl

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.providers import Provider, Reply, check_body, check_types, refuse
from tests.support.services import block

CODE = Reply(block("final_answer(7)"))
ASK = {"model": "m@1", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
SECRET = "aws/secret+0123456789"


def signed_scope(request, secret):
    """The credential of a request whose Signature Version 4 is right, and the signed headers."""
    pattern = r"AWS4-HMAC-SHA256 Credential=(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)"
    credential, names, signature = re.fullmatch(pattern, request.headers["Authorization"]).groups()
    scope = credential.split("/")[1:]
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in sorted(names.split(";")))
    parts = ["POST", request.path, "", headers, names, hashlib.sha256(request.body).hexdigest()]
    digest = hashlib.sha256("\n".join(parts).encode()).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{request.headers['X-Amz-Date']}\n{'/'.join(scope)}\n{digest}"
    key = f"AWS4{secret}".encode()
    for piece in [*scope, text]:
        key = hmac.digest(key, piece.encode(), "sha256")
    assert key.hex() == signature
    return re.sub(r"/\d{8}", "", credential), names.split(";")


def text_from(client):
    with client, client.messages.stream(**ASK) as stream:
        return stream.get_final_text()


@pytest.mark.long
def test_bedrock(serve):
    env = {"AWS_REGION": "eu-west-1", "AWS_ACCESS_KEY_ID": "AKIDENV"}
    env |= {"AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": "session-token"}
    keys = {"access_key_id": "AKIDOWN", "secret_access_key": "another"}
    with Provider(CODE) as provider:
        url = f"{provider.url}/anthropic"
        client = pkgutil.resolve_name("anthropic:AnthropicBedrockMantle")
        assert text_from(client(base_url=url, api_key="token", aws_region="x")) == CODE.text
        models = {
            "env": provider.config("bedrock", base_url=url),
            "own": provider.config("bedrock-runtime", base_url=url, region="us-east-2", aws=keys),
            "key": provider.config("bedrock", base_url=url, api_key="token"),
        }
        server = serve(env=env, models=models)
        # Past 1 MiB, libcurl adds a header of its own.
        image = "data:image/png;base64,iVBORw" + "A" * 1_200_002
        assert server.run(task="Go é.", agent={"model": "env"}, images=[image])["answer"] == 7
        for name in "own", "key":
            assert server.run(task="Go.", agent={"model": name})["answer"] == 7
        provider.replies = [lambda to: to.respond({"message": "Not session-token"}, 403)]
        assert "Not [secret]" in server.run(task="Go.", agent={"model": "env"})["error"]["message"]
    sdks, from_env, own, keyed, _ = provider.requests
    assert {request.path for request in provider.requests} == {sdks.path}
    credential, names = signed_scope(from_env, SECRET)
    assert credential == "AKIDENV/eu-west-1/bedrock-mantle/aws4_request"
    assert {"host", "x-amz-date", "x-amz-security-token"} <= set(names)
    assert signed_scope(own, "another")[0] == "AKIDOWN/us-east-2/bedrock/aws4_request"
    assert "x-amz-security-token" not in own.headers
    assert keyed.headers["Authorization"] == sdks.headers["Authorization"]
    check_types("anthropic", provider.requests[1:])


def grant(token, seconds=3600):
    return lambda exchange: exchange.respond({"access_token": token, "expires_in": seconds})


def test_vertex(serve, tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with Provider(CODE) as vertex, Provider() as google:
        client = pkgutil.resolve_name("anthropic:AnthropicVertex")
        place = {"base_url": f"{vertex.url}/v1", "region": "us-east5"}
        assert text_from(client(**place, project_id="p", access_token="t")) == CODE.text
        files = {
            "service_account": {
                "project_id": "p",
                "client_email": "a@p",
                "private_key": pem.decode(),
            },
            "authorized_user": {
                "client_id": "id",
                "client_secret": "s&cret",
                "refresh_token": "1//again",
                "quota_project_id": "p",
            },
        }
        models = {}
        for kind, members in files.items():
            path = tmp_path / f"{kind}.json"
            path.write_text(json.dumps(members | {"type": kind, "token_uri": google.url}))
            models[kind] = vertex.config("vertex", **place, model="m@1", credentials=str(path))
        server = serve(models=models)

        def ask(model):
            run = server.run(task="Go.", agent={"model": model})
            return run["error"] or vertex.requests[-1].headers["Authorization"]

        google.replies = [refuse(503, "busy", "Busy"), grant("brief", 0), grant("second")]
        assert [ask("service_account") for _ in range(3)] == [
            *("Bearer brief", "Bearer second", "Bearer second")
        ]
        assert len(google.requests) == 3
        form = dict(parse_qsl(google.requests[-1].body.decode()))
        assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
        claims = jwt.decode(form["assertion"], key.public_key(), ["RS256"], audience=google.url)
        assert claims["iss"] == "a@p" and claims["scope"].endswith("/cloud-platform")

        google.replies = [grant("third"), grant("fourth")]
        vertex.replies = [refuse(401, "UNAUTHENTICATED", "Revoked"), CODE]
        assert ask("service_account") == "Bearer third"
        vertex.replies = [refuse(401, "UNAUTHENTICATED", "Not fourth"), CODE]
        vertex.replies.insert(0, vertex.replies[0])
        assert ask("service_account")["message"].endswith("HTTP 401: Not [secret]")

        google.replies = [refuse(400, "invalid_grant", "Not 1//again"), grant("users")]
        error = ask("authorized_user")
        assert error["code"] == "model_error" and "Not [secret]" in error["message"]
        assert ask("authorized_user") == "Bearer users"
        assert dict(parse_qsl(google.requests[-1].body.decode()))["client_secret"] == "s&cret"
        assert vertex.requests[-1].headers["x-goog-user-project"] == "p"
    sdks, *ours = vertex.requests
    for request in ours:
        body = request.json
        assert (request.path, "model" in body) == (sdks.path, False)
        assert body.pop("anthropic_version") == "vertex-2023-10-16"
        check_body("anthropic", body | {"model": "m"})
