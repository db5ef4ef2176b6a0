import numpy as np
import pytest

from orthoharm import layers


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().add_subplot()


def test_histogram_counts_each_pair_of_nonzero_filters_once(ax):
    kernel = np.array([[1, 0, -3, 0], [0, 2, 0, 0]]).reshape(1, 2, 1, 4)
    layers.plot_filter_similarity(kernel, ax=ax, bins=3, histtype="bar")
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([1 / 3, 2 / 3, 0])


def test_spectra_are_plotted_against_depth(ax):
    scaled = layers.Conv2d(3, 3, 1)
    scaled.kernel = np.diag([1.0, 2, 5])[None, None]
    model = layers.Sequential(layers.OrthogonalConv2d(2, 3, 3, stride=2, rng=0), scaled)
    layers.plot_conv_spectra(model, ax=ax)
    layers.plot_conv_spectra(scaled.kernel, size=1, relative=True, ax=ax)
    assert ax.lines[0].get_ydata() == pytest.approx([1, 2], rel=1e-5)
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(5)
    assert ax.lines[1].get_ydata() == pytest.approx([1, 0.4, 0.2])
    with pytest.raises(ValueError, match="no convolution"):
        layers.plot_conv_spectra(layers.Dense(2, 2), ax=ax)
