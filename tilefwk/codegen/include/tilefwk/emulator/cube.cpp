// The cube, and the loads from L1 that feed it. A fractal is 16 rows of one block each.
#include "machine.hpp"
#include "numbers.hpp"

namespace tw::emulator {
namespace {
constexpr int64_t SCALED_STEP = 64; // The elements along K that a pair of scales is for.

void check_fractals(const Operation &op, Fractals fractals) {
    op.field("first fractal", fractals.first, 0, 65535), op.field("repeats", fractals.count, 0, 255);
    op.field("source stride", fractals.stride, 0, 65535), op.field("destination gap", fractals.gap, 0, 65535);
}

// Where an element lies among fractals that are `row_step` and `column_step` fractals apart.
struct FractalGrid {
    int64_t size, row_step, column_step;

    int64_t at(int64_t row, int64_t col) const {
        const int64_t byte = col * size, fractal = row / FRACTAL_ROWS * row_step + byte / BLOCK * column_step;
        return fractal * FRACTAL + row % FRACTAL_ROWS * BLOCK + byte % BLOCK;
    }
};

// One axis of a feature map, under a filter.
struct Swept {
    int64_t length, before, after;
    Filter filter;

    int64_t stops() const { return (before + length + after - (filter.size - 1) * filter.dilation - 1) / filter.stride + 1; }
    int64_t at(int64_t stop, int64_t tap) const { return stop * filter.stride + tap * filter.dilation - before; }
    bool holds(int64_t place) const { return place >= 0 && place < length; }
};

// The rows of a left operand in L0A, or the columns of a right one in L0B, each `depth` long.
struct Factor {
    Type type;
    const uint8_t *elements;
    FractalGrid grid;
    int64_t depth;
    const uint8_t *scales = nullptr; // A block holds a pair for each of 16 lines, and blocks follow each other along K.

