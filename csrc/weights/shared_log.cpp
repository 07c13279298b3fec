#include "weights/shared_log.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"

namespace mesh {
namespace {

struct LogRequest {
  uint64_t trim, from, record_bytes;
};

template <class Plain>
std::string to_text(const Plain& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class Plain>
Plain take_from_text(std::string_view& text) {
  Plain value;
  if (text.size() < sizeof value) throw ProtocolError("a call to a log is too short");
  std::memcpy(&value, text.data(), sizeof value);
  text.remove_prefix(sizeof value);
  return value;
}

struct LastRecord {
  ~LastRecord() {
    try {
      log->append(record);
    } catch (const Error&) {
      // The host has no memory left, and the store's next user is told so.
    }
  }

  std::shared_ptr<SharedLog> log;
  std::string record;
};

}  // namespace

Descriptor SharedLog::create_file() {
  Descriptor file = create_shared_file("mesh-weights-log", kPage);
  if (fcntl(file.get(), F_SETFL, O_APPEND) != 0) fail_system("create shared memory");
  return file;
}

SharedLog::SharedLog(std::shared_ptr<const Descriptor> file)
    : file_(std::move(file)), first_page_(*file_, kPage) {}

void SharedLog::append(std::string_view bytes) {
  if (bytes.empty()) return;
  if (write(file_->get(), bytes.data(), bytes.size()) != static_cast<ssize_t>(bytes.size()))
    fail_system("write to shared memory");
  header().doorbell.ring();
}

uint64_t SharedLog::end() const { return size_of_file(*file_) - kPage; }

SharedLog::Tail SharedLog::read(uint64_t from) const {
  for (;;) {
    Tail tail{std::max(from, header().trimmed.load()), {}};
    tail.bytes.resize(std::max(end(), tail.begin) - tail.begin);
    const auto offset = static_cast<off_t>(kPage + tail.begin);
    const ssize_t got = pread(file_->get(), tail.bytes.data(), tail.bytes.size(), offset);
    if (got < 0) fail_system("read shared memory");
    tail.bytes.resize(got);
    std::atomic_thread_fence(std::memory_order_acquire);  // The bytes are read before the check.
    // Otherwise some of these bytes may have been freed, and have read as zeros.
    if (header().trimmed.load() <= tail.begin) return tail;
  }
}

void SharedLog::trim(uint64_t position) {
  uint64_t before = header().trimmed.load();
  while (before < position && !header().trimmed.compare_exchange_weak(before, position)) {
  }
  if (before < position) free_pages(*file_, kPage, round_down(position, kPage));
}

void SharedLog::wait(uint64_t position, Duration longest) {
  const uint32_t armed = header().doorbell.arm();
  if (end() <= position) header().doorbell.sleep(armed, longest);
}

std::string LogWindow::make_request(std::string_view records, uint64_t trim, uint64_t from,
                                    std::string_view last_record) {
  return to_text(LogRequest{trim, from, records.size()}).append(records).append(last_record);
}

SharedLog::Tail LogWindow::parse_answer(std::string_view answer) {
  const auto begin = take_from_text<uint64_t>(answer);
  return {begin, std::string(answer)};
}

std::string LogWindow::call(std::string_view request, std::shared_ptr<void>& context) {
  const auto [trim, from, record_bytes] = take_from_text<LogRequest>(request);
  if (const std::string_view last = request.substr(record_bytes); !last.empty() && !context)
    context.reset(new LastRecord{log_, std::string(last)});
  log_->append(request.substr(0, record_bytes));
  log_->trim(trim);
  const SharedLog::Tail tail = log_->read(from);
  return to_text(tail.begin).append(tail.bytes);
}

}  // namespace mesh
