import contextlib
import uuid

import pytest
from e2b import Sandbox, SandboxQuery

LIFETIME = 1800


@contextlib.contextmanager
def sandboxes():
    """A `Sandbox.create` whose sandboxes, and their forks, are killed afterwards."""
    mark = {"test": uuid.uuid4().hex}

    def create(template=None, *, metadata=None, timeout=LIFETIME, **options):
        return Sandbox.create(
            template, metadata=mark | (metadata or {}), timeout=timeout, **options
        )

    try:
        yield create
    finally:
        for made in Sandbox.list(query=SandboxQuery(metadata=mark)).next_items():
            Sandbox.kill(made.sandbox_id)


@pytest.fixture
def create():
    with sandboxes() as create:
        yield create


@pytest.fixture(scope="module")
def sandbox():
    """One for all of a module's tests that leave it running."""
    with sandboxes() as create:
        yield create(envs={"FROM_CREATE": "yes"})


@pytest.fixture
def directory(sandbox):
    path = f"/home/user/{uuid.uuid4().hex}"
    sandbox.files.make_dir(path)
    return path
