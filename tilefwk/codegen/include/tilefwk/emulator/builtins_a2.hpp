// The builtins that only the A2/A3 headers call. builtins.hpp says where the pages are.
#ifndef TILEFWK_EMULATOR_BUILTINS_A2_HPP
#define TILEFWK_EMULATOR_BUILTINS_A2_HPP

#include "builtins.hpp"
#include "unimplemented_a2.inc"

// ---- Registers and order

// sys_var/asc_set_ffts_base_addr; sync/asc_sync_block_wait
inline void set_ffts_base_addr(uint64_t address) { tw_emu::registers().sync_address = address; }
inline void wait_flag_dev(int64_t id) { tw_emu::wait_cross_flag(PIPE_S, id); }

// vector_compute/asc_set_mask_count, asc_set_mask_norm, asc_set_vector_mask, asc_set_va_reg
inline void set_mask_count() { tw_emu::registers().counts = true; }
inline void set_mask_norm() { tw_emu::registers().counts = false; }
inline void set_vector_mask(uint64_t high, uint64_t low) {
    tw_emu::registers().mask[0] = low;
    tw_emu::registers().mask[1] = high;
}
inline void set_va_reg_sb(ub_addr8_t which, const uint64_t *addresses) {
    std::copy_n(addresses, 8, tw_emu::registers().addresses[which]);
}

// cube_compute/asc_set_l0c2gm_nz2nd
inline void set_nd_para(uint64_t value) { tw_emu::registers().matrices = value; }

// ---- The vector unit

