/* The kernels over an instruction set's integer dot products, which quants/dot.h lists. DOT names them. */
#include "quants/tiles.h"

#if LANES > 4
#include "flash_shorts.h"
const byte_kernels DOT = {multiply_quants, unpack, interleave, attend_shorts};
#else
const byte_kernels DOT = {multiply_quants, unpack, interleave};
#endif
