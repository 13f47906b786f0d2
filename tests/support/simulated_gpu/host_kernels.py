"""Runs CUDA C on the host: g++ compiles it with a shim, in which the threads of a block are fibers."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache

from tenonrt.plugin import FLOAT_FUNCTIONS
from tenonrt_cuda.codegen.intrinsics import PTX_WRAPPERS
from tenonrt_cuda.codegen.writer import BLOCK_SIZE, ENTRY_POINT
from tests.support.simulated_gpu.simulator import SIMULATOR

# A fiber runs until its next warp or block barrier. All threads of that warp or block must reach the same type.
_SCHEDULER = f"""
#include <ucontext.h>
extern "C" {{
struct Index {{ unsigned x; }} threadIdx, blockIdx, gridDim;
unsigned long long exchange[2][{BLOCK_SIZE}][3];
unsigned char exchange_count[{BLOCK_SIZE}];
enum State {{ FINISHED, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DIVERGED }};
static ucontext_t scheduler_context, fibers[{BLOCK_SIZE}];
static char stacks[{BLOCK_SIZE}][1 << 17];
static void (*body)(long long*);
static long long* arguments;
static State state;
static bool is_fiber;
static void start() {{ body(arguments); state = FINISHED; }}
static void wait_at(State barrier) {{
  if (is_fiber) state = barrier, swapcontext(&fibers[threadIdx.x], &scheduler_context); else state = DIVERGED;
}}
void __syncthreads() {{ wait_at(AT_BLOCK_BARRIER); }}
void __syncwarp() {{ wait_at(AT_WARP_BARRIER); }}
static void create_fiber(unsigned index) {{
  ucontext_t* fiber = &fibers[index];
  if (!fiber->uc_link) getcontext(fiber);
  fiber->uc_stack = {{stacks[index], 0, sizeof stacks[0]}};
  fiber->uc_link = &scheduler_context;
  exchange_count[index] = 0;
  makecontext(fiber, start, 0);
}}
static State run_warp(unsigned first) {{
  State shared_state;
  do for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {{
    swapcontext(&scheduler_context, &fibers[threadIdx.x]);
    if (threadIdx.x > first && state != shared_state) return DIVERGED;
    shared_state = state;
  }} while (shared_state == AT_WARP_BARRIER);
  return shared_state;
}}
static State run_block() {{
  for (unsigned index = 0; index < {BLOCK_SIZE}; ++index) create_fiber(index);
  State shared_state;
  do for (unsigned first = 0; first < {BLOCK_SIZE}; first += 32) {{
    State reached = run_warp(first);
    if (reached == DIVERGED || (first && reached != shared_state)) return DIVERGED;
    shared_state = reached;
  }} while (shared_state == AT_BLOCK_BARRIER);
  return shared_state;
}}
int launch(void (*kernel)(long long*), long long* values, unsigned blocks, int has_barriers) {{
  body = kernel, arguments = values, gridDim.x = blocks, is_fiber = has_barriers, state = FINISHED;
  for (blockIdx.x = 0; blockIdx.x < blocks && state == FINISHED; ++blockIdx.x) {{
    if (is_fiber) state = run_block();
    else for (threadIdx.x = 0; threadIdx.x < {BLOCK_SIZE}; ++threadIdx.x) body(arguments);
  }}
  return state;
}}
}}"""
_MATH = [
    name.replace("arc", "a") + width
    for name in [*FLOAT_FUNCTIONS, "fabs", "pow", "fmod", "fma", "fmax"]
    for width in ("", "f")
]
_SHIM = "\n".join(
    [
        *(f"#define {word}" for word in ("__global__", "__device__", "__forceinline__", "__launch_bounds__(...)")),
        *(f"#define {name} __builtin_{name}" for name in sorted([*_MATH, "memcpy"])),
        "#define __shared__ static",
        "#ifdef __aarch64__\n#define _Float16 __fp16\n#endif",
        'extern "C" { extern struct Index { unsigned x; } threadIdx, blockIdx, gridDim; }',
        "#define __expf expf",
        "#define __ldg *",
        f'extern "C" {{ extern unsigned long long exchange[2][{BLOCK_SIZE}][3]; }}',
        'extern "C" { extern unsigned char exchange_count[]; }',
        """
