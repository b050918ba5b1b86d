"""Runs pages of the manual, and draws their pictures into docs/pictures.

python -m scripts.make_pictures          # all of them
python -m scripts.make_pictures gan vae  # some
"""

import contextlib
import sys
import tempfile

import jax
import matplotlib.pyplot as plt
import numpy as np

from tests.pages import ROOT, run_page

DATA, MODEL = "#b8bcc4", "#3f51b5"


def scatter(page):
    figure, axes = plt.subplots(1, 2, figsize=(6.4, 3.3), sharex=True, sharey=True)
    panels = [("Data", page.points[:1000], DATA), ("Samples", np.asarray(page.samples), MODEL)]
    for panel, (title, points, color) in zip(axes, panels, strict=True):
        panel.scatter(*points.T, s=4, color=color, linewidths=0)
        panel.set(title=title, aspect="equal")
        panel.axis("off")
    return figure


def digit_grid(page):
    figure, axes = plt.subplots(3, 10, figsize=(6.4, 2.1))
    for panel, image in zip(axes.flat, page.samples, strict=True):
        panel.imshow(image, cmap="gray_r", vmin=0, vmax=1)
        panel.axis("off")
    return figure


def solution(page):
    figure, panel = plt.subplots(figsize=(6.4, 2.6))
    panel.plot(page.inside, np.sin(np.pi * page.inside), color=DATA, linewidth=6, label="exact")
    panel.plot(page.inside, page.solution, color=MODEL, label="network")
    panel.set(xlabel="x", ylabel="u")
    panel.legend(frameon=False)
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def loss_by_rate(page):
    figure, panel = plt.subplots(figsize=(6.4, 2.8))
    panel.semilogx(page.rates, page.losses, color=DATA, label="each step")
    panel.semilogx(page.rates[2:-2], page.smoothed, color=MODEL, label="smoothed")
    panel.axvline(page.rate, color=MODEL, linestyle=":", label="suggested rate")
    panel.set(xlabel="learning rate", ylabel="loss", ylim=(0, 2 * page.losses[0]))
    panel.legend(frameon=False)
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def views(page):
    keys = jax.random.split(jax.random.key(0), 4)
    images = page.images[:5]
    columns = [images, *(page.augment(images, key) for key in keys)]
    figure, axes = plt.subplots(5, 5, figsize=(3.6, 3.6))
    for panels, column in zip(axes.T, columns, strict=True):
        for panel, image in zip(panels, column, strict=True):
            panel.imshow(image, cmap="gray_r", vmin=0, vmax=1)
            panel.axis("off")
    return figure


PICTURES = {
    "curves": ("README.md", lambda page: page.plot.figure()),
    "gan": ("docs/recipes/gan.md", scatter),
    "diffusion": ("docs/recipes/diffusion.md", scatter),
    "vae": ("docs/recipes/vae.md", digit_grid),
    "physics": ("docs/recipes/physics.md", solution),
    "rate-finder": ("docs/recipes/rate-finder.md", loss_by_rate),
    "sweep": ("docs/recipes/sweep.md", lambda page: page.figure),
    "transfer": ("docs/recipes/transfer.md", views),
}


def main():
    for name in sys.argv[1:] or PICTURES:
        path, draw = PICTURES[name]
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            figure = draw(run_page(ROOT / path))
        figure.savefig(ROOT / "docs" / "pictures" / f"{name}.png", dpi=130, bbox_inches="tight")


if __name__ == "__main__":
    main()
