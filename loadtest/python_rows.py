"""Times the steps of a rollout through the Python client: python_rows.py [SAMPLES].

Each step comes after one command, so that there is something to capture or to undo.
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import coppice

times: dict[str, list[float]] = defaultdict(list)


@contextmanager
def timed(row: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    times[row].append((time.perf_counter() - began) * 1000)


def sample(lease: coppice.Lease) -> None:
    with timed("create"):
        sandbox = lease.create()
    with sandbox:
        sandbox.exec("date >> log")
        with timed("exec"):
            sandbox.exec(["true"])
        with timed("checkpoint"):
            checkpoint = sandbox.checkpoint()
        sandbox.exec("date >> log")
        with timed("fork"):
            child = sandbox.fork(1)
        child.close()
        sandbox.exec("date >> log")
        with checkpoint, timed("rollback"):
            sandbox.rollback(checkpoint)


def main() -> None:
    samples = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    with coppice.Client().lease() as lease:
        for _ in range(samples):
            sample(lease)
    print(f"{'ms':12}{'median':>9}{'slowest':>9}")
    for row, taken in times.items():
        print(f"{row:12}{statistics.median(taken):9.1f}{max(taken):9.1f}")


if __name__ == "__main__":
    main()
