// The builtins that only the 950's headers call. builtins.hpp says where the pages are. Where a page has one form for
// each architecture, this is that of 3510.
#ifndef TILEFWK_EMULATOR_BUILTINS_A5_HPP
#define TILEFWK_EMULATOR_BUILTINS_A5_HPP

#include "builtins.hpp"
#include "dialect_a5.hpp"
#include "unimplemented_a5.inc"

namespace tw::emulator {
// An operand is a register, or PTO-ISA's RegTensor, which holds one.
template <class R> struct ElementOf {
    using type = typename R::Element;
};
template <class R> requires requires { typename R::RegType; } struct ElementOf<R> : ElementOf<typename R::RegType> {};
template <class R> using Element = typename ElementOf<std::remove_cvref_t<R>>::type;

template <> inline constexpr Type TYPE<float4_e2m1x2_t> = Type::E2M1;
template <> inline constexpr Type TYPE<float8_e4m3_t> = Type::E4M3;
template <> inline constexpr Type TYPE<float8_e5m2_t> = Type::E5M2;

template <class T> Type factor_type() {
    only_if(!std::is_enum_v<T> || TYPE<T> <= Type::E5M2, "mad of hifloat8 or e1m2");
    return TYPE<T>;
}

template <class R> Type converted_lanes() {
    constexpr Type type = TYPE<Element<R>>;
    only_if(!std::is_enum_v<Element<R>> || type == Type::E4M3 || type == Type::E5M2, "this vcvt of a narrow float");
    return type;
}

template <class R> Type lanes_of() {
    only_if(!std::is_enum_v<Element<R>>, "arithmetic on floats of 8 bits or fewer");
    return TYPE<Element<R>>;
}

// A scalar stands in every lane.
template <class R, class T> Register spread(T scalar) {
    const Element<R> element = Element<R>(scalar);
    Register lanes;
    spread_scalar(lanes, &element, sizeof element);
    return lanes;
}

// The last of some tags that is a T.
template <class T, class... Tags> constexpr T option(T chosen, Tags... tags) {
    const auto consider = [&](auto tag) {
        if constexpr (std::is_convertible_v<decltype(tag), T>) chosen = tag;
    };
    return (consider(tags), ...), chosen;
}

using PostUpdate = tw_tag<Flag::POST_UPDATE>;
} // namespace tw::emulator

#define __VEC_SCOPE__ tw_emu::begin_vector_function();

// ---- Order

// sync/asc_sync_block_wait. It holds up one pipe. For PIPE_S, see SyncAll in the basic API.
inline void wait_flag_dev(pipe_t pipe, int64_t id) { tw_emu::wait_cross_flag(pipe, id); }

// sync/asc_sync_intra_arrive, asc_sync_intra_wait
inline void set_intra_block(pipe_t pipe, int64_t id) { tw_emu::set_intra_flag(pipe, id); }
inline void wait_intra_block(pipe_t pipe, int64_t id) { tw_emu::wait_intra_flag(pipe, id); }

// reg/sync_control/asc_mem_bar. Here a store never passes an earlier load or store, so only one kind matters.
inline void mem_bar(tw_emu::Flag kind) {
    if (kind == VST_VLD) tw_emu::order_loads_after_stores();
}

// ---- Predicates

