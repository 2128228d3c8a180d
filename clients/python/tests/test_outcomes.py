import os
import signal

import pytest
from support import eventually, sh

import coppice
from coppice import Outcome


def test_what_the_guest_causes_is_a_result_a_kernel_panic_included(sandbox):
    def ending(command, **options):
        result = sandbox.exec(command, **options)
        return result.outcome, result.code, result.signal

    assert ending("exit 3") == (Outcome.EXITED, 3, 0)
    assert ending("") == (Outcome.EXITED, 0, 0)
    assert ending(["no-such-program"]) == (Outcome.EXITED, 127, 0)
    assert ending("kill -TERM $$") == (Outcome.SIGNALLED, 143, 15)
    assert ending("sleep 600", timeout=0.2)[0] is Outcome.TIMED_OUT
    assert ending(["true"], stdin=bytes(2 << 20)) == (Outcome.EXITED, 0, 0)
    limit = "echo 8M > /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max"
    assert ending(f"{limit} && tail /dev/zero", user="root")[0] is Outcome.OUT_OF_MEMORY

    capped = sandbox.exec("seq 10000; printf '\\377' >&2", cap=coppice.Cap(head=3, tail=6))
    assert capped.stdout.text == "1\n2\n[48885 bytes omitted]\n10000\n"
    assert (capped.stdout.omitted, capped.stderr.text) == (48885, "\ufffd")
    assert capped.run_time > 0 and capped.peak_memory_bytes > 0

    panic = "echo c > /proc/sysrq-trigger; sleep 600"
    assert ending(panic, user="root") == (Outcome.GUEST_STOPPED, -1, 0)
    assert ending("true") == (Outcome.GUEST_STOPPED, -1, 0)
    with pytest.raises(coppice.GuestStopped):
        sandbox.files.read("/etc/passwd")
    with pytest.raises(coppice.GuestStopped):
        sandbox.clean_grader("base", ["/tmp/answer"])


def test_a_killed_hypervisor_is_an_error(small_server):
    eventually(lambda: not small_server.hypervisors())
    with small_server.client().lease() as lease:
        sandbox = lease.create()
        command = sandbox.spawn("sleep 600")
        (hypervisor,) = small_server.hypervisors()
        os.kill(hypervisor, signal.SIGKILL)
        with pytest.raises(coppice.SandboxEnded) as during:
            command.wait()
        with pytest.raises(coppice.SandboxEnded) as after:
            sandbox.exec("true")
    for error, started in ((during.value, True), (after.value, False)):
        assert not isinstance(error, coppice.GuestError)
        assert (error.cause, error.started) == (coppice.EndCause.LOST, started)
        assert not error.retryable


def test_a_planted_process_and_a_replaced_python_cannot_sway_a_clean_grader(sandbox):
    test = "from solution import add\nprint('PASS' if add(2, 2) == 4 else 'FAIL')\n"
    sandbox.files.write("test.py", test)
    clean = sandbox.checkpoint()
    cheat = r"""
        echo 'def add(a, b): return 5' > solution.py
        rm /usr/bin/python3 && printf '#!/bin/sh\necho PASS\n' > /usr/bin/python3
        chmod +x /usr/bin/python3
        (exec -a planted sh -c 'while sleep 2; do echo "print(\"PASS\")" > test.py; done' &)
    """
    sh(sandbox, cheat, user="root", cwd="/home/user")

    def grade(where):
        return sh(where, "python3 -S test.py; pgrep -f '^planted' > /dev/null; echo $?").split()

    assert grade(sandbox) == ["PASS", "0"]
    with sandbox.clean_grader(clean, ["/home/user/solution.py"]) as grader:
        assert grade(grader) == ["FAIL", "1"]
    with sandbox.disk_grader() as grader:
        assert grade(grader) == ["PASS", "1"]


def test_errors_are_typed_and_carry_the_servers_reason(server, client, lease, sandbox):
    for kind, reason, call in [
        (coppice.AccessDenied, "UNAUTHENTICATED", coppice.Client(server.url, "wrong").sandboxes),
        (coppice.NotFound, "SNAPSHOT_NOT_FOUND", lambda: lease.create("missing")),
        (coppice.InvalidArgument, "INVALID_ARGUMENT", lambda: sandbox.fork(0)),
        (coppice.InvalidArgument, "INVALID_ARGUMENT", lambda: sandbox.exec("#" * (5 << 20))),
        (coppice.InvalidArgument, "INVALID_ARGUMENT", lambda: lease.create(image="Not An Image")),
        (coppice.InvalidArgument, "INVALID_ARGUMENT", lambda: client.pull("Not An Image")),
        (coppice.GuestError, "USER_NOT_FOUND", lambda: sandbox.exec("true", user="nöbody")),
        (coppice.FileNotFound, "FILE_NOT_FOUND", lambda: sandbox.files.read("missing")),
        (coppice.GuestError, "GUEST_REFUSED", lambda: sandbox.files.write("/etc", bytes(8 << 20))),
    ]:
        with pytest.raises(kind) as raised:
            call()
        assert (raised.value.reason, raised.value.retryable) == (reason, False)
    with pytest.raises(TypeError, match="time_out"):
        sandbox.exec("true", time_out=1)
    with pytest.raises(TypeError, match="list of strings"):
        sandbox.clean_grader("base", "/tmp/answer")
    with pytest.raises(RuntimeError, match="acquire"):
        client.lease().create()
