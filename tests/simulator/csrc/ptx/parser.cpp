// Reads PTX text into a `Program`.
#include "tokens.hpp"

bool Instruction::is(const char* word) const { return name == word; }

bool Instruction::has(const char* modifier) const {
  return std::find(modifiers.begin(), modifiers.end(), modifier) != modifiers.end();
}

int type_bytes(const std::string& type) {
  const size_t digit = type.find_first_of("123456789");
  if (digit > 2 || !strchr("busf", type[0])) return 0;
  return atoi(type.c_str() + digit) / 8 * (type.ends_with("x2") ? 2 : 1);
}

namespace {

class Parser {
 public:
  explicit Parser(const char* text) : tokens_(text), scopes_(1) {
    int number = 0;
    for (const char* name : kSpecialRegisters) scopes_[0].registers[name] = number++;
  }

  Program read() {
    read_file_names();
    while (!tokens_.done()) top_level();
    for (Instruction& each : program_.code) {
      if (each.is("call") || each.is("pass") || each.is("receive")) link(each);
      if (each.flow == Flow::next) decode(each);
    }
    return std::move(program_);
  }

 private:
  struct Scope {
    std::unordered_map<std::string, int> registers;
    std::unordered_map<std::string, Variable> variables;
  };

  // They come after the code that refers to them.
  void read_file_names() {
    while (!tokens_.done()) {
      if (!tokens_.accept(".file")) {
        tokens_.take();
        continue;
      }
      const std::string& path = tokens_.peek(1);
      files_[tokens_.peek()] = path.substr(path.rfind('/') + 1);
    }
    tokens_.rewind();
  }

  void top_level() {
    const std::string& word = tokens_.peek();
    if (word == ".visible" || word == ".weak" || word == ".extern" || word == ";") {
      tokens_.take();
    } else if (word == ".entry" || word == ".func") {
      routine();
    } else if (word == ".global" || word == ".const" || word == ".shared") {
      variable(false);
    } else if (word == ".section") {
      while (tokens_.take() != "}") continue;
    } else {
      tokens_.skip_line();
    }
  }

  // One declaration in memory. A kernel's parameters go to the launch's buffer.
  Variable variable(bool of_kernel) {
    const std::string space = tokens_.take();
    u64 width = 1, count = 1, alignment = 1;
    for (bool describes_pointee = false; tokens_.peek()[0] == '.';) {
      const std::string word = tokens_.take().substr(1);
      if (word == "ptr") {
        describes_pointee = true;
      } else if (word == "align") {
        const u64 given = tokens_.integer();
        if (!describes_pointee) alignment = given;
      } else if (word[0] == 'v') {
        count = word[1] - '0';
      } else if (type_bytes(word)) {
        width = type_bytes(word);
      }
    }
    alignment = std::max(alignment, width);
    Variable& made = scopes_.back().variables[tokens_.take()];
    while (tokens_.accept("[")) {
      count *= tokens_.peek() == "]" ? 0 : tokens_.integer();
      tokens_.take();
    }
    auto place = [&](u64& used, u64 base) {
      const u64 start = (used + alignment - 1) / alignment * alignment;
      used = start + width * count;
      return made = {base + start, width * count};
    };
    if (space == ".shared") return place(program_.static_shared_bytes, 0);
    if (of_kernel) return place(parameter_bytes_, kParameters);
    if (space == ".param" || space == ".local") return place(program_.local_bytes, kLocal);
    u64 used = program_.variables.size();
    place(used, kModule);
    program_.variables.resize(used);
    if (tokens_.accept("=")) initial_values(made.address - kModule, width);
    return made;
  }

  void initial_values(u64 offset, u64 width) {
    tokens_.accept("{");
    for (; tokens_.peek() != ";" && !tokens_.accept("}"); offset += width) {
      const u64 value = tokens_.literal(width == 4);
      memcpy(&program_.variables.at(offset), &value, width);
      tokens_.accept(",");
    }
  }

