// Device and pinned memory: who touches which bytes when, and how many bytes are in use.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>

#include <cstring>
#include <set>

#include "order.h"

namespace emulated {

// As floats this is NaN, and as indices it is negative.
constexpr int POISON = 0xFF;

struct Access {
  Moment moment;
  const char *begin, *end;
  bool is_write;
  std::string op;
};

// One allocation. Its bytes are really the host's.
struct Block {
  c10::DataPtr bytes;
  size_t size;
  bool is_pinned;
  StreamId home = current_stream;    // The caching allocator reuses a freed block on this stream,
  std::set<StreamId> recorded = {};  // but first waits for these, as `record_stream` asks.
  std::vector<Access> accesses = {};
};

inline thread_local c10::DeviceIndex current_device = 0;
inline size_t allocated_bytes = 0, peak_bytes = 0;
inline unsigned devices_used = 0;  // One bit for each GPU on which this process has a context.
inline auto& pinned_blocks = *new std::set<const Block*>;

inline std::string describe(const Access& access) {
  return access.op + (access.is_write ? " writes" : " reads") + " on stream " +
         std::to_string(access.moment.stream);
}

inline void release(void* context) {
  Locked locked(lock);
  auto* block = static_cast<Block*>(context);
  if (block->is_pinned) {
    pinned_blocks.erase(block);  // torch's host allocator waits for copies by itself.
  } else {
    allocated_bytes -= block->size;
    for (const Access& access : block->accesses) {
      bool is_safe = block->recorded.count(access.moment.stream) ||
                     has_seen(clock_of(block->home), access.moment);
      if (!is_safe) faults.push_back("Race: memory is freed for reuse while " + describe(access));
    }
  }
  delete block;
}

inline Block* block_of(const c10::Storage& storage) {
  return storage ? storage.data_ptr().cast_context<Block>(&release) : nullptr;
}

inline c10::DataPtr tracked(c10::DataPtr bytes, size_t size, c10::Device device) {
  Locked locked(lock);
  auto* begin = static_cast<char*>(bytes.get());
  auto* block = new Block{std::move(bytes), size, device.is_cpu()};
  if (block->is_pinned) {
    pinned_blocks.insert(block);
  } else {
    allocated_bytes += size;
    peak_bytes = std::max(peak_bytes, allocated_bytes);
    devices_used |= 1u << device.index();
    // Kernels that are still queued on this stream may use the same bytes under their last owner.
    block->accesses.push_back({enqueue(block->home), begin, begin + size, true, "its last owner"});
  }
  return {begin, block, &release, device};
}

struct Allocator final : c10::Allocator {
  bool is_pinned;
  explicit Allocator(bool is_pinned) : is_pinned(is_pinned) {}

  c10::DataPtr allocate(size_t size) override {
    auto device = is_pinned ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, current_device);
    return tracked(c10::GetCPUAllocator()->allocate(size), size, device);
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }
};

inline auto& device_allocator = *new Allocator(false);
inline auto& pinned_allocator = *new Allocator(true);

// From a tensor's first byte to the one after its last.
inline std::pair<char*, char*> span_of(c10::TensorImpl* tensor) {
  int64_t elements = 1;
  for (int64_t dim = 0; dim < tensor->dim(); dim++)
    elements += (tensor->size(dim) - 1) * tensor->strides()[dim];
  auto* begin = static_cast<char*>(tensor->mutable_data());
  return {begin, begin + elements * tensor->itemsize()};
}

// Notes that a kernel reads or writes a tensor, and finds the kernels that it races with.
inline void touch(c10::TensorImpl* tensor, Moment moment, bool is_write, const std::string& op) {
  Block* block = block_of(tensor->storage());
  if (!block || !tensor->numel()) return;
  auto [begin, end] = span_of(tensor);
  Access access{moment, begin, end, is_write, op};
  std::erase_if(block->accesses, [&](const Access& earlier) {
    if (earlier.end <= access.begin || access.end <= earlier.begin) return false;
    bool is_ordered = has_seen(clock_of(moment.stream), earlier.moment);
    if (!is_ordered && (is_write || earlier.is_write))
      faults.push_back("Race: " + describe(access) + " while " + describe(earlier));
    // Whatever would race with an access that this one covers also races with this one.
    bool is_covered = access.begin <= earlier.begin && earlier.end <= access.end;
    return is_ordered && is_covered && (is_write || !earlier.is_write);
  });
  block->accesses.push_back(access);
}

// The host's reads cannot be watched. So a copy to pinned memory leaves poison there, and its
// bytes arrive only when the host has waited for it.
struct Arrival {
  Moment moment;
  c10::Storage storage;
  char* target;
  std::vector<char> bytes;
};

inline auto& arrivals = *new std::vector<Arrival>;

inline void hold_back(c10::TensorImpl* target, Moment moment) {
  auto [begin, end] = span_of(target);
  arrivals.push_back({moment, target->storage(), begin, {begin, end}});
  std::memset(begin, POISON, end - begin);
}

template <class IsDue>
void deliver(IsDue is_due) {
  std::erase_if(arrivals, [&](const Arrival& arrival) {
    if (!is_due(arrival)) return false;
    std::memcpy(arrival.target, arrival.bytes.data(), arrival.bytes.size());
    return true;
  });
}

// A later copy sees the true bytes. `touch` tells whether it was entitled to.
inline void deliver_to(c10::TensorImpl* tensor) {
  auto span = span_of(tensor);
  deliver([&](const Arrival& each) {
    return each.target < span.second && span.first < each.target + each.bytes.size();
  });
}

inline void host_waits_for(const Clock& clock, const std::string& cause) {
  host_syncs.push_back(cause);
  learn(host_clock, clock);
  deliver([](const Arrival& each) { return has_seen(host_clock, each.moment); });
}

inline void host_waits_for_all() {
  Clock all;
  for (auto& [stream, clock] : stream_clocks) learn(all, clock);
  host_waits_for(all, "synchronize");
}

}  // namespace emulated
