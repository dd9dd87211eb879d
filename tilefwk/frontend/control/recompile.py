"""Turning a function that a kernel calls into its rewritten form: finding its source, and compiling that again."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import inspect
import itertools
import linecache
import pickle
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilefwk.errors import TraceError
from tilefwk.frontend.control import expressions, identity
from tilefwk.frontend.control.functions import SUBSTITUTES
from tilefwk.frontend.control.jumps import HOOKS
from tilefwk.frontend.control.snapshot import OWN_CODE, code_objects, has_instruction
from tilefwk.frontend.control.statements import TracedCall
from tilefwk.frontend.control.syntax import Rewriter
from tilefwk.frontend.location import is_authored
from tilefwk.frontend.trace.recorder import current
from tilefwk.frontend.values.scalar import RunTimeNumber
from tilefwk.frontend.values.variables import UNSPECIFIED
from tilefwk.nested import leaves

_IS_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RANDOM_MODULES = ("random", "numpy.random")
_HIGHER_ORDER = frozenset([map, filter, functools.reduce, itertools.starmap])  # Each calls its first argument.
_NUMPY_FUNCTION = type(np.prod)
_HOOKS_TEXT = ast.literal_eval(HOOKS)
# The instructions by which two code objects are compared.
_TOLD_BY_ARGUMENT = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare, *dis.hasconst, dis.opmap["BINARY_OP"]}
_TOLD_BY_NAME = ("UNARY", "POP_JUMP", "IS_", "CONTAINS", "RETURN")

# By identity: code objects from different files can be equal.
_rewritten: dict[int, tuple[weakref.ref[CodeType], CodeType | None]] = {}
_swaps: Counter[FunctionType] = Counter()  # How many traces need each function in its rewritten form.
_swap_lock = threading.Lock()


def convert(callee: Any) -> Any:
    """What to call in place of `callee`."""
    if isinstance(callee, FunctionType):
        return _convert_function(callee)
    owner = getattr(callee, "__self__", None)
    if type(owner).__module__.startswith(_RANDOM_MODULES):
        _refuse_random()
    if isinstance(callee, BuiltinFunctionType | type | _NUMPY_FUNCTION):
        if callee in _HIGHER_ORDER:
            return lambda function, /, *args, **kwargs: callee(convert(function), *args, **kwargs)
        return identity.formatting(callee) if isinstance(owner, str) else SUBSTITUTES.get(callee, callee)
    if isinstance(callee, MethodType):
        return MethodType(convert(callee.__func__), callee.__self__)
    if isinstance(callee, functools.partial):
        return functools.partial(convert(callee.func), *callee.args, **callee.keywords)
    if isinstance(callee, functools._lru_cache_wrapper):
        return functools.partial(_call_memoized, callee)
    method = inspect.getattr_static(type(callee), "__call__", None)
    return MethodType(_convert_function(method), callee) if isinstance(method, FunctionType) else callee


@contextmanager
def rewritten_in_place(functions: Iterable[FunctionType]) -> Iterator[None]:
    """Constructors, properties, operators and callbacks are called by Python, with no call for `convert` to see.

    So while a kernel is traced, the functions that it can reach have their rewritten code. To other threads that is the
    same function.
    """
    with _swap_lock:
        swapped = [each for each in functions if each in _swaps or _swap(each)]
        _swaps.update(swapped)
    try:
        yield
    finally:
        with _swap_lock:
            _swaps.subtract(swapped)
            for function in (each for each in swapped if not _swaps[each]):
                del _swaps[function]
                function.__code__ = OWN_CODE[function]
                del OWN_CODE[function]


def _swap(function: FunctionType) -> bool:
    if (code := _rewritten_code(function)) is None or code.co_freevars != function.__code__.co_freevars:
        return False
    OWN_CODE[function], function.__code__ = function.__code__, code
    return True


def _refuse_random() -> None:
    if (trace := current()) and trace.in_loop:
        raise TraceError("a run-time loop is traced once, so every trip would draw the same; pass the numbers in")


def _rewritten_code(function: FunctionType) -> CodeType | None:
    code = function.__code__
    if not is_authored(function.__globals__):
        return None
    if id(code) not in _rewritten:
        forget = functools.partial(_rewritten.pop, id(code))
        _rewritten[id(code)] = (weakref.ref(code, forget), _rewrite(code, function.__globals__))
    return _rewritten[id(code)][1]


def _convert_function(function: FunctionType) -> Callable[..., Any]:
    if (code := _rewritten_code(function)) is None:
        return _with_converted_globals(function) if is_authored(function.__globals__) else function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return _rebuilt(function, code, function.__globals__, tuple(cells[name] for name in code.co_freevars))


def _call_memoized(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A run-time number cannot be looked up in a cache, so a call that has one goes to the function behind it."""
    is_run_time = any(isinstance(leaf, RunTimeNumber) for _, leaf in leaves((args, kwargs)))
    return (convert(function.__wrapped__) if is_run_time else function)(*args, **kwargs)


class _ConvertedModule:
    def __init__(self, module: ModuleType) -> None:
        self._tw_module = module

    def __getattr__(self, name: str) -> Any:
        return _convert_global(getattr(self._tw_module, name))


def _convert_global(value: Any) -> Any:
    if isinstance(value, ModuleType) and (is_authored(vars(value)) or value.__name__ == "tilefwk"):
        return _ConvertedModule(value)
    if isinstance(value, FunctionType) and is_authored(value.__globals__):
        return functools.wraps(value)(lambda *args, **kwargs: _convert_function(value)(*args, **kwargs))
    return value


