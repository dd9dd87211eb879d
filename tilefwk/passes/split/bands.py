"""Run a convolution in one launch with the vector stages around it, a *band* of the result at a time.

    vector:      image = channels_last(x)              for rows in the bands of the result:
    convolution: out = image * filters         =>          vector:      image = channels_last(x[rows and their halo])
    vector:      y = pool(gelu(out))                       convolution: out = image * filters
                                                           vector:      y[rows / 2] = pool(gelu(out))

What passes between them is then a block's own, and small enough to stay in L2, and the two kinds of core overlap.
A band is a range along each of four axes: the images, and the depth, the rows and the columns of the result.

The count of images may be unknown. The stages are then followed at a stand-in count, and a band takes as few images as
it can, so that no stride of its own temporaries depends on the real one.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial

from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling
from tilefwk.ir.graph.ops import numbers
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.traversal import rewrite, scalars_of, substitute_all
from tilefwk.passes.plan.vector import collapse
from tilefwk.passes.split.candidates import Candidate, Candidates
from tilefwk.passes.split.dimensions import Dimension, Excerpt
from tilefwk.passes.split.rewrite import Additions, StepBuilder
from tilefwk.symbolic import Expr, Symbol, bounds, ceil_div, maximum, minimum, product, split_linear, substitute

_AXES = range(4)
_RUN = 256  # Pixels. A row is cut into whole tiles of the cube's.
_DRAINED_ROW = 128  # Channels that a drain takes at full speed. Images that lie side by side go in such bundles.
_HANDOVERS = 1 << 14, 1 << 17, 1 << 19  # What a band may be taken to cost beyond its own bytes.
_COPIES = 3  # Of a band's temporaries, while it is on its way through the stages.
_SHARE_OF_L2 = 0.75
_STAND_INS = 11, 13, 17, 19, 23, 29  # For an unknown count of images. Each is more than a bundle.


def band_candidates(work: s.Steps, local: Container[str], additions: Additions) -> Candidates:
    """`local` are the temporaries that nothing else uses."""
    if (chain := _BandChain.of(work, local)) is None:
        return {}
    target, options = additions.target, [*chain.band_sizes()]
    room = target.l2_bytes * _SHARE_OF_L2 / _COPIES / target.cube_cores
    options = [sizes for sizes in options if chain.private_bytes(sizes, additions) <= room]

    def guess(handover: int, sizes: tuple[int, ...]) -> float:
        """One more tick than a block has bands fills and drains the pipeline."""
        ticks = math.ceil(math.prod(chain.counts(sizes)) / target.cube_cores) + 1
        return ticks * (chain.bytes_of_a_band(sizes) + handover)

    best = (min(options, key=partial(guess, handover)) for handover in _HANDOVERS if options)
    return {f"one launch, in bands of {' x '.join(map(str, sizes))}": partial(chain.in_bands, sizes) for sizes in best}


class _BandChain:
    """Perhaps the stage that makes an image, its convolution, and stages that go on from the result."""

    def __init__(
        self, before: list[s.VectorStage], stage: s.ConvolutionStage, after: list[s.VectorStage], local: Container[str]
    ) -> None:
        self.before, self.stage, self.after, self.local = before, stage, after, local
        self.slides = [s.Slide(stage.image_count), *stage.slides]
        self.images = stage.image_count  # The real count,
        self.stand_ins: dict[Symbol, Expr] = {}  # and what the stages have for it,
        self.spread: set[str] = set()  # as they do in their addresses in these buffers.
        self.steps = [1, *(slide.stride if stage.transposed else 1 for slide in stage.slides)]  # Results for a stop.
        lengths = numbers((self.slides[0].length, *stage.result_lengths))
        self.extents = [math.ceil(length / step) for length, step in zip(lengths, self.steps, strict=True)]
        self.image = self._dimensions(stage.image, numbers(tuple(slide.length for slide in self.slides)))
        self.out = self._dimensions(stage.out, lengths)
        self.stage_axes: dict[int, list[tuple[int, Fraction]]] = {}  # For each axis that can be cut.
        self.buffer_axes: dict[int, dict[str, tuple[Dimension, Fraction]]] = {}

    @staticmethod
    def of(work: s.Steps, local: Container[str]) -> _BandChain | None:
        at, stage = next((at, step) for at, step in enumerate(work) if isinstance(step, s.ConvolutionStage))
        if isinstance(stage.image_count, Symbol):
            return _BandChain._of_any_count(work, local, stage, stage.image_count)
        vectors = [step for step in work if isinstance(step, s.VectorStage) and step.tiling == Tiling()]
        if len(vectors) < len(work) - 1 or scalars_of(work):
            return None
        before, after = vectors[:at], vectors[at:]
        passed = [stage.image.buffer] * len(before) + [stage.out.buffer] * bool(after)
        makes_image = all([access.buffer for access in each.writes] == [stage.image.buffer] for each in before)
        if not (makes_image and all(name in local for name in passed) and _only_pass_forward([*before, stage, *after])):
            return None
        chain = _BandChain(before, stage, after, local)
        for axis in (*_AXES, *_AXES):  # Following one may split the axes of a stage, which moves the others.
            chain.stage_axes.pop(axis, None)
            if chain.extents[axis] > 1:
                chain._follow(axis)
        return chain

    @staticmethod
    def _of_any_count(
        work: s.Steps, local: Container[str], stage: s.ConvolutionStage, images: Symbol
    ) -> _BandChain | None:
        """The stand-in is a prime that divides no other size, so that only an axis of images can pass for one.

        Each stage then has one axis whose extent the prime divides, and it is that axis which the bands must cut.
        """
        vectors = [step for step in work if isinstance(step, s.VectorStage)]
        volumes = (*(product(step.extents) for step in vectors), *(count for _, count in stage.volumes))
        shares = [split_linear(volume, images) for volume in volumes]
        accesses = [access for step in work for access in s.accesses_of(step)]
        counters = (term for step in vectors for term in step.terms if not isinstance(term, s.Load))
        if not all(isinstance(share, int) and rest == 0 for share, rest in shares) or scalars_of(tuple(counters)):
            return None
        if (prime := next((n for n in _STAND_INS if all(share % n != 0 for share, _ in shares)), None)) is None:
            return None
        unboxed = rewrite(work, s.Access, lambda access: replace(access, box=None))
        chain = _BandChain.of(substitute_all(unboxed, {images: prime}), local)
        if chain is None or 0 not in chain.stage_axes:
            return None
        followed = zip((*chain.before, *chain.after), chain.stage_axes[0], strict=True)
        if any(step.extents[axis] != rate * prime for step, (axis, rate) in followed):
            return None
        chain.images, chain.stand_ins = images, {images: prime}
        chain.spread = {access.buffer for access in accesses if scalars_of(access)}
        return chain

    def _dimensions(self, access: s.Access, sizes: Sequence[int]) -> list[Dimension]:
        pitches = numbers((access.strides[self.stage.shares_filters], *access.strides[2:5]))
        return list(map(Dimension, pitches, sizes))

    def _follow(self, axis: int) -> None:
        """Records the axis of each stage, and the dimension of each buffer, unless some stage mixes the bands."""
        buffers = {self.stage.out.buffer: (self.out[axis], Fraction(self.steps[axis]))}
        stages: list[tuple[int, Fraction]] = []
        for at, stage in enumerate(self.before):
            dimension = self.image[axis]
            self.before[at] = stage = dimension.separating(stage, self.stage.image.buffer)
            found = dimension.walked_by(stage, stage.writes[0])
            if not found or stage.extents[found[0]] != dimension.size or self.stage.image.offset != 0:
                return
            stages.append((found[0], Fraction(1)))
        for at, stage in enumerate(self.after):
            for name in buffers.keys() & {access.buffer for access in stage.reads}:
                self.after[at] = stage = buffers[name][0].separating(stage, name)
            trails = set()
            for access in stage.reads:
                if access.buffer in buffers:
                    dimension, rate = buffers[access.buffer]
                    found = dimension.walked_by(stage, access)
                    trails.add(found and (found[0], rate / found[1]))
            if len(trails) != 1 or (trail := trails.pop()) is None:
                return
            stages.append(trail)
            for access in stage.writes:
                dimension = Dimension(*numbers((access.strides[trail[0]], stage.extents[trail[0]])))
                if dimension.pitch > 0 and dimension.walked_by(stage, access) == (trail[0], 1):
                    buffers[access.buffer] = dimension, trail[1]
                elif any(access.buffer == read.buffer for later in self.after for read in later.reads):
                    return
        self.stage_axes[axis], self.buffer_axes[axis] = stages, buffers

    # The sizes of a band

    def _unit(self, axis: int) -> int:
        """What a band's size must be a multiple of."""
        if axis not in self.stage_axes:
            return self.extents[axis]
        (width,) = numbers((self.stage.outputs,))
        least = {0: max(1, _DRAINED_ROW // width) if self.stage.shares_filters else 1, 3: _RUN}.get(axis, 1)
        return min(self.extents[axis], math.lcm(least, *(rate.denominator for _, rate in self.stage_axes[axis])))

    def band_sizes(self) -> Iterator[tuple[int, ...]]:
        """As little as can be of the outer axes, an even share of one, and all of the inner ones."""
        units = [*map(self._unit, _AXES)]
        for axis, (extent, unit) in enumerate(zip(self.extents, units, strict=True)):
            steps = math.ceil(extent / unit)
            for size in {math.ceil(steps / count) * unit for count in range(2, steps + 1)}:
                sizes = *units[:axis], size, *self.extents[axis + 1 :]
                if not self.stand_ins or (
                    sizes[0] == units[0] < self.extents[0] and self.spread <= self._kept(sizes).keys()
                ):
                    yield sizes

    def counts(self, sizes: Sequence[int]) -> list[int]:
        return [math.ceil(extent / size) for extent, size in zip(self.extents, sizes, strict=True)]

    def _cut_axes(self, sizes: Sequence[int]) -> list[int]:
        return [axis for axis in _AXES if sizes[axis] < self.extents[axis]]

    def _under(self, axis: int, size: int) -> tuple[int, int, int]:
        """Of the image under a band: how far it moves for each stop, where it begins in the first, and its length."""
        slide = self.slides[axis]
        phases = slide.phases() if self.stage.transposed else [slide]
        start, end = min(-each.before for each in phases), max(each.reach - each.before for each in phases)
        return phases[0].stride, start, (size - 1) * phases[0].stride + end - start

    def _kept(self, sizes: Sequence[int]) -> dict[str, list[tuple[Dimension, int]]]:
        """For each temporary that can be a band's own, the slices that it needs along the axes that are cut."""
        axes, found = self._cut_axes(sizes), {}
        for name in self.buffer_axes[axes[0]]:
            if name in self.local and all(name in self.buffer_axes[axis] for axis in axes):
                trails = ((*self.buffer_axes[axis][name], sizes[axis]) for axis in axes)
                found[name] = [(dimension, int(rate * size)) for dimension, rate, size in trails]
        if self.before:
            found[self.stage.image.buffer] = [(self.image[axis], self._under(axis, sizes[axis])[2]) for axis in axes]
        return {name: [(each, min(most, each.size)) for each, most in kept] for name, kept in found.items()}

    def bytes_of_a_band(self, sizes: Sequence[int]) -> float:
        """Of the result, and of the image under it."""
        spans = (self._under(axis, size)[2] for axis, size in enumerate(sizes))
        shares = (
            math.prod(min(1, span / each.size) for span, each in zip(spans, self.image, strict=True)),
            math.prod(sizes) / math.prod(self.extents),
        )
        pairs = zip(self.stage.volumes, shares, strict=True)
        return sum(bounds(count)[1] * access.dtype.itemsize * share for (access, count), share in pairs)

    def private_bytes(self, sizes: Sequence[int], additions: Additions) -> int:
        return sum(self._bytes_kept(name, kept, additions) for name, kept in self._kept(sizes).items())

    def _bytes_kept(self, name: str, kept: Sequence[tuple[Dimension, int]], additions: Additions) -> int:
        whole = bounds(substitute(additions.temporaries[name], self.stand_ins))[1]
        return math.ceil(int(whole) * math.prod(Fraction(most, dimension.size) for dimension, most in kept))

    # The loop

    def in_bands(self, sizes: Sequence[int], additions: Additions) -> Candidate:
        body, axes = StepBuilder(additions, self.stage.location), self._cut_axes(sizes)
        counts = ceil_div(self.images, sizes[0]), *self.counts(sizes)[1:]
        index = body.index("band", product(counts))
        places = [
            body.let("number", place, 0, max(0, bounds(count)[1] - 1))
            for place, count in zip(unflatten(index, counts), counts, strict=True)
        ]
        under = {axis: self._image_part(body, axis, sizes[axis], places[axis]) for axis in axes if self.before}

        homes: dict[str, Excerpt] = {}
        for name, kept in self._kept(sizes).items():
            is_image = name == self.stage.image.buffer
            slices = (
                (dimension, most, under[axis][0] if is_image else places[axis] * most)
                for axis, (dimension, most) in zip(axes, kept, strict=True)
            )
            homes[name] = Excerpt(additions.names.fresh("part"), tuple(slices))
            additions.temporaries[homes[name].name] = self._bytes_kept(name, kept, additions)

        def moved(access: s.Access) -> s.Access:
            return homes[access.buffer].holding(access) if access.buffer in homes else access

        vectors, stage = list(rewrite((*self.before, *self.after), s.Access, moved)), self.stage
        strip = homes[stage.image.buffer].distance(stage.strip) if self.before else stage.strip
        stage = replace(rewrite(stage, s.Access, moved), strip=strip)
        for axis in axes:
            first, length = places[axis] * sizes[axis], sizes[axis]
            stage = (
                stage.band(axis - 1, first, length) if axis else stage.images(*_part(body, self.images, length, first))
            )
            for at, (own, rate) in enumerate(self.stage_axes[axis]):
                extent, size = self._real(axis, vectors[at].extents[own]), int(rate * length)
                part = under[axis] if at < len(self.before) else _part(body, extent, size, places[axis] * size)
                vectors[at] = vectors[at].part(own, *part)
        steps: list[s.Step] = [collapse(each.squeezed(), False) for each in vectors]
        steps.insert(len(self.before), stage)
        return Candidate((body.loop(index, product(counts), steps, [home.name for home in homes.values()]),))

    def _real(self, axis: int, extent: Expr) -> Expr:
        return extent // self.extents[0] * self.images if axis == 0 and self.stand_ins else extent

    def _image_part(self, body: StepBuilder, axis: int, size: int, number: Expr) -> tuple[Expr, Expr]:
        stride, start, span = self._under(axis, size)
        begin = number * size * stride + start
        first = begin if start >= 0 else body.let("first", maximum(0, begin), 0)
        length = maximum(0, minimum(self._real(axis, self.image[axis].size), begin + span) - first)
        return first, body.let("length", length, 0, span)


def _part(body: StepBuilder, extent: Expr, size: int, start: Expr) -> tuple[Expr, Expr]:
    """The last may be empty, where a pooling leaves out the end of an axis."""
    return start, body.let("length", maximum(0, minimum(size, extent - start)), 0, size)


def _only_pass_forward(stages: Sequence[s.Stage]) -> bool:
    """Whether each buffer that they write has one store, before any load of it."""
    used: set[str] = set()
    for stage in stages:
        used.update(access.buffer for access in stage.reads)
        for access in stage.writes:
            if access.buffer in used or not access.is_plain:
                return False
            used.add(access.buffer)
    return True
