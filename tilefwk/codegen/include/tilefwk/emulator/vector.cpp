// The vector unit of A2/A3. An instruction repeats over 256 bytes at a time, under a mask of the lanes that take part.
#include "machine.hpp"
#include "numbers.hpp"

namespace tw::emulator {
namespace {
constexpr int REPEAT = 256, MOST_LANES = 128, MOST_REPEATS = 255;
constexpr int64_t NARROW_STRIDE = 255, WIDE_STRIDE = 65535; // A binary instruction has six strides to fit in.

using Lanes = std::array<uint8_t, REPEAT>;

// One repeat: its number, and the lanes that take part, as runs from the first to past the last.
struct Repeat {
    int64_t number;
    std::vector<std::pair<int, int>> runs;

    template <class Visit> void each_lane(Visit visit) const {
        for (const auto &[first, last] : runs) {
            for (int lane = first; lane < last; ++lane) visit(lane);
        }
    }
};

class VectorOperation : public Operation {
public:
    // The widest operand decides how many lanes there are.
    VectorOperation(Repeats repeats, int widest)
        : Operation(repeats.builtin, PIPE_V), lanes(REPEAT / widest), count_(repeats.count) {}

    const int lanes;

    // For the instructions that take no mask.
    int64_t plain_count() const { return field("repeats", count_, 0, MOST_REPEATS), count_; }
    int64_t count() const { return registers().counts ? ceil_div(registers().mask[0], lanes) : plain_count(); }

    // A stride between repeats matters only if there are several.
    Strided checked(Strided operand, int64_t most) const {
        field("block stride", operand.block_stride, 0, most);
        if (count() > 1) field("repeat stride", operand.repeat_stride, 0, most);
        return operand;
    }

    template <class Visit> void each_repeat(Visit visit) const {
        const Registers &now = registers();
        Repeat repeat;
        if (now.counts) {
            field("count of elements", now.mask[0], 1, UINT32_MAX);
        } else {
            for (int lane = 0; lane < lanes; ++lane) {
                if (!(now.mask[lane / 64] >> lane % 64 & 1)) continue;
                if (repeat.runs.empty() || repeat.runs.back().second != lane) repeat.runs.emplace_back(lane, lane);
                ++repeat.runs.back().second;
            }
        }
        for (repeat.number = 0; repeat.number < count(); ++repeat.number) {
            if (now.counts) repeat.runs = {{0, std::min<int64_t>(lanes, now.mask[0] - repeat.number * lanes)}};
            visit(repeat);
        }
    }

    // Visits the stretches of UB that hold a repeat's lanes: their offsets there and in the repeat, and their size.
    template <class Visit> void each_stretch(Strided operand, int size, const Repeat &repeat, Visit visit) const {
        const int64_t start = offset(Space::UB, operand.address) + repeat.number * operand.repeat_stride * BLOCK;
        for (const auto &[first, last] : repeat.runs) {
            for (int64_t at = first * size, end; at < last * size; at = end) {
                end =
                    operand.block_stride == 1 ? last * size : std::min<int64_t>(last * size, (at / BLOCK + 1) * BLOCK);
                visit(start + at / BLOCK * operand.block_stride * BLOCK + at % BLOCK, at, end - at);
            }
        }
    }

    void load(Lanes &values, Strided operand, int size, const Repeat &repeat) {
        each_stretch(operand, size, repeat, [&](int64_t offset, int64_t at, int64_t bytes) {
            std::memcpy(&values[at], read(Space::UB, offset, bytes), bytes);
        });
    }

