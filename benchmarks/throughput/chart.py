"""The chart in docs/performance.md."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.throughput.race import Result

_OURS, _THEIRS, _LIMIT = "#2563eb", "#94a3b8", "#e2e8f0"


def draw(races: Mapping[str, Mapping[str, Result]], path: Path) -> None:
    """Draw each race against peers as bars of its medians, with their ranges."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    shown = {
        title: {name: result for name, result in results.items() if not result.missing}
        for title, results in races.items()
        if "Feedline" in results
    }
    heights = [len(results) + 1 for results in shown.values()]
    figure = Figure(figsize=(8, 0.28 * sum(heights) + 1), layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, results) in zip(panels, shown.items(), strict=True):
        found = results.values()
        colours = [
            _OURS if "Feedline" in name else _LIMIT if "Limit" in name else _THEIRS
            for name in results
        ]
        ranges = [r.rate - min(r.rates) for r in found], [max(r.rates) - r.rate for r in found]
        rates = [result.rate for result in found]
        bars = panel.barh(list(results), rates, color=colours, xerr=ranges, ecolor="#475569")
        panel.bar_label(bars, fmt="%.0f", padding=4)
        panel.set_title(title, loc="left", fontweight="bold", fontsize=10)
        panel.invert_yaxis()
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
