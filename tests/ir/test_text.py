"""IR text: round trips, text as people save it, and refusals."""

import math
import random
import re
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from tests.ir.samples import GRAPH, TILES
from tilefwk import sim
from tilefwk.dtypes import COMPUTED, DataType, float32
from tilefwk.errors import Location, ParseError
from tilefwk.ir import graph, tile
from tilefwk.ir.common import Buffer, Constant, FloatArg, Signature, TensorType
from tilefwk.ir.graph import Apply, Graph, Region, Show, Value
from tilefwk.ir.graph.interpreter import interpret
from tilefwk.ir.graph.ops import OPS, Full
from tilefwk.ir.text import parse_text, print_graph, print_tiles
from tilefwk.symbolic import Symbol

LETTERS = "abcdefghijklmnopqrstuvwxyz"
BOTH = pytest.mark.parametrize("text", [GRAPH, TILES], ids=["graph", "tiles"])


def holding(*arrays, dtype):
    constants = [Constant(Buffer(f"c{n}", TensorType(dtype, a.shape)), a) for n, a in enumerate(arrays)]
    return Graph(Signature("f", (), constants=tuple(constants)), Region(()))


def guarded(expression):
    params = "".join(f"param {name}: int\n" for name in LETTERS)
    return f"tilefwk graph 1\nprogram f\n{params}body {{\nrequire {expression}, shape, message\n}}"


@BOTH
def test_text_prints_as_it_was_read(text):
    program = parse_text(text)
    assert str(program) == text
    assert parse_text(str(program)) == program


def test_what_a_graph_says():
    program = parse_text(GRAPH)
    assert program.signature.sizes == (Symbol("M", 1), Symbol("K", 16, 4096, 16))
    assert program.signature.params[-2:] == (Symbol("limit"), FloatArg("scale"))
    loop = program.body.nodes[1]
    assert (loop.stop, loop.unroll, loop.location) == (Symbol("M", 1), 2, Location("/home/ada/model.py", 4))
    assert list(graph.walk(loop.body))[4].tiling == graph.Tiling(vec=(1, 64))


def test_one_name_is_a_different_symbol_in_each_kernel():
    first, second = parse_text(TILES).kernels
    assert (first.vector[0].index, second.scalars) == (Symbol("i", 0), (Symbol("i", -5, 5),))
    assert first.slots[0].phase == Symbol("i", 0) % 2


@BOTH
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: re.sub(r"(?m)^ +", "\t", text).replace(", ", ",\t"),
        lambda text: "\n \n" + text.replace("\n", " \n\t\n"),
        lambda text: '# a "note\n' + text.replace("\n", ' # "one" {more} \\\n'),
        lambda text: text.rstrip(),
    ],
    ids=["crlf", "cr", "bom", "tabs", "blank-lines", "comments", "no-final-newline"],
)
def test_text_as_people_save_it(text, save):
    assert str(parse_text(save(text))) == text


def test_any_sync_line_can_be_deleted():
    lines = TILES.splitlines()
    syncs = [n for n, line in enumerate(lines) if line.split()[:1] in (["set_flag"], ["wait_flag"], ["pipe_barrier"])]
    assert len(syncs) == 9
    for n in syncs:
        shorter = "\n".join([*lines[:n], *lines[n + 1 :], ""])
        assert str(parse_text(shorter)) == shorter


def test_a_statement_with_no_location_gets_its_line():
    text = TILES.replace("pipe_barrier V  @ double.py:3", "pipe_barrier V")
    body = parse_text(text, filename="edited.tiles").kernels[0].vector
    (barrier,) = (statement for statement in tile.walk(body) if isinstance(statement, tile.PipeBarrier))
    assert barrier.location == Location("edited.tiles", text.splitlines().index("      pipe_barrier V") + 1)


def test_locations_by_base_name():
    text = print_graph(parse_text(GRAPH), base_names=True)
    assert text == GRAPH.replace('file model.py = "/home/ada/model.py"\n', "")


def test_files_with_one_base_name_stay_apart():
    x = Value("x", TensorType(float32, ()))
    places = [Location(file, 7) for file in ("a/k.py", "b/k.py", "k.py", "C:\\my files\\k.py", "<stdin>", "")]
    program = Graph(Signature("f", (Buffer("x", x.type),)), Region(tuple(Show("", x, place) for place in places)))
    assert [node.location for node in parse_text(str(program)).body.nodes] == places


KEYWORDS = "if else and or not with carry cross none true nan inf min read int float range in for let size file GM"
ODD_NAMES = ["", " ", "a b", "0", "1e5", "a.b", "a..b", "%a", 'q"\\', "#", "{}", "\n\t\0", "\u2028", "\ud800", "张量"]