  // A list in parentheses, if one comes next.
  template <class Read> std::vector<Variable> variable_list(Read read) {
    std::vector<Variable> list;
    if (!tokens_.accept("(")) return list;
    for (; !tokens_.accept(")"); tokens_.accept(",")) list.push_back(read());
    return list;
  }

  void routine() {
    const bool is_kernel = tokens_.take() == ".entry";
    auto declaration = [&] { return variable(is_kernel); };
    scopes_.emplace_back();
    parameter_bytes_ = 0;
    Routine made;
    made.results = variable_list(declaration);
    made.name = tokens_.take();
    made.parameters = variable_list(declaration);
    while (tokens_.peek() != "{" && tokens_.peek() != ";") {
      const std::string& word = tokens_.take();
      if (word != ".reqntid" && word != ".maxntid") continue;
      u32 threads = tokens_.integer();
      while (tokens_.accept(",")) threads *= tokens_.integer();
      (word == ".reqntid" ? made.required_threads : made.most_threads) = threads;
    }
    if (tokens_.accept("{")) {
      made.start = program_.code.size();
      made.link = link_ = is_kernel ? 0 : program_.registers++;
      body(made.start);
      program_.routines[made.name] = made;
    }
    scopes_.pop_back();
  }

  void body(size_t start) {
    labels_.clear();
    block();
    program_.code.push_back({.flow = link_ ? Flow::back : Flow::exit, .link = link_});
    for (size_t place = start; place < program_.code.size(); ++place) {
      Instruction& each = program_.code[place];
      if (each.flow == Flow::branch) each.target = labels_.at(each.label);
    }
  }

  void block() {
    scopes_.emplace_back();
    while (!tokens_.accept("}")) {
      const std::string& word = tokens_.peek();
      if (tokens_.accept(";")) continue;
      if (tokens_.accept("{")) {
        block();
      } else if (word == ".reg") {
        registers();
      } else if (word == ".local" || word == ".shared" || word == ".param") {
        variable(false);
      } else if (word == ".loc") {
        source_line_ = files_[tokens_.peek(1)] + ":" + tokens_.peek(2);
        tokens_.skip_line();
      } else if (word == ".pragma") {
        tokens_.skip_line();
      } else if (word.ends_with(":")) {
        labels_[tokens_.take().substr(0, word.size() - 1)] = program_.code.size();
      } else {
        instruction();
      }
    }
    scopes_.pop_back();
  }

  void registers() {
    while (tokens_.peek()[0] == '.') tokens_.take();
    do {
      const std::string& name = tokens_.take();
      if (tokens_.accept("<")) {  // numbered ones are made as they are used
        while (tokens_.take() != ">") continue;
      } else {
        scopes_.back().registers[name] = program_.registers++;
      }
    } while (tokens_.accept(","));
  }

