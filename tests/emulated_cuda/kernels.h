// One boxed kernel for every op under the CUDA dispatch key. It checks what CUDA would, labels the
// tensors as the CPU's, runs the CPU's kernel, and labels everything as CUDA's again.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace emulated {

inline auto& device_generator = *new at::Generator;

// Reaches the device field, which is protected.
struct Labels : c10::TensorImpl {
  static void set(c10::TensorImpl* tensor, c10::Device device) {
    tensor->*(&Labels::device_opt_) = device;
    tensor->_change_backend_component_keys(device);
  }
};

inline void label(const c10::Storage& storage, c10::Device device) {
  c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (device.is_cuda() && !block_of(storage)) {
    Locked locked(lock);
    data = tracked(std::move(data), storage.nbytes(), device);  // A CPU kernel has just made it.
  }
  data.unsafe_set_device(device);
}

inline void label(const at::Tensor& tensor, c10::Device device) {
  Labels::set(tensor.unsafeGetTensorImpl(), device);
  label(tensor.storage(), device);
}

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) for_each_tensor(item, visit);
}

class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : op_(op), name_(op.schema().name()), stack_(stack) {}

  void run() {
    {
      Locked locked(lock);
      moment_ = enqueue(current_stream);
      const auto& declared = op_.schema().arguments();
      auto given = stack_->end() - declared.size();
      if (name_ == "aten::copy_") check_copy(given[0].toTensor(), given[1].toTensor());
      for (const auto& argument : declared) check(argument, *given++);
    }
    run_on_host();
    finish();
  }

 private:
  void check_copy(const at::Tensor& target, const at::Tensor& source) {
    if (target.is_cuda() == source.is_cuda() || !target.numel()) return;
    const at::Tensor& on_host = target.is_cuda() ? source : target;
    bool is_pinned = block_of(on_host.storage()), non_blocking = stack_->back().toBool();
    if (is_pinned) {
      deliver_to(on_host.unsafeGetTensorImpl());
      touch(on_host.unsafeGetTensorImpl(), moment_, source.is_cuda(), name_);
    }
    // The driver stages a copy from pageable memory, but waits for one into it.
    if (!non_blocking || (source.is_cuda() && !is_pinned))
      sync_cause_ = target.is_cuda() ? "a blocking copy to the GPU" : "a copy to the host";
    else if (source.is_cuda() && target.is_non_overlapping_and_dense())
      arriving_ = target;
  }

  void check(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice()) {
      if (value.toDevice().has_index()) device_ = value.toDevice();
      value = c10::Device(c10::kCPU);
    }
    if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device().is_cuda(), name_, " got a storage of the host's");
      storages_.push_back(value.toStorage());
    }
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      bool is_index = argument.name() == "indices" && name_.find("index") != std::string::npos;
      if (is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool)) sync_cause_ = name_;
      if (tensor.is_cuda()) return check_on_device(argument, tensor);
      TORCH_CHECK(name_ == "aten::copy_" || is_index || !tensor.dim(),
                  "Expected all tensors to be on the same device, but ", name_, " got ",
                  argument.name(), " on the cpu");
      on_host_.insert(tensor.unsafeGetTensorImpl());
    });
  }

  void check_on_device(const c10::Argument& argument, const at::Tensor& tensor) {
    on_device_.push_back(tensor);
    storages_.push_back(tensor.storage());
    device_ = tensor.device();
    const c10::AliasInfo* alias = argument.alias_info();
    bool is_viewed = alias && !alias->isWrite();
    if (is_viewed || op_.hasTag(at::Tag::inplace_view) || name_ == "aten::is_set_to") return;
    TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), name_, " uses freed memory");
    touch(tensor.unsafeGetTensorImpl(), moment_, alias != nullptr, name_);
  }

  void run_on_host() {
    bool is_random = op_.hasTag(at::Tag::nondeterministic_seeded);
    auto restore = c10::make_scope_exit([&] {
      label_arguments(device_);
      if (is_random) swap_generators();
    });
    label_arguments(c10::kCPU);
    if (is_random) swap_generators();
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack_);
  }

  void label_arguments(c10::Device device) {
    for (const auto& tensor : on_device_) label(tensor, device);
    for (const auto& storage : storages_) label(storage, device);
  }

  // The CPU's kernels draw from the CPU's generator, which a GPU's kernels leave alone.
  static void swap_generators() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    at::Tensor state = host.get_state();
    host.set_state(device_generator.get_state());
    device_generator.set_state(state);
  }

  void finish() {
    Locked locked(lock);
    auto results = stack_->end() - op_.schema().returns().size();
    for (; results != stack_->end(); results++)
      for_each_tensor(*results, [&](const at::Tensor& tensor) {
        if (on_host_.count(tensor.unsafeGetTensorImpl())) return;
        label(tensor, device_);
        if (name_.starts_with("aten::empty") && tensor.numel())
          std::memset(tensor.storage().mutable_data(), POISON, tensor.storage().nbytes());
      });
    if (arriving_.defined()) hold_back(arriving_.unsafeGetTensorImpl(), moment_);
    // The host must read a result, or its size. For `index` that depends on the indices.
    if (op_.hasTag(at::Tag::data_dependent_output) ||
        (op_.hasTag(at::Tag::dynamic_output_shape) && name_ != "aten::index"))
      sync_cause_ = name_;
    if (!sync_cause_.empty()) host_waits_for(clock_of(current_stream), sync_cause_);
    // A fault found while freeing memory cannot be raised there, so the next kernel raises it.
    if (!raises_faults) return;
    auto found = std::exchange(faults, {});
    TORCH_CHECK(found.empty(), found.front());
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  torch::jit::Stack* stack_;
  Moment moment_;
  c10::Device device_{c10::kCUDA, current_device};
  std::vector<at::Tensor> on_device_;
  std::vector<c10::Storage> storages_;
  std::set<c10::TensorImpl*> on_host_;
  at::Tensor arriving_;
  std::string sync_cause_;
};

inline void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Launch(op, stack).run();
}

}  // namespace emulated
