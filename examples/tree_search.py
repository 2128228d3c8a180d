"""A best-first tree search in one sandbox: a checkpoint at every step, and rollback to branch.

The task is to bring a counter from 1 to 11. The counter lives only in the memory of a running
process, so the search could not back up if a checkpoint held just the files.

The policy is scripted: where a trainer would sample a model, it proposes the same two actions.

    scripts/with-coppiced python examples/tree_search.py
"""

from dataclasses import dataclass

import coppice

GOAL = 11
COUNTER = """
mkfifo ask answer
(n=1; while read -r change < ask; do echo $((n = n $change)) > answer; done) > /dev/null 2>&1 &
"""


@dataclass
class Node:
    checkpoint: coppice.Snapshot
    value: int
    path: tuple[str, ...]


def scripted_policy(node: Node) -> list[str]:
    return ["* 3", "+ 4"]


def act(sandbox: coppice.Sandbox, action: str) -> int:
    result = sandbox.exec("cat > ask; cat answer", stdin=f"{action}\n", timeout=60)
    return int(result.stdout.text)


def search(sandbox: coppice.Sandbox) -> Node:
    frontier = [Node(sandbox.checkpoint(), 1, ())]
    while True:
        node = min(frontier, key=lambda each: abs(GOAL - each.value))
        frontier.remove(node)
        for action in scripted_policy(node):
            sandbox.rollback(node.checkpoint)
            value, path = act(sandbox, action), (*node.path, action)
            print(f"{'  ' * len(path)}{node.value} {action} = {value}")
            if value > GOAL:
                continue
            frontier.append(Node(sandbox.checkpoint(), value, path))
            if value == GOAL:
                return frontier[-1]


def main() -> None:
    print("The policy is scripted: no model is sampled or trained.")
    client = coppice.Client()
    with client.lease() as lease, lease.create() as sandbox:
        sandbox.exec(COUNTER)
        best = search(sandbox)
        print(f"Found 1 {' '.join(best.path)}, among {len(lease.snapshots())} checkpoints.")
        best.checkpoint.promote()

    # The lease took the sandbox and the other checkpoints with it.
    with best.checkpoint, client.lease() as lease, lease.create(best.checkpoint) as replay:
        print(f"A new sandbox from the promoted checkpoint counts {act(replay, '+ 0')}.")


if __name__ == "__main__":
    main()
