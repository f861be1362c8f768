import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = "import sys\nloss = 2 * int(sys.argv[2])\nprint('loss: 99')\nprint('loss:', loss)\n"


def compare(folder, added, result=r"loss: (\S+)"):
    (folder / "plain.py").write_text(SCRIPT)
    (folder / "tuned.py").write_text(SCRIPT.replace("print", f"{added}\nprint", 1))
    command = [sys.executable, Path(__file__).parents[1] / "bench/compare.py", "--result", result, "--seeds", "1,4"]
    arguments = ["plain.py", "tuned.py", "--seed", "{seed}"]
    return subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True)


def test_it_shows_the_change_and_each_seeds_last_result(tmp_path):
    change, _, *rows = compare(tmp_path, "loss /= 4").stdout.splitlines()
    assert change == "+ loss /= 4"
    results = [(seed, float(own), float(tuned)) for seed, own, _, tuned, _ in map(str.split, rows)]
    assert results == [("1", 2, 0.5), ("4", 8, 2), ("mean", 5, 1.25)]


@pytest.mark.parametrize(
    ("added", "result", "message"),
    [
        ("1 / 0", r"loss: (\S+)", "ZeroDivisionError"),
        ("", r"accuracy: (\S+)", "printed no number"),
        ("", "loss", "one group"),
    ],
)
def test_it_says_what_went_wrong(tmp_path, added, result, message):
    done = compare(tmp_path, added, result)
    assert done.returncode and message in done.stderr
