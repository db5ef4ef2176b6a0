"""Plot a digit on the sphere and the outputs of two layers for it, upright and rotated."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.transform import Rotation
from sklearn.datasets import load_digits

from orthoharm import layers, sphharm

LMAX = 12

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path, help="where to write the two figures")
output_directory = parser.parse_args().output_directory

digit = sphharm.project_images(load_digits().images[3] / 16, LMAX, extent=1.2)
rotations = Rotation.from_euler("zyz", [[90, 90, 0], [140, 70, 70]], degrees=True)
signals = sphharm.rotate(digit, rotations)
fragments = sphharm.to_fragments(signals)

cg_layer = layers.CGLayer([1] * (LMAX + 1), [1] * (LMAX + 1), normalize=False, rng=0)
channels = sphharm.from_fragments(cg_layer(fragments))

so3 = sphharm.SO3Transform(LMAX, shape=(60, 120, 36))
blocks = sphharm.fragments_to_blocks(layers.S2Convolution(1, 1, LMAX, rng=0)(fragments))
responses = so3.synthesize(blocks).max(axis=-1)
grid = sphharm.SphereTransform(LMAX, shape=so3.shape[:2])

for name, title, outputs, transform in (
    ("cg-layer", "A channel of CGLayer", channels, None),
    ("spherical-cnn", "S2Convolution, best orientation", responses, grid),
):
    figure_options = {
        "figsize": (8, 5),
        "layout": "constrained",
        "subplot_kw": {"projection": "mollweide"},
    }
    figure, axes = plt.subplots(2, 2, **figure_options)
    for (left, right), signal, output in zip(axes, signals, np.squeeze(outputs), strict=True):
        sphharm.plot_map(signal, ax=left)
        sphharm.plot_map(output, transform, ax=right)
    axes[0, 0].set_title("Input")
    axes[0, 1].set_title(title)
    figure.savefig(output_directory / f"{name}.png", dpi=70)
