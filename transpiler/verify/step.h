// Checks the flow of a native pserver's step, from its receives to its serves.
#pragma once

#include "transpiler/verify/storage.h"
#include "transpiler/verify/trainer.h"

namespace blockmap::verify {

// Extends `block_of` from blocks and state to the gradients and temporaries of split variables.
void VerifyStep(const MapIndex& map, const Pushed& pushed, const PserverPrograms& programs,
                BlockOf& block_of);

}  // namespace blockmap::verify
