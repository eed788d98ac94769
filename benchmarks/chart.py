"""The chart of `throughput`: a panel for each model and workload, a bar for each engine."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

type Rates = dict[str, dict[str, list[float]]]
"""Each round's tokens a second, by workload and engine."""

_OURS = {
    "vllm": "ours",
    "vllm-w8a8": "ours, int8",
    "vllm-int8": "ours, int8 weights only",
    "maxengine": "ours, MaxEngine",
}


def draw(results: dict[str, Rates], title: str, path: Path) -> None:
    columns = max(map(len, results.values()))
    figure = Figure((1.5 + 2.3 * columns, 0.5 + 1.9 * len(results)), 110, layout="constrained")
    figure.suptitle(f"Output tokens a second (median and range). {title}", fontsize=10)
    grid = figure.subplots(len(results), columns, sharey=True, squeeze=False)
    for panels, (model, rates) in zip(grid, results.items(), strict=True):
        for panel, (workload, engines) in zip(panels, rates.items(), strict=True):
            for name, values in engines.items():
                label, middle = _OURS.get(name, name), statistics.median(values)
                span = [[middle - min(values)], [max(values) - middle]]
                color = "#2166ac" if name in _OURS else "#b8b8b8"
                bar = panel.barh(label, middle, xerr=span, color=color, error_kw={"lw": 0.8})
                panel.bar_label(bar, fmt="%.1f", padding=3, fontsize=8)
            panel.set_title(f"{Path(model).name.removesuffix('-Instruct')}, {workload}", size=9)
            panel.set(xticks=[], xmargin=0.25)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    grid[0, 0].invert_yaxis()
    figure.savefig(path)
