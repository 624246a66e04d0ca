/* The kernels, written once over the primitives of whichever instruction set includes this. */
#include "elementwise.h"
#include "prepare.h"

#include "floats.h"
#include "quants/unpacked.h"
#include "stream.h"

#include "encodings.h"
#include "panel.h"

#include "flash.h"
#include "matmul.h"
#include "scan.h"

const isa ISA = {
    .narrow_format = narrow_format,
    .prepare = prepare,
    .multiply = multiply,
    .decode_row = decode_row,
    .activate = activate,
    .softmax = softmax,
    .dot = dot,
    .rms_norm = rms_norm,
    .add_scaled = add_scaled,
    .round_to_f16 = round_to_f16,
    .attend = attend,
    .convolve = convolve,
    .scan_head = scan_head,
};
