"""Plot a global field in the GTX format, such as the EGM96 geoid, and its power spectrum."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from orthoharm import sphharm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gtx", type=Path)
parser.add_argument("picture", help="the file to write")
options = parser.parse_args()

# A GTX file has a big-endian header of four float64 and two int32 values, then float32 heights.
content = options.gtx.read_bytes()
south, west, latitude_step, longitude_step = np.frombuffer(content, ">f8", 4)
row_count, column_count = np.frombuffer(content, ">i4", 2, offset=32)
heights = np.frombuffer(content, ">f4", offset=40).reshape(row_count, column_count)
latitude = south + latitude_step * np.arange(row_count)
longitude = west + longitude_step * np.arange(column_count)
coefficients = sphharm.LatLonTransform(None, latitude, longitude).analyze(heights)

figure = plt.figure(figsize=(10, 3.6), layout="constrained")
sphharm.plot_map(
    coefficients, label="Height (m)", ax=figure.add_subplot(121, projection="mollweide")
)
sphharm.plot_spectrum(coefficients, ax=figure.add_subplot(122))
figure.savefig(options.picture, dpi=80)
