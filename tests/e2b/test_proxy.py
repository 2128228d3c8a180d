"""The proxy into guest ports, and TLS. Names never reach DNS: each connection dials loopback."""

import contextlib
import os
import random
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
from e2b import SandboxState
from support import MIB, PATIENCE, URL, envd_headers, eventually, server_log
from websockets.sync.client import connect

PORT = 8000
TLS_ADDRESS = ("127.0.0.1", int(os.environ["E2B_DOMAIN"].split(":")[1]))
CA = os.environ["COPPICE_E2B_CA"]


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTP proxy that stands in for wildcard DNS, by taking every CONNECT to the gateway."""

    def handle(self):
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(TLS_ADDRESS) as gateway:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self.copy, args=(gateway, self.request), daemon=True).start()
            self.copy(self.request, gateway)

    @staticmethod
    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@pytest.fixture(scope="module")
def wildcard():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def trust():
    context = ssl.create_default_context(cafile=CA)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def serve(sandbox):
    sandbox.files.write("server.py", Path(__file__).with_name("guest_server.py").read_text())
    server = sandbox.commands.run("python3 server.py", background=True, timeout=0)
    assert next(iter(server))[0].startswith("listening")
    server.disconnect()
    return sandbox


@pytest.fixture(scope="module")
def site(sandbox):
    return serve(sandbox)


def by_header(sandbox, port=PORT):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
    return httpx.Client(base_url=URL, headers=headers, timeout=PATIENCE)


@pytest.fixture(params=["header", "host", "tls-http1", "tls-http2"])
def client(request, site, wildcard):
    host, http2 = site.get_host(PORT), request.param == "tls-http2"
    if request.param == "header":
        client = by_header(site)
    elif request.param == "host":
        client = httpx.Client(base_url=URL, headers={"Host": host}, timeout=PATIENCE)
    else:
        client = httpx.Client(
            base_url=f"https://{host}",
            proxy=wildcard,
            verify=trust(),
            http2=http2,
            timeout=PATIENCE,
        )
    with client:
        assert client.get("/").http_version == ("HTTP/2" if http2 else "HTTP/1.1")
        yield client


def test_a_request_reaches_guest_loopback_as_it_was_sent(client):
    seen = client.get("/a%2Fb?c=d+e", headers=[("Cookie", "a=1"), ("Cookie", "b=2")]).json()
    assert (seen["path"], seen["headers"]["Cookie"]) == ("/a%2Fb?c=d+e", "a=1; b=2")
    assert seen["headers"]["X-Forwarded-Proto"] == client.base_url.scheme
    body = random.Random(1).randbytes(3 * MIB)
    assert client.post("/", content=body).content == body


def test_server_sent_events_arrive_one_by_one(client, site):
    with client.stream("GET", "/events") as response, by_header(site) as other:
        events = (line for line in response.iter_lines() if line)
        assert next(events) == "data: first"
        other.get("/release")
        assert list(events) == ["data: second"]


def test_connections_into_the_guest_are_reused(site):
    peers = set()
    for _ in range(20):
        with by_header(site) as client:
            peers.add(tuple(client.get("/").json()["peer"]))
    assert len(peers) < 10


def test_a_websocket_carries_on_across_a_snapshot(site):
    url, tcp = f"wss://{site.get_host(PORT)}/", socket.create_connection(TLS_ADDRESS)
    with connect(
        url, sock=tcp, ssl=trust(), open_timeout=PATIENCE, ping_interval=None
    ) as websocket:
        websocket.send("before")
        assert websocket.recv(PATIENCE) == "before"
        site.delete_snapshot(site.create_snapshot().snapshot_id)
        websocket.send(b"after")
        assert websocket.recv(PATIENCE) == b"after"


def test_a_closed_port_a_rude_server_and_a_gone_sandbox_are_told_apart(site):
    with by_header(site, PORT + 1) as closed, by_header(site) as client:
        for response, words in [
            (closed.get("/"), "port is not open"),
            (client.get("/hang-up"), "no HTTP answer"),
            (client.get("/", headers={"E2b-Sandbox-Id": "gone"}), "was not found"),
        ]:
            assert response.status_code == 502
            assert words in response.json()["message"]


def test_private_ports_need_the_traffic_token_which_the_guest_never_sees(create):
    network = {"allow_public_traffic": False, "mask_request_host": "masked:${PORT}"}
    sandbox = serve(create(network=network, lifecycle={"on_timeout": "pause", "auto_resume": True}))
    tokens = envd_headers(sandbox) | {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    with by_header(sandbox) as client:
        seen = client.get("/", headers=tokens).json()["headers"]
        assert seen["Host"] == f"masked:{PORT}"
        assert not {sandbox.traffic_access_token, tokens["X-Access-Token"]} & set(seen.values())

        sandbox.pause()
        assert client.get("/").status_code == 403
        assert client.get("/", headers={"E2B-Traffic-Access-Token": "wrong"}).status_code == 403
        assert sandbox.get_info().state == SandboxState.PAUSED
        assert client.get("/", headers=tokens).status_code == 200


def test_the_sdk_works_by_domain_alone_with_many_commands_on_http2(site, wildcard):
    program = """if True:
        import asyncio, sys, e2b

        async def main():
            sandbox = await e2b.AsyncSandbox.connect(sys.argv[1], proxy=sys.argv[2])
            await sandbox.files.write("tls", "over TLS")
            print(await sandbox.files.read("tls"))
            runs = (sandbox.commands.run(f"echo {n}", timeout=0) for n in range(10))
            print(*(result.stdout.strip() for result in await asyncio.gather(*runs)))

        asyncio.run(main())
    """
    env = {name: os.environ[name] for name in ["E2B_API_KEY", "E2B_DOMAIN"]} | {"SSL_CERT_FILE": CA}
    command = [sys.executable, "-c", program, site.sandbox_id, wildcard]
    assert subprocess.check_output(command, env=env) == b"over TLS\n0 1 2 3 4 5 6 7 8 9\n"


def test_the_access_log_has_the_request_and_none_of_its_secrets(site):
    with by_header(site) as client:
        client.get("/logged?key=query-secret", headers=envd_headers(site))
    eventually(lambda: "/logged" in server_log())
    [line] = [line for line in server_log().splitlines() if "/logged" in line]
    assert site.sandbox_id in line
    for secret in ["query-secret", envd_headers(site)["X-Access-Token"], os.environ["E2B_API_KEY"]]:
        assert secret not in server_log()
