#include "transpiler/simplify/simplify.h"

namespace blockmap {

void SeparateRnnWeights(Program& startup) {
  std::erase_if(startup.top().ops, [](const Op& op) {
    return op.type == "coalesce_tensor" && op.GetBool("copy_data") &&
           std::ranges::equal(op.Inputs("Input"), op.Outputs("Output"));
  });
}

}  // namespace blockmap
