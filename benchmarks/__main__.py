"""Every benchmark, or those named: python -m benchmarks [config graph load ...]"""

import subprocess
import sys
from pathlib import Path

areas = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
if unknown := set(sys.argv[1:]) - set(areas):
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from {', '.join(areas)}.")
for area in sys.argv[1:] or areas:
    print(f"\n# {area}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.bench_{area}"], check=True)
