/* Preloaded into Triton. Its Python backend starts an interpreter that ignores the environment, and
 * so takes file names to be ASCII unless the process has chosen a locale already. */
#include <locale.h>

__attribute__((constructor)) static void use_utf8(void) { setlocale(LC_CTYPE, "C.UTF-8"); }
