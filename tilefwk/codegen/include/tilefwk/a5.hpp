// What a program for the 950 includes: port.hpp, and the steps that are peculiar to its instructions.
#ifndef TILEFWK_A5_HPP
#define TILEFWK_A5_HPP

#if defined(TILEFWK_PORT_HPP) || (defined(__NPU_ARCH__) && __NPU_ARCH__ != 3510 && __NPU_ARCH__ != 3101)
#error "This program is for the Ascend 950. Build it for dav-c310, or compile it again for another target."
#endif
#define TW_A5
#include "port.hpp"

#if defined(TW_CUBE) || defined(TW_VECTOR)
#define TW_INLINE AICORE inline

namespace tw {
// A kernel inherits the modes that the last one left. CTRL is as Ascend C starts it, so integers wrap around (bit 53)
// and the register decides what saturates (bit 60). Bit 48 makes 16-bit floats keep infinities and NaNs.
TW_INLINE uint64_t enter() {
    constexpr uint64_t once = uint64_t(1) << 21 | 1; // For the two loops that DMA has around its bursts.
    const uint64_t control = get_ctrl();
    set_ctrl(uint64_t(1) << 60 | uint64_t(1) << 48 | 8);
    set_atomic_none();
#ifdef TW_VECTOR
    set_loop_size_outtoub(once);
#endif
#ifdef TW_CUBE
    set_loop_size_outtol1(once);
#endif
    return control;
}

// Flags between a cube core and its vector cores. The cube has 16 for each of those.
template <pipe_t Pipe> TW_INLINE void set_intra_flag(int id) {
    set_intra_block(Pipe, id);
    if (on_cube()) set_intra_block(Pipe, id + 16);
}

// A wait holds up only the pipe that it names. The scalar unit issues to all the others.
template <pipe_t Pipe = PIPE_S> TW_INLINE void wait_intra_flag(int id) {
    wait_intra_block(Pipe, id);
    if (on_cube()) wait_intra_block(Pipe, id + 16);
}

// Fractals in UB, on their way to L1.
template <class T, int R, int C> using VecNZ = Tile<TileType::Vec, T, R, C, BLayout::ColMajor, SLayout::RowMajor>;

// Some rows of an accumulator, to the UB of one vector core.
template <AccToVecMode Mode, class Dst, class Src> TW_INLINE void drain_out(Dst &dst, Src &src, int64_t row) {
    TEXTRACT<Dst, Src, Mode, ReluPreMode::NoRelu>(dst, src, uint16_t(row), uint16_t(0));
}

// The first half of its rows to one vector core and the second to the other. TEXTRACT counts the rows of both.
template <class T, int R, int C, class Src> TW_INLINE void drain_halves(Vec<T, R, C> &dst, Src &src) {
    Vec<T, R, C> both(src.GetValidRow(), dst.GetValidCol());
    both.data() = dst.data();
    drain_out<AccToVecMode::DualModeSplitM>(both, src, 0);
}

// An image in L1 has no gaps between its strips, whatever its size. TLOAD would space them by the tile's capacity.
template <class Dst, class Src> TW_INLINE void load_part(Dst &dst, Src &src, int64_t row) {
    using T = std::conditional_t<sizeof(typename Dst::DType) == 2, uint16_t, uint32_t>;
    const uint16_t rows = src.GetShape(GlobalTensorDim::DIM_3);
    const uint32_t cols = src.GetShape(GlobalTensorDim::DIM_4);
    const uint64_t stride = src.GetStride(GlobalTensorDim::DIM_3) * sizeof(T);
    const auto part = (__cbuf__ T *)dst.data() + row * (32 / sizeof(T));
    set_mte2_nz_para(uint64_t(dst.GetValidRow()) << 32 | 1 << 16 | 1); // Strips, rows, and one matrix.
    copy_gm_to_cbuf_multi_nd2nz(part, (__gm__ T *)src.data(), 0, stride, 0, rows, cols, 0, false);
}

#ifdef TW_VECTOR
template <class T>
using Bits = std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

// The same bytes as unsigned integers.
template <class T, int R, int C> TW_INLINE auto bits_of(Vec<T, R, C> &tile) {
    Vec<Bits<T>, R, C> bits(tile.GetValidRow(), tile.GetValidCol());
    bits.data() = (__ubuf__ Bits<T> *)tile.data();
    return bits;
}

// Some of a tile, with the same pitch.
template <int Rows, class T, int R, int C>
TW_INLINE auto part_of(Vec<T, R, C> &tile, int32_t row, int32_t col, int32_t rows, int32_t cols) {
    Vec<T, Rows, C> part(device::min64(rows, tile.GetValidRow() - row), device::min64(cols, tile.GetValidCol() - col));
    part.data() = tile.data() + row * C + col;
    return part;
}

// PTO-ISA takes a tile's registers in one loop only if its type says that every column is valid, and otherwise goes
// row by row. These instructions check for that at run time, and then say so. All their tiles have the same extents.
namespace flat {
template <class Operand, int Cols> constexpr bool HAS_PITCH = true; // A scalar or a mode.
template <class T, int R, int C, int Cols> constexpr bool HAS_PITCH<Vec<T, R, C>, Cols> = C == Cols;

template <class Operand> TW_INLINE Operand full(Operand &operand) { return operand; }
template <class T, int R, int C> TW_INLINE auto full(Vec<T, R, C> &tile) {
    pto::Tile<TileType::Vec, T, R, C, BLayout::RowMajor, DYNAMIC, C> whole(tile.GetValidRow());
    whole.data() = tile.data();
    return whole;
}

#define TW_FLAT(name)                                                                                    \
    template <class... Operands> TW_INLINE void name##_of(Operands &&...operands) {                      \
        pto::name(operands...);                                                                          \
    }                                                                                                    \
    template <class Dst, class... Sources> TW_INLINE void name(Dst &&dst, Sources &&...sources) {        \
        constexpr int cols = std::decay_t<Dst>::Cols;                                                    \
        if constexpr ((HAS_PITCH<std::decay_t<Sources>, cols> && ...)) {                                 \
            if (dst.GetValidCol() == cols) return name##_of(full(dst), full(sources)...);                \
        }                                                                                                \
        pto::name(dst, sources...);                                                                      \
    }
TW_FLAT(TADD) TW_FLAT(TSUB) TW_FLAT(TMUL) TW_FLAT(TDIV) TW_FLAT(TMAX) TW_FLAT(TMIN)
TW_FLAT(TAND) TW_FLAT(TOR) TW_FLAT(TNOT) TW_FLAT(TSHL) TW_FLAT(TSHR)
TW_FLAT(TADDS) TW_FLAT(TMULS) TW_FLAT(TMAXS) TW_FLAT(TMINS) TW_FLAT(TSHLS) TW_FLAT(TSHRS)
TW_FLAT(TABS) TW_FLAT(TEXP) TW_FLAT(TLOG) TW_FLAT(TSQRT) TW_FLAT(TCVT) TW_FLAT(TEXPANDS)
#undef TW_FLAT
} // namespace flat

