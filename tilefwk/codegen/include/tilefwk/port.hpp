// What every program compiled by tilefwk needs. bisheng builds its source once for each kind of kernel, with a pass for
// each kind of core and one for the host. The emulator (-DTW_EMULATE) builds all of it in one pass.
#ifndef TILEFWK_PORT_HPP
#define TILEFWK_PORT_HPP

#if !defined(TW_A2) && !defined(TW_A5)
#error "Include the header of the program's architecture, tilefwk/a2.hpp or tilefwk/a5.hpp."
#endif

#include <cstdint>
#include <type_traits>

#include "launch.hpp"

// The parts of the source that this build holds.
#if !defined(TW_VECTOR_KERNELS) && !defined(TW_CUBE_KERNELS) && !defined(TW_MIXED_KERNELS)
#define TW_VECTOR_KERNELS
#define TW_CUBE_KERNELS
#define TW_MIXED_KERNELS
#define TW_HOST
#endif

#ifdef TW_EMULATE
#include "emulator/emulator.hpp"
#else
#include <pto/pto-inst.hpp>
// What a kernel tells the emulator.
#define TW_AT(place)
#define TW_SCALAR_READ(address, bytes)
#define TW_GUARD_FAILED()
#endif

#if defined(__DAV_C220_CUBE__) || (defined(TW_A5) && defined(__DAV_CUBE__))
#define TW_CUBE 1
#endif
#if defined(__DAV_C220_VEC__) || (defined(TW_A5) && defined(__DAV_VEC__))
#define TW_VECTOR 1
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

// A mixed launch may not have more groups than the device, so blocks go in waves. None is empty: a device refuses that.
#define TW_LAUNCH(run, start, kind, count, ...)                                                  \
    for (int64_t tw_blocks = (count), tw_first = 0, tw_groups; tw_first < tw_blocks; tw_first += tw_groups) { \
        TW_TRY(run.wave(tw::Kind::kind, tw_blocks - tw_first, tw_groups));                       \
        start(run, tw_groups, tw_first, tw_blocks, ##__VA_ARGS__);                               \
        TW_TRY(run.launched(#start));                                                            \
    }

#endif
