// What the host, the kernels and the emulator agree on about a launch.
#ifndef TILEFWK_LAUNCH_HPP
#define TILEFWK_LAUNCH_HPP

#include <cstdint>
#include <string>

#include "status.h"

namespace tw {
// A launch starts groups of cores, and a group runs one block. It is a vector core, a cube core, or a cube core with
// its two vector cores.
enum class Kind { VECTOR, CUBE, MIXED };
constexpr int64_t VECTORS_PER_CUBE = 2;

// A kernel reports a failed guard in its core's own record, since cores that store to one cache line lose data.
// A record is the guard's number plus one, then its values. Those of the cube cores come first.
constexpr int64_t STATUS_WORDS = 40;
constexpr int64_t STATUS_CUBES = 32;
constexpr int64_t STATUS_RECORDS = STATUS_CUBES * (1 + VECTORS_PER_CUBE);
constexpr int64_t STATUS_BYTES = STATUS_RECORDS * STATUS_WORDS * 8;

// Memory that a program was given.
struct Buffer {
    const void *start;
    int64_t size;
    bool writable;

    bool holds(const void *address, int64_t bytes) const {
        return size >= bytes && (uintptr_t)address - (uintptr_t)start <= uint64_t(size - bytes);
    }
};

// What stopped a kernel on the emulator.
struct Fault {
    int code = TW_OK;
    std::string message;
};
} // namespace tw

#endif
