#pragma once

#include <chrono>

namespace mesh {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = std::chrono::nanoseconds;
using namespace std::chrono_literals;

inline constexpr Duration kForever = Duration::max();
inline constexpr Instant kNever = Instant::max();

// A wait looks for Ctrl-C and for expired deadlines this often.
inline constexpr Duration kTick = 20ms;

inline Instant deadline_after(Duration timeout, Instant now) {
  return timeout >= kNever - now ? kNever : now + timeout;
}

inline double to_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

inline Duration from_seconds(double seconds) {
  constexpr double kCentury = 3e9;
  return seconds >= kCentury ? kForever : Duration(static_cast<Duration::rep>(seconds * 1e9));
}

}  // namespace mesh
