// `count_scaling HOSTS...` prints the table of docs/performance.md, with a column for each size.

#include <sys/resource.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "../cpp/scaling.h"

int main(int argc, char** argv) {
  using namespace mesh::test;
  // The listeners of all ranks are opened before the fork.
  rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  std::vector<decltype(count_costs(0))> columns;
  std::string head = "| the most of any rank |", rule = "| --- |";
  for (int index = 1; index < argc; ++index) {
    const int hosts = std::atoi(argv[index]);
    if (hosts < 2) return std::fprintf(stderr, "'%s' is not 2 hosts or more\n", argv[index]), 2;
    columns.push_back(count_costs(hosts));
    head += " " + std::to_string(hosts) + " hosts |";
    rule += " --- |";
  }
  std::printf("%s\n%s\n", head.c_str(), rule.c_str());
  const auto print_row = [&](const char* what, size_t call, size_t Cost::* field) {
    std::printf("| %s %s |", what, kCountedCalls[call]);
    for (const auto& column : columns) std::printf(" %zu |", column[call].*field);
    std::printf("\n");
  };
  const size_t shutdown = kCountedCalls.size() - 1;
  for (size_t call = 1; call < shutdown; ++call)
    print_row("messages sent in", call, &Cost::messages);
  for (const size_t call : {size_t{0}, size_t{1}, shutdown - 1, shutdown})
    print_row("ranks connected, up to", call, &Cost::connections);
  print_row("sockets after", 1, &Cost::sockets);
  print_row("exits heard of, up to", shutdown, &Cost::notices);
}
