#pragma once

#include <string>

#include "base/doorbell.h"
#include "memory/mapping.h"
#include "rdma/window.h"

namespace mesh {

// An append-only sequence of bytes in shared memory, which gives the events of many processes one
// order. An append is one system call, so a process that is stopped or killed holds up nobody.
// One that is killed may leave only the front of what it appended.
class SharedLog {
 public:
  struct Tail {
    uint64_t begin;
    std::string bytes;
  };

  static Descriptor create_file();
  explicit SharedLog(std::shared_ptr<const Descriptor> file);

  void append(std::string_view bytes);
  // Returns all from this position on, or from the first one that is left, if that is later.
  Tail read(uint64_t from) const;
  // Frees what lies before this position.
  void trim(uint64_t position);
  // Returns when the log reaches beyond this position, or after `longest`, or on a signal.
  void wait(uint64_t position, Duration longest);

 private:
  struct Header {
    Doorbell doorbell;
    std::atomic<uint64_t> trimmed;
  };

  uint64_t end() const;
  Header& header() const { return *reinterpret_cast<Header*>(first_page_.data()); }

  const std::shared_ptr<const Descriptor> file_;
  const Mapping first_page_;
};

// Lets the processes of other hosts use a log.
class LogWindow final : public Window {
 public:
  // A call appends `records`, trims, and reads. Unless it is empty, `last_record` is appended when
  // the caller's connection ends.
  static std::string make_request(std::string_view records, uint64_t trim, uint64_t from,
                                  std::string_view last_record);
  static SharedLog::Tail parse_answer(std::string_view answer);

  explicit LogWindow(std::shared_ptr<SharedLog> log) : log_(std::move(log)) {}

  std::string call(std::string_view request, std::shared_ptr<void>& context) override;

 private:
  const std::shared_ptr<SharedLog> log_;
};

}  // namespace mesh
