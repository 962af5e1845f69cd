// The C++ equivalents of shoal's Python exceptions. An invalid argument throws std::invalid_argument instead.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace shoal {

// A group has failed. The first line of `what()` names the faulty rank and the call, and the last gives the fix.
struct Error : std::runtime_error {
  explicit Error(const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), ranks(std::move(ranks)) {}

  std::vector<int> ranks;  // The global ranks that caused the failure.
};

struct RankDied : Error {
  using Error::Error;
};

struct RankStalled : Error {
  using Error::Error;
};

struct CallMismatch : Error {
  using Error::Error;
};

struct Deadlock : Error {
  using Error::Error;
};

}  // namespace shoal
