// The types and tags that bisheng adds for the 950. `half` and `bfloat16_t` come before this.
#ifndef TILEFWK_EMULATOR_DIALECT_A5_HPP
#define TILEFWK_EMULATOR_DIALECT_A5_HPP

#include <type_traits>

#include "registers.hpp"

// Enumerations, because a class cannot be copied out of an address space.
enum float8_e4m3_t : uint8_t {};
enum float8_e5m2_t : uint8_t {};
enum float8_e8m0_t : uint8_t {};
enum hifloat8_t : uint8_t {};
enum float4_e2m1x2_t : uint8_t {};
enum float4_e1m2x2_t : uint8_t {};

// reg/reg_data_types/data_type_definition
namespace tw::emulator {
enum class Int4Pair : uint8_t {};

template <class T> struct Vector : Register {
    using Element = T;
    Vector() = default;
    explicit Vector(const Register &bits) : Register(bits) {}
};
} // namespace tw::emulator

#define TW_VECTOR_OF(name, T) using vector_##name = tw::emulator::Vector<T>;
TW_VECTOR_OF(f32, float) TW_VECTOR_OF(f16, half) TW_VECTOR_OF(bf16, bfloat16_t) TW_VECTOR_OF(bool, bool)
TW_VECTOR_OF(s8, int8_t) TW_VECTOR_OF(s16, int16_t) TW_VECTOR_OF(s32, int32_t) TW_VECTOR_OF(s64, int64_t)
TW_VECTOR_OF(u8, uint8_t) TW_VECTOR_OF(u16, uint16_t) TW_VECTOR_OF(u32, uint32_t) TW_VECTOR_OF(u64, uint64_t)
TW_VECTOR_OF(f8e4m3, float8_e4m3_t) TW_VECTOR_OF(f8e5m2, float8_e5m2_t) TW_VECTOR_OF(f8e8m0, float8_e8m0_t)
TW_VECTOR_OF(hif8, hifloat8_t) TW_VECTOR_OF(f4e2m1x2, float4_e2m1x2_t) TW_VECTOR_OF(f4e1m2x2, float4_e1m2x2_t)
TW_VECTOR_OF(s4x2, tw::emulator::Int4Pair)
struct vector_align {};
struct vector_address {};
constexpr int CCE_VL = 256, ELE_CNT_B8 = 256, ELE_CNT_B16 = 128, ELE_CNT_B32 = 64;

// A mode is a tag, with a type of its own.
template <auto Value> using tw_tag = std::integral_constant<decltype(Value), Value>;
#define TW_TAG(name, value) constexpr tw_tag<value> name;

#define TW_LOAD(name) TW_TAG(name, Dist::DIST_##name)
TW_LOAD(NORM) TW_LOAD(US) TW_LOAD(PK) TW_LOAD(BLK) TW_LOAD(UNPK_B8) TW_LOAD(UNPK_B16) TW_LOAD(UNPK_B32)
TW_LOAD(UNPK4_B8) TW_LOAD(DINTLV_B8) TW_LOAD(DINTLV_B16) TW_LOAD(DINTLV_B32) TW_LOAD(BRC_B8) TW_LOAD(BRC_B16)
TW_LOAD(BRC_B32) TW_LOAD(E2B_B16) TW_LOAD(E2B_B32)

#define TW_STORE(name) TW_TAG(name, DistVST::DIST_##name)
TW_STORE(NORM_B8) TW_STORE(NORM_B16) TW_STORE(NORM_B32) TW_STORE(ONEPT_B32) TW_STORE(PK_B16) TW_STORE(PK_B32)
TW_STORE(PK_B64) TW_STORE(PK4_B32) TW_STORE(INTLV_B32)

namespace tw::emulator {
enum class Part { FIRST, SECOND, THIRD, FOURTH };
enum class Half { LOWER, HIGHER };
enum class Flag {
    POST_UPDATE, RS_DISABLE, RS_ENABLE, INC_ORDER, DEC_ORDER, POS_LOWEST, VST_VLD, VLD_VST, VST_VST, BIN_0, BIN_1
};
enum class Pattern { ALL, ALLF, H, VL1, VL8, VL16, VL32 };
} // namespace tw::emulator
enum class Spr { AR = 74 };

TW_TAG(MODE_ZEROING, tw::emulator::Masking::ZEROING) TW_TAG(MODE_MERGING, tw::emulator::Masking::MERGING)
TW_TAG(MODE_STORED, tw::emulator::Masking::STORED) TW_TAG(SPR_AR, Spr::AR)
TW_TAG(PART_EVEN, tw::emulator::Part::FIRST) TW_TAG(PART_ODD, tw::emulator::Part::SECOND)
TW_TAG(PART_P0, tw::emulator::Part::FIRST) TW_TAG(PART_P1, tw::emulator::Part::SECOND)
TW_TAG(PART_P2, tw::emulator::Part::THIRD) TW_TAG(PART_P3, tw::emulator::Part::FOURTH)
TW_TAG(LOWER, tw::emulator::Half::LOWER) TW_TAG(HIGHER, tw::emulator::Half::HIGHER)
TW_TAG(Bin_N0, tw::emulator::Flag::BIN_0) TW_TAG(Bin_N1, tw::emulator::Flag::BIN_1)

#define TW_FLAG(name) TW_TAG(name, tw::emulator::Flag::name)
TW_FLAG(POST_UPDATE) TW_FLAG(RS_DISABLE) TW_FLAG(RS_ENABLE) TW_FLAG(INC_ORDER) TW_FLAG(POS_LOWEST) TW_FLAG(VST_VLD)
TW_FLAG(VST_VST) TW_FLAG(VLD_VST) TW_FLAG(DEC_ORDER)

#define TW_PATTERN(name) TW_TAG(PAT_##name, tw::emulator::Pattern::name)
TW_PATTERN(ALL) TW_PATTERN(ALLF) TW_PATTERN(H) TW_PATTERN(VL1) TW_PATTERN(VL8) TW_PATTERN(VL16) TW_PATTERN(VL32)

#define TW_ROUNDING(letter, rounding)                                         \
    namespace __cce_simd {                                                    \
    using Round##letter##Type = tw_tag<tw::emulator::Rounding::rounding>;     \
    }                                                                         \
    constexpr __cce_simd::Round##letter##Type ROUND_##letter;
TW_ROUNDING(R, RINT) TW_ROUNDING(A, ROUND) TW_ROUNDING(F, FLOOR) TW_ROUNDING(C, CEIL) TW_ROUNDING(Z, TRUNC)
TW_ROUNDING(O, ODD)

// Threads, which no instruction of tilefwk starts.
#define __simt_callee__
#define __simt_vf__
#define LAUNCH_BOUND(threads)
namespace cce {
struct dim3 {
    uint32_t x, y = 1, z = 1;
};
template <auto Function, class... Operands> void async_invoke(dim3, Operands...) {
    tw::emulator::unimplemented("threads");
}
} // namespace cce
constexpr cce::dim3 threadIdx = {};

#endif
