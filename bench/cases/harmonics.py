"""Harmonics, rotations, tables, and operations on coefficients."""

from functools import partial

import ducc0
import healpy
import numpy as np
import sphericart
import torch
import wigners
from e3nn import o3
from scipy.spatial.transform import Rotation
from torch.nn.functional import normalize

from cases import register_case, register_plain_case
from orthoharm import backend, sphharm

BATCHES = 1, 37, 10_000


@register_case(
    sphharm.harmonics, lmax=(1, 2, 3, 19), count=(30, 300_000), exponents={"lmax": 2, "count": 1}
)
def build_harmonics(job, lmax=6, count=30_000, dtype=np.float32, basis="real"):
    vectors = job.draw_normal(count, 3)
    peer = sphericart.SphericalHarmonics(lmax)
    job.add_orthoharm(partial(sphharm.harmonics, lmax, basis=basis), vectors)

    def run_forward():
        return peer.compute(np.ascontiguousarray(vectors))

    def compute_vjp():
        jacobian = peer.compute_with_gradients(np.ascontiguousarray(vectors))[1]
        return np.einsum("nki,ni->nk", jacobian, job.cotangents[0])

    if basis == "real":
        job.add_peer("sphericart", run_forward, both=compute_vjp)


@register_case(sphharm.rotate, lmax=(2, 10, 127, 511), batch=(37, 1000), exponents={"lmax": 3})
def build_rotate(job, lmax=32, batch=1, dtype=np.float64, basis="real"):
    rotation = Rotation.random(rng=0)
    x = job.draw_signal(batch, (lmax + 1) ** 2)
    job.add_orthoharm(lambda x: sphharm.rotate(x, rotation, basis), x)
    alm = sphharm.to_healpy(np.concatenate([x.real, x.imag]) if basis == "complex" else x)
    for thread_count in {1, backend.thread_count()}:
        rotate_alm = partial(ducc0.sht.rotate_alm, alm, lmax, 0.3, 0.4, 0.5, nthreads=thread_count)
        job.add_peer(f"ducc0: {thread_count}", rotate_alm, rotate_alm)


@register_case(sphharm.rotate_fragments, batch=(1, 37, 1000), tau=(3, 50), exponents={"batch": 1})
def build_rotate_fragments(job, lmax=5, batch=100, tau=8, dtype=np.float32, basis="real"):
    """Each example has its own rotation."""
    rotations = Rotation.random(batch, rng=0)
    x = job.draw_fragments(batch, [tau] * (lmax + 1))
    job.add_orthoharm(lambda x: sphharm.rotate_fragments(x, rotations, basis), x)
    angles = torch.tensor(rotations.as_euler("YXY").T.astype(dtype))

    def run_e3nn(parts):
        return [x @ o3.wigner_D(l, *angles).to(x.dtype).mT for l, x in enumerate(parts)]

    job.add_torch(run_e3nn, "e3nn", check=False)  # its axes are permuted


@register_case(sphharm.wigner_D, l=(1, 15), batch=BATCHES, exponents={"l": 3}, strided=False)
def build_wigner_D(job, l=4, batch=1000, dtype=np.float64, basis="real"):
    matrices = Rotation.random(batch, rng=0).as_matrix().astype(dtype)
    job.add_orthoharm(partial(sphharm.wigner_D, l, basis=basis), matrices)
    if basis == "real":
        job.add_torch(lambda r: o3.wigner_D(l, *o3.matrix_to_angles(r)), "e3nn", check=False)


@register_case(sphharm.wigner_d, l=(1, 63), batch=(1, 37, 1000), exponents={"l": 3})
def build_wigner_d(job, l=16, batch=100, dtype=np.float64):
    job.add_orthoharm(
        partial(sphharm.wigner_d, l), job.draw_normal(batch), flops=2 * batch * (2 * l + 1) ** 3
    )


# `_order` selects the six arguments from (l, 2, -1, 1, -1).
for _function, _peer, _order in (
    (sphharm.clebsch_gordan, wigners.clebsch_gordan, (0, 1, 0, 2, 0, 3)),
    (sphharm.wigner_3j, wigners.wigner_3j, (0, 0, 0, 1, 2, 4)),
):

    @register_plain_case(_function, l=(2, 100), exponents={"l": 1})
    def build_symbol(job, l=10, function=_function, peer=_peer, order=_order):
        """A symbol that the peer has not cached."""
        args = [(l, 2, -1, 1, -1)[i] for i in order]
        np.testing.assert_allclose(function(*args), peer(*args))
        job.add_orthoharm(partial(function, *args))
        job.add_peer("wigners", lambda: (wigners.clear_wigner_3j_cache(), peer(*args)))


@register_plain_case(sphharm.clebsch_gordan_matrix, l=(2, 100), exponents={"l": 2})
def build_matrix(job, l=20):
    job.add_orthoharm(lambda _: sphharm.clebsch_gordan_matrix(l, l, 0), None)


@register_plain_case(sphharm.clebsch_gordan_table, sphharm.wigner_3j_table, l=(1, 11))
def build_table(job, l=4, basis="real"):
    """Both libraries have the table cached."""
    job.add_orthoharm(lambda: sphharm.wigner_3j_table(l, l, l, basis))
    job.add_peer("e3nn", lambda: o3.wigner_3j(l, l, l))


