"""python benchmarks [SUITE ...]: run every suite, or those named, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

suites = {path.stem.removeprefix("bench_"): path for path in sorted(Path(__file__).parent.glob("bench_*.py"))}
if unknown := set(sys.argv[1:]) - set(suites):
    sys.exit(f"No suite is named {min(unknown)!r}. Choose from: {', '.join(suites)}.")
sys.exit(max(subprocess.run([sys.executable, suites[name]]).returncode != 0 for name in sys.argv[1:] or suites))