  template <class Table>
  const typename Table::mapped_type* look_up(Table Scope::* table, const std::string& name) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      const auto found = ((*scope).*table).find(name);
      if (found != ((*scope).*table).end()) return &found->second;
    }
    return nullptr;
  }

  int constant(u64 value) {
    const auto [found, fresh] = constants_.try_emplace(value, ~int(program_.constants.size()));
    if (fresh) std::fill_n(program_.constants.emplace_back().at, kLanes, value);
    return found->second;
  }

  // The register that holds a name or a number.
  int value(bool single) {
    if (tokens_.peek() == "-" || isdigit(tokens_.peek()[0]))
      return constant(tokens_.literal(single));
    const std::string& name = tokens_.take();
    if (const int* known = look_up(&Scope::registers, name)) return *known;
    if (const Variable* known = look_up(&Scope::variables, name)) return constant(known->address);
    if (name == "WARP_SZ") return constant(kLanes);
    if (!isdigit(name.back())) throw std::runtime_error("unknown name " + name);
    return scopes_[1].registers[name] = program_.registers++;  // the routine's own scope
  }

  Operand operand(bool single) {
    Operand made;
    if (tokens_.accept("{")) {
      for (; !tokens_.accept("}"); tokens_.accept(",")) made.parts.push_back(value(single));
      made.reg = made.parts.at(0);
      return made;
    }
    const bool is_address = tokens_.accept("[");
    made.negated = tokens_.accept("!");
    made.reg = value(single);
    if (tokens_.accept("|")) made.parts = {made.reg, value(single)};
    if (tokens_.accept("+") || tokens_.peek() == "-") made.offset = tokens_.integer();
    if (is_address) tokens_.take();
    return made;
  }

  void instruction() {
    Instruction made;
    for (size_t ahead = 0; tokens_.peek(ahead) != ";"; ++ahead) {
      made.description += tokens_.peek(ahead) + " ";
    }
    made.description += "from " + source_line_;
    if (tokens_.accept("@")) {
      made.guard_negated = tokens_.accept("!");
      made.guard = value(false);
    }
    made.name = tokens_.take();
    while (tokens_.peek()[0] == '.') made.name += tokens_.take();
    for (size_t dot; (dot = made.name.rfind('.')) != std::string::npos; made.name.resize(dot)) {
      made.modifiers.insert(made.modifiers.begin(), made.name.substr(dot + 1));
    }
    if (made.is("call")) return call(made);
    if (made.is("bra")) {
      made.flow = Flow::branch;
      made.label = tokens_.take();
    } else if (made.is("ret") || made.is("exit")) {
      made.flow = made.is("ret") && link_ ? Flow::back : Flow::exit;
      made.link = link_;
    }
    for (; !tokens_.accept(";"); tokens_.accept(","))
      made.operands.push_back(operand(made.has("f32")));
    program_.code.push_back(std::move(made));
  }

  // Functions do not recurse, so each parameter has one place in local memory. A call becomes a
  // "pass" that copies each argument there, the jump, and a "receive" for each result.
  void call(Instruction made) {
    auto reference = [&] {
      const Variable* known = look_up(&Scope::variables, tokens_.take());
      if (!known) throw std::runtime_error("a call's argument is no parameter");
      return *known;
    };
    const auto results = variable_list(reference);
    tokens_.accept(",");
    made.label = tokens_.take();
    tokens_.accept(",");
    const auto arguments = variable_list(reference);
    tokens_.take();
    auto add_copies = [&](const std::vector<Variable>& variables, const char* name) {
      for (size_t index = 0; index < variables.size(); ++index) {
        Instruction& copy = program_.code.emplace_back(made);
        copy.name = name;
        copy.target = index;
        copy.operands = {{.offset = int64_t(variables[index].address - kLocal)},
                         {.offset = int64_t(variables[index].bytes)}};
      }
    };
    // If the callee is an assertion, this is its message.
    if (!arguments.empty()) made.operands = {{.offset = int64_t(arguments[0].address)}};
    add_copies(arguments, "pass");
    program_.code.push_back(made);
    add_copies(results, "receive");
  }

  // The functions outside a module are printf, which is dropped, and a failed assertion's.
  void link(Instruction& each) {
    const auto found = program_.routines.find(each.label);
    if (found == program_.routines.end()) {
      each.name = each.is("call") && each.label != "vprintf" ? "trap" : "fence";
      return;
    }
    const Routine& callee = found->second;
    if (each.is("call")) {
      each.flow = Flow::call;
      each.target = callee.start;
      each.link = callee.link;
    } else {
      const Variable& theirs =
          (each.is("pass") ? callee.parameters : callee.results).at(each.target);
      each.operands.push_back({.offset = int64_t(theirs.address - kLocal)});
    }
  }

  Tokens tokens_;
  Program program_;
  std::vector<Scope> scopes_;
  std::unordered_map<std::string, int> labels_;
  std::unordered_map<u64, int> constants_;
  std::map<std::string, std::string> files_;
  std::string source_line_;
  u64 parameter_bytes_ = 0;
  int link_ = 0;  // of the routine being read; 0 in a kernel
};

}  // namespace

Program parse(const char* text) { return Parser(text).read(); }