// vector_compute/asc_add, asc_sub, asc_mul, asc_div, asc_max, asc_min, asc_and, asc_or
#define TW_BINARY(name, function)                                                                                    \
    template <class T>                                                                                               \
    void name(T *dst, T *a, T *b, int64_t repeats, int64_t dst_block, int64_t a_block, int64_t b_block,              \
              int64_t dst_repeat, int64_t a_repeat, int64_t b_repeat) {                                              \
        const tw_emu::Source second = {{b, b_block, b_repeat}};                                                      \
        tw_emu::map({#name, tw_emu::TYPE<T>, repeats}, tw_emu::Function::function, {dst, dst_block, dst_repeat},     \
                    {a, a_block, a_repeat}, &second);                                                                \
    }
TW_BINARY(vadd, ADD) TW_BINARY(vsub, SUB) TW_BINARY(vmul, MUL) TW_BINARY(vdiv, DIV)
TW_BINARY(vmax, MAX) TW_BINARY(vmin, MIN) TW_BINARY(vand, AND) TW_BINARY(vor, OR)

// vector_compute/asc_add_scalar, asc_mul_scalar, asc_max_scalar, asc_min_scalar, asc_shiftleft, asc_shiftright
#define TW_WITH_SCALAR(name, function)                                                                               \
    template <class T>                                                                                               \
    void name(T *dst, T *a, tw_emu::Scalar<T> b, int64_t repeats, int64_t dst_block, int64_t a_block,                \
              int64_t dst_repeat, int64_t a_repeat, bool rounds = false) {                                           \
        tw_emu::only_if(!rounds, #name " with rounding");                                                            \
        const tw_emu::Source second = {{}, &b};                                                                      \
        tw_emu::map({#name, tw_emu::TYPE<T>, repeats}, tw_emu::Function::function, {dst, dst_block, dst_repeat},     \
                    {a, a_block, a_repeat}, &second);                                                                \
    }
TW_WITH_SCALAR(vadds, ADD) TW_WITH_SCALAR(vmuls, MUL) TW_WITH_SCALAR(vmaxs, MAX) TW_WITH_SCALAR(vmins, MIN)
TW_WITH_SCALAR(vshl, SHL) TW_WITH_SCALAR(vshr, SHR)

// vector_compute/asc_not, asc_abs, asc_exp, asc_log, asc_sqrt
#define TW_UNARY(name, function)                                                                                     \
    template <class T>                                                                                               \
    void name(T *dst, T *a, int64_t repeats, int64_t dst_block, int64_t a_block, int64_t dst_repeat,                 \
              int64_t a_repeat) {                                                                                    \
        tw_emu::map({#name, tw_emu::TYPE<T>, repeats}, tw_emu::Function::function, {dst, dst_block, dst_repeat},     \
                    {a, a_block, a_repeat}, nullptr);                                                                \
    }
TW_UNARY(vnot, NOT) TW_UNARY(vabs, ABS) TW_UNARY(vexp, EXP) TW_UNARY(vln, LN) TW_UNARY(vsqrt, SQRT)

// vector_compute/asc_axpy
template <class To, class T>
void vaxpy(To *dst, T *a, tw_emu::Scalar<T> b, int64_t repeats, int64_t dst_block, int64_t a_block, int64_t dst_repeat,
           int64_t a_repeat) {
    tw_emu::axpy({"vaxpy", tw_emu::TYPE<T>, repeats}, tw_emu::TYPE<To>, {dst, dst_block, dst_repeat},
                 {a, a_block, a_repeat}, &b);
}

// vector_compute/asc_duplicate
template <class T>
void vector_dup(T *dst, tw_emu::Scalar<T> value, int64_t repeats, int64_t block, int64_t, int64_t repeat, int64_t) {
    tw_emu::fill({"vector_dup", tw_emu::TYPE<T>, repeats}, {dst, block, repeat}, &value);
}

// vector_compute/asc_float2half, asc_half2int8, and so on for each pair. A last letter names the rounding.
#define TW_CONVERT(name, From, To, rounding)                                                                         \
    inline void vconv_##name(const void *dst, const void *src, int64_t repeats, int64_t dst_block, int64_t src_block, \
                             int64_t dst_repeat, int64_t src_repeat) {                                               \
        tw_emu::convert({"vconv_" #name, tw_emu::Type::From, repeats}, tw_emu::Type::To, tw_emu::Rounding::rounding, \
                        {dst, dst_block, dst_repeat}, {src, src_block, src_repeat});                                 \
    }
#define TW_ROUNDED(name, From, To)                                                                                   \
    TW_CONVERT(name##r, From, To, RINT) TW_CONVERT(name##a, From, To, ROUND) TW_CONVERT(name##f, From, To, FLOOR)    \
    TW_CONVERT(name##c, From, To, CEIL) TW_CONVERT(name##z, From, To, TRUNC)
TW_ROUNDED(f322f16, FLOAT32, FLOAT16) TW_ROUNDED(f322bf16, FLOAT32, BFLOAT16) TW_ROUNDED(f322f32, FLOAT32, FLOAT32)
TW_ROUNDED(f322s16, FLOAT32, INT16) TW_ROUNDED(f322s32, FLOAT32, INT32) TW_ROUNDED(f322s64, FLOAT32, INT64)
TW_ROUNDED(f162s8, FLOAT16, INT8) TW_ROUNDED(f162u8, FLOAT16, UINT8) TW_ROUNDED(f162s16, FLOAT16, INT16)
TW_ROUNDED(f162s32, FLOAT16, INT32) TW_ROUNDED(bf162s32, BFLOAT16, INT32) TW_ROUNDED(s162f16, INT16, FLOAT16)
TW_ROUNDED(s322f32, INT32, FLOAT32) TW_ROUNDED(s642f32, INT64, FLOAT32) TW_CONVERT(f322f16o, FLOAT32, FLOAT16, ODD)
TW_CONVERT(f322f16, FLOAT32, FLOAT16, RINT) TW_CONVERT(f162f32, FLOAT16, FLOAT32, RINT)
TW_CONVERT(bf162f32, BFLOAT16, FLOAT32, RINT) TW_CONVERT(s82f16, INT8, FLOAT16, RINT)
TW_CONVERT(u82f16, UINT8, FLOAT16, RINT) TW_CONVERT(s162f16, INT16, FLOAT16, RINT)
TW_CONVERT(s162f32, INT16, FLOAT32, RINT) TW_CONVERT(s322f32, INT32, FLOAT32, RINT)
TW_CONVERT(s322s16, INT32, INT16, RINT) TW_CONVERT(s322s64, INT32, INT64, RINT) TW_CONVERT(s642s32, INT64, INT32, RINT)

// vector_compute/asc_int42half
inline void vconv_s42f16(const void *dst, const void *src, int64_t repeats, int64_t dst_block, int64_t src_block,
                         int64_t dst_repeat, int64_t src_repeat) {
    tw_emu::unpack_int4({"vconv_s42f16", tw_emu::Type::FLOAT16, repeats}, {dst, dst_block, dst_repeat},
                        {src, src_block, src_repeat});
}

// vector_compute/asc_lt, asc_lt_scalar, and so on for each relation
#define TW_COMPARE(name, relation)                                                                                   \
    template <class T>                                                                                               \
    void vcmpv_##name(uint8_t *dst, T *a, T *b, int64_t repeats, int64_t, int64_t a_block, int64_t b_block, int64_t, \
                      int64_t a_repeat, int64_t b_repeat) {                                                          \
        tw_emu::compare({"vcmpv_" #name, tw_emu::TYPE<T>, repeats}, tw_emu::Relation::relation, dst,                 \
                        {a, a_block, a_repeat}, {{b, b_block, b_repeat}});                                           \
    }                                                                                                                \
    template <class T>                                                                                               \
    void vcmpvs_##name(uint8_t *dst, T *a, tw_emu::Scalar<T> b, int64_t repeats, int64_t, int64_t a_block, int64_t,  \
                       int64_t a_repeat) {                                                                           \
        tw_emu::compare({"vcmpvs_" #name, tw_emu::TYPE<T>, repeats}, tw_emu::Relation::relation, dst,                \
                        {a, a_block, a_repeat}, {{}, &b});                                                           \
    }
TW_COMPARE(eq, EQ) TW_COMPARE(ne, NE) TW_COMPARE(lt, LT) TW_COMPARE(le, LE) TW_COMPARE(gt, GT) TW_COMPARE(ge, GE)

// vector_compute/asc_set_cmp_mask, asc_select. In mode 2, the register holds the address of the bits. In mode 1 it
// holds the scalar, and the bits are the second source: see Select in the basic API.
inline void set_cmpmask(const void *holder) { tw_emu::set_select_word(holder); }
template <class T, class B, class Mode = int>
void vsel(T *dst, T *a, B *b, int64_t repeats, int64_t dst_block, int64_t a_block, int64_t b_block, int64_t dst_repeat,
          int64_t a_repeat, int64_t b_repeat, Mode mode = {}) {
    tw_emu::only_if(int(mode) != 0, "vsel in mode 0");
    const tw_emu::Repeats call = {"vsel", tw_emu::TYPE<T>, repeats};
    const tw_emu::Strided result = {dst, dst_block, dst_repeat}, first = {a, a_block, a_repeat};
    if (int(mode) == 1) tw_emu::select_scalar(call, result, first, b);
    else tw_emu::select(call, result, first, {b, b_block, b_repeat});
}

// vector_compute/asc_repeat_reduce_sum, asc_datablock_reduce_sum, and so on for max and min. The second page aligns
// every destination to a block; that of ReduceDataBlock allows half a block for float16.
#define TW_REDUCE(name, function, by_block, plain)                                                                   \
    template <class T>                                                                                               \
    void name(T *dst, T *src, int64_t repeats, int64_t dst_repeat, int64_t src_block, int64_t src_repeat,            \
              int mode = plain) {                                                                                    \
        tw_emu::only_if(mode == plain, #name " with an index or an accumulator");                                    \
        tw_emu::reduce({#name, tw_emu::TYPE<T>, repeats}, tw_emu::Function::function, by_block, dst, dst_repeat,     \
                       {src, src_block, src_repeat});                                                                \
    }
TW_REDUCE(vcadd, ADD, false, 0) TW_REDUCE(vcmax, MAX, false, ONLY_VALUE) TW_REDUCE(vcmin, MIN, false, ONLY_VALUE)
TW_REDUCE(vcgadd, ADD, true, 0) TW_REDUCE(vcgmax, MAX, true, 0) TW_REDUCE(vcgmin, MIN, true, 0)

// vector_compute/asc_brcb
template <class T> void vbrcb(T *dst, T *src, int64_t dst_block, int64_t dst_repeat, int64_t repeats) {
    tw_emu::broadcast({"vbrcb", tw_emu::TYPE<T>, repeats}, {dst, dst_block, dst_repeat}, src);
}

// vector_compute/asc_gather
template <class T> void vgather(T *dst, uint32_t *offsets, uint64_t base, int64_t dst_repeat, int64_t repeats) {
    tw_emu::gather({"vgather", tw_emu::TYPE<T>, repeats}, {dst, 1, dst_repeat}, offsets, base);
}

// The basic API's GatherMask, with a built-in pattern
template <class T, class Pattern>
void vreducev2(T *dst, T *src, T *, int64_t repeats, int64_t src_block, Pattern pattern, int64_t src_repeat, int64_t) {
    tw_emu::pick({"vreducev2", tw_emu::TYPE<T>, repeats}, int(pattern), dst, {src, src_block, src_repeat});
}

// vector_compute/asc_transto5hd
#define TW_TRANSPOSE(name, type)                                                                                     \
    inline void name(ub_addr8_t dst, ub_addr8_t src, int64_t repeats, int64_t dst_stride, int64_t src_stride,        \
                     bool dst_high = false, bool src_high = false) {                                                 \
        tw_emu::transpose({#name, tw_emu::Type::type, repeats}, dst, src, dst_stride, src_stride, dst_high, src_high); \
    }
TW_TRANSPOSE(scatter_vnchwconv_b8, UINT8) TW_TRANSPOSE(scatter_vnchwconv_b16, UINT16)
TW_TRANSPOSE(scatter_vnchwconv_b32, UINT32)

// ---- Transfers

// vector_datamove/asc_copy_gm2ub_align, asc_copy_ub2gm_align. The first page counts the gap in GM in blocks. That of
// DataCopyPad and PTO-ISA both count it in bytes.
#define TW_UNALIGNED(name, unit)                                                                                     \
    inline void name(void *dst, void *src, int, int64_t count, int64_t length, int64_t left, int64_t right,          \
                     int64_t src_gap, int64_t dst_gap) {                                                             \
        tw_emu::only_if(!left && !right, #name " with padding");                                                     \
        tw_emu::unit({#name, count, length, src_gap, dst_gap}, dst, src);                                            \
    }
TW_UNALIGNED(copy_gm_to_ubuf_align_b8, load_ub) TW_UNALIGNED(copy_ubuf_to_gm_align_b8, store_ub)
TW_UNALIGNED(copy_gm_to_ubuf_align_b16, load_ub) TW_UNALIGNED(copy_ubuf_to_gm_align_b16, store_ub)
TW_UNALIGNED(copy_gm_to_ubuf_align_b32, load_ub) TW_UNALIGNED(copy_ubuf_to_gm_align_b32, store_ub)

// cube_datamove/asc_copy_gm2l1
inline void copy_gm_to_cbuf(void *dst, void *src, int, int64_t count, int64_t length, int64_t src_gap, int64_t dst_gap,
                            pad_t padding) {
    tw_emu::only_if(padding == PAD_NONE, "copy_gm_to_cbuf with padding");
    tw_emu::load_l1({"copy_gm_to_cbuf", count, length, src_gap, dst_gap}, dst, src);
}

// cube_datamove/asc_copy_gm2l1_nd2nz
#define TW_TO_FRACTALS(name, element_size)                                                                           \
    inline void name(void *dst, void *src, int, int64_t matrices, int64_t rows, int64_t cols, int64_t,               \
                     int64_t stride, int64_t strip_stride, int64_t row_stride, int64_t) {                            \
        tw_emu::only_if(matrices == 1, #name " of several matrices");                                                \
        tw_emu::load_fractals(#name, element_size, dst, src, {rows, cols, stride, strip_stride, row_stride});        \
    }
TW_TO_FRACTALS(copy_gm_to_cbuf_multi_nd2nz_b8, 1) TW_TO_FRACTALS(copy_gm_to_cbuf_multi_nd2nz_b16, 2)
TW_TO_FRACTALS(copy_gm_to_cbuf_multi_nd2nz_b32s, 4)

// cube_datamove/asc_copy_l12bt. The length counts 64 bytes.
template <class Address>
void copy_cbuf_to_bt(Address dst, void *src, bool widens, int64_t count, int64_t length, int64_t src_gap,
                     int64_t dst_gap) {
    tw_emu::load_bias({"copy_cbuf_to_bt", count, 2 * length, src_gap, dst_gap}, (uint64_t)dst, src, widens);
}

// cube_datamove/asc_copy_l0c2l1. That page counts dst_stride in elements. The example fixpipe_l0c2l1 and PTO-ISA both
// give this generation blocks.
template <class To, class From, class Relu>
void copy_matrix_cc_to_cbuf(To *dst, From *src, int64_t, int64_t cols, int64_t rows, int64_t dst_stride,
                            int64_t src_stride, int64_t unit_flag, uint64_t mode, Relu relu, bool splits,
                            bool to_rows) {
    const bool narrows = mode == (std::is_same_v<To, half> ? F322F16 : F322BF16);
    tw_emu::only_if(narrows && !unit_flag && int(relu) < 2 && !splits && !to_rows, "copy_matrix_cc_to_cbuf with options");
    tw_emu::drain_accumulator(tw_emu::TYPE<To>, dst, src, rows, cols, dst_stride, src_stride, int(relu));
}

// ---- The cube

// cube_datamove/asc_copy_l12l0a and asc_copy_l12l0b, and their _trans pages
#define TW_TO_L0(buffer, space)                                                                                      \
    template <class... Options>                                                                                      \
    void load_cbuf_to_##buffer(void *dst, void *src, int64_t first, int64_t count, int64_t stride, int64_t gap,      \
                               Options... options) {                                                                 \
        tw_emu::only_if((!options && ...), "load_cbuf_to_" #buffer " that transposes or counts down");               \
        tw_emu::extract({"load_cbuf_to_" #buffer, tw_emu::Space::space, first, count, stride, gap}, dst, src);       \
    }                                                                                                                \
    template <class T>                                                                                               \
    void load_cbuf_to_##buffer##_transpose(T *dst, T *src, int64_t first, int64_t count, int64_t stride, int64_t gap, \
                                           bool counts_down, int64_t fractal_gap) {                                  \
        const char *const name = "load_cbuf_to_" #buffer "_transpose";                                               \
        tw_emu::only_if(sizeof(T) == 1 && !counts_down, name);                                                       \
        tw_emu::extract_transposed_bytes({name, tw_emu::Space::space, first, count, stride, gap}, fractal_gap, dst,  \
                                         src);                                                                       \
    }
TW_TO_L0(ca, L0A) TW_TO_L0(cb, L0B)

// cube_compute/asc_mmad. The address of a bias is in the upper half of `c`.
template <class T>
void mad(void *c, T *a, T *b, int64_t m, int64_t k, int64_t n, int unit_flag, bool aligns_k, bool from_bias,
         bool from_zero) {
    tw_emu::only_if(!unit_flag, "mad with the unit flag");
    tw_emu::only_if(m != 1, "mad of one row, which has a layout of its own");
    tw_emu::multiply({tw_emu::TYPE<T>, m, k, n, aligns_k, from_bias, from_zero}, c, a, b);
}

#endif
