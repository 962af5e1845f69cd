// Times `allreduce(tensors)->wait()` from C++, alternating between shoal and ProcessGroupGloo.
#include <algorithm>
#include <cstdio>
#include <shoal/shoal.hpp>

using Tensors = std::vector<at::Tensor>;

constexpr int64_t kElementCount = 21840;  // The MNIST net's gradients: 87 KB.
constexpr int kRoundCount = 31;

struct Implementation {
  const char* name;
  int call_count;  // Per batch, chosen so that a batch takes tens of milliseconds.
  std::function<void(Tensors&)> all_reduce;
  std::vector<double> microseconds = {};

  double compute_median() {
    std::ranges::sort(microseconds);
    return microseconds[microseconds.size() / 2];
  }
};

// The wheel lacks Gloo's headers, so Python constructs the backend. The timed calls use the C++ object directly.
c10::intrusive_ptr<c10d::Backend> make_gloo(c10d::ProcessGroup& world) {
  py::gil_scoped_acquire gil;
  const auto dist = py::module_::import("torch.distributed");
  const auto store = dist.attr("PrefixStore")("gloo", world.getStore());
  const auto gloo = dist.attr("ProcessGroupGloo")(store, world.getRank(), world.getSize());
  return gloo.cast<c10::intrusive_ptr<c10d::Backend>>();
}

// Returns the microseconds per call on the slowest rank. The timed calls sum zeros, so that nothing overflows. One more
// call checks the result.
double time_batch(c10d::ProcessGroup& world, const Implementation& implementation) {
  Tensors x{at::zeros(kElementCount)};
  world.barrier()->wait();
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < implementation.call_count; ++call) implementation.all_reduce(x);
  const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;

  x[0].copy_(at::arange(kElementCount));
  implementation.all_reduce(x);
  const auto expected = at::arange(kElementCount, at::kFloat) * world.getSize();
  TORCH_CHECK(x[0].equal(expected), implementation.name, " gave a wrong sum");

  Tensors time{at::full(1, elapsed.count() / implementation.call_count, at::kDouble)};
  world.allreduce(time, {.reduceOp = c10d::ReduceOp::MAX})->wait();
  return time[0].item<double>();
}

int main() {
  const auto world = shoal::init();
  const auto gloo = make_gloo(*world);
  std::vector<Implementation> implementations{
      {"ProcessGroupGloo", 100, [&](Tensors& x) { gloo->allreduce(x)->wait(); }},
      {"shoal", 2000, [&](Tensors& x) { world->allreduce(x)->wait(); }},
      {"shoal, asyncOp = false", 2000, [&](Tensors& x) { world->allreduce(x, {.asyncOp = false})->wait(); }},
  };
  // A warm-up, for JIT compilation and page faults.
  for (const auto& implementation : implementations) time_batch(*world, implementation);
  for (int round = 0; round < kRoundCount; ++round) {
    for (auto& implementation : implementations) {
      implementation.microseconds.push_back(time_batch(*world, implementation));
    }
  }

  if (world->getRank() != 0) return 0;
  std::printf("all-reduce of %ld bytes, %d ranks, median of %d rounds\n", 4 * kElementCount, world->getSize(),
              kRoundCount);
  for (auto& implementation : implementations) {
    const double median = implementation.compute_median();
    const double speedup = implementations.front().compute_median() / median;
    std::printf("%-24s %8.1f us %6.1fx\n", implementation.name, median, speedup);
  }
}
