// The cores of one launch: their memory, what each pipe knows to be finished, and who last touched each byte.
#ifndef TILEFWK_EMULATOR_MACHINE_HPP
#define TILEFWK_EMULATOR_MACHINE_HPP

#include <array>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>

#include "units.hpp"

namespace tw::emulator {
constexpr int64_t BLOCK = 32, FRACTAL_ROWS = 16, FRACTAL = FRACTAL_ROWS * BLOCK;
constexpr uint8_t POISON = 0xff; // A NaN in every float type.

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// ---- Memory. PTO-ISA cuts some addresses to 32 bits and makes others from constants, as it may on a device. So a
// core's buffers lie in one aligned span, UB first, and only an address's offset in that span counts.

constexpr uintptr_t SPACE_SPAN = 1 << 20, CORE_SPAN = 8 * SPACE_SPAN;

struct Memory {
    const char *name;
    int64_t size, alignment;
};
constexpr Memory MEMORIES[][9] = { // By generation and space.
    {{"UB", 192 << 10, 32}, {"L1", 512 << 10, 32}, {"L0A", 64 << 10, 512}, {"L0B", 64 << 10, 512},
     {"L0C", 128 << 10, 64}, {"the bias table", 1 << 10, 64}, {"L0A_MX", 0, 64}, {"L0B_MX", 0, 64}, {"GM", 0, 1}},
    {{"UB", 256 << 10, 32}, {"L1", 512 << 10, 32}, {"L0A", 64 << 10, 512}, {"L0B", 64 << 10, 512},
     {"L0C", 256 << 10, 64}, {"the bias table", 4 << 10, 64}, {"L0A_MX", 4 << 10, 64}, {"L0B_MX", 4 << 10, 64},
     {"GM", 0, 1}}};

// ---- Order. A lane is one pipe of one core, and counts its operations. A clock has, for each lane of a group, how
// many of them are known to be finished.

constexpr int CORES = 1 + VECTORS_PER_CUBE, PIPES = 7, FLAG_IDS = 8, CROSS_FLAG_IDS = 16;
using Clock = std::array<uint32_t, CORES * PIPES>;

struct Access {
    const char *builtin, *place;
    uint32_t group, time;
    uint32_t bytes; // A bit for each byte of the block.
    uint8_t lane;
    bool writes;
    bool adds; // An atomic write, which does not clash with others of its kind.
};

// For each block of the host's memory, the accesses that a later one could still race with.
class Histories {
public:
    std::vector<Access> &of(uintptr_t block) {
        if (!page_ || block / PAGE != number_) page_ = &pages_[number_ = block / PAGE];
        return (*page_)[block % PAGE];
    }

private:
    static constexpr size_t PAGE = 128;
    using Page = std::array<std::vector<Access>, PAGE>;
    std::unordered_map<uintptr_t, Page> pages_;
    Page *page_ = nullptr;
    uintptr_t number_ = 0;
};

struct Launch;

// Core 0 of a group is its cube core.
struct Core {
    struct Raised {
        Clock clock;
        const char *place;
    };

    Launch *launch;
    int index;
    uint8_t *memory;
    const char *place = nullptr;
    Registers registers;
    uint32_t issued[PIPES] = {};
    Clock known[PIPES] = {};
    std::unordered_map<int, Raised> flags;
    std::unordered_map<int, std::deque<Raised>> cross_flags; // By id and sender. Intra-block flags come last.
    std::optional<int> awaited;
    std::vector<std::pair<uint32_t, uint32_t>> joined; // See registers.cpp.
    bool finished = false;

    bool can_take(int cross_flag) const;
    void check_flags_are_down() const;
};

struct Launch {
    const Generation generation;
    const Kind kind;
    const uint32_t groups;
    const std::vector<Buffer> &buffers;
    uint32_t group = 0;
    std::vector<Core> cores;
    Histories histories;
    bool guard_failed = false;
    Fault fault;

    // The cores of a mixed kernel are threads, which take turns so that a run is repeatable.
    std::mutex mutex;
    std::condition_variable turn_changed;
    const Core *turn = nullptr;

    void note(const Fault &another) {
        if (!fault.code) fault = another;
    }
};

inline const Memory &memory_of(const Core &core, Space space) {
    return MEMORIES[int(core.launch->generation)][int(space)];
}

Core &this_core();
bool in_kernel();
std::string cross_flag_name(int id);
void yield(Core &core); // Lets the others run, until the flag that the core awaits is up.
[[noreturn]] void stop(int code, const std::string &message, const char *place);

// One call of a builtin, on one pipe. All its accesses to memory go through this.
class Operation {
public:
    Operation(const char *builtin, pipe_t pipe, bool in_order = false);

    const Registers &registers() const { return core_.registers; }
    bool is_on(Generation generation) const { return core_.launch->generation == generation; }
    [[noreturn]] void fail(const std::string &problem, int code = TW_ERROR_HAZARD) const;
    void field(const char *name, int64_t value, int64_t least, int64_t most) const;

    // From here on, a buffer that this kind of core lacks is that of another core of the group.
    void reach(int core);

    // Where an operand starts in its buffer. By default it needs the buffer's own alignment.
    int64_t offset(Space space, const void *address, int64_t alignment = 0) const;

    const uint8_t *read(Space space, int64_t offset, int64_t bytes) { return touch(space, offset, bytes, false); }
    uint8_t *write(Space space, int64_t offset, int64_t bytes) { return touch(space, offset, bytes, true); }
    uint8_t *add(int64_t offset, int64_t bytes) { return touch(Space::GM, offset, bytes, true, true); }
    uint8_t *touch(Space space, int64_t offset, int64_t bytes, bool writes, bool adds = false);

    // A read of bytes that may be anybody's, since nothing will use what is made of them.
    uint8_t *glance(Space space, int64_t offset, int64_t bytes, bool writes = false);

private:
    const Core &owner_of(Space space) const;
    const Buffer &buffer_of(const void *address, int64_t bytes, bool writes) const;
    void record(std::vector<Access> &history, Space space, int64_t offset, const Access &access);
    bool follows(const Access &earlier) const;
    [[noreturn]] void race(Space space, int64_t offset, const Access &earlier, bool writes) const;

    Core &core_;
    const Core *partner_ = nullptr;
    const char *const builtin_;
    const int pipe_;
    const bool in_order_;
};
} // namespace tw::emulator

#endif
