// What the 950's vector functions are written with. Their values are float32, 64 to a register.
// They are PTO_INTERNAL, which always inlines, as is all that PTO-ISA calls within a vector function.
#ifndef TILEFWK_LANES_HPP
#define TILEFWK_LANES_HPP

#define TW_IN_FOURS _Pragma("unroll 4")

namespace tw::lanes {
using Floats = pto::RegTensor<float>;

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

enum Reduction { SUM, MAX, MIN };

// The reduction of one row. An addition takes 7 cycles to give its result, so four totals take turns. In a loop that is
// unrolled by four, passing them along takes no instruction.
template <Reduction Kind> class Total {
public:
    PTO_INTERNAL Total() {
        vbr(a_, Kind == SUM ? 0.0f : Kind == MAX ? -__builtin_inff() : __builtin_inff());
        b_ = c_ = d_ = a_;
    }

    PTO_INTERNAL void add(Floats &value, vector_bool &on) {
        combine(a_, value, on);
        const Floats latest = a_;
        a_ = b_, b_ = c_, c_ = d_, d_ = latest;
    }

    PTO_INTERNAL void store(__ubuf__ float *column, uint32_t row) {
        vector_bool all = pset_b32(PAT_ALL);
        combine(a_, b_, all), combine(c_, d_, all), combine(a_, c_, all);
        if constexpr (Kind == SUM) vcadd(b_, a_, all, MODE_ZEROING);
        else if constexpr (Kind == MAX) vcmax(b_, a_, all, MODE_ZEROING);
        else vcmin(b_, a_, all, MODE_ZEROING);
        vsts(b_, column, row, ONEPT_B32, all);
    }

private:
    PTO_INTERNAL static void combine(Floats &total, Floats &value, vector_bool &on) {
        if constexpr (Kind == SUM) vadd(total, total, value, on, MODE_MERGING);
        else if constexpr (Kind == MAX) vmax(total, total, value, on, MODE_MERGING);
        else vmin(total, total, value, on, MODE_MERGING);
    }

    Floats a_, b_, c_, d_;
};
} // namespace tw::lanes

#endif
