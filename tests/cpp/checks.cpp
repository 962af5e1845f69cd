// Runs the scenarios that its arguments name, on every rank. They share one program because compiling is slow.
#include <shoal/shoal.hpp>

#include <csignal>
#include <future>
#include <iostream>
#include <thread>

// The checks use the method names that every supported torch has, some of which newer versions deprecate.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

using namespace std::chrono_literals;
using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

namespace {

// Static, so that they are destroyed after the exit handlers have run.
c10::intrusive_ptr<c10d::ProcessGroup> world;
c10::intrusive_ptr<c10d::Work> static_work;
at::Tensor static_tensor;
int own_rank, size, last_rank;

// Returns the block that `rank` contributes for `peer`.
at::Tensor make_block(int rank, int peer = 0, int length = 3) {
  return at::arange(length, at::kFloat) + 100 * rank + 10 * peer;
}

at::Tensor make_zeros(int = 0) { return at::zeros(3); }

Tensors make_per_rank(const std::function<at::Tensor(int)>& make) {
  Tensors tensors;
  for (int rank = 0; rank < size; ++rank) tensors.push_back(make(rank));
  return tensors;
}

at::Tensor gather_blocks(int peer = 0) {
  return at::cat(make_per_rank([&](int rank) { return make_block(rank, peer); }));
}
at::Tensor sum_blocks(int peer = 0) { return gather_blocks(peer).view({size, -1}).sum(0); }
Tensors make_send_blocks() { return make_per_rank([](int peer) { return make_block(own_rank, peer); }); }

#define EXPECT_EQUAL(actual, expected) \
  TORCH_CHECK(at::equal(actual, expected), "line ", __LINE__, ": ", actual, expected)

template <typename Exception>
Exception expect_throw(const std::function<void()>& call) {
  try {
    call();
  } catch (const Exception& error) {
    return error;
  }
  throw std::logic_error("no exception was thrown");
}

void check_reductions() {
  Tensors x{make_block(own_rank)};
  world->allreduce(x)->wait();
  EXPECT_EQUAL(x[0], sum_blocks());

  x = {make_block(own_rank)};
  TORCH_CHECK(world->allreduce(x, {.reduceOp = c10d::ReduceOp::MAX, .asyncOp = false})->isCompleted());
  EXPECT_EQUAL(x[0], make_block(last_rank));

  x = {make_block(own_rank), make_block(own_rank, 1)};
  world->allreduce_coalesced(x)->wait();
  EXPECT_EQUAL(x[1], sum_blocks(1));

  x = {make_block(own_rank)};
  world->reduce(x, {.rootRank = last_rank})->wait();
  EXPECT_EQUAL(x[0], own_rank == last_rank ? sum_blocks() : make_block(own_rank));

  TensorLists blocks{make_send_blocks()};
  world->reduce_scatter(x, blocks)->wait();
  EXPECT_EQUAL(x[0], sum_blocks(own_rank));

  Tensors concatenated{at::cat(make_send_blocks())};
  world->_reduce_scatter_base(x[0].zero_(), concatenated[0])->wait();
  EXPECT_EQUAL(x[0], sum_blocks(own_rank));

  x = {make_zeros()};
  world->reduce_scatter_tensor_coalesced(x, concatenated)->wait();
  EXPECT_EQUAL(x[0], sum_blocks(own_rank));
}

void check_data_movement() {
  Tensors x{make_block(own_rank)}, local_input{make_block(own_rank)};
  world->broadcast(x, {.rootRank = last_rank})->wait();
  EXPECT_EQUAL(x[0], make_block(last_rank));

  TensorLists lists{make_per_rank(make_zeros)};
  world->allgather(lists, local_input)->wait();
  EXPECT_EQUAL(at::cat(lists[0]), gather_blocks());

  lists.clear();
  for (int rank = 0; rank < size; ++rank) lists.push_back({make_zeros()});
  world->allgather_coalesced(lists, local_input)->wait();
  EXPECT_EQUAL(lists[last_rank][0], make_block(last_rank));

  Tensors concatenated{at::zeros(3 * size)};
  world->_allgather_base(concatenated[0], local_input[0])->wait();
  EXPECT_EQUAL(concatenated[0], gather_blocks());

  concatenated[0].zero_();
  world->allgather_into_tensor_coalesced(concatenated, local_input)->wait();
  EXPECT_EQUAL(concatenated[0], gather_blocks());

  lists = own_rank == last_rank ? TensorLists{make_per_rank(make_zeros)} : TensorLists{};
  world->gather(lists, local_input, {.rootRank = last_rank})->wait();
  if (own_rank == last_rank) EXPECT_EQUAL(at::cat(lists[0]), gather_blocks());

  lists = own_rank == last_rank ? TensorLists{make_send_blocks()} : TensorLists{};
  world->scatter(x, lists, {.rootRank = last_rank})->wait();
  EXPECT_EQUAL(x[0], make_block(last_rank, own_rank));

  Tensors out = make_per_rank(make_zeros), in = make_send_blocks();
  world->alltoall(out, in)->wait();
  EXPECT_EQUAL(at::cat(out), gather_blocks(own_rank));

  std::vector<int64_t> out_splits(size, own_rank + 1), in_splits;
  for (int peer = 0; peer < size; ++peer) in_splits.push_back(peer + 1);
  auto received = at::zeros(size * (own_rank + 1));
  auto sent = at::cat(make_per_rank([](int peer) { return make_block(own_rank, peer, peer + 1); }));
  world->alltoall_base(received, sent, out_splits, in_splits)->wait();
  EXPECT_EQUAL(received, at::cat(make_per_rank([](int rank) { return make_block(rank, own_rank, own_rank + 1); })));

  world->barrier()->wait();
  world->monitoredBarrier({});
}

void check_messages() {
  const int next = (own_rank + 1) % size, previous = (own_rank + last_rank) % size;
  Tensors local_input{make_block(own_rank)}, x{make_zeros()}, y{make_zeros()};
  world->startCoalescing(at::kCPU);
  world->send(local_input, next, 1);
  world->send(local_input, next, 2);
  world->recv(x, previous, 2);
  const auto wildcard_receive = world->recvAnysource(y, 1);
  world->endCoalescing(at::kCPU)->wait();
  EXPECT_EQUAL(x[0], make_block(previous));
  EXPECT_EQUAL(y[0], make_block(previous));
  TORCH_CHECK(wildcard_receive->sourceRank() == previous);
}

void check_work_handles() {
  Tensors x{make_block(own_rank)};
  auto work = world->allreduce(x);
  while (!work->isCompleted()) std::this_thread::yield();
  TORCH_CHECK(work->isSuccess());
  EXPECT_EQUAL(work->result()[0], sum_blocks());

  x = {make_block(own_rank)};
  std::thread([work = world->allreduce(x)]() mutable {
    work->wait(100s);
    work.reset();
  }).join();
  EXPECT_EQUAL(x[0], sum_blocks());

  Tensors dropped{make_block(own_rank)};
  world->allreduce(dropped);
  dropped.clear();
  world->barrier()->wait();
}

// Rank 0 waits outside shoal for a call that its peers start later, so only the progress thread can complete it.
void check_background_progress() {
  Tensors x{make_block(own_rank)}, start_signal{make_zeros()};
  if (own_rank != 0) world->recv(start_signal, 0, 0)->wait();
  const auto future = world->allreduce(x)->getFuture();
  std::promise<void> done;
  future->addCallback([&](c10::ivalue::Future&) { done.set_value(); });
  for (int peer = 1; own_rank == 0 && peer < size; ++peer) world->send(start_signal, peer, 0)->wait();
  done.get_future().wait();
  EXPECT_EQUAL(future->value().toTensorVector()[0], sum_blocks());
}

void check_subgroups() {
  const auto subgroup = shoal::new_group({0, last_rank});
  TORCH_CHECK(bool(subgroup) == (own_rank == 0 || own_rank == last_rank));
  if (!subgroup) return;
  Tensors x{make_block(own_rank)};
  subgroup->allreduce(x)->wait();
  EXPECT_EQUAL(x[0], make_block(0) + make_block(last_rank));
  subgroup->shutdown();
}

void check_invalid_argument() {
  Tensors x{make_block(own_rank)};
  std::cout << expect_throw<std::invalid_argument>([&] { world->broadcast(x, {.rootRank = 99}); }).what() << std::endl;
  world->barrier()->wait();
}

void check_mismatch() {
  Tensors x{at::zeros(own_rank == last_rank ? 5 : 3)};
  const auto work = world->allreduce(x);
  const auto error = expect_throw<shoal::CallMismatch>([&] { work->wait(); });
  TORCH_CHECK(error.ranks == std::vector{last_rank} && !work->isSuccess());
  expect_throw<shoal::CallMismatch>([&] { std::rethrow_exception(work->exception()); });
  expect_throw<shoal::CallMismatch>([&] { work->getFuture()->waitAndThrow(); });
  std::cout << error.what() << std::endl;
}

void check_restart() {
  world->shutdown();
  world->shutdown();
  world = shoal::init();
  world->barrier()->wait();
}

void check_rank_death() {
  if (own_rank == last_rank) std::_Exit(0);
  const auto error = expect_throw<shoal::RankDied>([] { world->barrier()->wait(); });
  TORCH_CHECK(error.ranks == std::vector{last_rank});
}

void check_sigint_action() { TORCH_CHECK(std::signal(SIGINT, SIG_DFL) == SIG_DFL); }

void leave_call_pending() {
  Tensors x{static_tensor = make_block(own_rank)};
  static_work = world->allreduce(x);
  if (own_rank == last_rank) static_work->wait();
}

}  // namespace

#define SCENARIO(name) {#name, name}

int main(int argc, char** argv) {
  const std::map<std::string, void (*)()> scenarios{
      SCENARIO(check_reductions), SCENARIO(check_data_movement), SCENARIO(check_messages),
      SCENARIO(check_work_handles), SCENARIO(check_background_progress), SCENARIO(check_subgroups),
      SCENARIO(check_invalid_argument), SCENARIO(check_mismatch), SCENARIO(check_restart),
      SCENARIO(check_rank_death), SCENARIO(leave_call_pending), SCENARIO(check_sigint_action)};
  std::signal(SIGINT, SIG_DFL);  // A shell ignores it in its background jobs.
  world = shoal::init(100s);
  own_rank = world->getRank(), size = world->getSize(), last_rank = size - 1;
  TORCH_CHECK(world->getBackendName() == "shoal");
  for (int i = 1; i < argc; ++i) {
    scenarios.at(argv[i])();
    std::cout << c10::str("passed ", argv[i], " on ", own_rank, " of ", size, "\n") << std::flush;
  }
}
