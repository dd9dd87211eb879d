// Copies between GM and the on-chip buffers, and within them.
#include "machine.hpp"
#include "numbers.hpp"

namespace tw::emulator {
namespace {
constexpr int64_t MOST_BURSTS = 4095, MOST_BLOCKS = 65535, MOST_BYTES = (1 << 21) - 1;

void copy_blocks(pipe_t pipe, Bursts bursts, Space to, const void *dst, Space from, const void *src) {
    Operation op(bursts.builtin, pipe);
    if (from == Space::UB && to == Space::L1) op.reach(0);
    op.field("bursts", bursts.count, 1, MOST_BURSTS), op.field("burst length", bursts.length, 1, MOST_BLOCKS);
    op.field("source gap", bursts.src_gap, 0, MOST_BLOCKS), op.field("destination gap", bursts.dst_gap, 0, MOST_BLOCKS);
    const int64_t target = op.offset(to, dst), source = op.offset(from, src), bytes = bursts.length * BLOCK;
    for (int64_t i = 0; i < bursts.count; ++i) {
        const uint8_t *const burst = op.read(from, source + i * (bytes + bursts.src_gap * BLOCK), bytes);
        std::memmove(op.write(to, target + i * (bytes + bursts.dst_gap * BLOCK), bytes), burst, bytes);
    }
}

// Between GM and UB, a burst is any number of bytes. In UB it takes whole blocks. Gives their size.
int64_t check_unaligned(const Operation &op, Bursts bursts, int64_t gm_gap, int64_t ub_gap) {
    op.field("bursts", bursts.count, 1, MOST_BURSTS), op.field("burst length", bursts.length, 1, MOST_BYTES);
    op.field("gap in GM", gm_gap, 0, UINT32_MAX), op.field("gap in UB", ub_gap, 0, UINT32_MAX);
    return ceil_div(bursts.length, BLOCK) * BLOCK;
}

void check_plain_store(const Operation &op) {
    if (op.registers().atomic) op.fail("may add to GM, since the kernel has not turned atomic stores off");
}

template <class T> void add_to(uint8_t *totals, const uint8_t *addends, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += sizeof(T)) put(totals + at, T(get<T>(totals + at) + get<T>(addends + at)));
}

// On the 950, two loops go around the bursts. On chip, those start on blocks unless they have no gaps at all.
void check_lines(const Operation &op, Lines lines, uint64_t loops, int64_t gm_stride, int64_t stride) {
    if (loops != (1 << 21 | 1)) op.fail("may repeat, since the kernel has not set its loops to run once");
    op.field("bursts", lines.count, 1, MOST_BURSTS), op.field("burst length", lines.length, 1, MOST_BYTES);
    op.field("stride in GM", gm_stride, 0, (int64_t(1) << 40) - 1), op.field("stride on chip", stride, 0, MOST_BYTES);
    if (stride != lines.length && stride % BLOCK) op.fail("is given a stride on chip that splits a block");
}

// The rest of each line's last block is junk. Lines with no gaps have only one last block.
void copy_in(Operation &op, Lines lines, Space to, const void *dst, const void *src) {
    const int64_t target = op.offset(to, dst), source = op.offset(Space::GM, src);
    for (int64_t i = 0; i < lines.count; ++i) {
        const int64_t at = target + i * lines.dst_stride, junk = -(at + lines.length) & (BLOCK - 1);
        uint8_t *const row = op.write(to, at, lines.length + junk);
        std::memcpy(row, op.read(Space::GM, source + i * lines.src_stride, lines.length), lines.length);
        std::memset(row + lines.length, POISON, junk);
    }
}

void copy_out(Operation &op, Lines lines, const void *dst, const void *src) {
    const atomic_type_t sums = op.registers().atomic ? op.registers().atomic_type : ATOMIC_NONE;
    if (sums == ATOMIC_NONE) check_plain_store(op);
    const int64_t target = op.offset(Space::GM, dst), source = op.offset(Space::UB, src);
    for (int64_t i = 0; i < lines.count; ++i) {
        const uint8_t *const row = op.read(Space::UB, source + i * lines.src_stride, lines.length);
        const int64_t at = target + i * lines.dst_stride;
        if (sums == ATOMIC_F32) add_to<float>(op.add(at, lines.length), row, lines.length);
        else if (sums == ATOMIC_S32) add_to<uint32_t>(op.add(at, lines.length), row, lines.length);
        else std::memcpy(op.write(Space::GM, at, lines.length), row, lines.length);
    }
}
} // namespace

