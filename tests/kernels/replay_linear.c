/* Runs the products on standard input, for CPUs that only an emulator has. The argument is an
 * instruction set's name. Each case: tokens, buffer size, whether to narrow, a `matrix` whose
 * pointers are offsets, the buffer, and x. */
#include "core.h"

#include <stdio.h>

static void *take(size_t size) {
    void *data = malloc(size);
    if (fread(data, 1, size, stdin) != size) exit(0);
    return data;
}

int main(int count, char **arguments) {
    int64_t index = 0;
    while (moe_isa_name(index) && strcmp(moe_isa_name(index), arguments[count - 1])) index++;
    if (!moe_isa_name(index)) return 1;
    moe_use_isa(index);
    for (;;) {
        int64_t *head = take(24), tokens = head[0];
        matrix *m = take(sizeof(matrix));
        uint8_t *buffer = take(head[1]);
        const uint8_t **parts[] = {&m->data, &m->scales, &m->zeros, &m->row_groups};
        for (int i = 0; i < 4; i++)
            if (*parts[i]) *parts[i] = buffer + (uintptr_t)*parts[i];
        int64_t n = tokens * outputs_of(m);
        float *x = take(4 * tokens * inputs_of(m)), *y = malloc(16 * n);
        moe_narrow(head[2]);
        moe_linear(&(linear){m, 1, outputs_of(m), 0}, x, tokens, y);
        /* Then the other kernels, on the product. */
        const activation swiglu = plain(SILU, 1);
        cpu.vectors->activate(&swiglu, y, y, y + n, n);
        cpu.vectors->softmax(memcpy(y + 2 * n, y, 4 * n), n);
        cpu.vectors->rms_norm(y, y, 1e-6f, y + 3 * n, n);
        fwrite(y, 16, n, stdout);
    }
}
