"""Short random PyTorch programs, with views, writes, mixed dtypes, extreme values and tensors of rank 0.

Each statement is tried in eager PyTorch as it is written, and kept if PyTorch defines its result. A float that had to
be rounded is returned but never read again, so a last bit cannot grow into a different comparison or index.
"""

import math
import random
import re
import warnings
from dataclasses import dataclass

import torch

NAMESPACE = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "nan": math.nan}
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float32"]
SHAPES = [(), (), (), (1,), (3,), (3,), (8,), (2, 3), (2, 3), (3, 3), (3, 1), (1, 3), (2, 2, 3), (2, 1, 3), (0, 3)]
FLOATS = [0.0, 1.0, -1.0, 2.0, 0.5, -0.25, 1.5, -2.5, 3.0, 7.0, -12.0]
LARGE_FLOATS = [math.inf, -math.inf, math.nan, 65504.0, 65536.0, -70000.0, 2049.0, 300.0, 0.1, 1e-3]
NUMBERS = [0, 1, -1, 2, 3, -3, 7, 0.5, -1.5, 2.0, 0.1, True, False]
LARGE_NUMBERS = [127, 128, -129, 255, 300, 2049, 70000, 65536.0, 1e-8, 2**31 - 1, -(2**31), 2**31, 2**40 + 1, math.inf]


def _lines(text):
    return [form.strip() for line in text.strip().splitlines() for form in line.split(";")]


