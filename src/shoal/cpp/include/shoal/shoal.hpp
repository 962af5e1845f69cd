// shoal for C++: a c10d process group that calls the shoal package of the program's build-time Python environment.
#pragma once

#include <shoal/detail/process_group.hpp>
#include <shoal/errors.hpp>

namespace shoal {

// Returns the group of all the job's ranks. Every rank must call `init`. With no launcher, the group has one rank.
// `timeout` is how long a call waits for a rank that makes no progress.
inline c10::intrusive_ptr<c10d::ProcessGroup> init(std::chrono::milliseconds timeout = kProcessGroupDefaultTimeout) {
  detail::start_python();
  return detail::call_with_gil(
      [&] { return detail::ProcessGroup::wrap(detail::call_embedded("init_world", timeout)); });
}

// Returns the group of the global `ranks`, or null on any other rank. Every rank must call `new_group`.
inline c10::intrusive_ptr<c10d::ProcessGroup> new_group(
    const std::vector<int>& ranks, std::chrono::milliseconds timeout = kProcessGroupDefaultTimeout) {
  detail::start_python();
  return detail::call_with_gil(
      [&] { return detail::ProcessGroup::wrap(detail::call_embedded("new_group", ranks, timeout)); });
}

}  // namespace shoal
