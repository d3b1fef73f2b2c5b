// PTX text as a stream of words and punctuation.
#pragma once
#include <cctype>

#include "program.hpp"

class Tokens {
 public:
  explicit Tokens(const char* text) {
    for (int line = 0; *text;) {
      const char* start = text;
      if (isspace(*text)) {
        line += *text++ == '\n';
      } else if (!strncmp(text, "//", 2)) {
        text += strcspn(text, "\n");
      } else if (!strncmp(text, "/*", 2)) {
        text = past(text, "*/");
      } else if (*text == '"') {
        text = past(text + 1, "\"");
        tokens_.push_back({{start + 1, text - 1}, line});
      } else {
        while (in_word(*text)) ++text;
        if (text == start) ++text;
        tokens_.push_back({{start, text}, line});
      }
    }
  }

  bool done() const { return next_ >= tokens_.size(); }
  void rewind() { next_ = 0; }
  const std::string& peek(size_t ahead = 0) const { return tokens_.at(next_ + ahead).text; }
  const std::string& take() { return tokens_.at(next_++).text; }

  bool accept(const char* token) {
    if (peek() != token) return false;
    ++next_;
    return true;
  }

  void skip_line() {
    for (const int line = tokens_[next_].line; !done() && tokens_[next_].line == line;) ++next_;
  }

  int64_t integer() { return accept("-") ? -integer() : strtoull(take().c_str(), nullptr, 0); }

  // The bits of a number. A real one has 32 if `single`; 0f and 0d give them in hexadecimal.
  u64 literal(bool single) {
    const bool minus = accept("-");
    const std::string& word = take();
    const char prefix = word.size() > 2 && word[0] == '0' ? tolower(word[1]) : 0;
    if (prefix == 'f') return strtoull(&word[2], nullptr, 16) ^ (u64(minus) << 31);
    if (prefix != 'd' && word.find('.') == std::string::npos) {
      return strtoull(word.c_str(), nullptr, 0) * (minus ? -1 : 1);
    }
    double real =
        prefix == 'd' ? std::bit_cast<double>(strtoull(&word[2], nullptr, 16)) : stod(word);
    if (minus) real = -real;
    return single ? std::bit_cast<u32>(float(real)) : std::bit_cast<u64>(real);
  }

 private:
  struct Token {
    std::string text;
    int line;
  };

  static bool in_word(char letter) {
    return letter && (isalnum(letter) || strchr("_$%.:", letter));
  }

  static const char* past(const char* text, const char* end) {
    const char* found = strstr(text, end);
    if (!found) throw std::runtime_error(std::string("no closing ") + end);
    return found + strlen(end);
  }

  std::vector<Token> tokens_;
  size_t next_ = 0;
};
