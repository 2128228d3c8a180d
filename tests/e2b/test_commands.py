"""Commands belong to their sandbox, whatever their readers and their children do."""

import base64
import hashlib
import re
import time

import pytest
from e2b import CommandExitException, TimeoutException
from support import MIB, eventually, flat_memory, sh, start_unread

# One child in the process group, one in a session of its own, and one that is also an orphan.
FAMILY = "sleep {0} & setsid sleep {0} & (setsid sleep {0} &); echo ready; wait"


def count(sandbox, command_line):
    return int(sh(sandbox, f"pgrep -cxf '{command_line}' || true"))


def test_a_command_returns_though_its_daemon_goes_on_writing(sandbox, directory):
    assert sh(sandbox, "sleep 600 & echo hi") == "hi\n"
    daemon = "until [ -e go ]; do sleep 0.1; done; head -c 3000000 /dev/zero && touch wrote"
    assert sh(sandbox, f"({daemon}) & echo hi", cwd=directory) == "hi\n"
    sandbox.files.write(f"{directory}/go", "")
    eventually(lambda: sandbox.files.exists(f"{directory}/wrote"))
    assert count(sandbox, "sleep 600") == 1


def test_kill_leaves_no_child_behind(sandbox):
    command = sandbox.commands.run(FAMILY.format(601), background=True, timeout=0)
    eventually(lambda: count(sandbox, "sleep 601") == 3)
    assert command.kill()
    assert count(sandbox, "sleep 601") == 0
    with pytest.raises(CommandExitException) as killed:
        command.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")


def test_timeout_leaves_no_child_behind(sandbox):
    output = []
    with pytest.raises(TimeoutException):
        sandbox.commands.run(FAMILY.format(602), timeout=10, on_stdout=output.append)
    assert output == ["ready\n"]
    eventually(lambda: count(sandbox, "sleep 602") == 0)


def test_output_written_with_no_client_attached_is_there_on_reconnect(sandbox, directory):
    script = "echo first; read a; echo unheard; echo too >&2; touch wrote; read a; echo last"
    command = sandbox.commands.run(script, background=True, stdin=True, cwd=directory, timeout=0)
    assert next(iter(command))[0] == "first\n"
    command.disconnect()
    sandbox.commands.send_stdin(command.pid, "\n")
    eventually(lambda: sandbox.files.exists(f"{directory}/wrote"))

    again = sandbox.commands.connect(command.pid, timeout=0)
    sandbox.commands.send_stdin(command.pid, "\n")
    result = again.wait()
    assert (result.stdout, result.stderr) == ("unheard\nlast\n", "too\n")


def test_a_reader_that_keeps_up_gets_all_of_a_long_output(sandbox):
    result = sandbox.commands.run("head -c 50000000 /dev/zero | tr '\\0' x", timeout=0)
    assert (len(result.stdout), result.stderr) == (50_000_000, "")


def test_yes_with_slow_stalled_and_dead_readers_is_bounded_and_blocks_nobody(sandbox):
    with flat_memory():
        with start_unread(sandbox, "yes dead"):
            pass
        with start_unread(sandbox, "yes stalled"), start_unread(sandbox, "yes slow") as slow:
            chunks, deadline = slow.iter_raw(4096), time.monotonic() + 10
            while time.monotonic() < deadline:
                next(chunks)
                assert sh(sandbox, "echo served") == "served\n"
    agent_kib = int(sh(sandbox, "awk '/RssAnon/ { print $2 }' /proc/1/status"))
    flooding = [it for it in sandbox.commands.list() if it.args[-1].startswith("yes")]
    assert [sandbox.commands.kill(it.pid) for it in flooding] == [True] * 3
    assert agent_kib << 10 < 128 * MIB


def test_a_reader_that_missed_output_is_told_how_much(sandbox, directory):
    script = "read a; head -c 40000000 /dev/zero; touch wrote"
    command = sandbox.commands.run(script, background=True, stdin=True, cwd=directory, timeout=0)
    command.disconnect()
    sandbox.commands.send_stdin(command.pid, "\n")
    eventually(lambda: sandbox.files.exists(f"{directory}/wrote"))
    result = sandbox.commands.connect(command.pid, timeout=0).wait()
    missed = re.fullmatch(
        r"\[coppice: (\d+) bytes of stdout were dropped unread\]\n", result.stderr
    )
    assert int(missed[1]) + len(result.stdout) == 40_000_000


def test_a_command_that_exhausts_memory_fails_and_the_next_one_works(create):
    sandbox = create()
    with pytest.raises(CommandExitException) as failure:
        sh(sandbox, "tail /dev/zero")
    assert failure.value.error == "signal: killed (out of memory)"
    assert sh(sandbox, "echo alive") == "alive\n"


def test_input_can_be_streamed(sandbox):
    chunks = [bytes([number]) * 100_000 for number in range(20)]
    command = sandbox.commands.run("md5sum", background=True, stdin=True, timeout=0)
    sandbox.commands.stream_input(command.pid, iter(chunks), timeout=0)
    command.close_stdin()
    assert command.wait().stdout.split()[0] == hashlib.md5(b"".join(chunks)).hexdigest()


def test_a_silent_command_is_kept_alive(sandbox):
    with start_unread(sandbox, "sleep 3; echo x", {"Keepalive-Ping-Interval": "1"}) as response:
        before, after = response.read().split(base64.b64encode(b"x\n"))
    assert b'"keepalive"' in before
    assert after.endswith(b"\x02\0\0\0\x02{}")


def test_a_stream_carries_on_across_snapshot_and_fork(create):
    parent = create()
    script = "i=0; until [ -e stop ]; do echo $((i++)); sleep 0.05; done; echo end"
    command = parent.commands.run(script, background=True, timeout=0)
    snapshot = parent.create_snapshot()
    [child] = parent.fork()
    parent.delete_snapshot(snapshot.snapshot_id)

    parent.files.write("stop", "")
    *numbers, last = command.wait().stdout.split()
    assert (numbers, last) == ([str(number) for number in range(len(numbers))], "end")

    assert sh(child, "echo $E2B_SANDBOX_ID") == f"{child.sandbox_id}\n"
    assert [process.pid for process in child.commands.list()] == [command.pid]
    child.files.write("stop", "")
    assert child.commands.connect(command.pid).wait().stdout.endswith("end\n")
