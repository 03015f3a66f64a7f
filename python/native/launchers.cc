// What a script needs to know of whoever has started it. _native.pyi has the signatures.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstdlib>

#include "launcher/job/addresses.h"
#include "launcher/job/engine.h"
#include "launcher/job/membership.h"
#include "python/native/conversions.h"
#include "runtime/transport/pserver_hold.h"

namespace blockmap::python {
namespace {

std::tuple<std::vector<std::string>, int, int> FindPlace() {
  const launcher::Membership place =
      Take(launcher::FindMembership(launcher::Role::kTrainer, {}, std::getenv, BlockMap()));
  return {place.pservers, place.trainers, place.index};
}

std::optional<std::tuple<int, int, std::string, bool>> FindTask() {
  const std::optional<launcher::EngineTask> task = launcher::FindEngineTask(std::getenv);
  if (!task) return std::nullopt;
  return std::tuple(task->rank, task->tasks, task->job, task->is_on_one_machine);
}

class PythonHold {
 public:
  PythonHold(std::vector<std::string> pservers, int job) {
    absl::StatusOr<std::unique_ptr<transport::PserverHold>> hold;
    {
      const nb::gil_scoped_release unlocked;
      hold = transport::PserverHold::Take({.pservers = std::move(pservers)}, job);
    }
    Check(hold.status());
    hold_ = *std::move(hold);
  }
  PythonHold(const PythonHold&) = delete;
  PythonHold& operator=(const PythonHold&) = delete;
  // A forked worker does not have the hold's thread.
  ~PythonHold() {
    if (getpid() != process_) std::ignore = hold_.release();
  }

  void Release() {
    if (getpid() == process_) hold_->Release();
  }

 private:
  const pid_t process_ = getpid();
  std::unique_ptr<transport::PserverHold> hold_;
};

}  // namespace

void AddLaunchers(nb::module_& module) {
  module.def("find_place", FindPlace);
  module.def("find_engine_task", FindTask);
  module.def("machine_identity", launcher::MachineIdentity);
  module.def("addresses_of_interface", launcher::AddressesOfInterface);
  nb::class_<PythonHold>(module, "PserverHold")
      .def(nb::init<std::vector<std::string>, int>())
      .def("release", &PythonHold::Release, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace blockmap::python
