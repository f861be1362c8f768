"""Builds the Go binary into the wheel."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GoBinary(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        module = Path(self.root).resolve().parents[1]
        if not (module / "go.mod").exists():
            raise RuntimeError("estune builds from a clone of its repository: pip install ./adapters/python")
        if shutil.which("go") is None:
            raise RuntimeError("building estune's wheel needs Go 1.21 or later on the PATH")
        (release,) = re.findall(r"^go (\S+)", (module / "go.mod").read_text(encoding="utf-8"), re.MULTILINE)
        name = "estune-pipe.exe" if os.name == "nt" else "estune-pipe"
        self._scratch = tempfile.TemporaryDirectory()
        # An editable install imports from the source tree, so that is where its binary must lie.
        folder = Path(self.root, "src", "estune", "bin") if version == "editable" else Path(self._scratch.name)
        subprocess.run(
            ["go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", str(folder / name), "./cmd/estune-pipe"],
            cwd=module,
            env={**os.environ, "GOTOOLCHAIN": f"go{release}", "CGO_ENABLED": "0"},
            check=True,
        )
        if version != "editable":
            build_data["force_include"][str(folder / name)] = f"estune/bin/{name}"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
