"""Run a convolution in one launch with the vector stages around it, a *band* of the result at a time.

    vector:      image = channels_last(x)              for rows in the bands of the result:
    convolution: out = image * filters         =>          vector:      image = channels_last(x[rows and their halo])
    vector:      y = pool(gelu(out))                       convolution: out = image * filters
                                                           vector:      y[rows / 2] = pool(gelu(out))

What passes between them is then a block's own, and small enough to stay in L2, and the two kinds of core overlap.
A band is a range along each of four axes: the images, and the depth, the rows and the columns of the result.

If the last stage reduces all the pixels, each band reduces its own, and a stage after the loop combines them.
A mean and a variance are taken so too, while the result is stored whole for the rest of a norm.

The count of images may be unknown. A band then takes as few as it can, so its own temporaries have static strides.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial

from tilefwk.ir import schedule as s
from tilefwk.ir.common import dense_strides
from tilefwk.ir.graph import Tiling
from tilefwk.ir.graph.ops import numbers
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.traversal import rewrite, scalars_of
from tilefwk.passes.plan.vector import collapse
from tilefwk.passes.split.candidates import Candidate, Candidates
from tilefwk.passes.split.dimensions import Dimension, Excerpt
from tilefwk.passes.split.reductions import counted, outer_extents, takes_one_round, with_partials
from tilefwk.passes.split.rewrite import Additions, StepBuilder
from tilefwk.symbolic import Expr, bounds, ceil_div, maximum, minimum, product, substitute, symbols_in
from tilefwk.target import VECTORS_PER_CUBE

_AXES = range(4)
_RUN = 256  # Pixels. A row is cut into whole tiles of the cube's.
_DRAINED_ROW = 128  # Channels that a drain takes at full speed. Images that lie side by side go in such bundles.
_REREAD_ROW = 256  # To subtract a mean from a tile takes an instruction for each row, so those must be longer.
_HANDOVERS = 1 << 14, 1 << 17, 1 << 19  # What a band may be taken to cost beyond its own bytes.
_COPIES = 3  # Of a band's temporaries, while it is on its way through the stages.
_SHARE_OF_L2 = 0.75
_TYPICAL_IMAGES = 16  # What an unknown count is taken to be, for comparing the sizes of bands.

_Trail = tuple[int, Fraction]  # An axis of a stage, and its indices for each stop of the convolution.


def band_candidates(work: s.Steps, local: Container[str], additions: Additions) -> Candidates:
    """`local` are the temporaries that nothing else uses."""
    if (chain := _BandChain.of(work, local, additions)) is None:
        return {}
    target, options = additions.target, [*chain.band_sizes()]
    room = target.l2_bytes * _SHARE_OF_L2 / _COPIES / target.cube_cores
    options = [sizes for sizes in options if chain.private_bytes(sizes, additions) <= room]

    def guess(handover: int, sizes: tuple[int, ...]) -> float:
        """In bytes, at a block's share of HBM. One more tick than a block has bands fills and drains the pipeline."""
        bands = _typical(product(chain.counts(sizes)))
        blocks, ticks = min(bands, target.cube_cores), math.ceil(bands / target.cube_cores) + 1
        starting = target.rates.start_us(blocks, VECTORS_PER_CUBE * blocks) * 1000 * target.rates.hbm_read_gbps
        return ticks * (chain.bytes_of_a_band(sizes) + handover) + starting / target.cube_cores

    best = (min(options, key=partial(guess, handover)) for handover in _HANDOVERS if options)
    return {f"one launch, in bands of {' x '.join(map(str, sizes))}": partial(chain.in_bands, sizes) for sizes in best}


