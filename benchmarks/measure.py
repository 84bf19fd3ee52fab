"""Timing and reporting shared by the benchmarks. Memory is read from Linux's /proc."""

import ctypes
import gc
import json
import subprocess
import sys
import time
from pathlib import Path

# A child's peak memory starts at its parent's, so a small intermediate process starts it.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ,
                       file_actions=[(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)])
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))
"""


class Timing(float):
    """Seconds, with the increase in peak resident memory in megabytes."""

    def __new__(cls, seconds, megabytes):
        timing = super().__new__(cls, seconds)
        timing.megabytes = megabytes
        return timing


def measure_best_time(action, repeat=5):
    """Return the shortest of ``repeat`` runs, with the peak memory of all runs."""
    times = []
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed but resident memory would hide the allocations.
    Path("/proc/self/clear_refs").write_text("5")
    before = _read_memory_status("VmRSS")
    for _ in range(repeat):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
        gc.collect()
    return Timing(min(times), _read_memory_status("VmHWM") - before)


def measure_time_and_memory(action):
    timing = measure_best_time(action, repeat=1)
    return float(timing), timing.megabytes


def measure_process(*arguments, repeat=3):
    """Return the shortest of ``repeat`` runs of `python arguments...`, with its total peak memory."""
    timings = []
    for _ in range(repeat):
        result = subprocess.run([sys.executable, "-c", _LAUNCHER, *arguments], capture_output=True, text=True)
        seconds, megabytes, status = result.stdout.split()
        assert status in ("0", "1") and "Error" not in result.stderr, result.stderr  # `diff` exits with 1.
        timings.append(Timing(seconds, float(megabytes)))
    return min(timings)


def run_in_fresh_process(module, *arguments):
    """Run `python -m module arguments...` and return the JSON on its last line."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def print_comparison(case, ours, peers, floor=None, unit="s"):
    """Print one line: this package's figure, each peer's with its ratio to ours, and the floor."""
    cells = [f"ours {_format_amount(ours, unit)}"]
    cells += [
        f"{name} {_format_amount(peer, unit)} ({peer / max(ours, 1e-9):,.2f}x)"
        for name, peer in peers.items()
    ]
    if floor is not None:
        cells.append(f"floor {_format_amount(float(floor), unit)}")
    print(f"{case:<52} {' | '.join(cells)}", flush=True)


def _format_amount(value, unit):
    if unit != "s":
        return f"{value:,.0f} {unit}"
    memory = f", {max(value.megabytes, 0):,.0f} MB" if isinstance(value, Timing) else ""
    return (f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms") + memory


def _read_memory_status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024
