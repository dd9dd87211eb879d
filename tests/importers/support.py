import torch
from torch.utils import _pytree as pytree

import tilefwk as tw


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def as_module(function):
    return function.eval() if isinstance(function, torch.nn.Module) else Function(function)


def export(function, *args, dynamic=None):
    """`dynamic` has, for each argument, the axes that are."""
    module = as_module(function)
    shapes = dynamic and tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic)
    if shapes and isinstance(module, Function):
        shapes = (shapes,)
    with torch.no_grad():
        return torch.export.export(module, args, dynamic_shapes=shapes)


def assert_same(ours, theirs, tolerance=2e-5):
    assert pytree.tree_structure(ours) == pytree.tree_structure(theirs)
    leaves = pytree.tree_leaves(ours), pytree.tree_leaves(theirs)
    for got, expected in zip(*leaves, strict=True):
        if isinstance(expected, torch.Tensor):
            loose = tolerance if expected.is_floating_point() else 0
            torch.testing.assert_close(got, expected, rtol=loose, atol=loose, equal_nan=True)
        else:
            assert got == expected


def check(function, *args, tolerance=2e-5, **options):
    program = tw.from_torch(export(function, *args), **options)
    with torch.no_grad():
        assert_same(program(*args), function(*args), tolerance)
    return program


def compiled(function, dynamic=False, fullgraph=True, **options):
    """And a list that gains each program, with its arguments, as it is called."""
    torch._dynamo.reset()
    calls = []
    options["on_call"] = lambda program, arguments: calls.append((program, arguments))
    return torch.compile(function, backend="tilefwk", dynamic=dynamic, fullgraph=fullgraph, options=options), calls
