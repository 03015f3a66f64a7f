// blockmap::Client for Python. _native.pyi has the signatures.
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <mutex>

#include "base/status.h"
#include "plan/map_json.h"
#include "plan/map_text.h"
#include "python/native/conversions.h"
#include "python/native/exit.h"
#include "python/native/lookups.h"
#include "python/native/parameter_views.h"
#include "runtime/client/connect.h"

namespace blockmap::python {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;
using RowGradient = std::tuple<int, Ids, AnyConstArray>;
using RawTensors =
    std::map<std::string, std::tuple<std::string, std::vector<int64_t>, AnyConstArray>>;

// A wait that ends so soon after Ctrl-C leaves the job whole.
constexpr Milliseconds kInterruptionGrace(1000);

class PythonClient {
 public:
  PythonClient(const JobOptions& options, int rank, const Terms& terms, nb::callable is_hopeless)
      : is_hopeless_(std::move(is_hopeless)) {
    Call([&]() -> absl::Status {
      ASSIGN_OR_RETURN(client_,
                       ConnectOnTerms(options, rank, terms, [this] { return IsInterrupted(); }));
      views_.emplace(*client_);
      pages_version_ = client_->pages_version();
      return absl::OkStatus();
    });
    is_hopeless_.reset();
  }
  PythonClient(const PythonClient&) = delete;
  PythonClient& operator=(const PythonClient&) = delete;
  // A forked worker has none of the client's threads to wait for.
  ~PythonClient() {
    if (getpid() != process_) std::ignore = client_.release();
  }

  InnerClient& get() const { return *client_; }
  // For what takes the client's lock. A forked process may have inherited that while it was held.
  InnerClient& GetUnlessForked() const {
    if (getpid() != process_) {
      Check(BadInput("a forked process, such as a DataLoader's worker, cannot use the pservers"));
    }
    return *client_;
  }
  ParameterViews& views() { return *views_; }

  // Without the GIL. Hooks may call from the framework's own threads, hence the lock.
  void Call(absl::FunctionRef<absl::Status()> call) {
    GetUnlessForked();
    absl::Status status;
    std::optional<std::vector<FilePages>> new_pages;
    {
      const nb::gil_scoped_release unlocked;
      const std::lock_guard lock(mutex_);
      status = call();
      if (client_ && pages_version_ != client_->pages_version()) {
        pages_version_ = client_->pages_version();
        new_pages = client_->Pages();
      }
    }
    if (new_pages) status.Update(views_->Follow(*std::move(new_pages)));
    if (interruption_) throw *std::exchange(interruption_, std::nullopt);
    Check(status);
  }

  // From now on it is never destroyed, and its waits do not look for Ctrl-C.
  void OutliveInterpreter() {
    nb::find(*this).release();
    outlives_interpreter_ = true;
  }

  bool has_started_lookup = false;  // And has not waited since. Only for use within Call.

 private:
  bool IsInterrupted() {
    if (outlives_interpreter_) return false;
    if (interruption_) return Clock::now() > interrupted_at_ + kInterruptionGrace;
    const nb::gil_scoped_acquire locked;
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      return is_hopeless_.is_valid() && nb::cast<bool>(is_hopeless_());
    } catch (nb::python_error& error) {
      interruption_.emplace(std::move(error));
    }
    interrupted_at_ = Clock::now();
    return false;
  }

  const pid_t process_ = getpid();
  nb::callable is_hopeless_;  // Asked while connecting.
  std::mutex mutex_;
  std::optional<nb::python_error> interruption_;
  Clock::time_point interrupted_at_;
  bool outlives_interpreter_ = false;
  std::unique_ptr<InnerClient> client_;
  std::optional<ParameterViews> views_;
  int64_t pages_version_ = 0;  // That the views follow.
};

// Binds a method that returns a status, and whose arguments need no conversion.
template <typename... Arguments>
auto Plain(absl::Status (Client::*method)(Arguments...)) {
  return [method](PythonClient& self, Arguments... arguments) {
    self.Call([&] { return (self.get().*method)(arguments...); });
  };
}

template <typename Class>
auto WithReason(void (Class::*method)(const std::string&)) {
  return [method](PythonClient& self, const std::string& reason) {
    self.Call([&] {
      (self.get().*method)(reason);
      return absl::OkStatus();
    });
  };
}

void Connect(PythonClient* self, const std::filesystem::path& plan, int rank,
             const std::filesystem::path& credentials, Milliseconds connect_timeout,
             Milliseconds failure_timeout, nb::callable is_hopeless, int job,
             std::optional<uint64_t> default_seed, const std::filesystem::path& trace) {
  JobOptions options = {.plan = plan,
                        .connect_timeout = connect_timeout,
                        .failure_timeout = failure_timeout,
                        .credentials = credentials};
  options.trace = trace;
  new (self) PythonClient(options, rank, {.job = job, .default_seed = default_seed},
                          std::move(is_hopeless));
}

