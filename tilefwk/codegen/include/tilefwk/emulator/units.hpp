// What the emulator offers to the code that it runs. Each call acts on the core that the calling thread stands for.
#ifndef TILEFWK_EMULATOR_UNITS_HPP
#define TILEFWK_EMULATOR_UNITS_HPP

#include <cstdint>
#include <vector>

#include "../launch.hpp"
#include "enums.hpp"

namespace tw::emulator {
enum class Generation { A2, A5 };
enum class Space { UB, L1, L0A, L0B, L0C, BIAS, L0A_MX, L0B_MX, GM };
enum class Type { E2M1, E4M3, E5M2, FLOAT16, BFLOAT16, FLOAT32, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64 };
enum class Rounding { RINT, ROUND, FLOOR, CEIL, TRUNC, ODD };
enum class Function { ADD, SUB, MUL, DIV, MAX, MIN, AND, OR, SHL, SHR, NOT, ABS, EXP, LN, SQRT };
enum class Relation { EQ, NE, LT, LE, GT, GE };

// ---- launch.cpp

// Runs `kernel(arguments)` on each core of each group, until one faults.
Fault launch(Generation generation, Kind kind, uint32_t groups, const std::vector<Buffer> &buffers,
             void (*kernel)(const void *), const void *arguments);

void at(const char *place); // The author's line, for what follows.
bool on_cube();
int64_t group_index();
int64_t group_count();
int64_t subblock_index();
int64_t subblock_count();
uintptr_t locate(Space space, uintptr_t address, int64_t bytes); // The host's address of a tile.
void check_extents(int64_t rows, int64_t cols, int64_t most_rows, int64_t most_cols);
void assertion_failed(const char *condition, const char *message);
[[noreturn]] void unimplemented(const char *what);

// A kernel inherits these from the last one, so each starts with a value that gives wrong results or a fault.
struct Registers {
    uint64_t control = 0;
    bool atomic = true;
    atomic_type_t atomic_type = ATOMIC_NONE;
    bool counts = true; // The mask is a count of elements, and not a bit for each lane.
    uint64_t mask[2] = {3, 3};
    uint32_t select_word = ~0u;
    uint64_t addresses[8][8] = {};
    uint64_t feature_maps[2] = {};
    uint64_t boundary = ~0ull;
    uint64_t padding = ~0ull;
    uint64_t patch_repeats = 0; // Bits 16 to 23 are how often img2col runs.
    uint64_t matrices = 0;
    uint64_t scale = ~0ull;
    uint64_t sync_address = 0;
    uint64_t loops_to_ub = 0, loops_to_gm = 0, loops_to_l1 = 0;
    uint64_t fractal_strides = 0;
    int64_t squeezed = 0, appended = 1 << 20; // In bytes.
};
Registers &registers();

// ---- order.cpp

void set_flag(pipe_t source, pipe_t target, int64_t id);
void wait_flag(pipe_t source, pipe_t target, int64_t id);
void barrier(pipe_t pipe);
void set_cross_flag(pipe_t pipe, int mode, int id);
void wait_cross_flag(pipe_t pipe, int64_t id);
void set_intra_flag(pipe_t pipe, int64_t id);
void wait_intra_flag(pipe_t pipe, int64_t id);
void read_scalar(const void *address, int64_t bytes);
void guard_failed();

// If set, it is told of every access. `address` counts from the start of an on-chip buffer, and is the host's in GM.
extern void (*observer)(const char *place, Space space, uintptr_t address, int64_t bytes, bool writes);

// ---- vector.cpp

// An operand in UB: eight blocks of 32 bytes for each repeat. Strides count blocks.
struct Strided {
    const void *address;
    int64_t block_stride, repeat_stride;
};

// The same, or else one element in the host's memory, which stands in every lane.
struct Source {
    Strided lanes;
    const void *scalar = nullptr;
};

struct Repeats {
    const char *builtin;
    Type type; // Of the sources.
    int64_t count;
};

void map(Repeats repeats, Function function, Strided dst, Strided a, const Source *b);
void axpy(Repeats repeats, Type to, Strided dst, Strided src, const void *scalar);
void fill(Repeats repeats, Strided dst, const void *scalar);
void unpack_int4(Repeats repeats, Strided dst, Strided src);
void convert(Repeats repeats, Type to, Rounding rounding, Strided dst, Strided src);
void compare(Repeats repeats, Relation relation, const void *dst, Strided a, Source b);
void set_select_word(const void *holder);
void select(Repeats repeats, Strided dst, Strided a, Strided b);
void select_scalar(Repeats repeats, Strided dst, Strided a, const void *mask);
void reduce(Repeats repeats, Function function, bool by_block, const void *dst, int64_t dst_stride, Strided src);
void broadcast(Repeats repeats, Strided dst, const void *src);
void gather(Repeats repeats, Strided dst, const void *offsets, uint64_t base);
void pick(Repeats repeats, int pattern, const void *dst, Strided src);
void transpose(Repeats repeats, int dst, int src, int64_t dst_stride, int64_t src_stride, bool dst_high, bool src_high);

// ---- sorting.cpp

void sort_runs(int64_t repeats, const void *dst, const void *keys, const void *payloads);
void merge_lists(const void *dst, const void *const *lists, uint64_t lengths, uint64_t configuration);

// ---- transfer.cpp

// `count` runs of `length`, with a gap after each. A transfer counts in blocks, unless it says otherwise.
struct Bursts {
    const char *builtin;
    int64_t count, length, src_gap, dst_gap;
};

// The same, in bytes, and with the stride from the start of each to that of the next.
struct Lines {
    const char *builtin;
    int64_t count, length, src_stride, dst_stride;
};

// A matrix in GM, whose stride counts elements, and the strides of its blocks in L1.
struct Rows {
    int64_t rows, cols, stride, strip_stride, row_stride;
};

void copy_in_ub(Bursts bursts, const void *dst, const void *src);
void load_ub(Bursts bursts, const void *dst, const void *src); // The length and the source's gap count bytes.
void store_ub(Bursts bursts, const void *dst, const void *src); // The length and the destination's gap count bytes.
void load_lines(Lines lines, Space to, const void *dst, const void *src);
void store_lines(Lines lines, const void *dst, const void *src);
void copy_to_cube(Bursts bursts, const void *dst, const void *src);
void load_l1(Bursts bursts, const void *dst, const void *src);
void load_fractals(const char *builtin, int element_size, const void *dst, const void *src, Rows matrix);
void load_columns(const char *builtin, int element_size, const void *dst, const void *src, Rows matrix);
void fill_l1(const void *dst, uint64_t configuration, uint32_t pattern);
void load_bias(Bursts bursts, uint64_t dst, const void *src, bool widens);
void store_accumulator(Type to, Type from, const void *dst, const void *src, uint64_t shape, uint64_t options);
void drain_accumulator(Type to, const void *dst, const void *src, int64_t rows, int64_t cols, int64_t dst_stride,
                       int64_t src_stride, bool relu);
void drain_to_vector(Type to, int subblock, const void *dst, const void *src, int64_t rows, int64_t cols,
                     int64_t dst_stride, int64_t src_stride);

// ---- cube.cpp

// `count` fractals or squares of them, `stride` apart in L1 from the `first`, with a gap after each in L0.
struct Fractals {
    const char *builtin;
    Space space;
    int64_t first, count, stride, gap;
};

// `rows` fractals from the `row`th, of each of `strips` strips from the `strip`th. Strides count a strip's fractals.
struct Strips {
    const char *builtin;
    Space space;
    int64_t row, strip, rows, strips, src_stride, dst_stride;
    bool transposes;
};

struct Filter {
    int64_t size, stride, dilation;
};

// `m` by `k` of the patches of a feature map in L1, from patch `m_start` and column `k_start`.
struct Patch {
    const char *builtin;
    Space space;
    int64_t k, m, k_start, m_start, channels;
    Filter down, across;
    bool transposes, second_map;
};

struct Product {
    Type type;
    int64_t m, k, n;
    bool aligns_k, from_bias, from_zero;
    Type right_type = type;
    bool is_scaled = false; // In blocks, by what is in the buffers beside L0A and L0B.
};

void extract(Fractals fractals, const void *dst, const void *src);
void extract_transposed_bytes(Fractals squares, int64_t fractal_gap, const void *dst, const void *src);
void extract_strips(Strips strips, int element_size, const void *dst, const void *src);
void extract_scales(Strips bands, const void *dst, const void *src); // Its strips are columns of their fractals.
void extract_patch(Patch patch, int element_size, const void *dst, const void *src);
void multiply(Product product, const void *c, const void *a, const void *b);
} // namespace tw::emulator

#endif
