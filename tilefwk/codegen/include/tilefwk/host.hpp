// The host's side of a run: guards, launches and what they need from the CANN runtime.
#ifndef TILEFWK_HOST_HPP
#define TILEFWK_HOST_HPP

#include <utility>
#include <vector>

#include "device.hpp"

#ifndef TW_HOST_MEMORY
// The runtime library exports these two. Their headers move between CANN releases.
extern "C" int32_t rtGetC2cCtrlAddr(uint64_t *address, uint32_t *length);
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

inline uint32_t groups(Kind kind, int64_t blocks) {
    return kind == Kind::VECTOR ? (blocks + VECTORS_PER_CUBE - 1) / VECTORS_PER_CUBE : blocks;
}

// One call of a program.
class Run : public Device {
public:
    void *const stream;
    uint64_t sync_address = 0;
    std::vector<std::pair<const uint8_t *, int64_t>> buffers; // CPU mode keeps every access inside these.
    std::string fault;                                        // What stopped a kernel in CPU mode.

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

    int buffer(const char *name, const void *memory, int64_t bytes) {
        if (!memory && bytes > 0) return report(TW_ERROR_ARGUMENT, std::string(name) + " is a null pointer");
        buffers.emplace_back((const uint8_t *)memory, bytes);
        return TW_OK;
    }

    int workspace(const void *memory, int64_t given, int64_t needed) {
        if (given >= needed) return buffer("workspace", memory, needed);
        return report(TW_ERROR_ARGUMENT, "the workspace has " + std::to_string(given) + " bytes, but needs " +
                                             std::to_string(needed));
    }

    // Turn a buffer's address into the alias of it that bypasses L2.
    int bypass_cache(uint8_t *&memory, int64_t bytes) {
#ifndef TW_HOST_MEMORY
        constexpr int32_t not_supported = 207000; // ACL_ERROR_RT_FEATURE_NOT_SUPPORT
        int32_t device = 0;
        uint64_t offset = 0;
        TW_TRY(check("aclrtGetDevice", aclrtGetDevice(&device)));
        if (const int32_t result = rtGetL2CacheOffset(device, &offset); result == not_supported) {
            (void)aclrtGetLastError(ACL_RT_THREAD_LEVEL);
        } else {
            TW_TRY(check("rtGetL2CacheOffset", result));
            memory = (uint8_t *)((uint64_t)memory + offset);
        }
#endif
        buffers.emplace_back(memory, bytes);
        return TW_OK;
    }

    // Cross-core flags live at an address that the runtime owns.
    int prepare_cross_flags() {
#ifdef TW_HOST_MEMORY
        return TW_OK;
#else
        uint32_t length = 0;
        return check("rtGetC2cCtrlAddr", rtGetC2cCtrlAddr(&sync_address, &length));
#endif
    }

    int launched(const char *kernel) {
        const std::string launch = std::string("the launch of ") + kernel;
        if (!fault.empty()) return report(TW_ERROR_DEVICE, launch + " failed: " + fault);
#ifdef TW_HOST_MEMORY
        return TW_OK;
#else
        return check(launch.c_str(), aclrtGetLastError(ACL_RT_THREAD_LEVEL));
#endif
    }

    template <class T> int read(int64_t &variable, const uint8_t *memory, int64_t offset) {
        const uint8_t *address = memory + offset * int64_t(sizeof(T));
        if (!owns(address, sizeof(T))) return report(TW_ERROR_BOUNDS, "the host reads outside the program's buffers");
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

    bool owns(const void *address, int64_t bytes) const {
        for (const auto &[start, size] : buffers) {
            if (size >= bytes && (uintptr_t)address - (uintptr_t)start <= uint64_t(size - bytes)) return true;
        }
        return false;
    }

private:
    const Guard *const guards_;
};
} // namespace tw::host

#endif