void copy_in_ub(Bursts bursts, const void *dst, const void *src) {
    copy_blocks(PIPE_V, bursts, Space::UB, dst, Space::UB, src);
}

void load_l1(Bursts bursts, const void *dst, const void *src) {
    copy_blocks(PIPE_MTE2, bursts, Space::L1, dst, Space::GM, src);
}

void copy_to_cube(Bursts bursts, const void *dst, const void *src) {
    copy_blocks(PIPE_MTE3, bursts, Space::L1, dst, Space::UB, src);
}

void load_ub(Bursts bursts, const void *dst, const void *src) {
    Operation op(bursts.builtin, PIPE_MTE2);
    const int64_t stride = check_unaligned(op, bursts, bursts.src_gap, bursts.dst_gap) + bursts.dst_gap * BLOCK;
    const Lines lines = {bursts.builtin, bursts.count, bursts.length, bursts.length + bursts.src_gap, stride};
    copy_in(op, lines, Space::UB, dst, src);
}

void store_ub(Bursts bursts, const void *dst, const void *src) {
    Operation op(bursts.builtin, PIPE_MTE3);
    const int64_t stride = check_unaligned(op, bursts, bursts.dst_gap, bursts.src_gap) + bursts.src_gap * BLOCK;
    copy_out(op, {bursts.builtin, bursts.count, bursts.length, stride, bursts.length + bursts.dst_gap}, dst, src);
}

void load_lines(Lines lines, Space to, const void *dst, const void *src) {
    Operation op(lines.builtin, PIPE_MTE2);
    const uint64_t loops = to == Space::UB ? op.registers().loops_to_ub : op.registers().loops_to_l1;
    check_lines(op, lines, loops, lines.src_stride, lines.dst_stride);
    copy_in(op, lines, to, dst, src);
}

void store_lines(Lines lines, const void *dst, const void *src) {
    Operation op(lines.builtin, PIPE_MTE3);
    check_lines(op, lines, op.registers().loops_to_gm, lines.dst_stride, lines.src_stride);
    copy_out(op, lines, dst, src);
}

// Each block of a row goes to its own strip. The rest of the last one is zeros.
void load_fractals(const char *builtin, int element_size, const void *dst, const void *src, Rows matrix) {
    Operation op(builtin, PIPE_MTE2);
    op.field("rows", matrix.rows, 1, 16384), op.field("columns", matrix.cols, 1, 65535);
    op.field("stride in GM", matrix.stride, 1, op.is_on(Generation::A5) ? UINT32_MAX : 65535);
    op.field("stride of strips", matrix.strip_stride, 1, 16384);
    op.field("stride of rows", matrix.row_stride, 1, 16384);
    const int64_t target = op.offset(Space::L1, dst), source = op.offset(Space::GM, src);
    const int64_t bytes = matrix.cols * element_size;
    for (int64_t r = 0; r < matrix.rows; ++r) {
        const uint8_t *const row = op.read(Space::GM, source + r * matrix.stride * element_size, bytes);
        for (int64_t strip = 0; strip * BLOCK < bytes; ++strip) {
            const int64_t offset = target + (strip * matrix.strip_stride + r * matrix.row_stride) * BLOCK;
            uint8_t *const block = op.write(Space::L1, offset, BLOCK);
            std::memset(block, 0, BLOCK);
            std::memcpy(block, row + strip * BLOCK, std::min(BLOCK, bytes - strip * BLOCK));
        }
    }
}

// The same, for a matrix whose columns lie in GM as runs.
void load_columns(const char *builtin, int element_size, const void *dst, const void *src, Rows matrix) {
    Operation op(builtin, PIPE_MTE2);
    op.field("rows", matrix.rows, 1, 16384), op.field("columns", matrix.cols, 1, 65535);
    op.field("stride of strips", matrix.strip_stride, 1, 16384);
    op.field("stride of rows", matrix.row_stride, 1, 16384);
    const int64_t target = op.offset(Space::L1, dst), source = op.offset(Space::GM, src), width = BLOCK / element_size;
    std::vector<uint8_t *> blocks(matrix.rows);
    for (int64_t c = 0; c < matrix.cols; ++c) {
        const uint8_t *const column =
            op.read(Space::GM, source + c * matrix.stride * element_size, matrix.rows * element_size);
        for (int64_t r = 0; r < matrix.rows; ++r) {
            if (c % width == 0) {
                const int64_t block = c / width * matrix.strip_stride + r * matrix.row_stride;
                std::memset(blocks[r] = op.write(Space::L1, target + block * BLOCK, BLOCK), 0, BLOCK);
            }
            std::memcpy(blocks[r] + c % width * element_size, column + r * element_size, element_size);
        }
    }
}

