#include "harness.h"

#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

namespace mesh::test {
namespace {

constexpr unsigned kSecondsPerTest = 100;

std::vector<std::pair<const char*, void (*)()>>& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

pid_t start_process(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kSecondsPerTest);
  body();
  std::exit(0);  // Not _exit: the sanitizers report at exit.
}

bool succeeded(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

std::array<int, 2> connected_pair(bool same_host) {
  std::array<int, 2> ends;
  if (same_host) return CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0), ends;
  const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in place{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  CHECK(bind(listener.get(), address, size) == 0 && listen(listener.get(), 1) == 0 &&
        getsockname(listener.get(), address, &size) == 0);
  ends[0] = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(connect(ends[0], address, size) == 0);
  ends[1] = accept(listener.get(), nullptr, nullptr);
  return ends;
}

}  // namespace

bool add_test(const char* name, void (*body)()) { return tests().emplace_back(name, body), true; }

void fail_check(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  _exit(1);
}

Settings tiny_settings(bool direct_copy) {
  Settings settings{};
  settings.tuning = {4096, 512, 128, 448, 512, 192, 1024, 128, 1024, 256, 320, 512, 256};
  settings.buffer_limit = 1 << 20;
  settings.warn_after = 60s;
  settings.direct_copy = direct_copy;
  settings.agree_between_hosts = settings.cuda_ipc = settings.crowded = true;
  return settings;
}

void run_ranks(const std::vector<int>& hosts, const Settings& settings,
               const std::function<void(Communicator&)>& body) {
  const int size = static_cast<int>(hosts.size());
  std::map<std::pair<int, int>, int> sockets;
  std::vector<int> ranks;
  for (int a = 0; a < size; ++a) {
    ranks.push_back(a);
    for (int b = 0; b < a; ++b) {
      const auto ends = connected_pair(hosts[a] == hosts[b]);
      sockets[{a, b}] = ends[0];
      sockets[{b, a}] = ends[1];
    }
  }
  std::vector<pid_t> children;
  for (const int rank : ranks) {
    children.push_back(start_process([&] {
      Engine::Wiring wiring{hosts, {}, {}};
      for (const auto& [pair, fd] : sockets) {
        Descriptor owned(fd);
        if (pair.first == rank) wiring.sockets[pair.second] = std::move(owned);
      }
      Caller caller;
      const auto engine = std::make_shared<Engine>(rank, std::move(wiring), settings, caller);
      body(*engine->open(0, ranks, kForever));
      engine->shutdown(caller, PeerState::shut_down);
    }));
  }
  for (const auto& [pair, fd] : sockets) close(fd);
  for (const pid_t child : children) CHECK(succeeded(child));
}

}  // namespace mesh::test

// libstdc++ counts an exception's references with atomics that TSan cannot see.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:std::__exception_ptr::exception_ptr::_M_release\nrace:std::runtime_error::~runtime_"
         "error\n";
}

int main(int argc, char** argv) {
  int passed = 0, failed = 0;
  for (const auto& [name, body] : mesh::test::tests()) {
    if (argc > 1 && !std::string(name).starts_with(argv[1])) continue;
    const bool ok = mesh::test::succeeded(mesh::test::start_process(body));
    std::printf("%s %s\n", ok ? "ok    " : "FAILED", name);
    ++(ok ? passed : failed);
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