nb::object Parameter(PythonClient& self, int variable) {
  using Holder = std::shared_ptr<PrivateView>;
  auto* const view = new Holder(Take(self.views().Get(variable)));
  const nb::capsule owner(view, [](void* held) noexcept { delete static_cast<Holder*>(held); });
  return ViewOf<uint8_t>((*view)->bytes(), owner);
}

void PullRows(PythonClient& self, int variable, const Ids& ids, const AnyArray& rows) {
  self.Call([&]() -> absl::Status {
    // A lookup that was started may still be on its way.
    if (std::exchange(self.has_started_lookup, false)) RETURN_IF_ERROR(self.get().Wait());
    RETURN_IF_ERROR(self.get().PullRows(variable, {ids.data(), ids.size()}, BytesOf(rows)));
    return self.get().Wait();
  });
}

client::FeatureLookup StartLookup(PythonClient& self, const std::vector<GivenFeature>& given) {
  const std::vector<client::Feature> features = FeaturesOf(given);
  absl::StatusOr<client::FeatureLookup> lookup;
  self.Call([&] {
    self.has_started_lookup = true;
    return (lookup = self.get().StartLookup(features)).status();
  });
  return *std::move(lookup);
}

void ReadLookup(PythonClient& self, client::FeatureLookup& lookup,
                const std::vector<GivenColumns<>>& given) {
  const auto outputs = OutputsOf(given);
  self.Call([&] {
    self.has_started_lookup = false;
    return self.get().ReadLookup(lookup, outputs);
  });
}

absl::Status PushAll(InnerClient& client, const std::vector<int>& dense,
                     const std::vector<RowGradient>& by_rows, const std::vector<int>& absent) {
  absl::Status status;
  for (const int variable : dense) status.Update(client.Push(variable));
  for (const auto& [variable, ids, rows] : by_rows) {
    status.Update(client.PushRows(variable, {ids.data(), ids.size()}, BytesOf(rows)));
  }
  for (const int variable : absent) status.Update(client.Skip(variable));
  return status;
}

TrainerState StateOf(const RawTensors& tensors, int64_t position = 0) {
  TrainerState state = {.position = position};
  for (const auto& [name, tensor] : tensors) {
    state.tensors[name] = {std::get<0>(tensor), std::get<1>(tensor), BytesOf(std::get<2>(tensor))};
  }
  return state;
}

// One call, so that Ctrl-C cannot come between its parts and leave a step half taken.
void TakeStep(PythonClient& self, std::optional<int64_t> samples,
              const std::map<std::string, double>& scalars, const std::vector<int>& dense,
              const std::vector<RowGradient>& by_rows, const std::vector<int>& absent,
              const std::vector<int>& assigned, const GivenIds& next_ids,
              const RawTensors& resume_point) {
  const std::vector<client::TableIds> ahead = TableIdsOf(next_ids);
  const TrainerState after_step = StateOf(resume_point);
  self.Call([&]() -> absl::Status {
    InnerClient& client = self.get();
    RETURN_IF_ERROR(samples ? client.BeginStep(*samples) : client.BeginUncountedStep());
    absl::Status status;
    for (const auto& [name, value] : scalars) status.Update(client.PushScalar(name, value));
    for (const int variable : assigned) status.Update(client.Assign(variable));
    status.Update(PushAll(client, dense, by_rows, absent));
    if (!resume_point.empty()) status.Update(client.GiveResumePoint(after_step));
    status.Update(client.Pull());
    if (status.ok() && !ahead.empty()) status = client.PrefetchTables(ahead);
    if (status.ok()) return client.Wait();
    client.Abort(std::string(status.message()));
    return status;
  });
}

client::Preview TakePreview(PythonClient& self, std::optional<int64_t> samples, bool is_final,
                            const std::vector<int>& dense, const std::vector<RowGradient>& by_rows,
                            const std::vector<int>& absent, std::optional<int64_t> collectives) {
  absl::StatusOr<client::Preview> preview;
  self.Call([&]() -> absl::Status {
    InnerClient& client = self.get();
    RETURN_IF_ERROR(client.BeginPreview({samples, is_final, collectives}));
    absl::Status status = PushAll(client, dense, by_rows, absent);
    if (status.ok()) return (preview = client.EndPreview()).status();
    client.Abort(std::string(status.message()));
    return status;
  });
  return *std::move(preview);
}

nb::list RowsOfPreview(const client::Preview& preview) {
  nb::list all;
  for (const client::Preview::Rows& rows : preview.by_rows) {
    all.append(nb::make_tuple(
        rows.variable, ViewOf<const uint8_t>(std::as_bytes(std::span(rows.ids)), nb::find(preview)),
        ViewOf<const uint8_t>(rows.values, nb::find(preview))));
  }
  return all;
}

