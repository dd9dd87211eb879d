// The vector unit of the 950. Special values and precision follow Reg矢量计算接口边界值汇总.md and
// Reg矢量计算接口精度标准汇总.md, under docs/zh/api/附录 in asc-devkit.
#include "registers.hpp"

#include "machine.hpp"
#include "numbers.hpp"

namespace tw::emulator {
namespace {
// An origin is 0 for a constant. Up to JOINED it is some bytes of UB, as 16 times their offset plus their count, and
// from there on it numbers a pair of origins in `Core::joined`.
constexpr uint32_t JOINED = 1u << 31;
constexpr uint32_t TOO_EARLY = JOINED - 1; // The origin of a lane whose load may have passed the store that it reads.

// Loads and stores have a queue each. Within a vector function, a load waits for an earlier store only if there is a
// `mem_bar` between them, or both use one register. A core runs a whole function at a time, so one record will do.
class Unfenced {
public:
    void clear() { ++period_; }

    void add(int64_t at, int size, const Register *from) {
        if (stores_.size() < size_t(at + size)) stores_.resize(at + size);
        std::fill_n(stores_.begin() + at, size, Entry{period_, name_of(from)});
    }

    bool may_be_passed(int64_t at, int size, const Register &to) const {
        for (size_t i = at; i < std::min<size_t>(at + size, stores_.size()); ++i) {
            if (stores_[i].period == period_ && stores_[i].source != name_of(&to)) return true;
        }
        return false;
    }

private:
    struct Entry {
        uint32_t period, source;
    };
    static uint32_t name_of(const Register *reg) { return uint32_t(reinterpret_cast<uintptr_t>(reg)); }

    uint32_t period_ = 1;
    std::vector<Entry> stores_; // The last one, for each byte of UB.
};
thread_local Unfenced unfenced;

uint32_t joined(uint32_t a, uint32_t b) {
    if (!a || a == b) return b;
    if (!b) return a;
    auto &pairs = this_core().joined;
    pairs.push_back({a, b});
    return JOINED + pairs.size() - 1;
}

uint32_t origin_of(const Register &reg, int at, int size) {
    uint32_t origin = reg.origins[at];
    for (int i = 1; i < size; ++i) origin = joined(origin, reg.origins[at + i]);
    return origin;
}

void set_origin(Register &reg, int at, int size, uint32_t origin) { std::fill_n(reg.origins + at, size, origin); }

void copy_lane(Register &dst, int to, const Register &src, int from, int size) {
    std::copy_n(src.bytes + from, size, dst.bytes + to), std::copy_n(src.origins + from, size, dst.origins + to);
}

Register zeros() {
    Register reg;
    std::memset(reg.bytes, 0, REGISTER);
    return reg;
}

// Takes bytes from UB, and leaves the checks for when they are stored.
class Load : public Operation {
public:
    Load(const char *builtin, const void *address, int64_t alignment = BLOCK)
        : Operation(builtin, PIPE_V), start_(offset(Space::UB, address, alignment)) {
        if (start_ >= int64_t(SPACE_SPAN)) read(Space::UB, start_, 1);
    }

    void lane(Register &dst, int at, int64_t from, int size) const {
        const int64_t source = std::min<int64_t>(start_ + from, JOINED / 16 - 1);
        if (source + size <= end_) std::memcpy(dst.bytes + at, memory_ + source, size);
        else std::memset(dst.bytes + at, POISON, size);
        set_origin(dst, at, size, unfenced.may_be_passed(source, size, dst) ? TOO_EARLY : source * 16 + size);
    }

private:
    const int64_t start_, end_ = memory_of(this_core(), Space::UB).size;
    const uint8_t *const memory_ = this_core().memory;
};

// Reads what each lane was made from, and then writes the lanes.
class Store {
public:
    Store(const char *builtin, const void *address, int64_t alignment = BLOCK)
        : op_(builtin, PIPE_V), start_(op_.offset(Space::UB, address, alignment)) {}

    void lane(int64_t to, const Register &src, int at, int size) {
        for (int i = 0; i < size; ++i) depends_on(src.origins[at + i]);
        put_bytes(to, src.bytes + at, size), source_ = &src;
    }

    void depends_on(uint32_t origin) {
        if (origin && (origins_.empty() || origins_.back() != origin)) origins_.push_back(origin);
    }

