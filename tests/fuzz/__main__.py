"""Run the readers on mutated input, with limits on memory and time. Use an empty working directory.

    python -m tests.fuzz configs=100000 records=2000:3000

Each number is a seed, so `records=17:18` repeats one case. Prints the outcomes and each distinct failure.
"""

import json
import logging
import random
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

from lightning_cfg import LightningCfgError
from tests.fuzz.targets import TARGETS

MEMORY_LIMIT_BYTES = 2 << 30  # A document may allocate half of this.
CPU_TIMEOUT_SECONDS = 10


class CpuTimeout(BaseException):
    pass


def raise_timeout(*_):
    raise CpuTimeout


def is_out_of_memory(error):
    """Return whether the memory limit caused ``error``, rather than a check in the reader."""
    return isinstance(error.__cause__, MemoryError) or "can't allocate memory" in str(error)


def run_target(name, seeds):
    outcomes, failures = Counter(), {}
    for seed in seeds:
        for call in TARGETS[name](random.Random(seed)):
            signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
            try:
                call()
                outcomes["accepted"] += 1
            except (Exception, CpuTimeout) as error:
                if isinstance(error, LightningCfgError) and not is_out_of_memory(error):
                    outcomes["rejected"] += 1
                    continue
                frames = traceback.extract_tb(error.__traceback__)
                last_frame = [
                    frame for frame in frames if "lightning_cfg" in frame.filename or frame is frames[1]
                ][-1]
                location = f"{type(error).__name__} at {last_frame.filename}:{last_frame.lineno}"
                failures.setdefault(location, f"{name}={seed}:{seed + 1} {str(error)[:120]}")
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    return {**outcomes, "failures": failures}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, raise_timeout)
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(
        resource.RLIMIT_AS, (mapped_bytes + MEMORY_LIMIT_BYTES, mapped_bytes + MEMORY_LIMIT_BYTES)
    )
    seeds = {name: range(*map(int, span.split(":"))) for name, span in (a.split("=") for a in sys.argv[1:])}
    print(json.dumps({name: run_target(name, seeds[name]) for name in seeds}, indent=1))
