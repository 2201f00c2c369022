"""Time steerx.calibrate, with its defaults, for FUDGE with a text classifier.

python -m benchmarks.calibration
"""

import time

import steerx
from benchmarks.experiments.common import SST2, arguments, load_model
from benchmarks.experiments.data import openings


def main():
    model, tokenizer = load_model(arguments(__doc__).parse_args())
    fudge, start = steerx.FUDGE(model, tokenizer, SST2), time.perf_counter()
    beta = steerx.calibrate(model, tokenizer, fudge, openings("tune", 32))
    print(f"beta {beta:.3g} in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
