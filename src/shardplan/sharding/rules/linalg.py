"""Matrix factorisations and Fourier transforms, split over the dims that they leave alone."""

from shardplan.ir.graph import Op
from shardplan.sharding.registry import register
from shardplan.sharding.rule import Rule, replicated, rule
from shardplan.sharding.rules.terms import along, along_last, batched, skipped_when_empty

_TRANSFORMS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")


@register("linalg_cholesky", "linalg_cholesky_ex", "linalg_det", "linalg_slogdet", "logdet")
@register("det", "linalg_eigh")
@register("linalg_inv", "linalg_inv_ex", "inverse", "linalg_matrix_exp", "matrix_exp")
@register("linalg_matrix_power", "matrix_power", "linalg_eigvalsh", "linalg_svdvals", "linalg_qr")
def of_each_matrix(op: Op) -> Rule:
    leading = op.inputs[0].shape[:-2]
    # With mode="r", QR returns an empty Q that has no batch dims.
    if any(output.shape[: len(leading)] != leading for output in op.outputs):
        return replicated(op)
    return batched(op, len(leading))


@register("linalg_solve_triangular", "cholesky_solve")
def of_each_pair_of_matrices(op: Op) -> Rule:
    return along_last(op, 2)


@register("linalg_solve")
def solve(op: Op) -> Rule:
    """A right-hand side of lower rank may be a batch of vectors, to judge by its sizes."""
    return along_last(op, 2) if len(op.shape("A")) <= len(op.shape("B")) else replicated(op)


@register(*(f"fft_{name}{dims}" for name in _TRANSFORMS for dims in ("", "2", "n")))
@register("fft_fftshift", "fft_ifftshift")
def fourier(op: Op) -> Rule:
    if op.args["dim"] is None:
        return skipped_when_empty(op, along_last(op, len(op.args.get("s") or op.shape("self"))))
    return skipped_when_empty(op, along(op, op.args["dim"]))


@register("stft")
def short_time_fourier(op: Op) -> Rule:
    spectra = " _" * (len(op.outputs[0].shape) - len(op.shape("self")) + 1)
    return skipped_when_empty(op, rule(op, f"... _, _ -> ... {spectra}"))
