"""Adds the generated modules to the wheel: `coppice.v1` and `coppice._blocking`."""

import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Generate(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("part of coppice is generated, so install it without --editable")
        root = Path(self.root)
        # An sdist carries its own copy.
        protos = root / "proto" if (root / "proto").is_dir() else root.parents[1] / "proto"
        self.out = Path(tempfile.mkdtemp())
        runpy.run_path(str(root / "codegen/messages.py"))["generate"](protos, self.out)
        blocking = runpy.run_path(str(root / "codegen/blocking.py"))["generate"]
        (self.out / "coppice/_blocking.py").write_text(blocking(root / "src/coppice"), "utf-8")
        for path in (self.out / "coppice").rglob("*.py*"):
            build_data["force_include"][str(path)] = path.relative_to(self.out).as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.out)
