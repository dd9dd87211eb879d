// Python's float arithmetic, on the bits of doubles. Only the host has it. Nothing here traps: guards come first.
inline double double_from(int64_t bits) {
  volatile double value = __builtin_bit_cast(double, bits);  // So that no product is fused into a sum.
  return value;
}
inline int64_t double_bits(double value) { return __builtin_bit_cast(int64_t, value); }

inline int64_t double_from_int(int64_t a) { return double_bits(double(a)); }
inline int64_t double_to_int(int64_t bits) {
  const double a = double_from(bits);
  return a != a ? 0 : a >= 0x1p63 ? INT64_MAX : a <= -0x1p63 ? -INT64_MAX : int64_t(a);
}
inline int64_t double_from_float32(int64_t bits) { return double_bits(__builtin_bit_cast(float, int32_t(bits))); }
inline int64_t double_to_float32(int64_t bits) { return __builtin_bit_cast(int32_t, float(double_from(bits))); }

// As in Python, the exact value is rounded in decimal. Past 323 digits that changes no double.
inline int64_t double_round_to(int64_t bits, int64_t digits) {
  char text[640];
  if (digits > 323) return bits;
  snprintf(text, sizeof text, "%.*f", int(max64(digits, 0)), double_from(bits));
  return double_bits(strtod(text, nullptr));
}

// These two follow the sign of the divisor, and agree with each other.
inline double python_remainder(double a, double b) {
  const double rest = __builtin_fmod(a, b);
  return rest == 0 ? __builtin_copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
inline double python_floor_divide(double a, double b) {
  if (b == 0) return a / b;
  const double rest = __builtin_fmod(a, b), nearly = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  const double below = __builtin_floor(nearly);
  return nearly == 0 ? __builtin_copysign(0, a / b) : below + (nearly - below > 0.5);
}

#define TW_UNARY(name, function) \
  inline int64_t double_##name(int64_t a) { return double_bits(__builtin_##function(double_from(a))); }
#define TW_BINARY(name, result)                        \
  inline int64_t double_##name(int64_t x, int64_t y) { \
    const double a = double_from(x), b = double_from(y); \
    return result;                                     \
  }
TW_UNARY(abs, fabs) TW_UNARY(floor, floor) TW_UNARY(ceil, ceil) TW_UNARY(trunc, trunc) TW_UNARY(round, nearbyint)
TW_UNARY(sqrt, sqrt) TW_UNARY(exp, exp) TW_UNARY(expm1, expm1)
TW_UNARY(log, log) TW_UNARY(log2, log2) TW_UNARY(log10, log10) TW_UNARY(log1p, log1p)
TW_UNARY(sin, sin) TW_UNARY(cos, cos) TW_UNARY(tan, tan) TW_UNARY(tanh, tanh)
TW_BINARY(less, a < b) TW_BINARY(less_equal, a <= b) TW_BINARY(equal, a == b)
TW_BINARY(add, double_bits(a + b)) TW_BINARY(subtract, double_bits(a - b))
TW_BINARY(multiply, double_bits(a * b)) TW_BINARY(divide, double_bits(a / b))
TW_BINARY(floor_divide, double_bits(python_floor_divide(a, b))) TW_BINARY(remainder, double_bits(python_remainder(a, b)))
TW_BINARY(pow, double_bits(__builtin_pow(a, b))) TW_BINARY(copysign, double_bits(__builtin_copysign(a, b)))
#undef TW_UNARY
#undef TW_BINARY
