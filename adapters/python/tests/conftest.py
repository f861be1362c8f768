import os
import subprocess
from pathlib import Path

import pytest
import torch
from support import Wire

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def binary(tmp_path_factory):
    """The Go side, built from this checkout unless ESTUNE_BINARY names it."""
    if "ESTUNE_BINARY" not in os.environ:
        path = tmp_path_factory.mktemp("bin") / "estune-pipe.exe"
        subprocess.run(["go", "build", "-o", path, "./cmd/estune-pipe"], cwd=Path(__file__).parents[3], check=True)
        os.environ["ESTUNE_BINARY"] = str(path)
    source = str(Path(__file__).parents[1] / "src")
    os.environ["PYTHONPATH"] = os.pathsep.join([source, *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ["ESTUNE_BINARY"]


@pytest.fixture(autouse=True)
def double_precision():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def wire():
    with Wire() as wire:
        yield wire
