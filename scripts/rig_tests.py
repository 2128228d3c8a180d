"""Runs Rust test programs in the rig, for `scripts/test firecracker`.

Usage: rig_tests.py SCRATCH [FILTER...], with `NAME<tab>DIRECTORY<tab>PROGRAM` lines as input and a
data directory that holds `base` in SCRATCH/seed.

Nested emulation fails now and then by itself, and more often the longer it runs. So each rig gets
a few tests and a deadline, and a test that fails is run again in a fresh rig, at most twice.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

RIG = Path(__file__).with_name("rig")
TESTS_PER_RIG = 7
SECONDS_PER_RIG = 480
# Each test ends with a line of output, so this much silence means that the rig hangs.
SILENT_SECONDS = 200
ATTEMPTS = 3
# The rig is too slow for every end-to-end test. Without a filter it runs those that depend most on
# the hypervisor or the disk's front end.
E2E_IN_THE_RIG = [
    "commands::a_command_gives_back_its_raw_bytes",
    "discovery::the_node",
    "errors::",
    "fork::a_child_cannot_reach",
    "fork::a_running_command",
    "fork::children_",
    "lifetime::a_guest_that_panics",
    "pause::a_disk_only_pause",
    "pause::after_a_pause",
    "ports::a_child_loses",
    "restart::a_killed_server",
    "restart::a_paused_sandbox",
]
# The longest, and those that the rig most often loses. `make test` runs them on QEMU alone.
LONG_IN_THE_RIG = ["fork::twenty_generations", "races::", "snapshots::the_fiftieth_layer"]
HUNG = -1
RIG_FAILURES = {
    124: "the rig ran past its deadline",
    125: "the rig died",
    HUNG: "the rig fell silent",
}
# With one thread, libtest prints a test's name when it begins and the verdict when it ends.
PROGRESS = re.compile(r"^test (\S+) \.\.\. (ok$)?", re.MULTILINE)


def say(message: str) -> None:
    print(f"==> {message}", flush=True)


def in_rig(command: list[str], directory: Path, **settings: str) -> tuple[int, str]:
    """Shows the output as it comes, and returns it with the exit status."""
    environment = {"RIG_SECONDS": str(SECONDS_PER_RIG), **os.environ, **settings}
    with subprocess.Popen(
        [RIG, *command],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        errors="replace",
        process_group=0,
    ) as rig:
        assert rig.stdout
        lines, shown = [], time.monotonic()
        try:
            signal.alarm(SILENT_SECONDS)
            for line in rig.stdout:
                took = f" ({time.monotonic() - shown:.0f} s)" if PROGRESS.match(line) else ""
                print(line.rstrip("\n") + took, flush=True)
                shown = time.monotonic()
                lines.append(line)
                signal.alarm(SILENT_SECONDS)
            return rig.wait(), "".join(lines)
        except TimeoutError:
            return HUNG, "".join(lines)
        finally:
            signal.alarm(0)
            if rig.poll() is None:
                os.killpg(rig.pid, signal.SIGTERM)


def give_up(*_: object) -> None:
    raise TimeoutError


def explain(status: int) -> str:
    return RIG_FAILURES.get(status, "the rig stayed alive")


def prepare_disk(scratch: Path) -> Path:
    """Boots `base` on Firecracker once, for all the rigs that follow."""
    disk = scratch / "disk"
    command = [str(RIG.with_name("data-dir")), "/var/tmp/first", str(scratch / "seed")]
    for attempt in range(1, ATTEMPTS + 1):
        status, _ = in_rig(command, Path.cwd(), RIG_SAVE_DISK=str(disk))
        if status == 0:
            return disk
        say(f"Attempt {attempt} of {ATTEMPTS} to prepare `base` failed; {explain(status)}")
    sys.exit(1)


def list_tests(program: str, filters: list[str]) -> list[str]:
    command = [program, "--list", "--format=terse", "--skip=heavy::", *filters]
    listing = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [line.removesuffix(": test") for line in listing.splitlines()]


def choose_tests(target: str, program: str, filters: list[str]) -> list[str]:
    if filters or target != "e2e":
        return list_tests(program, filters)
    for wanted in E2E_IN_THE_RIG + LONG_IN_THE_RIG:
        if not list_tests(program, [wanted]):
            sys.exit(f"{wanted} is listed for the rig, and matches no test")
    long = [] if os.environ.get("RIG_SHORT") else LONG_IN_THE_RIG
    return list_tests(program, E2E_IN_THE_RIG + long)


def run_tests(program: str, directory: Path, tests: list[str], disk: Path) -> Counter[str]:
    """Returns how often each test failed. One that never passed failed `ATTEMPTS` times."""
    failures: Counter[str] = Counter()
    while tests:
        batch, later = tests[:TESTS_PER_RIG], tests[TESTS_PER_RIG:]
        command = [program, "--test-threads=1", "--color=never", "--exact", *batch]
        status, output = in_rig(command, directory, RIG_DISK=str(disk))
        begun = {name: bool(ok) for name, ok in PROGRESS.findall(output) if name in batch}
        failed = [name for name, ok in begun.items() if not ok]
        unreached = [name for name in batch if name not in begun]
        if status == HUNG:
            # The line of the test that was running never ended, so it was not read.
            failed += unreached[:1]
            del unreached[:1]
        if not failed and (not begun or status not in (0, *RIG_FAILURES)):
            # No test is to blame, yet this must not go on for ever or pass unseen.
            failed, unreached = batch, []
        failures.update(failed)
        reruns = [name for name in failed if failures[name] < ATTEMPTS]
        for name in reruns:
            say(f"RERUN {failures[name]} of {ATTEMPTS - 1}: {name}; {explain(status)}")
        tests = unreached + later + reruns
    return failures


def main() -> int:
    scratch, filters = Path(sys.argv[1]), sys.argv[2:]
    signal.signal(signal.SIGALRM, give_up)
    began = time.monotonic()
    disk = prepare_disk(scratch)
    total = 0
    failures: Counter[str] = Counter()
    for line in sys.stdin.read().splitlines():
        target, directory, program = line.split("\t")
        tests = choose_tests(target, program, filters)
        say(f"Testing in the rig: {target} ({len(tests)} tests)")
        total += len(tests)
        for name, count in run_tests(program, Path(directory), tests, disk).items():
            failures[f"{target}: {name}"] = count
    for name, count in failures.items():
        say(f"FAILED: {name}" if count == ATTEMPTS else f"Passed on rerun {count}: {name}")
    failed = sum(count == ATTEMPTS for count in failures.values())
    say(f"{total - failed} of {total} tests passed in the rig, in {time.monotonic() - began:.0f} s")
    return 1 if failed or not total else 0


if __name__ == "__main__":
    sys.exit(main())
