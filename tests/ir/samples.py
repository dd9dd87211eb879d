"""Hand-written IR text that uses every statement, exactly as it prints."""

GRAPH = r"""tilefwk graph 1
file model.py = "/home/ada/model.py"

program sample with written=[out]
size M: int[1..]
size K: int[16..4096, multiple_of=16]
param x: float32[M, 4]
param w: float16[K, 20, format=NZ] with policy=prefetch
param lens: int32[M]
param out: float32[M, 4]
param limit: int
param scale: float
result total: float32[1, 4]
constant bias: float32[4] = [0.1, -0.0, inf, 3.0]

body {
  %zero: float32[1, 4] = full(dtype=float32, shape=[1, 4], value=0.0)  @ model.py:3
  for i: int[0..] in range(0, M, 1) carry %acc: float32[1, 4] = %zero, seen: int[0..] = 0 with unroll=2 {  @ model.py:4
    let n: int[-2147483648..2147483647] = read(%lens, [i])  @ model.py:5
    require limit >= n, bounds, "{} is over {}", values=[n, limit]  @ model.py:5
    if n > 0 {  @ model.py:6
      %row: float32[1, 4] = slice(%x, starts=[i, 0], extents=[1, 4], steps=[1, 1])  @ model.py:7
      %0: float32[1, 4] = map(%acc, %row, function=add) with tiling=Tiling(vec=[1, 64])  @ model.py:7
      yield %0, seen + 1
    } else {
      yield %acc, seen
    } -> %1: float32[1, 4], next: int[0..]
    yield %1, next
  } -> %sum: float32[1, 4], count: int[0..]
  show "the sum", %sum  @ model.py:8
  %2: float32[M, 4] = full(dtype=float32, shape=[M, 4], value=scale)  @ model.py:9
  %3: float32[M, 4] = full(dtype=float32, shape=[M, 4], value=count)  @ model.py:9
  %4: float32[M, 4] = map(%2, %3, function=multiply)  @ model.py:9
  return %sum, %4
}
"""

TILES = r"""tilefwk tiles 1
target "910B2"

program double
size M: int[0..]
param x: float32[M, 64]
param lens: int32[1]
param scale: float
result y: float32[M, 64]
workspace M * 256
temporary spare, offset=0, size=M * 256

kernel scale_rows(x, y, rows: int[0..], scale: float) {  @ double.py:2
  symbol i: int[0..]
  slot a, UB, size=2048, addresses=[0, 2048], phase=i % 2
  vector {
    for i: int[0..] in range(block, (rows + 7) // 8, blocks) {  @ double.py:3
      iteration [i], shared=[y]  @ double.py:3
      let n: int[..8] = min(8, rows - i * 8)  @ double.py:3
      load UB(a, float32[8, 64], valid=[n, 64]), GM(x, float32[n, 64], offset=i * 512, stride=64)  @ double.py:3
      set_flag MTE2, V, 0  @ double.py:3
      wait_flag MTE2, V, 0  @ double.py:3
      muls UB(a, float32[8, 64], valid=[n, 64]), UB(a, float32[8, 64], valid=[n, 64]), scale  @ double.py:3
      pipe_barrier V  @ double.py:3
      adds UB(a, float32[8, 64], valid=[n, 64]), UB(a, float32[8, 64], valid=[n, 64]), -0.0  @ double.py:3
      set_flag V, MTE3, 0  @ double.py:3
      wait_flag V, MTE3, 0  @ double.py:3
      store GM(y, float32[n, 64], offset=i * 512, stride=64), UB(a, float32[8, 64], valid=[n, 64])  @ double.py:3
      set_flag MTE3, MTE2, 0  @ double.py:3
      wait_flag MTE3, MTE2, 0  @ double.py:3
    }
  }
}

kernel handshake(i: int[-5..5]) {  @ double.py:4
  cube {
    set_flag cross FIX, other_kind, 0  @ double.py:4
  }
  vector {
    wait_flag cross 0  @ double.py:4
  }
}

host {
  let wanted: int = read(lens, int32, offset=0)  @ double.py:1
  require wanted >= 0, shape, "a length of {}", values=[wanted]  @ double.py:1
  if M > 0 and wanted != 1 {  @ double.py:2
    launch scale_rows, blocks=min(48, (M + 7) // 8), buffers=[x, y], scalars=[M, scale]  @ double.py:2
  } else {
    launch handshake, blocks=1, buffers=[], scalars=[-1]  @ double.py:4
  }
  print "the result", y, float32[M, 64]  @ double.py:5
}
"""
