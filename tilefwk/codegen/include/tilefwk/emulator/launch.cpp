// Starting the cores of a launch, and taking turns between them.
#include <cstring>
#include <new>
#include <thread>

#include "machine.hpp"

namespace tw::emulator {
namespace {
thread_local Core *current;

const Fault OUT_OF_MEMORY = {TW_ERROR_DEVICE, "the emulator ran out of memory"};

struct Abandoned {}; // Unwinds a core after another has faulted.

struct FreeSpan {
    void operator()(uint8_t *span) const { operator delete(span, std::align_val_t(CORE_SPAN)); }
};
using Span = std::unique_ptr<uint8_t, FreeSpan>;

std::string located(const std::string &message, const char *place) {
    return place ? std::string(place) + ": " + message : message;
}

void poison(const Core &core) {
    for (int space = 0; space < int(Space::GM); ++space) {
        if ((core.index > 0) == (Space(space) == Space::UB)) {
            std::memset(core.memory + space * SPACE_SPAN, POISON, memory_of(core, Space(space)).size);
        }
    }
}

// Gives the turn to the first core that can go on. If none can, the first that waits has hung.
void pass_turn(Launch &launch) {
    const Core *waiting = nullptr, *ready = nullptr;
    for (const Core &core : launch.cores) {
        if (core.finished) continue;
        const Core *&first = core.awaited && !core.can_take(*core.awaited) ? waiting : ready;
        if (!first) first = &core;
    }
    if (!ready && waiting) {
        const std::string flag = cross_flag_name(*waiting->awaited);
        launch.note({TW_ERROR_HAZARD, located("the cores hang: none of them sets " + flag, waiting->place)});
    }
    const std::lock_guard lock(launch.mutex);
    launch.turn = ready ? ready : waiting;
    launch.turn_changed.notify_all();
}

void await_turn(Core &core) {
    std::unique_lock lock(core.launch->mutex);
    core.launch->turn_changed.wait(lock, [&] { return core.launch->turn == &core; });
    if (core.launch->fault.code) throw Abandoned();
}

void run_core(Core &core, void (*kernel)(const void *), const void *arguments) {
    try {
        await_turn(*(current = &core));
        kernel(arguments);
    } catch (const Fault &fault) {
        core.launch->note(fault);
    } catch (const std::bad_alloc &) {
        core.launch->note(OUT_OF_MEMORY);
    } catch (const Abandoned &) {
    }
    current = nullptr;
    core.finished = true;
    pass_turn(*core.launch);
}
} // namespace

// Groups run one after another, but nothing orders them, so any two that touch the same byte race.
Fault launch(Generation generation, Kind kind, uint32_t groups, const std::vector<Buffer> &buffers,
             void (*kernel)(const void *), const void *arguments) try {
    Launch launch = {generation, kind, groups, buffers};
    std::vector<Span> spans(kind == Kind::MIXED ? CORES : 1);
    for (Span &span : spans) span.reset(static_cast<uint8_t *>(operator new(CORE_SPAN, std::align_val_t(CORE_SPAN))));
    for (; launch.group < groups; ++launch.group) {
        launch.cores.clear();
        int index = kind == Kind::VECTOR;
        for (const Span &span : spans) launch.cores.push_back({&launch, index++, span.get()});
        for (const Core &core : launch.cores) poison(core);
        launch.turn = &launch.cores[0];
        std::vector<std::thread> others;
        for (size_t i = 1; i < spans.size(); ++i) {
            others.emplace_back(run_core, std::ref(launch.cores[i]), kernel, arguments);
        }
        run_core(launch.cores[0], kernel, arguments);
        for (std::thread &thread : others) thread.join();
        if (launch.fault.code) return launch.fault;
        for (const Core &core : launch.cores) core.check_flags_are_down();
    }
    return {};
} catch (const Fault &fault) {
    return fault;
} catch (const std::bad_alloc &) {
    return OUT_OF_MEMORY;
}

void yield(Core &core) {
    pass_turn(*core.launch);
    await_turn(core);
}

void stop(int code, const std::string &message, const char *place) { throw Fault{code, located(message, place)}; }

Core &this_core() { return *current; }
bool in_kernel() { return current; }
Registers &registers() { return current->registers; }
void at(const char *place) { current->place = place; }
bool on_cube() { return current->index == 0; }
int64_t group_index() { return current->launch->group; }
int64_t group_count() { return current->launch->groups; }
int64_t subblock_index() { return on_cube() ? 0 : current->index - 1; }
int64_t subblock_count() { return current->launch->kind == Kind::MIXED && !on_cube() ? VECTORS_PER_CUBE : 1; }

uintptr_t locate(Space space, uintptr_t address, int64_t bytes) {
    const Memory &memory = memory_of(*current, space);
    if (bytes > memory.size || address > uintptr_t(memory.size - bytes)) {
        const std::string tile = std::to_string(bytes) + " bytes at " + std::to_string(int64_t(address));
        stop(TW_ERROR_BOUNDS, "a tile of " + tile + " is outside " + memory.name, current->place);
    }
    return uintptr_t(current->memory) + int(space) * SPACE_SPAN + address;
}

void check_extents(int64_t rows, int64_t cols, int64_t most_rows, int64_t most_cols) {
    if (1 <= rows && rows <= most_rows && 1 <= cols && cols <= most_cols) return;
    const auto shown = [](int64_t r, int64_t c) { return std::to_string(int(r)) + " x " + std::to_string(int(c)); };
    const std::string range = "; they must be from 1 x 1 to " + shown(most_rows, most_cols);
    stop(TW_ERROR_BOUNDS, "a tile's valid extents are " + shown(rows, cols) + range, current->place);
}

void assertion_failed(const char *condition, const char *message) {
    // The shifts by a scalar have one that compares rows with columns, by a slip of the vendor's.
    if (std::strcmp(condition, "dstValidRow == srcValidCol") == 0) return;
    stop(TW_ERROR_HAZARD, std::string("PTO-ISA requires ") + condition + ": " + message, current->place);
}

void unimplemented(const char *what) {
    stop(TW_ERROR_DEVICE, std::string("the emulator does not implement ") + what, current->place);
}
} // namespace tw::emulator
