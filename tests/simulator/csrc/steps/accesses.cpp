// The instructions that read or write memory.
#include "steps.hpp"

namespace {

// The space that an instruction names, if its addresses may have only 32 bits, or else 0.
u64 space_of(const Instruction& op) {
  if (op.has("shared") || op.has("shared::cta")) return kShared;
  return op.has("local") ? kLocal : op.has("const") ? kModule : 0;
}

struct Address {
  int reg;
  int64_t offset;
  u64 space;

  Address(const Operand& operand, u64 space)
      : reg(operand.reg), offset(operand.offset), space(space) {}

  u64 of(const Warp& warp, int lane) const {
    const u64 sum = warp.at(reg)[lane] + offset;
    return space ? space | u32(sum) : sum;
  }
};

[[gnu::noinline]] void locate(Warp& warp, Mask active, const Address address, u64 size,
                              Access access, u8** __restrict places) {
  Region region;
  for (int lane : LanesOf{active})
    places[lane] = warp.reach(region, address.of(warp, lane), size, lane, access);
}

template <class T> Step load_or_store(const Instruction& op) {
  const bool stores = op.is("st");
  const Address address(op.operands[!stores], space_of(op));
  const std::vector<int> parts = op.operands[stores].all();
  return [=](Warp& warp, Mask active) {
    T* places[kLanes];
    locate(warp, active, address, sizeof(T) * parts.size(), stores ? kWrite : kRead, (u8**)places);
    for (size_t n = 0; n < parts.size(); ++n) {
      u64* values = warp.at(parts[n]);
      if (stores) {
        for (int lane : LanesOf{active}) places[lane][n] = values[lane];
      } else {
        for (int lane : LanesOf{active}) values[lane] = places[lane][n];
      }
    }
  };
}

Step atomic(const Instruction& op, const std::string& type) {
  const bool returns = op.is("atom"), compares = op.has("cas");
  const Address address(op.operands[returns], space_of(op));
  const std::vector<int> results = op.operands[0].all();
  const std::vector<int> given = op.operands[returns + 1 + compares].all();
  const int size = type_bytes(type), expected = op.operands[returns + 1].reg;
  const auto combine = combiner(op, type);
  return [=](Warp& warp, Mask active) {
    u8* places[kLanes];
    for (Access access : {kRead, kWrite})
      locate(warp, active, address, size * given.size(), access, places);
    for (int lane : LanesOf{active}) {
      for (size_t n = 0; n < given.size(); ++n) {
        u8* place = places[lane] + n * size;
        u64 old = 0;
        memcpy(&old, place, size);
        const u64 fresh = combine(old, warp.at(given[n])[lane]);
        if (!compares || !memcmp(&old, &warp.at(expected)[lane], size)) memcpy(place, &fresh, size);
        if (returns) warp.at(results[n])[lane] = old;
      }
    }
  };
}

// From global to shared memory, padded with zeros. It completes at once, so waits do nothing.
Step async_copy(const Instruction& op) {
  if (op.has("prefetch") || (op.operands.size() < 3 && !op.has("bulk"))) return do_nothing;
  if (op.has("bulk")) return nullptr;
  const Address target(op.operands[0], kShared), source(op.operands[1], 0);
  const int size = op.operands[2].reg;
  const int present = op.operands[std::min<size_t>(3, op.operands.size() - 1)].reg;
  return [=](Warp& warp, Mask active) {
    Region shared, global;
    for (int lane : LanesOf{active}) {
      const u32 all = warp.at(size)[lane], some = warp.at(present)[lane];
      u8* place = warp.reach(shared, target.of(warp, lane), all, lane, kWrite);
      memset(place, 0, all);
      if (some) memcpy(place, warp.reach(global, source.of(warp, lane), all, lane, kRead), some);
    }
  };
}

// 8 x 8 matrices of 16-bit values. Each lane names one row, and holds two values of each matrix.
Step matrix_move(const Instruction& op) {
  if (!op.has("m8n8")) return nullptr;
  const bool stores = op.is("stmatrix"), transposed = op.has("trans");
  const Address address(op.operands[!stores], space_of(op));
  const std::vector<int> matrices = op.operands[stores].all();
  return [=](Warp& warp, Mask) {
    u16* rows[kLanes];
    locate(warp, (1ull << 8 * matrices.size()) - 1, address, 16, stores ? kWrite : kRead,
           (u8**)rows);
    for (size_t n = 0; n < matrices.size(); ++n) {
      for (int element = 0; element < 64; ++element) {
        const int row = element / 8, column = element % 8;
        u16& in_memory = transposed ? rows[8 * n + column][row] : rows[8 * n + row][column];
        u16& in_register = ((u16*)&warp.at(matrices[n])[element / 2])[element % 2];
        if (stores)
          in_memory = in_register;
        else
          in_register = in_memory;
      }
    }
  };
}

// Between a caller's variable and the function's own: see `call` in parser.cpp.
Step copy_parameter(const Instruction& op) {
  const u64 callers = op.operands[0].offset, size = op.operands[1].offset;
  const u64 callees = op.operands[2].offset;
  const u64 to = op.is("pass") ? callees : callers, from = op.is("pass") ? callers : callees;
  return [=](Warp& warp, Mask active) {
    for (int lane : LanesOf{active}) {
      u8* local = &warp.local[lane * warp.grid->launch.program->local_bytes];
      memcpy(local + to, local + from, size);
    }
  };
}

Step trap(const Instruction& op) {
  const u64 argument = op.operands.empty() ? 0 : op.operands[0].offset;
  return [=](Warp& warp, Mask active) {
    std::string why = "device-side assert: ";
    if (argument) {
      Region region;
      const u64 message = *(u64*)warp.reach(region, argument, 8, std::countr_zero(active), kRead);
      why += (char*)warp.reach(region, message, 1, 0, kRead);
    }
    throw Fault(Fault::Kind::assertion, why);
  };
}

Step convert_address(const Instruction& op) {
  const u64 space = space_of(op);
  const u64 kept = space ? UINT32_MAX : ~0ull, added = op.has("to") ? 0 : space;
  return each_lane(op, [=](u64 a) { return (a & kept) | added; });
}

}  // namespace

Step memory_step(const Instruction& op, const std::string& type) {
  if (op.is("cp")) return async_copy(op);
  if (op.is("cvta")) return convert_address(op);
  if (op.is("trap")) return trap(op);
  if (op.is("pass") || op.is("receive")) return copy_parameter(op);
  if (op.is("ldmatrix") || op.is("stmatrix")) return matrix_move(op);
  if (type_bytes(type) > 8) return nullptr;
  if (op.is("atom") || op.is("red")) return atomic(op, type);
  return by_integer_type(type, [&]<class T>(T) { return load_or_store<T>(op); });
}