extern "C" { void __syncthreads(); void __syncwarp(); }
static float from_float16(unsigned short x) { _Float16 y; memcpy(&y, &x, 2); return y; }
static float from_bfloat16(unsigned short x) { unsigned bits = x * 65536u; float y; memcpy(&y, &bits, 4); return y; }
static unsigned short to_float16(float x) { _Float16 y = x; unsigned short z; memcpy(&z, &y, 2); return z; }
static unsigned subtract_float16x2(unsigned a, unsigned b) {
  unsigned low = to_float16(from_float16(a) - from_float16(b));
  return low | to_float16(from_float16(a >> 16) - from_float16(b >> 16)) << 16;
}
struct alignas(16) Words { unsigned x[4]; };
template <class... T> void store_words(void* address, T... x) { *(Words*)address = {x...}; }
static void prefetch(const void* address) { (void)*(const volatile char*)address; }
static void wait_for_previous_kernel() {}
static void* to_pointer(long long address) { return (void*)address; }
template <class T> T atomicCAS(T* address, T old, T x) {
  T previous = *address; if (previous == old) *address = x; return previous;
}
template <class T> T atomicAdd(T* address, T x) { T previous = *address; *address += x; return previous; }
// Returns the warp's values. Two tables alternate, so one barrier is enough.
template <class T> auto publish(T x) {
  auto table = exchange[exchange_count[threadIdx.x]++ % 2];
  memcpy(table[threadIdx.x], &x, sizeof x); __syncwarp();
  return table + threadIdx.x / 32 * 32;
}
template <class T> T __shfl_xor_sync(unsigned, T x, int lane_mask) {
  memcpy(&x, publish(x)[(threadIdx.x ^ lane_mask) % 32], sizeof x); return x;
}
struct Fragments { unsigned a[4], b[2]; };
static void multiply_tiles(float (*widen)(unsigned short), float* c, Fragments fragments) {
  auto warp = publish(fragments);
  for (int index = 0; index < 4; ++index) {
    int row = threadIdx.x % 32 / 4 + index / 2 * 8, column = threadIdx.x % 4 * 2 + index % 2;
    for (int k = 0; k < 16; ++k) {
      unsigned a = ((Fragments*)warp[row % 8 * 4 + k % 8 / 2])->a[row / 8 + k / 8 * 2];
      unsigned b = ((Fragments*)warp[column * 4 + k % 8 / 2])->b[k / 8];
      c[index] += widen(a >> k % 2 * 16) * widen(b >> k % 2 * 16);
    }
  }
}
template <class... T> void mma_float16(float* c, T... x) { multiply_tiles(from_float16, c, {x...}); }
template <class... T> void mma_bfloat16(float* c, T... x) { multiply_tiles(from_bfloat16, c, {x...}); }
""",
    ]
)
_CALLER = f"""
template <class... T> static void call(void (*f)(T...), long long* values) {{
  struct Ordered {{ Ordered(void (*f)(T...), T... x) {{ f(x...); }} }};
  Ordered{{f, (T)*values++...}};
}}
template <class... T> static int count(void (*)(T...)) {{ return sizeof...(T); }}
extern "C" void entry(long long* values) {{ call({ENTRY_POINT}, values); }}
extern "C" int count_parameters() {{ return count({ENTRY_POINT}); }}
"""
_get_build_directory = cache(tempfile.TemporaryDirectory)


def _build_shared_library(text, *options):
    with tempfile.NamedTemporaryFile(dir=_get_build_directory().name, suffix=".so", delete=False) as file:
        command = ["g++", "-xc++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-ffp-contract=off", "-"]
        process = subprocess.run([*command, "-o", file.name, *options], input=text, text=True, capture_output=True)
    assert process.returncode == 0, process.stderr + text
    return file.name


@cache
def _load_scheduler():
    return ctypes.CDLL(_build_shared_library(_SCHEDULER, "-O1"), ctypes.RTLD_GLOBAL)


def record_source(source, architecture):
    """Replaces NVRTC. It records `source`, so that a test can compile it with the real NVRTC."""
    SIMULATOR.sources[source] = None
    return source.encode()


class Function:
    """A kernel, which is built at its first run. A misaligned vector access traps, as on a GPU."""

    def __init__(self, source):
        self.ptr = self
        self._source = source
        self._library = None

    def launch(self, block_count, arguments, stream):
        assert 0 < block_count < 1 << 31 and {*map(type, arguments)} == {int}
        SIMULATOR.sources[self._source] = None
        SIMULATOR.submit(stream, "kernel", stream, lambda: self._run(block_count, arguments))

    def _run(self, block_count, arguments):
        launch = _load_scheduler().launch
        if self._library is None:
            text = self._source.replace(PTX_WRAPPERS, _SHIM) + _CALLER
            sanitizer_options = "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"
            self._library = ctypes.CDLL(
                _build_shared_library(text, "-O0", *sanitizer_options, "-nostdlib", "-lm", "-lgcc")
            )
        assert self._library.count_parameters() == len(arguments)
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        has_groups = max(arguments[-2], *map(int, re.findall(r"group_size = (\d+)", self._source)), 1) > 1
        state = launch(self._library.entry, values, block_count, has_groups)
        assert state == 0, "threads diverged at a barrier"
