"""Builds the Go binary into the wheel. Run as a script, it builds the wheel of every platform."""

import argparse
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilder

# The binary is static, so it runs under any C library. The macOS release is the oldest that Go's linker allows.
PLATFORMS = {
    "linux/amd64": "manylinux_2_17_x86_64.manylinux2014_x86_64.musllinux_1_1_x86_64",
    "linux/arm64": "manylinux_2_17_aarch64.manylinux2014_aarch64.musllinux_1_1_aarch64",
    "darwin/amd64": "macosx_13_0_x86_64",
    "darwin/arm64": "macosx_13_0_arm64",
    "windows/amd64": "win_amd64",
    "windows/arm64": "win_arm64",
}
_PLATFORM_VARIABLE = "ESTUNE_WHEEL_PLATFORM"


class GoBinary(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        module = Path(self.root).resolve().parents[1]
        if not (module / "go.mod").exists():
            raise RuntimeError("estune builds from a clone of its repository: pip install ./adapters/python")
        if shutil.which("go") is None:
            raise RuntimeError("building estune's wheel needs Go 1.21 or later on the PATH")
        (release,) = re.findall(r"^go (\S+)", (module / "go.mod").read_text(encoding="utf-8"), re.MULTILINE)
        environment = {**os.environ, "GOTOOLCHAIN": f"go{release}", "CGO_ENABLED": "0"}
        tag = re.sub(r"[-.]", "_", sysconfig.get_platform())
        if platform := os.environ.get(_PLATFORM_VARIABLE):
            tag, (environment["GOOS"], environment["GOARCH"]) = PLATFORMS[platform], platform.split("/")
        name = "estune-pipe.exe" if tag.startswith("win") else "estune-pipe"
        self._scratch = tempfile.TemporaryDirectory()
        # An editable install imports from the source tree, so that is where its binary must lie.
        folder = Path(self.root, "src", "estune", "bin") if version == "editable" else Path(self._scratch.name)
        subprocess.run(
            ["go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", str(folder / name), "./cmd/estune-pipe"],
            cwd=module,
            env=environment,
            check=True,
        )
        if version != "editable":
            build_data["force_include"][str(folder / name)] = f"estune/bin/{name}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{tag}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def main() -> None:
    root = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(description="Builds estune's wheels. It needs Go and hatchling.")
    parser.add_argument("--out", type=Path, default=root / "dist", help="the folder for the wheels")
    parser.add_argument("--platform", action="append", choices=PLATFORMS, help="build only this one; may be repeated")
    arguments = parser.parse_args()
    for platform in arguments.platform or PLATFORMS:
        os.environ[_PLATFORM_VARIABLE] = platform
        print(*WheelBuilder(str(root)).build(directory=str(arguments.out.resolve())), flush=True)


if __name__ == "__main__":
    main()
