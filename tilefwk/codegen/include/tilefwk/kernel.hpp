// Short names for PTO-ISA's types, and the steps that take more than one of its calls on every architecture.
#ifndef TILEFWK_KERNEL_HPP
#define TILEFWK_KERNEL_HPP

#define TW_INLINE AICORE inline

namespace tw {
namespace device {
using namespace pto;
#include "integers.inc"
} // namespace device

using namespace pto;

// Valid extents are always set at run time. With static ones, some of PTO-ISA's loops overrun a wide or tall tile.
template <TileType Space, class T, int R, int C, BLayout Outer, SLayout Inner = SLayout::NoneBox>
using Tile = pto::Tile<Space, T, R, C, Outer, DYNAMIC, DYNAMIC, Inner, 512>;
template <class T, int R, int C> using Vec = Tile<TileType::Vec, T, R, C, BLayout::RowMajor>;
template <class T, int R, int C> using Column = Tile<TileType::Vec, T, R, C, BLayout::ColMajor>;
template <class T, int R, int C> using MatND = Tile<TileType::Mat, T, R, C, BLayout::RowMajor>;
template <class T, int R, int C> using MatNZ = Tile<TileType::Mat, T, R, C, BLayout::ColMajor, SLayout::RowMajor>;
template <class T, int R, int C> using MatZN = Tile<TileType::Mat, T, R, C, BLayout::RowMajor, SLayout::ColMajor>;
template <class T, int R, int C> using Bias = Tile<TileType::Bias, T, R, C, BLayout::RowMajor>;
template <class T, int R, int C> using Left = pto::TileLeftCompact<T, R, C, DYNAMIC, DYNAMIC>;
template <class T, int R, int C> using Right = pto::TileRightCompact<T, R, C, DYNAMIC, DYNAMIC>;
template <class T, int R, int C> using Acc = pto::TileAccCompact<T, R, C, DYNAMIC, DYNAMIC>;

// Put a tile in one of the buffers of a multi-buffered slot.
template <uintptr_t First, uintptr_t... Rest, class T> TW_INLINE void assign(T &tile, int64_t phase) {
    if constexpr (sizeof...(Rest) > 0) {
        if (phase != 0) return assign<Rest...>(tile, phase - 1);
    }
    TASSIGN<First>(tile);
}

template <int64_t First, int64_t... Rest> TW_INLINE int64_t pick(int64_t phase) {
    if constexpr (sizeof...(Rest) > 0) {
        if (phase != 0) return pick<Rest...>(phase - 1);
    }
    return First;
}

// Windows of GM. A single line may have any stride, which the DMA limits would otherwise apply to.
template <class T>
TW_INLINE auto nd(__gm__ uint8_t *buffer, int64_t offset, int64_t rows, int64_t cols, int64_t stride) {
    using Shape = pto::Shape<1, 1, 1, DYNAMIC, DYNAMIC>;
    using Stride = pto::Stride<1, 1, 1, DYNAMIC, 1>;
    return pto::GlobalTensor<T, Shape, Stride>((__gm__ T *)buffer + offset, Shape(rows, cols),
                                               Stride(rows == 1 ? cols : stride));
}

template <class T>
TW_INLINE auto dn(__gm__ uint8_t *buffer, int64_t offset, int64_t rows, int64_t cols, int64_t stride) {
    using Shape = pto::Shape<1, 1, 1, DYNAMIC, DYNAMIC>;
    using Stride = pto::Stride<1, 1, 1, 1, DYNAMIC>;
    return pto::GlobalTensor<T, Shape, Stride, pto::Layout::DN>((__gm__ T *)buffer + offset, Shape(rows, cols),
                                                                Stride(cols == 1 ? rows : stride));
}

template <class T>
TW_INLINE auto nz(__gm__ uint8_t *buffer, int64_t offset, int64_t rows, int64_t cols, int64_t stride) {
    constexpr int64_t width = 32 / sizeof(T);
    using Shape = pto::Shape<1, DYNAMIC, DYNAMIC, 16, width>;
    using Stride = pto::Stride<1, DYNAMIC, 16 * width, width, 1>;
    return pto::GlobalTensor<T, Shape, Stride, pto::Layout::NZ>(
        (__gm__ T *)buffer + offset, Shape(cols / width, rows / 16), Stride(cols == width ? rows * width : stride));
}

// The scalar unit cannot convert to bfloat16, so that rounding is done on the bits.
template <class T> TW_INLINE T element(float value) {
    if constexpr (std::is_same_v<T, bfloat16_t>) {
        union { float value; uint32_t bits; } wide = {value};
        const uint32_t rounded = wide.bits + 0x7fff + (wide.bits >> 16 & 1);
        union { uint16_t bits; T value; } narrow = {uint16_t(value != value ? 0x7fc0 : rounded >> 16)};
        return narrow.value;
    } else {
        return T(value);
    }
}

// A converting load whose GM stride is past the 16 bits that the instruction has for it.
template <class Dst, class Src> TW_INLINE void load_rows(Dst &dst, Src &src) {
    using T = typename Dst::DType;
    const int64_t cols = dst.GetValidCol(), stride = src.GetStride(pto::GlobalTensorDim::DIM_3);
    for (int64_t r = 0; r < dst.GetValidRow(); ++r) {
        Dst row(1, cols);
        row.data() = dst.data() + r * (32 / sizeof(T));
        auto line = nd<T>((__gm__ uint8_t *)src.data(), r * stride, 1, cols, cols);
        TLOAD(row, line);
    }
}

// From L0C to L1. A matmul packs its result by its valid rows, but TMOV and TINSERT go by a tile's capacity, even if
// it is compact. So they are given the tile that has just enough rows.
template <ReluPreMode Relu = ReluPreMode::NoRelu, int Spare = 0, class Dst, class Src>
TW_INLINE void drain(Dst &dst, Src &src) {
    constexpr int rows = Src::Rows - Spare;
    if constexpr (rows > 16) {
        if (src.GetValidRow() <= rows - 16) return drain<Relu, Spare + 16>(dst, src);
    }
    Acc<typename Src::DType, rows, Src::Cols> packed(src.GetValidRow(), src.GetValidCol());
    packed.data() = src.data();
    TINSERT<Dst, decltype(packed), Relu>(dst, packed, uint16_t(0), uint16_t(0));
}

// The header turns atomic stores on before the transfer, and off after it.
template <class Dst, class Src> TW_INLINE void store_add(Dst &dst, Src &src) {
    TSTORE<Src, Dst, AtomicType::AtomicAdd>(dst, src);
}

template <class Dst, class Src> TW_INLINE void store_relu(Dst &dst, Src &src) {
    TSTORE<Src, Dst, AtomicType::AtomicNone, ReluPreMode::NormalRelu>(dst, src);
}

// `scale` is the bits of a float. Bit 46 says that bytes are signed.
template <ReluPreMode Relu, class Dst, class Src> TW_INLINE void store_scaled(Dst &dst, Src &src, uint32_t scale) {
    constexpr uint64_t is_signed = std::is_same_v<typename Dst::DType, __gm__ int8_t>;
    TSTORE<Src, Dst, AtomicType::AtomicNone, Relu>(dst, src, scale | is_signed << 46);
}

// How a filter moves along one axis of an image.
struct Sweep {
    int64_t length, before, after, size, stride, dilation;
};

template <class Dst, class Src> TW_INLINE void img2col(Dst &dst, Src &src, int64_t column, Sweep down, Sweep across) {
    using T = typename Src::DType;
    using Shape = ConvTileShape<1, Src::Cols * sizeof(T) / 32, 1, Src::Rows, 32 / sizeof(T)>;
    using Image = ConvTile<TileType::Mat, T, Src::Rows * Src::Cols * sizeof(T), pto::Layout::NC1HWC0, Shape>;
    const uint8_t padding[] = {uint8_t(across.before), uint8_t(across.after), uint8_t(down.before), uint8_t(down.after)};
    Image image;
    image.data() = src.data();
    image.SetChannelSize(src.GetValidCol());
    image.SetPadListArray(padding);
    image.SetFmapH(down.length), image.SetFmapW(across.length);
    image.SetFilterH(down.size), image.SetFilterW(across.size);
    image.SetStrideH(down.stride), image.SetStrideW(across.stride);
    image.SetDilationH(down.dilation), image.SetDilationW(across.dilation);
#ifdef TW_A5
    image.SetDstStride((dst.GetValidRow() + 15) / 16); // The fractals in a strip of L0A.
#endif
    TIMG2COL<Dst, Image, SetFmatrixMode::FMATRIX_A_AUTO>(dst, image, 0, column);
}

// Some rows of an accumulator. Its strips are spaced by all its valid rows, so the store is given a tile that is not
// compact and has just that many.
template <ReluPreMode Relu = ReluPreMode::NoRelu, int Spare = 0, class Dst, class Src>
TW_INLINE void store_part(Dst &dst, Src &src, int64_t row) {
    constexpr int rows = Src::Rows - Spare;
    if constexpr (rows > 16) {
        if (src.GetValidRow() <= rows - 16) return store_part<Relu, Spare + 16>(dst, src, row);
    }
    TileAcc<float, rows, Src::Cols, DYNAMIC, DYNAMIC> part(dst.GetShape(GlobalTensorDim::DIM_3), src.GetValidCol());
    part.data() = src.data() + row * 16;
    if constexpr (Relu == ReluPreMode::NoRelu) TSTORE(dst, part);
    else store_relu(dst, part);
}

#ifndef TW_ON_CUBE
#ifdef TW_CUBE
#define TW_ON_CUBE true
#else
#define TW_ON_CUBE false
#endif
#endif
TW_INLINE bool on_cube() { return TW_ON_CUBE; }
TW_INLINE int64_t group() { return get_block_idx(); }
TW_INLINE int64_t subblock() { return on_cube() ? 0 : get_subblockid(); }

// A vector kernel is built to have one core in each group. These are right even if bisheng gives it two.
TW_INLINE int64_t vector_core() { return get_block_idx() * get_subblockdim() + get_subblockid(); }
TW_INLINE bool has_block() { return vector_core() < get_block_num(); }

TW_INLINE void leave(uint64_t control) {
    pipe_barrier(PIPE_ALL);
    set_ctrl(control);
}

// The compiler does not know that `dcci` touches memory, and could move a load or a store across it.
TW_INLINE void flush(__gm__ void *address) {
    __asm__ __volatile__("" ::: "memory");
    dcci(address, SINGLE_CACHE_LINE);
    __asm__ __volatile__("" ::: "memory");
}

template <pipe_t Pipe> TW_INLINE void set_cross_flag(int mode, int id) {
    ffts_cross_core_sync(Pipe, 1 | mode << 4 | id << 8);
}

TW_INLINE event_t event(int64_t id) { return (event_t)id; }

// One form of TMRGSORT merges whole fours of runs, and another the few that are left. That one merges into its
// temporary and then copies, so it is given the destination as its temporary, and one block to copy to.
template <int Run, class Dst, class Src, class Scratch> TW_INLINE void merge_runs(Dst &dst, Src &src, Scratch &scratch) {
    using List = Vec<float, 1, Src::Cols>;
    using Words = Vec<int32_t, 1, 2 * Run>;
    constexpr int32_t run = 2 * Run;
    const int32_t rest = src.GetValidCol() % (4 * run), whole = src.GetValidCol() - rest;
    for (int32_t r = 0; r < src.GetValidRow(); ++r) {
        __ubuf__ float *to = dst.data() + r * Dst::Cols, *from = src.data() + r * Src::Cols;
        if (whole > 0) {
            List merged(1, whole), runs(1, whole);
            merged.data() = to, runs.data() = from;
            TMRGSORT(merged, runs, run);
        }
        to += whole, from += whole;
        if (rest > run) {
            List merged(1, rest), a(1, run), b(1, run), c(1, run), last(1, (rest - 1) % run + 1);
            merged.data() = to, a.data() = from, b.data() = from + run, c.data() = from + 2 * run;
            last.data() = from + rest - last.GetValidCol();
            MrgSortExecutedNumList taken;
            if (rest > 3 * run) {
                TMRGSORT<Scratch, List, List, List, List, List, false>(scratch, taken, merged, a, b, c, last);
            } else if (rest > 2 * run) {
                TMRGSORT<Scratch, List, List, List, List, false>(scratch, taken, merged, a, b, last);
            } else {
                TMRGSORT<Scratch, List, List, List, false>(scratch, taken, merged, a, last);
            }
        } else if (rest > 0) {
            Words copy(1, rest), last(1, rest);
            copy.data() = (__ubuf__ int32_t *)to, last.data() = (__ubuf__ int32_t *)from;
            TADDS(copy, last, 0);
        }
    }
}

// The scalar unit reads GM through a cache that DMA does not update.
template <class T> TW_INLINE int64_t read(__gm__ uint8_t *buffer, int64_t offset, bool refresh = false) {
    __gm__ T *address = (__gm__ T *)buffer + offset;
    TW_SCALAR_READ(address, sizeof(T));
    if (refresh) flush(address);
    return *(volatile __gm__ T *)address;
}

// Records the first guard that fails on this core.
template <class... Values>
TW_INLINE void fail(__gm__ uint8_t *status, bool &failed, int64_t guard, Values... values) {
    if (failed) return;
    failed = true;
    TW_GUARD_FAILED();
    const int64_t core = on_cube() ? group() : STATUS_CUBES + vector_core();
    __gm__ int64_t *record = (__gm__ int64_t *)status + core % STATUS_RECORDS * STATUS_WORDS;
    int64_t words = 0;
    record[words++] = guard + 1;
    ((record[words++] = values), ...);
    for (int64_t word = 0; word < words; word += 8) flush(record + word);
}
} // namespace tw

#undef TW_INLINE
#endif
