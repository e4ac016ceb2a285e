// All the framework that these tests need. A failed check aborts, so that a sanitizer prints the stack.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#define CHECK(condition)                                                           \
  do {                                                                             \
    if (!(condition)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                                \
    }                                                                              \
  } while (false)

#define TEST(name)                                                                           \
  void name();                                                                               \
  [[maybe_unused]] const auto name##Entry = ::frnccl::test::all().emplace_back(#name, name); \
  void name()

namespace frnccl::test {

inline std::vector<std::pair<const char*, void (*)()>>& all() {
  static std::vector<std::pair<const char*, void (*)()>> tests;
  return tests;
}

inline int runAll() {
  for (const auto& [name, body] : all()) {
    std::fprintf(stderr, "%s\n", name);
    body();
  }
  return all().empty();
}

class TemporaryFolder {
 public:
  TemporaryFolder() : path_(std::filesystem::temp_directory_path() / "frnccl-test-XXXXXX") {
    CHECK(::mkdtemp(path_.data()));
  }
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

}  // namespace frnccl::test
