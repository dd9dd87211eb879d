// Flags, barriers and the check of every access. Operations take effect as they are issued. That is what a device
// computes too, provided that of any two which touch one byte, one of them writing, the first is known to be finished.
//
// The rules are those of docs/zh/api/SIMD-API/基础API/同步控制 in asc-devkit.
#include <algorithm>
#include <bit>

#include "machine.hpp"

namespace tw::emulator {
void (*observer)(const char *, Space, uintptr_t, int64_t, bool);

namespace {
constexpr const char *PIPE_NAMES[PIPES] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};
constexpr size_t MOST_PENDING = 15;

int number_of(pipe_t pipe) { return pipe == PIPE_FIX ? PIPES - 1 : pipe; }
int lane_of(const Core &core, int pipe) { return core.index * PIPES + pipe; }

void join(Clock &clock, const Clock &other) {
    for (size_t lane = 0; lane < clock.size(); ++lane) clock[lane] = std::max(clock[lane], other[lane]);
}

// What is finished once a pipe has done all that it was given. The scalar unit gave it that, so its knowledge counts.
Clock drained(const Core &core, int pipe) {
    Clock clock = core.known[pipe];
    join(clock, core.known[PIPE_S]);
    clock[lane_of(core, pipe)] = core.issued[pipe];
    return clock;
}

std::string flag_name(int flag) {
    return "flag " + std::to_string(flag % FLAG_IDS) + " from " + PIPE_NAMES[flag / FLAG_IDS / PIPES] + " to " +
           PIPE_NAMES[flag / FLAG_IDS % PIPES];
}

int flag_number(const Core &core, pipe_t source, pipe_t target, int64_t id) {
    if (id < 0 || id >= FLAG_IDS) {
        stop(TW_ERROR_HAZARD, "flag id " + std::to_string(id) + " is outside 0 to 7", core.place);
    }
    return (number_of(source) * PIPES + number_of(target)) * FLAG_IDS + id;
}

bool has_set(const Core &core, int id, int sender) {
    const auto sets = core.cross_flags.find(id * CORES + sender);
    return sets != core.cross_flags.end() && !sets->second.empty();
}

void check_cross_flag(const Core &core, int64_t id) {
    const bool has_address = core.registers.sync_address || core.launch->generation == Generation::A5;
    if (core.launch->kind != Kind::MIXED || !has_address) {
        stop(TW_ERROR_HAZARD, "cross-core flags need a mixed launch, and the address of its flags", core.place);
    }
    if (id < 0 || id >= CROSS_FLAG_IDS) {
        stop(TW_ERROR_HAZARD, "there is no cross-core flag " + std::to_string(id), core.place);
    }
}

void count_up(Core &receiver, int id, const Core &sender, pipe_t pipe) {
    auto &sets = receiver.cross_flags[id * CORES + sender.index];
    sets.push_back({drained(sender, number_of(pipe)), sender.place});
    if (sets.size() > MOST_PENDING) {
        stop(TW_ERROR_HAZARD, cross_flag_name(id) + " can be set 16 times before a wait; its counter holds 15",
             sender.place);
    }
}

// The whole core stops here until the flag is up, but only `pipe` learns of what came before it.
void count_down(Core &core, int id, pipe_t pipe) {
    core.awaited = id;
    if (!core.can_take(id)) yield(core);
    core.awaited.reset();
    const bool from_cube = has_set(core, id, 0);
    for (int sender = !from_cube; sender < (from_cube ? 1 : CORES); ++sender) {
        if (!has_set(core, id, sender)) continue;
        auto &sets = core.cross_flags[id * CORES + sender];
        join(core.known[number_of(pipe)], sets.front().clock);
        sets.pop_front();
    }
}

// A cube core has 16 of these for each of its vector cores.
void check_intra_flag(const Core &core, int64_t id) {
    check_cross_flag(core, core.index == 0 && id >= CROSS_FLAG_IDS ? id - CROSS_FLAG_IDS : id);
}
} // namespace

