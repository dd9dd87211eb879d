// The host's side of a run: guards, launches and what they need from the CANN runtime.
#ifndef TILEFWK_HOST_HPP
#define TILEFWK_HOST_HPP

#include <algorithm>
#include <vector>

#include "device.hpp"
#include "launch.hpp"

#if !defined(TW_HOST_MEMORY) && defined(TW_A2)
// The runtime library exports this. Its header moves between CANN releases.
extern "C" int32_t rtGetL2CacheOffset(uint32_t device, uint64_t *offset);
#endif

namespace tw::host {
#define TW_INLINE inline
#include "integers.inc"
#undef TW_INLINE
#include "doubles.inc"

// Each `{}` in the message stands for the next value.
struct Guard {
    int code;
    int values;
    const char *message;
};

// One call of a program.
class Run : public Device {
public:
    void *const stream;
    uint64_t sync_address = 0;
    std::vector<Buffer> buffers; // The emulator keeps every access inside these.
    Fault fault;

    Run(const Guard *guards, void *stream, tw_error *error) : Device(error), stream(stream), guards_(guards) {
#ifndef TW_HOST_MEMORY
        (void)aclrtGetLastError(ACL_RT_THREAD_LEVEL); // An earlier error of this thread is not a launch's.
#endif
    }

    int fail(int64_t guard, const std::vector<int64_t> &values) {
        std::string message = guards_[guard].message;
        error_->guard = guard;
        for (size_t i = 0, at = 0; i < values.size(); ++i) {
            error_->values[i] = values[i];
            if ((at = message.find("{}", at)) != std::string::npos) message.replace(at, 2, std::to_string(values[i]));
        }
        return report(guards_[guard].code, message);
    }

    int buffer(const char *name, const void *memory, int64_t bytes, bool writable = false) {
        if (!memory && bytes > 0) return report(TW_ERROR_ARGUMENT, std::string(name) + " is a null pointer");
        buffers.push_back({memory, bytes, writable});
        return TW_OK;
    }

    int workspace(const void *memory, int64_t given, int64_t needed) {
        if (given >= needed) return buffer("workspace", memory, needed, true);
        return report(TW_ERROR_ARGUMENT, "the workspace has " + std::to_string(given) + " bytes, but needs " +
                                             std::to_string(needed));
    }

    // Turn a buffer's address into the alias of it that bypasses L2. The 950 has no such alias: there each transfer
    // names its policy, and PTO-ISA's always use the cache.
    int bypass_cache([[maybe_unused]] uint8_t *&memory, [[maybe_unused]] int64_t bytes) {
#if !defined(TW_HOST_MEMORY) && defined(TW_A2)
        constexpr int32_t not_supported = 207000; // ACL_ERROR_RT_FEATURE_NOT_SUPPORT
        int32_t device = 0;
        uint64_t offset = 0;
        TW_TRY(check("aclrtGetDevice", aclrtGetDevice(&device)));
        if (const int32_t result = rtGetL2CacheOffset(device, &offset); result == not_supported) {
            (void)aclrtGetLastError(ACL_RT_THREAD_LEVEL);
        } else {
            TW_TRY(check("rtGetL2CacheOffset", result));
            memory = (uint8_t *)((uint64_t)memory + offset);
            buffers.push_back({memory, bytes, true});
        }
#endif
        return TW_OK;
    }

    // Cross-core flags live at an address that the runtime owns. The 950 needs none.
    int prepare_cross_flags() {
        void *address = this; // The emulator only checks that it is given one.
#if !defined(TW_HOST_MEMORY) && defined(TW_A2)
        TW_TRY(check("aclrtGetHardwareSyncAddr", aclrtGetHardwareSyncAddr(&address)));
#endif
        sync_address = (uint64_t)address;
        return TW_OK;
    }

    // How many of some blocks to launch at once. The emulator takes them all, so that it sees any race between them.
    int wave([[maybe_unused]] Kind kind, int64_t blocks, int64_t &groups) {
#ifdef TW_HOST_MEMORY
        const int64_t cores = UINT32_MAX;
#else
        int64_t &cores = kind == Kind::VECTOR ? vector_cores_ : cube_cores_;
        if (cores == 0) {
            const aclrtDevAttr count = kind == Kind::VECTOR ? ACL_DEV_ATTR_VECTOR_CORE_NUM : ACL_DEV_ATTR_CUBE_CORE_NUM;
            int32_t device = 0;
            TW_TRY(check("aclrtGetDevice", aclrtGetDevice(&device)));
            TW_TRY(check("aclrtGetDeviceInfo", aclrtGetDeviceInfo(device, count, &cores)));
            if (cores < 1) return report(TW_ERROR_DEVICE, "the device has no cores of the kind that a kernel needs");
        }
#endif
        groups = std::min(blocks, cores);
        return TW_OK;
    }

    int launched([[maybe_unused]] const char *start) {
#ifdef TW_HOST_MEMORY
        return fault.code ? report(fault.code, fault.message) : TW_OK;
#else
        return check(start, aclrtGetLastError(ACL_RT_THREAD_LEVEL));
#endif
    }

    template <class T> int read(int64_t &variable, const uint8_t *memory, int64_t offset) {
        const uint8_t *address = memory + offset * int64_t(sizeof(T));
        if (std::none_of(buffers.begin(), buffers.end(), [&](Buffer each) { return each.holds(address, sizeof(T)); })) {
            return report(TW_ERROR_BOUNDS, "the host reads outside the program's buffers");
        }
        T value;
        TW_TRY(synchronize(stream));
        TW_TRY(download(&value, address, sizeof value));
        variable = value;
        return TW_OK;
    }

    int clear_status(uint8_t *status) { return clear(status, STATUS_BYTES, stream); }

    // Wait for the last launch, and report the guard that failed on its lowest core, if any did.
    int check_status(const uint8_t *status) {
        std::vector<int64_t> records(STATUS_RECORDS * STATUS_WORDS);
        TW_TRY(synchronize(stream));
        TW_TRY(download(records.data(), status, STATUS_BYTES));
        for (auto record = records.begin(); record != records.end(); record += STATUS_WORDS) {
            if (const int64_t guard = *record - 1; guard >= 0) {
                return fail(guard, std::vector<int64_t>(record + 1, record + 1 + guards_[guard].values));
            }
        }
        return TW_OK;
    }

private:
    const Guard *const guards_;
    int64_t cube_cores_ = 0, vector_cores_ = 0;
};
} // namespace tw::host

#endif
