// The builtins of bisheng that every architecture has. Each comment names the page that gives their meaning, under
// docs/zh/api/SIMD-API/C-API in the vendor's asc-devkit (cannmirror/asc-devkit at 0da921b). Those pages describe thin
// wrappers, and impl/c_api/instr_impl shows the builtin behind each.
//
// Fields are taken as wide integers, so that a value which a device would cut short is a fault.
#ifndef TILEFWK_EMULATOR_BUILTINS_HPP
#define TILEFWK_EMULATOR_BUILTINS_HPP

#include "units.hpp"

namespace tw::emulator {
template <class T> constexpr Type type_of() {
    if (std::is_same_v<T, half>) return Type::FLOAT16;
    if (std::is_same_v<T, bfloat16_t>) return Type::BFLOAT16;
    if (std::is_same_v<T, float>) return Type::FLOAT32;
    if (sizeof(T) == 1) return std::is_signed_v<T> ? Type::INT8 : Type::UINT8;
    if (sizeof(T) == 2) return std::is_signed_v<T> ? Type::INT16 : Type::UINT16;
    if (sizeof(T) == 4) return std::is_signed_v<T> ? Type::INT32 : Type::UINT32;
    return Type::INT64;
}
template <class T> constexpr Type TYPE = type_of<T>();

// Makes a scalar operand take the type of the tiles beside it.
template <class T> using Scalar = std::type_identity_t<T>;

inline void only_if(bool implemented, const char *what) {
    if (!implemented) unimplemented(what);
}
} // namespace tw::emulator

namespace tw_emu = tw::emulator;

