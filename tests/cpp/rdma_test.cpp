// One-sided access between two services of one process, and the shared memory of a WeightStore.

#include <random>

#include "harness.h"
#include "ranks.h"
#include "rdma/service.h"
#include "weights/extent.h"
#include "weights/shared_log.h"

namespace mesh::test {
namespace {

struct RdmaPair {
  explicit RdmaPair(bool local) : target(listeners.address().key, nullptr), origin({}, nullptr) {
    for (Descriptor& listener : listeners.take()) target.listen(std::move(listener));
    link = origin.connect(listeners.address(local));
  }

  std::optional<Error> run(const std::shared_ptr<RdmaTransfer>& transfer) {
    origin.post(link, transfer);
    CHECK(origin.wait(*transfer, kForever));
    return transfer->error;
  }
  void expose(uint64_t id, std::vector<int32_t>& values) {
    target.expose(id, std::make_shared<MemoryWindow>(contents_of(values), kOnHost, true));
  }

  Listeners listeners;
  RdmaService target, origin;
  RdmaService::Link link;
};

std::shared_ptr<RdmaTransfer> get_all(uint64_t window, std::vector<int32_t>& to) {
  const ByteRange range{0, contents_of(to).size()};
  return RdmaTransfer::get(window, {&range, 1}, {contents_of(to)});
}

}  // namespace

TEST(threads_share_a_link_and_the_target_checks_the_bounds) {
  for (const bool local : {true, false}) {
    RdmaPair pair(local);
    in_threads(3, [&](int id) {
      std::vector<int32_t> exposed(200'000), found(exposed.size());
      pair.expose(id, exposed);
      for (int round = 0; round < 5; ++round) {
        auto values = numbers(exposed.size(), 10 * id + round);
        CHECK(!pair.run(RdmaTransfer::put(id, contents_of(values))));
        CHECK(!pair.run(get_all(id, found)) && found == values);
      }
      const ByteRange wrapping{~uint64_t{0} - 1, 4};
      const auto outside = RdmaTransfer::get(id, {&wrapping, 1}, {contents_of(found).first(4)});
      CHECK(pair.run(outside)->failure == Failure::bad_value);
      found.push_back(0);
      CHECK(pair.run(RdmaTransfer::put(id, contents_of(found)))->failure == Failure::bad_value);
      pair.target.withdraw(id);
    });
  }
}

TEST(memory_may_be_freed_right_after_a_withdrawal_or_a_cancellation) {
  for (const bool local : {true, false}) {
    RdmaPair pair(local);
    for (int round = 0; round < 40; ++round) {
      auto exposed = std::make_unique<std::vector<int32_t>>(1 << 20, round);
      auto own = std::make_unique<std::vector<int32_t>>(*exposed);
      pair.expose(1, *exposed);
      const auto transfer = round % 2 ? get_all(1, *own) : RdmaTransfer::put(1, contents_of(*own));
      pair.origin.post(pair.link, transfer);
      std::this_thread::sleep_for(round * 50us);
      if (round % 4 < 2) {
        pair.origin.cancel(pair.link, *transfer, {Failure::timeout, "enough"});
        own.reset();
      }
      pair.target.withdraw(1);
      exposed.reset();
      CHECK(pair.origin.wait(*transfer, kForever));
      // The rest of this transfer must not reach the next round's window.
      CHECK(!pair.run(RdmaTransfer::with_text({RdmaVerb::drop, 1}, "")));
    }
    pair.target.stop();
    std::vector<int32_t> found(1);
    CHECK(pair.run(get_all(1, found))->failure == Failure::peer_died);
  }
}

TEST(a_replica_fetches_exactly_what_it_misses) {
  constexpr uint64_t kBytes = 1 << 20, kOffset = (256 << 20) - kBytes / 2;  // It spans two views.
  for (const bool local : {true, false}) {
    const auto file = std::make_shared<Descriptor>(create_shared_file("source"));
    Extent source(*file, kOffset, kBytes), replica(create_shared_file("replica"), 0, kBytes);
    auto values = numbers(kBytes / 4, 1);
    std::ranges::copy(contents_of(values), source.data().begin());
    RdmaPair pair(local);
    pair.target.expose(1, std::make_shared<FileWindow>(file));
    std::vector<bool> is_present(kBytes / ByteRanges::kGranule);
    std::mt19937 random(1);
    for (int round = 0; round < 30; ++round) {
      ByteRanges wanted;
      const ByteRanges::Axis axis{random() % 20 + 1, random() % 20'000};
      const ByteRange first{random() % (kBytes / 2), 1 + random() % (round % 3 ? 300 : 100'000)};
      wanted.add(first, {&axis, 1});
      uint64_t expected = 0, fetched = 0;
      for (uint64_t row = 0; row < axis.count; ++row) {
        const uint64_t begin = first.offset + row * axis.stride;
        for (uint64_t at = begin / 64; at * 64 < begin + first.bytes; ++at)
          expected += is_present[at] ? 0 : 64, is_present[at] = true;
      }
      for (const ByteRanges& chunk : wanted.split(128 << 10)) {
        const ByteRanges missing = replica.missing(chunk);
        std::vector<ByteRange> there;
        std::vector<Block> here;
        for (const auto [offset, bytes] : missing.list()) {
          there.push_back({kOffset + offset, bytes});
          here.push_back(replica.data().subspan(offset, bytes));
        }
        CHECK(!pair.run(RdmaTransfer::get(1, there, here)));
        replica.mark_present(missing);
        fetched += missing.bytes();
      }
      CHECK(fetched == expected);
    }
    for (uint64_t at = 0; at < kBytes; ++at)
      CHECK(replica.data()[at] == (is_present[at / 64] ? source.data()[at] : std::byte{0}));
  }
}

TEST(a_log_keeps_appends_whole_and_notes_the_end_of_a_connection) {
  const auto log =
      std::make_shared<SharedLog>(std::make_shared<Descriptor>(SharedLog::create_file()));
  constexpr size_t kRecord = 5000, kEach = 100;
  in_threads(3, [&](int id) {
    for (size_t i = 0; i < kEach; ++i) log->append(std::string(kRecord, 'a' + id));
  });
  const std::string all = log->read(0).bytes;
  CHECK(all.size() == 3 * kEach * kRecord);
  for (size_t at = 0; at < all.size(); at += kRecord)
    CHECK(all.substr(at, kRecord) == std::string(kRecord, all[at]));

  RdmaPair pair(false);
  pair.target.expose(1, std::make_shared<LogWindow>(log));
  const auto call = RdmaTransfer::with_text({RdmaVerb::call, 1},
                                            LogWindow::make_request("new", kRecord, 0, "gone"));
  CHECK(!pair.run(call));
  const SharedLog::Tail tail = LogWindow::parse_answer(call->answer);
  CHECK(tail.begin == kRecord && tail.bytes == all.substr(kRecord) + "new");
  pair.origin.disconnect(pair.link);
  eventually([&] { return log->read(all.size()).bytes == "newgone"; });
}

}  // namespace mesh::test
