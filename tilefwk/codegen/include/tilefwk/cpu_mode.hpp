// The vendor's CPU mode, with what it lacks: a real bfloat16, launches and cross-core flags.
#ifndef TILEFWK_CPU_MODE_HPP
#define TILEFWK_CPU_MODE_HPP

#include <algorithm>
#include <bit>
#include <cmath>
#include <condition_variable>
#include <cstring>
#include <limits>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

// The vendor's assertions would end the process, and some refuse what a device does, such as dividing by zero.
#ifndef NDEBUG
#define NDEBUG
#endif

// Before version 13, g++ refuses this header of arg-reductions, which no program here uses.
#if !defined(__clang__) && __GNUC__ < 13
#define TCOLREDUCEIDX_CPU_HPP
#endif

// The vendor's own bfloat16_t is silently float16. A class needs no support from the compiler or its runtime library.
#define bfloat16_t tw_vendor_bfloat16_t
#include <pto/common/type.hpp>
#undef bfloat16_t
#define CPU_SIM_BFLOAT_ENABLED

// The vendor inlines every instruction at every use, which makes a long kernel take minutes to compile.
#define TW_ONCE __attribute__((noinline)) inline
#undef PTO_INST
#define PTO_INST TW_ONCE

struct bfloat16_t {
    uint16_t bits;

    bfloat16_t() = default;
    template <class T> constexpr bfloat16_t(T value) : bits(rounded(float(value))) {}
    constexpr operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }

    static constexpr uint16_t rounded(float value) {
        const auto wide = std::bit_cast<uint32_t>(value);
        return value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
};

#include <pto/pto-inst.hpp>

// The vendor stubs these out as macros.
#undef aclInit
#undef aclrtSetDevice
#undef aclrtCreateStream
#undef aclrtMalloc
#undef aclrtMemcpy
#undef aclrtSynchronizeStream
#undef aclrtFree
#undef aclrtDestroyStream
#undef aclrtResetDevice
#undef aclFinalize
#include "host.hpp"

namespace tw::cpu {
// The cross-core flags of one group. Core 0 is the cube core.
class Flags {
public:
    static constexpr int CORES = 1 + VECTORS_PER_CUBE;

    void set(int core, int mode, int id) {
        const std::lock_guard lock(mutex_);
        int *sets = sets_[mode - 1][id];
        if (core == 0) {
            ++counts_[id][1], ++counts_[id][2];
        } else if (++sets[core]; sets[1] && sets[2]) {
            --sets[1], --sets[2];
            if (mode == 1) ++counts_[id][1], ++counts_[id][2];
            else ++counts_[id][0];
        }
        changed_.notify_all();
    }

    void wait(int core, int id) {
        std::unique_lock lock(mutex_);
        awaited_[core] = &counts_[id][core];
        changed_.notify_all();
        changed_.wait(lock, [&] { return counts_[id][core] > 0 || stuck(); });
        if (counts_[id][core] == 0) throw std::runtime_error("its cores wait for a flag that none of them sets");
        --counts_[id][core];
        awaited_[core] = nullptr;
    }

    void finish(int core) {
        const std::lock_guard lock(mutex_);
        awaited_[core] = &never_;
        changed_.notify_all();
    }

private:
    bool stuck() const {
        return std::all_of(awaited_, awaited_ + CORES, [](const int *count) { return count && *count == 0; });
    }

    static constexpr int IDS = 16;
    const int never_ = 0;
    int counts_[IDS][CORES] = {}, sets_[2][IDS][CORES] = {};
    const int *awaited_[CORES] = {};
    std::mutex mutex_;
    std::condition_variable changed_;
};

struct Core {
    const host::Run *run;
    Flags *flags;
    int64_t group;
    int index;
};
inline thread_local Core core;

// The vendor's buffers start as zeros, which would hide a read of what was never written.
inline void poison() {
    auto &memory = pto::NPUMemoryModel::Instance();
    std::memset(memory.GetUBBase(), 0xff, 192 << 10);
    if (core.index > 0) return;
    std::memset(memory.GetL1Base(), 0xff, 512 << 10);
    std::memset(memory.GetL0ABase(), 0xff, 64 << 10);
    std::memset(memory.GetL0BBase(), 0xff, 64 << 10);
    std::memset(memory.GetL0CBase(), 0xff, 128 << 10);
}

// Groups run in turn. The three cores of a mixed kernel's group are threads, each with its own buffers.
inline void launch(host::Run &run, Kind kind, uint32_t groups, void (*kernel)(const void *), const void *arguments) {
    std::mutex mutex;
    for (int64_t group = 0; group < groups && run.fault.empty(); ++group) {
        Flags flags;
        const auto start = [&](int index) {
            core = {&run, &flags, group, index};
            try {
                poison();
                kernel(arguments);
            } catch (const std::exception &error) {
                const std::lock_guard lock(mutex);
                if (run.fault.empty()) run.fault = error.what();
            }
            flags.finish(index);
        };
        if (kind == Kind::CUBE) {
            start(0);
        } else if (kind == Kind::VECTOR) {
            start(1), start(2);
        } else {
            std::thread first(start, 1), second(start, 2);
            start(0);
            first.join(), second.join();
        }
    }
}

template <class Call> void launch(host::Run &run, Kind kind, uint32_t groups, const Call &call) {
    launch(run, kind, groups, [](const void *erased) { (*static_cast<const Call *>(erased))(); }, &call);
}
} // namespace tw::cpu

namespace tw {
inline bool on_cube() { return cpu::core.index == 0; }
inline int64_t group() { return cpu::core.group; }
inline int64_t subblock() { return on_cube() ? 0 : cpu::core.index - 1; }
inline uint64_t enter() { return 0; }
inline void leave(uint64_t) {}
inline void flush(void *) {}

inline void check_access(const void *address, int64_t bytes) {
    if (!cpu::core.run->owns(address, bytes)) throw std::out_of_range("an access is outside the program's buffers");
}

template <pipe_t> void set_cross_flag(int mode, int id) { cpu::core.flags->set(cpu::core.index, mode, id); }
} // namespace tw

#define set_ffts_base_addr(address) (void)(address)
#define wait_flag_dev(id) tw::cpu::core.flags->wait(tw::cpu::core.index, id)

// A kernel's time goes on its instructions, and optimising the long function that calls them gains nothing.
#ifdef __clang__
#define TW_KERNEL __attribute__((optnone, noinline)) static
#else
#define TW_KERNEL static
#endif
#ifndef TW_START
#define TW_START(run, kernel, kind, groups, ...) tw::cpu::launch(run, kind, groups, [&] { kernel(__VA_ARGS__); })
#endif

#include "cpu_corrections.hpp"

#endif