#define TW_UNIMPLEMENTED(name) \
    template <class... Types, class... Operands> int64_t name(Operands &&...) { tw_emu::unimplemented(#name); }

// ---- Registers

// sys_var/asc_get_block_idx, asc_get_block_num, asc_get_sub_block_id, asc_get_sub_block_num
inline uint32_t get_block_idx() { return tw_emu::group_index(); } // Newer headers declare it so themselves.
inline int64_t get_block_num() { return tw_emu::group_count(); }
inline int64_t get_subblockid() { return tw_emu::subblock_index(); }
inline int64_t get_subblockdim() { return tw_emu::subblock_count(); }

// sys_var/asc_get_ctrl, asc_set_ctrl; scalar_compute/asc_set_nthbit, asc_clear_nthbit
inline uint64_t get_ctrl() { return tw_emu::registers().control; }
inline void set_ctrl(uint64_t value) { tw_emu::registers().control = value; }
inline uint64_t sbitset1(uint64_t value, int bit) { return value | 1ull << bit; }
inline uint64_t sbitset0(uint64_t value, int bit) { return value & ~(1ull << bit); }

// simd_atomic/asc_set_atomic_none, asc_set_atomic_add
inline void set_atomic_none() { tw_emu::registers().atomic = false, tw_emu::registers().atomic_type = ATOMIC_NONE; }
inline void set_atomic_add() { tw_emu::registers().atomic = true; }
inline void set_atomic_f32() { tw_emu::registers().atomic_type = ATOMIC_F32; }
inline void set_atomic_f16() { tw_emu::registers().atomic_type = ATOMIC_F16; }
inline void set_atomic_bf16() { tw_emu::registers().atomic_type = ATOMIC_BF16; }
inline void set_atomic_s32() { tw_emu::registers().atomic_type = ATOMIC_S32; }

// cube_datamove/asc_set_l13d_fmatrix, asc_set_l13d_fmatrix_b, asc_set_l13d_size, asc_set_l13d_padding, asc_set_l13d_rpt
inline void set_fmatrix(uint64_t value) { tw_emu::registers().feature_maps[0] = value; }
inline void set_fmatrix_b(uint64_t value) { tw_emu::registers().feature_maps[1] = value; }
inline void set_l1_3d_size(uint64_t value) { tw_emu::registers().boundary = value; }
inline void set_padding(uint64_t value) { tw_emu::registers().padding = value; }
inline void set_l3d_rpt(uint64_t value) { tw_emu::registers().patch_repeats = value; }

// ---- Order

// sync/asc_sync_notify, asc_sync_wait, asc_sync_pipe
inline void set_flag(pipe_t source, pipe_t target, int64_t id) { tw_emu::set_flag(source, target, id); }
inline void wait_flag(pipe_t source, pipe_t target, int64_t id) { tw_emu::wait_flag(source, target, id); }
inline void pipe_barrier(pipe_t pipe) { tw_emu::barrier(pipe); }

// sync/asc_sync_block_arrive, asc_sync_subblock_arrive
inline void ffts_cross_core_sync(pipe_t pipe, uint64_t message) {
    tw_emu::set_cross_flag(pipe, message >> 4 & 3, message >> 8 & 15);
}

// cache_ctrl/asc_dcci. The scalar unit's cache is not emulated.
template <class... Operands> void dcci(Operands...) {}

// ---- Sorting

// vector_compute/asc_bitsort, asc_mrgsort4. That ties keep their order is from the page of Ascend C's Sort.
template <class T> void vbitsort(T *dst, T *keys, uint32_t *payloads, int64_t repeats) {
    tw_emu::only_if(sizeof(T) == 4, "vbitsort on 16-bit keys");
    tw_emu::sort_runs(repeats, dst, keys, payloads);
}
template <class T> void vmrgsort4(T *dst, T **lists, uint64_t lengths, uint64_t configuration) {
    tw_emu::only_if(sizeof(T) == 4, "vmrgsort4 on 16-bit keys");
    tw_emu::merge_lists(dst, reinterpret_cast<const void *const *>(lists), lengths, configuration);
}

// ---- Transfers

// vector_datamove/asc_copy_ub2ub
inline void copy_ubuf_to_ubuf(void *dst, void *src, int, int64_t count, int64_t length, int64_t src_gap,
                              int64_t dst_gap) {
    tw_emu::copy_in_ub({"copy_ubuf_to_ubuf", count, length, src_gap, dst_gap}, dst, src);
}

// cube_datamove/asc_fill_l1. The value is a pattern of 16 or 32 bits, whatever the tile holds.
template <class T> void create_cbuf_matrix(void *dst, uint64_t configuration, T value) {
    if constexpr (sizeof(T) == 2) tw_emu::fill_l1(dst, configuration, 0x10001u * __builtin_bit_cast(uint16_t, value));
    else if constexpr (sizeof(T) == 4) tw_emu::fill_l1(dst, configuration, __builtin_bit_cast(uint32_t, value));
    else tw_emu::unimplemented("create_cbuf_matrix of this type");
}
inline void create_cbuf_matrix_bf16(void *dst, uint64_t configuration, bfloat16_t value) {
    create_cbuf_matrix(dst, configuration, value);
}

// SetFixpipePreQuantFlag, and the table of QUANT_PRE's bits on the page about quantising on the way out
inline void set_quant_pre(uint64_t word) { tw_emu::registers().scale = word; }

// cube_datamove/asc_copy_l0c2gm, whose arguments PTO-ISA packs into two registers
template <class To, class From> void copy_matrix_cc_to_gm(To *dst, From *src, uint64_t shape, uint64_t options) {
    tw_emu::store_accumulator(tw_emu::TYPE<To>, tw_emu::TYPE<From>, dst, src, shape, options);
}

// The img2col forms of cube_datamove/asc_copy_l12l0a and asc_copy_l12l0b
#define TW_IMG2COL(buffer, space)                                                                                    \
    template <class T>                                                                                               \
    void img2colv2_cbuf_to_##buffer(T *dst, T *src, int64_t k, int64_t m, int64_t k_start, int64_t m_start,          \
                                    int stride_w, int stride_h, int filter_w, int filter_h, int dilation_w,          \
                                    int dilation_h, bool wide, bool tall, bool transposes, bool second_map,          \
                                    int64_t channels) {                                                              \
        const tw_emu::Filter down = {filter_h + 256 * tall, stride_h, dilation_h};                                   \
        const tw_emu::Filter across = {filter_w + 256 * wide, stride_w, dilation_w};                                 \
        tw_emu::extract_patch({"img2colv2_cbuf_to_" #buffer, tw_emu::Space::space, k, m, k_start, m_start, channels, \
                               down, across, transposes, second_map}, sizeof(T), dst, src);                          \
    }
TW_IMG2COL(ca, L0A) TW_IMG2COL(cb, L0B)

#endif
