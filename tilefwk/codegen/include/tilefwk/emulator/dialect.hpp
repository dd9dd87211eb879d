// The words and types that bisheng adds to C++, so that a stock compiler can read PTO-ISA's device headers.
#ifndef TILEFWK_EMULATOR_DIALECT_HPP
#define TILEFWK_EMULATOR_DIALECT_HPP

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <tuple>
#include <type_traits>

#include "enums.hpp"

#ifdef TW_A5
#define __CCE_AICORE__ 310
#define __NPU_ARCH__ 3510
#else
#define __CCE_AICORE__ 220
#define __NPU_ARCH__ 2201
#endif
#define PTO_COMM_NOT_SUPPORTED
#define __aicore__
#define __global__
#define __tf__
#define __in__
#define __out__
#define __cce_get_tile_ptr(tile) tile

// As the vendor's cost model sees it, type.hpp has no `[aicore]` attributes. But its bfloat16_t is silently float16.
typedef _Float16 half;
#define __COSTMODEL
#define bfloat16_t tw_vendor_bfloat16_t
#include <pto/common/type.hpp>
#undef bfloat16_t
#undef __COSTMODEL

// The vendor inlines every instruction at every use, which makes a long kernel take minutes to compile.
#undef PTO_INLINE
#define PTO_INLINE inline
#undef PTO_INST
#define PTO_INST inline

template <class A, class B> constexpr auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return a < b ? b : a; }

#endif