@pytest.mark.parametrize("name", [*ODD_NAMES, *KEYWORDS.split(), "x" * 100_000], ids=lambda name: ascii(name[:9]))
def test_names_of_any_text_survive(name):
    size = Symbol(name, 0)
    value = Value(name, TensorType(float32, (size, 7 % size)))
    nodes = Apply(Full(float32, value.shape, size), (), value), Show(name, value, Location(name, 1))
    program = Graph(Signature(name, (size,)), Region(nodes))
    parsed = parse_text(str(program))
    assert parsed == program and parsed.body.nodes[1].location == Location(name, 1)
    program = Graph(Signature(name, (Buffer(name, TensorType(float32, ())),)), Region(()))
    assert parse_text(str(program)) == program


@pytest.mark.parametrize("number", [math.nan, -math.nan, math.inf, -math.inf, -0.0, 1.0, 1, 1e-45, 1e22, -(2**63)])
def test_numbers_keep_their_type_and_bits(number):
    value = Value("v", TensorType(float32, ()))
    program = Graph(Signature("f", ()), Region((Apply(Full(float32, (), number), (), value),)))
    parsed = parse_text(str(program)).body.nodes[0].op.value
    assert type(parsed) is type(number) and np.array(parsed).tobytes() == np.array(number).tobytes()


@pytest.mark.parametrize("dtype", COMPUTED)
def test_constants_keep_their_bits(dtype):
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 2 if dtype is DataType.bool_ else 256, 4096, np.uint8).view(dtype.numpy)
    program = holding(*noise[:512].reshape(-1, 2, 8), noise, noise[:0], noise[:1].reshape(()), dtype=dtype)
    assert parse_text(str(program)) == program


def test_constants_can_be_left_out_and_supplied():
    weights = np.arange(6, dtype=np.float32).reshape(2, 3)
    program = holding(weights, dtype=float32)
    text = print_graph(program, data=False)
    assert "constant c0: float32[2, 3]\n" in text
    assert parse_text(text, constants={"c0": np.asfortranarray(weights)}) == program
    with pytest.raises(ParseError, match="leaves out the data of constant 'c0'"):
        parse_text(text)
    with pytest.raises(ParseError, match=r"float32\[2, 3\], but was given float32\[3, 2\]"):
        parse_text(text, constants={"c0": weights.T})


@pytest.mark.parametrize("name", ["and", "or", "not", "min", "max"])
def test_an_instruction_may_be_named_like_an_operator(name):
    operands = ", ".join(["UB(a, int16[8, 128])"] * (2 if name == "not" else 3))
    text = TILES.replace("pipe_barrier V", f"{name} {operands}")
    assert str(parse_text(text)) == text