@register_case(sphharm.power_spectrum, lmax=(3, 101), batch=BATCHES, exponents={"batch": 1})
def build_power_spectrum(job, lmax=16, batch=1000, dtype=np.float32, basis="real"):
    x = job.draw_signal(batch, (lmax + 1) ** 2)
    degrees = sphharm.degrees_and_orders(lmax)[0]
    job.add_orthoharm(sphharm.power_spectrum, x)
    degree_indicator = torch.tensor(np.eye(lmax + 1, dtype=dtype)[degrees])
    job.add_torch(lambda x: (x * x.conj()).real @ degree_indicator)
    if batch == 1:
        job.add_peer("healpy", partial(healpy.alm2cl, sphharm.to_healpy(x[0].astype(float))))


for _convert, _invert in (
    (sphharm.to_complex_basis, sphharm.to_real_basis),
    (sphharm.to_fragments, sphharm.from_fragments),
    (sphharm.to_healpy, sphharm.from_healpy),
    (sphharm.to_shtools, sphharm.from_shtools),
    (sphharm.to_e3nn, sphharm.from_e3nn),
):

    @register_case(_convert, _invert, name=f"{_convert.__name__} and back", batch=(1, 10_000))
    def build_conversion(
        job, lmax=16, batch=1000, dtype=np.float32, convert=_convert, invert=_invert
    ):
        job.add_orthoharm(lambda x: invert(convert(x)), job.draw_normal(batch, (lmax + 1) ** 2))
        job.nbytes *= 2


@register_case(
    sphharm.from_vectors, sphharm.to_vectors, name="from_vectors and back", count=(1, 300_000)
)
def build_vectors(job, count=10_000, dtype=np.float32):
    job.add_orthoharm(
        lambda x: sphharm.to_vectors(sphharm.from_vectors(x)), job.draw_normal(count, 3)
    )
    job.add_torch(lambda x: x.roll(-1, -1).roll(1, -1))


@register_case(sphharm.rotation_matrix, batch=(1, 100_000), exponents={"batch": 1})
def build_rotation_matrix(job, batch=1000, dtype=np.float64):
    quaternions = job.draw_normal(batch, 4)
    job.add_orthoharm(sphharm.rotation_matrix, quaternions)
    job.add_peer("SciPy", lambda: Rotation.from_quat(quaternions).as_matrix())
    job.add_torch(lambda q: o3.quaternion_to_matrix(normalize(q.roll(1, -1))), "e3nn")


@register_plain_case(sphharm.degrees_and_orders, lmax=(3, 1000))
def build_degrees_and_orders(job, lmax=32):
    """Orthoharm caches them. healpy does not, but lists only the non-negative orders."""
    job.add_orthoharm(partial(sphharm.degrees_and_orders, lmax))
    job.add_peer("healpy", partial(healpy.Alm.getlm, lmax))


@register_case(sphharm.correlate_s2, batch=(1, 1000), lmax=(21,), exponents={"lmax": 3})
def build_correlate_s2(job, lmax=10, batch=100, dtype=np.float32, basis="real"):
    size = (lmax + 1) ** 2
    job.add_orthoharm(sphharm.correlate_s2, job.draw_signal(batch, size), job.draw_signal(size))


@register_case(sphharm.correlate_so3, batch=(1, 1000), lmax=(21,), exponents={"lmax": 4})
def build_correlate_so3(job, lmax=10, batch=100, dtype=np.float32, basis="real"):
    sizes = range(1, 2 * lmax + 2, 2)
    blocks = [job.draw_signal(batch, n, n) for n in sizes], [job.draw_signal(n, n) for n in sizes]
    job.add_orthoharm(sphharm.correlate_so3, *blocks)
    job.add_torch(lambda f, k: [a @ (b.mH / len(b)) for a, b in zip(f, k, strict=True)])


@register_case(
    sphharm.lift, sphharm.blocks_to_fragments, sphharm.fragments_to_blocks, batch=(1, 1000)
)
def build_lift(job, lmax=10, batch=100, dtype=np.float32):
    def apply_round_trip(x):
        return sphharm.fragments_to_blocks(sphharm.blocks_to_fragments(sphharm.lift(x)))

    job.add_orthoharm(apply_round_trip, job.draw_normal(batch, (lmax + 1) ** 2))


@register_plain_case(sphharm.align, lmax=(3, 21), exponents={"lmax": 4})
def build_align(job, lmax=10, dtype=np.float64):
    x = job.draw_normal((lmax + 1) ** 2)
    y = sphharm.rotate(x, Rotation.random(rng=0))
    job.add_orthoharm(
        lambda x, y: sphharm.align(x, y).as_matrix(), x, y, flops=16 * (lmax + 1) ** 4
    )


@register_case(
    sphharm.multipoles, count=(30, 100_000), lmax=(1, 19), exponents={"lmax": 2, "count": 1}
)
def build_multipoles(job, lmax=6, count=10_000, dtype=np.float32, basis="real"):
    job.add_orthoharm(partial(sphharm.multipoles, lmax, basis=basis), job.draw_normal(count, 3))


@register_case(sphharm.project_images, batch=(1, 37, 10_000), lmax=(31,), exponents={"batch": 1})
def build_project_images(job, lmax=10, batch=1000, dtype=np.float32, basis="real"):
    images = job.draw_normal(batch, 28, 28)
    flops = 2 * batch * 28**2 * (lmax + 1) ** 2
    job.add_orthoharm(lambda x: sphharm.project_images(x, lmax, basis=basis), images, flops=flops)