def _with_converted_globals(function: FunctionType) -> FunctionType:
    """A function that has no source, as at a prompt, can still call those that have, through its globals."""
    codes, space = list(code_objects(function.__code__)), function.__globals__
    if _is_rewritten(function.__code__) or linecache.getlines(function.__code__.co_filename):
        return function
    if has_instruction(codes, "STORE_GLOBAL", "DELETE_GLOBAL"):  # It would set them in a copy.
        return function
    named = {name: _convert_global(space[name]) for code in codes for name in code.co_names if name in space}
    builtins = {builtin.__name__: SUBSTITUTES[builtin] for builtin in (min, max, len, isinstance)}
    return _rebuilt(function, function.__code__, builtins | space | named, function.__closure__)


def _rebuilt(like: FunctionType, code: CodeType, space: dict[str, Any], closure: Any) -> FunctionType:
    function = FunctionType(code, space, like.__name__, like.__defaults__, closure)
    function.__kwdefaults__ = like.__kwdefaults__
    return function


_HOOKS = ModuleType("hooks")
vars(_HOOKS).update(vars(identity) | vars(expressions), TracedCall=TracedCall, convert=convert, UNSPECIFIED=UNSPECIFIED)


def _with_hooks(constant: Any) -> Any:
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=tuple(map(_with_hooks, constant.co_consts)))
    return _HOOKS if isinstance(constant, str) and constant == _HOOKS_TEXT else constant


def _is_rewritten(code: CodeType) -> bool:
    return any(constant is _HOOKS for constant in code.co_consts)


def remember_source(function: Any) -> None:
    """Read the file now, while it is still the one that was imported."""
    if isinstance(function, FunctionType):
        linecache.checkcache(function.__code__.co_filename)
        linecache.getlines(function.__code__.co_filename, function.__globals__)


@functools.lru_cache(16)
def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def _definitions(tree: ast.AST, code: CodeType) -> Iterator[ast.FunctionDef | ast.Lambda]:
    """Those with the name and the first line of `code`."""
    line, nodes = code.co_firstlineno, [tree]
    for node in nodes:
        first = getattr((getattr(node, "decorator_list", None) or [node])[0], "lineno", line)
        if first <= line <= getattr(node, "end_lineno", line):
            nodes += ast.iter_child_nodes(node)
        start = getattr(node, "name", "<lambda>"), first
        if isinstance(node, ast.FunctionDef | ast.Lambda) and start == (code.co_name, line):
            yield node


def _rewrite(code: CodeType, space: dict[str, Any]) -> CodeType | None:
    """None if the function is already rewritten, or cannot be. It then runs as it is, and raises if it must."""
    if _is_rewritten(code) or code.co_flags & _IS_ASYNC:
        return None
    source = "".join(linecache.getlines(code.co_filename, space))
    for node in _definitions(_parsed(source), code):
        try:
            if _is_same_code(_compile(node, code), code):
                duplicate = pickle.loads(pickle.dumps(node))  # Several times as fast as deepcopy.
                rewritten: CodeType = _with_hooks(_compile(Rewriter().visit(duplicate), code))
                return rewritten
        except SyntaxError:  # Python nests at most 20 blocks, and the rewrite adds some.
            break
    return None


def _compile(node: ast.FunctionDef | ast.Lambda, like: CodeType) -> CodeType:
    """Compile a definition with the free variables of `like`, and in its class, for the sake of private names."""
    owners = like.co_qualname.split(".")
    classes = [name for name, after in itertools.pairwise(owners) if "<locals>" not in (name, after)]
    owner = classes[-1] if classes and classes[-1].isidentifier() else "_"
    module: Any = ast.parse(f"class {owner}:\n def _({', '.join(like.co_freevars)}): pass")
    if isinstance(node, ast.Lambda):
        statement: ast.stmt = ast.copy_location(ast.Expr(node), node)
    else:  # Under another name, so that the function's own stays global or free. Its type parameters are free too.
        statement = copy.copy(node)
        vars(statement).update(name="_tw_function", decorator_list=[], type_params=[])
    module.body[0].body[0].body = [statement]
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(3):  # Down through the class and its method to the definition.
        code = [each for each in code.co_consts if isinstance(each, CodeType) and each.co_name != "__annotate__"][-1]
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)


def _is_same_code(fresh: CodeType, loaded: CodeType) -> bool:
    """Whether the source is what was imported, and not a later edit or another lambda on the line."""
    if any(name.startswith("@py") for code in code_objects(loaded) for name in code.co_names):
        return True  # pytest has rewritten its asserts.
    return fresh.co_varnames == loaded.co_varnames and _outline(fresh) == _outline(loaded)


def _outline(code: CodeType) -> list[str]:
    """The operators, names and constants, which do not depend on what surrounded the definition."""
    outline = []
    for step in (step for each in code_objects(code) for step in dis.get_instructions(each)):
        argument = step.argval
        is_qualified_name = step.opcode in dis.hasconst and isinstance(argument, str) and "<locals>" in argument
        if isinstance(argument, CodeType) or is_qualified_name:
            continue
        if step.opcode in _TOLD_BY_ARGUMENT:
            outline.append(repr(sorted(map(repr, argument)) if isinstance(argument, frozenset) else argument))
        elif step.opname.startswith(_TOLD_BY_NAME):
            outline.append(step.opname)
    return outline


def uses_invert(function: FunctionType) -> bool:
    return has_instruction(code_objects(function.__code__), "UNARY_INVERT")
