"""Draws the races: a row for each model, by steps and by seconds."""

import numpy as np
from matplotlib.figure import Figure

COLORS = {"AdamW": "tab:gray", "Muon": "tab:orange", "auto_singd": "tab:blue"}


def plot_races(races, path):
    """Shows each optimizer on the schedule that it was tuned on, with the range of its seeds."""
    figure = Figure(figsize=(10, 3.4 * len(races)), layout="constrained")
    rows = figure.subplots(len(races), 2, sharey="row", squeeze=False)
    for row, (workload, runs) in zip(rows, races, strict=True):
        tuned = {name: next(runs[key] for key in runs if key[0] == name) for name in COLORS}
        for axes, along in zip(row, ("step", "seconds"), strict=True):
            _draw(axes, tuned, along, workload.metric)
            axes.set(title=workload.name, xlabel="steps" if along == "step" else "seconds")
        row[0].set_ylabel(f"validation {workload.metric}")
    rows[0, 0].legend()
    figure.savefig(path, dpi=110)


def _draw(axes, tuned, along, metric):
    finals = []
    for name, runs in tuned.items():
        n_points = min(len(run.curve) for run in runs)
        x, y = (
            np.array([[getattr(point, field) for point in run.curve[:n_points]] for run in runs])
            for field in (along, metric)
        )
        axes.plot(np.median(x, 0), y.mean(0), color=COLORS[name], label=name)
        axes.fill_between(np.median(x, 0), y.min(0), y.max(0), color=COLORS[name], alpha=0.2, lw=0)
        finals.append(y.mean(0)[-1])
    axes.axhline(finals[0], color="black", linestyle=":", label="AdamW's final score")
    # The end of each run is what the race is about, so the steep start is left out.
    low, high = np.nanmin(finals), np.nanmax(finals)
    axes.set_ylim((low - 0.06, high + 0.01) if metric == "accuracy" else (low - 0.05, high + 0.6))
    axes.set_xlim(left=0)
