// Elements, arithmetic on them, and rounding. Special values follow the vendor's table of them, which is
// docs/zh/api/附录/Memory矢量计算接口边界值汇总.md in asc-devkit.
#ifndef TILEFWK_EMULATOR_NUMBERS_HPP
#define TILEFWK_EMULATOR_NUMBERS_HPP

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "units.hpp"

namespace tw::emulator {
constexpr bool is_float(Type type) { return type <= Type::FLOAT32; }
constexpr bool is_signed(Type type) { return type != Type::UINT8 && type != Type::UINT16 && type != Type::UINT32; }

constexpr int size_of(Type type) {
    constexpr int sizes[] = {1, 1, 1, 2, 2, 4, 1, 1, 2, 2, 4, 4, 8};
    return sizes[int(type)];
}

template <class T> T get(const uint8_t *bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

template <class T> void put(uint8_t *bytes, T value) { std::memcpy(bytes, &value, sizeof value); }

// A binary floating-point format has these, a sign and an exponent.
constexpr int fraction_bits_of(Type type) {
    constexpr int bits[] = {1, 3, 2, 10, 7, 23};
    return bits[int(type)];
}

// e5m2 has infinities and NaNs as float32 does. e4m3 has only the NaN of all ones, and e2m1 neither.
inline float get_minifloat(Type type, uint8_t code) {
    const int width = type == Type::E2M1 ? 3 : 7, places = fraction_bits_of(type), bias = (1 << (width - places - 1)) - 1;
    const int bits = code & ((1 << width) - 1), exponent = bits >> places, fraction = bits & ((1 << places) - 1);
    float size = std::ldexp(float(fraction | (exponent != 0) << places), std::max(exponent, 1) - bias - places);
    if (type == Type::E5M2 && exponent == 31) size = fraction ? NAN : INFINITY;
    if (type == Type::E4M3 && bits == 0x7f) size = NAN;
    return code >> width & 1 ? -size : size;
}

inline float get_scale(uint8_t code) { return code == 0xff ? NAN : std::ldexp(1.0f, code - 127); }

inline float get_float(Type type, const uint8_t *bytes) {
    if (type == Type::FLOAT32) return get<float>(bytes);
    if (type < Type::FLOAT16) return get_minifloat(type, *bytes);
    const uint32_t bits = get<uint16_t>(bytes);
    if (type == Type::BFLOAT16) return std::bit_cast<float>(bits << 16);
    const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    const uint32_t wide_exponent = exponent == 31 ? 255 : exponent + 127 - 15;
    const float size = exponent ? std::bit_cast<float>(wide_exponent << 23 | fraction << 13) : fraction * 0x1p-24f;
    return bits >> 15 ? -size : size;
}

inline int64_t get_integer(Type type, const uint8_t *bytes) {
    switch (type) {
    case Type::INT8: return get<int8_t>(bytes);
    case Type::UINT8: return get<uint8_t>(bytes);
    case Type::INT16: return get<int16_t>(bytes);
    case Type::UINT16: return get<uint16_t>(bytes);
    case Type::INT32: return get<int32_t>(bytes);
    case Type::UINT32: return get<uint32_t>(bytes);
    default: return get<int64_t>(bytes);
    }
}

// Keeps the low bits.
inline void put_integer(Type type, uint8_t *bytes, int64_t value) {
    switch (size_of(type)) {
    case 1: return put<uint8_t>(bytes, value);
    case 2: return put<uint16_t>(bytes, value);
    case 4: return put<uint32_t>(bytes, value);
    default: return put(bytes, value);
    }
}

inline int64_t saturated(Type type, int64_t value) {
    if (type == Type::INT64) return value;
    const int64_t most = (int64_t(1) << (8 * size_of(type) - is_signed(type))) - 1;
    return std::clamp<int64_t>(value, is_signed(type) ? -most - 1 : 0, most);
}

inline float whole(float value, Rounding rounding) {
    switch (rounding) {
    case Rounding::ROUND: return std::round(value);
    case Rounding::FLOOR: return std::floor(value);
    case Rounding::CEIL: return std::ceil(value);
    case Rounding::TRUNC: return std::trunc(value);
    default: return std::nearbyint(value);
    }
}

// NaN gives 0.
inline int64_t to_integer(float value, Rounding rounding) {
    if (value != value) return 0;
    return value >= 0x1p63f ? INT64_MAX : value <= -0x1p63f ? INT64_MIN : int64_t(whole(value, rounding));
}

// A binary floating-point format. Its bit patterns count up with the magnitude, so rounding outwards adds one.
struct Format {
    int exponent_bits, fraction_bits;
    bool is_finite; // Then a NaN stands for whatever is too large.

    explicit constexpr Format(Type type)
        : exponent_bits(8 * size_of(type) - 1 - fraction_bits_of(type)), fraction_bits(fraction_bits_of(type)),
          is_finite(type == Type::E4M3) {}
    constexpr uint32_t nan() const { return sign(true) - 1; }
    constexpr uint32_t infinity() const { return is_finite ? nan() : ((1u << exponent_bits) - 1) << fraction_bits; }
    constexpr uint32_t sign(bool negative) const { return uint32_t(negative) << (exponent_bits + fraction_bits); }

    // The bits of `digits` * 2^`power`, without the sign.
    uint32_t magnitude(bool negative, uint64_t digits, int power, Rounding rounding) const {
        if (digits == 0) return 0;
        const int least = 2 - (1 << (exponent_bits - 1));
        const int exponent = std::max(int(std::bit_width(digits)) - 1 + power, least);
        const int dropped = std::min(exponent - fraction_bits - power, 63);
        uint64_t bits = uint64_t(exponent - least) << fraction_bits;
        bits += dropped > 0 ? digits >> dropped : digits << -dropped;
        const bool to_nearest = rounding == Rounding::RINT || rounding == Rounding::ROUND;
        const bool outwards = rounding == (negative ? Rounding::FLOOR : Rounding::CEIL);
        if (bits >= infinity()) return infinity() - !(to_nearest || outwards);
        if (dropped <= 0) return bits;
        const uint64_t tie = uint64_t(1) << (dropped - 1), rest = digits & (2 * tie - 1);
        if (to_nearest) return bits + (rest > tie || (rest == tie && (rounding == Rounding::ROUND || bits & 1)));
        return rounding == Rounding::ODD ? bits | (rest != 0) : bits + (outwards && rest != 0);
    }
};

// Unless bit 48 of CTRL is set, a narrower float has no infinities and no NaN.
inline void put_float(Type type, uint8_t *bytes, float value, Rounding rounding, uint64_t control) {
    if (type == Type::FLOAT32) return put(bytes, value);
    const Format format(type);
    const bool saturates = !(control >> 48 & 1), negative = std::signbit(value);
    if (value != value) return put_integer(type, bytes, saturates ? 0 : format.nan());
    const uint32_t wide = std::bit_cast<uint32_t>(value), exponent = wide >> 23 & 255;
    const uint32_t digits = (wide & 0x7fffff) | (exponent != 0) << 23;
    const int power = std::max<int>(exponent, 1) - 127 - 23;
    const uint32_t size = exponent == 255 ? format.infinity() : format.magnitude(negative, digits, power, rounding);
    put_integer(type, bytes, format.sign(negative) | std::min(size, format.infinity() - saturates));
}

inline void put_integer_as_float(Type type, uint8_t *bytes, int64_t value, Rounding rounding) {
    const Format format(type);
    const uint64_t digits = value < 0 ? -uint64_t(value) : value;
    put_integer(type, bytes, format.sign(value < 0) | format.magnitude(value < 0, digits, 0, rounding));
}

// Maxima and minima propagate NaN, and take +0 to be above -0.
inline float apply(Function function, float a, float b) {
    switch (function) {
    case Function::ADD: return a + b;
    case Function::SUB: return a - b;
    case Function::MUL: return a * b;
    case Function::DIV: return a / b;
    case Function::MAX: return a != a || a > b || (a == b && std::signbit(b)) ? a : b;
    case Function::MIN: return a != a || a < b || (a == b && std::signbit(a)) ? a : b;
    case Function::ABS: return std::fabs(a);
    case Function::EXP: return std::exp(a);
    case Function::LN: return std::log(a);
    case Function::SQRT: return std::sqrt(a);
    default: unimplemented("a bitwise instruction on floats");
    }
}

// Integers wrap around.
inline int64_t apply(Function function, int64_t a, int64_t b) {
    switch (function) {
    case Function::ADD: return a + b;
    case Function::SUB: return a - b;
    case Function::MUL: return uint64_t(a) * b;
    case Function::MAX: return std::max(a, b);
    case Function::MIN: return std::min(a, b);
    case Function::AND: return a & b;
    case Function::OR: return a | b;
    case Function::NOT: return ~a;
    case Function::SHL: return uint64_t(a) << b;
    case Function::SHR: return a >> b;
    default: unimplemented("this instruction on integers");
    }
}

// float32 has over twice the digits of float16, so rounding through it gives what rounding once would.
inline void apply(Function function, Type type, uint8_t *result, const uint8_t *a, const uint8_t *b, uint64_t control) {
    if (!is_float(type)) return put_integer(type, result, apply(function, get_integer(type, a), get_integer(type, b)));
    put_float(type, result, apply(function, get_float(type, a), get_float(type, b)), Rounding::RINT, control);
}

// No relation holds with a NaN, not even inequality.
template <class T> bool holds(Relation relation, T a, T b) {
    switch (relation) {
    case Relation::EQ: return a == b;
    case Relation::NE: return a < b || a > b;
    case Relation::LT: return a < b;
    case Relation::LE: return a <= b;
    case Relation::GT: return a > b;
    default: return a >= b;
    }
}

inline bool holds(Relation relation, Type type, const uint8_t *a, const uint8_t *b) {
    return is_float(type) ? holds(relation, get_float(type, a), get_float(type, b))
                          : holds(relation, get_integer(type, a), get_integer(type, b));
}

// Unless bit 59 of CTRL is set, a conversion to an integer saturates. Rounding to a whole float32 never gives -0.
inline void convert_one(Type to, uint8_t *result, Type from, const uint8_t *source, Rounding rounding,
                        uint64_t control) {
    if (!is_float(to)) {
        const int64_t value =
            is_float(from) ? to_integer(get_float(from, source), rounding) : get_integer(from, source);
        put_integer(to, result, control >> 59 & 1 ? value : saturated(to, value));
    } else if (!is_float(from)) {
        put_integer_as_float(to, result, get_integer(from, source), rounding);
    } else {
        const float value = get_float(from, source);
        put_float(to, result, to == from ? whole(value, rounding) + 0.0f : value, rounding, control);
    }
}
} // namespace tw::emulator

#endif
