"""Field widths that both the instructions' records and the architecture's description state."""

MAX_DMA_ROWS = 4095
MAX_MATRIX_STRIDE = 65535
MAX_DRAINED_COLUMNS = 4095
