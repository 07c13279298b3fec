#pragma once

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"

namespace mesh {

// Passes one or two open files to each process of this user that connects to a Unix socket.
//
// The listening socket goes with them, and every receiver serves it too. So the files can be found
// for as long as any of these processes runs, and the kernel frees them after the last.
class FileServer {
 public:
  using Files = std::vector<std::shared_ptr<const Descriptor>>;

  // Returns null if nobody listens there. Throws Failure::timeout if nobody answers in time.
  static std::unique_ptr<FileServer> join(const std::string& socket_name, Duration patience);

  FileServer(Descriptor listener, Files files);
  FileServer(const FileServer&) = delete;
  ~FileServer();

  const Files& files() const { return files_; }

 private:
  void run();

  const Descriptor listener_, stop_;
  const Files files_;
  const uint32_t fork_depth_ = fork_depth();
  std::unique_ptr<std::thread> thread_;
};

}  // namespace mesh
