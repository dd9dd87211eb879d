// What the 950's vector functions are written with. Their values are float32, 64 to a register.
// They are PTO_INTERNAL, which always inlines, as is all that PTO-ISA calls within a vector function.
#ifndef TILEFWK_LANES_HPP
#define TILEFWK_LANES_HPP

#define TW_PRAGMA(text) _Pragma(#text)
#define TW_UNROLL(times) TW_PRAGMA(unroll(times))

// A function's loops, with `tw_registers` as the length of a row. Where rows are short, there is a copy for each length
// that the tiles allow, so the inner loop is unrolled and leaves one loop over the rows. One more is for rows that fill
// every lane of the longest. The others are `tw_ragged`: their last register may be partly masked.
#define TW_ROWS_OF(count, is_ragged, ...)                                                               \
    if constexpr (0 < count && count <= tw_short) {                                                     \
        if (is_ragged ? (tw_cols + 63) / 64 == count && tw_cols < 64 * tw_short : tw_cols == 64 * count) { \
            constexpr uint16_t tw_registers = count;                                                    \
            constexpr bool tw_ragged = is_ragged;                                                       \
            __VA_ARGS__                                                                                 \
        }                                                                                               \
    }
#define TW_SHORT_ROWS(...)                                                                              \
    TW_ROWS_OF(tw_short, false, __VA_ARGS__)                                                            \
    TW_ROWS_OF(1, true, __VA_ARGS__) TW_ROWS_OF(2, true, __VA_ARGS__)                                   \
    TW_ROWS_OF(3, true, __VA_ARGS__) TW_ROWS_OF(4, true, __VA_ARGS__)
#define TW_ANY_ROWS(...)                                                                                \
    TW_SHORT_ROWS(__VA_ARGS__)                                                                          \
    if constexpr (!tw_short) {                                                                          \
        const uint16_t tw_registers = (tw_cols + 63) / 64;                                              \
        constexpr bool tw_ragged = true;                                                                \
        __VA_ARGS__                                                                                     \
    }

namespace tw::lanes {
using Floats = pto::RegTensor<float>;

// The most registers in a row of these tiles, if they have several rows of at most four. Otherwise 0.
template <int Registers, class... Tiles> constexpr bool WITHIN = ((Tiles::Cols <= 64 * Registers) && ...);
template <class... Tiles>
constexpr int SHORT_ROW = !((Tiles::Rows > 1) || ...) || !WITHIN<4, Tiles...>
                              ? 0
                              : 4 - WITHIN<3, Tiles...> - WITHIN<2, Tiles...> - WITHIN<1, Tiles...>;

// A 16-bit element lies in the low half of its lane.
template <class T> PTO_INTERNAL void load(Floats &to, __ubuf__ T *tile, uint32_t at, vector_bool &on) {
    if constexpr (sizeof(T) == 4) {
        vlds(to, tile, at, NORM);
    } else {
        pto::RegTensor<T> narrow;
        vlds(narrow, tile, at, UNPK_B16);
        vcvt(to, narrow, on, PART_EVEN);
    }
}

template <class T> PTO_INTERNAL void store(Floats &from, __ubuf__ T *tile, uint32_t at, vector_bool &on) {
    if constexpr (sizeof(T) == 4) {
        vsts(from, tile, at, NORM_B32, on);
    } else {
        pto::RegTensor<T> narrow;
        vcvt(narrow, from, on, ROUND_R, RS_DISABLE, PART_EVEN);
        vsts(narrow, tile, at, PK_B32, on);
    }
}

template <class T> PTO_INTERNAL void round(Floats &to, Floats &from, vector_bool &on) {
    pto::RegTensor<T> narrow;
    vcvt(narrow, from, on, ROUND_R, RS_DISABLE, PART_EVEN);
    vcvt(to, narrow, on, PART_EVEN);
}

// Keeps the lanes at which start + down * row + across * column is above 0, and gives the others one value.
class Plane {
public:
    PTO_INTERNAL Plane(float other, int32_t start, int32_t down, int32_t across)
        : start_(start), down_(down), across_(across) {
        vector_bool all = pset_b32(PAT_ALL);
        vbr(other_, other), vci(along_, 0), vmuls(along_, along_, across, all, MODE_ZEROING);
    }

