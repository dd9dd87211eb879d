"""A convolution: a matmul of patches by filters, whose patches exist only on their way from L1 to the cube."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import field, replace
from itertools import product

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.access import Access, listed
from tilefwk.ir.schedule.stages.base import Stage, wrong_ranks
from tilefwk.symbolic import Expr, maximum, minimum
from tilefwk.target import Core


@frozen
class Slide:
    """How a window of `size` taps moves along one axis of an image, which has zeros `before` and `after` it.

    Its taps are every `tap_step`th of the filter's from `first_tap`, and its results lie every `out_step` elements
    from `first_out`. With a `band`, it makes at most that many of its stops, from `first_stop`.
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
    first_stop: Expr = 0
    band: int = 0

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def stops(self) -> Expr:
        return maximum(0, (self.before + self.length + self.after - self.reach) // self.stride + 1)

    @property
    def most(self) -> Expr:
        """The stops that it makes, in any band."""
        return minimum(self.band, self.stops) if self.band else self.stops

    @property
    def count(self) -> Expr:
        """The stops that it makes."""
        return maximum(0, minimum(self.band, self.stops - self.first_stop)) if self.band else self.stops

    @property
    def leaves_gaps(self) -> bool:
        """Whether its transpose has results that no tap reaches."""
        return len(self.phases()) < self.stride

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
                places = taps[-1], tap_step, remainder, self.stride, self.first_stop, self.band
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
    has_fixed_filters: bool = False  # Whether they are the same each time that its kernel runs it.
    relu: bool = False
    has_packed_filters: bool = True  # Whether they go by depth, strip, row, column and channel, with no gaps.

    kind = "convolution"
    core = Core.CUBE

    @property
    def phases(self) -> list[Slides]:
        return list(product(*(slide.phases() for slide in self.slides))) if self.transposed else [self.slides]

    @property
    def shares_filters(self) -> bool:
        """If so, any groups are images that lie side by side."""
        return self.filters.strides[0] == 0 and self.batch == 1

    @property
    def image_count(self) -> Expr:
        return self.groups if self.shares_filters else self.batch

    @property
    def result_lengths(self) -> Dims:
        if not self.transposed:
            return tuple(slide.stops for slide in self.slides)
        return tuple((each.length - 1) * each.stride + each.reach - each.before - each.after for each in self.slides)

    def images(self, start: Expr, count: Expr) -> ConvolutionStage:
        """The same work, for some of the batch."""
        axis = int(self.shares_filters)
        moved = replace(self, image=self.image.from_index(axis, start), out=self.out.from_index(axis, start))
        return replace(moved, groups=count) if self.shares_filters else replace(moved, batch=count)

    def band(self, axis: int, first: Expr, most: int) -> ConvolutionStage:
        """The same work, for some of the stops along one axis."""
        slides = (
            replace(each, first_stop=first, band=most) if at == axis else each for at, each in enumerate(self.slides)
        )
        return replace(self, slides=tuple(slides))

    def is_in_order(self, slid: tuple[bool, ...]) -> bool:
        """Whether the filters' rows lie in the order of K, if img2col slides along those axes."""
        sliding = zip(self.slides[1:], slid[1:], strict=True)
        return (
            self.has_packed_filters
            and not self.transposed
            and all(slides or slide.size == 1 for slide, slides in sliding)
        )

    @property
    def volumes(self) -> list[tuple[Access, Expr]]:
        """The image and the result, each with how many elements it has in all the bands."""
        copies, area = self.batch * self.groups, math.prod(slide.length for slide in self.slides)
        return [
            (self.image, copies * self.inputs * area),
            (self.out, copies * self.outputs * math.prod(self.result_lengths)),
        ]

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
        if any(slide.band for slide in self.slides):
            bands = (f"{each.band} from {each.first_stop}" if each.band else "all" for each in self.slides)
            settings += f", stops [{listed(bands)}]"
        image = f"{self.image}" + (f" in strips of {self.strip}" if self.strip != 0 else "")
        terms = f"{image} * {self.filters}" + (f" + {self.bias}" if self.bias else "")
        terms = f"relu({terms})" if self.relu else terms
        yield f"convolution [{extents}]{' transposed' * self.transposed}, {settings}: {self.out} = {terms}"

    def problems(self) -> Iterator[str]:
        yield from wrong_ranks((self.image, self.filters, self.out), 6)
        yield from wrong_ranks([self.bias] if self.bias else [], 2)
        if self.image.dtype is not self.filters.dtype:
            yield f"the cube cannot multiply {self.image.dtype} by {self.filters.dtype}"
        for access in (*self.reads, self.out):
            if access.strides[-1] != 1:
                yield f"the channels of {access} are not contiguous"
