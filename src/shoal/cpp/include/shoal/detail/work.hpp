// C++ wrappers of a Python `Work`. torch's `PyWorkHolder` forwards too few methods, and does not translate exceptions.
#pragma once

#include <shoal/detail/python.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace shoal::detail {

using Tensors = std::vector<at::Tensor>;

class Work final : public c10d::Work {
 public:
  explicit Work(py::object work) : work_(std::move(work)) {}

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    return timeout > kNoTimeout ? work_.call<bool>("wait", timeout) : work_.call<bool>("wait");
  }

  bool isCompleted() override { return work_.call<bool>("is_completed"); }
  bool isSuccess() const override { return !exception(); }
  int sourceRank() const override { return work_.call<int>("_source_rank"); }
  Tensors result() override { return work_.call<Tensors>("result"); }
  void synchronize() override { work_.call("synchronize"); }

  std::exception_ptr exception() const override {
    try {
      if (work_.call<bool>("is_completed")) work_.call("wait");
      return nullptr;
    } catch (const std::exception&) {
      return std::current_exception();
    }
  }

  // Python's future holds a Python list or error. The returned future holds tensors or a C++ exception.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
    const auto future = call_with_gil([&] { return work_.handle().cast<c10d::Work&>().getFuture(); });
    const auto get_outputs = [self](c10::ivalue::Future&) { return c10::IValue(self->result()); };
    return future->then(get_outputs, c10::ListType::ofTensors());
  }

 private:
  Object work_;
};

// The result of a call with `asyncOp = false`, for which Python returns None.
class CompletedWork final : public c10d::Work {
 public:
  CompletedWork() { finish(); }

  Tensors result() override { return {}; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(result());
    return future;
  }
};

}  // namespace shoal::detail
