// A C++ wrapper of shoal's Python process group. torch's `PyProcessGroup` forwards only some of the collectives.
#pragma once

#include <torch/version.h>

#include <shoal/detail/work.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace shoal::detail {

class ProcessGroup final : public c10d::ProcessGroup {
  using WorkPointer = c10::intrusive_ptr<c10d::Work>;
  using TensorLists = std::vector<Tensors>;
  using Splits = std::vector<int64_t>;

 public:
  // Returns null if `group` is None. `wrap` and the constructor require the GIL.
  static c10::intrusive_ptr<c10d::ProcessGroup> wrap(py::object group) {
    if (group.is_none()) return {};
    return c10::make_intrusive<ProcessGroup>(std::move(group));
  }

  explicit ProcessGroup(py::object group)
      : c10d::ProcessGroup(group.attr("get_group_store")().cast<c10::intrusive_ptr<c10d::Store>>(),
                           group.attr("rank")().cast<int>(), group.attr("size")().cast<int>()),
        name_(group.attr("group_name").cast<std::string>()),
        group_(std::move(group)) {}

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start_call("allreduce", tensors, options);
  }
  WorkPointer allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return start_call("allreduce_coalesced", tensors, options);
  }
  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return start_call("reduce", tensors, options);
  }
  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start_call("broadcast", tensors, options);
  }
  WorkPointer allgather(TensorLists& out, Tensors& in, const c10d::AllgatherOptions& options) override {
    return start_call("allgather", out, in, options);
  }
  WorkPointer allgather_coalesced(TensorLists& out, Tensors& in, const c10d::AllgatherOptions& options) override {
    return start_call("allgather_coalesced", out, in, options);
  }
  WorkPointer gather(TensorLists& out, Tensors& in, const c10d::GatherOptions& options) override {
    return start_call("gather", out, in, options);
  }
  WorkPointer scatter(Tensors& out, TensorLists& in, const c10d::ScatterOptions& options) override {
    return start_call("scatter", out, in, options);
  }
  WorkPointer reduce_scatter(Tensors& out, TensorLists& in, const c10d::ReduceScatterOptions& options) override {
    return start_call("reduce_scatter", out, in, options);
  }
  WorkPointer alltoall(Tensors& out, Tensors& in, const c10d::AllToAllOptions& options) override {
    return start_call("alltoall", out, in, options);
  }
  WorkPointer barrier(const c10d::BarrierOptions& options) override { return start_call("barrier", options); }

// torch 2.13 renamed these five methods, and forwards the old names to the new ones.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
#define SHOAL_RENAMED(old_name, new_name) old_name
#else
#define SHOAL_RENAMED(old_name, new_name) new_name
#endif
  WorkPointer SHOAL_RENAMED(_allgather_base, all_gather_single)(
      at::Tensor& out, at::Tensor& in, const c10d::AllgatherOptions& options) override {
    return start_call("all_gather_single", out, in, options);
  }
  WorkPointer SHOAL_RENAMED(allgather_into_tensor_coalesced, all_gather_single_coalesced)(
      Tensors& out, Tensors& in, const c10d::AllgatherOptions& options) override {
    return start_call("all_gather_single_coalesced", out, in, options);
  }
  WorkPointer SHOAL_RENAMED(_reduce_scatter_base, reduce_scatter_single)(
      at::Tensor& out, at::Tensor& in, const c10d::ReduceScatterOptions& options) override {
    return start_call("reduce_scatter_single", out, in, options);
  }
  WorkPointer SHOAL_RENAMED(reduce_scatter_tensor_coalesced, reduce_scatter_single_coalesced)(
      Tensors& out, Tensors& in, const c10d::ReduceScatterOptions& options) override {
    return start_call("reduce_scatter_single_coalesced", out, in, options);
  }
  WorkPointer SHOAL_RENAMED(alltoall_base, all_to_all_single)(
      at::Tensor& out, at::Tensor& in, Splits& out_splits, Splits& in_splits,
      const c10d::AllToAllOptions& options) override {
    return start_call("all_to_all_single", out, in, out_splits, in_splits, options);
  }
#undef SHOAL_RENAMED

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  WorkPointer gather_single(at::Tensor& out, at::Tensor& in, const c10d::GatherOptions& options) override {
    return start_call("gather_single", out, in, options);
  }
#endif

  WorkPointer send(Tensors& tensors, int to, int tag) override { return start_call("send", tensors, to, tag); }
  WorkPointer recv(Tensors& tensors, int source, int tag) override { return start_call("recv", tensors, source, tag); }
  WorkPointer recvAnysource(Tensors& tensors, int tag) override { return start_call("recv_anysource", tensors, tag); }

  void startCoalescing(c10::DeviceType device) override { group_.call("_start_coalescing", at::Device(device)); }
  WorkPointer endCoalescing(c10::DeviceType device) override {
    return start_call("_end_coalescing", at::Device(device));
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override {
    group_.call("monitored_barrier", options.timeout, wait_all_ranks);
  }

  const std::string getBackendName() const override { return group_.call<std::string>("name"); }
  const std::string& getGroupName() const override { return name_; }
  void setTimeout(std::chrono::milliseconds timeout) override { group_.call("set_timeout", timeout); }

  void shutdown() override {
    call_with_gil([&] { call_embedded("destroy_group", group_.handle()); });
  }
  void abort() override {
    group_.call("abort");
    shutdown();
  }

 private:
  template <typename... Arguments>
  WorkPointer start_call(const char* method, const Arguments&... arguments) {
    return call_with_gil([&]() -> WorkPointer {
      py::object work = group_.handle().attr(method)(arguments...);
      if (work.is_none()) return c10::make_intrusive<CompletedWork>();
      return c10::make_intrusive<Work>(std::move(work));
    });
  }

  std::string name_;
  Object group_;
};

}  // namespace shoal::detail
