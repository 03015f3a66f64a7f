#include "runtime/executor/ops/ops.h"

#include "runtime/executor/op_table.h"

namespace blockmap {

const OpTable& AllOps() {
  static const OpTable kOps = [] {
    OpTable ops;
    for (const auto add : {AddActivationOps, AddBinaryOps, AddControlOps, AddFillOps, AddJoinOps,
                           AddLossOps, AddMatrixOps, AddRandomOps, AddRankingOps, AddReduceOps,
                           AddReshapeOps, AddRowOps, AddScaleOps, AddSoftmaxOps}) {
      add(ops);
    }
    return ops;
  }();
  return kOps;
}

}  // namespace blockmap
