// Counts what a launch would cost an H100: instructions, DRAM traffic and the longest chain of waits.
#pragma once
#include "ptx_parse.hpp"

struct Cost {
  static constexpr float kDramCycles = 900, kL2Cycles = 250, kSharedCycles = 28, kAluCycles = 5;
  static constexpr u64 kL2Bytes = 24 << 20, kL1Bytes = 128 << 10;  // one of the L2's two halves; what is seldom shared memory
  u64 instructions = 0, l1_cycles = 0, l2_bytes = 0, dram_bytes = 0, cycles = 0;
  u64 blocks_on_card = 1, blocks_on_multiprocessor = 1, block = 0;

  // The cycles until a 32-byte sector arrives. A block shares each cache with all that run beside it.
  float touch(u64 sector, bool write) {
    const auto [found, fresh] = touched_.try_emplace(2 * sector + write);
    const Touch last = found->second;
    const bool own = !fresh && last.block == block;
    const bool in_l1 = !fresh && !write && (l2_bytes - last.l2_bytes) * blocks_on_multiprocessor < kL1Bytes;
    const bool in_l2 = in_l1 || (!fresh && (dram_bytes - last.dram_bytes) * (own ? blocks_on_card : 1) < kL2Bytes);
    found->second = {block, l2_bytes += 32 * !in_l1, dram_bytes += 32 * fresh};
    return in_l1 ? kSharedCycles : in_l2 ? kL2Cycles : kDramCycles;
  }

 private:
  struct Touch { u64 block, l2_bytes, dram_bytes; };
  std::unordered_map<u64, Touch> touched_;
};

// One warp's time. Between branches and stores, an instruction starts as soon as its operands are there.
struct Clock {
  std::vector<float> ready, copies;
  float floor = 0, latest = 0, stored = 0, copied = 0, latency = 0;

  void tick(const Instruction& i) {
    const bool loads = i.name == "ld" || i.name == "cp", stores = i.name == "st" || i.name == "red";
    const bool has_result = !stores && i.name != "cp" && i.name != "prefetch" && i.name != "stmatrix" && i.flow != Flow::barrier;
    float start = std::max(loads && latency ? std::max(floor, stored) : floor, ready[i.guard]);
    for (size_t n = has_result; n < i.operands.size(); ++n) for (int reg : i.operands[n].all()) start = std::max(start, ready[std::max(reg, 0)]);
    if (stores && latency) stored = std::max(stored, start);
    if (!latency) latency = !i.slots ? 0 : loads || i.flow == Flow::collective ? Cost::kSharedCycles : Cost::kAluCycles + i.slots;
    if (has_result && !i.operands.empty()) for (int reg : i.operands[0].all()) ready[std::max(reg, 0)] = reg > 0 ? start + latency : 0;
    if (i.name == "cp") copied = std::max(copied, start + latency);
    if (i.has("commit_group")) copies.push_back(copied);
    latest = std::max(latest + i.slots, start), latency = 0;
    if (i.flow != Flow::next && i.flow != Flow::collective) floor = latest;
  }

  void wait_for_copies(size_t pending) {
    if (copies.size() > pending) floor = latest = std::max(latest, copies[copies.size() - 1 - pending]);
  }
};

// About how many issue slots an instruction takes in machine code.
inline int slots_of(const Instruction& i) {
  const std::string& n = i.name;
  const bool wide = i.has("s64") || i.has("u64") || i.has("b64"), real = i.has("f32") || i.has("f64");
  if (n == "mov" || n == "cvta" || n == "pass" || n == "receive" || i.has("param")) return 0;
  if (n == "cvt") return i.has("rni") || i.has("rzi") || i.has("rmi") || i.has("f64") ? 4 : 1;
  if (n == "div" || n == "rem") return !real ? (wide ? 70 : 20) : i.has("f64") ? 30 : i.has("rn") ? 10 : 4;
  if (n == "sqrt" || n == "rcp" || n == "rsqrt" || n == "ex2" || n == "lg2" || n == "tanh") return i.has("rn") ? 9 : i.has("ftz") ? 2 : 4;
  if (n == "ld" || n == "st" || n == "cp") return 1;
  return wide && (n == "mul" || n == "mad") ? 4 : wide || i.has("f64") ? 2 : 1;
}