    void put_bytes(int64_t to, const uint8_t *bytes, int size) {
        if (runs_.empty() || runs_.back().second != to) runs_.emplace_back(to, to);
        runs_.back().second += size;
        bytes_.insert(bytes_.end(), bytes, bytes + size);
    }

    void finish() {
        read_origins();
        const uint8_t *next = bytes_.data();
        for (const auto &[first, end] : runs_) {
            std::memcpy(op_.write(Space::UB, start_ + first, end - first), next, end - first);
            unfenced.add(start_ + first, end - first, source_);
            next += end - first;
        }
    }

private:
    // A pair is emptied once it has been read, so a long reduction is walked only once.
    void read_origins() {
        std::vector<uint32_t> sources;
        while (!origins_.empty()) {
            const uint32_t origin = origins_.back();
            origins_.pop_back();
            if (origin == TOO_EARLY) {
                const char *problem = "a register's load may pass the store that it reads; it needs mem_bar(VST_VLD)";
                stop(TW_ERROR_HAZARD, problem, this_core().place);
            } else if (origin < JOINED) {
                sources.push_back(origin);
            } else {
                const auto [a, b] = std::exchange(this_core().joined.at(origin - JOINED), {});
                depends_on(a), depends_on(b);
            }
        }
        std::sort(sources.begin(), sources.end());
        Operation load("a register's load", PIPE_V);
        for (size_t i = 0; i < sources.size();) {
            const int64_t first = sources[i] / 16;
            int64_t end = first;
            for (; i < sources.size() && sources[i] / 16 <= end; ++i) {
                end = std::max<int64_t>(end, sources[i] / 16 + sources[i] % 16);
            }
            load.read(Space::UB, first, end - first);
        }
    }

