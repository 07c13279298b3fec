#pragma once

// Counts what a job costs its ranks, each of which is a process on a pretended host of its own.

#include <array>
#include <cstddef>

namespace mesh::test {

// The job makes these calls in order, the collectives with blocks of 4 bytes.
inline constexpr std::array kCountedCalls{
    "init",   "all_reduce", "barrier",        "broadcast",  "reduce",        "all_gather",
    "gather", "scatter",    "reduce_scatter", "all_to_all", "destroy_group", "shutdown"};

// Each is the most of any rank.
struct Cost {
  size_t messages;     // That it sent in the call.
  size_t connections;  // The ranks that it had been connected to by the end of the call.
  size_t sockets;      // That it had open then, listeners included.
  size_t notices;      // The exits that it had heard of, and passed on around the ring.
};

// This also checks the result of every collective.
std::array<Cost, kCountedCalls.size()> count_costs(int hosts);

}  // namespace mesh::test
