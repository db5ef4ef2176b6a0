"""Learn the axis of a cone-shaped point cloud, from upright cones alone.

The net is equivariant, so it then finds the axis of a cone in any orientation.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from orthoharm import autodiff, layers, models, sphharm

LMAX = 3
EPOCHS = 10
BATCH_SIZE = 32


def sample_upright_cones(count, rng, point_count=100):
    """Draw noisy cones of various widths, ``(count, point_count, 3)``, with tips towards +z."""
    depth = np.sqrt(rng.random((count, point_count)))
    radius = depth * rng.uniform(0.3, 0.8, (count, 1))
    angle = rng.uniform(0, 2 * np.pi, (count, point_count))
    clouds = np.stack([radius * np.cos(angle), radius * np.sin(angle), -depth], axis=-1)
    return clouds + rng.normal(scale=0.02, size=clouds.shape)


class Shells(layers.Layer):
    """Expands a cloud about its centre in harmonics, with a channel for each learnt shell."""

    def __init__(self, count):
        self.radii = np.linspace(0.1, 0.8, count)
        self.sharpness = np.full(count, 5.0)

    def __call__(self, clouds, *, training=None):
        offsets = clouds - clouds.mean(axis=-2, keepdims=True)
        distances = np.linalg.norm(offsets, axis=-1, keepdims=True)
        weights = np.exp(-((self.sharpness * (distances - self.radii)) ** 2))
        sums = np.swapaxes(weights, -1, -2) @ sphharm.harmonics(LMAX, offsets)
        return sphharm.to_fragments(sums / clouds.shape[-2], channels=True)


def extract_direction(fragments):
    """Return the first channel of degree 1 as a unit vector."""
    vectors = sphharm.to_vectors(fragments[1][..., 0, :])
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


rng = np.random.default_rng(0)
tau = [4] * (LMAX + 1)
net = layers.Sequential(
    Shells(tau[0]),
    layers.CGLayer(tau, tau, rng=rng),
    layers.DegreeNorm(tau),
    layers.CGLayer(tau, [1, 1], rng=rng),
    extract_direction,
)

clouds = sample_upright_cones(1024, rng)
up = np.array([0.0, 0.0, 1.0])
layers.assert_equivariant(net.steps[0], clouds[:3], points=True)
target_axes = np.tile(up, (len(clouds), 1))
optimizer = autodiff.Adam(autodiff.CosineSchedule(0.02, EPOCHS * len(clouds) // BATCH_SIZE))
for epoch in range(1, EPOCHS + 1):
    for batch in models.batches(len(clouds), BATCH_SIZE, rng=rng):
        loss, _ = models.train_step(
            net, optimizer, clouds[batch], target_axes[batch], loss=layers.mean_squared_error
        )
    print(f"Epoch {epoch:2}: last batch's loss {loss:.4f}")

rotations = Rotation.random(200, rng=rng)
rotated_clouds = sample_upright_cones(len(rotations), rng) @ rotations.inv().as_matrix()
error = np.degrees(np.arccos(np.vecdot(net(rotated_clouds), rotations.apply(up)))).mean()
print(f"On new cones in random orientations, the axis is off by {error:.1f} degrees on average.")
assert error < 10
