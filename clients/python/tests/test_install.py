import os
import shutil
import subprocess
import sys

from support import ROOT

# The floors of pyproject.toml.
OLDEST = ["h2==4.4.1", "protobuf==7.37.1"]


def test_it_installs_from_a_git_url_and_runs_on_its_oldest_dependencies(server, tmp_path):
    repository, site = tmp_path / "repository", tmp_path / "site"
    for part in ("clients/python", "proto"):
        shutil.copytree(ROOT / part, repository / part)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]):
        subprocess.run([*git, *arguments], cwd=repository, check=True)
    url = f"git+{repository.as_uri()}#subdirectory=clients/python"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", site]
    subprocess.run([*pip, url, *OLDEST], check=True)
    assert (site / "coppice/py.typed").exists()

    program = """
import coppice
with coppice.Client().lease() as lease:
    print(lease.create().exec("cat", stdin="x" * 300_000).stdout.text.count("x"))
"""
    environment = os.environ | server.env | {"PYTHONPATH": str(site)}
    ran = subprocess.run(
        [sys.executable, "-S", "-c", program], env=environment, capture_output=True
    )
    assert (ran.stdout, ran.stderr) == (b"300000\n", b"")
