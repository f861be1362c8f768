import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import trainer_ranks
from trainers import ROWS, assert_measured, logged

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs gloo on the loopback interface")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    children = [
        subprocess.Popen(
            [sys.executable, trainer_ranks.__file__, rank, *trainer_ranks.JOBS],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            cwd=folder,
        )
        for rank in "01"
    ]
    try:
        assert [child.wait(timeout=600) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    return folder


@pytest.mark.parametrize("job", trainer_ranks.JOBS)
def test_ranks_stay_equal_share_each_epoch_and_resume_exactly(folder, job):
    first, second = (json.loads((folder / f"{rank}.json").read_text())[job] for rank in "01")
    assert first["weights"] == second["weights"] and first["is_sharded"] == ("fsdp2" in job)
    assert job == "sampler" or first["resumed"] == second["resumed"] == first["weights"]
    assert Counter(first["rows"] + second["rows"]) == dict.fromkeys(range(ROWS), 3)
    sizes = [step["batch_size"] for step in logged(path=folder / f"{job}.jsonl")]
    assert sum(sizes) == 3 * ROWS and max(sizes) > sizes[0]
    assert_measured(folder / f"{job}.jsonl")
