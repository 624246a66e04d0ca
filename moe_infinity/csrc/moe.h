/* The C core's whole interface. Python reads these files too, through cffi, so they hold nothing
 * but declarations.
 *
 * Shapes: T tokens, S sequences, H hidden size, I expert width, E experts, K experts per token,
 * D head size. Strides count floats, unless they say otherwise. */
#pragma once

#include <stdint.h>

#include "interface/machine.h"
#include "interface/weights.h"
#include "interface/cache.h"
#include "interface/readers.h"
#include "interface/state.h"
#include "interface/ops.h"
#include "interface/program.h"
#include "interface/kernels.h"