// ---- Flags

void set_flag(pipe_t source, pipe_t target, int64_t id) {
    Core &core = this_core();
    const int flag = flag_number(core, source, target, id);
    if (!core.flags.try_emplace(flag, Core::Raised{drained(core, number_of(source)), core.place}).second) {
        stop(TW_ERROR_HAZARD, flag_name(flag) + " is set twice, which can hang the core; wait for it first",
             core.place);
    }
}

void wait_flag(pipe_t source, pipe_t target, int64_t id) {
    Core &core = this_core();
    const int flag = flag_number(core, source, target, id);
    const auto raised = core.flags.extract(flag);
    if (!raised) stop(TW_ERROR_HAZARD, "the core waits for " + flag_name(flag) + ", which is not set", core.place);
    join(core.known[number_of(target)], raised.mapped().clock);
}

void barrier(pipe_t pipe) {
    Core &core = this_core();
    if (pipe != PIPE_ALL) return join(core.known[number_of(pipe)], drained(core, number_of(pipe)));
    for (int each = 0; each < PIPES; ++each) join(core.known[PIPE_S], drained(core, each));
}

// Mode 1 is between the two vector cores, and mode 2 between them and their cube core.
void set_cross_flag(pipe_t pipe, int mode, int id) {
    Core &core = this_core();
    check_cross_flag(core, id);
    if (mode != 2 && (mode != 1 || core.index == 0)) unimplemented("a cross-core flag that leaves its group");
    for (Core &receiver : core.launch->cores) {
        if (mode == 1 ? receiver.index == 0 : (receiver.index == 0) == (core.index == 0)) continue;
        count_up(receiver, id, core, pipe);
    }
}

void wait_cross_flag(pipe_t pipe, int64_t id) { check_cross_flag(this_core(), id), count_down(this_core(), id, pipe); }

void set_intra_flag(pipe_t pipe, int64_t id) {
    Core &core = this_core();
    check_intra_flag(core, id);
    if (core.index > 0) count_up(core.launch->cores[0], core.index * CROSS_FLAG_IDS + id, core, pipe);
    else count_up(core.launch->cores[1 + id / CROSS_FLAG_IDS], CROSS_FLAG_IDS + id % CROSS_FLAG_IDS, core, pipe);
}

void wait_intra_flag(pipe_t pipe, int64_t id) {
    check_intra_flag(this_core(), id), count_down(this_core(), CROSS_FLAG_IDS + id, pipe);
}

// A wait takes one set of the cube core, or one of each vector core. An intra-block flag has only one sender.
bool Core::can_take(int id) const {
    const int vectors = has_set(*this, id, 1) + has_set(*this, id, 2);
    return has_set(*this, id, 0) || vectors == (id < CROSS_FLAG_IDS ? VECTORS_PER_CUBE : 1);
}

std::string cross_flag_name(int id) {
    if (id < CROSS_FLAG_IDS) return "cross-core flag " + std::to_string(id);
    return "intra-block flag " + std::to_string(id - CROSS_FLAG_IDS);
}

void Core::check_flags_are_down() const {
    const std::string left = " is still set when the kernel ends, and would reach the next one; wait for it";
    for (const auto &[flag, raised] : flags) stop(TW_ERROR_HAZARD, flag_name(flag) + left, raised.place);
    for (const auto &[key, sets] : cross_flags) {
        if (!sets.empty()) stop(TW_ERROR_HAZARD, cross_flag_name(key / CORES) + left, sets[0].place);
    }
}

// ---- The scalar unit

void read_scalar(const void *address, int64_t bytes) {
    Operation("a scalar read", PIPE_S).read(Space::GM, int64_t(address), bytes);
    barrier(PIPE_S); // The value is there before the next statement issues.
}

