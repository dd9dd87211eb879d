// Where the vendor's CPU mode differs from its A2/A3 headers, these give the device's answer. The vendor's code still
// does the work wherever it can: each macro at the end passes it in as `vendor`.
#ifndef TILEFWK_CPU_CORRECTIONS_HPP
#define TILEFWK_CPU_CORRECTIONS_HPP

namespace tw::cpu {
using pto::BLayout;
using pto::CmpMode;
using pto::RoundMode;
using pto::TileType;

template <class T> using Element = typename T::DType;
template <class T> constexpr bool is_integer = std::is_integral_v<Element<T>>;
template <class E, int R, int C>
using Plain = pto::Tile<TileType::Vec, E, R, C, BLayout::RowMajor, pto::DYNAMIC, pto::DYNAMIC>;

template <class T>
Element<T> &at(T &tile, size_t r, size_t c) { return tile.data()[pto::GetTileElementOffset<T>(r, c)]; }

template <class T, class F> void each(T &tile, F visit) {
    const size_t rows = tile.GetValidRow(), cols = tile.GetValidCol();
    for (size_t r = 0; r < rows; ++r) {
        for (size_t c = 0; c < cols; ++c) visit(r, c);
    }
}

// A tile of type T outside the on-chip buffers, with the valid extents of another.
template <class T> struct Spare {
    std::vector<Element<T>> storage = std::vector<Element<T>>(T::Numel);
    T tile;

    template <class Like> explicit Spare(Like &like) : tile(like.GetValidRow(), like.GetValidCol()) {
        tile.data() = storage.data();
    }
    template <class Src> T &copy_of(Src &src) {
        each(src, [&](size_t r, size_t c) { at(tile, r, c) = Element<T>(at(src, r, c)); });
        return tile;
    }
};

// ---- Addresses. A program that leaves its buffers must stop, and not take the process with it.

template <class T> TW_ONCE void assign(T &tile, uintptr_t address) {
    constexpr size_t size = T::Loc == TileType::Mat ? 512 << 10 : T::Loc == TileType::Acc ? 128 << 10
                          : T::Loc == TileType::Vec ? 192 << 10 : 64 << 10;
    if (tile.GetValidRow() - 1 >= unsigned(T::Rows) || tile.GetValidCol() - 1 >= unsigned(T::Cols)) {
        throw std::out_of_range("a tile's valid extents are not within 1 and its capacity");
    }
    if (address > size - T::Numel * sizeof(Element<T>)) throw std::out_of_range("a tile is outside its buffer");
    pto::TASSIGN(tile, address);
}
template <uintptr_t Address, class T> void assign(T &tile) { assign(tile, Address); }

template <class T, class Window> void check_window(T &tile, Window &window) {
    int64_t last = 0, count = 1;
    for (int axis = 0; axis < 5; ++axis) {
        if (window.GetShape(axis) < 1 || window.GetStride(axis) < 0) throw std::out_of_range("a window is malformed");
        last += (window.GetShape(axis) - 1) * window.GetStride(axis);
        count *= window.GetShape(axis);
    }
    constexpr bool packed = Window::layout == pto::Layout::NZ;
    const int64_t rows = tile.GetValidRow();
    if (count != rows * tile.GetValidCol() || (!packed && window.GetShape(3) != rows)) {
        throw std::out_of_range("a window and its tile have different extents");
    }
    check_access(window.data(), (last + 1) * sizeof(*window.data()));
}

// ---- Transfers. The vendor zeroes the rest of a loaded tile; a device writes only up to the end of each line's last
// block, with junk in UB and zeros in L1. The vendor has no load of packed fractals and no narrowing store.

template <class T, class Window> TW_ONCE void load(T &tile, Window &window) {
    constexpr size_t block = 32 / sizeof(Element<T>);
    check_window(tile, window);
    if constexpr (Window::layout == pto::Layout::NZ) {
        const int64_t stride = window.GetStride(1);
        each(tile, [&](size_t r, size_t c) {
            at(tile, r, c) = window.data()[c / block * stride + r * block + c % block];
        });
    } else {
        Spare<T> loaded(tile);
        pto::TLOAD(loaded.tile, window);
        if constexpr (T::Loc == TileType::Vec) {
            const size_t cols = tile.GetValidCol();
            for (size_t r = 0; r < tile.GetValidRow(); ++r) {
                std::memcpy(&at(tile, r, 0), &at(loaded.tile, r, 0), cols * sizeof(Element<T>));
                std::memset((void *)(&at(tile, r, 0) + cols), 0xff, -cols % block * sizeof(Element<T>));
            }
        } else {
            const auto whole = [](size_t size) { return size + -size % block; };
            const size_t rows = tile.GetValidRow(), cols = tile.GetValidCol();
            T written = Window::layout == pto::Layout::DN ? T(whole(rows), cols) : T(rows, whole(cols));
            each(written, [&](size_t r, size_t c) { at(tile, r, c) = at(loaded.tile, r, c); });
        }
    }
}

template <class Window, class T> TW_ONCE void store(Window &window, T &tile) {
    check_window(tile, window);
    if constexpr (sizeof(Element<Window>) == sizeof(Element<T>)) {
        pto::TSTORE(window, tile);
    } else {
        Spare<Plain<Element<Window>, T::Rows, T::Cols>> narrow(tile);
        pto::TSTORE(window, narrow.copy_of(tile));
    }
}

// ---- Arithmetic. The vendor's maxima and minima drop NaNs, its broadcasts and column reductions take no integers,
// and some of its instructions want operands of one capacity.

struct Add { template <class E> static E of(E a, E b) { return a + b; } };
struct Sub { template <class E> static E of(E a, E b) { return a - b; } };
struct Mul { template <class E> static E of(E a, E b) { return a * b; } };
struct Div { template <class E> static E of(E a, E b) { return a / b; } };
struct Max { template <class E> static E of(E a, E b) { return a != a || a > b ? a : b; } };
struct Min { template <class E> static E of(E a, E b) { return a != a || a < b ? a : b; } };

template <class Op, class T> bool would_drop_nan(T &tile) {
    bool found = false;
    if constexpr (std::is_same_v<Op, Max> || std::is_same_v<Op, Min>) {
        each(tile, [&](size_t r, size_t c) { found |= at(tile, r, c) != at(tile, r, c); });
    }
    return found;
}

template <class Vendor, class D, class... S> TW_ONCE void alike(Vendor vendor, D &dst, S &...sources) {
    if constexpr ((std::is_same_v<D, S> && ...)) vendor(dst, sources...);
    else vendor(dst, Spare<D>(dst).copy_of(sources)...);
}

// The vendor's leaves -0.0 as it is.
template <class Vendor, class D, class S> TW_ONCE void absolute(Vendor vendor, D &dst, S &src) {
    alike(vendor, dst, src);
    each(dst, [&](size_t r, size_t c) { at(dst, r, c) += Element<D>(0); });
}

template <class Op, class Vendor, class D, class A, class B> TW_ONCE void binary(Vendor vendor, D &dst, A &a, B &b) {
    if (!would_drop_nan<Op>(a) && !would_drop_nan<Op>(b)) return alike(vendor, dst, a, b);
    each(dst, [&](size_t r, size_t c) { at(dst, r, c) = Op::of(at(a, r, c), at(b, r, c)); });
}

template <class Op, class Vendor, class D, class A>
TW_ONCE void with_scalar(Vendor vendor, D &dst, A &a, Element<A> b) {
    if (!would_drop_nan<Op>(a) && b == b) return vendor(dst, a, b);
    each(dst, [&](size_t r, size_t c) { at(dst, r, c) = Op::of(at(a, r, c), b); });
}

// `b` is a column, with scratch, or a row, without.
template <class Op, class Vendor, class D, class A, class B, class... Scratch>
TW_ONCE void broadcast(Vendor vendor, D &dst, A &a, B &b, Scratch &...scratch) {
    if constexpr (!is_integer<D>) {
        if (!would_drop_nan<Op>(a) && !would_drop_nan<Op>(b)) return vendor(dst, a, b, scratch...);
    }
    each(dst, [&](size_t r, size_t c) {
        at(dst, r, c) = Op::of(at(a, r, c), B::isRowMajor ? at(b, 0, c) : at(b, r, 0));
    });
}

template <class Op, class Vendor, class D, class S, class Scratch>
TW_ONCE void reduce_rows(Vendor vendor, D &dst, S &src, Scratch &scratch) {
    Plain<Element<S>, D::Rows, S::Cols> rows(src.GetValidRow(), src.GetValidCol());
    rows.data() = src.data();
    if (!would_drop_nan<Op>(src)) return vendor(dst, rows, scratch);
    each(src, [&](size_t r, size_t c) { at(dst, r, 0) = c ? Op::of(at(dst, r, 0), at(src, r, c)) : at(src, r, c); });
}

template <class Op, class Vendor, class D, class S> TW_ONCE void reduce_columns(Vendor vendor, D &dst, S &src) {
    if constexpr (!is_integer<D> && D::Cols == S::Cols) {
        if (!would_drop_nan<Op>(src)) return vendor(dst, src);
    }
    each(src, [&](size_t r, size_t c) { at(dst, 0, c) = r ? Op::of(at(dst, 0, c), at(src, r, c)) : at(src, r, c); });
}

// ---- Masks. A device has a row of bits for each row of data. The vendor's three instructions each differ from that.

template <class E> bool holds(E a, E b, CmpMode mode) {
    switch (mode) {
    case CmpMode::LT: return a < b;
    case CmpMode::LE: return a <= b;
    case CmpMode::GT: return a > b;
    case CmpMode::GE: return a >= b;
    case CmpMode::NE: return a != b;
    default: return a == b;
    }
}

template <class Mask, class A, class B> TW_ONCE void compare(Mask &mask, A &a, B &&b, CmpMode mode) {
    each(a, [&](size_t r, size_t c) {
        bool bit;
        if constexpr (pto::is_tile_data_v<std::decay_t<B>>) bit = holds(at(a, r, c), at(b, r, c), mode);
        else bit = holds<Element<A>>(at(a, r, c), b, mode);
        at(mask, r, c / 8) = (c % 8 ? at(mask, r, c / 8) : 0) | bit << c % 8;
    });
}

template <class D, class Mask, class A, class B, class Scratch>
TW_ONCE void select(D &dst, Mask &mask, A &a, B &b, Scratch &) {
    each(dst, [&](size_t r, size_t c) { at(dst, r, c) = at(mask, r, c / 8) >> c % 8 & 1 ? at(a, r, c) : at(b, r, c); });
}

// ---- Conversions. The vendor applies the mode only on the way to an integer, and does not saturate by default.

inline double whole(double x, RoundMode mode) {
    switch (mode) {
    case RoundMode::CAST_ROUND: return std::round(x);
    case RoundMode::CAST_FLOOR: return std::floor(x);
    case RoundMode::CAST_CEIL: return std::ceil(x);
    case RoundMode::CAST_TRUNC: return std::trunc(x);
    default: return std::rint(x);
    }
}

template <class To> To saturated(double x) {
    using Limits = std::numeric_limits<To>;
    return x != x ? 0 : x >= double(Limits::max()) ? Limits::max() : x <= double(Limits::min()) ? Limits::min() : To(x);
}

// The magnitude bits of a float count up with its value, so the two neighbours of x are one step apart.
template <class To, class From> To directed(From x, RoundMode mode) {
    using Bits = std::conditional_t<sizeof(To) == 2, uint16_t, uint32_t>;
    const auto magnitude = [](Bits bits) { return std::fabs((long double)float(std::bit_cast<To>(bits))); };
    const long double size = std::fabs((long double)x);
    const Bits nearest = std::bit_cast<Bits>(To(x));
    const Bits inner = nearest - (magnitude(nearest) > size), outer = inner + (magnitude(inner) < size);
    const bool tie = size - magnitude(inner) == magnitude(outer) - size;
    const bool outwards = mode == RoundMode::CAST_FLOOR   ? x < 0
                          : mode == RoundMode::CAST_CEIL  ? x > 0
                          : mode == RoundMode::CAST_ODD   ? inner % 2 == 0
                          : mode == RoundMode::CAST_ROUND ? nearest == outer || tie
                                                          : false;
    return std::bit_cast<To>(outwards ? outer : inner);
}

template <class D, class S> TW_ONCE void convert(D &dst, S &src, RoundMode mode, pto::SaturationMode = {}) {
    using To = Element<D>;
    using From = Element<S>;
    if constexpr (is_integer<D> && !is_integer<S>) {
        each(dst, [&](size_t r, size_t c) { at(dst, r, c) = saturated<To>(whole(float(at(src, r, c)), mode)); });
    } else if constexpr (std::is_same_v<To, From>) {
        each(dst, [&](size_t r, size_t c) { at(dst, r, c) = To(whole(at(src, r, c), mode)); });
    } else if (mode == RoundMode::CAST_RINT) {
        pto::TCVT(dst, src, mode, pto::SaturationMode::OFF);
    } else if constexpr (!is_integer<D> && (is_integer<S> || std::is_same_v<From, float>)) {
        each(dst, [&](size_t r, size_t c) { at(dst, r, c) = directed<To>(at(src, r, c), mode); });
    }
}

#define TW_VENDOR(name) inline constexpr auto vendor_##name = [](auto &&...operands) { pto::name(operands...); };
TW_VENDOR(TABS) TW_VENDOR(TSQRT) TW_VENDOR(TADD) TW_VENDOR(TSUB) TW_VENDOR(TMUL) TW_VENDOR(TDIV) TW_VENDOR(TMAX)
TW_VENDOR(TMIN) TW_VENDOR(TMAXS) TW_VENDOR(TMINS) TW_VENDOR(TROWEXPANDADD) TW_VENDOR(TROWEXPANDSUB)
TW_VENDOR(TROWEXPANDMUL) TW_VENDOR(TROWEXPANDDIV) TW_VENDOR(TROWEXPANDMAX) TW_VENDOR(TROWEXPANDMIN)
TW_VENDOR(TCOLEXPANDADD) TW_VENDOR(TCOLEXPANDSUB) TW_VENDOR(TCOLEXPANDMUL) TW_VENDOR(TCOLEXPANDDIV)
TW_VENDOR(TCOLEXPANDMAX) TW_VENDOR(TCOLEXPANDMIN) TW_VENDOR(TROWSUM) TW_VENDOR(TROWPROD) TW_VENDOR(TROWMAX)
TW_VENDOR(TROWMIN) TW_VENDOR(TCOLSUM) TW_VENDOR(TCOLPROD) TW_VENDOR(TCOLMAX) TW_VENDOR(TCOLMIN)
} // namespace tw::cpu

