// Guesses a figure for settings that have not run, from those that have.
#pragma once

#include <vector>

#include "launcher/tuner/space.h"

namespace blockmap::tuner {

struct Observation {
  Setting setting = 0;
  double value = 0;
  double deviation = 0;  // Of its error.
};

struct Prediction {
  double mean = 0;
  double deviation = 0;
};

// A Gaussian process. It takes the figure to be mostly a sum of one effect for each dimension, so
// a few trials speak for the whole space, and partly their interplay.
class Surrogate {
 public:
  // Far from all observations the guess is `prior`.
  Surrogate(const Space& space, std::vector<Observation> observations, Prediction prior);

  Prediction At(Setting setting) const;

 private:
  double Covariance(Setting a, Setting b) const;
  // Solves with as many rows of the factor as `vector` has entries.
  std::vector<double> Whiten(std::vector<double> vector) const;

  const Space& space_;
  std::vector<Observation> observations_;
  Prediction prior_;
  std::vector<std::vector<double>> factor_;  // Cholesky's, of the observations' covariance.
  std::vector<double> whitened_values_;
};

}  // namespace blockmap::tuner