nb::object ReadKeys(PythonClient& self, int variable) {
  absl::StatusOr<std::vector<int64_t>> keys;
  self.Call([&] { return (keys = self.get().ReadKeys(variable)).status(); });
  return nb::bytearray(keys->data(), keys->size() * sizeof(int64_t));
}

nb::object ReadKeyedState(PythonClient& self, const std::string& persistable) {
  absl::StatusOr<std::vector<std::byte>> values;
  self.Call([&] { return (values = self.get().ReadColumn(persistable)).status(); });
  return nb::bytearray(values->data(), values->size());
}

void RetainKeys(PythonClient& self, int variable, const Ids& keys) {
  self.Call([&] { return self.get().RetainKeys(variable, {keys.data(), keys.size()}); });
}

void WriteRows(PythonClient& self, const std::string& persistable, const Ids& keys,
               const AnyConstArray& rows) {
  self.Call([&] {
    return self.get().WriteColumn(persistable, {keys.data(), keys.size()}, BytesOf(rows));
  });
}

bool AllReduce(PythonClient& self, const std::string& purpose, Reduction reduction,
               const ArrayOf<double>& values) {
  absl::StatusOr<bool> is_done;
  self.Call([&] {
    return (is_done = self.get().AllReduce(purpose, reduction, {values.data(), values.size()}))
        .status();
  });
  return *is_done;
}

void Broadcast(PythonClient& self, const RawTensors& tensors, client::BroadcastTime time) {
  const TrainerState state = StateOf(tensors);
  self.Call([&] { return self.get().Broadcast(state, time); });
}

nb::list TakeBroadcasts(PythonClient& self) {
  nb::list all;
  for (TensorFile& file : self.GetUnlessForked().TakeBroadcasts())
    all.append(TensorsOf(std::move(file)));
  return all;
}

void GiveState(PythonClient& self, int64_t position, const RawTensors& tensors, bool is_final) {
  const TrainerState state = StateOf(tensors, position);
  self.Call(
      [&] { return is_final ? self.get().GiveState(state) : self.get().GiveStateForNow(state); });
}

void GiveResumePoint(PythonClient& self, const RawTensors& tensors) {
  const TrainerState state = StateOf(tensors);
  self.Call([&] { return self.get().GiveResumePoint(state); });
}

// The map changes only within a call, so it is read within one.
std::optional<std::pair<std::string, std::string>> MapUnless(PythonClient& self,
                                                             const std::string& fingerprint) {
  std::optional<std::pair<std::string, std::string>> texts;
  self.Call([&] {
    const BlockMap& map = self.get().map();
    if (map.fingerprint != fingerprint) texts.emplace(BlockMapJson(map), BlockMapTable(map));
    return absl::OkStatus();
  });
  return texts;
}

nb::dict RestoredState(PythonClient& self) {
  nb::dict tensors;
  for (const auto& [name, tensor] : self.get().restored_state().tensors) {
    tensors[nb::cast(name)] = nb::make_tuple(tensor.dtype, tensor.shape,
                                             ViewOf<const uint8_t>(tensor.bytes, nb::find(self)));
  }
  return tensors;
}

void Close(PythonClient& self) {
  self.Call([&]() -> absl::Status {
    RETURN_IF_ERROR(self.get().Finish(/*await_others=*/true));
    return self.get().Close();
  });
}

void CloseAtExit(PythonClient& self, bool has_failed, std::vector<OwnPserver> own_pservers) {
  self.OutliveInterpreter();
  EndJobAtExit(self.get(), has_failed, std::move(own_pservers));
}

}  // namespace