// reg/reg_data_types/asc_update_mask, asc_create_mask; reg/data_rearrange/asc_intlv, asc_deintlv
#define TW_PREDICATES(bits)                                                                                          \
    template <class Count> vector_bool plt_b##bits(Count &count, tw_emu::PostUpdate) {                               \
        vector_bool lanes;                                                                                           \
        tw_emu::set_first_lanes(lanes, bits / 8, count);                                                             \
        count = count > 2048 / bits ? count - 2048 / bits : 0;                                                       \
        return lanes;                                                                                                \
    }                                                                                                                \
    inline vector_bool pset_b##bits(tw_emu::Pattern pattern) {                                                       \
        const int counts[] = {256, 0, 1024 / bits, 1, 8, 16, 32};                                                    \
        vector_bool lanes;                                                                                           \
        tw_emu::set_first_lanes(lanes, bits / 8, counts[int(pattern)]);                                              \
        return lanes;                                                                                                \
    }                                                                                                                \
    inline void pintlv_b##bits(vector_bool &low, vector_bool &high, const vector_bool &a, const vector_bool &b) {    \
        tw_emu::interleave(low, high, a, b, bits / 8);                                                               \
    }                                                                                                                \
    inline void pdintlv_b##bits(vector_bool &even, vector_bool &odd, const vector_bool &a, const vector_bool &b) {   \
        tw_emu::deinterleave(even, odd, a, b, bits / 8);                                                             \
    }
TW_PREDICATES(8) TW_PREDICATES(16) TW_PREDICATES(32)

// reg/logic_compute/asc_and; reg/data_compress/asc_unpack
inline void pand(vector_bool &dst, const vector_bool &a, const vector_bool &b, const vector_bool &mask) {
    tw_emu::map_lanes({tw_emu::Type::UINT8, mask}, tw_emu::Function::AND, dst, a, b);
}
inline void punpack(vector_bool &dst, const vector_bool &src, tw_emu::Half half) {
    tw_emu::unpack_predicate(dst, src, half == tw_emu::Half::HIGHER);
}

// reg/reg_load/asc_loadalign, asc_loadalign_upsample; reg/reg_store/asc_storealign, asc_storealign_pack. Offsets count
// bytes.
inline void plds(vector_bool &dst, const void *src, int32_t offset, Dist dist) {
    tw_emu::load_predicate(dst, static_cast<const char *>(src) + offset, dist);
}
inline void psts(const vector_bool &src, void *dst, int32_t offset, Dist dist) {
    tw_emu::store_predicate(src, static_cast<char *>(dst) + offset, dist);
}

// ---- Loads and stores. Offsets count elements. One that updates its pointer adds the offset afterwards.

// reg/reg_load/asc_loadalign, asc_loadalign_unpack, asc_loadalign_unpack4, asc_loadalign_brc_elem,
// asc_loadalign_deintlv, and _postupdate
template <class T> void vlds(tw_emu::Register &dst, T *src, int32_t offset, Dist dist) {
    tw_emu::load_register(dst, src + offset, sizeof(T), dist);
}
template <class T> void vlds(tw_emu::Register &dst, T *&src, int32_t offset, Dist dist, tw_emu::PostUpdate) {
    tw_emu::load_register(dst, src, sizeof(T), dist), src += offset;
}
template <class T> void vlds(tw_emu::Register &even, tw_emu::Register &odd, T *src, int32_t offset, Dist dist) {
    tw_emu::load_deinterleaved(even, odd, src + offset, dist);
}

// reg/reg_load/asc_loadunalign_pre, asc_loadunalign
inline void vldas(vector_align &, const void *) {}
template <class T> void vldus(tw_emu::Register &dst, vector_align &, T *src) {
    tw_emu::load_unaligned(dst, src, sizeof(T));
}

// reg/reg_store/asc_storealign, asc_storealign_1st, asc_storealign_pack, and _postupdate
template <class T>
void vsts(const tw_emu::Register &src, T *dst, int32_t offset, DistVST dist, const vector_bool &mask) {
    tw_emu::store_register(src, dst + offset, dist, mask);
}
template <class T>
void vsts(const tw_emu::Register &src, T *&dst, int32_t offset, DistVST dist, const vector_bool &mask,
          tw_emu::PostUpdate) {
    tw_emu::store_register(src, dst, dist, mask), dst += offset;
}
template <class... Operands> void vsts(const tw_emu::Register &, const tw_emu::Register &, Operands &&...) {
    tw_emu::unimplemented("vsts that interleaves");
}