    void store(Strided operand, const Lanes &values, int size, const Repeat &repeat) {
        each_stretch(operand, size, repeat, [&](int64_t offset, int64_t at, int64_t bytes) {
            std::memcpy(write(Space::UB, offset, bytes), &values[at], bytes);
        });
    }

private:
    const int64_t count_;
};

Lanes spread(const void *scalar, int size) {
    Lanes values = {};
    for (int at = 0; scalar && at < REPEAT; at += size) std::memcpy(&values[at], scalar, size);
    return values;
}
} // namespace

void map(Repeats repeats, Function function, Strided dst, Strided a, const Source *b) {
    const int size = size_of(repeats.type);
    VectorOperation op(repeats, size);
    const bool binary = b && !b->scalar;
    const int64_t most = binary ? NARROW_STRIDE : WIDE_STRIDE;
    const uint64_t control = op.registers().control;
    op.checked(dst, most), op.checked(a, most), op.checked(binary ? b->lanes : a, most);
    Lanes x, y = spread(b ? b->scalar : nullptr, size);
    if (function == Function::SHL || function == Function::SHR) {
        op.field("shift", get_integer(repeats.type, y.data()), 0, 8 * size);
    }
    op.each_repeat([&](const Repeat &repeat) {
        op.load(x, a, size, repeat);
        if (binary) op.load(y, b->lanes, size, repeat);
        repeat.each_lane(
            [&](int i) { apply(function, repeats.type, &x[i * size], &x[i * size], &y[i * size], control); });
        op.store(dst, x, size, repeat);
    });
}

// The product is rounded to the destination's type before it is added. In the vendor's table of special values,
// MAX * MAX - inf is NaN where the types agree.
void axpy(Repeats repeats, Type to, Strided dst, Strided src, const void *scalar) {
    const int to_size = size_of(to), size = size_of(repeats.type);
    VectorOperation op(repeats, to_size);
    if (!is_float(to)) unimplemented("vaxpy of integers");
    const uint64_t control = op.registers().control;
    op.checked(dst, WIDE_STRIDE), op.checked(src, WIDE_STRIDE);
    const float factor = get_float(repeats.type, static_cast<const uint8_t *>(scalar));
    Lanes x, y;
    op.each_repeat([&](const Repeat &repeat) {
        op.load(x, src, size, repeat), op.load(y, dst, to_size, repeat);
        repeat.each_lane([&](int i) {
            uint8_t product[4];
            put_float(to, product, get_float(repeats.type, &x[i * size]) * factor, Rounding::RINT, control);
            apply(Function::ADD, to, &y[i * to_size], &y[i * to_size], product, control);
        });
        op.store(dst, y, to_size, repeat);
    });
}

void fill(Repeats repeats, Strided dst, const void *scalar) {
    const int size = size_of(repeats.type);
    VectorOperation op(repeats, size);
    if (size != 2 && size != 4) unimplemented("vector_dup of this type");
    op.checked(dst, WIDE_STRIDE);
    const Lanes values = spread(scalar, size);
    op.each_repeat([&](const Repeat &repeat) { op.store(dst, values, size, repeat); });
}

// A byte holds two lanes, the first in its low bits.
void unpack_int4(Repeats repeats, Strided dst, Strided src) {
    VectorOperation op(repeats, 2);
    op.checked(dst, NARROW_STRIDE), op.checked(src, NARROW_STRIDE);
    Lanes x, y;
    op.each_repeat([&](const Repeat &repeat) {
        Repeat bytes = repeat;
        for (auto &[first, last] : bytes.runs) {
            if (first % 2 || last % 2) op.fail("is given a mask that splits a byte");
            first /= 2, last /= 2;
        }
        op.load(x, src, 1, bytes);
        repeat.each_lane([&](int i) {
            put_integer_as_float(Type::FLOAT16, &y[2 * i], ((x[i / 2] >> i % 2 * 4 & 15) ^ 8) - 8, Rounding::RINT);
        });
        op.store(dst, y, 2, repeat);
    });
}

void convert(Repeats repeats, Type to, Rounding rounding, Strided dst, Strided src) {
    const int to_size = size_of(to), size = size_of(repeats.type);
    VectorOperation op(repeats, std::max(to_size, size));
    const uint64_t control = op.registers().control;
    op.checked(dst, WIDE_STRIDE), op.checked(src, WIDE_STRIDE);
    Lanes x, y;
    op.each_repeat([&](const Repeat &repeat) {
        op.load(x, src, size, repeat);
        repeat.each_lane(
            [&](int i) { convert_one(to, &y[i * to_size], repeats.type, &x[i * size], rounding, control); });
        op.store(dst, y, to_size, repeat);
    });
}

// It ignores the mask, so the last repeat of a row runs past the row's end, into bytes that another pipe may be
// writing. Nothing uses those lanes' bits. Of that repeat, only the first lane is sure to be the row's own.
void compare(Repeats repeats, Relation relation, const void *dst, Strided a, Source b) {
    const Type type = repeats.type;
    const int size = size_of(type);
    VectorOperation op(repeats, size);
    if (!is_float(type) && (type != Type::INT32 || relation != Relation::EQ)) unimplemented("this integer comparison");
    op.checked(a, b.scalar ? WIDE_STRIDE : NARROW_STRIDE), op.checked(b.lanes, NARROW_STRIDE);
    const int64_t start = op.offset(Space::UB, dst), bytes = op.lanes / 8;
    Lanes x, y = spread(b.scalar, size);
    for (Repeat repeat = {0, {{0, op.lanes}}}; repeat.number < op.count(); ++repeat.number) {
        const auto load = [&](Lanes &values, Strided operand) {
            if (repeat.number + 1 < op.count()) return op.load(values, operand, size, repeat);
            op.load(values, operand, size, {repeat.number, {{0, 1}}});
            op.each_stretch(operand, size, repeat, [&](int64_t offset, int64_t at, int64_t count) {
                std::memcpy(&values[at], op.glance(Space::UB, offset, count), count);
            });
        };
        load(x, a);
        if (!b.scalar) load(y, b.lanes);
        uint8_t *const bits = op.write(Space::UB, start + repeat.number * bytes, bytes);
        std::memset(bits, 0, bytes);
        repeat.each_lane([&](int i) { bits[i / 8] |= holds(relation, type, &x[i * size], &y[i * size]) << i % 8; });
    }
}

// The register has 128 bits. As an address or a scalar, only the first 32 count.
void set_select_word(const void *holder) {
    Operation op("set_cmpmask", PIPE_V);
    registers().select_word = get<uint32_t>(op.read(Space::UB, op.offset(Space::UB, holder), 16));
}

static void select_by(const void *mask, Repeats repeats, Strided dst, Strided a, Source b) {
    const int size = size_of(repeats.type);
    VectorOperation op(repeats, size);
    op.checked(dst, NARROW_STRIDE), op.checked(a, NARROW_STRIDE), op.checked(b.lanes, NARROW_STRIDE);
    const int64_t start = op.offset(Space::UB, mask);
    const Lanes scalars = spread(b.scalar, size);
    Lanes x, y;
    op.each_repeat([&](const Repeat &repeat) {
        if (repeat.runs.empty()) return;
        op.load(x, a, size, repeat);
        if (b.scalar) y = scalars;
        else op.load(y, b.lanes, size, repeat);
        const int64_t bytes = ceil_div(repeat.runs.back().second, 8);
        const uint8_t *const bits = op.read(Space::UB, start + repeat.number * op.lanes / 8, bytes);
        repeat.each_lane([&](int i) {
            if (bits[i / 8] >> i % 8 & 1) std::memcpy(&y[i * size], &x[i * size], size);
        });
        op.store(dst, y, size, repeat);
    });
}

void select(Repeats repeats, Strided dst, Strided a, Strided b) {
    select_by(reinterpret_cast<void *>(uintptr_t(registers().select_word)), repeats, dst, a, {b});
}

void select_scalar(Repeats repeats, Strided dst, Strided a, const void *mask) {
    select_by(mask, repeats, dst, a, {{}, &registers().select_word});
}

// Neighbours are combined in pairs, and each partial result is rounded. The stride counts one repeat's results.
void reduce(Repeats repeats, Function function, bool by_block, const void *dst, int64_t dst_stride, Strided src) {
    const int size = size_of(repeats.type);
    VectorOperation op(repeats, size);
    if (!is_float(repeats.type)) unimplemented("a reduction of integers");
    op.checked(src, WIDE_STRIDE), op.checked({dst, 0, dst_stride}, WIDE_STRIDE);
    const int width = by_block ? BLOCK / size : op.lanes, results = op.lanes / width;
    const int64_t start = op.offset(Space::UB, dst, results * size);
    Lanes x;
    op.each_repeat([&](const Repeat &repeat) {
        op.load(x, src, size, repeat);
        bool present[MOST_LANES] = {};
        repeat.each_lane([&](int i) { present[i] = true; });
        for (int step = 1; step < width; step *= 2) {
            for (int i = 0; i < op.lanes; i += 2 * step) {
                uint8_t *const left = &x[i * size], *const right = left + step * size;
                if (!present[i + step]) continue;
                if (present[i]) apply(function, repeats.type, left, left, right, op.registers().control);
                else std::memcpy(left, right, size);
                present[i] = true;
            }
        }
        for (int i = 0; i < results; ++i) {
            const int64_t offset = start + (repeat.number * dst_stride * results + i) * size;
            if (present[i * width]) std::memcpy(op.write(Space::UB, offset, size), &x[i * width * size], size);
        }
    });
}

// Each of eight elements fills a block.
void broadcast(Repeats repeats, Strided dst, const void *src) {
    const int size = size_of(repeats.type);
    VectorOperation op(repeats, size);
    op.field("block stride", dst.block_stride, 0, WIDE_STRIDE);
    op.field("repeat stride", dst.repeat_stride, 0, WIDE_STRIDE);
    const int64_t start = op.offset(Space::UB, src);
    Lanes values;
    for (Repeat repeat = {0, {{0, op.lanes}}}; repeat.number < op.plain_count(); ++repeat.number) {
        const uint8_t *const elements = op.read(Space::UB, start + repeat.number * 8 * size, 8 * size);
        repeat.each_lane([&](int i) { std::memcpy(&values[i * size], elements + i * size / BLOCK * size, size); });
        op.store(dst, values, size, repeat);
    }
}

// The offsets count bytes from `base`.
void gather(Repeats repeats, Strided dst, const void *offsets, uint64_t base) {
    const int size = size_of(repeats.type);
    VectorOperation op(repeats, size);
    op.checked(dst, WIDE_STRIDE);
    const int64_t table = op.offset(Space::UB, offsets), start = op.offset(Space::UB, reinterpret_cast<void *>(base));
    Lanes values;
    op.each_repeat([&](const Repeat &repeat) {
        repeat.each_lane([&](int i) {
            const uint32_t offset = get<uint32_t>(op.read(Space::UB, table + (repeat.number * op.lanes + i) * 4, 4));
            if (offset % size) op.fail("is given the offset " + std::to_string(offset) + ", which splits an element");
            std::memcpy(&values[i * size], op.read(Space::UB, start + offset, size), size);
        });
        op.store(dst, values, size, repeat);
    });
}

// Patterns 1 and 2 keep one of two elements, and 3 to 6 one of four. Here the count in the mask is that of each repeat,
// however long, and the results of all repeats follow each other with no gaps.
void pick(Repeats repeats, int pattern, const void *dst, Strided src) {
    if (!registers().counts || src.block_stride != 1) unimplemented("vreducev2 on lanes or on spaced blocks");
    const int size = size_of(repeats.type), step = pattern < 3 ? 2 : 4, first = pattern - (pattern < 3 ? 1 : 3);
    VectorOperation op(repeats, size);
    const int64_t length = op.registers().mask[0], source = op.offset(Space::UB, src.address);
    op.field("pattern", pattern, 1, 6), op.field("count of elements", length, 1, UINT32_MAX);
    op.field("repeats", repeats.count, 1, UINT16_MAX), op.field("repeat stride", src.repeat_stride, 0, WIDE_STRIDE);
    std::vector<uint8_t> kept;
    for (int64_t repeat = 0; repeat < repeats.count; ++repeat) {
        const uint8_t *const row = op.read(Space::UB, source + repeat * src.repeat_stride * BLOCK, length * size);
        for (int64_t at = first * size; at < length * size; at += step * size) {
            kept.insert(kept.end(), row + at, row + at + size);
        }
    }
    std::memcpy(op.write(Space::UB, op.offset(Space::UB, dst), kept.size()), kept.data(), kept.size());
}

// Sixteen blocks, whose addresses are in a pair of registers, become sixteen others. A row of 32-bit results takes two
// blocks, and one of bytes takes half a block. A lone repeat, unlike the first of several, starts one stride along.
// PTO-ISA leaves the address null for a row past the last. A device reads the start of UB for it, which is junk.
void transpose(Repeats repeats, int dst, int src, int64_t dst_stride, int64_t src_stride, bool dst_high,
               bool src_high) {
    const int size = size_of(repeats.type), used = size == 1 ? BLOCK / 2 : BLOCK, per_block = used / size;
    VectorOperation op(repeats, size);
    op.field("destination stride", dst_stride, 0, WIDE_STRIDE), op.field("source stride", src_stride, 0, WIDE_STRIDE);
    const auto address = [&](int pair, int i) { return op.registers().addresses[(pair + i / 8) % 8][i % 8]; };
    const auto block = [&](int pair, int i) {
        return op.offset(Space::UB, reinterpret_cast<void *>(address(pair, i)));
    };
    for (int64_t repeat = 0; repeat < op.plain_count(); ++repeat) {
        const int64_t step = (repeats.count == 1 ? 1 : repeat) * BLOCK;
        uint8_t rows[16][BLOCK];
        std::memset(rows, POISON, sizeof rows);
        for (int i = 0; i < 16; ++i) {
            if (!address(src, i)) continue;
            std::memcpy(rows[i], op.read(Space::UB, block(src, i) + step * src_stride + src_high * used, used), used);
        }
        for (int i = 0; i < 16; ++i) {
            uint8_t *const out = op.write(Space::UB, block(dst, i) + step * dst_stride + dst_high * used, used);
            for (int j = 0, at = i * per_block; j < per_block; ++j, ++at) {
                std::memcpy(out + j * size, &rows[at % 16][at / 16 * size], size);
            }
        }
    }
}
} // namespace tw::emulator
