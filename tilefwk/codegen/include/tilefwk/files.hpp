// Tensors from the safetensors files of an export. The export knows where each lies, so nothing is parsed.
#ifndef TILEFWK_FILES_HPP
#define TILEFWK_FILES_HPP

#include <array>
#include <fstream>
#include <vector>

#include "device.hpp"

namespace tw::host {
struct Stored {
    int64_t offset, bytes;
    uint32_t crc32;
};

inline uint32_t crc32(const std::vector<char> &data) {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
    }
    uint32_t crc = ~0u;
    for (const char byte : data) crc = crc >> 8 ^ table[uint8_t(crc ^ byte)];
    return ~crc;
}

inline int read_file(Device &device, const std::string &path, Stored stored, std::vector<char> &data) {
    std::ifstream file(path, std::ios::binary);
    if (!file) return device.report(TW_ERROR_ARGUMENT, "cannot open " + path);
    data.resize(stored.bytes);
    if (file.seekg(stored.offset).read(data.data(), stored.bytes) && crc32(data) == stored.crc32) return TW_OK;
    return device.report(TW_ERROR_ARGUMENT, path + " is damaged, or belongs to another export");
}

// On failure `memory` is left null, or is the caller's to release.
inline int load(Device &device, const std::string &path, Stored stored, void *&memory) {
    std::vector<char> data;
    TW_TRY(read_file(device, path, stored, data));
    TW_TRY(device.allocate(&memory, data.size()));
    return device.upload(memory, data.data(), data.size());
}

struct Weight {
    const void **member;
    Stored stored;
};

inline int free_weights(const std::vector<Weight> &weights, tw_error *error) {
    Device device(error);
    int result = TW_OK;
    for (const Weight &weight : weights) {
        if (*weight.member && device.release(const_cast<void *>(*weight.member))) result = TW_ERROR_DEVICE;
        *weight.member = nullptr;
    }
    return result;
}

inline int load_weights(const std::vector<Weight> &weights, const char *path, tw_error *error) {
    Device device(error);
    for (const Weight &weight : weights) *weight.member = nullptr;
    for (const Weight &weight : weights) {
        void *memory = nullptr;
        const int code = load(device, path ? path : "", weight.stored, memory);
        *weight.member = memory;
        if (code) return free_weights(weights, nullptr), code;
    }
    return TW_OK;
}
} // namespace tw::host

#endif
