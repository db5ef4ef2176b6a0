"""Detection of truncation in a text mesh that parses, but whose last line has no newline.

Complete files may also lack that newline, so the checks use the connectivity of the faces.
"""

import numpy as np


def check_last_face(
    face: np.ndarray, groups: list[np.ndarray], vertex_count: int, first_index: int = 0
) -> None:
    """Raise ValueError if the last index of `face`, which ends its file, may have lost digits.

    Truncation is assumed if a longer valid index starts with the same digits, and an edge at that
    corner belongs to no other face in `groups`. Indices start at 0 in `face` and `groups`, and at
    `first_index` in the file.
    """
    if len(face) < 3 or not 0 < 10 * (face[-1] + first_index) < vertex_count + first_index:
        return
    incident = [group[(group == face[-1]).any(axis=1)] for group in groups]
    corners = np.concatenate(incident, axis=None)
    if min(np.count_nonzero(corners == neighbor) for neighbor in (face[0], face[-2])) < 2:
        raise _make_error(f"its last index, {int(face[-1]) + first_index}, fits no other face")


def check_obj_end(words: list[str], groups: list[np.ndarray], vertex_count: int) -> None:
    """Raise ValueError if an OBJ file, which declares no counts, seems to end early at `words`."""
    if words[0] == "f" and len(words) < 4:
        raise _make_error(f"its last face has {len(words) - 1} corners")
    unused = np.setdiff1d(np.arange(vertex_count), np.concatenate(groups, axis=None))
    if unused.size and (words[0].startswith("v") or _has_boundary(groups)):
        raise _make_error(f"{unused.size:,} of its vertices are in no face")


def _has_boundary(groups: list[np.ndarray]) -> bool:
    """Whether some edge belongs to one face only."""
    edges = [np.stack([x, np.roll(x, 1, axis=1)], axis=-1).reshape(-1, 2) for x in groups]
    _, face_counts = np.unique(np.sort(np.vstack(edges)), axis=0, return_counts=True)
    return bool((face_counts == 1).any())


def _make_error(cause: str) -> ValueError:
    return ValueError(f"it seems truncated: {cause}; if it is complete, add a newline at its end")
