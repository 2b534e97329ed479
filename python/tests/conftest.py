"""The tests use the installed package, and the fixtures of the checkout."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "datasets" / "fixtures"
CPU_AND_GPU = Path(__file__).with_name("cpu_and_gpu.toml")
# Two stages of two replicas of two tensor-parallel ranks, with four micro-batches.
PARALLEL: dict[str, Any] = {"train": True, "cluster": "8xh100-sxm", "seq": 512, "global_batch": 8, "tp": 2, "pp": 2}
SEARCH: dict[str, Any] = {"train": True, "seq": 512, "global_batch": 8, "pp": 1, "cp": 1, "recompute": "none"}
LOAD: dict[str, Any] = {"prompt": 64, "output": 8, "rate": 5}
MARKUP = "<img src=x onerror=console.error(1)></script><!--&amp;'"

# A shell's background job starts with Ctrl-C ignored, and then Python sets no handler.
signal.signal(signal.SIGINT, signal.default_int_handler)


def command(*args: object) -> subprocess.CompletedProcess[str]:
    """Runs the `dryfit` that the wheel installed."""
    program = Path(sys.executable).with_name("dryfit")
    return subprocess.run([program, *map(str, args)], capture_output=True, encoding="utf-8", check=False)


def command_json(*args: object) -> Any:
    return json.loads(command(*args, "--json").stdout)


def graph_with_markup(folder: Path) -> Path:
    path = folder / "named.pbtxt"
    path.write_text((FIXTURES / "diamond.pbtxt").read_text().replace('"left"', f'"{MARKUP}"'))
    return path
