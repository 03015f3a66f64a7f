// Matrix products and their gradients.

// Eigen multiplies small matrices with loops whose order of summation follows the result's address.
#define EIGEN_GEMM_TO_COEFFBASED_THRESHOLD 0
#include <Eigen/Core>

#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

// A row-major array, or its transpose. `rows` and `columns` are those after transposing.
template <typename T>
struct Factor {
  const T* values;
  int64_t rows;
  int64_t columns;
  bool transposed;

  Factor Transpose() const { return {values, columns, rows, !transposed}; }
};

template <typename T>
void AddProduct(const Factor<T>& left, const Factor<T>& right, T alpha, T* sums) {
  using ByRows = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using ByColumns = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::ColMajor>;
  const auto as_matrix = [](const Factor<T>& factor, const auto& use) {
    if (factor.transposed) {
      use(Eigen::Map<const ByColumns>(factor.values, factor.rows, factor.columns));
    } else {
      use(Eigen::Map<const ByRows>(factor.values, factor.rows, factor.columns));
    }
  };
  Eigen::Map<ByRows> result(sums, left.rows, right.columns);
  as_matrix(left, [&](const auto& a) {
    as_matrix(right, [&](const auto& b) { result.noalias() += alpha * a * b; });
  });
}

// Out[m, n] = alpha * X[m, k] Y[k, n], for each pair of matrices that `batches` brings together.
struct Products {
  int64_t m = 1;
  int64_t k = 1;
  int64_t n = 1;
  bool transpose_x = false;
  bool transpose_y = false;
  double alpha = 1;
  Walk batches;
  Dims out_shape;

  // Calls visit(x, y, out) with the offset of each matrix.
  void ForEach(absl::FunctionRef<void(int64_t, int64_t, int64_t)> visit) const {
    batches.ForEachRun([&](const Run& run) {
      for (int64_t i = 0; i < run.count; ++i) {
        visit((run.x + i * run.x_step) * m * k, (run.y + i * run.y_step) * k * n,
              (run.out + i) * m * n);
      }
    });
  }
};

absl::Status InnerSizesDiffer(int64_t columns, int64_t rows) {
  return BadInput("it multiplies a matrix of ", Counted(columns, "column"), " by one of ",
                  Counted(rows, "row"));
}

// `mul` flattens each operand to one matrix.
class Flattening {
 public:
  explicit Flattening(Binder& op)
      : x_split_(op.Int("x_num_col_dims", 1)), y_split_(op.Int("y_num_col_dims", 1)) {}

  absl::StatusOr<Products> Of(std::span<const int64_t> x, std::span<const int64_t> y) const {
    if (x_split_ < 1 || x_split_ > std::ssize(x) || y_split_ < 1 || y_split_ > std::ssize(y)) {
      return BadInput("its inputs have too few dimensions for 'x_num_col_dims' ", x_split_,
                      " and 'y_num_col_dims' ", y_split_);
    }
    Products products{.m = Product(x.first(x_split_)),
                      .k = Product(x.subspan(x_split_)),
                      .n = Product(y.subspan(y_split_)),
                      .out_shape = ToDims(x.first(x_split_))};
    const int64_t y_rows = Product(y.first(y_split_));
    if (y_rows != products.k) return InnerSizesDiffer(products.k, y_rows);
    products.out_shape.insert(products.out_shape.end(), y.begin() + y_split_, y.end());
    return products;
  }

 private:
  int64_t x_split_;
  int64_t y_split_;
};

// `matmul` and `matmul_v2` multiply the last two dimensions and broadcast the others.
template <int kVersion>
class Batching {
 public:
  explicit Batching(Binder& op)
      : transpose_x_(op.Bool(kVersion == 1 ? "transpose_X" : "trans_x", false)),
        transpose_y_(op.Bool(kVersion == 1 ? "transpose_Y" : "trans_y", false)),
        alpha_(op.Float("alpha", 1)),
        scalar_shape_(op.ScalarShape("Out")) {
    if (op.Int("head_number", 1) != 1) {
      op.Refuse(BadInput("its attribute 'head_number' is not implemented"));
    }
  }