    PTO_INTERNAL void select(Floats &to, Floats &from, int32_t row, int32_t col, vector_bool &on) {
        vector_bool kept;
        vcmps_gt(kept, along_, -(start_ + down_ * row + across_ * col), on);
        vsel(to, from, other_, kept);
    }

private:
    const int32_t start_, down_, across_;
    pto::RegTensor<int32_t> along_;
    Floats other_;
};

// Stores one short row of an NZ tile, two registers at a time. Each block goes to its own strip, and the rest of the last
// one is zeros, as in a load to L1.
template <class T> class Fractals {
public:
    PTO_INTERNAL Fractals(__ubuf__ T *tile, uint32_t rows, uint32_t row, uint32_t cols)
        : first_((__ubuf__ uint16_t *)tile + row * 16), rows_(rows), left_((cols + 15) / 16 * 16) {}

    PTO_INTERNAL void add(Floats &value, uint16_t each, uint16_t registers, vector_bool &on) {
        pto::RegTensor<T> narrow;
        vcvt(narrow, value, on, ROUND_R, RS_DISABLE, PART_EVEN);
        Halves &latest = (Halves &)narrow;
        if (each % 2 == 0) earlier_ = latest;
        if (each % 2 == 0 && each + 1 < registers) return;
        Halves packed, unused;
        vector_bool stored = plt_b16(left_, POST_UPDATE);
        __ubuf__ uint16_t *strip = first_ + each / 2 * 128 * rows_;
        vdintlv(packed, unused, earlier_, latest);
        vsstb(packed, strip, rows_ << 16 | 1, stored, POST_UPDATE);
    }

private:
    using Halves = pto::RegTensor<uint16_t>;
    __ubuf__ uint16_t *const first_;
    const uint32_t rows_;
    uint32_t left_;
    Halves earlier_;
};

enum Reduction { SUM, MAX, MIN };

template <Reduction Kind> PTO_INTERNAL void combine(Floats &to, Floats &total, Floats &value, vector_bool &on) {
    if constexpr (Kind == SUM) vadd(to, total, value, on, MODE_ZEROING);
    else if constexpr (Kind == MAX) vmax(to, total, value, on, MODE_ZEROING);
    else vmin(to, total, value, on, MODE_ZEROING);
}

// Keeping the total in the lanes that are off takes a second instruction, as it does in the vendor's merging mode.
template <Reduction Kind> PTO_INTERNAL void merge(Floats &total, Floats &value, vector_bool &on) {
    Floats combined;
    combine<Kind>(combined, total, value, on);
    vsel(total, combined, total, on);
}

template <Reduction Kind> PTO_INTERNAL void reduce(Floats &total, __ubuf__ float *column, uint32_t row, vector_bool &on) {
    Floats result;
    if constexpr (Kind == SUM) vcadd(result, total, on, MODE_ZEROING);
    else if constexpr (Kind == MAX) vcmax(result, total, on, MODE_ZEROING);
    else vcmin(result, total, on, MODE_ZEROING);
    vsts(result, column, row, ONEPT_B32, on);
}

// The reduction of one row. An addition takes 7 cycles to give its result, so four totals take turns. In a loop that is
// unrolled by four, passing them along takes no instruction.
template <Reduction Kind, bool IsShort> class Total {
public:
    PTO_INTERNAL Total() {
        vbr(a_, Kind == SUM ? 0.0f : Kind == MAX ? -__builtin_inff() : __builtin_inff());
        b_ = c_ = d_ = a_;
    }

    PTO_INTERNAL void add(Floats &value, uint16_t, bool, vector_bool &on) {
        merge<Kind>(a_, value, on);
        const Floats latest = a_;
        a_ = b_, b_ = c_, c_ = d_, d_ = latest;
    }

    PTO_INTERNAL void store(__ubuf__ float *column, uint32_t row) {
        vector_bool all = pset_b32(PAT_ALL);
        combine<Kind>(a_, a_, b_, all), combine<Kind>(c_, c_, d_, all), combine<Kind>(a_, a_, c_, all);
        reduce<Kind>(a_, column, row, all);
    }

private:
    Floats a_, b_, c_, d_;
};

// A short row's starts from its first register. The next rows' instructions fill the waits.
template <Reduction Kind> class Total<Kind, true> {
public:
    PTO_INTERNAL void add(Floats &value, uint16_t each, bool is_partial, vector_bool &on) {
        if (each == 0) total_ = value, lanes_ = on;
        else if (is_partial) merge<Kind>(total_, value, on);
        else combine<Kind>(total_, total_, value, on);
    }

    PTO_INTERNAL void store(__ubuf__ float *column, uint32_t row) { reduce<Kind>(total_, column, row, lanes_); }

private:
    Floats total_;
    vector_bool lanes_;
};
} // namespace tw::lanes

#endif