// The scalar unit reaches UB by plain pointers, which only a build with clang's `trace-loads` and `trace-stores`
// reports. The compiler does not expect these calls to throw, so a fault waits until the core stops.
static void touch_by_pointer(const void *address, int64_t bytes, bool writes) {
    if (!in_kernel()) return;
    Core &core = this_core();
    const uintptr_t offset = uintptr_t(address) - uintptr_t(core.memory);
    if (offset >= CORE_SPAN) return;
    try {
        Operation("an access by pointer", PIPE_S).touch(Space::UB, offset, bytes, writes);
    } catch (const Fault &fault) {
        core.launch->note(fault);
    }
}

#define TW_TRACE(bytes)                                                                                   \
    extern "C" void __sanitizer_cov_load##bytes(void *address) { touch_by_pointer(address, bytes, false); } \
    extern "C" void __sanitizer_cov_store##bytes(void *address) { touch_by_pointer(address, bytes, true); }
TW_TRACE(1) TW_TRACE(2) TW_TRACE(4) TW_TRACE(8) TW_TRACE(16)

// The kernel goes on with its indices clamped. Blocks may then meet in GM, but the guard is what has to be reported.
void guard_failed() { this_core().launch->guard_failed = true; }

// ---- Accesses

Operation::Operation(const char *builtin, pipe_t pipe, bool in_order)
    : core_(this_core()), builtin_(builtin), pipe_(number_of(pipe)),
      in_order_(in_order || pipe == PIPE_S || pipe == PIPE_MTE1 || (pipe == PIPE_V && is_on(Generation::A5))) {
    ++core_.issued[pipe_];
    join(core_.known[pipe_], core_.known[PIPE_S]);
}

void Operation::fail(const std::string &problem, int code) const {
    stop(code, std::string(builtin_) + " on " + PIPE_NAMES[pipe_] + " " + problem, core_.place);
}

void Operation::field(const char *name, int64_t value, int64_t least, int64_t most) const {
    if (least <= value && value <= most) return;
    fail("is given " + std::to_string(value) + " for its " + name + ", which must be from " + std::to_string(least) +
         " to " + std::to_string(most));
}

void Operation::reach(int core) {
    if (core_.launch->kind != Kind::MIXED) fail("writes another core's memory, which needs a mixed launch");
    partner_ = &core_.launch->cores[core];
}

const Core &Operation::owner_of(Space space) const {
    if ((core_.index > 0) == (space == Space::UB)) return core_;
    if (!partner_) fail(std::string("runs on a core that has no ") + memory_of(core_, space).name);
    return *partner_;
}

int64_t Operation::offset(Space space, const void *address, int64_t alignment) const {
    if (space == Space::GM) return int64_t(address);
    const Memory &memory = memory_of(owner_of(space), space);
    const int64_t offset = uintptr_t(address) % CORE_SPAN - int(space) * SPACE_SPAN;
    if (const int64_t unit = alignment ? alignment : memory.alignment; offset % unit) {
        fail("has an operand at byte " + std::to_string(offset) + " of " + memory.name +
             ", which is not a multiple of " + std::to_string(unit));
    }
    return offset;
}

const Buffer &Operation::buffer_of(const void *address, int64_t bytes, bool writes) const {
    bool is_input = false;
    for (const Buffer &buffer : core_.launch->buffers) {
        if (!buffer.holds(address, bytes)) continue;
        if (buffer.writable || !writes) return buffer;
        is_input = true;
    }
    if (is_input) fail("writes to a tensor that the program does not declare as written", TW_ERROR_BOUNDS);
    fail(std::string(writes ? "writes" : "reads") + " outside the program's buffers", TW_ERROR_BOUNDS);
}

uint8_t *Operation::glance(Space space, int64_t offset, int64_t bytes, bool writes) {
    if (observer) observer(core_.place, space, offset, bytes, writes);
    if (space == Space::GM) return reinterpret_cast<uint8_t *>(offset);
    const Memory &memory = memory_of(core_, space);
    if (offset < 0 || offset + bytes > memory.size) {
        fail(std::string(writes ? "writes" : "reads") + " bytes " + std::to_string(offset) + " to " +
             std::to_string(offset + bytes) + " of " + memory.name + ", which has " + std::to_string(memory.size),
             TW_ERROR_BOUNDS);
    }
    return owner_of(space).memory + int(space) * SPACE_SPAN + offset;
}

