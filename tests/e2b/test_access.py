"""Keys, tenants, access tokens and signatures."""

import os
import re
import socket
import subprocess
import uuid

import pytest
from e2b import AuthenticationException, Sandbox
from support import URL, api, envd_headers, web


def coppice(*arguments):
    command = [f"{os.environ['COPPICE_PROGRAMS']}/coppice", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def new_key():
    """The id and secret of a new tenant's key."""
    created = coppice("key", "create", f"tenant-{uuid.uuid4().hex}")
    return re.search(r"key (\S+)", created.stderr)[1], created.stdout.strip()


def test_a_missing_wrong_or_revoked_key_is_refused():
    assert web.get(f"{URL}/v2/sandboxes").status_code == 401
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    key_id, key = new_key()
    assert api("GET", "/v2/sandboxes", key=key).status_code == 200
    coppice("key", "revoke", key_id)
    assert api("GET", "/v2/sandboxes", key=key).status_code == 401


def test_a_tenant_neither_sees_nor_reaches_anothers_sandboxes_and_snapshots(sandbox):
    key, snapshot = new_key()[1], sandbox.create_snapshot().snapshot_id
    assert api("GET", "/v2/sandboxes", key=key).json() == []
    assert api("GET", "/snapshots", key=key).json() == []
    path = f"/sandboxes/{sandbox.sandbox_id}"
    for method, target, body in [
        ("GET", path, None),
        ("GET", f"{path}/metrics", None),
        ("GET", f"{path}/logs", None),
        ("POST", f"/v2{path}/connect", {}),
        ("POST", f"{path}/fork", {}),
        ("POST", f"{path}/pause", {}),
        ("POST", f"{path}/snapshots", {}),
        ("POST", f"{path}/timeout", {"timeout": 0}),
        ("PUT", f"{path}/network", {}),
        ("PUT", f"{path}/paused-retention", {}),
        ("DELETE", path, None),
        ("POST", "/v2/sandboxes", {"templateID": snapshot}),
        ("DELETE", f"/templates/{snapshot}", None),
    ]:
        assert api(method, target, key=key, json=body).status_code == 404, target
    assert sandbox.is_running()
    assert Sandbox.delete_snapshot(snapshot)


def test_only_a_sandboxs_own_token_opens_it(sandbox):
    [child] = sandbox.fork()
    own, childs = envd_headers(sandbox), envd_headers(child)
    child.kill()
    nameless = {"E2b-Sandbox-Id": sandbox.sandbox_id}
    for headers in [nameless, childs | nameless, nameless | {"X-Access-Token": ""}]:
        assert web.get(f"{URL}/files?path=/etc/hostname", headers=headers).status_code == 401
        assert web.get(f"{URL}/envs", headers=headers).status_code == 401
        listing = web.post(f"{URL}/process.Process/List", headers=headers, json={})
        assert listing.status_code == 401
    assert web.get(f"{URL}/envs", headers=own).json()["FROM_CREATE"] == "yes"
    assert web.get(f"{URL}/health", headers=nameless).status_code == 204


def test_a_signed_url_grants_what_was_signed_until_it_expires(sandbox):
    url = sandbox.download_url("/etc/hostname")
    assert web.get(url).status_code == 200
    assert web.get(url.replace("hostname", "shadow")).status_code == 401
    assert web.post(url, files={"file": b"x"}).status_code == 401
    expired = web.get(sandbox.download_url("/etc/hostname", use_signature_expiration=-60))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_a_connection_outlives_a_request_refused_before_its_body_came():
    with socket.create_connection(("127.0.0.1", int(URL.rpartition(":")[2]))) as connection:
        answers = connection.makefile("rb")
        connection.sendall(b"POST /v2/sandboxes HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n")
        assert b" 401 " in answers.readline()
        connection.sendall(b"{}GET /health HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        assert b"HTTP/1.1 204 " in answers.read()
