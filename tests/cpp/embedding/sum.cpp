#include <csignal>
#include <cstdio>
#include <shoal/shoal.hpp>

// Initialized before `main`, and destroyed after the exit handlers have run.
const auto world = shoal::init();

int main() {
  std::vector<at::Tensor> tensors{at::full(4, world->getRank() + 1.0)};
  world->allreduce(tensors)->wait();
  TORCH_CHECK(std::signal(SIGPIPE, SIG_IGN) == SIG_IGN);
  std::printf("sum: %g\n", tensors[0][0].item<double>());
}