# x, y, z: tensors; v: a tensor or a number; n: a number; m, u: a bool and a uint8 mask; t: a dtype; d, e: axes of x;
# k: a small integer; p: a step; f: a flag; i: places along d; j: distinct places along d; g: places in the shape of x.
VIEWS = _lines("""
    {x}[{k}]; {x}[{k}:]; {x}[..., ::{p}]; {x}[..., :{k}]; {x}[:, {k}]; {x}[None]; {x}[...]; {x}.select({d}, {k})
    {x}.transpose({d}, {e}); {x}.t(); {x}.mT; {x}.movedim({d}, {e}); {x}.unsqueeze({d}); {x}.squeeze(); {x}.squeeze({d})
    {x}.view(-1); {x}.reshape(-1); {x}.reshape(3, -1); {x}.flatten(); {x}.ravel(); {x}.unflatten({d}, (1, -1))
    {x}.view_as({y}); {x}.reshape_as({y}); {x}.expand(2, *{x}.shape); {x}.expand_as({y}); {x}.narrow({d}, 1, {p})
    {x}.diagonal({k}); {x}.unfold({d}, {p}, {p}); {x}.unfold({d}, 1, {p}); {x}.split({p}, {d})[-1]; {x}.chunk(2, {d})[0]
    {x}.unbind({d})[{k}]; {x}.tensor_split(2, {d})[1]
""")
MAY_RETURN_THEIR_INPUT = _lines("""
    {x}.contiguous(); {x}.detach(); {x}.clone(); +{x}; {x}.conj(); {x}.real; {x}.resolve_neg(); {x}.cpu()
    {x}.to({x}.dtype); {x}.to({x}.dtype, copy=True); {x}.type_as({x}); {x}.type_as({y}); {x}.to({t}); {x}.float()
    F.dropout({x}, 0.5, training=False); F.dropout({x}, 0.0); F.dropout1d({x}, 0.5, False); F.alpha_dropout({x}, 0.5)
    F.feature_alpha_dropout({x}); torch.dropout({x}, 0.5, False); torch.atleast_1d({x}); torch.atleast_2d({x})
    torch.broadcast_tensors({x}, {y})[0]; {x}.sum_to_size({x}.shape); torch.einsum("...->...", {x})
    torch.as_tensor({x})
    F.pad({x}, (0, 0)); torch.cat([{x}]); {x}.repeat([1] * {x}.ndim); {x}.roll(0); {x}.flip(()); {x} * 1; {x} + 0
""")
ELEMENTWISE = _lines("""
    {x} + {v}; {v} + {x}; {x} - {v}; {v} - {x}; {x} * {v}; {v} * {x}; {x} / {v}; {v} / {x}; {x} // {v}; {x} % {v}
    torch.fmod({x}, {v}); torch.div({x}, {v}, rounding_mode="trunc"); torch.div({x}, {v}, rounding_mode="floor")
    torch.mul({n}, {x}); torch.remainder({n}, {x}); {x} ** 2; {x}.square(); -{x}; abs({x}); ~{x}; {x}.sign(); {x}.relu()
    {x} == {v}; {x} != {v}; {x} < {v}; {x} >= {v}; {v} > {x}; {x} <= {v}; {x} & {v}; {x} | {v}; {x} ^ {v}
    {x} << {v}; {x} >> {v}; torch.maximum({x}, {y}); torch.minimum({x}, {y}); {x}.clamp(min={v}); {x}.clamp({n}, {n})
    {x}.clamp({y}, {z}); {x}.clamp_max({v}); torch.where({m}, {x}, {v}); torch.where({m}, {n}, {v}); {x}.floor()
    {x}.masked_fill({m}, {v}); torch.logical_and({x}, {y}); torch.logical_xor({x}, {y}); {x}.logical_not(); {x}.round()
    {x}.isnan(); {x}.isinf(); {x}.isfinite(); {x}.nan_to_num(1.0, 2.0, -3.0); torch.full_like({x}, {n}); {x}.trunc()
    {x}.new_full((3,), {n}, dtype={t}); torch.tensor({n}); F.hardtanh({x}); F.relu6({x}); F.threshold({x}, 1, {n})
""")
ALONG_AXES = _lines("""
    {x}.amax({d}, {f}); {x}.amin(); {x}.max({d}, {f})[0]; {x}.min({d})[1]; {x}.argmax({d}, {f}); {x}.argmin(); {x}.max()
    {x}.any({d}); {x}.all({d}, {f}); {x}.any(()); {x}.count_nonzero({d}); {x}.aminmax(dim={d})[1]; {x}.flip({d})
    {x}.sort(dim={d}, descending={f}, stable=True)[1]; {x}.sort({d})[0]; {x}.topk(1, {d})[0]; {x}.roll({k}, {d})
    {x}.index_select({d}, {i}); {x}.gather({d}, {g}); {x}.scatter({d}, {g}, {n}); {x}.index_fill({d}, {i}, {n})
    {x}.take_along_dim({g}, {d}); torch.cat([{x}, {y}], {d}); torch.stack([{x}, {y}], {d}); {x}.tril({k})
    F.pad({x}, (1, {k}), value={n}); {x}.repeat_interleave(2, {d}); {x}[..., {i}]
    {x}.cummax({d})[1]; {x}.cummin({d})[0]; {x}.median({d}, {f})[0]; {x}.nanmedian({d})[0]; {x}.kthvalue(1, {d}, {f})[0]
""")
# These round more than once, so their floats are kept moderate.
SUMS = _lines("""
    {x}.sum(); {x}.sum({d}, {f}); {x}.sum({d}, dtype={t}); {x}.cumsum({d}); {x}.cumsum({d}, dtype={t}); {x}.diff()
    {x}.nansum({d}); {x}.scatter_add({d}, {g}, {x}); {x}.index_add({d}, {i}, {x}.index_select({d}, {i}))
    {x}.scatter_reduce({d}, {g}, {x}, 'amax', include_self={f})
    {x}.scatter_reduce({d}, {g}, {x}, 'mean', include_self={f})
    {x}.index_reduce({d}, {i}, {x}.index_select({d}, {i}), 'amin', include_self={f})
    {x}.float().prod({d}); {x}.prod({d}, dtype=torch.int32); {x}.cumprod({d})
    torch.add({x}, {v}, alpha={k}); torch.sub({x}, {v}, alpha={n}); torch.rsub({x}, {v}, alpha=2); {x}.addcmul({y}, {z})
""")
APPROXIMATE = _lines("""
    {x}.mean({d}, {f}); {x}.var({d}, correction=0); {x}.softmax({d}); {x}.log_softmax({d}); {x}.logsumexp({d})
    {x}.logcumsumexp({d})
    {x}.norm(dim={d}); {x}.exp(); {x}.sqrt(); {x}.sigmoid(); {x}.tanh(); {x} ** {v}; {n} ** {x}; {x}.lerp({y}, 0.25)
    torch.atan2({x}, {y}); F.leaky_relu({x}); {x}.round(decimals={k}); {x}.reciprocal()
""")
WRITES = _lines("""
    {x}.add_({v}); {x}.sub_({v}); {x}.mul_({v}); {x}.div_({v}); {x}.neg_(); {x}.abs_(); {x}.relu_(); {x}.zero_()
    {x}.add_(1); {x}.mul_(2); {x} += {v}; {x} //= {v}; {x} %= {v}; {x} ^= {v}; {x}.clamp_({n}, {n}); {x}.lt_({v})
    {x}.fill_({v}); {x}.copy_({y}); {x}.logical_not_(); {x}.masked_fill_({m}, {v}); {x}.tril_(); {x}.fill_diagonal_({n})
    {x}[...] = {v}; {x}[{k}] = {v}; {x}[..., ::{p}] = {v}; {x}[{k}:] += {v}; {x}[{m}] = {v}; {x}[{u}] = {v}
    {x}[..., {m}] = {v}; {x}[..., {u}] = {v}; {x}.transpose(0, {d})[{j}] = {v}; {x}.index_fill_({d}, {i}, {n})
    {x}.transpose(0, {d}).index_put_(({i},), {y}, accumulate=True); {x}.index_put_(({m},), {y}, accumulate=True)
    {x}.scatter_({d}, {g}, {n}); {x}.index_copy_({d}, {j}, {x}.index_select({d}, {j}).flip({d}))
    torch.add({y}, {v}, out={x}); F.relu({x}, inplace=True); F.dropout({x}, 0.5, False, inplace=True)
""")
KINDS = [VIEWS, MAY_RETURN_THEIR_INPUT, ELEMENTWISE, ALONG_AXES, SUMS, APPROXIMATE, WRITES]
WEIGHTS = [4, 2, 5, 2, 1, 1, 6]


