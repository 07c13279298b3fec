#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "p2p/gpu.h"

namespace mesh {

// What a process exposes to others. Its methods run under the lock of its RdmaService, and what
// they throw as an Error is raised at the origin.
class Window {
 public:
  virtual ~Window() = default;

  virtual uint64_t size() const { return 0; }
  virtual int gpu() const { return kOnHost; }
  virtual bool is_writable() const { return false; }
  // Returns the front of a range that lies within size(). It is valid until the next call.
  virtual Block at(uint64_t /*offset*/, size_t /*bytes*/) { return {}; }
  // If the window is a file, this is its descriptor. Its bytes then leave with no copy, so they
  // must not change before the origin has them.
  virtual std::optional<int> file() const { return std::nullopt; }
  // Throws if the owner has given the window's tensor other memory.
  virtual void require_current() const {}

  // Answers a request that is neither a get nor a put. The window may keep something in `context`,
  // which is destroyed when the origin's connection ends.
  virtual std::string call(std::string_view request, std::shared_ptr<void>& context);
};

// One block of host or GPU memory, which must outlive the window's exposure.
class MemoryWindow final : public Window {
 public:
  MemoryWindow(Block block, int gpu, bool is_writable, std::function<bool()> has_moved = {})
      : block_(block), gpu_(gpu), is_writable_(is_writable), has_moved_(std::move(has_moved)) {}

  uint64_t size() const override { return block_.size(); }
  int gpu() const override { return gpu_; }
  bool is_writable() const override { return is_writable_; }
  Block at(uint64_t offset, size_t bytes) override { return clip(block_, offset, bytes); }
  void require_current() const override;

 private:
  const Block block_;
  const int gpu_;
  const bool is_writable_;
  const std::function<bool()> has_moved_;
};

using Windows = std::unordered_map<uint64_t, std::shared_ptr<Window>>;

}  // namespace mesh
