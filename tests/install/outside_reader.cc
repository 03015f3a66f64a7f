// Prints the first number of a key's row, through the installed reader alone.
#include <blockmap/export_reader.h>

#include <array>
#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: outside_reader EXPORT\n";
    return 2;
  }
  const auto reader = blockmap::ExportReader::Open(argv[1]);
  const std::array<int64_t, 1> keys = {7};
  std::array<float, 3> row = {};
  absl::Status status = reader.status();
  if (status.ok())
    status = (*reader)->Current()->Lookup("t.weight", keys, std::as_writable_bytes(std::span(row)));
  if (!status.ok()) {
    std::cerr << status << '\n';
    return 1;
  }
  std::cout << row[0] << '\n';
}
