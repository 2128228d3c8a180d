"""What every supported version of the Python SDK must be able to do."""

import io

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    PtySize,
    Sandbox,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)
from support import PATIENCE, eventually, sh, web


def test_a_command_has_its_user_directory_and_environment(sandbox):
    script = "echo $(whoami) $PWD $FROM_CREATE $OWN $E2B_SANDBOX_ID"
    assert sh(sandbox, script) == f"user /home/user yes {sandbox.sandbox_id}\n"
    assert (
        sh(sandbox, script, user="root", cwd="/tmp", envs={"OWN": "é"})
        == f"root /tmp yes é {sandbox.sandbox_id}\n"
    )


def test_a_failing_command_raises_with_its_code_and_output(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sh(sandbox, "echo out; echo err >&2; exit 3")
    result = failure.value
    assert (result.exit_code, result.stdout, result.stderr) == (3, "out\n", "err\n")


def test_a_missing_user_or_directory_is_named(sandbox):
    with pytest.raises(AuthenticationException, match="nobody-here"):
        sh(sandbox, "true", user="nobody-here")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sh(sandbox, "true", cwd="/nowhere")


def test_a_background_command_is_listed_and_takes_input(sandbox):
    command = sandbox.commands.run("wc -c", background=True, stdin=True, envs={"A": "b"}, timeout=0)
    [listed] = [process for process in sandbox.commands.list() if process.pid == command.pid]
    assert (listed.cmd, listed.args[-1], listed.envs) == ("/bin/bash", "wc -c", {"A": "b"})
    sandbox.commands.send_stdin(command.pid, "x" * 600_000)
    sandbox.commands.close_stdin(command.pid)
    assert command.wait().stdout == "600000\n"
    assert not sandbox.commands.kill(command.pid)


def test_a_terminal_can_be_typed_into_and_resized(sandbox):
    terminal, output = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=PATIENCE), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=99))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=output.append).exit_code == 0
    assert b"31 99" in b"".join(output)


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_bytes_survive_each_encoding(sandbox, directory, options):
    data, path = bytes(range(256)) * 3000, f"{directory}/new/a b+c&d.bin"
    assert sandbox.files.write(path, io.BytesIO(data), **options).path == path
    assert sandbox.files.read(path, format="bytes", gzip="gzip" in options) == data


def test_several_files_go_in_one_call_with_their_whole_paths(sandbox, directory):
    files = {f"{directory}/a/b.txt": "one", f'{directory}/q"é\\.txt': "two", f"{directory}/e": ""}
    sandbox.files.write_files([{"path": path, "data": data} for path, data in files.items()])
    assert {path: sandbox.files.read(path) for path in files} == files


def test_files_can_be_described_listed_moved_and_removed(sandbox, directory):
    files = sandbox.files
    assert not files.make_dir(directory)
    files.write(f"{directory}/a", "12345", metadata={"origin": "test"})
    files.rename(f"{directory}/a", f"{directory}/d/b")
    info = files.get_info(f"{directory}/d/b")
    assert (info.size, info.owner, info.permissions) == (5, "user", "-rw-r--r--")
    assert info.metadata == {"origin": "test"}
    listed = [(entry.name, entry.type) for entry in files.list(directory, depth=2)]
    assert listed == [("d", FileType.DIR), ("b", FileType.FILE)]
    files.remove(directory)
    assert not files.exists(directory)
    with pytest.raises(FileNotFoundException):
        files.read(f"{directory}/d/b")


def test_a_watch_has_seen_a_write_once_that_returns(sandbox, directory):
    watch = sandbox.files.watch_dir(directory)
    sandbox.files.write(f"{directory}/a", "x")
    seen = {(event.name, event.type) for event in watch.get_new_events()}
    watch.stop()
    assert ("a", FilesystemEventType.WRITE) in seen


def test_signed_urls_upload_and_download_without_any_header(sandbox, directory):
    path = f"{directory}/signed file"
    web.post(sandbox.upload_url(path), files={"file": b"signed"}).raise_for_status()
    assert web.get(sandbox.download_url(path, "root", 600)).content == b"signed"


def test_metrics_describe_the_guest(sandbox):
    latest = sandbox.get_metrics()[-1]
    assert 0 < latest.mem_used < latest.mem_total
    assert latest.cpu_count == sandbox.get_info().cpu_count


def test_a_sandbox_is_paused_listed_resumed_and_killed(create):
    labels = {"k y": "a&b=c%20+é"}
    sandbox = create(metadata=labels)
    command = sandbox.commands.run("read a; echo $a", background=True, stdin=True, timeout=0)
    sandbox.pause()
    assert not sandbox.is_running()
    [listed] = Sandbox.list(query=SandboxQuery(metadata=labels)).next_items()
    assert (listed.sandbox_id, listed.state) == (sandbox.sandbox_id, SandboxState.PAUSED)

    resumed = Sandbox.connect(sandbox.sandbox_id)
    resumed.commands.send_stdin(command.pid, "still here\n")
    assert resumed.commands.connect(command.pid).wait().stdout == "still here\n"

    waiting = resumed.commands.run("sleep 600", background=True, timeout=0)
    assert resumed.kill()
    with pytest.raises(TimeoutException, match="killed"):
        waiting.wait()
    assert not resumed.is_running()
    assert not resumed.kill()
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


def test_a_snapshot_is_a_template_until_it_is_deleted(sandbox, directory, create):
    sandbox.files.write(f"{directory}/kept", "kept")
    snapshot = sandbox.create_snapshot().snapshot_id
    assert [it.snapshot_id for it in sandbox.list_snapshots().next_items()] == [snapshot]
    assert create(snapshot).files.read(f"{directory}/kept") == "kept"
    assert Sandbox.delete_snapshot(snapshot)
    assert not Sandbox.delete_snapshot(snapshot)


def test_a_sandbox_ends_at_its_timeout(create):
    sandbox = create()
    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running())
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()
    assert not sandbox.kill()