// The form of asc_storealign_postupdate with strides, in blocks: that between blocks above, and the update below.
template <class T>
void vsstb(const tw_emu::Register &src, T *&dst, uint32_t strides, const vector_bool &mask, tw_emu::PostUpdate) {
    tw_emu::store_blocks(src, dst, sizeof(T), strides >> 16, mask), dst += (strides & 0xffff) * 32 / sizeof(T);
}

// reg/reg_load/asc_gather; reg/reg_store/asc_scatter
template <class T, class I> void vgather2(tw_emu::Register &dst, T *base, I &&indices, const vector_bool &mask) {
    tw_emu::gather_lanes(dst, base, sizeof(T), indices, sizeof(tw_emu::Element<I>), mask);
}
template <class T>
void vgather2_bc(tw_emu::Register &dst, T *base, const vector_u32 &indices, const vector_bool &mask) {
    tw_emu::gather_lanes(dst, base, sizeof(T), indices, 4, mask);
}
template <class T, class I> void vscatter(const tw_emu::Register &src, T *base, I &&indices, const vector_bool &mask) {
    tw_emu::scatter_lanes(src, base, sizeof(T), indices, sizeof(tw_emu::Element<I>), mask);
}

// reg/compare_and_select/asc_squeeze_with_status; reg/system_variables_access/asc_clear_ar_spr;
// reg/reg_store/asc_storeunalign_postupdate, asc_storeunalign_post
template <class R> void vsqz(R &dst, const tw_emu::Register &src, const vector_bool &mask, tw_emu::Masking masking) {
    tw_emu::squeeze_lanes({tw_emu::TYPE<tw_emu::Element<R>>, mask, masking}, dst, src);
}
inline void sprclr(Spr) { tw_emu::registers().appended = 0; }
inline void vstur(vector_align &, const tw_emu::Register &src, void *base, tw_emu::PostUpdate) {
    tw_emu::store_squeezed(src, base);
}
inline void vstar(vector_align &, void *) {}

// ---- Arithmetic

// reg/arithmetic_compute and reg/logic_compute: asc_add, asc_add_scalar, and so on
#define TW_BINARY(name, function)                                                                                    \
    template <class R>                                                                                               \
    void name(R &dst, const tw_emu::Register &a, const tw_emu::Register &b, const vector_bool &mask,                 \
              tw_emu::Masking masking = MODE_ZEROING) {                                                              \
        tw_emu::map_lanes({tw_emu::lanes_of<R>(), mask, masking}, tw_emu::Function::function, dst, a, b);            \
    }
#define TW_WITH_SCALAR(name, function)                                                                               \
    TW_BINARY(name, function)                                                                                        \
    template <class R, class T>                                                                                      \
    void name##s(R &dst, const tw_emu::Register &a, T b, const vector_bool &mask,                                    \
                 tw_emu::Masking masking = MODE_ZEROING) {                                                           \
        name(dst, a, tw_emu::spread<R>(b), mask, masking);                                                           \
    }
#define TW_UNARY(name, function)                                                                                     \
    template <class R>                                                                                               \
    void name(R &dst, const tw_emu::Register &a, const vector_bool &mask, tw_emu::Masking masking = MODE_ZEROING) {  \
        tw_emu::map_lanes({tw_emu::lanes_of<R>(), mask, masking}, tw_emu::Function::function, dst, a, a);            \
    }
TW_WITH_SCALAR(vadd, ADD) TW_WITH_SCALAR(vmul, MUL) TW_WITH_SCALAR(vmax, MAX) TW_WITH_SCALAR(vmin, MIN)
TW_WITH_SCALAR(vshl, SHL) TW_WITH_SCALAR(vshr, SHR)
TW_BINARY(vsub, SUB) TW_BINARY(vdiv, DIV) TW_BINARY(vand, AND) TW_BINARY(vor, OR)
TW_UNARY(vnot, NOT) TW_UNARY(vabs, ABS) TW_UNARY(vexp, EXP) TW_UNARY(vln, LN) TW_UNARY(vsqrt, SQRT)

