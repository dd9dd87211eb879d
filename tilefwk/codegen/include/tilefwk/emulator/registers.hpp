// The vector unit of the 950, which loads, computes and stores registers of 256 bytes.
//
// A load takes a whole register, so it often passes the end of a row, into bytes that another pipe may be writing or
// that UB does not have. So each byte of a register knows which bytes of UB it was made from, and those count as read
// only when it is stored.
#ifndef TILEFWK_EMULATOR_REGISTERS_HPP
#define TILEFWK_EMULATOR_REGISTERS_HPP

#include "units.hpp"

// How a load spreads elements over a register, and how a store collects them. PTO-ISA numbers the stores so too.
enum class Dist {
    DIST_NORM, DIST_US, DIST_PK, DIST_BLK, DIST_UNPK_B8, DIST_UNPK_B16, DIST_UNPK_B32, DIST_UNPK4_B8, DIST_DINTLV_B8,
    DIST_DINTLV_B16, DIST_DINTLV_B32, DIST_BRC_B8, DIST_BRC_B16, DIST_BRC_B32, DIST_E2B_B16, DIST_E2B_B32
};
enum class DistVST {
    DIST_NORM_B8, DIST_NORM_B16, DIST_NORM_B32, DIST_ONEPT_B8, DIST_ONEPT_B16, DIST_ONEPT_B32, DIST_PK_B16, DIST_PK_B32,
    DIST_INTLV_B8, DIST_INTLV_B16, DIST_PK_B64, DIST_INTLV_B32, DIST_PK4_B32
};

namespace tw::emulator {
constexpr int REGISTER = 256;

// A predicate is one too, with a byte for each of its bits. A lane goes by the bit of its first byte.
struct Register {
    uint8_t bytes[REGISTER];
    uint32_t origins[REGISTER];

    Register(); // NaN patterns.
};

enum class Masking { ZEROING, MERGING, STORED };

// One builtin on the lanes that a predicate leaves. The others become zero, unless it merges.
struct Masked {
    Type type; // Of the sources.
    const Register &predicate;
    Masking masking = Masking::ZEROING;
};

void begin_vector_function();
void order_loads_after_stores();

// ---- Between UB and registers

void load_register(Register &dst, const void *src, int size, Dist dist);
void load_deinterleaved(Register &even, Register &odd, const void *src, Dist dist);
void load_unaligned(Register &dst, const void *src, int size);
void load_predicate(Register &dst, const void *src, Dist dist);
void gather_lanes(Register &dst, const void *base, int size, const Register &indices, int width, const Register &mask);
void store_register(const Register &src, const void *dst, DistVST dist, const Register &mask);
void store_blocks(const Register &src, const void *dst, int size, int64_t block_stride, const Register &mask);
void store_predicate(const Register &src, const void *dst, Dist dist);
void store_squeezed(const Register &src, const void *base);
void scatter_lanes(const Register &src, const void *base, int size, const Register &indices, int width,
                   const Register &mask);

// ---- Between registers. `size` is that of a lane.

void set_first_lanes(Register &predicate, int size, int64_t count);
void spread_scalar(Register &dst, const void *scalar, int size);
void spread_first_lane(Register &dst, const Register &src, int size);
void count_up(Register &dst, Type type, int64_t start);
void copy_lanes(Masked call, Register &dst, const Register &src);
void map_lanes(Masked call, Function function, Register &dst, const Register &a, const Register &b);
void compare_lanes(Masked call, Relation relation, Register &dst, const Register &a, const Register &b);
void convert_lanes(Masked call, Type to, Rounding rounding, int part, Register &dst, const Register &src);
void unpack_nibbles(Masked call, int part, Register &dst, const Register &src);
void reduce_lanes(Masked call, Function function, Type to, Register &dst, const Register &src);
void select_lanes(Masked call, Register &dst, const Register &chosen, const Register &other);
void squeeze_lanes(Masked call, Register &dst, const Register &src);
void permute_bytes(Register &dst, const Register &src, const Register &indices);
void interleave(Register &low, Register &high, const Register &a, const Register &b, int size);
void deinterleave(Register &even, Register &odd, const Register &a, const Register &b, int size);
void unpack_predicate(Register &dst, const Register &src, bool is_high);
} // namespace tw::emulator

#endif
