// What a program compiled by tilefwk includes. One source serves four builds: bisheng's passes for the cube cores, the
// vector cores and the host, and the vendor's CPU mode (-D__CPU_SIM), where one pass holds all three.
#ifndef TILEFWK_PORT_HPP
#define TILEFWK_PORT_HPP

#include <cstdint>
#include <type_traits>

namespace tw {
// Every kernel is built and launched as a mixed one, in groups of a cube core and its two vector cores. So one
// compiler command serves any program, and a vector kernel has two blocks in each group.
enum class Kind { VECTOR, CUBE, MIXED };
constexpr int64_t VECTORS_PER_CUBE = 2;

// A kernel reports a failed guard in its core's own record, since cores that store to one cache line lose data.
// A record is the guard's number plus one, then its values.
constexpr int64_t STATUS_WORDS = 40;
constexpr int64_t STATUS_RECORDS = 96;
constexpr int64_t STATUS_BYTES = STATUS_RECORDS * STATUS_WORDS * 8;
} // namespace tw

#ifdef __CPU_SIM
#include "cpu_mode.hpp"
#define TW_CUBE 1
#define TW_VECTOR 1
#else
#include <pto/pto-inst.hpp>
#ifdef __DAV_C220_CUBE__
#define TW_CUBE 1
#endif
#ifdef __DAV_C220_VEC__
#define TW_VECTOR 1
#endif
#endif

#if defined(TW_CUBE) || defined(TW_VECTOR)
#include "kernel.hpp"
#endif
#include "host.hpp"

#ifndef TW_KERNEL
#define TW_KERNEL extern "C" __global__ AICORE
#endif
#ifndef TW_START
#define TW_START(run, kernel, kind, groups, ...) kernel<<<groups, nullptr, run.stream>>>(__VA_ARGS__)
#endif

// A device refuses a launch on no blocks.
#define TW_LAUNCH(run, kernel, kind, count, ...)                                                        \
    do {                                                                                                \
        if (const int64_t tw_blocks = (count); tw_blocks > 0) {                                         \
            const uint32_t tw_groups = tw::host::groups(tw::Kind::kind, tw_blocks);                     \
            TW_START(run, kernel, tw::Kind::kind, tw_groups, tw_blocks, ##__VA_ARGS__);                 \
            TW_TRY(run.launched(#kernel));                                                              \
        }                                                                                               \
    } while (0)

#endif
