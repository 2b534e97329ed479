"""Refits every built-in value to the published runs, and rewrites the figures that come of it.

    python python/tools/refit.py target/release/dryfit FOLDER

FOLDER has months.csv and models/. It writes datasets/evidence/, the tables of docs/accuracy.md and their plot. Build
again afterwards, since the binary holds a copy of the evidence.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import tempfile
import tomllib
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import Any

import published_runs

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
EVIDENCE = ROOT / "datasets/evidence"
MANUAL = ROOT / "docs/accuracy.md"
PLOT = ROOT / "docs/images/accuracy.svg"
PANELS = {
    "Training: a step": ("training", "step"),
    "Generation: a batch": ("generation", "step"),
    "Serving: time per token": ("serving", "per token"),
    "Serving: first token": ("serving", "first token"),
}
SIDE, MARGIN = 260, 50


def percent(share: float) -> str:
    return f"{100 * share:.0f}"


def table(header: str, rows: list[list[str]], texts: int) -> str:
    """The first `texts` columns are aligned left."""
    titles = header.split(", ")
    rule = ["---"] * texts + ["--:"] * (len(titles) - texts)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [titles, rule, *rows])


def is_inside(point: Json) -> bool:
    return bool(point["low"] <= point["measured"] <= point["high"])


def overall_table(points: list[Json], verdicts: Json) -> str:
    groups = defaultdict(list)
    for point in points:
        groups[point["workload"], point["quantity"]].append(point)
    rows = []
    for (workload, quantity), group in sorted(groups.items()):
        errors = sorted(abs(point["predicted"] / point["measured"] - 1) for point in group)
        width = statistics.median(math.sqrt(point["high"] / point["low"]) - 1 for point in group)
        shares = [
            statistics.median(errors),
            errors[len(errors) * 9 // 10],
            statistics.mean(map(is_inside, group)),
            width,
        ]
        counts = [len({point["source"] for point in group}), len(group)]
        rows.append([f"{workload}, {quantity}", *map(str, counts), *map(percent, shares)])
    wrong = "Of {runs} training runs that are known to have fitted or failed, {wrong} get the wrong verdict."
    sure = "{sure} verdicts are no close call, and {sure_and_wrong} of those are wrong."
    header = "Figure, Sources, Runs, Median, p90, Inside, Half-width"
    return table(header, rows, 1) + f"\n{wrong}\n{sure}\n".format(**verdicts)


def score_table(title: str, scores: list[Json]) -> str:
    def row(score: Json) -> list[str]:
        errors = score["errors"]
        figures = [percent(errors["median_error"]), percent(errors["p90_error"]), f"{round(100 * errors['bias']):+}"]
        kind = f"{score['workload']}, {score['quantity']}"
        return [kind, score["name"], str(errors["rows"]), *figures, percent(score["inside"])]

    return table(f"Figure, {title}, Runs, Median, p90, Bias, Inside", list(map(row, scores)), 2)


def value_table() -> str:
    rows = []
    for name, fitted in tomllib.loads((EVIDENCE / "values.toml").read_text()).items():
        unit = {"number": "", "us": " us", "%": "%"}[fitted["unit"]]
        span = "{:g} to {:g}".format(*fitted["range"])
        rows.append([f"`{name}`", fitted["meaning"], f"{fitted['value']:g}{unit}", span, str(len(fitted["sources"]))])
    return table("Name, Meaning, Value, Range, Sources", rows, 2)


def panel(title: str, points: list[Json], left: int, top: int) -> str:
    logs = [math.log10(point[key]) for point in points for key in ("measured", "predicted")]
    least, most = math.floor(min(logs)), math.ceil(max(logs))

    def place(power: float) -> float:
        return round((power - least) / (most - least) * SIDE, 1)

    parts = [f'<text y="-8" font-weight="bold">{escape(title)}</text>']
    for power in range(least, most + 1):
        at, label = place(power), f"{10.0**power:g}"
        parts.append(f'<path d="M{at} 0V{SIDE}M0 {SIDE - at}H{SIDE}" stroke="#e4e4e4"/>')
        parts.append(f'<text x="{at}" y="{SIDE + 14}" text-anchor="middle">{label}</text>')
        parts.append(f'<text x="-5" y="{SIDE - at + 4}" text-anchor="end">{label}</text>')
    parts.append(f'<path d="M0 {SIDE}L{SIDE} 0" stroke="#888"/>')
    for inside, colour in ((True, "#2a6fb0"), (False, "#d9531e")):
        spots = ([place(math.log10(point[key])) for key in ("measured", "predicted")] for point in points)
        own = (spot for spot, point in zip(spots, points, strict=True) if is_inside(point) == inside)
        dots = "".join(f"M{x} {SIDE - y:.1f}h0" for x, y in own)
        parts.append(f'<path d="{dots}" stroke="{colour}" stroke-width="4" stroke-linecap="round" opacity=".7"/>')
    return f'<g transform="translate({left} {top})">{"".join(parts)}</g>\n'


def plot(points: list[Json]) -> str:
    size, panels = 2 * (SIDE + MARGIN) + 20, []
    for index, (title, kind) in enumerate(PANELS.items()):
        own = [point for point in points if (point["workload"], point["quantity"]) == kind]
        panels.append(panel(title, own, MARGIN + index % 2 * (SIDE + MARGIN), 30 + index // 2 * (SIDE + MARGIN)))
    caption = "Predicted seconds (up) against measured (across). Orange runs lie outside their interval."
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size} {size + 10}" font-family="sans-serif" '
        f'font-size="11">\n<rect width="100%" height="100%" fill="#fff"/>\n{"".join(panels)}'
        f'<text x="{MARGIN}" y="{size}">{caption}</text>\n</svg>\n'
    )


def replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


def write_figures(found: Json) -> None:
    sections = {
        "overall": overall_table(found["points"], found["verdicts"]),
        "sources": score_table("Source", found["sources"]),
        "devices": score_table("Device", [own for own in found["devices"] if own["quantity"] in ("step", "per token")]),
        "values": value_table(),
    }
    marked = re.compile(r"(<!-- refit: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    replace(MANUAL, marked.sub(lambda part: part[1] + sections[part[2]] + part[3], MANUAL.read_text()))
    replace(PLOT, plot(found["points"]))
    print(sections["overall"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dryfit")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--most", type=int, default=30, help="runs of each table, source, stack and device")
    parser.add_argument("--rounds", default="2", help="as for `dryfit refit`")
    parser.add_argument("--keep", type=Path, help="also save the JSON of `dryfit refit` there")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = Path(scratch, "runs.csv")
        published_runs.write(published_runs.sample(arguments.folder, arguments.most), runs)
        command = [arguments.dryfit, "refit", runs, "--rounds", arguments.rounds, "--into", EVIDENCE, "--json"]
        output = subprocess.check_output(command, text=True)
    if arguments.keep:
        replace(arguments.keep, output)
    write_figures(json.loads(output))


if __name__ == "__main__":
    main()
