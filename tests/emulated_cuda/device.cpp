// Registers the emulated device with torch, and exports the functions that `native.py` calls.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "kernels.h"

using namespace emulated;

namespace {

c10::DeviceIndex device_count = 0;

// How autograd and the dispatcher switch devices and order streams.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::UNSAFE, device, current_stream);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_stream, stream.id()));
  }
  void synchronizeStream(const Stream& stream) const override {
    Locked locked(lock);
    host_waits_for(clock_of(stream.id()), "synchronize");
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Locked locked(lock);
    host_waits_for_all();
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    Locked locked(lock);
    if (auto* block = data.cast_context<Block>(&release)) block->recorded.insert(stream.id());
  }

  // An event is the clock of the stream that it was recorded on.
  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    Locked locked(lock);
    delete static_cast<Clock*>(std::exchange(*event, new Clock(clock_of(stream.id()))));
  }
  void block(void* event, const Stream& stream) const override {
    Locked locked(lock);
    if (event) learn(clock_of(stream.id()), *static_cast<Clock*>(event));
  }
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return index == emulated::current_device; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return emulated::current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    Locked locked(lock);
    return std::any_of(pinned_blocks.begin(), pinned_blocks.end(), [&](const Block* block) {
      return block->bytes.get() == data;
    });
  }
};

// These have one kernel for all devices, which would call cuDNN or CUDA's own code.
const std::set<std::string> RUN_WHOLE = {"aten::copy_", "aten::convolution",
                                         "aten::convolution_backward", "aten::_grouped_mm"};

void register_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (!op || !op->hasSchema() || !name.name.starts_with("aten::")) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || RUN_WHOLE.count(name.name))
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&launch>());
  }
}

const char* take_lines(std::vector<std::string>& lines) {
  Locked locked(lock);
  static std::string text;
  text.clear();
  for (const auto& line : std::exchange(lines, {})) text += line + "\n";
  return text.c_str();
}

}  // namespace

extern "C" {

void install(long devices, c10::GeneratorImpl* generator) {
  device_count = devices;
  device_generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
  // Importing torch has already made its one hooks object, so ours takes that object's place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  register_kernels();
}

long get_device() { return current_device; }
void set_device(long index) { current_device = index; }
long get_stream() { return current_stream; }
void set_stream(long stream) { current_stream = stream; }

Clock* record_event(long stream) {
  Locked locked(lock);
  return new Clock(clock_of(stream));
}

void destroy_event(Clock* event) { delete event; }

void stream_waits(long stream, Clock* event) {
  Locked locked(lock);
  learn(clock_of(stream), *event);
}

void host_waits(Clock* event) {
  Locked locked(lock);
  event ? host_waits_for(*event, "synchronize") : host_waits_for_all();
}

void record_stream(c10::TensorImpl* tensor, long stream) {
  Locked locked(lock);
  if (Block* block = block_of(tensor->storage())) block->recorded.insert(stream);
}

void note_access(c10::TensorImpl* tensor, long stream, long is_write, const char* op) {
  Locked locked(lock);
  touch(tensor, enqueue(stream), is_write, op);
}

void resize_storage(c10::StorageImpl* storage, long size) {
  auto resized = tracked(c10::GetCPUAllocator()->allocate(size), size, storage->device());
  size_t kept = std::min<size_t>(size, storage->nbytes());
  if (size) std::memset(resized.get(), POISON, size);
  if (kept) std::memcpy(resized.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(size);
}

long get_allocated_bytes() { return allocated_bytes; }
long get_peak_bytes() { return peak_bytes; }
void reset_peak() { peak_bytes = allocated_bytes; }
long get_devices_used() { return devices_used; }
void set_raises_faults(long raises) { raises_faults = raises; }
const char* take_faults() { return take_lines(faults); }
const char* take_host_syncs() { return take_lines(host_syncs); }

}  // extern "C"