// reg/compound_compute/asc_exp_sub. The vendor's table of precisions gives it as the two instructions, one after another.
template <class To, class R, class Part>
void vexpdif(To &dst, R &&a, const tw_emu::Register &b, const vector_bool &mask, Part) {
    tw_emu::only_if(std::is_same_v<tw_emu::Element<R>, float>, "vexpdif of halves");
    vsub(dst, a, b, mask), vexp(dst, dst, mask);
}

// reg/compare_and_select/asc_lt, asc_lt_scalar, and so on for each relation
#define TW_COMPARE(name, relation)                                                                                   \
    template <class R> void vcmp_##name(vector_bool &dst, R &&a, const tw_emu::Register &b, const vector_bool &mask) { \
        tw_emu::compare_lanes({tw_emu::lanes_of<R>(), mask}, tw_emu::Relation::relation, dst, a, b);                 \
    }                                                                                                                \
    template <class R, class T> void vcmps_##name(vector_bool &dst, R &&a, T b, const vector_bool &mask) {           \
        vcmp_##name(dst, a, tw_emu::spread<R>(b), mask);                                                             \
    }
TW_COMPARE(eq, EQ) TW_COMPARE(ne, NE) TW_COMPARE(lt, LT) TW_COMPARE(le, LE) TW_COMPARE(gt, GT) TW_COMPARE(ge, GE)

// reg/compare_and_select/asc_select
template <class R> void vsel(R &dst, const tw_emu::Register &a, const tw_emu::Register &b, const vector_bool &mask) {
    tw_emu::select_lanes({tw_emu::TYPE<tw_emu::Element<R>>, mask}, dst, a, b);
}

// reg/reduce_compute/asc_reduce_sum, asc_reduce_max, asc_reduce_min
#define TW_REDUCE(name, function)                                                                                    \
    template <class To, class R> void name(To &dst, R &&src, const vector_bool &mask, tw_emu::Masking = {}) {        \
        tw_emu::reduce_lanes({tw_emu::lanes_of<R>(), mask}, tw_emu::Function::function, tw_emu::lanes_of<To>(), dst, \
                             src);                                                                                   \
    }
TW_REDUCE(vcadd, ADD) TW_REDUCE(vcmax, MAX) TW_REDUCE(vcmin, MIN)

// reg/data_type_convert/asc_float2half, and so on for each pair; asc_truncate; asc_int4x22half. With bit 60 of CTRL
// set, the tag for saturation has no effect.
template <class To, class R, class... Tags> void vcvt(To &dst, R &&src, const vector_bool &mask, Tags... tags) {
    const auto rounding = tw_emu::option(tw_emu::Rounding::RINT, tags...);
    const auto part = tw_emu::option(tw_emu::Part::FIRST, tags...);
    if constexpr (std::is_same_v<tw_emu::Element<R>, float4_e2m1x2_t>) { // It goes only to bfloat16.
        return tw_emu::unpack_nibbles({tw_emu::Type::E2M1, mask}, int(part), dst, src);
    }
    const tw_emu::Type from = tw_emu::converted_lanes<R>(), to = tw_emu::converted_lanes<To>();
    tw_emu::convert_lanes({from, mask}, to, rounding, int(part), dst, src);
}
template <class R>
void vtrc(R &dst, const tw_emu::Register &src, tw_emu::Rounding rounding, const vector_bool &mask,
          tw_emu::Masking = {}) {
    tw_emu::convert_lanes({tw_emu::lanes_of<R>(), mask}, tw_emu::lanes_of<R>(), rounding, 0, dst, src);
}
inline void vcvt_s42f16(vector_f16 &dst, const vector_s4x2 &src, const vector_bool &mask, tw_emu::Part part,
                        tw_emu::Masking masking) {
    tw_emu::unpack_nibbles({tw_emu::Type::INT8, mask, masking}, int(part), dst, src);
}

