// Runs a grid one block and one warp at a time.
#include "grid.hpp"

#include <climits>
#include <cstdio>

void bad_access(const char* why, u64 address, u64 size) {
  char text[160];
  snprintf(text, sizeof text, "%s: %lu bytes at 0x%lx", why, size, address);
  throw Fault(Fault::Kind::address, text);
}

Grid::Grid(const Launch& launch, Memory& memory, bool counting, bool undoable)
    : launch(launch),
      memory_(memory),
      counting_(counting),
      undoable_(undoable),
      shared_(launch.program->static_shared_bytes + launch.dynamic_shared_bytes) {}

Region Grid::region_of(Warp& warp, u64 address, u64 size) {
  const u64 space = address & ~(kShared - 1);
  auto checked = [&](const std::vector<u8>& bytes, const char* why) {
    const u64 stride = space == kLocal ? launch.program->local_bytes : 0;
    const Region region{space, stride ? stride : bytes.size(), (u8*)bytes.data(), stride};
    if (!region.holds(address, size)) bad_access(why, address, size);
    return region;
  };
  switch (space) {
    case kShared: return checked(shared_, "outside shared memory");
    case kLocal: return checked(warp.local, "outside local memory");
    case kParameters: return checked(launch.parameters, "outside the parameters");
    case kModule: return checked(launch.program->variables, "outside the module's variables");
    case 0: return recent_.holds(address, size) ? recent_ : recent_ = global_region(address, size);
    default: bad_access("illegal address", address, size);
  }
}

Region Grid::global_region(u64 address, u64 size) {
  const Allocation* found = memory_.find(address);
  if (!found || address + size > found->start + found->size)
    bad_access("illegal address", address, size);
  if (found->device != kPinned && found->device != launch.device) {
    bad_access("another device's memory", address, size);
  }
  if (undoable_) memory_.save(address);
  Region region{found->start, found->size, memory_.bytes_of(found->start)};
  if (counting_) {
    auto known = sectors_.find(found->start);
    if (known == sectors_.end()) {
      const Sectors none(found->size);
      known = sectors_.emplace(found->start, std::array{none, none}).first;
    }
    region.sectors = known->second.data();
  }
  return region;
}

u64 Grid::bytes_moved() const {
  u64 total = 0;
  for (const auto& [start, each] : sectors_) total += each[kRead].bytes() + each[kWrite].bytes();
  return total;
}

std::vector<Warp> Grid::make_warps() {
  const Program& program = *launch.program;
  const auto [x, y, z] = launch.threads;
  const auto [blocks_x, blocks_y, blocks_z] = launch.blocks;
  std::vector<Warp> warps((x * y * z + kLanes - 1) / kLanes);
  static std::vector<Lanes>& registers = *new std::vector<Lanes>;  // kept, since it is large
  registers.resize(std::max(registers.size(), warps.size() * program.registers));
  for (size_t index = 0; index < warps.size(); ++index) {
    warps[index] = {this, &registers[index * program.registers], program.constants.data()};
    warps[index].local.resize(kLanes * program.local_bytes, kPoison);
  }
  for (u32 thread = 0; thread < x * y * z; ++thread) {
    const u32 warp = thread / kLanes, lane = thread % kLanes;
    const u32 specials[kBlockIndexRegister] = {
        thread % x, thread / x % y, thread / x / y, x,    y,   z,
        blocks_x,   blocks_y,       blocks_z,       lane, warp};
    for (int reg = 0; reg < kBlockIndexRegister; ++reg) warps[warp].at(reg)[lane] = specials[reg];
    warps[warp].threads |= 1u << lane;
  }
  return warps;
}

// Blocks and warps run from last to first, so that code which leans on their order shows.
void Grid::run() {
  std::vector<Warp> warps = make_warps();
  const auto [x, y, z] = launch.blocks;
  for (u64 block = u64(x) * y * z; block-- > 0;) {
    std::fill(shared_.begin(), shared_.end(), kPoison);
    const u64 index[] = {block % x, block / x % y, block / x / y};
    for (Warp& warp : warps) {
      for (int axis = 0; axis < 3; ++axis)
        std::fill_n(warp.at(kBlockIndexRegister + axis), kLanes, index[axis]);
      warp.at_barrier.push_back({launch.kernel->start, warp.threads});
    }
    for (bool alive = true; alive;) {
      alive = false;
      for (auto warp = warps.rbegin(); warp != warps.rend(); ++warp) {
        warp->advance();
        alive |= !warp->at_barrier.empty();
      }
    }
  }
}

static void join(std::vector<Warp::Path>& paths, int place, Mask lanes) {
  if (!lanes) return;
  for (Warp::Path& path : paths) {
    if (path.place != place) continue;
    path.lanes |= lanes;
    return;
  }
  paths.push_back({place, lanes});
}

// The earliest path goes first, so that paths meet again.
void Warp::advance() {
  running.swap(at_barrier);
  while (!running.empty() || !at_collective.empty()) {
    const bool all_have_arrived = running.empty();
    auto& paths = all_have_arrived ? at_collective : running;
    const auto first = std::min_element(paths.begin(), paths.end(),
                                        [](Path a, Path b) { return a.place < b.place; });
    const Path path = *first;
    paths.erase(first);
    follow(path, all_have_arrived);
  }
}

// Runs a path until it branches, waits, or reaches another.
void Warp::follow(Path path, bool past_collective) {
  int meeting = INT_MAX;
  for (const Path& other : running) {
    if (other.place > path.place) meeting = std::min(meeting, other.place);
  }
  const Instruction* code = grid->launch.program->code.data();
  const Mask lanes = path.lanes;
  for (int place = path.place; place != meeting; ++place) {
    const Instruction& each = code[place];
    Mask active = lanes;
    if (each.guard) active &= each.guard_negated ? ~truths(each.guard) : truths(each.guard);
    switch (each.flow) {
      case Flow::collective:
        if (!(past_collective && place == path.place) &&
            !(running.empty() && at_collective.empty())) {
          return join(at_collective, place, lanes);
        }
        [[fallthrough]];
      case Flow::next:
        try {
          if (active) each.run(*this, active);
        } catch (const Fault& fault) {
          throw Fault(fault.kind, fault.what() + (" in " + each.description));
        }
        continue;
      case Flow::call:
        for (int lane : LanesOf{active}) at(each.link)[lane] = place + 1;
        [[fallthrough]];
      case Flow::branch: join(running, each.target, active); break;
      case Flow::back:
        for (int lane : LanesOf{active}) join(running, at(each.link)[lane], 1u << lane);
        break;
      case Flow::barrier: join(at_barrier, place + 1, active); break;
      case Flow::exit: break;
    }
    if (active) return join(running, place + 1, lanes & ~active);
  }
  join(running, meeting, lanes);
}

Mask Warp::truths(int reg) const {
  const u64* values = at(reg);
  u64 found = 0;
  for (u64 lane = 0; lane < kLanes; ++lane) found |= (values[lane] & 1) << lane;
  return found;
}
