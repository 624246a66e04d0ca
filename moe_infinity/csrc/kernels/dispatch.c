/* Choose the instruction set. */
#include "core.h"

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "extensions.h"

extern const isa isa_portable, isa_avx2, isa_avx512, isa_neon;
extern const byte_kernels bytes_portable, bytes_avx2, bytes_avx_vnni, bytes_avx512,
    bytes_avx512_vnni, bytes_neon, bytes_dotprod, bytes_i8mm;
extern const pair_kernels pairs_avx512, pairs_amx;

instruction_set cpu = {"portable", &isa_portable, &bytes_portable, 0};

#ifdef EMULATE
#define HAS(feature) 1
#define MAY_USE_TILES 1
#else
#define HAS __builtin_cpu_supports
#define MAY_USE_TILES !syscall(SYS_arch_prctl, 0x1023, 18) /* ask Linux for the tiles' state */
#endif

/* Those that this CPU runs, the best last. */
static int usable(instruction_set *found) {
    instruction_set *next = found;
    *next++ = (instruction_set){"portable", &isa_portable, &bytes_portable, 0};
#if defined(__x86_64__)
    int avx2 = HAS("avx2") && HAS("fma"), avx512 = HAS("avx512f") && HAS("avx512bw");
    if (avx2) *next++ = (instruction_set){"avx2", &isa_avx2, &bytes_avx2, 0};
#if EXTENSIONS
    if (avx2 && HAS("avxvnni"))
        *next++ = (instruction_set){"avx2+vnni", &isa_avx2, &bytes_avx_vnni, 0};
#endif
    if (avx512) *next++ = (instruction_set){"avx512", &isa_avx512, &bytes_avx512, 0};
#if EXTENSIONS
    if (!avx512 || !HAS("avx512vnni")) return (int)(next - found);
    *next++ = (instruction_set){"avx512+vnni", &isa_avx512, &bytes_avx512_vnni, 0};
    if (HAS("avx512bf16"))
        *next++ = (instruction_set){"avx512+bf16", &isa_avx512, &bytes_avx512_vnni, &pairs_avx512};
    if (HAS("amx-bf16") && MAY_USE_TILES)
        *next++ = (instruction_set){"avx512+amx", &isa_avx512, &bytes_avx512_vnni, &pairs_amx};
#endif
#elif defined(__aarch64__)
    *next++ = (instruction_set){"neon", &isa_neon, &bytes_neon, 0};
#if EXTENSIONS
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
        *next++ = (instruction_set){"neon+dotprod", &isa_neon, &bytes_dotprod, 0};
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM)
        *next++ = (instruction_set){"neon+i8mm", &isa_neon, &bytes_i8mm, 0};
#endif
#endif
    return (int)(next - found);
}

const char *moe_isa_name(int64_t index) {
    instruction_set found[8];
    int count = usable(found);
    return index < count ? found[count - 1 - index].name : 0;
}

void moe_use_isa(int64_t index) {
    instruction_set found[8];
    int64_t last = usable(found) - 1;
    cpu = found[MAX(0, last - index)];
}
