"""Benchmarks. Each module runs as `python -m benchmarks.NAME` and prints Markdown tables."""

import atexit
import shutil
import tempfile
from pathlib import Path

from tests.support import environment

SCRATCH = Path(tempfile.mkdtemp(prefix="hivemem-bench-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
environment.isolate(SCRATCH)
