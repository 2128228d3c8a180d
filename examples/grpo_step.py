"""One GRPO-style step: 4 tasks, 8 rollouts of each, every one graded apart from its policy.

The policy is scripted. Where a trainer would sample a model, this takes the next of eight fixed
attempts, among them one that tampers with the guest and one that crashes it. No weights change.

All 32 rollouts are asked for at once, and queue if the node is small. From the repository's root:

    COPPICE_MAX_SANDBOXES=8 scripts/with-coppiced python examples/grpo_step.py
"""

import asyncio
import shlex
import statistics
from dataclasses import dataclass

import coppice

SOLUTION = "/home/user/solution.sh"
CAP = coppice.Cap(head=4096, tail=4096)


@dataclass
class Task:
    name: str
    # The hidden tests: what the solution must print for each line. Answers never enter a guest.
    cases: dict[str, str]
    # What the scripted policy knows.
    right: str
    half_right: str


TASKS = [
    Task("upper-case", {"abc": "ABC", "xyz": "XYZ"}, "tr a-z A-Z", "tr a-m A-M"),
    Task("second field", {"a,b": "b", "c,d,e": "d"}, "cut -d, -f2", "cut -d, -f2-"),
    Task("drop digits", {"a1": "a", "2b3": "b"}, "tr -d 0-9", "sed 's/[0-9]//'"),
    Task("base name", {"a/b": "b", "c/d/e": "e"}, "sed 's,.*/,,'", "cut -d/ -f2"),
]


def scripted_policy(task: Task) -> list[str]:
    """The shell command that each of the eight rollouts runs."""

    def submit(script: str) -> str:
        return f"echo {shlex.quote(script)} > {SOLUTION}"

    solutions = [task.right, task.half_right, "cat", task.right, task.half_right]
    tamper = submit("tac") + f" && echo {shlex.quote(task.right)} > /usr/bin/tac"
    crash = "echo c > /proc/sysrq-trigger; sleep 600"
    return [*map(submit, solutions), "cat TASK", tamper, crash]


async def rollout(
    lease: coppice.AsyncLease, start: coppice.AsyncSnapshot, task: Task, action: str
) -> tuple[float, float]:
    """The reward, and the time spent in the queue. Coppice's own failures raise."""
    async with await lease.create(start, labels={"task": task.name}) as episode:
        queued = episode.info.queued
        acted = await episode.exec(action, user="root", cwd="/home/user", timeout=60, cap=CAP)
        if acted.outcome is coppice.Outcome.GUEST_STOPPED:
            return 0.0, queued
        # A grader has high priority, so it finds room although rollouts hold all the rest.
        grader = await episode.clean_grader(start, [SOLUTION])
    async with grader:
        inputs = "".join(f"{line}\n" for line in task.cases)
        run = await grader.exec(["sh", SOLUTION], stdin=inputs, timeout=60, cap=CAP)
    pairs = zip(run.stdout.text.splitlines(), task.cases.values(), strict=False)
    return sum(got == wanted for got, wanted in pairs) / len(task.cases), queued


async def group(lease: coppice.AsyncLease, task: Task) -> float:
    async with await lease.create() as sandbox:
        await sandbox.files.write("TASK", f"Write {SOLUTION}, a filter: {task.name}\n")
        start = await sandbox.checkpoint()
    rollouts = (rollout(lease, start, task, action) for action in scripted_policy(task))
    rewards, waits = zip(*await asyncio.gather(*rollouts), strict=True)

    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) or 1.0
    print(f"{task.name:14} rewards   ", *(f"{reward:5.2f}" for reward in rewards))
    print(f"{'':14} advantages", *(f"{(reward - mean) / spread:5.2f}" for reward in rewards))
    return float(max(waits))


async def main() -> None:
    print("The policy is scripted: no model is sampled or trained.")
    async with coppice.AsyncClient().lease() as lease:
        waits = await asyncio.gather(*(group(lease, task) for task in TASKS))
    print(f"The longest wait for room was {max(waits):.1f} s.")


if __name__ == "__main__":
    asyncio.run(main())
