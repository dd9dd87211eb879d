"""Later calls of a ragged matmul on the simulator, against NumPy with as many threads. Times are by the clock.

python -m benchmarks.threads
"""

from functools import partial
from timeit import repeat

from threadpoolctl import threadpool_limits

import tilefwk as tw
from benchmarks.peers.workloads import inputs, matmul

if __name__ == "__main__":
    operands, kernel = inputs("matmul", (1000, 1000)), tw.jit(lambda a, b: a @ b)
    print("| Matmul 1000³, threads | NumPy, ms | Later calls, ms | Over NumPy's time |\n|--:|--:|--:|--:|")
    for threads in (1, 2):
        with threadpool_limits(threads):
            numpys, ours = (min(repeat(partial(each, *operands), number=1, repeat=12)) for each in (matmul, kernel))
        print(f"| {threads} | {1e3 * numpys:.1f} | {1e3 * ours:.1f} | {ours / numpys:.1f} |")
