// Device memory, through the CANN runtime. On the emulator it is the host's own.
#ifndef TILEFWK_DEVICE_HPP
#define TILEFWK_DEVICE_HPP

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "status.h"

#if defined(TW_EMULATE) && !defined(TW_USE_ACL)
#define TW_HOST_MEMORY
#endif

#ifndef TW_HOST_MEMORY
#include <acl/acl.h>
#endif

#define TW_EXPORT extern "C" __attribute__((visibility("default")))

#define TW_TRY(call)                                    \
    do {                                                \
        if (const int tw_code = (call)) return tw_code; \
    } while (0)

namespace tw::host {
// Memory on the device, and where errors go.
class Device {
public:
    explicit Device(tw_error *error) : error_(error ? error : &ignored_) {
        error_->guard = -1;
        error_->message[0] = '\0';
    }
    Device(const Device &) = delete;

    int report(int code, const std::string &message) {
        std::snprintf(error_->message, sizeof error_->message, "%s", message.c_str());
        return code;
    }

#ifdef TW_HOST_MEMORY
    int allocate(void **memory, size_t bytes) {
        return (*memory = std::malloc(bytes ? bytes : 1)) ? TW_OK : report(TW_ERROR_DEVICE, "out of memory");
    }
    int release(void *memory) { return std::free(memory), TW_OK; }
    int upload(void *to, const void *from, size_t bytes) { return download(to, from, bytes); }
    int download(void *to, const void *from, size_t bytes) {
        if (bytes) std::memcpy(to, from, bytes);
        return TW_OK;
    }
    int clear(void *memory, size_t bytes, void *) { return std::memset(memory, 0, bytes), TW_OK; }
    int synchronize(void *) { return TW_OK; }
#else
    int check(const char *call, int result) {
        if (result == 0) return TW_OK;
        const char *detail = aclGetRecentErrMsg();
        return report(TW_ERROR_DEVICE, std::string(call) + " failed with code " + std::to_string(result) +
                                           (detail ? std::string(": ") + detail : ""));
    }
    int allocate(void **memory, size_t bytes) {
        return check("aclrtMalloc", aclrtMalloc(memory, bytes ? bytes : 1, ACL_MEM_MALLOC_HUGE_FIRST));
    }
    int release(void *memory) { return check("aclrtFree", aclrtFree(memory)); }
    int upload(void *to, const void *from, size_t bytes) {
        return bytes ? check("aclrtMemcpy", aclrtMemcpy(to, bytes, from, bytes, ACL_MEMCPY_HOST_TO_DEVICE)) : TW_OK;
    }
    int download(void *to, const void *from, size_t bytes) {
        return bytes ? check("aclrtMemcpy", aclrtMemcpy(to, bytes, from, bytes, ACL_MEMCPY_DEVICE_TO_HOST)) : TW_OK;
    }
    int clear(void *memory, size_t bytes, void *stream) {
        return check("aclrtMemsetAsync", aclrtMemsetAsync(memory, bytes, 0, bytes, stream));
    }
    int synchronize(void *stream) { return check("aclrtSynchronizeStream", aclrtSynchronizeStream(stream)); }
#endif

protected:
    tw_error ignored_;
    tw_error *const error_;
};
} // namespace tw::host

#endif
