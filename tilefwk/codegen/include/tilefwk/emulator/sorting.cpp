// The vector unit's sorting instructions. They take no mask, and order pairs of words by falling key.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.hpp"

namespace tw::emulator {
namespace {
struct Pair {
    float key;
    uint32_t payload;
};

constexpr int64_t RUN = 32, LISTS = 4, PAIR = sizeof(Pair);

bool comes_first(const Pair &a, const Pair &b) { return a.key > b.key; }

void check_keys(const Operation &op, const std::vector<Pair> &pairs) {
    for (const Pair &pair : pairs) {
        if (pair.key != pair.key || (pair.key == 0 && std::signbit(pair.key))) {
            op.fail("is given NaN or -0.0 as a key, whose place in the order is not documented");
        }
    }
}
} // namespace

void sort_runs(int64_t repeats, const void *dst, const void *keys, const void *payloads) {
    Operation op("vbitsort", PIPE_V);
    op.field("repeats", repeats, 0, 255);
    const int64_t to = op.offset(Space::UB, dst), from[] = {op.offset(Space::UB, keys), op.offset(Space::UB, payloads)};
    std::vector<Pair> run(RUN);
    for (int64_t first = 0; first < repeats * RUN; first += RUN) {
        for (int word = 0; word < 2; ++word) {
            const uint8_t *words = op.read(Space::UB, from[word] + first * 4, RUN * 4);
            for (int i = 0; i < RUN; ++i) std::memcpy(reinterpret_cast<char *>(&run[i]) + word * 4, words + i * 4, 4);
        }
        check_keys(op, run);
        std::stable_sort(run.begin(), run.end(), comes_first);
        std::memcpy(op.write(Space::UB, to + first * PAIR, RUN * PAIR), run.data(), RUN * PAIR);
    }
}

// `lengths` has 16 bits for each list. `configuration` has the repeats in bits 0 to 7, and from bit 8 the lists in use.
void merge_lists(const void *dst, const void *const *lists, uint64_t lengths, uint64_t configuration) {
    Operation op("vmrgsort4", PIPE_V);
    if (configuration >> 12) unimplemented("vmrgsort4 that stops when a list runs out");
    const int64_t repeats = configuration & 0xff, to = op.offset(Space::UB, dst);
    for (int64_t repeat = 0, done = 0; repeat < repeats; ++repeat) {
        std::vector<Pair> merged;
        for (int list = 0; list < LISTS && configuration >> (8 + list) & 1; ++list) {
            const int64_t length = lengths >> 16 * list & 0xffff, before = merged.size();
            op.field("length of a list", length, 1, 4095);
            const int64_t from = op.offset(Space::UB, lists[list], PAIR) + done * PAIR;
            merged.resize(before + length);
            std::memcpy(&merged[before], op.read(Space::UB, from, length * PAIR), length * PAIR);
            check_keys(op, merged);
            if (!std::is_sorted(merged.begin() + before, merged.end(), comes_first)) op.fail("is given an unsorted list");
            std::inplace_merge(merged.begin(), merged.begin() + before, merged.end(), comes_first);
        }
        const int64_t total = merged.size();
        std::memcpy(op.write(Space::UB, to + done * PAIR, total * PAIR), merged.data(), total * PAIR);
        done += total;
    }
}
} // namespace tw::emulator