// TMOV always goes row by row.
template <class Dst, class Src> TW_INLINE void move(Dst &dst, Src &src) {
    flat::TOR(bits_of(dst), bits_of(src), bits_of(src));
}

// The vendor's page says that a left shift of a signed integer leaves its sign bit alone.
template <class Dst, class Src, class Count> TW_INLINE void shift_left(Dst &dst, Src &src, Count &&count) {
    if constexpr (is_tile_data_v<std::decay_t<Count>>) flat::TSHL(bits_of(dst), bits_of(src), bits_of(count));
    else flat::TSHLS(bits_of(dst), bits_of(src), Bits<typename Dst::DType>(count));
}

// For bytes, TSEL steps through the mask at half the pace of the data, so it is right for one register a row.
template <class Dst, class Mask, class A, class B> TW_INLINE void select(Dst &dst, Mask &mask, A &a, B &b) {
    const int32_t rows = dst.GetValidRow(), cols = sizeof(typename Dst::DType) == 1 ? 256 : dst.GetValidCol();
    for (int32_t col = 0; col < dst.GetValidCol(); col += cols) {
        auto result = part_of<Dst::Rows>(dst, 0, col, rows, cols);
        auto bits = part_of<Mask::Rows>(mask, 0, col / 8, rows, (cols + 7) / 8);
        auto chosen = part_of<A::Rows>(a, 0, col, rows, cols);
        auto other = part_of<B::Rows>(b, 0, col, rows, cols);
        TSEL(result, bits, chosen, other, bits);
    }
}

// TSELS takes no bfloat16.
template <class Dst, class Mask, class Src>
TW_INLINE void select_scalar(Dst &dst, Mask &mask, Src &src, typename Dst::DType value) {
    using T = typename Dst::DType;
    union { T value; Bits<T> bits; } scalar = {value};
    auto result = bits_of(dst);
    auto chosen = bits_of(src);
    TSELS(result, mask, chosen, mask, scalar.bits);
}

// TTRANS reaches elements of one and two bytes by 16-bit indices, so a larger tile goes in squares. It indexes the
// source if that is at least as tall as it is wide, and otherwise the destination.
template <class Dst, class Src> TW_INLINE void transpose(Dst &dst, Src &src) {
    if constexpr (sizeof(typename Dst::DType) == 4 || (Dst::Numel <= 65536 && Src::Numel <= 65536)) {
        TTRANS(dst, src, dst);
    } else {
        constexpr int side = Src::Cols <= 256 ? 256 : Dst::Cols <= 512 ? 128 : 32;
        for (int32_t row = 0; row < src.GetValidRow(); row += side) {
            for (int32_t col = 0; col < src.GetValidCol(); col += side) {
                auto from = part_of<side>(src, row, col, side, side);
                auto to = part_of<side>(dst, col, row, side, side);
                TTRANS(to, from, to);
            }
        }
    }
}

