"""Field widths that both the instructions' records and the architecture's description state."""

from tilefwk.target.architecture import Img2colLimits

MAX_DMA_ROWS = 4095
MAX_MATRIX_STRIDE = 65535
MAX_STRIP_GAP = 65535
MAX_DRAINED_COLUMNS = 4095
IMG2COL = Img2colLimits(stride=63, field=255, column=65535)  # From the vendor's LoadData_3D. PTO-ISA asserts none.
