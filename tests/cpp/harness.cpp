#include "harness.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <numeric>
#include <thread>

extern "C" [[gnu::weak]] void __lsan_enable();
extern "C" [[gnu::weak]] void __lsan_disable();

namespace mesh::test {
namespace {

struct Test {
  std::string_view file, name;
  void (*body)();
};

unsigned seconds_per_test = 100;
thread_local std::vector<std::string> traces;

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

// Any process of a test may fail while the others wait for it, so it ends them all.
pid_t test_process = 0;

}  // namespace

bool add_test(const char* file, const char* name, void (*body)()) {
  const std::string_view path = file;
  tests().push_back({path.substr(path.rfind('/') + 1), name, body});
  return true;
}

void fail_check(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  for (const std::string& trace : traces) std::fprintf(stderr, "  with %s\n", trace.c_str());
  if (test_process != 0 && getppid() == test_process) kill(test_process, SIGKILL);
  _exit(1);
}

Trace::Trace(std::string text) { traces.push_back(std::move(text)); }
Trace::~Trace() { traces.pop_back(); }

Settings tiny_settings(bool direct_copy) {
  Settings settings{};
  settings.tuning = {4096, 512, 128, 448, 512, 192, 1024, 128, 1024, 256, 320, 512, 256, 448, 256};
  settings.buffer_limit = 1 << 20;
  settings.warn_after = 60s;
  settings.direct_copy = direct_copy;
  settings.agree_between_hosts = settings.cuda_ipc = settings.crowded = true;
  return settings;
}

void track_leaks(bool on) {
  if (__lsan_enable) on ? __lsan_enable() : __lsan_disable();
}

pid_t start_process(const std::function<void()>& body) {
  std::fflush(nullptr);
  track_leaks(false);
  const pid_t parent = getpid(), child = fork();
  track_leaks(true);
  CHECK(child >= 0);
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  if (test_process == 0) test_process = getpid(), alarm(seconds_per_test);
  try {
    body();
  } catch (const std::exception& error) {
    fail_check(error.what(), "an uncaught exception", 0);
  }
  std::exit(0);  // The sanitizers report at exit, which _exit would skip.
}

bool succeeded(pid_t child) {
  int status = 0;
  CHECK(waitpid(child, &status, 0) == child);
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM)
    std::fprintf(stderr, "the test ran for more than %u s\n", seconds_per_test);
  return status == 0;
}

void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
}

void eventually(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(200us);
}

Counter::Counter() {
  void* page = mmap(nullptr, kPage, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(page != MAP_FAILED);
  count_ = new (page) std::atomic<int>(0);
}

Counter::~Counter() { munmap(count_, kPage); }

void Counter::await(int count) const {
  // Hundreds of processes may be waiting, and must leave the cores to those that they wait for.
  for (Duration pause = 200us; *count_ < count; pause = std::min<Duration>(pause * 9 / 8, 50ms))
    std::this_thread::sleep_for(pause);
}

size_t count_open_descriptors() {
  DIR* folder = opendir("/proc/self/fd");
  CHECK(folder);
  size_t count = 0;
  while (readdir(folder)) ++count;
  closedir(folder);
  return count;
}

std::vector<int32_t> numbers(size_t count, int first) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

std::optional<Error> error_of(const std::function<void()>& call) try {
  call();
  return std::nullopt;
} catch (const Error& error) {
  return error;
}

bool throws(Failure failure, const std::function<void()>& call) {
  const auto error = error_of(call);
  if (error && error->failure != failure) std::fprintf(stderr, "got: %s\n", error->what());
  return error && error->failure == failure;
}

bool throws(Failure failure, int rank, const std::function<void()>& call) {
  const auto error = error_of(call);
  const bool is_expected = error && error->failure == failure && error->rank == rank;
  if (error && !is_expected) std::fprintf(stderr, "got: %s\n", error->what());
  return is_expected;
}

void skip_without_direct_copies() {
  if (process_vm_readv(getpid(), nullptr, 0, nullptr, 0, 0) == 0 || errno != ENOSYS) return;
  std::puts("The next test is skipped, since this system has no process_vm_readv.");
  std::exit(0);
}

int run_tests(std::span<char*> arguments) {
  std::vector<std::string_view> prefixes;
  bool stops_at_failure = false;
  for (const std::string_view argument : arguments) {
    if (argument == "--first-failure") {
      stops_at_failure = true;
    } else if (std::sscanf(argument.data(), "--seconds=%u", &seconds_per_test) != 1) {
      prefixes.push_back(argument);
    }
  }
  int passed = 0, failed = 0;
  for (const Test& test : tests()) {
    const auto selects = [&](std::string_view prefix) {
      return test.name.starts_with(prefix) || test.file.starts_with(prefix);
    };
    if (!prefixes.empty() && std::ranges::none_of(prefixes, selects)) continue;
    const Instant start = Clock::now();
    const bool ok = succeeded(start_process(test.body));
    std::printf("%s %5.2f s  %s\n", ok ? "ok    " : "FAILED", to_seconds(Clock::now() - start),
                test.name.data());
    ++(ok ? passed : failed);
    if (!ok && stops_at_failure) break;
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0 || passed == 0;
}

}  // namespace mesh::test
