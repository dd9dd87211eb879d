// What a program for the 910B or the A3 includes: port.hpp, and the steps that are peculiar to their instructions.
#ifndef TILEFWK_A2_HPP
#define TILEFWK_A2_HPP

#if defined(TILEFWK_PORT_HPP) || (defined(__NPU_ARCH__) && __NPU_ARCH__ != 2201)
#error "This program is for the Ascend 910B or A3. Build it for dav-c220, or compile it again for another target."
#endif
#define TW_A2
#include "port.hpp"

#if defined(TW_CUBE) || defined(TW_VECTOR)
#define TW_INLINE AICORE inline

namespace tw {
TW_INLINE void reset_mask() {
#ifdef TW_VECTOR
    set_mask_norm();
    set_vector_mask(-1, -1);
#endif
}

// A kernel inherits the modes that the last one left. CTRL[48] makes 16-bit floats keep infinities and NaNs.
TW_INLINE uint64_t enter() {
    const uint64_t control = get_ctrl();
    set_ctrl(sbitset1(control, 48));
    set_atomic_none();
    reset_mask();
#ifdef TW_CUBE
    set_l1_3d_size(uint64_t(0)); // Extracts are done by img2col, which would wrap around at this boundary.
    set_padding(uint64_t(0));
    set_l3d_rpt(uint64_t(1) << 16); // One repeat. Only newer headers set this, and then not for an extract.
#endif
    return control;
}

template <class Dst, class Src> TW_INLINE void move(Dst &dst, Src &src) {
    if constexpr (std::is_same_v<Dst, Src>) TMOV(dst, src);
    else TOR(dst, src, src);
}

// TCVT steps through its source as if each element had a byte, so it is right only for whole repeats, up to 255 of
// them, or for less than one. The instruction takes an even count, and steps at most 255 blocks from row to row.
template <class Dst, class Src> TW_INLINE void unpack_int4(Dst &dst, Src &src) {
    const int64_t rows = dst.GetValidRow(), cols = 2 * src.GetValidCol();
    for (int64_t done = 0, count; done < cols; done += count) {
        count = cols - done < 128 ? cols - done : device::min64((cols - done) / 128, 255) * 128;
        const int64_t band = count < 128 && (Dst::Cols / 16 > 255 || Src::Cols / 32 > 255) ? 1 : rows;
        for (int64_t row = 0; row < rows; row += band) {
            Dst halves(band, count);
            Vec<pto::int4b_t, Src::Rows, Src::Cols> nibbles(band, count / 2);
            halves.data() = dst.data() + row * Dst::Cols + done;
            nibbles.data() = (__ubuf__ pto::int4b_t *)src.data() + row * Src::Cols + done / 2;
            TCVT(halves, nibbles, RoundMode::CAST_NONE);
        }
    }
}

// An image in L1 has no gaps between its strips, whatever its size. TLOAD would space them by the tile's capacity.
template <class Dst, class Src> TW_INLINE void load_part(Dst &dst, Src &src, int64_t row) {
    using T = typename Dst::DType;
    const uint16_t rows = src.GetShape(GlobalTensorDim::DIM_3), cols = src.GetShape(GlobalTensorDim::DIM_4);
    const uint16_t stride = src.GetStride(GlobalTensorDim::DIM_3), pitch = dst.GetValidRow();
    const auto part = dst.data() + row * (32 / sizeof(T));
    if constexpr (sizeof(T) == 2) copy_gm_to_cbuf_multi_nd2nz_b16(part, src.data(), 0, 1, rows, cols, 0, stride, pitch, 1, 1);
    else copy_gm_to_cbuf_multi_nd2nz_b32s(part, src.data(), 0, 1, rows, cols, 0, stride, pitch, 1, 1);
}

// Integer row reductions write their results from the scalar unit, where flags set by the vector pipe would miss them.
TW_INLINE void finish_scalar_writes() {
    set_flag(PIPE_S, PIPE_V, EVENT_ID0);
    wait_flag(PIPE_S, PIPE_V, EVENT_ID0);
}

// From 64 columns on, TCI writes 2560 bytes of scratch, and not the 768 that its manual states. So it makes only the
// first 32. An addition makes those up to one repeat, and each later repeat is another addition to that one.
template <class Dst, class Scratch> TW_INLINE void iota(Dst &dst, int32_t start, Scratch &scratch) {
    using Part = Vec<int32_t, 1, 64>;
    const int32_t cols = dst.GetValidCol();
    Part seed(1, cols < 64 ? cols : 32);
    seed.data() = dst.data();
    pto::TCI<Part, Scratch, int32_t, 0>(seed, start, scratch);
    reset_mask(); // TCI leaves it set.
    for (int32_t done = seed.GetValidCol(), count; done < cols; done += count) {
        count = device::min64(device::min64(done, 64), cols - done);
        Part head(1, count), next(1, count);
        head.data() = dst.data();
        next.data() = dst.data() + done;
        if (done <= 64) pipe_barrier(PIPE_V);
        TADDS(next, head, done);
    }
}

// On a device, NaN is not unequal to anything. So inequality is the complement of equality, over the mask's halfwords.
template <CmpMode Mode, class Mask, class A, class B> TW_INLINE void compare(Mask &mask, A &a, B &&b) {
    constexpr CmpMode direct = Mode == CmpMode::NE ? CmpMode::EQ : Mode;
    if constexpr (is_tile_data_v<std::decay_t<B>>) TCMP(mask, a, b, direct);
    else TCMPS(mask, a, b, direct);
    if constexpr (Mode != direct) {
        Vec<int16_t, Mask::Rows, Mask::Cols / 2> bits(mask.GetValidRow(), (mask.GetValidCol() + 1) / 2);
        bits.data() = (__ubuf__ int16_t *)mask.data();
        pipe_barrier(PIPE_V);
        TNOT(bits, bits);
    }
}

// TSELS, but for how the scalar gets to its register. TSELS writes it to UB from the scalar unit, which is safe only
// once the vector pipe has drained. Here the vector pipe writes it, as it does in Ascend C's Select.
template <class Dst, class Mask, class Src, class Scratch>
TW_INLINE void select_scalar(Dst &dst, Mask &mask, Src &src, typename Dst::DType value, Scratch &scratch) {
    using T = std::conditional_t<sizeof(value) == 4, float, half>;
    TEXPANDS(scratch, value);
    pipe_barrier(PIPE_V);
    set_cmpmask(scratch.data());
    pipe_barrier(PIPE_V);
    set_mask_count();
    set_vector_mask(0, dst.GetValidCol());
    for (int32_t row = 0; row < dst.GetValidRow(); ++row) {
        vsel((__ubuf__ T *)dst.data() + row * Dst::RowStride, (__ubuf__ T *)src.data() + row * Src::RowStride,
             mask.data() + row * Mask::RowStride, 1, 1, 1, 1, 8, 8, 8, uint8_t(1));
    }
    reset_mask();
}
} // namespace tw

#undef TW_INLINE
#endif
#endif
