"""A newcomer's mistakes. What Python prints for each has the line, the numbers and a remedy, and little else."""

import runpy
import traceback
from pathlib import Path

import pytest

import tilefwk as tw

PACKAGE = str(Path(tw.__file__).parent)

SCRIPT = """\
import math, pathlib
import numpy as np
import tilefwk as tw

@tw.jit
def kernel(x: tw.Tensor[tw.float32, "M", 64], ids: tw.Tensor[tw.int32, 2], n: int):
    {inside}
    return x + 1

x, ids = np.ones((4, 64), np.float32), np.int32([1, 9])
{outside}
"""

IN_A_KERNEL = {
    "x = x @ x": "cannot matmul [4, 64] by [4, 64]: the inner sizes 64 and 4 must be equal; to multiply by a",
    "x = x - tw.max(x, axis=1)": "[4, 64] with [4]: axes line up from the last, so keep a reduced axis with keepdims",
    "x = x.reshape(-1, 48)": "there are 256 elements, not a multiple of 48; slice or tw.pad",
    "x = x * x.shape[2]": "no axis 2 in the shape [M, 64], which has rank 2",
    "x = x[:8] + tw.zeros([8, 64])": "[4, 64] with [8, 64]: a slice or a view ends where its tensor does",
    "x = x[:, 64]": "index 64 is out of range for an axis of size 64",
    "x = x[: x.shape[0] / 2]": "divide with // or tw.ceil_div",
    "x = x[x > 0]": "use tw.where",
    "if x > 0: x = -x": "the shape is [M, 64]; for each element, use tw.where",
    "x = max(x, 0)": "tw.maximum",
    "x = tw.where(x > 0 and x < 1, x, 0)": "& and |",
    "x = math.exp(x)": "another tw op",
    "for row in x: pass": "the length M is known only at run time; use t.shape[0], and tw.loop",
    "x = np.concatenate([x, x])": "use tw ops in place of NumPy's",
    "x = np.zeros(x.shape)": "tw.zeros",
    "x = tw.zeros(4, 64)": "64 is in the place of the dtype; give a shape as one list",
    "ids /= 2": "float32, which cannot be put back in int32; make a new tensor",
    "x = x.astype(np.float64)": "Ascend has no float64; convert with x.astype(np.float32)",
    "x = x.astype('fp16')": "use one of bool, int8",
    "x = x.to(tw.float16)": "write x.astype(tw.float16)",
    "x = x.float()": "write x.astype(tw.float32)",
    "x = x.exp()": "write tw.exp(x, ...)",
    "x = x.view(-1)": "write x.reshape(shape)",
    "x = x * x.size(0)": "write x.shape[axis]",
    "x = tw.sum(x, dim=1)": "write axis= for dim=",
    "x = x.sum(1, keepdim=True)": "write keepdims= for keepdim=",
    "x = tw.softmax(x)": "write tw.nn.softmax",
    "x = tw.transpose(x)": "write x.T, x.mT or tw.permute_dims",
    "import torch; x = torch.relu(x)": "use tw ops, or import a model with tw.from_torch",
    "x = x * tw.get_tensor_data(x, [0, 0])": "for integers, not float32; index the tensor",
    "x = tw.nn.linear(x, x.T)": "the inner sizes 64 and 4 must be equal",
    "x = tw.nn.attention(x, x, x)": "q must have the axes [batch, heads, seq, dim], but its shape is [M, 64]",
    "x = tw.nn.embedding(ids, x)": "index 9 is out of range for an axis of size 4",
    "with tw.tiling(vec=(4096, 64)): return tw.nn.softmax(x)": "bytes of UB, which has 188416; vec=(",
}

OUTSIDE = {
    "kernel(np.ones((4, 64)), ids, 1)": "the argument x: Ascend has no float64; convert with x.astype(np.float32)",
    "kernel(x.astype(np.float16), ids, 1)": "x must be float32, but is float16; convert it with astype",
    "kernel(x.tolist(), ids, 1)": "x must be a tensor, not a list; make one with np.asarray",
    "kernel(x[0], ids, 1)": "x must have rank 2, [M, 64], but has shape [64]",
    "kernel(x, ids, 2.5)": "n must be an int, not 2.5",
    "kernel(x, ids)": "kernel(x, ids, n): missing a required argument: 'n'",
    "kernel.profile(x, ids, 1)": "write kernel.compile(*args).profile",
    "kernel.with_options(device='npu')": "no option 'device'; the options are target, backend, check",
    "tw.jit(target='910B')": "choose one of 910B1, 910B2",
    "tw.jit(lambda y: y + 1).compile()": "y has no annotation to compile from; pass an example",
    "tw.Tensor['M', 64]": "starts with a dtype, not 'M': tw.Tensor[tw.float32",
    "tw.Tensor[tw.float32, ['M', 64]]": "['M', 64] is not a size; give an int, a name or -1 for each axis",
    "tw.Tensor[tw.float32, None, 64]": "None is not a size; give an int, a name or -1",
    "tw.Tensor[tw.float32, '2*M']": "write 2 * tw.symbol(",
    "tw.Tensor[tw.float64, 'M']": "write tw.float32, since Ascend has no float64",
    "tw.Tensor(x)": "to wrap an array, use tw.from_dlpack",
    "tw.Tensor([4, 64], tw.float32)": "tw.Tensor(tw.float32, [4, 64])",
    "tw.parse(pathlib.Path('kernel.tiles'))": "pass Path(file).read_text()",
}


@pytest.mark.parametrize(("line", "message"), (IN_A_KERNEL | OUTSIDE).items(), ids=[*IN_A_KERNEL, *OUTSIDE])
def test_a_mistake_is_explained(line, message, tmp_path):
    inside, outside, number = (line, "kernel(x, ids, 1)", 7) if line in IN_A_KERNEL else ("", line, 11)
    script = tmp_path / "mine.py"
    script.write_text(SCRIPT.format(inside=inside, outside=outside))
    with pytest.raises((tw.Error, TypeError, AttributeError)) as caught:
        runpy.run_path(str(script))
    error, frames = caught.value, traceback.extract_tb(caught.tb)
    report = "".join(traceback.format_exception_only(error))
    assert message in report
    assert len(report) < 400 + len(str(script)) and report.count("\n") <= 2
    assert sum(frame.filename.startswith(PACKAGE) for frame in frames) <= 2
    assert error.__context__ is None or error.__suppress_context__
    mine = [frame.lineno for frame in frames if frame.filename == str(script)]
    assert (error.location.line if getattr(error, "location", None) else mine[-1]) == number
    assert PACKAGE not in report