uint8_t *Operation::touch(Space space, int64_t offset, int64_t bytes, bool writes, bool adds) {
    Launch &launch = *core_.launch;
    uint8_t *const start = glance(space, offset, bytes, writes);
    int64_t shown = offset;
    if (space == Space::GM) {
        const Buffer &buffer = buffer_of(start, bytes, writes);
        if (!buffer.writable || launch.guard_failed) return start;
        shown -= int64_t(buffer.start);
    }
    Access access = {builtin_, core_.place, launch.group, core_.issued[pipe_], 0, uint8_t(lane_of(core_, pipe_)),
                     writes, adds};
    for (int64_t done = 0, count; done < bytes; done += count) {
        const uintptr_t address = uintptr_t(start) + done;
        count = std::min<int64_t>(bytes - done, BLOCK - address % BLOCK);
        access.bytes = ((uint64_t(1) << count) - 1) << address % BLOCK;
        record(launch.histories.of(address / BLOCK), space, shown + done - address % BLOCK, access);
    }
    return start;
}

bool Operation::follows(const Access &earlier) const {
    if (earlier.group != core_.launch->group) return false;
    if (earlier.lane == lane_of(core_, pipe_) && (in_order_ || earlier.time == core_.issued[pipe_])) return true;
    return core_.known[pipe_][earlier.lane] >= earlier.time;
}

// A write takes the place of every earlier access to its bytes, and a read or an atomic add takes that of its own
// lane's last of that kind.
void Operation::record(std::vector<Access> &history, Space space, int64_t offset, const Access &access) {
    // A scalar read is over before the core issues anything else, so only another core can race with it.
    bool is_news = access.writes || pipe_ != PIPE_S || space == Space::GM;
    for (Access &earlier : history) {
        const bool foreign = earlier.group != access.group;
        if (foreign && space != Space::GM) earlier.bytes = 0; // Each group has buffers of its own.
        const uint32_t shared = earlier.bytes & access.bytes;
        const bool commute = access.adds ? earlier.adds : !access.writes && !earlier.writes;
        if (shared && !commute && !follows(earlier)) {
            race(space, offset + std::countr_zero(shared), earlier, access.writes);
        }
        if (commute ? !foreign && earlier.lane == access.lane : access.writes) earlier.bytes &= ~shared;
        if (foreign && shared == access.bytes) is_news = false; // Whatever races with this one races with that.
    }
    std::erase_if(history, [](const Access &earlier) { return earlier.bytes == 0; });
    if (is_news) history.push_back(access);
}

void Operation::race(Space space, int64_t offset, const Access &earlier, bool writes) const {
    const std::string theirs = PIPE_NAMES[earlier.lane % PIPES], ours = PIPE_NAMES[pipe_];
    std::string who = std::string(earlier.builtin) + " on " + theirs, remedy;
    if (earlier.group != core_.launch->group) {
        who += " of block " + std::to_string(earlier.group);
        remedy = "nothing orders the blocks of a launch, so give each its own bytes";
    } else if (earlier.lane / PIPES != core_.index) {
        who += " of another core";
        remedy = "order them with a cross-core flag";
    } else {
        remedy = theirs == ours ? "put a barrier on " + ours + " between them"
                                : "order them with a flag from " + theirs + " to " + ours;
    }
    if (earlier.place) who += std::string(" at ") + earlier.place;
    const char *const memory = space == Space::GM ? "a buffer in GM" : memory_of(core_, space).name;
    fail(std::string(writes ? "writes" : "reads") + " byte " + std::to_string(offset) + " of " + memory + ", which " +
         who + " may still be " + (earlier.writes ? "writing" : "reading") + "; " + remedy);
}
} // namespace tw::emulator