    void read(uint32_t &value, int64_t line, int64_t i) const { value = get<int8_t>(elements + grid.at(line, i)); }
    void read(float &value, int64_t line, int64_t i) const {
        value = type == Type::E2M1 ? get_minifloat(type, elements[grid.at(line, i / 2)] >> i % 2 * 4)
                                   : get_float(type, elements + grid.at(line, i));
        if (!scales) return;
        const int64_t block = line / FRACTAL_ROWS * (depth / SCALED_STEP) + i / SCALED_STEP;
        value *= get_scale(scales[block * BLOCK + line % FRACTAL_ROWS * 2 + i % SCALED_STEP / (SCALED_STEP / 2)]);
    }
};

// The scales of an operand are at a sixteenth of its address, in a buffer of their own.
const uint8_t *read_scales(Operation &op, Space space, const Factor &factor, int64_t address, int64_t fractals) {
    if (factor.type != Type::E2M1 && address % 1024) op.fail("is given an operand that is not at a multiple of 1 KiB");
    return op.read(space, address / 16, fractals * factor.depth / SCALED_STEP * BLOCK);
}

// c += a b, over whole fractals.
template <class Sum> void accumulate(uint8_t *c, const Factor &a, const Factor &b, int64_t m, int64_t n) {
    const int64_t k = a.depth;
    std::vector<Sum> rows(m * k), strip(k * 16);
    for (int64_t r = 0; r < m; ++r) {
        for (int64_t i = 0; i < k; ++i) a.read(rows[r * k + i], r, i);
    }
    for (int64_t first = 0; first < n; first += 16) {
        for (int64_t i = 0; i < k * 16; ++i) b.read(strip[i], first + i % 16, i / 16);
        for (int64_t r = 0; r < m; ++r) {
            uint8_t *const place = c + (first * m + r * 16) * sizeof(Sum);
            auto sums = get<std::array<Sum, 16>>(place);
            for (int64_t i = 0; i < k; ++i) {
                for (int j = 0; j < 16; ++j) sums[j] += rows[r * k + i] * strip[i * 16 + j];
            }
            put(place, sums);
        }
    }
}
} // namespace

void extract(Fractals fractals, const void *dst, const void *src) {
    Operation op(fractals.builtin, PIPE_MTE1);
    check_fractals(op, fractals);
    const int64_t target = op.offset(fractals.space, dst), source = op.offset(Space::L1, src);
    for (int64_t i = 0; i < fractals.count; ++i) {
        const uint8_t *const fractal =
            op.read(Space::L1, source + (fractals.first + i * fractals.stride) * FRACTAL, FRACTAL);
        std::memcpy(op.write(fractals.space, target + i * (1 + fractals.gap) * FRACTAL, FRACTAL), fractal, FRACTAL);
    }
}

// Two fractals of bytes make a square, whose transpose is two fractals again.
void extract_transposed_bytes(Fractals squares, int64_t fractal_gap, const void *dst, const void *src) {
    Operation op(squares.builtin, PIPE_MTE1);
    check_fractals(op, squares), op.field("gap between fractals", fractal_gap, 0, 65535);
    const int64_t target = op.offset(squares.space, dst), source = op.offset(Space::L1, src);
    for (int64_t i = 0; i < squares.count; ++i) {
        const int64_t start = source + (squares.first + i * squares.stride) * 2 * FRACTAL;
        const uint8_t *const square = op.read(Space::L1, start, 2 * FRACTAL);
        for (int64_t part = 0; part < 2; ++part) {
            const int64_t place = i * (1 + squares.gap) + part * (1 + fractal_gap);
            uint8_t *const fractal = op.write(squares.space, target + place * FRACTAL, FRACTAL);
            for (int at = 0; at < FRACTAL; ++at) {
                fractal[at] = square[at % BLOCK * BLOCK + part * FRACTAL_ROWS + at / BLOCK];
            }
        }
    }
}

// A transpose moves squares, of two fractals if the elements have 8 or 32 bits.
void extract_strips(Strips part, int element_size, const void *dst, const void *src) {
    Operation op(part.builtin, PIPE_MTE1);
    op.field("first fractal", part.row, 0, 65535), op.field("first strip", part.strip, 0, 65535);
    op.field("fractals", part.rows, 0, 255), op.field("strips", part.strips, 0, 255);
    op.field("source stride", part.src_stride, 0, 65535), op.field("destination stride", part.dst_stride, 0, 65535);
    const int64_t target = op.offset(part.space, dst), source = op.offset(Space::L1, src), width = BLOCK / element_size;
    const auto read_strip = [&](int64_t i) {
        const int64_t first = (part.strip + i) * part.src_stride + part.row;
        return op.read(Space::L1, source + first * FRACTAL, part.rows * FRACTAL);
    };
    const auto write_strip = [&](int64_t i, int64_t rows) {
        return op.write(part.space, target + i * part.dst_stride * FRACTAL, rows * BLOCK);
    };
    const int64_t rows = part.rows * FRACTAL_ROWS, cols = part.strips * width;
    if (!part.transposes) {
        for (int64_t i = 0; i < part.strips; ++i) std::memcpy(write_strip(i, rows), read_strip(i), rows * BLOCK);
        return;
    }
    if (rows % width || cols % FRACTAL_ROWS) op.fail("is asked to transpose part of a square");
    std::vector<uint8_t *> results(rows / width);
    for (size_t i = 0; i < results.size(); ++i) results[i] = write_strip(i, cols);
    for (int64_t i = 0; i < part.strips; ++i) {
        const uint8_t *element = read_strip(i);
        for (int64_t r = 0; r < rows; ++r) {
            for (int64_t c = i * width; c < (i + 1) * width; ++c, element += element_size) {
                std::memcpy(results[r / width] + c * BLOCK + r % width * element_size, element, element_size);
            }
        }
    }
}

// A fractal of scales is one block. Those for the same 16 lines follow each other.
void extract_scales(Strips part, const void *dst, const void *src) {
    Operation op(part.builtin, PIPE_MTE1);
    op.field("bands", part.rows, 0, 255), op.field("pairs", part.strips, 0, 255);
    op.field("source stride", part.src_stride, 0, 65535), op.field("destination stride", part.dst_stride, 0, 65535);
    const int64_t target = op.offset(part.space, dst), source = op.offset(Space::L1, src), bytes = part.strips * BLOCK;
    for (int64_t i = 0; i < part.rows; ++i) {
        const int64_t first = (part.row + i) * part.src_stride + part.strip;
        const uint8_t *const band = op.read(Space::L1, source + first * BLOCK, bytes);
        std::memcpy(op.write(part.space, target + i * part.dst_stride * BLOCK, bytes), band, bytes);
    }
}

// The patches have a row for each stop of the filter, and a block for each strip and tap (the vendor's LoadData_3D).
// With a 1 x 1 filter on a map of one row, that is a matrix that lies in strips. On the way to L0B img2col always
// transposes. A transpose moves squares of 16 x 16.
void extract_patch(Patch patch, int element_size, const void *dst, const void *src) {
    Operation op(patch.builtin, PIPE_MTE1);
    const uint64_t feature_map = op.registers().feature_maps[patch.second_map];
    const auto bits = [&](int first, int count) { return int64_t(feature_map >> first & ((1 << count) - 1)); };
    const Swept rows = {bits(16, 16), bits(48, 8), bits(56, 8), patch.down};
    const Swept cols = {bits(0, 16), bits(32, 8), bits(40, 8), patch.across};
    for (const Swept &axis : {rows, cols}) {
        op.field("side of the feature map", axis.length, 1, 32767), op.field("stride", axis.filter.stride, 1, 63);
        op.field("side of the filter", axis.filter.size, 1, 511), op.field("dilation", axis.filter.dilation, 1, 255);
    }
    if (feature_map >> 32 && op.registers().padding) op.fail("pads with a value that the kernel has not cleared");
    const bool in_strips = op.is_on(Generation::A5); // As L0A is there.
    if (!in_strips && op.registers().boundary) {
        op.fail("may wrap around in L1, since the kernel has not cleared its boundary");
    }
    if ((op.registers().patch_repeats >> 16 & 0xFF) != 1) op.fail("has a repeat count that the kernel has not set to 1");
    const int64_t pixels = rows.stops() * cols.stops(), taps = patch.down.size * patch.across.size;
    const int64_t width = BLOCK / element_size;
    op.field("first pixel", patch.m_start, 0, pixels - 1), op.field("pixels", patch.m, 1, pixels - patch.m_start);
    op.field("first channel", patch.k_start, 0, 65535);
    op.field("channels", patch.k, 1, patch.channels * taps - patch.k_start);
    if (patch.k_start % width || patch.k % width) op.fail("is given channels that split a block");

    const bool to_right = patch.space == Space::L0B, transposes = to_right || patch.transposes;
    const int64_t down = ceil_div(transposes ? patch.k : patch.m, FRACTAL_ROWS);
    const int64_t across = ceil_div(!transposes ? patch.k : to_right ? patch.m : ceil_div(patch.m, 16) * 16, width);
    if (in_strips && (transposes || op.registers().patch_repeats >> 32 != uint64_t(down))) {
        unimplemented("img2col that transposes, or whose strips are not next to each other");
    }
    const FractalGrid by_strips = {element_size, 1, down}, by_rows = {element_size, across, 1};
    const FractalGrid grid = to_right || in_strips ? by_strips : by_rows;
    uint8_t *const out = op.write(patch.space, op.offset(patch.space, dst), down * across * FRACTAL);
    std::memset(out, POISON, down * across * FRACTAL);
    for (int64_t first = 0; first < patch.k; first += width) {
        const int64_t block = (patch.k_start + first) / width, tap = block % taps;
        const int64_t strip = op.offset(Space::L1, src) + block / taps * rows.length * cols.length * BLOCK;
        const auto pixel = [&](int64_t at, int64_t count) { return op.read(Space::L1, strip + at * BLOCK, count * BLOCK); };
        // A plain matrix is read in one run, which is much quicker to check.
        const bool is_plain = taps == 1 && feature_map >> 16 == 1 && patch.across.stride == 1;
        const uint8_t *element = is_plain ? pixel(patch.m_start, patch.m) : nullptr;
        for (int64_t m = 0; m < patch.m; ++m) {
            if (!is_plain) {
                static const uint8_t zeros[BLOCK] = {};
                const int64_t y = rows.at((patch.m_start + m) / cols.stops(), tap / patch.across.size);
                const int64_t x = cols.at((patch.m_start + m) % cols.stops(), tap % patch.across.size);
                element = rows.holds(y) && cols.holds(x) ? pixel(y * cols.length + x, 1) : zeros;
            }
            for (int64_t k = first; k < first + width; ++k, element += element_size) {
                std::memcpy(out + (transposes ? grid.at(k, m) : grid.at(m, k)), element, element_size);
            }
        }
    }
}

// The strides of all three matrices follow from m, k and n. The rest of K's last fractal is summed too.
void multiply(Product product, const void *c, const void *a, const void *b) {
    const Type type = product.type;
    const int64_t size = size_of(type), down = ceil_div(product.m, 16), across = ceil_div(product.n, 16);
    // From ten fractals on, the first is written before the next product reads it.
    Operation op(product.is_scaled ? "mad_mx" : "mad", PIPE_M, down * across >= 10);
    op.field("m", product.m, 1, 4095), op.field("k", product.k, 1, 4095), op.field("n", product.n, 1, 4095);
    if (!is_float(type) && type != Type::INT8) unimplemented("mad of this type");
    if (product.is_scaled && product.k % SCALED_STEP) op.fail("is given a K that is not a multiple of 64");

    const int64_t width = type == Type::E2M1 ? 2 * BLOCK : BLOCK / size, deep = ceil_div(product.k, width);
    const int64_t m = down * 16, k = deep * width, n = across * 16;
    // L0A has its fractals by rows on A2/A3, and by strips on the 950.
    const int64_t pitch = product.aligns_k && size == 4 ? ceil_div(deep, 2) * 2 : deep;
    const FractalGrid left = op.is_on(Generation::A5) ? FractalGrid{size, 1, down} : FractalGrid{size, pitch, 1};
    const FractalGrid right = {size, 1, across};
    const int64_t left_start = op.offset(Space::L0A, a), right_start = op.offset(Space::L0B, b);
    const uint8_t *const rows = op.read(Space::L0A, left_start, deep * FRACTAL);
    for (int64_t i = 1; i < down; ++i) op.read(Space::L0A, left_start + i * pitch * FRACTAL, deep * FRACTAL);
    const uint8_t *const columns = op.read(Space::L0B, right_start, deep * across * FRACTAL);
    Factor first = {type, rows, left, k}, second = {product.right_type, columns, right, k};
    if (product.is_scaled) {
        first.scales = read_scales(op, Space::L0A_MX, first, left_start, down);
        second.scales = read_scales(op, Space::L0B_MX, second, right_start, across);
    }
    uint8_t *const sums = op.write(Space::L0C, op.offset(Space::L0C, c), m * n * 4);

    if (product.from_zero) {
        std::memset(sums, 0, m * n * 4);
    } else if (product.from_bias) {
        const int64_t start = op.offset(Space::BIAS, reinterpret_cast<void *>(uintptr_t(c) >> 32));
        const uint8_t *const bias = op.read(Space::BIAS, start, n * 4);
        for (int64_t line = 0; line < across * m; ++line) std::memcpy(sums + line * 64, bias + line / m * 64, 64);
    }
    (is_float(type) ? accumulate<float> : accumulate<uint32_t>)(sums, first, second, m, n);
}
} // namespace tw::emulator
