/* Runs the products in a file on the best instruction set, for CPUs that only an emulator has.
 * Each case: tokens, buffer size, a `matrix` whose pointers are offsets, the buffer, and x. */
#include "core.h"

#include <stdio.h>
#include <stdlib.h>

const char *moe_isa_name(int64_t);
void moe_use_isa(int64_t);

static void *take(size_t size) {
    void *data = malloc(size);
    if (fread(data, 1, size, stdin) != size) exit(0);
    return data;
}

int main(void) {
    moe_use_isa(0);
    fputs(moe_isa_name(0), stderr);
    for (;;) {
        int64_t *head = take(16), tokens = head[0];
        matrix *m = take(sizeof(matrix));
        uint8_t *buffer = take(head[1]);
        const uint8_t **parts[] = {&m->data, &m->scales, &m->zeros, &m->row_groups};
        for (int i = 0; i < 4; i++)
            if (*parts[i]) *parts[i] = buffer + (uintptr_t)*parts[i];
        int64_t outputs = outputs_of(m), inputs = m->rows * m->cols / outputs, n = tokens * outputs;
        float *x = take(4 * tokens * inputs), *y = malloc(16 * n);
        moe_linear(m, 1, x, tokens, inputs, 0, y, outputs, 1);
        /* Then the other kernels, on copies of the product. */
        active_isa->swiglu(memcpy(y + n, y, 4 * n), y, n);
        active_isa->exponentiate(memcpy(y + 2 * n, y, 4 * n), n, -INFINITY);
        active_isa->rms_norm(y, y, 1e-6f, y + 3 * n, n);
        fwrite(y, 16, n, stdout);
    }
}
