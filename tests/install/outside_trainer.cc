// A trainer of one's own, through the installed client. It minimises half the sum of the squares of
// a dense plan's parameters, and prints by what factor that has fallen.
#include <blockmap/client.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

namespace {

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status.message() << '\n';
  std::quick_exit(1);
}

double SumOfSquares(const blockmap::Client& client) {
  double sum = 0;
  for (int variable = 0; variable < std::ssize(client.map().variables); ++variable) {
    const std::span<const std::byte> bytes = client.Parameter(variable);
    for (const float value :
         std::span(reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float))) {
      sum += value * value;
    }
  }
  return sum;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: outside_trainer PLAN\n";
    return 2;
  }
  const auto connected = blockmap::Client::Connect({.plan = argv[1]}, 0);
  Check(connected.status());
  blockmap::Client& client = **connected;

  const double before = SumOfSquares(client);
  Check(client.SetLearningRate(0.5));
  for (int step = 0; step < 3; ++step) {
    Check(client.BeginStep(1));
    for (int variable = 0; variable < std::ssize(client.map().variables); ++variable) {
      std::ranges::copy(client.Parameter(variable), client.Gradient(variable).begin());
      Check(client.Push(variable));
    }
    Check(client.Pull());
    Check(client.Wait());
  }
  std::cout << before / SumOfSquares(client) << '\n';
  Check(client.Close());
}
