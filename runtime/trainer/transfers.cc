#include "runtime/trainer/transfers.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "plan/plan.h"
#include "runtime/executor/distinct_ids.h"
#include "runtime/executor/elements.h"

namespace blockmap {
namespace {

using proto::VarType;

struct Served {
  int index;
  std::string name;
  DataType dtype;
  int64_t rows;
  int64_t row_elements;
  bool is_hashed;
};

absl::Status CheckGradient(const Served& variable, const Tensor& gradient, int64_t rows) {
  if (!gradient.has_value()) return BadInput("no op gave ", Quote(variable.name), " a gradient");
  if (gradient.dtype() == variable.dtype && gradient.elements() == rows * variable.row_elements) {
    return absl::OkStatus();
  }
  return BadInput("the gradient of ", Quote(variable.name), " is ", DataTypeName(gradient.dtype()),
                  " ", ShapeText(gradient.shape()), ", not ", Counted(rows, "row"), " of ",
                  variable.row_elements, " ", DataTypeName(variable.dtype));
}

Transfer Push(const Served& variable, const Op& op, Scope& scope) {
  return [=, &gradient = scope[op.Input("X")]](Client& client) {
    if (gradient.is_sparse) {
      return BadInput("the gradient of ", Quote(variable.name), " is declared dense, but is rows");
    }
    RETURN_IF_ERROR(CheckGradient(variable, gradient, variable.rows));
    // It is there already, unless its name held something larger on the way.
    const std::span<std::byte> buffer = client.Gradient(variable.index);
    if (gradient.bytes().data() != buffer.data()) absl::c_copy(gradient.bytes(), buffer.data());
    return client.Push(variable.index);
  };
}

Transfer PushRows(const Served& variable, const Op& op, Scope& scope) {
  const Tensor* pulled = op.Inputs("RowIds").empty() ? nullptr : &scope[op.Input("RowIds")];
  return
      [=, &gradient = scope[op.Input("X")], ids = std::vector<int64_t>()](Client& client) mutable {
        ids.clear();
        if (gradient.is_sparse) {
          for (const int64_t row : gradient.row_ids) {
            ids.push_back(pulled != nullptr ? pulled->data<int64_t>()[row] : row);
          }
        } else if (pulled != nullptr) {
          RETURN_IF_ERROR(ReadIntegers(*pulled, ids));
        }
        RETURN_IF_ERROR(CheckGradient(variable, gradient, std::ssize(ids)));
        return client.PushRows(variable.index, ids, gradient.bytes());
      };
}

Transfer PullRows(const Served& table, const Op& op, bool is_ahead, Scope& scope) {
  struct Lookup {
    std::string name;
    const Tensor* ids;
    Tensor* local_ids;
  };
  std::vector<Lookup> lookups;
  for (size_t i = 0; i < std::min(op.Inputs("Ids").size(), op.Outputs("LocalIds").size()); ++i) {
    const std::string& name = op.Inputs("Ids")[i];
    lookups.push_back({name, &scope[name], &scope[op.Outputs("LocalIds")[i]]});
  }
  return [=, pinned = op.GetInts("pinned_rows"), &rows = scope[op.Output("Rows")],
          &row_ids = scope[op.Output("RowIds")], distinct = DistinctIds(),
          ids = std::vector<int64_t>()](Client& client) mutable {
    distinct.Clear();
    for (const int64_t id : pinned) distinct.IndexOf(id);
    for (const Lookup& lookup : lookups) {
      if (absl::Status read = ReadIntegers(*lookup.ids, ids); !read.ok()) {
        return InContext(Quote(lookup.name), read);
      }
      lookup.local_ids->Resize(VarType::INT64, lookup.ids->shape());
      auto* local = lookup.local_ids->data<int64_t>();
      for (const int64_t id : ids) {
        if (!table.is_hashed && (id < 0 || id >= table.rows)) {
          return BadInput(Quote(lookup.name), " has id ", id, ", and table ", Quote(table.name),
                          " has the rows 0 to ", table.rows - 1);
        }
        *local++ = distinct.IndexOf(id);
      }
    }
    if (is_ahead) return client.PrefetchRows(table.index, distinct.ids());
    row_ids.Resize(VarType::INT64, std::array{distinct.size()});
    absl::c_copy(distinct.ids(), row_ids.data<int64_t>());
    rows.Resize(table.dtype, std::array{distinct.size(), table.row_elements});
    return client.PullRows(table.index, distinct.ids(), rows.bytes());
  };
}

Transfer PushScalars(const Op& op, Scope& scope) {
  std::vector<std::pair<std::string, const Tensor*>> scalars;
  for (const std::string& name : op.Inputs("X")) scalars.emplace_back(name, &scope[name]);
  return [=](Client& client) {
    for (const auto& [name, tensor] : scalars) {
      RETURN_IF_ERROR(client.PushScalar(name, tensor->scalar()));
    }
    return absl::OkStatus();
  };
}

Transfer SumOverTrainers(const Op& op, const int64_t& samples, Scope& scope) {
  const auto tensors = [&](std::span<const std::string> names) {
    std::vector<Tensor*> found;
    for (const std::string& name : names) found.push_back(&scope[name]);
    return found;
  };
  return [&samples, own = tensors(op.Inputs("X")), whole = tensors(op.Outputs("Out")),
          inverses = tensors(op.Outputs("InverseShare")),
          is_mean = op.GetInts("is_mean")](Client& client) -> absl::Status {
    const auto weight = static_cast<double>(samples);
    std::vector<double> values = {weight};
    for (size_t i = 0; i < own.size(); ++i) {
      for (int64_t element = 0; element < own[i]->elements(); ++element) {
        const std::byte* number =
            own[i]->data<std::byte>() + element * DataTypeBytes(own[i]->dtype());
        RETURN_IF_ERROR(
            ConvertElements(own[i]->dtype(), number, VarType::FP64, &values.emplace_back(), 1));
        if (is_mean[i] != 0) values.back() *= weight;
      }
    }
    RETURN_IF_ERROR(client.SumOverStep(values));
    std::span<double> rest = std::span(values).subspan(1);
    for (size_t i = 0; i < own.size(); ++i) {
      const std::span<double> sums = rest.first(own[i]->elements());
      rest = rest.subspan(sums.size());
      for (double& sum : sums) sum /= is_mean[i] != 0 ? values[0] : 1;
      whole[i]->Resize(own[i]->dtype(), own[i]->shape());
      RETURN_IF_ERROR(ConvertElements(VarType::FP64, sums.data(), whole[i]->dtype(),
                                      whole[i]->data<void>(), std::ssize(sums)));
    }
    for (Tensor* inverse : inverses) inverse->set_scalar(values[0] / weight);
    return absl::OkStatus();
  };
}

}  // namespace

bool IsTransfer(const Op& op) {
  return IsOneOf(op.type,
                 {kPushOp, kPushRowsOp, kPushScalarsOp, kPullOp, kPullRowsOp, kSumOverTrainersOp});
}

absl::StatusOr<Transfer> BindTransfer(const BlockMap& map, const Op& op, const int64_t& samples,
                                      Scope& scope, bool is_ahead) {
  if (op.type == kPushScalarsOp) return PushScalars(op, scope);
  if (op.type == kSumOverTrainersOp) {
    const size_t count = op.Inputs("X").size();
    if (op.Outputs("Out").size() == count && op.GetInts("is_mean").size() == count)
      return SumOverTrainers(op, samples, scope);
    return BadInput("op ", Quote(op.type), " lacks an Out or an is_mean for some X");
  }
  const std::string name = op.GetString("variable");
  const auto variable = std::ranges::find(map.variables, name, &Variable::name);
  if (variable == map.variables.end()) {
    return BadInput("op ", Quote(op.type), " names ", Quote(name), ", which is not in the map");
  }
  const Served served = {static_cast<int>(variable - map.variables.begin()),
                         name,
                         DataTypeNamed(variable->dtype).value_or(VarType::RAW),
                         variable->shape.empty() ? 1 : variable->shape[0],
                         variable->row_elements(),
                         variable->hashing.has_value()};
  if (op.type == kPushOp) return Push(served, op, scope);
  return op.type == kPushRowsOp ? PushRows(served, op, scope)
                                : PullRows(served, op, is_ahead, scope);
}

}  // namespace blockmap
