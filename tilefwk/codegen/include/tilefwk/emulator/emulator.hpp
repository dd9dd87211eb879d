// Runs PTO-ISA's device headers on a CPU, by standing in for the builtins of bisheng that they call.
//
//   builtins*.hpp  each builtin, with the vendor's page that gives its meaning
//   units.hpp      the units behind them: vector.cpp, transfer.cpp and cube.cpp, which round with numbers.hpp
//   registers.hpp  the vector unit of the 950, in registers.cpp
//   machine.hpp    cores and their memory: launch.cpp runs them, and order.cpp checks each access
#ifndef TILEFWK_EMULATOR_EMULATOR_HPP
#define TILEFWK_EMULATOR_EMULATOR_HPP

// One pass holds the code of both kinds of core, and all memory has one kind of pointer.
#define __DAV_CUBE__
#define __DAV_VEC__
#ifdef TW_A2
#define __DAV_C220_CUBE__
#define __DAV_C220_VEC__
#endif
#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __fbuf__
#define __biasbuf__
#define __ssbuf__

#include "dialect.hpp"

// A class needs no support from the compiler or its runtime library.
struct bfloat16_t {
    uint16_t bits;

    bfloat16_t() = default;
    constexpr bfloat16_t(float value) : bits(__builtin_bit_cast(uint32_t, value) >> 16) {}
    constexpr operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

#ifdef TW_A5
#include "builtins_a5.hpp"
#else
#include "builtins_a2.hpp"
#endif

// The vendor's run-time assertions, which a device build leaves out.
#include <pto/common/debug.h>
#undef PTO_ASSERT
#define PTO_ASSERT(condition, message) ((condition) ? void() : tw::emulator::assertion_failed(#condition, message))

// For a device, newer headers strip `__gm__` from a type with a specialisation, which is no such thing without it.
#include <pto/common/constants.hpp>
#include <pto/common/memory.hpp>
#pragma push_macro("__CCE_AICORE__")
#undef __CCE_AICORE__
#include <pto/common/pto_tile.hpp>
#pragma pop_macro("__CCE_AICORE__")

// This has a line of the device's assembly, which clang for aarch64 refuses even in a template that is never used.
#define asm
#define volatile(...) tw::emulator::unimplemented("inline assembly")
#include <pto/common/utils.hpp>
#undef volatile
#undef asm

#include <pto/pto-inst.hpp>

namespace tw::emulator {
constexpr Space space_of(pto::TileType type) {
    switch (type) {
    case pto::TileType::Vec: return Space::UB;
    case pto::TileType::Mat: return Space::L1;
    case pto::TileType::Left: return Space::L0A;
    case pto::TileType::Right: return Space::L0B;
    case pto::TileType::Acc: return Space::L0C;
    case pto::TileType::ScaleLeft: return Space::L0A_MX;
    case pto::TileType::ScaleRight: return Space::L0B_MX;
    default: return Space::BIAS;
    }
}

// Some instructions follow a tile's pointer from the scalar unit, so it has to be one of the host's.
template <class T> void assign(T &tile, uintptr_t address) {
    constexpr Space space = space_of(T::Loc);
    check_extents(tile.GetValidRow(), tile.GetValidCol(), T::Rows, T::Cols);
    pto::TASSIGN(tile, locate(space, address, T::Numel * sizeof(typename T::DType)));
}

template <uintptr_t Address, class T> void assign(T &tile) {
    pto::TASSIGN<Address>(tile); // For its static assertions.
    assign(tile, Address);
}

template <class Call> Fault launch(Kind kind, uint32_t groups, const std::vector<Buffer> &buffers, const Call &call) {
    const auto kernel = [](const void *erased) { (*static_cast<const Call *>(erased))(); };
    return launch(__CCE_AICORE__ == 310 ? Generation::A5 : Generation::A2, kind, groups, buffers, kernel, &call);
}
} // namespace tw::emulator

#define TASSIGN tw::emulator::assign
#define TW_ON_CUBE tw::emulator::on_cube()
#define TW_AT(place) tw::emulator::at(place)
#define TW_SCALAR_READ(address, bytes) tw::emulator::read_scalar(address, bytes)
#define TW_GUARD_FAILED() tw::emulator::guard_failed()
#define TW_KERNEL static
#ifndef TW_START
#define TW_START(run, kernel, kind, groups, ...) \
    run.fault = tw::emulator::launch(tw::Kind::kind, groups, run.buffers, [&] { kernel(__VA_ARGS__); })
#endif

#endif
