// The parts that work inside one process, where TSan can see both ends.

#include <random>
#include <thread>

#include "base/doorbell.h"
#include "harness.h"
#include "kernels/reduce.h"
#include "memory/arena.h"
#include "transport/ring.h"

namespace mesh::test {

TEST(ring_carries_frames_between_threads_that_sleep) {
  constexpr size_t kCapacity = 4096;
  constexpr uint64_t kFrames = 50'000;
  const auto memory = std::make_shared<Arena>("test")->allocate(sizeof(Ring) + kCapacity);
  RingWriter writer(memory->block.data(), kCapacity);
  RingReader reader(memory->block.data(), kCapacity);
  Doorbell writer_bell, reader_bell;
  // A lost wake-up would sleep for longer than the test may take.
  const auto await = [](Doorbell& bell, auto ready) {
    while (!ready()) {
      const uint32_t armed = bell.arm();
      if (!ready()) bell.sleep(armed, 1000s);
    }
  };
  const auto payload = [](uint64_t frame) {
    return std::vector<std::byte>(frame % 3 ? frame % 40 : frame * 37 % 1025,
                                  static_cast<std::byte>(frame));
  };

  std::thread producer([&] {
    for (uint64_t frame = 0; frame < kFrames; ++frame) {
      const auto bytes = payload(frame);
      await(writer_bell, [&] { return writer.has_room(1, bytes.size()); });
      writer.push({.kind = FrameKind::data, .count = frame}, bytes.data(), bytes.size());
      reader_bell.ring();
    }
  });
  for (uint64_t expected = 0; expected < kFrames; ++expected) {
    await(reader_bell, [&] { return reader.has_frame(); });
    const Frame frame = reader.front();
    CHECK(frame.header.count == expected &&
          std::vector(frame.payload, frame.payload + frame.bytes) == payload(expected));
    reader.pop(frame);
    if (reader.take_waiting_writer()) writer_bell.ring();
  }
  producer.join();
}

TEST(arena_blocks_never_overlap_and_merge_when_freed) {
  const auto arena = std::make_shared<Arena>("test");
  std::mt19937 random(1);
  std::vector<std::unique_ptr<Arena::Allocation>> live(50);
  for (int step = 0; step < 2000; ++step) {
    const size_t index = random() % live.size();
    const auto mark = static_cast<std::byte>(index + 1);
    if (live[index]) CHECK(live[index]->block.front() == mark && live[index]->block.back() == mark);
    live[index] = arena->allocate(random() % (size_t{1} << (random() % 25)));
    live[index]->block.front() = live[index]->block.back() = mark;
    CHECK(arena->segment().find(live[index]->block) == live[index]->offset);
  }
  live.clear();
  CHECK(arena->allocate(Segment::zone_bytes(0))->offset == 0);
  CHECK(throws(Failure::other, [&] { arena->segment().at(Segment::zone_bytes(0) - 1, 2); }));
  CHECK(throws(Failure::other, [&] { arena->segment().at(~uint64_t{0} - 5, 64); }));
  CHECK(throws(Failure::other, [&] { arena->segment().at(uint64_t{1} << 40, 64); }));
}

// The Python tests compare the best instruction set with torch. This ties the others to it.
TEST(every_instruction_set_gives_the_same_bits) {
  constexpr size_t kCount = 1000;
  std::mt19937 random(2);
  std::vector<std::vector<uint64_t>> inputs(3, std::vector<uint64_t>(2 * kCount));
  std::vector<const std::byte*> sources;
  for (auto& input : inputs) {
    // Masked so that no float is a NaN, whose bits may differ.
    for (std::byte& byte : contents_of(input)) byte = static_cast<std::byte>(random() & 0xbf);
    sources.push_back(contents_of(input).data());
  }
  int compared = 0;
  for (size_t dtype = 0; dtype < std::size(kDTypes); ++dtype) {
    for (int reduction = 0; reduction < static_cast<int>(Reduction::none); ++reduction) {
      std::vector<uint64_t> reference;
      for (int simd = 0; simd <= static_cast<int>(best_simd()); ++simd) {
        const ReduceKernel kernel = find_kernel(DType(dtype), Reduction(reduction), Simd(simd));
        if (!kernel) continue;
        std::vector<uint64_t> result(2 * kCount);
        std::byte* target = contents_of(result).data();
        kernel({&target, 1, sources.data(), 3, kCount, 3});
        if (reference.empty()) reference = result, ++compared;
        CHECK(result == reference);
        // One element at a time takes no vector instructions, on any processor.
        for (size_t i = 0, size = size_of(DType(dtype)); i < kCount; ++i) {
          std::byte* one = target + i * size;
          const std::byte* from[] = {sources[0] + i * size, sources[1] + i * size,
                                     sources[2] + i * size};
          kernel({&one, 1, from, 3, 1, 3});
        }
        CHECK(result == reference);
      }
    }
  }
  CHECK(compared == 9 * 7 + 8 * 5 + 4 * 3);
}

}  // namespace mesh::test
