import re

from support import ROOT


def test_the_grpo_step_grades_32_rollouts_on_a_node_of_8_seats(small_server):
    output = small_server.python(ROOT / "examples/grpo_step.py")
    rewards = [list(map(float, row.split())) for row in re.findall(r"rewards (.*)", output)]
    assert rewards == [[1, 0.5, 0, 1, 0.5, 0, 0, 0]] * 4
    assert float(re.search(r"wait for room was (\S+) s", output)[1]) > 0
    assert small_server.client().sandboxes() == []


def test_the_tree_search_backs_out_of_a_dead_end_and_keeps_its_answer(server, client):
    before = {each.id for each in client.snapshots()}
    output = server.python(ROOT / "examples/tree_search.py")
    assert "9 + 4 = 13" in output
    assert "Found 1 * 3 + 4 + 4, among 7 checkpoints." in output
    assert "counts 11." in output
    assert {each.id for each in client.snapshots()} <= before


def test_the_guides_code_runs(server, client, tmp_path):
    guide = (ROOT / "docs/trainers.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)
    assert len(blocks) == guide.count("```py") > 5
    (tmp_path / "guide.py").write_text("\n".join(blocks))
    printed = server.python("guide.py", cwd=tmp_path).splitlines()
    assert printed == re.findall(r"print\(.*\)  # (.*)", "".join(blocks))
    assert client.leases() == []


def test_the_benchmark_times_each_step(server):
    rows = server.python(ROOT / "loadtest/python_rows.py", "1").splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["create", "exec", "checkpoint", "fork", "rollback"]
