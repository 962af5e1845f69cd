// Trains a small convolutional network on MNIST across processes.
//
//     shoal run -n 2 build/mnist DIR [EPOCHS]
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <charconv>
#include <cstdio>
#include <shoal/shoal.hpp>

#include "idx.hpp"

constexpr int64_t kGlobalBatchSize = 64, kTestBatchSize = 500;

struct Net : torch::nn::Module {
  torch::nn::Conv2d first = register_module("first", torch::nn::Conv2d(1, 10, 5));
  torch::nn::Conv2d second = register_module("second", torch::nn::Conv2d(10, 20, 5));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(320, 50));
  torch::nn::Linear scores = register_module("scores", torch::nn::Linear(50, idx::kClassCount));

  at::Tensor forward(at::Tensor x) {
    x = at::max_pool2d(first(x), 2).relu();
    x = at::max_pool2d(second(x), 2).relu();
    return scores(hidden(x.flatten(1)).relu());
  }
};

at::Tensor get_local_indices(c10d::ProcessGroup& world, const at::Tensor& indices) {
  return indices.slice(0, world.getRank(), std::nullopt, world.getSize());
}

// Replaces each tensor with its sum over the ranks.
void sum_over_ranks(c10d::ProcessGroup& world, std::vector<at::Tensor> tensors) {
  world.allreduce_coalesced(tensors)->wait();
}

// Returns the mean loss.
double train_epoch(c10d::ProcessGroup& world, Net& net, torch::optim::SGD& optimizer, const idx::Samples& data) {
  const int64_t sample_count = data.labels.size(0);
  const auto loss_sum = at::zeros({});
  for (const auto& batch : at::randperm(sample_count, at::kLong).split(kGlobalBatchSize)) {
    const auto local_batch = get_local_indices(world, batch);
    const auto scores = net.forward(data.images.index_select(0, local_batch));
    const auto loss = at::cross_entropy_loss(scores, data.labels.index_select(0, local_batch), {}, at::Reduction::Sum);
    loss_sum.add_(loss.detach());
    optimizer.zero_grad();
    (loss / batch.size(0)).backward();  // With this scale, uneven local batches sum to the global mean.

    std::vector<at::Tensor> gradients;
    for (const auto& parameter : net.parameters()) gradients.push_back(parameter.grad());
    sum_over_ranks(world, gradients);
    optimizer.step();
  }
  sum_over_ranks(world, {loss_sum});
  return loss_sum.item<double>() / sample_count;
}

double compute_accuracy(c10d::ProcessGroup& world, Net& net, const idx::Samples& data) {
  const torch::NoGradGuard no_grad;
  const int64_t sample_count = data.labels.size(0);
  const auto correct_count = at::zeros({}, at::kLong);
  for (const auto& batch : get_local_indices(world, at::arange(sample_count)).split(kTestBatchSize)) {
    const auto predictions = net.forward(data.images.index_select(0, batch)).argmax(1);
    correct_count.add_(predictions.eq(data.labels.index_select(0, batch)).sum());
  }
  sum_over_ranks(world, {correct_count});
  return correct_count.item<double>() / sample_count;
}

void run_training(const std::filesystem::path& directory, unsigned epoch_count) {
  const auto train_set = idx::load_samples(directory, "train"), test_set = idx::load_samples(directory, "t10k");
  const auto world = shoal::init();
  const bool is_root = world->getRank() == 0;
  if (is_root) std::printf("ranks: %d\n", world->getSize());

  torch::manual_seed(0);  // Every rank starts from the same weights, and draws the same batches.
  Net net;
  torch::optim::SGD optimizer(net.parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
  for (unsigned epoch = 1; epoch <= epoch_count; ++epoch) {
    const double loss = train_epoch(*world, net, optimizer, train_set);
    if (is_root) std::printf("epoch %u/%u: loss %.4f\n", epoch, epoch_count, loss);
    std::fflush(stdout);
  }
  const double accuracy = compute_accuracy(*world, net, test_set);
  if (is_root) std::printf("test accuracy: %.3f\n", accuracy);
  world->shutdown();
}

int main(int argc, char** argv) {
  const std::string_view epochs_text = argc == 3 ? argv[2] : "1";
  unsigned epoch_count = 0;
  const auto parsed = std::from_chars(epochs_text.data(), epochs_text.data() + epochs_text.size(), epoch_count);
  if (argc < 2 || argc > 3 || argv[1][0] == '-' || parsed.ec != std::errc() || *parsed.ptr) {
    std::fprintf(stderr, "usage: %s DIR [EPOCHS]\nDIR holds MNIST's four IDX files, gzipped or not.\n", argv[0]);
    return 2;
  }
  try {
    run_training(argv[1], epoch_count);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