#define TW_CORRECT(correction, Op, name, ...) tw::cpu::correction<tw::cpu::Op>(tw::cpu::vendor_##name, __VA_ARGS__)

#define TASSIGN tw::cpu::assign
#define TLOAD tw::cpu::load
#define TPREFETCH tw::cpu::load
#define TSTORE tw::cpu::store
#define TCMP tw::cpu::compare
#define TCMPS tw::cpu::compare
#define TSEL tw::cpu::select
#define TCVT tw::cpu::convert
#define TABS(...) tw::cpu::absolute(tw::cpu::vendor_TABS, __VA_ARGS__)
#define TSQRT(...) tw::cpu::alike(tw::cpu::vendor_TSQRT, __VA_ARGS__)
#define TADD(...) TW_CORRECT(binary, Add, TADD, __VA_ARGS__)
#define TSUB(...) TW_CORRECT(binary, Sub, TSUB, __VA_ARGS__)
#define TMUL(...) TW_CORRECT(binary, Mul, TMUL, __VA_ARGS__)
#define TDIV(...) TW_CORRECT(binary, Div, TDIV, __VA_ARGS__)
#define TMAX(...) TW_CORRECT(binary, Max, TMAX, __VA_ARGS__)
#define TMIN(...) TW_CORRECT(binary, Min, TMIN, __VA_ARGS__)
#define TMAXS(...) TW_CORRECT(with_scalar, Max, TMAXS, __VA_ARGS__)
#define TMINS(...) TW_CORRECT(with_scalar, Min, TMINS, __VA_ARGS__)
#define TROWEXPANDADD(...) TW_CORRECT(broadcast, Add, TROWEXPANDADD, __VA_ARGS__)
#define TROWEXPANDSUB(...) TW_CORRECT(broadcast, Sub, TROWEXPANDSUB, __VA_ARGS__)
#define TROWEXPANDMUL(...) TW_CORRECT(broadcast, Mul, TROWEXPANDMUL, __VA_ARGS__)
#define TROWEXPANDDIV(...) TW_CORRECT(broadcast, Div, TROWEXPANDDIV, __VA_ARGS__)
#define TROWEXPANDMAX(...) TW_CORRECT(broadcast, Max, TROWEXPANDMAX, __VA_ARGS__)
#define TROWEXPANDMIN(...) TW_CORRECT(broadcast, Min, TROWEXPANDMIN, __VA_ARGS__)
#define TCOLEXPANDADD(...) TW_CORRECT(broadcast, Add, TCOLEXPANDADD, __VA_ARGS__)
#define TCOLEXPANDSUB(...) TW_CORRECT(broadcast, Sub, TCOLEXPANDSUB, __VA_ARGS__)
#define TCOLEXPANDMUL(...) TW_CORRECT(broadcast, Mul, TCOLEXPANDMUL, __VA_ARGS__)
#define TCOLEXPANDDIV(...) TW_CORRECT(broadcast, Div, TCOLEXPANDDIV, __VA_ARGS__)
#define TCOLEXPANDMAX(...) TW_CORRECT(broadcast, Max, TCOLEXPANDMAX, __VA_ARGS__)
#define TCOLEXPANDMIN(...) TW_CORRECT(broadcast, Min, TCOLEXPANDMIN, __VA_ARGS__)
#define TROWSUM(...) TW_CORRECT(reduce_rows, Add, TROWSUM, __VA_ARGS__)
#define TROWPROD(...) TW_CORRECT(reduce_rows, Mul, TROWPROD, __VA_ARGS__)
#define TROWMAX(...) TW_CORRECT(reduce_rows, Max, TROWMAX, __VA_ARGS__)
#define TROWMIN(...) TW_CORRECT(reduce_rows, Min, TROWMIN, __VA_ARGS__)
#define TCOLSUM(...) TW_CORRECT(reduce_columns, Add, TCOLSUM, __VA_ARGS__)
#define TCOLPROD(...) TW_CORRECT(reduce_columns, Mul, TCOLPROD, __VA_ARGS__)
#define TCOLMAX(...) TW_CORRECT(reduce_columns, Max, TCOLMAX, __VA_ARGS__)
#define TCOLMIN(...) TW_CORRECT(reduce_columns, Min, TCOLMIN, __VA_ARGS__)

#endif
