"""Fits the constants of other vendors' devices that no single reading gives, to whole training runs.

    fit_vendors.py MEASUREMENTS    rewrites the lines of datasets/published.toml that end in `# fitted`

MEASUREMENTS is a folder with finetuning.csv, pretraining.csv and configs/, or has one named `models`.
"""

import argparse
import csv
import json
import math
import re
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

Row = dict[str, str]

ROOT = Path(__file__).resolve().parents[2]
PUBLISHED = ROOT / "datasets/published.toml"
TABLES = ("finetuning", "pretraining")
COLUMNS = {
    "--seq": "seq_len",
    "--global-batch": "global_batch",
    "--batch": "micro_batch",
    "--zero": "zero",
    "--recompute": "recompute",
    "--precision": "precision",
    "--attention": "attention",
    "--lora": "lora_rank",
}
HALVINGS = 7


@dataclass(frozen=True)
class Unknown:
    """A constant that speeds a run up, and its plausible range."""

    device: str
    key: str
    low: float
    high: float


# In order: each is fitted with those before it in place.
UNKNOWNS = (
    Unknown("gaudi2", "memory_fraction", 0.2, 0.9),
    Unknown("gaudi3", "memory_fraction", 0.2, 0.9),
    Unknown("mi300x", "attention_gradient_factor", 0.4, 0.85),
    Unknown("mi300x", "attention_fraction", 0.3, 0.75),
)


class Runs:
    def __init__(self, binary: Path, folder: Path, scratch: Path) -> None:
        self.binary, self.folder, self.device_file = binary, folder, scratch / "device.toml"
        self.rows: list[Row] = []
        for table in TABLES:
            with (folder / f"{table}.csv").open(newline="") as file:
                self.rows += (row for row in csv.DictReader(file) if row["step_seconds"])

    def ratio(self, row: Row) -> float:
        """The predicted step over the measured one."""
        flags = [word for flag, column in COLUMNS.items() if row[column] for word in (flag, row[column])]
        command = [str(self.binary), "run", str(self.folder / "configs" / row["model"]), "--train", "--json", *flags]
        runtime = "compiled" if row["compiled"] == "true" else "eager"
        command += ["--runtime", runtime, "--cluster", f"{row['gpus']}x{self.device_file}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode > 1:
            raise SystemExit(done.stderr)
        return float(json.loads(done.stdout)["step_seconds"]) / float(row["step_seconds"])

    def median_ratio(self, unknown: Unknown, constants: dict[str, float]) -> float:
        lines = [f"{key} = {value}" for key, value in constants.items()]
        self.device_file.write_text("\n".join(["[[device]]", f'base = "{unknown.device}"', "[device.fitted]", *lines]))
        return statistics.median(self.ratio(row) for row in self.rows if row["device"] == unknown.device)

    def fit(self, unknown: Unknown, constants: dict[str, float]) -> float:
        low, high = unknown.low, unknown.high
        for _ in range(HALVINGS):
            middle = math.sqrt(low * high)
            if self.median_ratio(unknown, constants | {unknown.key: middle}) > 1:
                low = middle
            else:
                high = middle
        return round(math.sqrt(low * high), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("--bin", type=Path, default=ROOT / "target/release/dryfit")
    options = parser.parse_args()
    nested = options.measurements / "models"
    text = PUBLISHED.read_text()
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(options.bin, nested if nested.is_dir() else options.measurements, Path(scratch))
        for device in dict.fromkeys(unknown.device for unknown in UNKNOWNS):
            unknowns = [unknown for unknown in UNKNOWNS if unknown.device == device]
            constants = {unknown.key: unknown.high for unknown in unknowns}
            for unknown in unknowns:
                constants[unknown.key] = value = runs.fit(unknown, constants)
                line = rf'(name = "{device}"\n(?:.+\n)*?{unknown.key} = )\S+( # fitted)'
                text = re.sub(line, rf"\g<1>{value}\2", text)
                print(f"{device} {unknown.key} = {value}: median ratio {runs.median_ratio(unknown, constants):.2f}")
    PUBLISHED.write_text(text)


if __name__ == "__main__":
    main()
