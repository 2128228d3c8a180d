"""The control plane's newer options, and what it refuses."""

import uuid

import pytest
from e2b import Sandbox, SandboxQuery, SandboxState, Template
from support import api, eventually, sh

BOOT_ID = "/proc/sys/kernel/random/boot_id"


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ({"volumeMounts": [{"name": "v", "path": "/v"}]}, "volumeMounts"),
        ({"iam": {"tokens": {"a": {}}}}, "iam"),
        ({"secure": False}, "secure"),
        ({"inventedNextYear": 1}, "inventedNextYear"),
        ({"network": {"egressProxy": {"address": "proxy.test:1080"}}}, "network.egressProxy"),
        ({"network": {"rules": {"a.test": []}}}, "network.rules"),
        ({"network": {"httpsPorts": [443]}}, "network.httpsPorts"),
        ({"network": {"exposeLocalhostPorts": False}}, "network.exposeLocalhostPorts"),
        ({"network": {"denyOut": ["not a rule"]}}, "not a rule"),
        ({"timeout": -1}, "timeout"),
        ({"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}}, "auto"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_or_impossible_option_is_refused_by_name(option, name):
    response = api("POST", "/v2/sandboxes", json={"templateID": "base"} | option)
    assert (response.status_code, response.json()["code"]) == (400, 400)
    assert name in response.json()["message"]


def test_an_unsupported_route_an_unknown_template_and_a_huge_body_say_so():
    volumes = api("POST", "/volumes", json={"name": "v"})
    assert (volumes.status_code, "/volumes" in volumes.json()["message"]) == (501, True)
    unknown = api("POST", "/v2/sandboxes", json={"templateID": "no-such"})
    assert (unknown.status_code, "no-such" in unknown.json()["message"]) == (404, True)
    assert api("POST", "/v2/sandboxes", content=b" " * (2**20 + 1)).status_code == 413


def test_a_sandbox_gets_the_size_it_asks_for():
    made = api("POST", "/v2/sandboxes", json={"templateID": "base", "memoryMB": 384}).json()
    assert Sandbox.get_info(made["sandboxID"]).memory_mb == 384
    assert Sandbox.kill(made["sandboxID"])


def test_an_idempotency_key_makes_one_sandbox(create):
    key = uuid.uuid4().hex
    assert create(idempotency_key=key).sandbox_id == create(idempotency_key=key).sandbox_id
    other = api(
        "POST", "/v2/sandboxes", json={"templateID": "base"}, headers={"Idempotency-Key": key}
    )
    assert (other.status_code, other.json()["error_code"]) == (409, "idempotency_request_mismatch")


def test_forks_are_listed_in_pages_by_state_and_order(create):
    labels = {"family": uuid.uuid4().hex}
    parent = create(metadata=labels)
    children = {child.sandbox_id for child in parent.fork(count=2)}
    assert parent.pause()
    assert not parent.pause()

    def pages(state=None, **options):
        paginator = Sandbox.list(query=SandboxQuery(metadata=labels, state=state), **options)
        while paginator.has_next:
            yield {listed.sandbox_id for listed in paginator.next_items()}

    assert list(pages(limit=2)) == [children, {parent.sandbox_id}]
    assert next(pages(limit=1, order="asc")) == {parent.sandbox_id}
    assert list(pages([SandboxState.PAUSED])) == [{parent.sandbox_id}]
    first_generation = api("GET", "/sandboxes", params={"metadata": f"family={labels['family']}"})
    assert {listed["sandboxID"] for listed in first_generation.json()} == children


def test_a_filesystem_only_pause_keeps_files_and_boots_again(create):
    sandbox = create()
    boot = sandbox.files.read(BOOT_ID)
    sandbox.files.write("kept", "kept")
    sandbox.pause(mode="filesystem", strict=True)
    assert api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["pauseMode"] == "filesystem"
    sandbox.connect(request_timeout=0)
    assert sandbox.files.read("kept") == "kept"
    assert sandbox.files.read(BOOT_ID) != boot


def test_a_sandbox_pauses_at_its_timeout_and_only_traffic_wakes_it(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    path = f"/sandboxes/{sandbox.sandbox_id}"
    sandbox.set_timeout(0)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)

    assert api("GET", path).json()["expiresAt"] is None
    sandbox.set_paused_retention(3600)
    assert sandbox.get_metrics() == []
    paused = api("GET", path).json()
    assert (paused["state"], paused["pausedRetentionSeconds"]) == ("paused", 3600)
    assert paused["expiresAt"] > paused["endAt"]

    assert sh(sandbox, "echo awake") == "awake\n"
    assert sandbox.get_info().state == SandboxState.RUNNING


def test_connect_and_refresh_only_ever_extend_the_deadline(sandbox):
    path, before = f"/sandboxes/{sandbox.sandbox_id}", sandbox.get_info().end_at
    sandbox.connect(timeout=5)
    assert api("POST", f"{path}/refreshes", json={"duration": 5}).status_code == 204
    assert sandbox.get_info().end_at == before
    assert api("POST", f"{path}/refreshes", json={"duration": 7200}).status_code == 204
    assert sandbox.get_info().end_at > before
    assert api("POST", f"{path}/resume").status_code == 409


def test_a_network_update_replaces_outbound_rules_and_keeps_ports_private(create):
    sandbox = create(allow_internet_access=False, network={"allow_public_traffic": False})
    assert sandbox.get_info().network["deny_out"] == ["0.0.0.0/0"]
    sandbox.update_network({"allow_out": ["a.test"]})
    network = sandbox.get_info().network
    assert (network["allow_out"], network["deny_out"]) == (["a.test"], [])
    assert network["allow_public_traffic"] is False


def test_a_named_snapshot_is_a_template_under_each_form_of_its_name(sandbox, create):
    name = f"named-{uuid.uuid4().hex}"
    [full_name] = sandbox.create_snapshot(name=name).names
    assert Template.exists(name)
    assert create(full_name).is_running()
    assert Sandbox.delete_snapshot(f"{name}:default")
    assert not Template.exists(name)