  absl::StatusOr<Products> Of(std::span<const int64_t> x, std::span<const int64_t> y) const {
    if (x.empty() || y.empty()) return BadInput("its inputs need at least one dimension");
    // A vector is a row on the left and a column on the right. Only `matmul` transposes one.
    const Dims left = x.size() == 1 ? Dims{1, x[0]} : ToDims(x);
    const Dims right = y.size() == 1 ? Dims{y[0], 1} : ToDims(y);
    Products products{.transpose_x = transpose_x_ && (kVersion == 1 || x.size() > 1),
                      .transpose_y = transpose_y_ && (kVersion == 1 || y.size() > 1),
                      .alpha = alpha_};
    products.m = left.rbegin()[products.transpose_x ? 0 : 1];
    products.k = left.rbegin()[products.transpose_x ? 1 : 0];
    products.n = right.rbegin()[products.transpose_y ? 1 : 0];
    const int64_t y_rows = right.rbegin()[products.transpose_y ? 0 : 1];
    if (y_rows != products.k) return InnerSizesDiffer(products.k, y_rows);
    ASSIGN_OR_RETURN(products.batches, Broadcast(std::span(left).first(left.size() - 2),
                                                 std::span(right).first(right.size() - 2)));
    products.out_shape = products.batches.shape;
    if (x.size() > 1 || products.m != 1) products.out_shape.push_back(products.m);
    if (y.size() > 1 || products.n != 1) products.out_shape.push_back(products.n);
    if (products.out_shape.empty()) products.out_shape = ToDims(scalar_shape_);
    if (right.size() == 2 && !products.transpose_x) {
      // A linear layer on a batch of sequences is one tall product.
      products.m *= Product(products.batches.shape);
      products.batches.shape.clear();
    }
    return products;
  }

 private:
  bool transpose_x_;
  bool transpose_y_;
  double alpha_;
  Shape scalar_shape_;
};

template <typename Rule>
Kernel MatrixProduct(Binder& op) {
  const Tensor* x = op.Input("X");
  const Tensor* y = op.Input("Y");
  const Rule rule(op);
  Tensor* out = op.Output("Out");
  return [=] {
    ASSIGN_OR_RETURN(const Products p, rule.Of(x->shape(), y->shape()));
    out->Resize(x->dtype(), p.out_shape);
    out->SetToZero();
    return VisitFloat(x->dtype(), [&]<typename T>(T) {
      p.ForEach([&](int64_t x_at, int64_t y_at, int64_t out_at) {
        AddProduct<T>({x->data<T>() + x_at, p.m, p.k, p.transpose_x},
                      {y->data<T>() + y_at, p.k, p.n, p.transpose_y}, p.alpha,
                      out->data<T>() + out_at);
      });
    });
  };
}

template <typename Rule>
Kernel MatrixProductGradient(Binder& op) {
  const Tensor* x = op.Input("X");
  const Tensor* y = op.Input("Y");
  const Tensor* out_grad = op.Input("Out@GRAD");
  op.Ignore({"Out"});
  const Rule rule(op);
  Tensor* x_grad = op.OptionalOutput("X@GRAD");
  Tensor* y_grad = op.OptionalOutput("Y@GRAD");
  return [=] {
    ASSIGN_OR_RETURN(const Products p, rule.Of(x->shape(), y->shape()));
    RETURN_IF_ERROR(CheckElements(*out_grad, p.out_shape, "the gradient"));
    if (x_grad != nullptr) ZerosLike(*x, *x_grad);
    if (y_grad != nullptr) ZerosLike(*y, *y_grad);
    return VisitFloat(x->dtype(), [&]<typename T>(T) {
      // The gradient of a transposed operand is the transposed product.
      const auto add = [&](const Factor<T>& left, const Factor<T>& right, bool transposed, T* to) {
        AddProduct<T>(transposed ? right.Transpose() : left, transposed ? left.Transpose() : right,
                      p.alpha, to);
      };
      p.ForEach([&](int64_t x_at, int64_t y_at, int64_t out_at) {
        const Factor<T> left{x->data<T>() + x_at, p.m, p.k, p.transpose_x};
        const Factor<T> right{y->data<T>() + y_at, p.k, p.n, p.transpose_y};
        const Factor<T> grad{out_grad->data<T>() + out_at, p.m, p.n, false};
        if (x_grad != nullptr)
          add(grad, right.Transpose(), p.transpose_x, x_grad->data<T>() + x_at);
        if (y_grad != nullptr) add(left.Transpose(), grad, p.transpose_y, y_grad->data<T>() + y_at);
      });
    });
  };
}

}  // namespace

void AddMatrixOps(OpTable& ops) {
  ops.insert({{"mul", MatrixProduct<Flattening>},
              {"mul_grad", MatrixProductGradient<Flattening>},
              {"matmul", MatrixProduct<Batching<1>>},
              {"matmul_grad", MatrixProductGradient<Batching<1>>},
              {"matmul_v2", MatrixProduct<Batching<2>>},
              {"matmul_v2_grad", MatrixProductGradient<Batching<2>>}});
}

}  // namespace blockmap
