// A module of PTX, as instructions whose operands are register numbers.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "../memory.hpp"

constexpr int kLanes = 32;
using Mask = u32;  // one bit for each lane of a warp

// One register. Readers cut a value to their type, so its upper bits may hold anything.
struct alignas(64) Lanes {
  u64 at[kLanes];
};

// What ends a kernel early.
struct Fault : std::runtime_error {
  enum class Kind { address, assertion, unsupported };
  Kind kind;
  Fault(Kind kind, const std::string& why) : std::runtime_error(why), kind(kind) {}
};

// A generic address names its space in the top byte. Global ones are the device's own pointers.
constexpr u64 kShared = 1ull << 56;
constexpr u64 kLocal = 2ull << 56;
constexpr u64 kParameters = 3ull << 56;
constexpr u64 kModule = 4ull << 56;

// The first registers of every program. "_" takes results that nothing reads.
constexpr const char* kSpecialRegisters[] = {
    "%tid.x",    "%tid.y",  "%tid.z",  "%ntid.x",  "%ntid.y",  "%ntid.z",  "%nctaid.x", "%nctaid.y",
    "%nctaid.z", "%laneid", "%warpid", "%ctaid.x", "%ctaid.y", "%ctaid.z", "_"};
constexpr int kBlockIndexRegister = 11;

struct Operand {
  int reg = 0;  // a negative number is the complement of a constant's
  int64_t offset = 0;
  bool negated = false;
  std::vector<int> parts;  // of {a, b} or a|b

  std::vector<int> all() const { return parts.empty() ? std::vector{reg} : parts; }
};

struct Warp;
using Step = std::function<void(Warp&, Mask)>;  // runs an instruction in the given lanes

// Where control goes. A collective instruction needs the warp's other lanes to be there too.
enum class Flow : u8 { next, collective, branch, call, back, exit, barrier };

struct Instruction {
  Step run;
  Flow flow = Flow::next;
  bool guard_negated = false;
  int guard = 0;   // a predicate's register, or 0 for none
  int target = 0;  // of a branch or call
  int link = 0;    // the register with the address that a function returns to
  std::string name;
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;
  std::string label;        // the target's name
  std::string description;  // the text and the source line, for a fault's message

  bool is(const char* word) const;
  bool has(const char* modifier) const;
};

struct Variable {
  u64 address;
  u64 bytes;
};

// A kernel or a function.
struct Routine {
  std::string name;
  int start = 0;
  int link = 0;
  std::vector<Variable> parameters;
  std::vector<Variable> results;
  u32 required_threads = 0;
  u32 most_threads = 1024;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<Lanes> constants;
  std::vector<u8> variables;
  std::map<std::string, Routine> routines;
  int registers = std::size(kSpecialRegisters);
  u64 local_bytes = 0;
  u64 static_shared_bytes = 0;
};

// The size of a type such as "u32" or "bf16x2", or 0 for any other word.
int type_bytes(const std::string& type);

// Reads PTX text. It throws if it cannot, but an unknown instruction faults only when it is run.
Program parse(const char* text);

// Gives an instruction its `run`, and the flow that its name implies.
void decode(Instruction& instruction);
