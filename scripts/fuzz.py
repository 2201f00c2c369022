"""Feeds damaged files to the loaders, or spoiled arguments to the ops, for a bounded time. Needs Linux.

    python scripts/fuzz.py loaders --seconds 60
    scripts/sanitize.sh fuzz ops --seconds 60

A finding is any exception but a plain refusal, a case that runs on and on, or an allocation of gigabytes.
Each is printed with its seed; --seed N --cases 1 repeats it. The tests run the first seeds.
"""

import argparse
import faulthandler
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # a damaged name is no hub id
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

CASE_SECONDS = 5
SPARE_BYTES = 2**31


class Hang(BaseException):
    """Not an Exception, which a loader might take for a sign of a bad file."""


def loaders(folder: Path) -> Callable[[int], bool]:
    from tests.controls.fuzzing import try_damaged, write_originals

    originals = write_originals(folder)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, used + SPARE_BYTES))
    return partial(try_damaged, originals)


def ops(folder: Path) -> Callable[[int], bool]:
    from steerx.ops import backends
    from tests.ops.fuzzing import try_call

    choices = [backends.PYTORCH, *backends.CPU_BACKENDS.values()]

    def case(seed: int) -> bool:
        with backends.use_on_cpu(choices[seed % len(choices)]):
            return try_call(seed)

    return case


def run(case: Callable[[int], bool], seeds: range, seconds: float) -> int:
    def hang(*_: object) -> None:
        raise Hang

    signal.signal(signal.SIGPROF, hang)
    counts: Counter[str] = Counter()
    places, end = set(), time.process_time() + seconds
    for seed in seeds:
        if time.process_time() > end:
            break
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            counts["accepted" if case(seed) else "refused"] += 1
        except (Exception, Hang) as error:
            counts["findings"] += 1
            ours = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "/steerx/" in frame.filename
            ]
            place = (
                f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}" if ours else repr(error)
            )
            if place not in places:
                places.add(place)
                print(f"seed {seed}: {place}: {error!s:.200}", flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{counts.total()} cases from seed {seeds.start}: {dict(counts)}")
    return int("findings" in counts)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=["loaders", "ops"])
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0, help="the first case")
    parser.add_argument("--cases", type=int, default=10**9, help="the most cases")
    options = parser.parse_args()
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as folder:
        case = {"loaders": loaders, "ops": ops}[options.target](Path(folder))
        warnings.simplefilter("ignore")
        return run(case, range(options.seed, options.seed + options.cases), options.seconds)


if __name__ == "__main__":
    sys.exit(main())
