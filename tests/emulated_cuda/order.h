// What happens before what, between the host and the streams.
//
// Every kernel really runs at once, so the numbers are right. Beside that, vector clocks keep the
// order that a GPU would guarantee, and anything that relies on more than that is a fault.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace emulated {

using StreamId = long;

// For each stream, how many of its kernels are known to have ended.
using Clock = std::map<StreamId, long>;

// A kernel, by its place in its stream.
struct Moment {
  StreamId stream;
  long tick;
};

// Autograd's thread and NCCL's launch kernels and free memory too. The globals are never
// destroyed, as tensors may outlive them at exit.
inline auto& lock = *new std::recursive_mutex;
using Locked = std::lock_guard<std::recursive_mutex>;

inline auto& stream_clocks = *new std::map<StreamId, Clock>;
inline auto& host_clock = *new Clock;
inline auto& faults = *new std::vector<std::string>;
inline auto& host_syncs = *new std::vector<std::string>;
inline bool raises_faults = true;
inline thread_local StreamId current_stream = 0;

inline void learn(Clock& clock, const Clock& other) {
  for (auto [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

inline bool has_seen(const Clock& clock, Moment moment) {
  auto found = clock.find(moment.stream);
  return found != clock.end() && found->second >= moment.tick;
}

// What has ended by the time that the next kernel on `stream` starts.
inline Clock& clock_of(StreamId stream) {
  Clock& clock = stream_clocks[stream];
  learn(clock, host_clock);
  return clock;
}

inline Moment enqueue(StreamId stream) { return {stream, ++clock_of(stream)[stream]}; }

}  // namespace emulated
