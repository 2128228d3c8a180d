"""What the tests need besides an SDK: bare HTTP, waiting, and the server's memory."""

import contextlib
import json
import os
import re
import struct
import threading
import time
from pathlib import Path

import httpx

URL = os.environ["E2B_API_URL"]
SERVICES = [Path("/proc", pid) for pid in os.environ["COPPICE_SERVER_PIDS"].split()]
MIB = 1 << 20
# Generous, since guests may be emulated on a busy machine.
PATIENCE = 180
web = httpx.Client(timeout=PATIENCE)


def api(method, path, *, key=os.environ["E2B_API_KEY"], headers=None, **options):
    headers = {"X-API-Key": key} | (headers or {})
    return web.request(method, URL + path, headers=headers, **options)


def envd_headers(sandbox):
    token = api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}


def envd(sandbox, method, path, *, headers=None, **options):
    headers = envd_headers(sandbox) | (headers or {})
    return web.request(method, URL + path, headers=headers, **options)


@contextlib.contextmanager
def start_unread(sandbox, script, headers=None):
    """Starts a command without an SDK, and gives the Connect response for the test to read."""
    body = json.dumps({"process": {"cmd": "sh", "args": ["-c", script]}}).encode()
    headers = envd_headers(sandbox) | {"Content-Type": "application/connect+json"} | (headers or {})
    frame = struct.pack(">BI", 0, len(body)) + body
    url = f"{URL}/process.Process/Start"
    with web.stream("POST", url, headers=headers, content=frame) as response:
        assert response.status_code == 200
        yield response


def sh(sandbox, script, **options):
    return sandbox.commands.run(script, timeout=PATIENCE, **options).stdout


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
    return result


def server_log():
    return "".join((service / "fd/2").read_text() for service in SERVICES)


def server_processes():
    """The services, and the disk servers, which share a node's program and namespaces."""

    def identity(process):
        with contextlib.suppress(OSError):
            return [(process / link).readlink() for link in ["exe", "ns/mnt", "ns/net"]]

    services = [identity(service) for service in SERVICES]
    return [process for process in Path("/proc").glob("[0-9]*") if identity(process) in services]


@contextlib.contextmanager
def flat_memory(allowance=96 * MIB):
    """Fails if the server's own memory, page cache aside, ever grows by more than `allowance`."""
    processes, done = server_processes(), threading.Event()

    def used():
        statuses = "".join((process / "status").read_text() for process in processes)
        return sum(int(kib) << 10 for kib in re.findall(r"RssAnon:\s+(\d+)", statuses))

    def sample():
        while not done.wait(0.05):
            samples.append(used())

    samples = [used()]
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
    growth = max(*samples, used()) - samples[0]
    print(f"the server grew by {growth / MIB:.1f} MiB from {samples[0] / MIB:.1f} MiB")
    assert growth < allowance
