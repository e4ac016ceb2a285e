#include "base/text.h"

#include <unistd.h>

#include <cstdio>

#include "base/file.h"

namespace frnccl {

void printLine(std::string text) {
  if (!text.ends_with('\n')) {
    text += '\n';
  }
  writeAll(STDERR_FILENO, text);
}

void warn(std::string_view text) {
  printLine(concat("frnccl warning: ", text));
}

void appendJson(std::string& json, std::string_view text) {
  json += '"';
  for (char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < 0x20) {
      char escaped[8];
      std::snprintf(escaped, sizeof escaped, "\\u%04x", static_cast<unsigned>(c));
      json += escaped;
    } else {
      json += c;
    }
  }
  json += '"';
}

}  // namespace frnccl
