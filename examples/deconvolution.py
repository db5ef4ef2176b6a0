"""Visualise network deconvolution, and train with it on Fashion-MNIST at learning rate 1.

It saves a photograph before and after deconvolution, the centre-surround kernels, and training
curves compared with those of plain SGD and batch norm.
"""

import argparse
import itertools
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_images

from orthoharm import autodiff, layers, models

KERNEL_SIZE = 15
CLASS_COUNT = 10
FINAL_LOSS_STEPS = 20  # the final training loss is the mean over this many steps
RATES = [10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003]
METHODS = ["plain", "batch norm", "deconvolution"]


class Run(NamedTuple):
    """A trained model, and its training loss at each step."""

    model: layers.Layer
    losses: list[float]


def compute_squared_error(outputs, labels):
    return ((outputs - np.eye(CLASS_COUNT, dtype=np.float32)[labels]) ** 2).sum(axis=1).mean() / 2


TASKS = {  # the widths of the hidden layers, and the loss
    "linear": ([], compute_squared_error),
    "logistic": ([], layers.cross_entropy),
    "three hidden layers": ([128] * 3, layers.cross_entropy),
}


def plot_photograph(output_directory):
    """Plot the centre pixel of each whitened patch, and the kernels that compute it."""
    photographs = np.stack(load_sample_images().images)[:, :426] / 255
    photographs = photographs.reshape(2, 213, 2, 320, 2, 3).mean(axis=(2, 4))
    layer = layers.Deconv2d(3, 3, KERNEL_SIZE, iterations=None, eps=1e-3, dtype=np.float64)
    layer.kernel = np.zeros_like(layer.kernel)
    layer.kernel[KERNEL_SIZE // 2, KERNEL_SIZE // 2] = np.eye(3)
    whitened = layer(photographs, training=True)[0]
    kernel = layer.fold().kernel

    figure, axes = plt.subplots(1, 2, figsize=(6.4, 2.4), layout="constrained")
    images = {"before": photographs[0], "after": np.clip(0.5 + whitened / 4, 0, 1)}
    for ax, (title, image) in zip(axes, images.items(), strict=True):
        ax.imshow(image)
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig(output_directory / "deconvolution-photograph.png")

    figure, axes = plt.subplots(1, 3, figsize=(6.4, 2.1), layout="constrained")
    limit = abs(kernel).max() / 8  # the centre saturates, so that the surround is visible
    for channel, (ax, title) in enumerate(zip(axes, ["red", "green", "blue"], strict=True)):
        heatmap = ax.imshow(kernel[:, :, channel, channel], cmap="RdBu_r", vmin=-limit, vmax=limit)
        ax.set(title=f"{title} to {title}", xticks=[], yticks=[])
    figure.colorbar(heatmap, extend="max")
    figure.savefig(output_directory / "deconvolution-kernels.png")


def build_model(method, hidden_widths, feature_count, rng):
    widths = [feature_count, *hidden_widths, CLASS_COUNT]
    steps = []
    for input_width, output_width in itertools.pairwise(widths):
        layer = layers.DeconvDense(input_width, output_width, rng=rng)
        norm = [layers.BatchNorm(input_width)] if method == "batch norm" else []
        # Folding an untrained layer gives the baselines the same initial weights.
        steps += [*norm, layer if method == "deconvolution" else layer.fold(), layers.sigmoid]
    return layers.Sequential(*steps[:-1])


def train_one_epoch(method, task, rate, x, labels, options):
    """Return the `Run` of one epoch of SGD, or None if it overflows."""
    hidden_widths, loss = TASKS[task]
    rng = np.random.default_rng(options.seed)
    model = build_model(method, hidden_widths, x.shape[1], rng)
    optimizer = autodiff.SGD(rate)
    try:
        losses = [
            models.train_step(model, optimizer, x[batch], labels[batch], loss=loss)[0]
            for batch in models.batches(len(x), options.batch_size, rng=rng)
        ]
    except FloatingPointError:
        return None
    return Run(model, losses)


def read_split(directory, split):
    """Read the flattened images, scaled to [0, 1], and the labels of "train" or "t10k"."""
    images = models.read_idx(directory / f"{split}-images-idx3-ubyte.gz")
    labels = models.read_idx(directory / f"{split}-labels-idx1-ubyte.gz")
    return images.reshape(len(images), -1) / np.float32(255), labels


def compare_methods(options, training, test):
    """Report every method at rate 1, and the baselines at their rate of lowest final loss too."""
    test_images, test_labels = test
    figure, axes = plt.subplots(1, 3, figsize=(9, 3), layout="constrained")
    print("| Model | Method | Rate | Training loss | Test accuracy |\n" + "| --- " * 5 + "|")
    for ax, task in zip(axes, TASKS, strict=True):
        for method in METHODS:
            rates = [1.0] if method == "deconvolution" else RATES
            runs = {rate: train_one_epoch(method, task, rate, *training, options) for rate in rates}
            final_losses = {
                rate: np.mean(run.losses[-FINAL_LOSS_STEPS:]) for rate, run in runs.items() if run
            }
            best_rate = min(final_losses, key=final_losses.get)
            for rate in dict.fromkeys([1.0, best_rate]):
                scores = "overflows | "
                if runs[rate]:
                    accuracy = layers.accuracy(runs[rate].model(test_images), test_labels)
                    scores = f"{final_losses[rate]:.3g} | {accuracy:.1%}"
                print(f"| {task} | {method} | {rate:g} | {scores} |", flush=True)
            ax.plot(runs[best_rate].losses, linewidth=0.8, label=f"{method}, rate {best_rate:g}")
        ax.set(title=task, xlabel="step", ylabel="training loss")
        ax.set_ylim(0, 1 if task == "linear" else 3.5)
        ax.legend(fontsize="small", loc="upper right")
    figure.savefig(options.figures / "deconvolution-training.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="Fashion-MNIST's four gzipped IDX files")
    parser.add_argument("figures", type=Path, help="the directory in which to save the figures")
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        training = read_split(options.directory, "train")
        test = read_split(options.directory, "t10k")
        options.figures.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    plot_photograph(options.figures)
    compare_methods(options, training, test)


if __name__ == "__main__":
    main()
