// Hashes that are equal on every rank and in every build. None is cryptographic.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace frnccl {

constexpr uint64_t hashCombine(uint64_t seed, uint64_t value) {
  uint64_t x = (seed ^ value) * 0x9E3779B97F4A7C15 + 0x632BE59BD9B4E019;
  x = (x ^ (x >> 32)) * 0xBF58476D1CE4E5B9;
  return x ^ (x >> 29);
}

// Half the latency of hashCombine, for the keys of caches on the caller's path.
constexpr uint64_t hashStep(uint64_t seed, uint64_t value) {
  return std::rotl((seed ^ value) * 0x9E3779B97F4A7C15, 29);
}

constexpr uint64_t hashText(std::string_view text, uint64_t seed = 0) {
  for (char c : text) {
    seed = (seed ^ static_cast<unsigned char>(c)) * 0x100000001B3;
  }
  return hashCombine(seed, text.size());
}

}  // namespace frnccl
