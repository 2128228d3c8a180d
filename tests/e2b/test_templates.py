"""Template builds and tags, and the answers that Harbor's E2B environment acts on."""

import uuid

import httpx
import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file
from support import api, sh

SIZE = {"cpu_count": 1, "memory_mb": 512}


@pytest.fixture
def name():
    name = f"test-{uuid.uuid4().hex}"
    yield name
    api("DELETE", f"/templates/{name}")


def test_a_template_builds_with_every_kind_of_step_and_rebuilds_from_the_cache(
    create, name, tmp_path
):
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/deep/a.txt").write_text("a")
    (tmp_path / "src/link").symlink_to("deep/a.txt")
    (tmp_path / "tool.sh").write_text("echo tool")
    template = (
        Template(file_context_path=tmp_path)
        .from_template("base")
        .set_envs({"PATH": "/opt/bin:$PATH", "PLAIN": r"$(id) \n"})
        .copy("*.sh", "/opt/bin/tool", user="root", mode=0o755)
        .set_user("newcomer")
        .set_workdir("/app")
        .copy("src", "lib")
        .run_cmd("tool && tr '\\0' '\\n' < /proc/$$/environ > environment")
        .set_start_cmd("touch up; sleep 9999", wait_for_file("/app/up"))
    )
    logs = []
    built = Template.build(
        template, name, tags=["default", "v1"], on_build_logs=logs.append, **SIZE
    )
    assert "tool" in [entry.message for entry in logs]

    sandbox = create(f"{name}:{built.build_id}")
    assert sh(sandbox, "whoami; pwd; stat -c %U lib/deep ~; cat lib/link").split() == [
        *["newcomer", "/app", "newcomer", "newcomer", "a"]
    ]
    assert sh(sandbox, "pgrep -c sleep") == "1\n"
    environment = sandbox.files.read("/app/environment")
    assert "PLAIN=$(id) \\n\n" in environment and "PATH=/opt/bin:/usr/local" in environment
    assert "COPPICE_SANDBOX_ID" not in environment

    logs.clear()
    again = Template.build(template, name, on_build_logs=logs.append, **SIZE)
    assert f"Nothing changed since build {built.build_id}" in [entry.message for entry in logs]
    assert Template.assign_tags(f"{name}:v1", ["stable"]).build_id == built.build_id
    Template.remove_tags(name, "v1")
    tags = {tag.tag: tag.build_id for tag in Template.get_tags(name)}
    assert tags == {"default": again.build_id, "stable": built.build_id}
    assert str(Template.get_info(name).default_build.build_id) == again.build_id
    builds = Template.list_builds(name).next_items()
    assert [str(build.build_id) for build in builds] == [again.build_id, built.build_id]
    assert name in [listed.template_id for listed in Template.list().next_items()]
    assert Template.exists(f"{name}:stable") and not Template.exists(f"{name}:v1")
    assert Template.delete(name) and not Template.exists(name)


def test_a_failing_step_is_named_and_leaves_no_template(name):
    template = Template().from_template("base").set_envs({"A": "b"}).run_cmd("echo why; exit 7")
    with pytest.raises(BuildException, match=r"step 2 .* code 7\nwhy"):
        Template.build(template, name, **SIZE)
    assert not Template.exists(name)
    assert Template.get_tags(name) == []


def test_an_unfinished_build_shows_its_tag_refuses_a_twin_and_starts_no_sandbox(name):
    template = Template().from_template("base").run_cmd("sleep 9999")
    build = Template.build_in_background(template, f"{name}:r5", **SIZE)
    assert [(tag.tag, tag.build_id) for tag in Template.get_tags(name)] == [("r5", build.build_id)]
    assert api("GET", f"/templates/aliases/{name}").json()["templateID"] == build.template_id
    with pytest.raises(BuildException, match=r"^409:"):
        Template.build_in_background(template, f"{name}:r5", **SIZE)
    with pytest.raises(SandboxException, match="does not exist") as refusal:
        Sandbox.create(f"{name}:{build.build_id}")
    assert refusal.value.status_code == 404
    assert api("GET", "/templates/never-built/tags").status_code == 404


def test_an_upload_url_serves_one_tenant_and_one_hash(name):
    key = uuid.uuid4().hex
    offer = api("GET", f"/templates/{name}/files/{key}").json()
    assert not offer["present"]
    for old, new in [(key, "other"), ("tenant=", "tenant=x"), ("expires=", "expires=1")]:
        assert httpx.put(offer["url"].replace(old, new), content=b"tar").status_code == 403
    assert httpx.put(offer["url"], content=b"tar").status_code == 200
    assert api("GET", f"/templates/{name}/files/{key}").json()["present"]


def test_what_a_build_cannot_do_is_refused_by_name(name):
    aws = Template().from_aws_registry("127.0.0.1:1/image", "id", "secret", "region")
    for _ in range(2):
        with pytest.raises(BuildException, match="`aws`"):
            Template.build(aws, name)
    for tag in [":x", "x:"]:
        assert (
            api("POST", "/templates/tags", json={"target": name, "tags": [tag]}).status_code == 400
        )