    Operation op_;
    const int64_t start_;
    const Register *source_ = nullptr; // None for a predicate.
    std::vector<uint32_t> origins_;
    std::vector<std::pair<int64_t, int64_t>> runs_;
    std::vector<uint8_t> bytes_;
};

// Calls `lane(result, at)` for the first byte of each lane that takes part. `dst` may be one of the sources.
template <class Lane> void each_active(Masked call, int size, Register &dst, Lane lane) {
    Register result = call.masking == Masking::MERGING ? dst : zeros();
    for (int at = 0; at < REGISTER; at += size) {
        if (call.predicate.bytes[at]) lane(result, at);
    }
    dst = result;
}

void broadcast_element(Register &dst, const void *src, int size) {
    const Load load("vlds", src, size);
    for (int at = 0; at < REGISTER; at += size) load.lane(dst, at, 0, size);
}

uint64_t index_at(const Register &indices, int at, int width) {
    return get_integer(width == 2 ? Type::UINT16 : Type::UINT32, indices.bytes + at);
}

void flush_subnormal(Type type, uint8_t *bytes) {
    const Format format(type);
    const uint32_t bits = size_of(type) == 2 ? get<uint16_t>(bytes) : get<uint32_t>(bytes);
    if (!(bits & format.infinity())) put_integer(type, bytes, bits & format.sign(true));
}

// Division and the transcendentals have no subnormals. A shift by the lane's width or more leaves only the sign.
void apply_in_lane(Function function, Type type, uint8_t *result, const uint8_t *a, const uint8_t *b) {
    const uint64_t control = registers().control;
    if (function == Function::SHL || function == Function::SHR) {
        const int64_t count = std::min<uint64_t>(get_integer(type, b), 32);
        return put_integer(type, result, apply(function, get_integer(type, a), count));
    }
    if (function != Function::DIV && function < Function::EXP) return apply(function, type, result, a, b, control);
    if (type != Type::FLOAT16 && type != Type::FLOAT32) unimplemented("division or a transcendental of this type");
    uint8_t x[4], y[4];
    std::memcpy(x, a, size_of(type)), std::memcpy(y, b, size_of(type));
    flush_subnormal(type, x), flush_subnormal(type, y);
    apply(function, type, result, x, y, control);
    flush_subnormal(type, result);
}
} // namespace

Register::Register() : origins() { std::memset(bytes, POISON, REGISTER); }

void begin_vector_function() {
    Core &core = this_core();
    core.joined.clear(), unfenced.clear();
    if (!(core.registers.control >> 60 & 1) || core.registers.control >> 53 & 1) {
        stop(TW_ERROR_HAZARD, "the vector unit may saturate, since the kernel has not set CTRL", core.place);
    }
}

void order_loads_after_stores() { unfenced.clear(); }

// ---- Between UB and registers

void load_register(Register &dst, const void *src, int size, Dist dist) {
    int spacing = 1;
    switch (dist) {
    case Dist::DIST_NORM: break;
    case Dist::DIST_UNPK_B8: size = 1, spacing = 2; break;
    case Dist::DIST_UNPK_B16: size = 2, spacing = 2; break;
    case Dist::DIST_UNPK_B32: size = 4, spacing = 2; break;
    case Dist::DIST_UNPK4_B8: size = 1, spacing = 4; break;
    case Dist::DIST_BRC_B8: return broadcast_element(dst, src, 1);
    case Dist::DIST_BRC_B16: return broadcast_element(dst, src, 2);
    case Dist::DIST_BRC_B32: return broadcast_element(dst, src, 4);
    default: unimplemented("vlds that broadcasts a block, or to each block");
    }
    const Load load("vlds", src);
    if (spacing > 1) dst = zeros();
    for (int from = 0; from * spacing < REGISTER; from += size) load.lane(dst, from * spacing, from, size);
}

void load_deinterleaved(Register &even, Register &odd, const void *src, Dist dist) {
    const int size = dist == Dist::DIST_DINTLV_B8 ? 1 : dist == Dist::DIST_DINTLV_B16 ? 2 : 4;
    const Load load("vlds", src);
    for (int at = 0; at < REGISTER; at += size) {
        load.lane(even, at, 2 * at, size), load.lane(odd, at, 2 * at + size, size);
    }
}

void load_unaligned(Register &dst, const void *src, int size) {
    const Load load("vldus", src, size);
    for (int at = 0; at < REGISTER; at += size) load.lane(dst, at, at, size);
}

// Upsampling takes half the bytes, and doubles each bit.
void load_predicate(Register &dst, const void *src, Dist dist) {
    const int copies = dist == Dist::DIST_US ? 2 : 1;
    const Load load("plds", src, BLOCK / copies);
    for (int at = 0; at < REGISTER; ++at) {
        load.lane(dst, at, at / copies / 8, 1);
        dst.bytes[at] = dst.bytes[at] >> at / copies % 8 & 1;
    }
}

// An element that is narrower than its index takes the low bytes of the index's lane.
void gather_lanes(Register &dst, const void *base, int size, const Register &indices, int width, const Register &mask) {
    const Load load("vgather2", base);
    each_active({{}, mask}, width, dst, [&](Register &result, int at) {
        load.lane(result, at, index_at(indices, at, width) * size, size);
        set_origin(result, at, size, joined(result.origins[at], origin_of(indices, at, width)));
    });
}

// Packing keeps the low bytes of each lane. A store of one point takes no notice of its predicate.
void store_register(const Register &src, const void *dst, DistVST dist, const Register &mask) {
    int lane, kept;
    switch (dist) {
    case DistVST::DIST_NORM_B8: lane = kept = 1; break;
    case DistVST::DIST_NORM_B16: lane = kept = 2; break;
    case DistVST::DIST_NORM_B32: lane = kept = 4; break;
    case DistVST::DIST_ONEPT_B16: lane = REGISTER, kept = 2; break;
    case DistVST::DIST_ONEPT_B32: lane = REGISTER, kept = 4; break;
    case DistVST::DIST_PK_B16: lane = 2, kept = 1; break;
    case DistVST::DIST_PK_B32: lane = 4, kept = 2; break;
    case DistVST::DIST_PK_B64: lane = 8, kept = 4; break;
    default: unimplemented("this distribution of vsts");
    }
    Store store("vsts", dst, lane == REGISTER ? kept : BLOCK);
    for (int at = 0; at < REGISTER; at += lane) {
        if (lane == REGISTER || mask.bytes[at]) store.lane(at / lane * kept, src, at, kept);
    }
    store.finish();
}

void store_blocks(const Register &src, const void *dst, int size, int64_t block_stride, const Register &mask) {
    Store store("vsstb", dst);
    for (int at = 0; at < REGISTER; at += size) {
        if (mask.bytes[at]) store.lane(at / BLOCK * block_stride * BLOCK + at % BLOCK, src, at, size);
    }
    store.finish();
}

// Packing keeps every other bit.
void store_predicate(const Register &src, const void *dst, Dist dist) {
    const int step = dist == Dist::DIST_PK ? 2 : 1;
    Store store("psts", dst, BLOCK / step);
    uint8_t bits[BLOCK] = {};
    for (int i = 0; i < REGISTER / step; ++i) {
        bits[i / 8] |= (src.bytes[i * step] & 1) << i % 8;
        store.depends_on(src.origins[i * step]);
    }
    store.put_bytes(0, bits, BLOCK / step);
    store.finish();
}

// What the last squeeze kept goes after what was stored before, which the register AR counts.
void store_squeezed(const Register &src, const void *base) {
    Registers &now = registers();
    Store store("vstur", base, 1);
    if (now.squeezed) store.lane(now.appended, src, 0, now.squeezed);
    now.appended += std::exchange(now.squeezed, 0);
    store.finish();
}

void scatter_lanes(const Register &src, const void *base, int size, const Register &indices, int width,
                   const Register &mask) {
    Store store("vscatter", base);
    for (int at = 0; at < REGISTER; at += width) {
        if (!mask.bytes[at]) continue;
        store.depends_on(origin_of(indices, at, width));
        store.lane(index_at(indices, at, width) * size, src, at, size);
    }
    store.finish();
}

// ---- Between registers

void set_first_lanes(Register &predicate, int size, int64_t count) {
    std::memset(predicate.bytes, 0, REGISTER), set_origin(predicate, 0, REGISTER, 0);
    for (int at = 0; at < REGISTER && at / size < count; at += size) predicate.bytes[at] = 1;
}

void spread_scalar(Register &dst, const void *scalar, int size) {
    for (int at = 0; at < REGISTER; at += size) std::memcpy(dst.bytes + at, scalar, size);
    set_origin(dst, 0, REGISTER, 0);
}

void spread_first_lane(Register &dst, const Register &src, int size) {
    for (int at = 0; at < REGISTER; at += size) copy_lane(dst, at, src, 0, size);
}

void count_up(Register &dst, Type type, int64_t start) {
    if (is_float(type)) unimplemented("vci of floats");
    for (int at = 0; at < REGISTER; at += size_of(type)) put_integer(type, dst.bytes + at, start++);
    set_origin(dst, 0, REGISTER, 0);
}

void copy_lanes(Masked call, Register &dst, const Register &src) {
    const int size = size_of(call.type);
    each_active(call, size, dst, [&](Register &result, int at) { copy_lane(result, at, src, at, size); });
}

void map_lanes(Masked call, Function function, Register &dst, const Register &a, const Register &b) {
    const int size = size_of(call.type);
    const bool is_bitwise = function == Function::AND || function == Function::OR || function == Function::NOT;
    const Type type = !is_bitwise || !is_float(call.type) ? call.type : size == 2 ? Type::UINT16 : Type::UINT32;
    if (function == Function::MUL && size == 1) unimplemented("a multiplication of bytes");
    if (function == Function::SHL && is_signed(type)) unimplemented("a left shift of signed integers");
    each_active(call, size, dst, [&](Register &result, int at) {
        apply_in_lane(function, type, result.bytes + at, a.bytes + at, b.bytes + at);
        set_origin(result, at, size, joined(origin_of(a, at, size), origin_of(b, at, size)));
    });
}

// Unlike on A2/A3, NaN is unequal to everything.
void compare_lanes(Masked call, Relation relation, Register &dst, const Register &a, const Register &b) {
    const int size = size_of(call.type);
    each_active(call, size, dst, [&](Register &result, int at) {
        const bool negates = relation == Relation::NE;
        result.bytes[at] = holds(negates ? Relation::EQ : relation, call.type, a.bytes + at, b.bytes + at) != negates;
        result.origins[at] = joined(origin_of(a, at, size), origin_of(b, at, size));
    });
}

// The narrower type takes the `part`th place in each lane of the wider one. The predicate goes by the source.
void convert_lanes(Masked call, Type to, Rounding rounding, int part, Register &dst, const Register &src) {
    const int size = size_of(call.type), to_size = size_of(to), lane = std::max(size, to_size);
    const uint64_t control = registers().control;
    Register result = zeros();
    for (int at = 0; at < REGISTER; at += lane) {
        const int from = at + (size < lane ? part * size : 0), place = at + (to_size < lane ? part * to_size : 0);
        if (!call.predicate.bytes[from]) continue;
        convert_one(to, result.bytes + place, call.type, src.bytes + from, rounding, control);
        set_origin(result, place, to_size, origin_of(src, from, size));
    }
    dst = result;
}

// The `part`th byte of each word becomes two halves, its low bits first.
void unpack_nibbles(Masked call, int part, Register &dst, const Register &src) {
    each_active(call, 2, dst, [&](Register &result, int at) {
        const int from = at / 4 * 4 + part, bits = src.bytes[from] >> at % 4 * 2 & 15;
        const uint16_t as_float4 = std::bit_cast<uint32_t>(get_minifloat(Type::E2M1, bits)) >> 16; // In bfloat16.
        if (call.type == Type::E2M1) put(result.bytes + at, as_float4);
        else put_integer_as_float(Type::FLOAT16, result.bytes + at, (bits ^ 8) - 8, Rounding::RINT);
        set_origin(result, at, 2, src.origins[from]);
    });
}

// Neighbours are combined in pairs, into the first lane. The index that a maximum leaves in the second is junk here.
void reduce_lanes(Masked call, Function function, Type to, Register &dst, const Register &src) {
    const int size = size_of(call.type), count = REGISTER / size;
    struct {
        uint8_t bytes[8];
        bool is_present;
    } partial[REGISTER] = {};
    uint32_t origin = 0;
    for (int i = 0; i < count; ++i) {
        if (!(partial[i].is_present = call.predicate.bytes[i * size])) continue;
        if (to == call.type) std::memcpy(partial[i].bytes, src.bytes + i * size, size);
        else put_integer(to, partial[i].bytes, get_integer(call.type, src.bytes + i * size));
        origin = joined(origin, origin_of(src, i * size, size));
    }
    for (int step = 1; step < count; step *= 2) {
        for (int i = 0; i < count; i += 2 * step) {
            auto &left = partial[i], &right = partial[i + step];
            if (!left.is_present) left = right;
            else if (right.is_present) apply_in_lane(function, to, left.bytes, left.bytes, right.bytes);
        }
    }
    if (!partial[0].is_present) unimplemented("a reduction of no lanes");
    dst = zeros();
    std::memcpy(dst.bytes, partial[0].bytes, size_of(to)), set_origin(dst, 0, size_of(to), origin);
    if (function != Function::ADD) std::memset(dst.bytes + size, POISON, size);
}

// Both sources count as read, so that finding a race does not depend on the data.
void select_lanes(Masked call, Register &dst, const Register &chosen, const Register &other) {
    const int size = size_of(call.type);
    for (int at = 0; at < REGISTER; at += size) {
        const uint32_t sources = joined(origin_of(chosen, at, size), origin_of(other, at, size));
        std::memmove(dst.bytes + at, (call.predicate.bytes[at] ? chosen : other).bytes + at, size);
        set_origin(dst, at, size, joined(sources, call.predicate.origins[at]));
    }
}

void squeeze_lanes(Masked call, Register &dst, const Register &src) {
    const int size = size_of(call.type);
    int kept = 0;
    each_active(call, size, dst, [&](Register &result, int at) {
        copy_lane(result, kept, src, at, size), kept += size;
    });
    if (call.masking == Masking::STORED) registers().squeezed = kept;
}

void permute_bytes(Register &dst, const Register &src, const Register &indices) {
    Register result;
    for (int at = 0; at < REGISTER; ++at) copy_lane(result, at, src, indices.bytes[at], 1);
    dst = result;
}

void interleave(Register &low, Register &high, const Register &a, const Register &b, int size) {
    Register both[2];
    for (int at = 0; at < REGISTER; at += size) {
        Register &half = both[2 * at / REGISTER];
        copy_lane(half, 2 * at % REGISTER, a, at, size), copy_lane(half, 2 * at % REGISTER + size, b, at, size);
    }
    low = both[0], high = both[1];
}

void deinterleave(Register &even, Register &odd, const Register &a, const Register &b, int size) {
    Register both[2];
    for (int at = 0; at < REGISTER; at += size) {
        const Register &half = 2 * at < REGISTER ? a : b;
        const int from = 2 * at % REGISTER;
        copy_lane(both[0], at, half, from, size), copy_lane(both[1], at, half, from + size, size);
    }
    even = both[0], odd = both[1];
}

void unpack_predicate(Register &dst, const Register &src, bool is_high) {
    Register spare;
    interleave(is_high ? spare : dst, is_high ? dst : spare, src, zeros(), 1);
}
} // namespace tw::emulator
