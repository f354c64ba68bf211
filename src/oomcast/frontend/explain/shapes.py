"""Works out which tensor a failed request was for, from the size after "Tried to allocate"."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from oomcast.common.catalog.models import MODELS
from oomcast.common.messages.text import Text, text
from oomcast.frontend.explain.model import Dimensions
from oomcast.frontend.explain.parse.failures import MIB, SMALL, LoggedFailure

SEGMENT = 2 * MIB  # a large request is rounded up to a multiple of this
STANDARD_SEGMENT = 20 * MIB  # up to here, the printed size is a segment's and not the request's
WIDTHS = ((4, "fp32"), (2, "16-bit"))  # bytes in an element, and their name
COMMON_VOCABULARIES = {
    32000: "Llama 2, Mistral",
    128256: "Llama 3",
    151936: "Qwen",
    152064: "Qwen",
    256000: "Gemma",
}
# Image encoders whose attention is large enough to matter: heads, and patches of one image.
ENCODERS = {"EVA2-CLIP-E, 1120 px": (16, 6401), "SAM ViT-H": (16, 4096)}
_PAIRED = ("dpo", "rm", "orpo", "simpo", "cpo", "ipo")  # a chosen and a rejected row for each


class Shape(NamedTuple):
    """A tensor that has the size of the failed request."""

    kind: Literal["logits", "attention", "activations", "weights"]
    text: Text
    exact: bool  # it needs no free length, or its length is one that the log gives
    length: int = 0


def decode(logged: LoggedFailure) -> list[Shape]:
    """List the tensors of the requested size, the likeliest first.

    Nearly any size fits some sequence length, so few of these count as evidence.
    """
    requested, rounding = logged.size("requested"), logged.message.rounding
    if requested <= STANDARD_SEGMENT or logged.message.backend == "cpu":
        return []
    most = (requested + rounding) // SEGMENT * SEGMENT
    least = -((rounding - requested) // SEGMENT) * SEGMENT - SEGMENT + 1
    if logged.message.backend == "mps" or most < least:  # printed as it was asked for
        least, most = requested - rounding, requested + rounding
    sizes = range(least, most + 1)
    framed = logged.tensor[0]
    weighty = logged.phase[0] in ("setup", "optimizer", "checkpoint")
    if weighty or logged.marked("gathering") or logged.marked("piling"):
        found = [*_weights(logged.model, sizes), *_shard(logged)][:2]
        if not found and framed == "logits":
            return list(_logits(logged, sizes))[:1]
        return found
    shapes = [*_attention(logged, sizes), *_logits(logged, sizes), *_activations(logged, sizes)]
    if requested.bit_count() == 1 and not (_batch(logged) or framed):
        shapes = []  # a power of two, which any number of shapes have
    if logged.model.hidden:
        shapes += _weights(logged.model, sizes)
    shapes.sort(key=lambda shape: (shape.kind != framed, not shape.exact))
    return _likeliest(logged, shapes)


def _likeliest(logged: LoggedFailure, shapes: list[Shape]) -> list[Shape]:
    large = logged.share > SMALL
    framed = [shape for shape in shapes if shape.kind == logged.tensor[0] and large]
    if likely := framed or [shape for shape in shapes if shape.exact]:
        allowed = [s for s in likely if s.length <= (logged.job.max_length or s.length)] or likely
        return allowed[:1] if allowed[0].exact else allowed[:2]
    firsts = {shape.kind: shape for shape in reversed(shapes) if shape.kind != "activations"}
    return list(firsts.values())[::-1] if large else []


def _batch(logged: LoggedFailure) -> int | None:
    """Return the rows in a micro-batch, if the log gives the batch size."""
    batch = (
        logged.job.number("eval_batch_size")
        if logged.phase[0] == "evaluation"
        else logged.job.batch
    )
    return batch and batch * (2 if logged.job.word("objective") in _PAIRED else 1)


def _length(logged: LoggedFailure, lengths: range, unit: int) -> tuple[int, bool]:
    """Pick one of the lengths that fit, and say whether that is more than chance.

    It is more if it is the configured length, or a round one among very few.
    """
    configured = logged.job.max_length or 0
    for length in (configured, configured - 1):
        if length in lengths:
            return length, True
    rounded = lengths[-1] // unit * unit
    if rounded in lengths and len(lengths) <= unit / 32:
        return rounded, True
    middle = lengths[len(lengths) // 2]
    padded = round(middle / 8) * 8  # most collators pad to a multiple of 8
    return padded if padded in lengths else middle, False


def _too_long(logged: LoggedFailure, length: int) -> bool:
    """Whether a length is too far above the configured one to be believed.

    Images and templates add tokens after a row is cut, but seldom several times as many.
    """
    return length > 4 * (logged.job.max_length or 2**17)


def _rows(
    logged: LoggedFailure, sizes: range, width: int, each: int
) -> tuple[str, int, bool] | None:
    """Fit a [batch, length, width] tensor of `each` bytes an element to the requested size.

    Returns its shape in words, its length, and whether that length is more than chance.
    """
    batch = _batch(logged)
    row = (batch or 1) * width * each
    lengths = range(-(-sizes.start // row), (sizes.stop - 1) // row + 1)
    if not lengths:
        return None
    length, exact = _length(logged, lengths, 512 if batch else 1024)
    if batch and _too_long(logged, length):
        return None
    return (f"{batch} x {length} x {width}" if batch else f"{length} x {width}"), length, exact


def _logits(logged: LoggedFailure, sizes: range) -> Iterator[Shape]:
    known = logged.model.vocabulary
    for each, dtype in WIDTHS:
        for vocabulary in [known] if known else COMMON_VOCABULARIES:
            if not (found := _rows(logged, sizes, vocabulary, each)):
                continue
            shape, length, exact = found
            name = "logits" if _batch(logged) else "logits_tokens"
            words = text(f"shapes.{name}", shape=shape, dtype=dtype, length=length)
            if not known:
                words = text("shapes.if_model", shape=words, model=COMMON_VOCABULARIES[vocabulary])
            if known or (exact and each == 4):
                yield Shape("logits", words, exact, length if _batch(logged) else 0)


def _attention(logged: LoggedFailure, sizes: range) -> Iterator[Shape]:
    batch, heads = _batch(logged), logged.model.heads
    for each, dtype in WIDTHS:
        for encoder, (count, patches) in ENCODERS.items():
            if (batch or 1) * count * patches**2 * each in sizes and logged.size("requested") % (
                256 * MIB
            ):
                shape = f"{count} x {patches} x {patches}"
                words = text("shapes.encoder", shape=shape, dtype=dtype, encoder=encoder)
                yield Shape("attention", words, True)
        cell = (batch or 1) * (heads or 1) * each
        lengths = range(
            math.isqrt((sizes.start - 1) // cell) + 1, math.isqrt(sizes[-1] // cell) + 1
        )
        if not (heads and lengths):
            continue
        length, exact = _length(logged, lengths, 512)
        if not _too_long(logged, length):
            shape = f"{batch or 1} x {heads} x {length} x {length}"
            words = text("shapes.attention", shape=shape, dtype=dtype, length=length)
            yield Shape("attention", words, exact, length if batch else 0)


def _activations(logged: LoggedFailure, sizes: range) -> Iterator[Shape]:
    for name, width in (("mlp", logged.model.intermediate), ("hidden", logged.model.hidden)):
        for each, dtype in reversed(WIDTHS):
            found = _rows(logged, sizes, width, each) if width and _batch(logged) else None
            if found:
                words = text(f"shapes.{name}", shape=found[0], dtype=dtype)
                yield Shape(
                    "activations", words, found[2] and bool(logged.job.max_length), found[1]
                )


def _weights(named: Dimensions, sizes: range) -> Iterator[Shape]:
    others = (Dimensions(m.short_name, 0, m.vocabulary, m.hidden, m.intermediate) for m in MODELS)
    for model in [named] if named.hidden else others:
        matrices = {
            "mlp_weight": model.intermediate,
            "embedding": model.vocabulary,
            "projection": model.hidden,
        }
        for name, rows in matrices.items():
            for each, dtype in reversed(WIDTHS):
                if rows * model.hidden * each in sizes:
                    words = text(f"shapes.{name}", shape=f"{rows} x {model.hidden}", dtype=dtype)
                    if model is not named:
                        words = text("shapes.if_model", shape=words, model=model.name)
                    yield Shape("weights", words, True)


def _shard(logged: LoggedFailure) -> Iterator[Shape]:
    """Yield the flat fp32 tensor in which ZeRO and FSDP keep a rank's share of the parameters."""
    whole, ranks = 4 * logged.model.parameters, logged.job.ranks or logged.job.visible
    if whole and ranks and abs(whole / ranks / logged.size("requested") - 1) < 0.1:
        yield Shape("weights", text("shapes.shard", ranks=ranks), False)


def weight_sized(logged: LoggedFailure) -> bool:
    """Whether the request is exactly one MLP matrix of a known model, and no power of two."""
    requested = logged.size("requested")
    sizes = {model.hidden * model.intermediate * each for model in MODELS for each, _ in WIDTHS}
    rounded = {-(-size // SEGMENT) * SEGMENT for size in sizes if size > 3 * STANDARD_SEGMENT}
    return requested in rounded and requested.bit_count() > 1
