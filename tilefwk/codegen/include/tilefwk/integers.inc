// Index arithmetic with the meaning it has in Python. Included once for kernels and once for the host.
TW_INLINE int64_t floor_div(int64_t a, int64_t b) { return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
TW_INLINE int64_t floor_mod(int64_t a, int64_t b) { return b ? a % b + (a % b != 0 && (a < 0) != (b < 0)) * b : 0; }
TW_INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
TW_INLINE int64_t max64(int64_t a, int64_t b) { return a < b ? b : a; }
