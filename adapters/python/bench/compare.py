"""Runs a training script as it is and with estune added, and prints the result of each.

python compare.py --result 'accuracy: (\\S+)' --seeds 1,2,3 train.py train_tuned.py --epochs 2 --seed {seed}
"""

import argparse
import difflib
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path


def changes(plain: Path, tuned: Path) -> list[str]:
    before, after = (path.read_text(encoding="utf-8").splitlines() for path in (plain, tuned))
    return [line for line in difflib.ndiff(before, after) if line[0] in "+-"]


def run(script: Path, arguments: list[str], result: re.Pattern[str]) -> tuple[float, float]:
    """The last result that the script prints, and its seconds."""
    start = time.perf_counter()
    command = [sys.executable, str(script), *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{done.stdout[-4000:]}\n{script} ended with status {done.returncode}")
    try:
        return float(result.findall(done.stdout)[-1]), time.perf_counter() - start
    except IndexError, ValueError:
        sys.exit(f"{done.stdout[-4000:]}\n{script} printed no number that --result matches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--result", type=re.compile, required=True, help="a pattern whose one group is the result")
    parser.add_argument("--seeds", default="1", help="the values of {seed} in the arguments, with commas between")
    parser.add_argument("plain", type=Path, help="the script as it is")
    parser.add_argument("tuned", type=Path, help="its copy with estune added")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for both scripts")
    options = parser.parse_args()
    if options.result.groups != 1:
        parser.error("--result needs exactly one group in brackets")
    try:
        print(*changes(options.plain, options.tuned), sep="\n")
    except OSError as error:
        parser.error(str(error))
    print(f"{'seed':>6} {'own rate':>10} {'seconds':>10} {'estune':>10} {'seconds':>10}")
    rows = []
    for seed in options.seeds.split(","):
        arguments = [argument.replace("{seed}", seed) for argument in options.arguments]
        rows.append([x for script in (options.plain, options.tuned) for x in run(script, arguments, options.result)])
        print(f"{seed:>6}", *(f"{x:10.4g}" for x in rows[-1]), flush=True)
    print(f"{'mean':>6}", *(f"{statistics.fmean(column):10.4g}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