// reg/data_fill/asc_duplicate_scalar, asc_duplicate; reg/index_operate/asc_arange
template <class R, class T> void vbr(R &dst, T scalar) {
    static_cast<tw_emu::Register &>(dst) = tw_emu::spread<R>(scalar);
}
template <class R, class T> void vdup(R &dst, T scalar, const vector_bool &mask, tw_emu::Masking masking) {
    tw_emu::copy_lanes({tw_emu::TYPE<tw_emu::Element<R>>, mask, masking}, dst, tw_emu::spread<R>(scalar));
}
template <class R>
void vdup(R &dst, const tw_emu::Register &src, const vector_bool &mask, tw_tag<tw_emu::Flag::POS_LOWEST>,
          tw_emu::Masking masking) {
    tw_emu::Register lanes;
    tw_emu::spread_first_lane(lanes, src, sizeof(tw_emu::Element<R>));
    tw_emu::copy_lanes({tw_emu::TYPE<tw_emu::Element<R>>, mask, masking}, dst, lanes);
}
template <class R> void vci(R &dst, int64_t start, tw_emu::Flag order = INC_ORDER) {
    tw_emu::only_if(order == INC_ORDER, "vci that counts down");
    tw_emu::count_up(dst, tw_emu::lanes_of<R>(), start);
}

// reg/data_rearrange/asc_intlv, asc_deintlv, and the form of reg/reg_load/asc_gather that stays in registers
template <class R> void vintlv(R &low, tw_emu::Register &high, const tw_emu::Register &a, const tw_emu::Register &b) {
    tw_emu::interleave(low, high, a, b, sizeof(tw_emu::Element<R>));
}
template <class R> void vdintlv(R &even, tw_emu::Register &odd, const tw_emu::Register &a, const tw_emu::Register &b) {
    tw_emu::deinterleave(even, odd, a, b, sizeof(tw_emu::Element<R>));
}
template <class R> void vselr(R &dst, const tw_emu::Register &src, const tw_emu::Register &indices) {
    tw_emu::only_if(sizeof(tw_emu::Element<R>) == 1, "vselr of wide lanes");
    tw_emu::permute_bytes(dst, src, indices);
}

// ---- Transfers

// vector_datamove/asc_set_gm2ub_loop_size, asc_set_ub2gm_loop_size; cube_datamove/asc_set_gm2l1_loop_size. The loops'
// strides matter only if they repeat.
inline void set_loop_size_outtoub(uint64_t sizes) { tw_emu::registers().loops_to_ub = sizes; }
inline void set_loop_size_ubtoout(uint64_t sizes) { tw_emu::registers().loops_to_gm = sizes; }
inline void set_loop_size_outtol1(uint64_t sizes) { tw_emu::registers().loops_to_l1 = sizes; }
inline void set_loop1_stride_ubtoout(uint64_t) {}
inline void set_loop2_stride_ubtoout(uint64_t) {}

// vector_datamove/asc_copy_gm2ub_align, asc_copy_ub2gm_align; cube_datamove/asc_copy_gm2l1_align. The last page counts
// the length in blocks. That of DataCopyPad and PTO-ISA both count it in bytes.
inline void copy_gm_to_ubuf_align_v2(void *dst, void *src, int, int64_t count, int64_t length, int64_t left,
                                     int64_t right, bool, int, int64_t src_stride, int64_t dst_stride) {
    tw_emu::only_if(!left && !right, "copy_gm_to_ubuf_align_v2 with padding");
    const tw_emu::Lines lines = {"copy_gm_to_ubuf_align_v2", count, length, src_stride, dst_stride};
    tw_emu::load_lines(lines, tw_emu::Space::UB, dst, src);
}
template <class T>
void copy_gm_to_cbuf_align_v2(T *dst, void *src, int, int64_t count, int64_t length, int64_t left, int64_t right, bool,
                              int, int64_t src_stride, int64_t dst_stride) {
    tw_emu::only_if(!left && right * sizeof(T) == (-length & 31), "copy_gm_to_cbuf_align_v2 with other padding");
    const tw_emu::Lines lines = {"copy_gm_to_cbuf_align_v2", count, length, src_stride, dst_stride};
    tw_emu::load_lines(lines, tw_emu::Space::L1, dst, src);
}
inline void copy_ubuf_to_gm_align_v2(void *dst, void *src, int, int64_t count, int64_t length, int, int64_t dst_stride,
                                     int64_t src_stride) {
    tw_emu::store_lines({"copy_ubuf_to_gm_align_v2", count, length, src_stride, dst_stride}, dst, src);
}

