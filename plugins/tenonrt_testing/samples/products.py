"""MatMul, Gemm, Einsum and Det."""

from tenonrt_testing import Sample, tensor

BEYOND_FLOAT64 = 2**53 + 1
EQUATIONS: dict[str, list[tuple[int, ...]]] = {
    "ij,jk->ik": [(3, 5), (5, 2)],
    "bhqd, bhkd -> bhqk": [(2, 3, 4, 5), (2, 3, 1, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (1, 5, 4, 2)],
    "i...j->j...": [(2, 3, 1, 4)],
    "ba": [(2, 3)],
    "aB": [(2, 3)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "iii,i->i": [(3, 3, 3), (3,)],
    "i,j": [(3,), (2,)],
    "i,i": [(7,), (7,)],
    ",i->i": [(), (3,)],
    "ij,kl,jk->il": [(2, 3), (4, 2), (3, 4)],
    "ij,ij,ij->": [(2, 3), (2, 3), (2, 3)],
    "abc,cd->d": [(2, 3, 2), (2, 3)],
    "ij,jk->ki": [(2, 0), (0, 3)],
    "ij,ij->i": [(2, 1), (2, 3)],
}

SAMPLES = [
    *(
        Sample("MatMul", tensor(*left), tensor(*right))
        for left, right in [
            ((5, 7), (7, 3)),
            ((7,), (7,)),
            ((2, 1, 3, 4), (5, 4, 2)),
            ((4,), (2, 4, 3)),
            ((2, 3, 4), (4,)),
        ]
    ),
    Sample("MatMul", tensor(0, 3), tensor(3, 2)),
    Sample("MatMul", tensor(2, 0), tensor(0, 3)),
    Sample("MatMul", [[BEYOND_FLOAT64]], [[3]]).over("int64", "uint64"),
    Sample("MatMul", tensor(2, 3), tensor(2, 3)).refused("inner sizes"),
    Sample("MatMul", tensor(), tensor(1)).refused("rank"),
    Sample("Gemm", tensor(3, 5), tensor(5, 2)),
    *(Sample("Gemm", tensor(5, 3), tensor(2, 5), tensor(*shape), transA=1, transB=1) for shape in [(), (2,), (3, 1)]),
    Sample("Gemm", tensor(3, 5), tensor(5, 2), tensor(3, 2), alpha=0.5, beta=2.0),
    Sample("Gemm", tensor(2, 0), tensor(0, 3), tensor(3)),
    Sample("Gemm", tensor(2, 5, 3), tensor(5, 4), tensor(4), transA=1).opsets(29),
    Sample("Gemm", tensor(5), tensor(5, 4), transA=1).opsets(29),
    Sample("Gemm", [[BEYOND_FLOAT64]], [[1]], [[1]], alpha=2.0, beta=-1.0)
    .over("int64")
    .gives([[2 * BEYOND_FLOAT64 - 1]], because="Y = alpha * A * B + beta * C"),
    Sample("Gemm", tensor(1, 2, 3), tensor(3, 2)).opsets(11, 28).refused("rank 2"),
    Sample("Gemm", tensor(1, 3), tensor(3, 2), tensor(2, 2)).refused("does not broadcast"),
    *(Sample("Einsum", *(tensor(*shape) for shape in shapes), equation=text) for text, shapes in EQUATIONS.items()),
    Sample("Einsum", tensor(2, 3), tensor(2), equation="ij,j").refused("'j' must be equal or 1, but are 3 and 2"),
    Sample("Einsum", tensor(2, 3), equation="ii").refused("diagonal"),
    Sample("Einsum", tensor(2, 3), equation="i").refused("rank 2"),
    Sample("Einsum", tensor(2), equation="i,i").refused("terms"),
    Sample("Einsum", tensor(2), equation="1").refused("letters"),
    *(Sample("Einsum", tensor(2), equation=text).refused("output") for text in ("i->j", "i->ii")),
    Sample("GroupedMatMul", tensor(5, 3), tensor(4, 3, 2), tensor(5, 2, low=0)),
    Sample("GroupedMatMul", tensor(2, 3), tensor(3, 5, 3), [[2, 2], [0, 2]], tensor(3, 5), transB=1),
    Sample("GroupedMatMul", tensor(0, 3), tensor(2, 3, 2), tensor(0, 2)),
    *(
        Sample("GroupedMatMul", tensor(1, 3), tensor(2, 3, 2), [[group]]).refused(f"index {group} is .* of size 2")
        for group in (2, -1)
    ),
    *(Sample("Det", tensor(*shape)) for shape in [(1, 1), (3, 3), (2, 1, 4, 4), (0, 2, 2)]),
    Sample("Det", [[1, 2], [2, 4]]),
    Sample("Det", tensor(2, 3)).refused("rows and of columns"),
]
