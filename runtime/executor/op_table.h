// How the executor finds an op. It knows none of them: ops/ builds on it, and supplies this table.
#pragma once

#include "runtime/executor/binder.h"

namespace blockmap {

const OpTable& AllOps();

}  // namespace blockmap