// vector_datamove/asc_copy_ub2ub, asc_copy_ub2l1
inline void copy_ubuf_to_ubuf(void *dst, void *src, int64_t count, int64_t length, int64_t src_gap, int64_t dst_gap) {
    tw_emu::copy_in_ub({"copy_ubuf_to_ubuf", count, length, src_gap, dst_gap}, dst, src);
}
inline void copy_ubuf_to_cbuf(void *dst, void *src, int, int64_t count, int64_t length, int64_t src_gap,
                              int64_t dst_gap) {
    tw_emu::copy_to_cube({"copy_ubuf_to_cbuf", count, length, src_gap, dst_gap}, dst, src);
}

// cube_datamove/asc_copy_gm2l1_nd2nz, _dn2nz. The register has the count of matrices, then the strides of rows and of
// strips in L1, in 16 bits each. The stride in GM counts bytes.
inline void set_mte2_nz_para(uint64_t value) { tw_emu::registers().fractal_strides = value; }
#define TW_TO_FRACTALS(name, load)                                                                                   \
    template <class T>                                                                                               \
    void name(T *dst, T *src, int, int64_t stride, int, int64_t rows, int64_t cols, int64_t, bool narrow_strips) {   \
        const int64_t strides = tw_emu::registers().fractal_strides;                                                 \
        tw_emu::only_if((strides & 0xffff) == 1 && !narrow_strips, #name " but of one plain matrix");                \
        tw_emu::only_if(stride % sizeof(T) == 0, #name " with a stride that splits an element");                     \
        const int64_t of_strips = strides >> 32 & 0xffff, of_rows = strides >> 16 & 0xffff;                          \
        tw_emu::load(#name, sizeof(T), dst, src, {rows, cols, stride / int64_t(sizeof(T)), of_strips, of_rows});     \
    }
TW_TO_FRACTALS(copy_gm_to_cbuf_multi_nd2nz, load_fractals) TW_TO_FRACTALS(copy_gm_to_cbuf_multi_dn2nz, load_columns)

// cube_datamove/asc_copy_l12bt
template <class T>
void copy_cbuf_to_bt(uint64_t dst, T *src, bool widens, int64_t count, int64_t length, int64_t src_gap,
                     int64_t dst_gap) {
    tw_emu::only_if(!std::is_same_v<T, bfloat16_t>, "copy_cbuf_to_bt from bfloat16");
    tw_emu::load_bias({"copy_cbuf_to_bt", count, length, src_gap, dst_gap}, dst, src, widens);
}

// cube_compute/asc_set_l0c2gm_nz2nd
inline void set_loop3_para(uint64_t value) { tw_emu::registers().matrices = value; }

// cube_datamove/asc_copy_l0c2l1, asc_copy_l0c2ub. The destination's stride counts elements.
template <class To, class From, class Relu, class... Options>
void copy_matrix_cc_to_cbuf(To *dst, From *src, int, int64_t cols, int64_t rows, int64_t dst_stride, int64_t src_stride,
                            int, int clips, int unit_flag, uint64_t mode, Relu relu, Options... options) {
    const bool narrows = mode == (std::is_same_v<To, half> ? F322F16 : F322BF16);
    const bool is_plain = !clips && !unit_flag && int(relu) < 2 && (!options && ...);
    tw_emu::only_if(narrows && is_plain, "copy_matrix_cc_to_cbuf with options");
    tw_emu::drain_accumulator(tw_emu::TYPE<To>, dst, src, rows, cols, dst_stride / 16, src_stride, int(relu));
}
template <class To, class From, class Relu, class... Options>
void copy_matrix_cc_to_ub(To *dst, From *src, int, int64_t cols, int64_t rows, int64_t dst_stride, int64_t src_stride,
                          int dual, int subblock, int clips, int unit_flag, uint64_t mode, Relu relu, bool splits,
                          bool to_rows, Options... options) {
    const QuantMode_t cast = std::is_same_v<To, From> ? NoQuant : std::is_same_v<To, half> ? F322F16 : F322BF16;
    const bool is_plain = !clips && !unit_flag && mode == cast && !int(relu) && !splits && (!options && ...);
    tw_emu::only_if(is_plain && to_rows, "copy_matrix_cc_to_ub other than to rows, with at most a cast");
    const auto to = tw_emu::TYPE<To>;
    if (!dual) return tw_emu::drain_to_vector(to, subblock, dst, src, rows, cols, dst_stride, src_stride);
    const bool halves_rows = dual == 1 && rows % 2 == 0 && cast == NoQuant;
    tw_emu::only_if(halves_rows, "copy_matrix_cc_to_ub to both cores, but for an even count of rows with no cast");
    for (int half : {0, 1}) {
        tw_emu::drain_to_vector(to, half, dst, src + half * rows / 2 * 16, rows / 2, cols, dst_stride, src_stride);
    }
}

// ---- The cube

// cube_datamove/asc_copy_l12l0a, asc_copy_l12l0b
#define TW_TO_L0(buffer, space)                                                                                      \
    template <class T>                                                                                               \
    void load_cbuf_to_##buffer(T *dst, T *src, int64_t row, int64_t strip, int64_t rows, int64_t strips,             \
                               int64_t src_stride, int64_t dst_stride, bool transposes) {                            \
        tw_emu::extract_strips({"load_cbuf_to_" #buffer, tw_emu::Space::space, row, strip, rows, strips, src_stride, \
                                dst_stride, transposes}, sizeof(T), dst, src);                                       \
    }
TW_TO_L0(ca, L0A) TW_TO_L0(cb, L0B)

// cube_datamove/asc_copy_l12l0a_mx, asc_copy_l12l0b_mx
#define TW_SCALES_TO_L0(buffer, space)                                                                               \
    inline void load_cbuf_to_##buffer##_mx(uint64_t dst, void *src, int64_t band, int64_t pair, int64_t bands,       \
                                           int64_t pairs, int64_t src_stride, int64_t dst_stride) {                  \
        tw_emu::extract_scales({"load_cbuf_to_" #buffer "_mx", tw_emu::Space::space, band, pair, bands, pairs,       \
                                src_stride, dst_stride, false}, reinterpret_cast<void *>(dst), src);                 \
    }
TW_SCALES_TO_L0(ca, L0A_MX) TW_SCALES_TO_L0(cb, L0B_MX)

// cube_compute/asc_mmad, asc_mmad_mx, and MmadMx in the basic API. The address of a bias is in the upper half of `c`.
#define TW_MULTIPLY(name, is_scaled)                                                                                 \
    template <class A, class B>                                                                                      \
    void name(void *c, A *a, B *b, int64_t m, int64_t k, int64_t n, int unit_flag, bool is_matrix, bool from_bias,   \
              bool from_zero) {                                                                                      \
        tw_emu::only_if(!unit_flag && (is_matrix || m > 1), #name " with the unit flag, or of a vector");            \
        const tw_emu::Type left = tw_emu::factor_type<A>(), right = tw_emu::factor_type<B>();                        \
        tw_emu::multiply({left, m, k, n, false, from_bias, from_zero, right, is_scaled}, c, a, b);                   \
    }
TW_MULTIPLY(mad, false) TW_MULTIPLY(mad_mx, true)

#endif