void AddClient(nb::module_& module) {
  using Self = PythonClient&;
  AddLookups(module);
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::kSum)
      .value("min", Reduction::kMin)
      .value("max", Reduction::kMax);
  nb::enum_<ValueOrigin>(module, "ValueOrigin")
      .value("startup_program", ValueOrigin::kStartupProgram)
      .value("init_file", ValueOrigin::kInitFile)
      .value("training", ValueOrigin::kTraining)
      .value("changed_model", ValueOrigin::kChangedModel);
  nb::enum_<client::BroadcastTime>(module, "BroadcastTime")
      .value("next_all_reduce", client::BroadcastTime::kNextAllReduce)
      .value("next_step", client::BroadcastTime::kNextStep)
      .value("next_step_or_end", client::BroadcastTime::kNextStepOrEnd);
  nb::class_<client::Preview>(module, "Preview")
      .def_ro("dense", &client::Preview::dense)
      .def_prop_ro("by_rows", RowsOfPreview)
      .def_ro("trainers", &client::Preview::trainers)
      .def_ro("askers", &client::Preview::askers)
      .def_ro("first_asker", &client::Preview::first_asker)
      .def_ro("has_equal_samples", &client::Preview::has_equal_samples);
  nb::class_<PythonClient>(module, "Client")
      .def("__init__", Connect, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("job") = 0, nb::arg("default_seed") = nb::none(), nb::arg("trace") = "")
      .def("find", [](Self self, const std::string& name) { return Take(self.get().Find(name)); })
      .def("job_values",
           [](Self self, int variable) {
             return ViewOf<uint8_t>(self.get().Parameter(variable), nb::find(self));
           })
      .def("parameter", Parameter)
      .def("is_parameter_edited",
           [](Self self, int variable) { return self.views().IsEdited(variable); })
      .def("reset_parameter", [](Self self, int variable) { self.views().Reset(variable); })
      .def("snapshot_parameter", [](Self self, int variable) { self.views().Snapshot(variable); })
      .def("detach", [](Self self, int variable) { self.views().Detach(variable); })
      .def("gradient",
           [](Self self, int variable) {
             return ViewOf<uint8_t>(self.get().Gradient(variable), nb::find(self));
           })
      .def("pull_rows", PullRows)
      .def("read_rows",
           [](Self self, int variable, const Ids& ids, const AnyArray& rows) {
             self.Call([&] {
               return self.get().ReadRows(variable, {ids.data(), ids.size()}, BytesOf(rows));
             });
           })
      .def("start_lookup", StartLookup)
      .def("read_lookup", ReadLookup)
      .def("set_learning_rate", Plain(&Client::SetLearningRate))
      .def("offer", Plain(&Client::Offer))
      .def("take_step", TakeStep, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg("next_ids") = GivenIds(), nb::arg("resume_point") = RawTensors())
      .def("take_preview", TakePreview, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg("collectives") = nb::none())
      .def("awaited_after_collectives",
           [](Self self) { return self.GetUnlessForked().awaited_after_collectives(); })
      .def("combined",
           [](Self self, int variable) {
             return ViewOf<uint8_t>(self.get().Combined(variable), nb::find(self));
           })
      .def("step_total", [](Self self) { return self.GetUnlessForked().step_total(); })
      .def("broadcast", Broadcast)
      .def("take_broadcasts", TakeBroadcasts)
      .def("refresh", Plain(&Client::Refresh))
      .def("read",
           [](Self self, const std::string& name, int64_t offset, const AnyArray& values) {
             self.Call([&] { return self.get().Read(name, offset, BytesOf(values)); });
           })
      .def("write",
           [](Self self, const std::string& name, int64_t offset, const AnyConstArray& values) {
             self.Call([&] { return self.get().Write(name, offset, BytesOf(values)); });
           })
      .def("read_keys", ReadKeys)
      .def("read_keyed_state", ReadKeyedState)
      .def("retain_keys", RetainKeys)
      .def("write_rows", WriteRows)
      .def("all_reduce", AllReduce)
      .def("sum_over_step",
           [](Self self, const ArrayOf<double>& values) {
             self.Call([&] { return self.get().SumOverStep({values.data(), values.size()}); });
           })
      .def("steps", [](Self self) { return self.get().steps(); })
      .def("origin", [](Self self) { return self.get().origin(); })
      .def("learning_rate", [](Self self) { return self.GetUnlessForked().learning_rate(); })
      .def("traffic",
           [](Self self) {
             const Traffic traffic = self.GetUnlessForked().traffic();
             return std::tuple(traffic.sent_bytes, traffic.received_bytes);
           })
      .def("restored_state", RestoredState)
      .def("wants_state", [](Self self) { return self.GetUnlessForked().wants_state(); })
      .def("give_state", GiveState)
      .def("give_resume_point", GiveResumePoint)
      .def("note_irreplaceable", WithReason(&InnerClient::NoteIrreplaceable))
      .def("abort_for_restart", WithReason(&InnerClient::AbortForRestart))
      .def("map_unless", MapUnless)
      .def("ask_for_checkpoint", Plain(&Client::AskForCheckpoint))
      .def("postpone_checkpoint",
           [](Self self) { self.Call([&] { return self.get().PostponeCheckpoint(); }); })
      .def("is_checkpoint_urgent",
           [](Self self) { return self.GetUnlessForked().is_checkpoint_urgent(); })
      .def("flags",
           [](Self self) {
             const client::JobFlags& flags = self.get().flags();
             return std::tuple(flags.seed, flags.saves_by_default, flags.is_continued,
                               flags.replaces_trainers);
           })
      .def("await_checkpoint",
           [](Self self) { self.Call([&] { return self.get().AwaitCheckpoint(); }); })
      .def("close", Close)
      .def("close_at_exit", CloseAtExit)
      .def("abort", WithReason(&Client::Abort));
}

}  // namespace blockmap::python
