"""The declarations that precede every kernel: wrappers of single PTX instructions, and portable C++."""

from __future__ import annotations

TENSOR_CORE_ARCHITECTURE = 80
"""The first compute capability with `mma.m16n8k16`."""
OVERLAPPED_LAUNCH_ARCHITECTURE = 90

"""The first compute capability with programmatic dependent launch."""


def _define_function(signature: str, body: str, architecture: int = 0) -> str:
    """On a compute capability below `architecture`, the function's body is empty."""
    guarded_body = f"\n#if __CUDA_ARCH__ >= {10 * architecture}\n{body}\n#endif\n" if architecture else body
    return f"static __device__ __forceinline__ {signature} {{ {guarded_body} }}"


def _define_conversion(name: str, result: str, operand: str, modifiers: str, registers: str) -> str:
    return _define_function(
        f"{result} {name}({operand} x)", f'{result} y; asm("cvt.{modifiers} %0, %1;" : {registers}); return y;'
    )


def _define_mma(name: str, ptx_type: str) -> str:
    """c += a × b on one warp, for a of 16 × 16 and b of 16 × 8.

    With g = lane / 4 and t = lane % 4, each register holds the elements k and k + 1 of one row of a or column of b:
    a0 is (g, 2t), a1 (g + 8, 2t), a2 (g, 2t + 8) and a3 (g + 8, 2t + 8); b0 is (2t, g) and b1 (2t + 8, g).
    c holds (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
    """
    instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{ptx_type}.{ptx_type}.f32"
    registers = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
    inputs = ["a0", "a1", "a2", "a3", "b0", "b1"]
    outputs = ", ".join(f'"+f"(c[{index}])' for index in range(4))
    constraints = ", ".join(f'"r"({register})' for register in inputs)
    signature = f"void mma_{name}(float* c, {', '.join(f'unsigned {register}' for register in inputs)})"
    body = f'asm volatile("{instruction} {registers};" : {outputs} : {constraints});'
    return _define_function(signature, body, TENSOR_CORE_ARCHITECTURE)


PTX_WRAPPERS = "\n".join(
    [
        _define_conversion("from_float16", "float", "unsigned short", "f32.f16", '"=f"(y) : "h"(x)'),
        _define_conversion("to_float16", "unsigned short", "float", "rn.f16.f32", '"=h"(y) : "f"(x)'),
        _define_function(
            "unsigned subtract_float16x2(unsigned a, unsigned b)",
            'unsigned y; asm("sub.f16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b)); return y;',
        ),
        _define_mma("float16", "f16"),
        _define_mma("bfloat16", "bf16"),
        # NVRTC splits a plain 16-byte store into four scalar stores for some address expressions.
        _define_function(
            "void store_words(void* address, unsigned a, unsigned b, unsigned c, unsigned d)",
            'asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"'
            ' :: "l"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");',
        ),
        _define_function(
            "void prefetch(const void* address)", 'asm volatile("prefetch.global.L2 [%0];" :: "l"(address));'
        ),
        # The next kernel may start immediately: it also waits here before it accesses anything but weights.
        _define_function(
            "void wait_for_previous_kernel()",
            'asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");',
            OVERLAPPED_LAUNCH_ARCHITECTURE,
        ),
        _define_function("void* to_pointer(long long address)", "return __cvta_global_to_generic(address);"),
    ]
)
"""The only part of a kernel that a host compiler cannot build."""

PRELUDE = "\n".join(
    [
        "typedef long long i64;",
        "typedef unsigned long long u64;",
        "template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector { T elements[N]; };",
        "template <class T, class S> " + _define_function("T bitcast(S x)", "T y; memcpy(&y, &x, sizeof y); return y;"),
        "template <class T, int N> "
        + _define_function(
            "void store_vector(T* address, Vector<T, N> vector)",
            "if constexpr (sizeof vector < 16) { *(Vector<T, N>*)address = vector; } else { "
            "auto words = bitcast<Vector<unsigned, sizeof vector / 4>>(vector); "
            "for (int i = 0; i < sizeof vector / 4; i += 4) "
            "store_words((unsigned*)address + i, "
            "words.elements[i], words.elements[i + 1], words.elements[i + 2], words.elements[i + 3]); }",
        ),
        _define_function("i64 floordiv(i64 a, i64 b)", "return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;"),
        _define_function(
            "i64 resolve_argument(i64 argument)", "return argument < 0 ? __ldg((const i64*)-argument) : argument;"
        ),
        # status[0] is the ID of the first failed check, and status[1] the address of its report in host memory.
        _define_function(
            "void report_failure(i64* status, i64 check_id, i64 a, i64 b)",
            "if (atomicCAS((u64*)status, (u64)0, (u64)check_id) == 0) "
            "{ i64* report = (i64*)status[1]; report[0] = check_id; report[1] = a; report[2] = b; }",
        ),
    ]
)
