// The 950's block-scaled matmul, and the tiles of its scales.
#ifndef TILEFWK_MICROSCALING_HPP
#define TILEFWK_MICROSCALING_HPP

namespace tw {
template <class T, int R, int C>
using MatZZ = pto::Tile<TileType::Mat, T, R, C, BLayout::RowMajor, DYNAMIC, DYNAMIC, SLayout::RowMajor, 32>;
template <class T, int R, int C>
using MatNN = pto::Tile<TileType::Mat, T, R, C, BLayout::ColMajor, DYNAMIC, DYNAMIC, SLayout::ColMajor, 32>;
template <class T, int R, int C> using LeftScales = pto::TileLeftScaleCompact<T, R, C, DYNAMIC, DYNAMIC>;
template <class T, int R, int C> using RightScales = pto::TileRightScaleCompact<T, R, C, DYNAMIC, DYNAMIC>;

// TLOAD wants each line of scales in GM described as pairs.
template <class Dst, class Src> TW_INLINE void load_scales(Dst &dst, Src &src) {
    constexpr bool is_left = Dst::isRowMajor;
    using Shape = pto::Shape<1, 1, DYNAMIC, DYNAMIC, 2>;
    using Stride = pto::Stride<1, 1, DYNAMIC, 2, 1>;
    const int64_t rows = dst.GetValidRow(), cols = dst.GetValidCol();
    const int64_t stride = src.GetStride(is_left ? GlobalTensorDim::DIM_3 : GlobalTensorDim::DIM_4);
    pto::GlobalTensor<typename Dst::DType, Shape, Stride, is_left ? pto::Layout::MX_A_ND : pto::Layout::MX_B_DN> pairs(
        src.data(), is_left ? Shape(rows, cols / 2) : Shape(cols, rows / 2), Stride(stride));
    TLOAD(dst, pairs);
}

// Operands of int8 hold two float4 to a byte. PTO-ISA counts those one by one.
template <bool Accumulates, class C, class A, class B, class AScales, class BScales>
TW_INLINE void matmul_mx(C &c, A &a, B &b, AScales &a_scales, BScales &b_scales) {
    if constexpr (std::is_same_v<typename A::DType, int8_t>) {
        Left<float4_e2m1x2_t, A::Rows, 2 * A::Cols> left(a.GetValidRow(), 2 * a.GetValidCol());
        Right<float4_e2m1x2_t, 2 * B::Rows, B::Cols> right(2 * b.GetValidRow(), b.GetValidCol());
        left.data() = (__ca__ float4_e2m1x2_t *)a.data();
        right.data() = (__cb__ float4_e2m1x2_t *)b.data();
        matmul_mx<Accumulates>(c, left, right, a_scales, b_scales);
    } else if constexpr (Accumulates) {
        TMATMUL_MX(c, c, a, a_scales, b, b_scales);
    } else {
        TMATMUL_MX(c, a, a_scales, b, b_scales);
    }
}
} // namespace tw

#endif
