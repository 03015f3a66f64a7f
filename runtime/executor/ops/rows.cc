// Table lookups, and the ops that make and take selected rows. Rows are added up in the order in
// which they come.
#include <algorithm>

#include "runtime/executor/distinct_ids.h"
#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

constexpr int64_t kNoPadding = -1;

template <typename T>
void AddElements(const T* terms, int64_t count, T* sums) {
  std::transform(terms, terms + count, sums, sums, std::plus<Wrapping<T>>());
}

// What a lookup and its gradient share.
struct Lookup {
  explicit Lookup(Binder& op)
      : table(op.Input("W")),
        ids_tensor(op.Input("Ids", kOwnType)),
        padding(op.Int("padding_idx", kNoPadding)),
        is_sparse(op.Bool("is_sparse", false)) {
    // These tell Paddle's own pservers where the table lives.
    op.Ignore({"is_distributed", "remote_prefetch", "epmap", "table_names", "height_sections",
               "trainer_id", "slot", "table_class", "grad_inplace"});
    if (const std::string entry = op.String("entry"); !entry.empty() && entry != "none") {
      op.Refuse(BadInput("its attribute 'entry' is ", Quote(entry), ", which is not implemented"));
    }
  }

  bool IsPadding(int64_t id) const { return id == padding && padding != kNoPadding; }

  absl::Status ReadIds() {
    if (table->rank() != 2) return BadInput("its table is not a matrix");
    RETURN_IF_ERROR(ReadIntegers(*ids_tensor, ids));
    for (const int64_t id : ids) {
      if ((id < 0 || id >= table->shape()[0]) && !IsPadding(id)) {
        return BadInput("id ", id, " is outside its table of ", Counted(table->shape()[0], "row"));
      }
    }
    return absl::OkStatus();
  }

  const Tensor* table;
  const Tensor* ids_tensor;
  int64_t padding;
  bool is_sparse;
  std::vector<int64_t> ids;
};

// The ids of `lookup_table` end in a dimension of 1, which a row replaces.
template <int kVersion>
Kernel LookUp(Binder& op) {
  Tensor* out = op.Output("Out");
  return [=, lookup = Lookup(op)]() mutable {
    RETURN_IF_ERROR(lookup.ReadIds());
    const Tensor& table = *lookup.table;
    Dims shape = ToDims(lookup.ids_tensor->shape());
    if (kVersion == 1) {
      if (shape.empty() || shape.back() != 1) return BadInput("its ids' last dimension must be 1");
      shape.pop_back();
    }
    shape.push_back(table.shape()[1]);
    out->Resize(table.dtype(), shape);
    const int64_t row_bytes = shape.back() * DataTypeBytes(table.dtype());
    auto* row = out->data<std::byte>();
    for (const int64_t id : lookup.ids) {
      row = lookup.IsPadding(id)
                ? std::fill_n(row, row_bytes, std::byte{0})
                : std::copy_n(table.data<std::byte>() + id * row_bytes, row_bytes, row);
    }
    return absl::OkStatus();
  };
}

// As in Paddle, a dense gradient leaves the padding row out and a sparse one does not.
Kernel LookUpGradient(Binder& op) {
  const Tensor* out_grad = op.Input("Out@GRAD");
  Tensor* grad = op.Output("W@GRAD");
  return [=, lookup = Lookup(op), distinct = DistinctIds()]() mutable {
    RETURN_IF_ERROR(lookup.ReadIds());
    const int64_t width = lookup.table->shape()[1];
    RETURN_IF_ERROR(CheckElements(*out_grad, Dims{std::ssize(lookup.ids), width}, "the gradient"));
    if (lookup.is_sparse) {
      distinct.Clear();
      for (int64_t& id : lookup.ids) id = distinct.IndexOf(id);
      grad->row_ids = distinct.ids();
    }
    grad->is_sparse = lookup.is_sparse;
    grad->Resize(out_grad->dtype(),
                 Dims{lookup.is_sparse ? distinct.size() : lookup.table->shape()[0], width});
    grad->SetToZero();
    return VisitFloat(grad->dtype(), [&]<typename T>(T) {
      for (int64_t i = 0; i < std::ssize(lookup.ids); ++i) {
        if (!lookup.is_sparse && lookup.IsPadding(lookup.ids[i])) continue;
        AddElements(out_grad->data<T>() + i * width, width,
                    grad->data<T>() + lookup.ids[i] * width);
      }
    });
  };
}

// Adds `term` to `sum`, in which `place` finds each of its selected rows.
absl::Status AddTo(const Tensor& term, Tensor& sum, absl::FunctionRef<int64_t(int64_t)> place) {
  return VisitNumber(sum.dtype(), [&]<typename T>(T) {
    if (!term.is_sparse) {
      RETURN_IF_ERROR(CheckElements(term, sum.shape(), "each input"));
      AddElements(term.data<T>(), term.elements(), sum.data<T>());
      return absl::OkStatus();
    }
    if (sum.rank() == 0) return BadInput("it adds rows to a tensor that has none");
    const int64_t width = Product(std::span(sum.shape()).subspan(1));
    RETURN_IF_ERROR(CheckElements(term, Dims{std::ssize(term.row_ids), width}, "the rows"));
    for (int64_t i = 0; i < std::ssize(term.row_ids); ++i) {
      const int64_t row = place(term.row_ids[i]);
      if (row < 0 || row >= sum.shape()[0]) return BadInput("its dense inputs have no row ", row);
      AddElements(term.data<T>() + i * width, width, sum.data<T>() + row * width);
    }
    return absl::OkStatus();
  });
}

// The result is selected rows, each once, if all inputs are.
Kernel Sum(Binder& op) {
  const std::vector<const Tensor*> terms = op.Inputs("X", kMaybeRows);
  Tensor* out = op.Output("Out");
  return [=, distinct = DistinctIds()]() mutable {
    const auto dense = std::ranges::find(terms, false, &Tensor::is_sparse);
    if (dense != terms.end()) {
      ZerosLike(**dense, *out);
      for (const Tensor* term : terms) RETURN_IF_ERROR(AddTo(*term, *out, std::identity()));
      return absl::OkStatus();
    }
    Dims shape = ToDims(terms.front()->shape());
    if (shape.empty()) return BadInput("its selected rows have no dimension");
    distinct.Clear();
    for (const Tensor* term : terms) {
      for (const int64_t id : term->row_ids) distinct.IndexOf(id);
    }
    shape[0] = distinct.size();
    out->Resize(terms.front()->dtype(), shape);
    out->SetToZero();
    out->is_sparse = true;
    out->row_ids = distinct.ids();
    for (const Tensor* term : terms) {
      RETURN_IF_ERROR(AddTo(*term, *out, [&](int64_t id) { return distinct.IndexOf(id); }));
    }
    return absl::OkStatus();
  };
}

Kernel ValuesOfRows(Binder& op) {
  const Tensor* x = op.Input("X", kMaybeRows);
  Tensor* out = op.Output("Out");
  return [=] {
    out->CopyFrom(*x);
    out->is_sparse = false;
    return absl::OkStatus();
  };
}

}  // namespace

void AddRowOps(OpTable& ops) {
  ops.insert({{"lookup_table", LookUp<1>},
              {"lookup_table_grad", LookUpGradient},
              {"lookup_table_v2", LookUp<2>},
              {"lookup_table_v2_grad", LookUpGradient},
              {"sum", Sum},
              {"merge_selected_rows", Sum},
              {"get_tensor_from_selected_rows", ValuesOfRows}});
}

}  // namespace blockmap
