// Index arithmetic with the meaning it has in Python. Included once for kernels and once for the host.
// TW_INLINE is the includer's to define. A zero divisor gives 0 rather than a trap: programs guard their divisions, and
// a kernel that has failed a guard runs on to its end.
TW_INLINE int64_t floor_div(int64_t a, int64_t b) { return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
TW_INLINE int64_t floor_mod(int64_t a, int64_t b) { return b ? a % b + (a % b != 0 && (a < 0) != (b < 0)) * b : 0; }
TW_INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
TW_INLINE int64_t max64(int64_t a, int64_t b) { return a < b ? b : a; }
TW_INLINE int64_t and64(int64_t a, int64_t b) { return a & b; }
TW_INLINE int64_t or64(int64_t a, int64_t b) { return a | b; }
TW_INLINE int64_t xor64(int64_t a, int64_t b) { return a ^ b; }
TW_INLINE int64_t bit_length64(int64_t a) {
  int64_t count = 0;
  for (; a != 0; a /= 2) ++count;
  return count;
}
TW_INLINE int64_t power64(int64_t a, int64_t b) {
  if (b < 0 || (b > 0 && a == INT64_MIN)) return 0;
  if (a == 2) return b > 62 ? 0 : int64_t(1) << b;
  if (a >= -1 && a <= 1) return b == 0 ? 1 : b % 2 ? a : a * a;
  int64_t result = 1;
  for (; b > 0 && result != 0; --b) result = max64(result, -result) > INT64_MAX / max64(a, -a) ? 0 : result * a;
  return result;
}
TW_INLINE int64_t gcd64(int64_t a, int64_t b) {
  for (int64_t rest = 0; b != 0; a = b, b = rest) rest = b == -1 ? 0 : a % b;
  return max64(a, -a);
}
TW_INLINE int64_t isqrt64(int64_t a) {
  int64_t root = 0;
  for (int64_t bit = int64_t(1) << 31; bit > 0; bit /= 2) root += root + bit <= a / (root + bit) ? bit : 0;
  return root;
}
