"""Runs a recipe through the installed command, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple


class Finished(NamedTuple):
    report: dict[str, Any]
    seconds: float
    peak_mib: int


def prune(recipe: dict[str, Any], output: Path) -> Finished:
    recipe_file, report_file = (output.with_name(output.name + end) for end in (".yaml", ".json"))
    recipe_file.write_text(json.dumps(recipe, default=str))
    command = [Path(sys.executable).with_name("pruner"), "prune", recipe_file, "--json", "--force"]
    started = time.perf_counter()
    with report_file.open("w") as report:
        process = subprocess.Popen([*command, "--output", output], stdout=report)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{recipe_file} failed")
    seconds = time.perf_counter() - started
    return Finished(json.loads(report_file.read_text()), seconds, usage.ru_maxrss >> 10)
