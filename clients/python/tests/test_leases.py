import os
import signal

import pytest
from support import descendants, eventually, sh

import coppice


def test_nothing_of_a_killed_trainer_remains_once_its_lease_lapses(server, client):
    program = """
import coppice, os, sys
with coppice.Client().lease("killed", ttl=3, grace=0) as lease:
    running, paused = lease.create_batch(2, labels={"test": "killed"})
    paused.pause()
    running.checkpoint(labels={"test": "killed"})
    if os.fork():
        print("ready")
    sys.stdin.read()  # So does the child, which outlives the trainer as a data loader would.
    os._exit(0)
"""

    def remains():
        labels, names = {"test": "killed"}, [each.name for each in client.leases()]
        return len(client.sandboxes(labels)), len(client.snapshots(labels)), names.count("killed")

    with server.trainer(program) as trainer:
        assert trainer.stdout.readline() == "ready\n"
        assert remains() == (2, 1, 1)
        family = descendants(trainer.pid)
        assert len(family) == 2
        trainer.kill()
        eventually(lambda: remains() == (0, 0, 0))
        assert len(family.keys() & descendants(0).keys()) == 1


def test_a_lease_outlives_a_blocked_loop_that_holds_the_gil(server):
    program = """
import asyncio, coppice, ctypes
async def main():
    async with coppice.AsyncClient().lease(ttl=4, grace=0) as lease:
        sandbox = await lease.create()
        await sandbox.exec("true")
        ctypes.PyDLL(None).sleep(7)
        print((await sandbox.exec("true")).ok, lease.lost)
asyncio.run(main())
"""
    assert server.python("-c", program) == "True False\n"


def test_a_restarted_trainer_takes_over_and_the_old_one_can_do_no_harm(client):
    with pytest.raises(ZeroDivisionError), client.lease("run", keep_on_error=True) as crashed:
        crashed.create(labels={"step": "7"}).files.write("note", "kept")
        raise ZeroDivisionError

    new = client.lease("run")
    with client.lease("run", ttl=2) as old:
        (sandbox,) = old.sandboxes({"step": "7"})
        with sandbox:
            new.acquire()
            eventually(lambda: old.lost)
        with pytest.raises(coppice.LeaseLost, match="LEASE_TAKEN"):
            old.create()

    assert (new.info.id, new.info.generation) == (crashed.info.id, 3)
    assert sh(new.sandboxes()[0], "cat note") == "kept"
    new.release()
    assert client.sandboxes({"step": "7"}) == []


def test_ctrl_c_leaves_nothing_even_without_a_lease(server, client, sandbox):
    program = f"""
import coppice
client = coppice.Client()
with client.create_batch(2, labels={{"test": "interrupted"}}) as group:
    group.all()
    client.sandbox("{sandbox.id}").exec("sleep 600")
"""
    with server.trainer(program) as trainer:
        eventually(sandbox.commands)
        os.kill(trainer.pid, signal.SIGINT)
        assert trainer.wait() != 0
    assert client.sandboxes({"test": "interrupted"}) == []
    assert [command.running for command in sandbox.commands()] == [False]


def test_handles_work_in_other_processes_whose_exit_harms_nothing(server, tmp_path):
    program = """
import coppice, multiprocessing, os, sys, warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")

def work(lease, sandbox):
    return sandbox.exec("echo $0", user="root").ok and len(lease.sandboxes())

if __name__ == "__main__":
    with coppice.Client().lease() as lease, lease.create() as sandbox:
        with sandbox.spawn(["cat"]) as command:
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(work, (lease, sandbox)), flush=True)
            if not os.fork():
                warnings.simplefilter("ignore", ResourceWarning)
                sys.exit(not work(lease, sandbox))  # Through all three `with` blocks.
            print(os.wait()[1])
            command.write("alive")
            print(next(command).data.decode(), work(lease, sandbox))
"""
    (tmp_path / "trainer.py").write_text(program)
    assert server.python(tmp_path / "trainer.py").split() == ["1", "1", "0", "alive", "1"]
