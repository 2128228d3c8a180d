import subprocess

import pytest
from support import Server


@pytest.fixture(scope="session")
def server(request):
    server = Server(spare_vms=2)
    yield server
    server.stop(show_log=request.session.testsfailed > 0)


@pytest.fixture(scope="session")
def small_server(request, tmp_path_factory):
    """It speaks TLS, and has eight seats, one of them for high priority. Each VM is a sandbox."""
    tls = tmp_path_factory.mktemp("tls")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for arguments in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1,DNS:localhost -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {arguments}".split(), cwd=tls, check=True, capture_output=True)
    server = Server(
        max_sandboxes=8,
        spare_vms=0,
        warm_guests=0,
        tls_cert=tls / "cert.pem",
        tls_key=tls / "key.pem",
    )
    server.env["COPPICE_CA_FILE"] = str(tls / "ca.pem")
    yield server
    server.stop(show_log=request.session.testsfailed > 0)


@pytest.fixture
def client(server):
    return server.client()


@pytest.fixture
def lease(client):
    with client.lease() as lease:
        yield lease


@pytest.fixture
def sandbox(lease):
    return lease.create()
