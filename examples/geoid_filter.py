"""Band-pass filter a geoid in the GTX format, and rotate Everest to the centre of the map."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.transform import Rotation

from orthoharm import sphharm

LMAX = 180
EVEREST_LATITUDE = 28.0  # degrees north
EVEREST_LONGITUDE = 87.0  # degrees east


def read_gtx(path):
    """Return the heights ``(latitude, longitude)`` in metres, and their coordinates in degrees."""
    content = path.read_bytes()
    south, west, latitude_step, longitude_step = np.frombuffer(content, ">f8", 4)
    row_count, column_count = np.frombuffer(content, ">i4", 2, offset=32)
    heights = np.frombuffer(content, ">f4", offset=40).reshape(row_count, column_count)
    latitude = south + latitude_step * np.arange(row_count)
    longitude = west + longitude_step * np.arange(column_count)
    return heights.astype(float), latitude, longitude


def apply_band_pass(coefficients, low, high):
    """Apply a difference of Gaussians, which rings less than sharp cutoffs at `low` and `high`."""
    l, _ = sphharm.degrees_and_orders(LMAX)
    return coefficients * (np.exp(-((l / high) ** 2)) - np.exp(-((l / low) ** 2)))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gtx", type=Path)
parser.add_argument("picture", help="the file to write")
options = parser.parse_args()

heights, latitude, longitude = read_gtx(options.gtx)
transform = sphharm.LatLonTransform(LMAX, latitude, longitude)
geoid = transform.analyze(heights)
filtered = apply_band_pass(geoid, low=15, high=90)

# West to the prime meridian, then south to the equator.
rotation = Rotation.from_euler("zy", [-EVEREST_LONGITUDE, EVEREST_LATITUDE], degrees=True)
rotated = sphharm.rotate(filtered, rotation)

row = abs(latitude - EVEREST_LATITUDE).argmin()
column = abs(longitude - EVEREST_LONGITUDE).argmin()
at_everest = transform.synthesize(filtered)[row, column]
at_centre = sphharm.harmonics(LMAX, [1.0, 0.0, 0.0]) @ rotated
print(f"Filtered height: {at_everest:.3f} m at Everest, {at_centre:.3f} m at the new centre")
assert np.isclose(at_centre, at_everest)

figure = plt.figure(figsize=(11, 7), layout="constrained")
maps = {"The geoid": geoid, "Degrees 15 to 90": filtered, "Centred on Everest": rotated}
for panel_number, (title, coefficients) in enumerate(maps.items(), start=1):
    ax = figure.add_subplot(2, 2, panel_number, projection="mollweide")
    sphharm.plot_map(coefficients, label="Height (m)", ax=ax).set_title(title)

ax = figure.add_subplot(2, 2, 4)
sphharm.plot_spectrum(geoid, label="The geoid", ax=ax)
sphharm.plot_spectrum(filtered, label="Filtered", ax=ax)
ax.legend()
figure.savefig(options.picture, dpi=100)
