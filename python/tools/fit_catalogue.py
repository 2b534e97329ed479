"""Fits the catalogue's GPUs with `dryfit calibrate`, and measures how well that works.

    fit_catalogue.py MEASUREMENTS              writes datasets/fitted.toml; build again to embed it
    fit_catalogue.py MEASUREMENTS --accuracy   prints the kernel table of docs/accuracy.md, from that new build

MEASUREMENTS is a folder with the five tables of docs/calibration.md, each with `device`, `seconds` and `source`.
"""

import argparse
import csv
import io
import statistics
import subprocess
import tempfile
import tomllib
import zlib
from collections import defaultdict
from pathlib import Path

Row = dict[str, str]
Tables = dict[str, list[Row]]

ROOT = Path(__file__).resolve().parents[2]
TABLES = ("matmul", "conv", "attention", "memory_bound", "collectives")
# The one source that times eager calls from the host.
EAGER_SOURCE = "neusight"
# For each GPU and direction.
NETWORKS = {"aws-p4de": "6.25GB/s", "aws-p5": "50GB/s", "gcp-a3-mega": "25GB/s"}
# Measured on one server with very slow PCIe, which says nothing about the card.
ODD_LINKS = ("l40s",)
HEADER = """\
# The constants of the measured devices. Written by python/tools/fit_catalogue.py with `dryfit calibrate`; do not edit.
# docs/calibration.md explains each key, and docs/accuracy.md credits the measurements.
format = 1
"""


def is_usable(table: str, row: Row) -> bool:
    """Leaves out convolutions with a large fixed cost that nobody can explain, and networks that are unknown or odd."""
    if table == "conv":
        return row["source"] != EAGER_SOURCE
    if table == "collectives":
        return row["device"] not in ODD_LINKS and (row["nodes"] == "1" or row["source"] in NETWORKS)
    return True


def read_devices(folder: Path) -> dict[str, Tables]:
    devices: dict[str, Tables] = defaultdict(lambda: defaultdict(list))
    for table in TABLES:
        with (folder / f"{table}.csv").open(newline="") as file:
            for row in csv.DictReader(file):
                if is_usable(table, row):
                    runtime = "eager" if row["source"] == EAGER_SOURCE else "compiled"
                    timing = {"runtime": runtime, "network": NETWORKS.get(row["source"], "")}
                    devices[row["device"]][table].append(row | timing)
    return dict(sorted(devices.items()))


def half(tables: Tables, which: int) -> Tables:
    """Splits by shape, so that a shape which two sources timed is on one side only."""

    def side(row: Row) -> int:
        sizes = [cell for column, cell in row.items() if cell.isdigit() or column == "op"]
        return zlib.crc32(",".join(sizes).encode()) >> 7 & 1

    return {table: [row for row in rows if side(row) == which] for table, rows in tables.items()}


class Dryfit:
    def __init__(self, binary: Path, scratch: Path) -> None:
        self.binary, self.scratch = binary, scratch

    def run(self, *args: object) -> str:
        done = subprocess.run([self.binary, *map(str, args)], capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr)
        return done.stdout

    def write(self, table: str, rows: list[Row]) -> Path:
        path = self.scratch / f"{table}.csv"
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        return path

    def calibrate(self, device: str, tables: Tables) -> Path:
        output = self.scratch / "device.toml"
        paths = [self.write(table, rows) for table, rows in tables.items()]
        self.run("calibrate", *paths, "--cluster", device, "--fresh", "--force", "-o", output)
        return output

    def errors(self, table: str, rows: list[Row], *flags: object) -> list[float]:
        priced = csv.DictReader(io.StringIO(self.run("kernels", self.write(table, rows), *flags)))
        return [abs(float(row["predicted_seconds"]) / float(row["seconds"]) - 1) for row in priced]


def fitted_file(dryfit: Dryfit, devices: dict[str, Tables]) -> str:
    text = HEADER
    for name, tables in devices.items():
        (device,) = tomllib.loads(dryfit.calibrate(name, tables).read_text())["device"]
        spreads = ", ".join(f'{kind} = "{share}"' for kind, share in device["spread"].items())
        text += f'\n[[device]]\nname = "{name}"\nspread = {{ {spreads} }}\n[device.fitted]\n'
        text += "".join(f"{key} = {value}\n" for key, value in device["fitted"].items())
    return text


def kind_of(table: str, row: Row) -> str:
    if table == "collectives":
        return "collectives, " + ("one node" if row["nodes"] == "1" else "two nodes")
    return f"attention, {row['phase']}" if table == "attention" else table.replace("_", "-")


def accuracy_table(dryfit: Dryfit, devices: dict[str, Tables]) -> str:
    errors: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, tables in devices.items():
        columns: dict[str, tuple[object, ...]] = {
            "Roofline": ("--estimator", "roofline"),
            "Rows left out": ("--cluster", dryfit.calibrate(name, half(tables, 0))),
            "Devices left out": ("--uncalibrated",),
        }
        for table, rows in half(tables, 1).items():
            for title, flags in columns.items():
                for row, error in zip(rows, dryfit.errors(table, rows, *flags), strict=True):
                    errors[kind_of(table, row)][title].append(100 * error)

    def cell(found: list[float]) -> str:
        return f"{statistics.median(found):.1f} / {sorted(found)[len(found) * 9 // 10]:.0f}"

    lines = [["Kernels", "Rows", *columns], ["---"] + ["---:"] * (len(columns) + 1)]
    for kind, found in sorted(errors.items()):
        lines.append([kind, f"{len(found['Roofline']):,}", *map(cell, found.values())])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("--accuracy", action="store_true", help="print the table of errors, and write nothing")
    parser.add_argument("--bin", type=Path, default=ROOT / "target/release/dryfit")
    options = parser.parse_args()
    nested = options.measurements / "kernels"
    devices = read_devices(nested if nested.is_dir() else options.measurements)
    with tempfile.TemporaryDirectory() as scratch:
        dryfit = Dryfit(options.bin, Path(scratch))
        if options.accuracy:
            print(accuracy_table(dryfit, devices))
        else:
            (ROOT / "datasets/fitted.toml").write_text(fitted_file(dryfit, devices))


if __name__ == "__main__":
    main()