#ifdef PTO_NPU_ARCH_A5 // The vendor's CPU mode has no registers.
// TAXPY is a fused multiply-add, whose last bit can differ from that of a product and a sum.
template <class Dst, class Src> TW_INLINE void axpy(Dst &dst, Src &src, typename Src::DType scalar) {
    using T = typename Dst::DType;
    using Term = typename Src::DType;
    constexpr int32_t lanes = 256 / sizeof(T);
    __ubuf__ T *sums = dst.data();
    __ubuf__ Term *terms = src.data();
    const T factor = scalar;
    const uint32_t cols = dst.GetValidCol();
    const uint16_t rows = dst.GetValidRow(), registers = (cols + lanes - 1) / lanes;
    __VEC_SCOPE__ {
        RegTensor<T> sum, product;
        RegTensor<Term> narrow;
        for (uint16_t row = 0; row < rows; ++row) {
            uint32_t left = cols;
            for (uint16_t i = 0; i < registers; ++i) {
                MaskReg valid = CreatePredicate<T>(left);
                if constexpr (std::is_same_v<T, Term>) {
                    vlds(product, terms, row * Src::Cols + i * lanes, NORM);
                } else {
                    vlds(narrow, terms, row * Src::Cols + i * lanes, UNPK_B16);
                    vcvt(product, narrow, valid, PART_EVEN);
                }
                vlds(sum, sums, row * Dst::Cols + i * lanes, NORM);
                vmuls(product, product, factor, valid, MODE_ZEROING);
                vadd(sum, sum, product, valid, MODE_ZEROING);
                if constexpr (sizeof(T) == 4) vsts(sum, sums, row * Dst::Cols + i * lanes, NORM_B32, valid);
                else vsts(sum, sums, row * Dst::Cols + i * lanes, NORM_B16, valid);
            }
        }
    }
}

// Each block of a row goes to its own strip, and the rest of the last one is zeros, as in a load to L1. TMOV would
// leave junk there, and space the strips by the valid rows.
template <class Dst, class Src> TW_INLINE void to_fractals(Dst &dst, Src &src) {
    using T = Bits<typename Dst::DType>;
    constexpr int32_t lanes = 256 / sizeof(T), width = 32 / sizeof(T);
    __ubuf__ T *strips = (__ubuf__ T *)dst.data();
    __ubuf__ T *lines = (__ubuf__ T *)src.data();
    uint32_t cols = src.GetValidCol(), padded = (cols + width - 1) / width * width;
    const uint16_t rows = src.GetValidRow(), registers = (cols + lanes - 1) / lanes;
    __VEC_SCOPE__ {
        RegTensor<T> blocks;
        for (uint16_t i = 0; i < registers; ++i) {
            MaskReg valid = CreatePredicate<T>(cols), stored = CreatePredicate<T>(padded);
            __ubuf__ T *next = strips + i * lanes * Dst::Rows;
            for (uint16_t row = 0; row < rows; ++row) {
                vlds(blocks, lines, row * Src::Cols + i * lanes, NORM);
                vor(blocks, blocks, blocks, valid, MODE_ZEROING);
                vsstb(blocks, next, uint32_t(Dst::Rows) << 16 | 1, stored, POST_UPDATE);
            }
        }
    }
}

// Widens int4 to half, or float4 to bfloat16. Each byte is loaded into a word of its own, which then takes its two
// halves. TCVT has no int4 here. For float4 its predicates advance half as fast as its addresses, so it overruns a row
// of more than 256.
template <class Dst, class Src> TW_INLINE void unpack_nibbles(Dst &dst, Src &src) {
    using T = typename Dst::DType;
    __ubuf__ T *elements = dst.data();
    __ubuf__ uint8_t *bytes = src.data();
    const uint32_t cols = dst.GetValidCol();
    const uint16_t rows = dst.GetValidRow(), registers = (cols + 127) / 128;
    __VEC_SCOPE__ {
        vector_u8 packed;
        RegTensor<T> unpacked;
        MaskReg all = pset_b8(PAT_ALL);
        for (uint16_t row = 0; row < rows; ++row) {
            uint32_t left = cols;
            for (uint16_t i = 0; i < registers; ++i) {
                MaskReg valid = CreatePredicate<half>(left);
                vlds(packed, bytes, row * Src::Cols + i * 64, UNPK4_B8);
                if constexpr (std::is_same_v<T, half>) {
                    vcvt_s42f16(unpacked, (vector_s4x2 &)packed, all, PART_P0, MODE_ZEROING);
                } else {
                    vcvt(unpacked, (vector_f4e2m1x2 &)packed, all, PART_P0);
                }
                vsts(unpacked, elements, row * Dst::Cols + i * 128, NORM_B16, valid);
            }
        }
    }
}
#endif
#endif
} // namespace tw

#if defined(TW_VECTOR) && defined(PTO_NPU_ARCH_A5)
#include "lanes.hpp"
#endif

#if defined(TW_CUBE) && defined(PTO_NPU_ARCH_A5)
#include "microscaling.hpp"
#endif

#undef TW_INLINE
#endif
#endif
