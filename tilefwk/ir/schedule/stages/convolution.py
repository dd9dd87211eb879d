"""A convolution: a matmul of patches by filters, whose patches exist only on their way from L1 to the cube."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import field
from itertools import product

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.access import Access, listed
from tilefwk.ir.schedule.stages.base import Stage, wrong_ranks
from tilefwk.symbolic import Expr, maximum
from tilefwk.target import Core


@frozen
class Slide:
    """How a window of `size` taps moves along one axis of an image, which has zeros `before` and `after` it.

    Its taps are every `tap_step`th of the filter's from `first_tap`, and its results lie every `out_step` elements
    from `first_out`.
    """

    length: Expr
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    first_tap: int = 0
    tap_step: int = 1
    first_out: int = 0
    out_step: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def stops(self) -> Expr:
        return maximum(0, (self.before + self.length + self.after - self.reach) // self.stride + 1)

    def phases(self) -> list[Slide]:
        """Its transpose, as ordinary slides. Each makes the results that have one remainder by the stride.

        With 3 taps at stride 2, y[2i] = x[i - 1] w[2] + x[i] w[0], and y[2i + 1] = x[i] w[1]. A remainder that no tap
        reaches has no phase.
        """
        common, found = math.gcd(self.stride, self.dilation), []
        dilation, tap_step = self.dilation // common, -self.stride // common
        for remainder in range(self.stride):
            shifts = {tap: tap * self.dilation - self.before - remainder for tap in range(self.size)}
            if taps := [tap for tap, shift in shifts.items() if shift % self.stride == 0]:
                before = shifts[taps[-1]] // self.stride
                more_stops = -((self.before + self.after + remainder - self.reach) // self.stride) - 1
                after = more_stops + (len(taps) - 1) * dilation - before
                places = taps[-1], tap_step, remainder, self.stride
                found.append(Slide(self.length, len(taps), 1, dilation, before, after, *places))
        return found


Slides = tuple[Slide, ...]  # Along depth, height and width.


@frozen
class ConvolutionStage(Stage):
    """`out[n, g, *at, o] = bias[g, o] + sum(image[n, g, *(at + tap), c] * filters[g, *tap, c, o])`, over 3 axes.

    Channels are contiguous in all four. If it is transposed, it leaves alone the results that no phase makes.
    """

    batch: Expr
    groups: Expr
    inputs: Expr  # Channels, in each group.
    outputs: Expr
    slides: Slides
    transposed: bool
    image: Access
    filters: Access
    bias: Access | None
    out: Access
    # How far apart the strips of input channels are. A strip is a block wide, and zeros fill them to a whole fractal.
    filter_strip: Expr
    strip: Expr = 0  # The image's, if it is in strips too.
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    kind = "convolution"
    core = Core.CUBE

    @property
    def phases(self) -> list[Slides]:
        return list(product(*(slide.phases() for slide in self.slides))) if self.transposed else [self.slides]

    def is_in_order(self, slid: tuple[bool, ...]) -> bool:
        """Whether the filters' rows lie in the order of K, if img2col slides along those axes."""
        sliding = zip(self.slides[1:], slid[1:], strict=True)
        return not self.transposed and all(slides or slide.size == 1 for slide, slides in sliding)

    @property
    def reads(self) -> list[Access]:
        return [self.image, self.filters, *([self.bias] if self.bias else [])]

    @property
    def writes(self) -> list[Access]:
        return [self.out]

    def listing(self) -> Iterator[str]:
        extents = listed((self.batch, self.groups, *(each.length for each in self.slides), self.inputs, self.outputs))
        settings = ", ".join(
            f"{name} [{listed(getattr(slide, name) for slide in self.slides)}]"
            for name in ("size", "stride", "dilation", "before", "after")
        )
        image = f"{self.image}" + (f" in strips of {self.strip}" if self.strip != 0 else "")
        terms = f"{image} * {self.filters}" + (f" + {self.bias}" if self.bias else "")
        yield f"convolution [{extents}]{' transposed' * self.transposed}, {settings}: {self.out} = {terms}"

    def problems(self) -> Iterator[str]:
        yield from wrong_ranks((self.image, self.filters, self.out), 6)
        yield from wrong_ranks([self.bias] if self.bias else [], 2)
        if self.image.dtype is not self.filters.dtype:
            yield f"the cube cannot multiply {self.image.dtype} by {self.filters.dtype}"
        for access in (*self.reads, self.out):
            if access.strides[-1] != 1:
                yield f"the channels of {access} are not contiguous"