class _BandChain:
    """Perhaps the stages that make an image, its convolution, and stages that go on from the result."""

    def __init__(
        self, before: list[s.VectorStage], stage: s.ConvolutionStage, after: list[s.VectorStage], local: Container[str]
    ) -> None:
        self.before, self.stage, self.after, self.local = before, stage, after, local
        self.ends_in_one_round = False  # Of reductions, as `takes_one_round` counts them.
        self.slides = [s.Slide(stage.image_count), *stage.slides]
        self.steps = [1, *(slide.stride if stage.transposed else 1 for slide in stage.slides)]  # Results for a stop.
        lengths = stage.image_count, *stage.result_lengths
        self.extents = [*map(ceil_div, lengths, self.steps)]
        self.image = self._dimensions(stage.image, [slide.length for slide in self.slides])
        self.out = self._dimensions(stage.out, lengths)
        self.stage_axes: dict[int, list[_Trail]] = {}  # For each axis that can be cut.
        self.source_axes: dict[int, dict[str, Dimension]] = {}  # Of the buffers before the convolution,
        self.buffer_axes: dict[int, dict[str, tuple[Dimension, Fraction]]] = {}  # and of those after it.

    @staticmethod
    def of(work: s.Steps, local: Container[str], additions: Additions) -> _BandChain | None:
        at, stage = next((at, step) for at, step in enumerate(work) if isinstance(step, s.ConvolutionStage))
        vectors = [step for step in work if isinstance(step, s.VectorStage) and step.tiling == Tiling()]
        if len(vectors) < len(work) - 1 or any(each != stage.image_count for each in scalars_of(work)):
            return None
        before, after = vectors[:at], vectors[at:]
        is_summary = bool(after) and bool(after[-1].inner) and takes_one_round(after[-1], additions)
        passed = [*s.buffers_written_in(tuple(before)), *[stage.out.buffer] * (len(after) > is_summary)]
        if not (all(name in local for name in passed) and _only_pass_forward([*before, stage, *after])):
            return None
        others = stage.filters, stage.bias, *(access for each in after for access in each.reads)
        has_one_store_each = all(len(each.writes) == len(s.buffers_written_in((each,))) for each in after)
        if not (has_one_store_each and _lead_to(before, stage.image.buffer, others)):
            return None
        chain = _BandChain(before, stage, after, local)
        chain.ends_in_one_round = is_summary
        for axis in (*_AXES, *_AXES):  # Following one may split the axes of a stage, which moves the others.
            chain.stage_axes.pop(axis, None)
            if chain.extents[axis] != 1:
                chain._follow(axis)
        return chain if isinstance(stage.image_count, int) or 0 in chain.stage_axes else None

    def _dimensions(self, access: s.Access, sizes: Sequence[Expr]) -> list[Dimension]:
        return list(map(Dimension, (access.strides[self.stage.shares_filters], *access.strides[2:5]), sizes))

    def _follow(self, axis: int) -> None:
        """Records the axis of each stage, and the dimension of each buffer, unless some stage mixes the bands."""
        sources = {self.stage.image.buffer: self.image[axis]}
        results = {self.stage.out.buffer: (self.out[axis], Fraction(self.steps[axis]))}
        stages = [self._follow_back(at, sources) for at in reversed(range(len(self.before)))][::-1]
        stages += (self._follow_on(at, results, self.extents[axis]) for at in range(len(self.after)))
        if None not in stages and (not self.before or self.stage.image.offset == 0):
            self.stage_axes[axis] = [*filter(None, stages)]
            self.source_axes[axis], self.buffer_axes[axis] = sources if self.before else {}, results

    def _follow_back(self, at: int, sources: dict[str, Dimension]) -> _Trail | None:
        """Each index of the stage has to make one slice of its buffer, from one slice of the buffer before."""
        if (dimension := sources.get(name := self.before[at].writes[0].buffer)) is None:
            return None
        self.before[at] = stage = dimension.separating(self.before[at], name)
        found, *others = {dimension.walked_by(stage, access) for access in stage.writes}
        if others or not found or stage.extents[axis := found[0]] != dimension.size or axis in stage.inner:
            return None
        for access in stage.reads:
            if at and access.buffer == self.before[at - 1].writes[0].buffer:
                own = sources.setdefault(access.buffer, Dimension(access.strides[axis], dimension.size))
                if own.walked_by(stage, access) != (axis, 1):
                    return None
        return axis, Fraction(1)

    def _follow_on(self, at: int, results: dict[str, tuple[Dimension, Fraction]], stops: Expr) -> _Trail | None:
        stage, trails = self.after[at], set[_Trail | None]()
        for name in results.keys() & {access.buffer for access in stage.reads}:
            self.after[at] = stage = results[name][0].separating(stage, name)
        for access in stage.reads:
            if access.buffer in results:
                dimension, rate = results[access.buffer]
                found = None if access.is_padded else dimension.walked_by(stage, access)
                trails.add(found and (found[0], rate / found[1]))
        if len(trails) != 1 or (trail := trails.pop()) is None:
            return None
        if trail[0] in stage.inner:
            may_be_empty = bounds(stage.extents[trail[0]])[0] <= (bounds(stops)[1] - 1) * trail[1]
            is_defined = max(stage.rounds) == 1 or not may_be_empty  # The mean of an empty band is NaN.
            return trail if at == len(self.after) - 1 and is_defined and self._reduces_every_pixel(stage) else None
        for access in stage.writes:
            dimension = Dimension(access.strides[trail[0]], stage.extents[trail[0]])
            if dimension.walked_by(stage, access) == (trail[0], 1):
                results[access.buffer] = dimension, trail[1]
            elif any(access.buffer == read.buffer for later in self.after for read in later.reads):
                return None
        return trail

    def _reduces_every_pixel(self, stage: s.VectorStage) -> bool:
        """In one round, and with nothing else to store. A band's own results are then few."""
        planes = _typical(self.stage.batch * self.stage.groups * self.stage.outputs)
        is_few = _typical(product(outer_extents(stage))) <= planes
        is_known = all(isinstance(stage.extents[axis], int) for axis in stage.inner)
        return is_few and is_known and self.ends_in_one_round and all(each.constant_axes for each in stage.writes)

    # The sizes of a band

    def _unit(self, axis: int) -> int:
        """What a band's size must be a multiple of."""
        if axis not in self.stage_axes:
            return _typical(self.extents[axis])
        (width,) = numbers((self.stage.outputs,))
        row = _REREAD_ROW if self.ends_in_one_round and _rereads_columns(self.after[-1]) else _DRAINED_ROW
        least = {0: max(1, row // width) if self.stage.shares_filters else 1, 3: _RUN}.get(axis, 1)
        unit = math.lcm(least, *(rate.denominator for _, rate in self.stage_axes[axis]))
        return min(extent, unit) if isinstance(extent := self.extents[axis], int) else unit

    def band_sizes(self) -> Iterator[tuple[int, ...]]:
        """As little as can be of the outer axes, an even share of one, and all of the inner ones."""
        units, extents = [*map(self._unit, _AXES)], [*map(_typical, self.extents)]
        for axis, (extent, unit) in enumerate(zip(extents, units, strict=True)):
            steps = math.ceil(extent / unit)
            even = {math.ceil(steps / count) * unit for count in range(2, steps + 1)}
            for size in even if isinstance(self.extents[axis], int) else [unit]:
                yield *units[:axis], size, *extents[axis + 1 :]

    def counts(self, sizes: Sequence[int]) -> list[Expr]:
        return [*map(ceil_div, self.extents, sizes)]

    def _cut_axes(self, sizes: Sequence[int]) -> list[int]:
        return [axis for axis, extent in enumerate(self.extents) if not isinstance(extent, int) or sizes[axis] < extent]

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
        for name in self.source_axes[axes[0]]:
            found[name] = [(self.source_axes[axis][name], self._under(axis, sizes[axis])[2]) for axis in axes]
        return {
            name: [(each, int(min(most, bounds(each.size)[1]))) for each, most in kept] for name, kept in found.items()
        }

    def bytes_of_a_band(self, sizes: Sequence[int]) -> float:
        """Of the result, and of the image under it."""
        spans = (self._under(axis, size)[2] for axis, size in enumerate(sizes))
        shares = (
            math.prod(min(1, span / _typical(each.size)) for span, each in zip(spans, self.image, strict=True)),
            math.prod(sizes) / _typical(product(self.extents)),
        )
        pairs = zip(self.stage.volumes, shares, strict=True)
        return sum(_typical(count) * access.dtype.itemsize * share for (access, count), share in pairs)

    def private_bytes(self, sizes: Sequence[int], additions: Additions) -> int:
        return sum(self._bytes_kept(name, kept, additions) for name, kept in self._kept(sizes).items())

    def _bytes_kept(self, name: str, kept: Sequence[tuple[Dimension, int]], additions: Additions) -> int:
        """The whole and its count of images are in proportion, so any count gives the same."""
        share = math.prod(Fraction(most, _typical(dimension.size)) for dimension, most in kept)
        return math.ceil(_typical(additions.temporaries[name]) * share)

    # The loop

    def in_bands(self, sizes: Sequence[int], additions: Additions) -> Candidate:
        body, axes = StepBuilder(additions, self.stage.location), self._cut_axes(sizes)
        index = body.index("band", product(counts := self.counts(sizes)))
        places = [
            body.let("number", place, 0, max(0, bounds(count)[1] - 1))
            for place, count in zip(unflatten(index, counts), counts, strict=True)
        ]
        under = {axis: self._image_part(body, axis, sizes[axis], places[axis]) for axis in axes if self.before}

        homes: dict[str, Excerpt] = {}
        for name, kept in self._kept(sizes).items():
            is_image = name in self.source_axes[axes[0]]
            slices = (
                (dimension, most, under[axis][0] if is_image else places[axis] * most)
                for axis, (dimension, most) in zip(axes, kept, strict=True)
            )
            homes[name] = Excerpt(additions.names.fresh("part"), tuple(slices))
            additions.temporaries[homes[name].name] = self._bytes_kept(name, kept, additions)

        def moved(access: s.Access) -> s.Access:
            return homes[access.buffer].holding(access) if access.buffer in homes else access

        vectors, stage = list(rewrite((*self.before, *self.after), s.Access, moved)), self.stage
        later: s.Steps = ()
        if reduced := [axis for axis in axes if self.after and self.stage_axes[axis][-1][0] in vectors[-1].inner]:
            parts = tuple(counts[axis] for axis in reduced)
            own, later = with_partials(vectors[-1], product(parts), additions)
            start = sum(places[axis] * step for axis, step in zip(reduced, dense_strides(parts), strict=True))
            start *= product(outer_extents(own))
            stores = tuple(replace(store, access=replace(store.access, offset=start)) for store in own.stores)
            vectors[-1] = replace(own, stores=stores)
        strip = homes[stage.image.buffer].distance(stage.strip) if self.before else stage.strip
        stage = replace(rewrite(stage, s.Access, moved), strip=strip)
        for axis in axes:
            first, length = places[axis] * sizes[axis], sizes[axis]
            stage = (
                stage.band(axis - 1, first, length)
                if axis
                else stage.images(*_part(body, self.extents[0], length, first))
            )
            for at, (along, rate) in enumerate(self.stage_axes[axis]):
                extent, size = vectors[at].extents[along], int(rate * length)
                part = under[axis] if at < len(self.before) else _part(body, extent, size, places[axis] * size)
                vectors[at] = vectors[at].part(along, *part)
        steps: list[s.Step] = [collapse(counted(each).squeezed(), False) for each in vectors]
        steps.insert(len(self.before), stage)
        return Candidate((body.loop(index, product(counts), steps, [home.name for home in homes.values()]), *later))

    def _image_part(self, body: StepBuilder, axis: int, size: int, number: Expr) -> tuple[Expr, Expr]:
        stride, start, span = self._under(axis, size)
        begin = number * size * stride + start
        first = begin if start >= 0 else body.let("first", maximum(0, begin), 0)
        length = maximum(0, minimum(self.image[axis].size, begin + span) - first)
        return first, body.let("length", length, 0, span)


def _rereads_columns(stage: s.VectorStage) -> bool:
    """For its moments alone."""
    is_by_columns = bool(stage.contiguous_axes) and stage.inner.isdisjoint(stage.contiguous_axes)
    return is_by_columns and max(stage.rounds) > 1 and all(each.constant_axes for each in stage.writes)


def _typical(size: Expr) -> int:
    return int(bounds(substitute(size, dict.fromkeys(symbols_in(size), _TYPICAL_IMAGES)))[1])


def _part(body: StepBuilder, extent: Expr, size: int, start: Expr) -> tuple[Expr, Expr]:
    """The last may be empty, where a pooling leaves out the end of an axis."""
    return start, body.let("length", maximum(0, minimum(size, extent - start)), 0, size)


def _only_pass_forward(stages: Sequence[s.Stage]) -> bool:
    """Whether each buffer that they write is written by one of them, before any load of it."""
    used: set[str] = set()
    for stage in stages:
        used.update(access.buffer for access in stage.reads)
        if any(access.buffer in used or not access.is_plain for access in stage.writes):
            return False
        used.update(access.buffer for access in stage.writes)
    return True


def _lead_to(stages: Sequence[s.VectorStage], image: str, others: Iterable[s.Access | None]) -> bool:
    """Whether each writes one buffer, which only the next reads, and the last the image. No other is among those."""
    names, elsewhere = [stage.writes[0].buffer for stage in stages], {each.buffer for each in others if each}
    for at, stage in enumerate(stages):
        passed = {access.buffer for access in stage.reads}.intersection(names)
        if {access.buffer for access in stage.writes} != {names[at]} or passed != set(names[max(0, at - 1) : at]):
            return False
    return names[-1:] in ([], [image]) and elsewhere.isdisjoint(names)
