// A model's variables at one step. It reads the same for as long as it lives, whatever later steps
// are made from it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/reading/variable.h"

namespace blockmap::reading {

// Any thread may call it.
class Step {
 public:
  using Variables = std::map<std::string, Variable>;

  // `earlier` is the step whose rows the variables share, if any. It must be held from before they
  // are made until this returns.
  static std::shared_ptr<const Step> Make(checkpoint::StepId id, Variables variables,
                                          const Step* earlier);

  const checkpoint::StepId& id() const { return id_; }
  const Variables& variables() const { return variables_; }
  absl::StatusOr<const Variable*> Find(const std::string& name) const;

  // Frees the rows that only steps before this one had, unless such a step is still held.
  void Fold() const;

 private:
  // All the steps that may share rows.
  struct Family {
    std::mutex mutex;
    std::vector<std::weak_ptr<const Step>> steps;
  };

  Step(checkpoint::StepId id, Variables variables, std::shared_ptr<Family> family)
      : id_(std::move(id)), variables_(std::move(variables)), family_(std::move(family)) {}

  const checkpoint::StepId id_;
  const Variables variables_;
  const std::shared_ptr<Family> family_;
};

}  // namespace blockmap::reading
