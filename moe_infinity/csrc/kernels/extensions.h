/* Whether to build the kernels for VNNI, bfloat16, AMX and Arm's dot products. */
#if defined(__linux__) && __GNUC__ >= 11 && !defined(__clang__)
#define EXTENSIONS 1
#else
#define EXTENSIONS 0
#endif

/* The tests run x86's kernels on any CPU, with -DEMULATE and their own intrinsics. */
#ifdef EMULATE
#define TARGET(features)
#define END_TARGET
#elif defined(__clang__)
#define PRAGMA(text) _Pragma(#text)
#define TARGET(features)                                                                           \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET _Pragma("clang attribute pop")
#else
#define PRAGMA(text) _Pragma(#text)
#define TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif

#ifdef EMULATE
#include "x86_emulation.h"
#elif defined(__x86_64__)
#include <immintrin.h>
#endif
