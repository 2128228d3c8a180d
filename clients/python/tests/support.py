import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import coppice

ROOT = Path(__file__).resolve().parents[3]


def eventually(check, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return found


def sh(sandbox, script, **options):
    result = sandbox.exec(script, **options)
    assert result.ok, result
    return result.stdout.text.strip()


def descendants(pid):
    """Names by process id."""
    parents, names = {}, {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            head, _, tail = path.read_text().rpartition(") ")
        except OSError:
            continue
        number, _, name = head.partition(" (")
        state, parent = tail.split()[:2]
        if state != "Z":
            parents[int(number)], names[int(number)] = int(parent), name
    found, generation = {}, {pid}
    while generation := {child for child, parent in parents.items() if parent in generation}:
        found |= {child: names[child] for child in generation}
    return found


class Server:
    """A coppiced of our own, which lives until the command that it was started for ends."""

    def __init__(self, **flags):
        flags = {f"COPPICE_{name.upper()}": str(value) for name, value in flags.items()}
        hold = 'printenv COPPICE_URL COPPICE_API_KEY COPPICE_DATA_DIR; read -r s; exit "${s:-0}"'
        self.process = subprocess.Popen(
            [ROOT / "scripts/with-coppiced", "sh", "-c", hold],
            env=os.environ | flags,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.url, self.key, self.data = (self.process.stdout.readline().strip() for _ in range(3))
        assert self.data, "coppiced did not start"
        self.env = {"COPPICE_URL": self.url, "COPPICE_API_KEY": self.key, "COPPICE_PROFILE": ""}
        self.port = int(self.url.rpartition(":")[2].rstrip("/"))

    def stop(self, show_log):
        self.process.communicate(f"{int(show_log)}\n")
        assert show_log or self.process.returncode == 0

    def client(self, url=None, kind=coppice.Client, **options):
        options.setdefault("ca_file", self.env.get("COPPICE_CA_FILE"))
        return kind(url or self.url, self.key, **options)

    def hypervisors(self):
        family = descendants(int(Path(self.data, "keeper.lock").read_text()))
        return {pid for pid, name in family.items() if name.startswith(("qemu", "firecracker"))}

    def python(self, *arguments, cwd=None):
        command = [sys.executable, "-W", "error", *arguments]
        ran = subprocess.run(
            command, env=os.environ | self.env, cwd=cwd, capture_output=True, text=True
        )
        assert (ran.returncode, ran.stderr) == (0, ""), ran.stdout + ran.stderr
        return ran.stdout

    @contextmanager
    def trainer(self, program):
        """A process to signal. It hears Ctrl-C even if this one was started ignoring it."""
        listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        with subprocess.Popen(
            [sys.executable, "-u", "-c", listen + program],
            env=os.environ | self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.send_signal(signal.SIGKILL)