// The configuration has 15 bits each for the bursts, their length and their gap, 16 bits apart.
void fill_l1(const void *dst, uint64_t configuration, uint32_t pattern) {
    Operation op("create_cbuf_matrix", PIPE_MTE2);
    const int64_t count = configuration & 0xffff, length = configuration >> 16 & 0xffff, gap = configuration >> 32;
    op.field("bursts", count, 0, 32767), op.field("burst length", length, 0, 32767), op.field("gap", gap, 0, 32767);
    const int64_t target = op.offset(Space::L1, dst);
    for (int64_t i = 0; i < count && length; ++i) {
        uint8_t *const burst = op.write(Space::L1, target + i * (length + gap) * BLOCK, length * BLOCK);
        for (int64_t at = 0; at < length * BLOCK; at += sizeof pattern) put(burst + at, pattern);
    }
}

void load_bias(Bursts bursts, uint64_t dst, const void *src, bool widens) {
    Operation op(bursts.builtin, PIPE_MTE1);
    if (bursts.count != 1) unimplemented("copy_cbuf_to_bt of several bursts");
    op.field("burst length", bursts.length, 1, MOST_BLOCKS);
    const int64_t bytes = bursts.length * BLOCK, target = op.offset(Space::BIAS, reinterpret_cast<void *>(dst));
    const uint8_t *const source = op.read(Space::L1, op.offset(Space::L1, src), bytes);
    uint8_t *const table = op.write(Space::BIAS, target, bytes << widens);
    if (!widens) std::memcpy(table, source, bytes);
    for (int64_t at = 0; widens && at < bytes; at += 2) put(table + 2 * at, get_float(Type::FLOAT16, source + at));
}

namespace {
// The vendor gives ReLU as max(0, x), and says nothing of NaN. It is 0 here, so that whatever counts on it shows.
float rectified(float sum, bool relu) { return relu && !(sum > 0) ? 0 : sum; }

// As the scripts of the example fixpipe_l0c2gm have it: 10 bits of the scale's fraction count, and results saturate.
void put_scaled(Type to, uint8_t *result, float sum, uint64_t word) {
    if (word >> 32 != (to == Type::INT8) << 14) unimplemented("a scale with a shift, an offset or the wrong sign");
    const uint32_t bits = word & 0xffffe000;
    const float value = sum * get<float>(reinterpret_cast<const uint8_t *>(&bits));
    if (is_float(to)) put_float(to, result, value, Rounding::RINT, 0);
    else put_integer(to, result, saturated(to, to_integer(value, Rounding::RINT)));
}

atomic_type_t atomic_type_for(Type type) {
    if (type == Type::FLOAT32 || type == Type::INT32) return type == Type::INT32 ? ATOMIC_S32 : ATOMIC_F32;
    return type == Type::FLOAT16 ? ATOMIC_F16 : ATOMIC_BF16;
}

QuantMode_t mode_for(Type to, Type from) {
    if (to == from) return NoQuant;
    if (from == Type::INT32) return to == Type::FLOAT16 ? DEQF16 : REQ8;
    return to == Type::FLOAT16 ? F322F16 : to == Type::BFLOAT16 ? F322BF16 : QF322B8_PRE;
}
} // namespace

