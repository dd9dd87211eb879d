// Runs an exported program on stored inputs, and compares what it writes with what the simulator wrote.
#ifndef TILEFWK_SELFTEST_HPP
#define TILEFWK_SELFTEST_HPP

#include <cmath>

#include "files.hpp"

namespace tw::selftest {
using host::Device;
using host::Stored;

enum class Type { FLOAT32, FLOAT16, BFLOAT16, EXACT };

struct Tensor {
    const char *name;
    void **member;
    Type type;
    Stored before;
    bool is_written;
    Stored after;
};

inline std::vector<double> numbers(const std::vector<char> &data, Type type) {
    const size_t size = type == Type::FLOAT32 ? 4 : type == Type::EXACT ? 1 : 2;
    std::vector<double> values(data.size() / size);
    for (size_t i = 0; i < values.size(); ++i) {
        uint32_t bits = 0;
        std::memcpy(&bits, &data[i * size], size);
        if (type == Type::EXACT) {
            values[i] = bits;
        } else if (type == Type::FLOAT16) {
            const int exponent = bits >> 10 & 31, fraction = bits & 1023;
            values[i] = exponent == 31 ? (fraction ? NAN : INFINITY)
                        : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                       : std::ldexp(fraction, -24);
            if (bits >> 15) values[i] = -values[i];
        } else {
            float value;
            bits <<= type == Type::BFLOAT16 ? 16 : 0;
            std::memcpy(&value, &bits, sizeof value);
            values[i] = value;
        }
    }
    return values;
}

// Sums are taken in another order on a device, so an error counts against the element's size plus the tensor's RMS.
inline bool agree(const Tensor &tensor, const std::vector<char> &found_bytes, const std::vector<char> &expected_bytes) {
    const double tolerances[] = {1e-3, 4e-3, 3e-2, 0}, tolerance = tolerances[int(tensor.type)];
    const auto found = numbers(found_bytes, tensor.type), expected = numbers(expected_bytes, tensor.type);
    double squares = 0;
    for (const double value : expected) squares += std::isfinite(value) ? value * value / expected.size() : 0;
    size_t wrong = 0;
    for (size_t i = 0; i < found.size(); ++i) {
        const double a = found[i], b = expected[i];
        const bool close = std::isfinite(b) && std::fabs(a - b) <= tolerance * (std::fabs(b) + std::sqrt(squares));
        if (close || a == b || (std::isnan(a) && std::isnan(b))) continue;
        const char *unit = tensor.type == Type::EXACT ? "byte" : "element";
        if (++wrong <= 5) std::printf("%s: %s %zu is %.9g, not %.9g\n", tensor.name, unit, i, a, b);
    }
    std::printf("%s: %zu of %zu differ\n", tensor.name, wrong, found.size());
    return wrong == 0;
}

template <class Args> struct Program {
    int64_t (*workspace_size)(const Args *);
    int (*run)(const Args *, void *, tw_error *);
    int (*load_weights)(Args *, const char *, tw_error *);
    int (*free_weights)(Args *, tw_error *);
};

template <class Args>
int compare(Program<Args> program, Args &args, const std::vector<Tensor> &tensors, const std::string &folder,
            void *stream, tw_error &error, bool &passed) {
    Device device(&error);
    const std::string path = folder + "/selftest.safetensors";
    TW_TRY(program.load_weights(&args, (folder + "/weights.safetensors").c_str(), &error));
    for (const Tensor &tensor : tensors) TW_TRY(host::load(device, path, tensor.before, *tensor.member));
    args.workspace_size = program.workspace_size(&args);
    TW_TRY(device.allocate(&args.workspace, args.workspace_size));
    TW_TRY(program.run(&args, stream, &error));
    TW_TRY(device.synchronize(stream));
    for (const Tensor &tensor : tensors) {
        if (!tensor.is_written) continue;
        std::vector<char> expected, found(tensor.after.bytes);
        TW_TRY(host::read_file(device, path, tensor.after, expected));
        TW_TRY(device.download(found.data(), *tensor.member, found.size()));
        passed &= agree(tensor, found, expected);
    }
    return TW_OK;
}

// The exit status: 0 if the outputs agree.
template <class Args>
int run(Program<Args> program, Args &args, const std::vector<Tensor> &tensors, const char *folder) {
    tw_error error;
    Device device(&error);
    bool passed = true;
    const auto succeeds = [&](int code) {
        if (code) std::fprintf(stderr, "%s\n", error.message), passed = false;
        return code == TW_OK;
    };
    const auto test = [&](void *stream) {
        succeeds(compare(program, args, tensors, folder, stream, error, passed));
        succeeds(device.synchronize(stream));
        for (const Tensor &tensor : tensors) {
            if (*tensor.member) succeeds(device.release(*tensor.member));
        }
        if (args.workspace) succeeds(device.release(args.workspace));
        succeeds(program.free_weights(&args, &error));
    };
#ifdef TW_HOST_MEMORY
    test(nullptr);
#else
    if (succeeds(device.check("aclInit", aclInit(nullptr)))) {
        if (succeeds(device.check("aclrtSetDevice", aclrtSetDevice(0)))) {
            if (aclrtStream stream; succeeds(device.check("aclrtCreateStream", aclrtCreateStream(&stream)))) {
                test(stream);
                succeeds(device.check("aclrtDestroyStream", aclrtDestroyStream(stream)));
            }
            succeeds(device.check("aclrtResetDevice", aclrtResetDevice(0)));
        }
        succeeds(device.check("aclFinalize", aclFinalize()));
    }
#endif
    std::puts(passed ? "PASSED" : "FAILED");
    return !passed;
}
} // namespace tw::selftest

#endif