def test_a_changed_target_survives():
    program = parse_text(TILES)
    memories = tuple(replace(memory, size=memory.size // 2) for memory in program.target.memories)
    for changes in ({"cube_cores": 2, "memories": memories}, {"name": "next year's"}):
        changed = replace(program, target=replace(program.target, **changes))
        assert parse_text(print_tiles(changed)) == changed


def test_the_type_of_a_result_can_be_left_out():
    assert parse_text(re.sub(r"(?m)^( +%\w+): \w+\[.*?\] =", r"\1 =", GRAPH)) == parse_text(GRAPH)


def test_printing_does_not_load_lark():
    code = (
        "import sys; from tilefwk.ir.graph import *; "
        "print(Graph(Signature('f', ()), Region(())), 'lark' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.startswith("tilefwk graph 1") and output.endswith("False\n")


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (GRAPH, "graph 1", "graph 2", "column 15: the text is version 2.*upgrade"),
        (GRAPH, "tilefwk graph 1", "import tilefwk", "starts with 'tilefwk graph 1'"),
        (GRAPH, "= slice(", "= slise(", "column 29: there is no op 'slise'"),
        (GRAPH, "(%x, starts", "(%y, starts", "column 35: '%y' is used before"),
        (GRAPH, "starts=[i, 0]", "starts=[j, 0]", "'j' is not an integer that is declared"),
        (GRAPH, "starts=[i, 0]", "starts=[i // 0, 0]", "divides by zero"),
        (GRAPH, "starts=[i, 0]", "starts=[i / 2, 0]", "column 49: unexpected '/ 2"),
        (GRAPH, "starts=[i, 0]", "begin=[i, 0]", "Slice has no 'begin'; it takes starts, extents, steps"),
        (GRAPH, ", steps=[1, 1]", "", "Slice needs steps="),
        (GRAPH, "steps=[1, 1]", "steps=[1, M]", "expected an integer"),
        (GRAPH, "%row: float32[1, 4]", "%row: float32[1, 5]", r"must be float32\[1, 4\] \(rule: types\)"),
        (GRAPH, "x: float32", "x: float64", "expected one of bool, int8"),
        (GRAPH, "[0.1, -0.0,", "[-0.0,", r"3 elements do not make the stored shape \[4\]"),
        (GRAPH, "[0.1, -0.0,", "[1e99, -0.0,", "does not fit in float32"),
        (GRAPH, "written=[out]", 'written=[out], returns="1"', "not JSON such as 0"),
        (GRAPH, "return %sum", "yield %sum", "with one 'return'"),
        (GRAPH, "/home/ada", r"C:\ada", "not a JSON string"),
        (GRAPH, "body {", "body {\nif 1 {", "never closed"),
        (TILES, '"910B2"', '"910Z"', "no target '910Z'; choose one of 910B1"),
        (TILES, "pipe_barrier V", "pipe_barrier ALL", "column 20: expected one of S, V, M"),
        (TILES, "pipe_barrier V", "pipe_barrier V, V", "has no place in a PipeBarrier"),
        (TILES, "load UB(a, float32[8,", "TLOAD UB(a, float32[n,", "capacity of a tile is static"),
        (TILES, "(rows + 7) // 8, blocks", "(M + 7) // 8, blocks", "'M' is not an integer that is declared"),
        (TILES, "workspace M * 256", "workspace M *", "column 14: did not expect the end of the line"),
    ],
    ids=lambda value: "" if "\n\n" in value else value[:24],
)
def test_a_mistake_is_reported_at_its_line(text, old, new, message):
    with pytest.raises(ParseError, match=message) as caught:
        parse_text(text.replace(old, new), filename="edited")
    assert caught.value.location == Location("edited", text[: text.index(old)].count("\n") + 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: guarded("(" * 5000 + "a" + " + 1)" * 5000),
        lambda: guarded("-" * 5000 + "a"),
        lambda: guarded("not " * 5000 + "a"),
        lambda: guarded("a if b else " * 1000 + "a"),
        lambda: guarded("a" + " // b" * 5000),
        lambda: guarded(" * ".join(["(a + b + c + d + e + f + g + h)"] * 40)),
        lambda: guarded(f"{' + '.join(f'min({x}, 5)' for x in LETTERS)} - ({' + '.join(LETTERS)})"),
        lambda: guarded(f"min({', '.join(f'a * {n} + b' for n in range(1000))})"),
        lambda: guarded(" * ".join(["1000000"] * 100)),
        lambda: guarded("9" * 10_000),
        lambda: guarded("a + " * 100_000 + "a"),
        lambda: guarded("a") + "\n" * 300_000,
        lambda: guarded("a").replace("body {", "body {" + "\nif a {" * 1000),
        lambda: guarded("a").replace("b: int", f"b: float32[{'1, ' * 8}1]"),
    ],
)
def test_past_a_limit_comes_a_refusal(make):
    with pytest.raises(ParseError, match="limit"):
        parse_text(make())


def mutated(text, rng):
    pieces = re.findall(r'"[^"\n]*"|[\w.%]+|\s+|.', text)
    words = [piece for piece in pieces if not piece.isspace()]
    lines = text.split("\n")
    a, b = rng.randrange(len(lines)), rng.randrange(len(lines))
    match rng.randrange(8):
        case 0:
            lines.insert(a, lines.pop(b) if rng.random() < 0.5 else lines[b])
        case 1:
            del lines[a]
        case _:
            at = rng.choice([n for n, piece in enumerate(pieces) if not piece.isspace()])
            alike = [word for word in words if word[0].isalnum() == pieces[at][0].isalnum()]
            odd = ["", "-1", "0", "nan", "none", "[]", "1.5", "9" * 30, '"', "\0", "{", "M // (M - M)", "min()"]
            pieces[at] = rng.choice(rng.choice([alike, alike, words, odd]))
            return "".join(pieces)
    return "\n".join(lines)


@BOTH
def test_mutated_text_is_refused_or_round_trips(text, rounds=300, seed=0):
    rng, accepted = random.Random(seed), 0
    for _ in range(rounds):
        try:
            program = parse_text(mutated(text, rng))
        except ParseError as error:
            assert error.location is not None and len(error.message) < 500
        else:
            accepted += 1
            assert str(parse_text(str(program))) == str(program)
    assert 0 < accepted < rounds


def test_the_manual_is_true():
    page = (Path(__file__).parents[2] / "docs/reference/ir.md").read_text(encoding="utf-8")
    graph_text, tiles_text = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    x = np.arange(20 * 64, dtype=np.float32).reshape(20, 64)
    arrays = {"x": x[:3, :4].copy(), "keep": np.int32([1, 0, 2]), "total": np.empty((1, 4), np.float32)}
    interpret(parse_text(graph_text), arrays, {"M": 3})
    assert np.array_equal(arrays["total"][0], x[0, :4] + x[2, :4])
    sim.run(parse_text(tiles_text), {"x": (halved := x.copy())}, {"M": 20})
    assert np.array_equal(halved, x / 2)
    for name, op in OPS.items():
        (row,) = (line for line in page.splitlines() if re.match(rf"\| (`\w+`, )?`{name}`", line))
        assert all(f"`{entry.name}`" in row for entry in fields(op))
