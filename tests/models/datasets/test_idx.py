"""The reader of IDX files."""

import gzip
import struct

import numpy as np
import pytest

from orthoharm.models import read_idx
from orthoharm.tests.support import assert_close, get_data_directory

VALID_IDX = struct.pack(">HBBII6h", 0, 0x0B, 2, 2, 3, 1, -2, 3, 4, 5, 300)


@pytest.mark.parametrize("name", ["x", "x.gz"])
@pytest.mark.parametrize("content", [VALID_IDX, gzip.compress(VALID_IDX)], ids=["plain", "gzipped"])
def test_content_decides_how_a_file_is_read(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    array = read_idx(tmp_path / name)
    assert_close(array, np.array([[1, -2, 3], [4, 5, 300]], np.int16))
    assert array.flags.writeable


@pytest.mark.parametrize("content", [VALID_IDX, gzip.compress(VALID_IDX)], ids=["plain", "gzipped"])
def test_every_truncation_is_reported(content, tmp_path):
    for length in range(len(content)):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"cut: it is truncated"):
            read_idx(tmp_path / "cut")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_IDX + b"\0", "more bytes"),
        (b"<!DOCTYPE html>", "not in IDX format"),
        (gzip.compress(VALID_IDX)[:-8] + bytes(8), "damaged"),
        (struct.pack(">HBB3I", 0, 8, 3, *[2**31] * 3), "GB"),
    ],
    ids=["too long", "other format", "checksum", "huge shape"],
)
def test_other_malformed_files_are_reported(content, message, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_idx(tmp_path / "bad")


def test_the_published_mnist_files():
    images = read_idx(get_data_directory("mnist") / "t10k-images-idx3-ubyte.gz")
    labels = read_idx(get_data_directory("mnist") / "t10k-labels-idx1-ubyte.gz")
    assert (images.shape, images.dtype) == ((10_000, 28, 28), np.uint8)
    assert labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert images.mean() / 255 == pytest.approx(0.1325, abs=1e-4)
