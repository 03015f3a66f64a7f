// Transpiles through the installed library, and prints how many elements the pservers hold.
#include <blockmap/block_map.h>
#include <blockmap/transpile.h>

#include <iostream>
#include <numeric>

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: outside MAIN.pb STARTUP.pb PLAN\n";
    return 2;
  }
  const absl::StatusOr<blockmap::BlockMap> map =
      blockmap::Transpile(argv[1], argv[2], {.pservers = "3", .trainers = 2}, argv[3]);
  if (!map.ok()) {
    std::cerr << map.status() << '\n';
    return 1;
  }
  const std::vector<int64_t> loads = map->PserverElements();
  std::cout << std::reduce(loads.begin(), loads.end()) << " elements on " << loads.size()
            << " pservers\n";
}
