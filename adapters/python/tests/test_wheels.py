import os
import platform
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "hatch_build.py"
USE = """
import estune
with estune.Pipe("--lr=0.25", "--mode=monitor") as pipe:
    print(estune.__file__, pipe.ask({"loss": 1, "batch_size": 2, "grad_norm_sq": 1})["step_size"])
"""


def test_this_platforms_wheel_installs_and_runs_without_go(tmp_path):
    machine = "arm64" if platform.machine().lower() in ("arm64", "aarch64") else "amd64"
    native = f"{platform.system().lower()}/{machine}"
    if native not in runpy.run_path(str(SCRIPT))["PLATFORMS"]:
        pytest.skip("no wheel is built for this platform")
    subprocess.run([sys.executable, SCRIPT, "--platform", native, "--out", tmp_path], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-index", "--target", site, wheel], check=True)
    bare = os.environ | {"PATH": "", "PYTHONPATH": str(site), "ESTUNE_BINARY": ""}
    printed = subprocess.run([sys.executable, "-c", USE], env=bare, check=True, capture_output=True, text=True).stdout
    assert printed == f"{site / 'estune' / '__init__.py'} 0.25\n"
