"""Trains a small CNN on scikit-learn's digits twice, and plots what its layers did.

One learning rate is sound; the other kills the ReLUs. Run it with `make demo`.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import layerscope

LEARNING_RATES = {"sound": 0.003, "too-high": 0.5}
BATCH = 128


def small_cnn() -> nn.Module:
    torch.manual_seed(0)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index, (inputs, outputs, stride) in enumerate([(1, 32, 1), (32, 64, 1), (64, 64, 2)], 1):
        layers[f"conv{index}"] = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        layers[f"relu{index}"] = nn.ReLU(inplace=True)
    layers.update(flatten=nn.Flatten(), head=nn.Linear(64 * 4 * 4, 10))
    return nn.Sequential(layers)


def trainer(
    model: nn.Module, rate: float, images: torch.Tensor, labels: torch.Tensor
) -> Callable[[], float]:
    optimizer = torch.optim.Adam(model.parameters(), rate)

    def step() -> float:
        batch = torch.randint(len(images), (BATCH,))
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def overhead(images: torch.Tensor, labels: torch.Tensor, pairs: int) -> tuple[float, float]:
    """A plain step's seconds, and the median share that watching adds to the step next to it."""
    plain, watched = small_cnn(), small_cnn()
    steps = [trainer(model, LEARNING_RATES["sound"], images, labels) for model in (plain, watched)]
    times = []
    with layerscope.watch(watched) as monitor:
        for _ in tqdm(range(pairs), "overhead"):
            start = time.perf_counter()
            steps[0]()
            middle = time.perf_counter()
            steps[1]()
            monitor.step()
            times.append((middle - start, time.perf_counter() - middle))
    return statistics.median(a for a, _ in times), statistics.median(b / a for a, b in times) - 1


def save_plots(history: layerscope.History, folder: Path, title: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    figures = {
        "stats": layerscope.plot_stats(history),
        "hist": layerscope.plot_hist(history),
        "gradients": layerscope.plot_hist(history, "gradient"),
        "dead": layerscope.plot_dead(history, name="relu*"),
        "overview": layerscope.plot_overview(history),
    }
    for name, figure in figures.items():
        figure.suptitle(f"{title} | {figure.get_suptitle()}")
        figure.savefig(folder / f"{name}.png", dpi=100)
        plt.close(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/demo"))
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    histories = {}
    for name, rate in LEARNING_RATES.items():
        model = small_cnn()
        step = trainer(model, rate, images, labels)
        with layerscope.watch(model, channels=True) as monitor:
            for _ in tqdm(range(options.steps), f"learning rate {rate}"):
                loss = step()
                monitor.step(loss=loss)
        history = histories[name] = monitor.history()
        last = history["relu3", "activation"][-1]
        save_plots(history, options.out / name, f"learning rate {rate}")
        zeros = f"relu3 ends {last.zeros / last.count:.0%} zeros"
        print(f"{name}: loss {loss:.3f}; {zeros}; plots in {options.out / name}")

    seconds, added = overhead(images, labels, max(options.steps // 2, 1))
    info = layerscope.info()
    print(f"kernel: {info['cpu']} on {info['cpu_threads']} threads")
    print(f"overhead: {added:+.1%} on a step of {seconds * 1e3:.1f} ms, every leaf, every step")

    sound, broken = histories.values()
    print(f"\nfindings for the broken run:\n{layerscope.diagnose(broken)}")
    labels = (
        f"learning rate {LEARNING_RATES['too-high']}",
        f"learning rate {LEARNING_RATES['sound']}",
    )
    print(
        "report:",
        layerscope.report(broken, options.out / "report.html", compare=sound, labels=labels),
    )


if __name__ == "__main__":
    main()
