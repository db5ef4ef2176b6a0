"""The reader of CIFAR's binary files."""

import tarfile

import numpy as np
import pytest

from orthoharm import models
from orthoharm.tests.support import get_data_directory


def write_records(path, *labels):
    """Write one record per label, in which a pixel is ``100 * channel + column``."""
    pixels = np.arange(3072) // 1024 * 100 + np.arange(3072) % 32
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(np.array([np.r_[label, pixels] for label in labels], np.uint8).tobytes())


def test_archives_and_directories_give_the_same_records_in_order(tmp_path):
    directory = tmp_path / "data" / "cifar-10-batches-bin"
    for name, labels in {"data_batch_10": [9], "data_batch_2": [3, 4], "test_batch": [7]}.items():
        write_records(directory / f"{name}.bin", *labels)
    (directory / "._data_batch_2.bin").write_bytes(b"macOS metadata")
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(directory, directory.name)
    for path in (directory, directory.parent, tmp_path / "cifar.tar.gz"):
        images, labels = models.read_cifar(path)
        assert (images.shape, images.dtype) == ((3, 32, 32, 3), np.uint8)
        assert labels.tolist() == [3, 4, 9]
        assert images[1, 2, 5].tolist() == [5, 105, 205]
        assert models.read_cifar(path, "test")[1].tolist() == [7]


def test_cifar_100_gives_its_fine_labels(tmp_path):
    write_records(tmp_path / "train.bin", [19, 99], [0, 4])
    assert models.read_cifar(tmp_path)[1].tolist() == [99, 4]


def test_the_published_archive():
    images, labels = models.read_cifar(
        get_data_directory("cifar10") / "cifar-10-binary-20k.tar.gz", "test"
    )
    assert labels[:6].tolist() == [3, 8, 8, 0, 6, 6]
    assert (images[0, 0, 0].tolist(), set(np.bincount(labels))) == ([158, 112, 49], {1000})


def test_errors_name_the_path_and_the_cause(tmp_path):
    def assert_rejected(path, cause):
        with pytest.raises(ValueError, match=f"cannot read CIFAR from .*{path.name}: .*{cause}"):
            models.read_cifar(path)

    assert_rejected(tmp_path, "Python version")
    write_records(tmp_path / "a" / "data_batch_1.bin", 10)
    assert_rejected(tmp_path, "label 10")
    write_records(tmp_path / "b" / "data_batch_1.bin", *range(10))
    assert_rejected(tmp_path, "several data sets")
    with tarfile.open(archive := tmp_path / "cut.tar.gz", "w:gz") as file:
        file.add(tmp_path / "b", "b")
    archive.write_bytes(archive.read_bytes()[:-120])
    assert_rejected(archive, "nor a whole tar archive")
    (tmp_path / "b" / "data_batch_1.bin").write_bytes(bytes(3000))
    assert_rejected(tmp_path / "b", "3,000 bytes")


@pytest.mark.parametrize("compression", ["", "gz", "bz2"])
def test_damage_outside_the_files_of_the_split_is_detected(compression, tmp_path):
    for name in ("data_batch_1.bin", "data_batch_2.bin"):
        write_records(tmp_path / name, 1)
    with tarfile.open(path := tmp_path / "cifar.tar", f"w:{compression}") as archive:
        archive.add(tmp_path / "data_batch_1.bin", "data_batch_1.bin")
        second_header = archive.offset
        archive.add(tmp_path / "data_batch_2.bin", "data_batch_2.bin")
    assert models.read_cifar(path)[1].tolist() == [1, 1]
    content = path.read_bytes()
    flipped = bytearray(content)
    offset = {"": second_header, "gz": -6, "bz2": -3}[compression]  # a header, or the checksum
    flipped[offset] ^= 4
    for damaged in (flipped, content[:offset]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cifar\.tar: .*nor a whole tar archive"):
            models.read_cifar(path)


def test_a_missing_archive_and_mixed_data_sets(tmp_path):
    with pytest.raises(FileNotFoundError):
        models.read_cifar(tmp_path / "absent.tar.gz")
    write_records(tmp_path / "data_batch_1.bin", 1)
    write_records(tmp_path / "train.bin", [1, 2])
    with pytest.raises(ValueError, match="several data sets"):
        models.read_cifar(tmp_path)
