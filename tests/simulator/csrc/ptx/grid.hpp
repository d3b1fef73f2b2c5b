// One launch of a kernel: its shape, the memory that it can reach, and its warps.
#pragma once
#include "program.hpp"

// The 32-byte sectors of an allocation that a launch has read, or those that it has written.
class Sectors {
 public:
  static constexpr u64 kBytes = 32;

  explicit Sectors(u64 size) : words_(size / kBytes / 64 + 1) {}
  void add(u64 offset) { words_[offset / kBytes / 64] |= 1ull << (offset / kBytes % 64); }

  u64 bytes() const {
    u64 count = 0;
    for (u64 word : words_) count += std::popcount(word);
    return count * kBytes;
  }

 private:
  std::vector<u64> words_;
};

enum Access { kRead, kWrite };

// A run of valid addresses: an allocation, or one of the other spaces.
struct Region {
  u64 start = 0;
  u64 size = 0;
  u8* bytes = nullptr;
  u64 lane_stride = 0;         // each lane has local memory of its own
  Sectors* sectors = nullptr;  // by `Access`, while global memory is being counted

  bool holds(u64 address, u64 count) const {
    return address >= start && address + count <= start + size;
  }
};

struct Launch {
  const Program* program;
  const Routine* kernel;
  int device;
  std::array<u32, 3> blocks;
  std::array<u32, 3> threads;
  u64 dynamic_shared_bytes;
  std::vector<u8> parameters;
};

class Grid {
 public:
  // With `undoable`, each allocation is saved before the kernel first touches it.
  Grid(const Launch& launch, Memory& memory, bool counting, bool undoable);

  void run();  // throws a `Fault`
  u64 bytes_moved() const;

  // The region that holds an access, or a `Fault`.
  Region region_of(Warp& warp, u64 address, u64 size);

  const Launch& launch;

 private:
  Region global_region(u64 address, u64 size);
  std::vector<Warp> make_warps();

  Memory& memory_;
  const bool counting_;
  const bool undoable_;
  std::vector<u8> shared_;
  std::map<u64, std::array<Sectors, 2>> sectors_;  // by the allocation's start
  Region recent_;
};

[[noreturn]] void bad_access(const char* why, u64 address, u64 size);

// The lanes of a mask, for a range-based loop.
struct LanesOf {
  Mask rest;

  LanesOf begin() const { return *this; }
  LanesOf end() const { return {0}; }
  bool operator!=(LanesOf) const { return rest; }
  int operator*() const { return std::countr_zero(rest); }
  void operator++() { rest &= rest - 1; }
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    int place;
    Mask lanes;
  };

  Grid* grid;
  Lanes* registers;
  const Lanes* constants;
  Mask threads = 0;  // the lanes that exist
  Mask carry = 0;
  std::vector<u8> local;
  std::vector<Path> running;
  std::vector<Path> at_collective;
  std::vector<Path> at_barrier;

  u64* at(int reg) const { return reg >= 0 ? registers[reg].at : (u64*)constants[~reg].at; }
  Mask truths(int reg) const;

  // The bytes behind one lane's access, after every check. `region` remembers the last one's.
  u8* reach(Region& region, u64 address, u64 size, int lane, Access access) {
    if (address & (size - 1)) bad_access("misaligned address", address, size);
    if (!region.holds(address, size)) region = grid->region_of(*this, address, size);
    const u64 offset = address - region.start;
    if (region.sectors) region.sectors[access].add(offset);
    return region.bytes + offset + lane * region.lane_stride;
  }

  // Runs the lanes that wait at a barrier, until each has left or waits at the next.
  void advance();

 private:
  void follow(Path path, bool past_collective);
};