// From strips of 16 columns in L0C to rows in GM. A narrowing store rounds to nearest even.
void store_accumulator(Type to, Type from, const void *dst, const void *src, uint64_t shape, uint64_t options) {
    Operation op("copy_matrix_cc_to_gm", PIPE_FIX);
    const bool adds = op.registers().atomic && op.registers().atomic_type == atomic_type_for(to);
    if (!adds) check_plain_store(op);
    const int64_t cols = shape >> 4 & 0xfff, rows = shape >> 16 & 0xffff, stride = shape >> 32;
    const Registers &now = op.registers();
    const int64_t strip_rows = options & 0xffff, size = size_of(to);
    const uint64_t mode = mode_for(to, from), to_rows = 1ull << 43, relu = options & 1ull << 39;
    if (options - strip_rows != (mode << 34 | relu | to_rows) || (op.registers().matrices & 0xffff) != 1) {
        unimplemented("copy_matrix_cc_to_gm other than of one matrix to rows, with at most one scale");
    }
    op.field("rows", rows, 1, 8192), op.field("columns", cols, 1, 4095);
    op.field("stride in GM", stride, 1, UINT32_MAX);
    const int64_t target = op.offset(Space::GM, dst), source = op.offset(Space::L0C, src);
    for (int64_t r = 0; r < rows; ++r) {
        const int64_t at = target + r * stride * size;
        uint8_t *const row = adds ? op.add(at, cols * size) : op.write(Space::GM, at, cols * size);
        for (int64_t c = 0; c < cols; c += 16) {
            const int64_t count = std::min<int64_t>(16, cols - c);
            const uint8_t *const sums = op.read(Space::L0C, source + (c * strip_rows + r * 16) * 4, count * 4);
            for (int64_t i = 0; i < count; ++i) {
                uint8_t addend[4], *const place = row + (c + i) * size, *const result = adds ? addend : place;
                const int32_t whole = get<int32_t>(sums + i * 4);
                const float sum = rectified(from == Type::INT32 ? float(whole) : get<float>(sums + i * 4), relu);
                if (to == from) put(result, relu && sum == 0 ? 0 : whole);
                else if (mode == F322F16 || mode == F322BF16) put_float(to, result, sum, Rounding::RINT, now.control);
                else put_scaled(to, result, sum, now.scale);
                if (!adds) continue;
                if (to == Type::INT32) add_to<uint32_t>(place, addend, size);
                else put_float(to, place, get_float(to, place) + get_float(to, addend), Rounding::RINT, now.control);
            }
        }
    }
}

// From strips of 16 columns in L0C to the same strips in L1, at 16 bits. Both strides count the rows of a strip.
void drain_accumulator(Type to, const void *dst, const void *src, int64_t rows, int64_t cols, int64_t dst_stride,
                       int64_t src_stride, bool relu) {
    Operation op("copy_matrix_cc_to_cbuf", PIPE_FIX);
    op.field("rows", rows, 1, 65535), op.field("columns", cols, 1, 4095);
    op.field("destination stride", dst_stride, 1, UINT32_MAX), op.field("source stride", src_stride, 0, 65535);
    if (cols % 16) op.fail("is given columns that split a fractal");
    const int64_t target = op.offset(Space::L1, dst), source = op.offset(Space::L0C, src);
    for (int64_t strip = 0; strip < cols / 16; ++strip) {
        const uint8_t *const sums = op.read(Space::L0C, source + strip * src_stride * 64, rows * 64);
        uint8_t *const out = op.write(Space::L1, target + strip * dst_stride * BLOCK, rows * BLOCK);
        for (int64_t i = 0; i < rows * 16; ++i) {
            const float sum = rectified(get<float>(sums + i * 4), relu);
            put_float(to, out + i * 2, sum, Rounding::RINT, op.registers().control);
        }
    }
}

// From strips of 16 columns in L0C to rows in the UB of one vector core. The destination's stride counts elements.
void drain_to_vector(Type to, int subblock, const void *dst, const void *src, int64_t rows, int64_t cols,
                     int64_t dst_stride, int64_t src_stride) {
    Operation op("copy_matrix_cc_to_ub", PIPE_FIX);
    op.reach(1 + subblock);
    if ((op.registers().matrices & 0xffff) != 1) unimplemented("copy_matrix_cc_to_ub of several matrices");
    op.field("rows", rows, 1, 8192), op.field("columns", cols, 1, 4095);
    op.field("destination stride", dst_stride, 1, UINT32_MAX), op.field("source stride", src_stride, 0, 65535);
    const int64_t target = op.offset(Space::UB, dst), source = op.offset(Space::L0C, src), size = size_of(to);
    for (int64_t r = 0; r < rows; ++r) {
        uint8_t *result = op.write(Space::UB, target + r * dst_stride * size, cols * size);
        for (int64_t c = 0; c < cols; c += 16) {
            const int64_t count = std::min<int64_t>(16, cols - c);
            const uint8_t *sum = op.read(Space::L0C, source + (c * src_stride + r * 16) * 4, count * 4);
            for (int64_t i = 0; i < count; ++i, sum += 4, result += size) {
                if (size == 4) std::memcpy(result, sum, 4);
                else put_float(to, result, get<float>(sum), Rounding::RINT, op.registers().control);
            }
        }
    }
}
} // namespace tw::emulator
