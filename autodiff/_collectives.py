"""The differentiable sum over MPI ranks, for statistics of a batch that they share."""

from orthoharm.autodiff._tape import Primitive, primitive
from orthoharm.backend import Array
from orthoharm.backend.mpi import all_reduce, is_distributed

_all_reduce: Primitive[Array] = primitive(all_reduce)
_all_reduce.define_adjoints(lambda g, out, x: _all_reduce(g))


def sum_over_ranks(x: Array) -> Array:
    """Sum `x` over the MPI ranks that share the current batch.

    Parameters
    ----------
    x
        An array or a number, with the same shape on every rank.

    Returns
    -------
    array
        The sum, with the shape of `x`. If no batch is shared, `x` itself.

    Notes
    -----
    Ranks share a batch inside ``models.fit(..., comm=)``. All of them must make the same calls in
    the same order. The gradients of the ranks add up to the gradient of the sum of their losses.
    """
    return _all_reduce(x) if is_distributed() else x
