"""E2B's CLI, which uses the first generation of routes."""

import json
import os
import pty
import re
import subprocess

import pytest
from e2b import Sandbox
from support import PATIENCE

PROGRAM = [f"{os.environ['E2B_CLIENTS']}/js/node_modules/.bin/e2b", "sandbox"]


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NO_UPDATE_NOTIFIER", "1")
    monkeypatch.setenv("NO_COLOR", "1")


def e2b(*arguments, stdin="", status=0):
    command = [*PROGRAM, *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def listed(state):
    return e2b("list", "--state", state, "--format", "json")


def test_the_cli_creates_pauses_resumes_and_kills(request):
    created = e2b("create", "--detach", "--timeout", "600")
    sandbox_id = re.search(r"\b[a-z0-9]{20}\b", created)[0]
    request.addfinalizer(lambda: Sandbox.kill(sandbox_id))
    e2b("pause", sandbox_id)
    assert sandbox_id in listed("paused")
    e2b("resume", sandbox_id)
    assert json.loads(e2b("info", sandbox_id, "--format", "json"))["state"] == "running"
    e2b("kill", sandbox_id)
    assert sandbox_id not in listed("running,paused")


def test_the_cli_runs_a_command_with_piped_input_and_its_exit_code(sandbox):
    assert e2b("exec", sandbox.sandbox_id, "tr a b; exit 4", stdin="aaa", status=4) == "bbb"


def test_the_cli_shows_logs_and_metrics(sandbox):
    assert f"sandbox {sandbox.sandbox_id} started" in e2b("logs", sandbox.sandbox_id)
    assert "Memory" in e2b("metrics", sandbox.sandbox_id)


def test_the_cli_attaches_a_terminal(sandbox):
    ours, theirs = pty.openpty()
    command = [*PROGRAM, "connect", sandbox.sandbox_id]
    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs) as cli,
        open(ours, "r+b", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        while b"$ " not in shown:
            shown += screen.read(4096)
        screen.write(b"echo typed > from-terminal; exit\n")
        assert cli.wait(PATIENCE) == 0
    assert sandbox.files.read("from-terminal") == "typed\n"