@dataclass
class Program:
    seed: int
    inputs: dict[str, str]  # The source of each.
    statements: list[str]
    tolerances: dict[str, tuple[int, int]]  # For each result: relative and absolute, in units of its dtype's epsilon.

    @property
    def source(self):
        body = [*self.statements, f"return [{', '.join(self.tolerances)}]"]
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *body])

    def function(self):
        exec(compile(self.source, f"<seed {self.seed}>", "exec"), scope := dict(NAMESPACE))
        return scope["program"]

    def arguments(self):
        return [eval(source, dict(NAMESPACE)) for source in self.inputs.values()]

    def __str__(self):
        return "\n".join([*(f"{name} = {source}" for name, source in self.inputs.items()), self.source])


def _input(rng, dtype, shape):
    kind = getattr(torch, dtype)
    if kind is torch.bool:
        usual = extreme = [True, False]
    elif kind.is_floating_point:
        usual, extreme = FLOATS, LARGE_FLOATS
    else:
        limits = torch.iinfo(kind)
        usual, extreme = range(max(limits.min, -4), 8), [limits.min, limits.min + 1, limits.max, limits.max // 2 + 2]
    rate = rng.choice([0, 0.2, 0.6])
    stored, view = rng.choice([(shape, "")] * 4 + [(shape[::-1], ".t()"), ((*shape, 2), "[..., 1]")])
    stored, view = (shape, "") if view == ".t()" and len(shape) != 2 else (stored, view)
    values = [rng.choice(extreme if rng.random() < rate else usual) for _ in range(math.prod(stored))]
    return f"torch.tensor({values}, dtype={kind}).reshape({stored}){view}"


def _run(program, statements):
    scope = NAMESPACE | dict(zip(program.inputs, program.arguments(), strict=True))
    exec("\n".join(statements), scope)
    return {name: value for name, value in scope.items() if isinstance(value, torch.Tensor)}


def _share_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _repeats_elements(x):
    places = torch.arange(x.untyped_storage().nbytes() + 1).as_strided(x.shape, x.stride())
    return places.unique().numel() < x.numel()


def _is_within(x, limit):
    return bool((x.double().abs() <= limit).all())


def _is_same(a, b):
    return a.shape == b.shape and bool(((a.double() == b.double()) | (a.isnan() & b.isnan())).all())


def _fill_in(rng, form, live, is_write):
    names = list(live)
    x = rng.choice(names[-2:] if rng.random() < 0.5 else names)
    shape = live[x].shape
    d, e = (rng.randrange(-max(len(shape), 1), max(len(shape), 1)) for _ in range(2))
    length = shape[d] if shape else 1

    def tensor():
        name = rng.choice(names)  # What a write reads of its own target depends on the order of eager's loop.
        return f"{name}.clone()" if is_write and _share_memory(live[name], live[x]) else name

    def number():
        return f"({rng.choice(LARGE_NUMBERS if rng.random() < 0.3 else NUMBERS)})"

    def mask():
        text = f"({rng.choice([x, tensor()])} > {rng.randint(0, 2)})"
        return f"torch.atleast_1d{text}" if "]" in form else text  # torch cannot trace an index that is one bool.

    def places(count):
        return [rng.randrange(max(length, 1)) for _ in range(count)]

    makers = {
        "x": lambda: x,
        "y": tensor,
        "z": tensor,
        "v": lambda: rng.choice([tensor, tensor, number])(),
        "n": number,
        "m": mask,
        "u": lambda: f"{mask()}.to(torch.uint8).mul({rng.randint(1, 2)})",
        "t": lambda: f"torch.{rng.choice(DTYPES)}",
        "d": lambda: d,
        "e": lambda: e,
        "k": lambda: rng.randint(-2, 2),
        "p": lambda: rng.randint(1, 3),
        "f": lambda: rng.random() < 0.5,
        "g": lambda: f"torch.tensor({places(shape.numel())}).long().reshape({tuple(shape)})",
    }
    fixed = {
        "i": f"torch.tensor({places(rng.randint(1, 3))})",
        "j": f"torch.tensor({rng.sample(range(max(length, 1)), rng.randint(1, max(length, 1)))})",
    }
    return x, re.sub(r"\{(\w)\}", lambda found: str(fixed.get(found[1]) or makers[found[1]]()), form)


def _try_statement(rng, program, live, kind):
    """Adds a statement, unless PyTorch rejects it or leaves its result open."""
    target, text = _fill_in(rng, rng.choice(kind), live, kind is WRITES)
    name = target if kind is WRITES else f"v{len(program.statements)}"
    statement = text if kind is WRITES else f"{name} = {text}"
    floats = [x for used, x in live.items() if re.search(rf"\b{used}\b", text) and x.is_floating_point()]
    try:
        result = _run(program, [*program.statements, statement])[name]
        wide = {key: x.double().clone() if x.is_floating_point() else x.clone() for key, x in live.items()}
        torch.set_default_dtype(torch.float64)
        exec(statement, scope := NAMESPACE | wide)
    except (RuntimeError, IndexError, TypeError, ValueError, OverflowError, AssertionError):
        return
    finally:
        torch.set_default_dtype(torch.float32)
    is_integer = not result.is_floating_point() and result.dtype is not torch.bool
    if "softmax" in text and not result.is_floating_point():
        return  # Eager checks the dtype only if there are elements.
    converts = kind in (WRITES, SUMS, MAY_RETURN_THEIR_INPUT) or "fill" in text
    if is_integer and converts and not all(_is_within(x, 2**30) for x in floats):
        return
    rounds_often = result.is_floating_point() and kind in (SUMS, APPROXIMATE)
    if rounds_often and not all(_is_within(x.nan_to_num(0, 0, 0), 16) for x in floats):
        return
    is_exact = not result.is_floating_point() or (kind is not APPROXIMATE and _is_same(result, scope[name]))
    if result.numel() > 64 or result.ndim > 4:
        return
    if kind is WRITES and not (is_exact and result.shape == live[name].shape and not _repeats_elements(result)):
        return
    program.statements.append(statement)
    if kind is not WRITES:
        program.tolerances[name] = (0, 0) if is_exact else (8, 32) if rounds_often else (1, 0)


def generate(seed, writes=True):
    rng = random.Random(seed)
    dtypes, shapes = rng.choices(DTYPES, k=2), rng.choices(SHAPES, k=2)
    inputs = {name: _input(rng, rng.choice(dtypes), rng.choice([(), *shapes, *shapes])) for name in "abc"}
    program, length = Program(seed, inputs, [], {}), rng.randint(3, 7)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while len(program.statements) < length:
            tensors = _run(program, program.statements)
            rounded = [tensors[name] for name, tolerance in program.tolerances.items() if any(tolerance)]
            live = {name: x for name, x in tensors.items() if not any(x is other for other in rounded)}
            (kind,) = rng.choices(KINDS, [*WEIGHTS[:-1], WEIGHTS[-1] * writes])
            _try_statement(rng, program, live, kind)
    return program
