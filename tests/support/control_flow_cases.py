"""Models whose branches, loop states or sequences change shape. Each case is a model and its runs."""

import numpy as np

from tests.support.compiler import build_model, generate_floats
from tests.support.models import to_int64

_CONSTANTS = {
    "zero": to_int64(0),
    "one": to_int64(1),
    "two": to_int64(2),
    "last": to_int64(-1),
    "axis0": to_int64([0]),
    "axis1": to_int64([1]),
    "minus1": to_int64([-1]),
    "end": to_int64([2**63 - 1]),
    "origin": np.array(0, np.float32),
}
_LOOP_INPUTS = "int64 i, bool on"
_LIST = "seq(float[])"


def build_case_model(text, **weights):
    """Adds those of the common constants that `text` names."""
    words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return build_model(text, **{name: array for name, array in _CONSTANTS.items() if name in words}, **weights)


def generate_runs(*sizes, width=3):
    """Each of `sizes` is the row count of `x` and the value of `count`."""
    return [{"x": generate_floats(rows, width), "count": to_int64(count)} for rows, count in sizes]


def build_case(body, outputs="float[] y", sizes=((2, 5), (1, 1), (3, 0), (0, 2), (40, 60)), **weights):
    text = f"(float[n,3] x, int64 count) => ({outputs}) {{ {body} }}"
    return lambda: (build_case_model(text, **weights), generate_runs(*sizes))


NONEMPTY = ((2, 5), (1, 1), (40, 60))
NONEMPTY_ROWS = (*NONEMPTY, (3, 0))
INDICES = ((6, 0), (6, 1), (6, -1), (6, -2), (6, 2))

BRANCH_CASES = {
    "if": build_case(
        """c = Greater(count, one)  p, q = If (c) <
        then_branch = t () => (float[] a, float[] b) { a = Concat <axis=0> (x, x)  b = ReduceSum(x, axis0) },
        else_branch = e () => (float[] d, float[] f) { d = Transpose(x)  f = ReduceMean(w, axis0) }>
        y = Exp(p)  z = Neg(q)""",
        "float[] y, float[] z",
        w=(2, 3),
    ),
    "if-empty": build_case(
        """size = Size(x)  is_empty = Equal(size, zero)  keep = If (is_empty) <
        then_branch = t () => (int64[] a) { a = Identity(nothing) },
        else_branch = e () => (int64[] b) { s = ReduceSum <keepdims=0> (x, axis1)  m = Greater(s, origin)
            found = NonZero(m)  b = Squeeze(found, axis0) }>
        y = Gather(x, keep)""",
        nothing=to_int64([]),
    ),
    "if-weights": build_case(
        """c = Greater(count, one)  p = If (c) <then_branch = t () => (float[] a) { a = Identity(w) },
        else_branch = e () => (float[] b) { b = Identity(v) }>  y = MatMul(p, u)""",
        w=(2, 3),
        v=(7, 3),
        u=(3, 5),
    ),
    "if-nested": build_case(
        """c = Greater(count, zero)  y = If (c) <
        then_branch = t () => (float[] a) { d = Greater(count, two)  r = If (d) <
            then_branch = tt () => (float[] aa) { aa = Concat <axis=1> (x, x) },
            else_branch = te () => (float[] ab) { ab = Slice(x, axis1, end) }>  a = Tanh(r) },
        else_branch = e () => (float[] b) { b = Neg(x) }>"""
    ),
}

LOOP_CASES = {
    "append": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  f = Cast <to=1> (i)  row = Mul(x, f)  t = Concat <axis=0> (s, row) }}>"""
    ),
    "append-to-empty": build_case(
        f"""y = Loop (count, , empty) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  f = Cast <to=1> (i)  row = Mul(x, f)  u = Concat <axis=0> (s, row)
        t = Concat <axis=0> (u, w) }}>""",
        empty=np.zeros((0, 3), np.float32),
        w=(2, 3),
    ),
    "append-columns": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  tail = Slice(s, minus1, end, axis1)  new = Cos(tail)  t = Concat <axis=1> (s, new) }}>"""
    ),
    "append-selection": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  f = Cast <to=1> (i)  limit = Sin(f)  total = ReduceSum <keepdims=0> (x, axis1)
        m = Greater(total, limit)  rows = Compress <axis=0> (x, m)  t = Concat <axis=0> (s, rows) }}>"""
    ),
    "prepend": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  u = Sin(s)  t = Concat <axis=0> (x, u) }}>"""
    ),
    "shrink-and-swap": build_case(
        f"""y, z = Loop (count, , x, w) <body = b ({_LOOP_INPUTS}, float[] p, float[] q)
        => (bool again, float[] r, float[] s) {{ again = Identity(on)  r = Slice(q, axis1, end)  s = Identity(p) }}>""",
        "float[] y, float[] z",
        w=(35, 3),
    ),
    "transpose": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  t = Transpose(s) }}>"""
    ),
    "conditional-append": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  r = Mod(i, two)  c = Equal(r, zero)  t = If (c) <
        then_branch = yes () => (float[] a) {{ a = Concat <axis=0> (s, x) }},
        else_branch = no () => (float[] d) {{ d = Sin(s) }}> }}>"""
    ),
    "append-or-keep": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  r = Mod(i, two)  c = Equal(r, zero)  t = If (c) <
        then_branch = yes () => (float[] a) {{ tail = Gather <axis=1> (s, minus1)  new = Cos(tail)
            a = Concat <axis=1> (s, new) }},
        else_branch = no () => (float[] d) {{ d = Identity(s) }}> }}>"""
    ),
    "append-in-nested-branches": build_case(
        f"""y, z = Loop (count, , empty) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t, float sum) {{
        again = Identity(on)  r = Mod(i, two)  c = Equal(r, zero)  f = Cast <to=1> (i)  row = Add(x, f)  u = If (c) <
        then_branch = yes () => (float[] a) {{ is_late = Greater(i, two)  a = If (is_late) <
            then_branch = late () => (float[] p) {{ o = Concat <axis=0> (s, row)  p = Concat <axis=0> (o, w) }},
            else_branch = early () => (float[] q) {{ q = Identity(s) }}> }},
        else_branch = no () => (float[] d) {{ d = Concat <axis=0> (s, row) }}>
        t = Concat <axis=0> (u, w)  tail = Gather(t, last)  sum = ReduceSum <keepdims=0> (tail) }}>""",
        "float[] y, float[] z",
        NONEMPTY,
        empty=np.zeros((0, 3), np.float32),
        w=(1, 3),
    ),
    "append-along-either-axis": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  r = Mod(i, two)  c = Equal(r, zero)  t = If (c) <
        then_branch = yes () => (float[] a) {{ p = ReduceMean(s, axis0)  a = Concat <axis=0> (s, p) }},
        else_branch = no () => (float[] d) {{ q = ReduceMean(s, axis1)  d = Concat <axis=1> (s, q) }}> }}>""",
        sizes=NONEMPTY_ROWS,
    ),
    "nested-append-reads-state": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  t = Loop (two, , s) <
        body = inner (int64 j, bool on2, float[] p) => (bool again2, float[] q) {{ again2 = Identity(on2)
            tail = Slice(p, minus1, end)  row = Cos(tail)  q = Concat <axis=0> (p, row) }}> }}>""",
        sizes=NONEMPTY_ROWS,
    ),
    "nested-append": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  r = Mod(i, two)  k = Add(r, r)  t = Loop (k, , s) <
        body = inner (int64 j, bool on2, float[] p) => (bool again2, float[] q) {{ again2 = Identity(on2)
            sum = Add(i, j)  f = Cast <to=1> (sum)  row = Add(x, f)  q = Concat <axis=0> (p, row) }}> }}>"""
    ),
    "decoder": build_case(
        f"""first = ArgMax <axis=1> (x)  e = Gather(table, first)  go = Greater(count, zero)
        y, z, cache = Loop (, go, first, e, e) <body = b ({_LOOP_INPUTS}, int64[] tokens, float[] keys, float[] values)
        => (bool again, int64[] tokens2, float[] keys2, float[] values2) {{
        token = Slice(tokens, minus1, end, axis1)  h = Gather(table, token)  k = MatMul(h, wk)  v = Sin(h)
        keys2 = Concat <axis=1> (keys, k)  values2 = Concat <axis=1> (values, v)
        kt = Transpose <perm=[0,2,1]> (keys2)  scores = MatMul(h, kt)  p = Softmax(scores)  o = MatMul(p, values2)
        logits = MatMul(o, head)  next = ArgMax <axis=2, keepdims=0> (logits)
        tokens2 = Concat <axis=1> (tokens, next)  done = Add(i, one)  again = Less(done, count) }}>""",
        "int64[] y, float[] z, float[] cache",
        NONEMPTY_ROWS,
        table=(11, 16),
        wk=(16, 16),
        head=(16, 11),
    ),
    "equal-initial-states": build_case(
        f"""v = ScatterND(x, first, w)  y, z = Loop (count, , k, k) <body = b ({_LOOP_INPUTS}, float[] p, float[] q)
        => (bool again, float[] r, float[] s) {{ again = Identity(on)  r = Concat <axis=0> (p, v)
        n = Neg(v)  s = Concat <axis=0> (q, n) }}>""",
        "float[] y, float[] z, float[] v",
        NONEMPTY_ROWS,
        first=to_int64([[0]]),
        w=(1, 3),
        k=(2, 3),
    ),
    "paste": build_case(
        f"""y = Loop (count, , empty) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  k = Mod(i, five)  top = Unsqueeze(k, axis0)  shape = Concat <axis=0> (top, three)
        zeros = ConstantOfShape(shape)  tall = Concat <axis=0> (zeros, x, w)  window = Slice(tall, axis0, four)
        image = Unsqueeze(window, axis0)  t = Concat <axis=0> (s, image) }}>""",
        empty=np.zeros((0, 4, 3), np.float32),
        w=(4, 3),
        three=to_int64([3]),
        four=to_int64([4]),
        five=to_int64(5),
    ),
    "while-scan": build_case(
        f"""go = Greater(count, zero)  y, z, indices = Loop (, go, x) <body = b ({_LOOP_INPUTS}, float[n,3] s)
        => (bool again, float[n,3] t, float[3] out, int64 index) {{ t = Cos(s)  out = ReduceSum <keepdims=0> (t, axis0)
        index = Add(i, one)  again = Less(index, count) }}>""",
        "float[] y, float[] z, int64[] indices",
    ),
    "nested-scan": build_case(
        f"""y = Loop (count, , x) <body = b ({_LOOP_INPUTS}, float[] s) => (bool again, float[] t) {{
        again = Identity(on)  k = Mod(i, two)  k2 = Add(k, k)  rows = Loop (k2, on) <
        body = inner (int64 j, bool on2) => (bool again2, float[3] row) {{ again2 = Identity(on2)
            row = Gather(s, j) }}>  new = Sin(rows)  t = Concat <axis=0> (s, new) }}>""",
        sizes=((2, 5), (2, 1), (3, 0), (40, 60)),
    ),
}


def build_list_loop(body, readers, initial="l = SequenceEmpty()", count="count", **options):
    """`body` computes the list `t` from the list `s`, and `readers` read the final list `r`."""
    loop = f"""r = Loop ({count}, , l) <body = b ({_LOOP_INPUTS}, {_LIST} s) => (bool again, {_LIST} t) {{
        again = Identity(on)  f = Cast <to=1> (i)  {body} }}>"""
    return build_case(f"{initial}  {loop}  {readers}", **options)


_APPEND = "e = Add(x, f)  t = SequenceInsert(s, e)"
_SELECT = """limit = Sin(f)  total = ReduceSum <keepdims=0> (x, axis1)  m = Greater(total, limit)
    e = Compress <axis=0> (x, m)  t = SequenceInsert(s, e)"""
_CONCAT = "y = ConcatFromSequence <axis=0> (r)"

SEQUENCE_CASES = {
    "fixed-list": build_case(
        """a = Neg(x)  l = SequenceConstruct(x, a)  m = SequenceInsert(l, w, one)  k = SequenceInsert(m, a)
        r = SequenceErase(k, zero)  y = ConcatFromSequence <axis=-2> (r)  length = SequenceLength(r)
        index = Sub(length, two)  z = SequenceAt(r, index)""",
        "float[] y, float[] z, int64 length",
        w=(2, 3),
    ),
    "fixed-list-index": build_case(
        "a = Neg(x)  b = Exp(x)  l = SequenceConstruct(x, a, b)  y = SequenceAt(l, count)", sizes=INDICES
    ),
    "map": build_case(
        """l = SplitToSequence <axis=1> (x)  r, q = SequenceMap (l, x) <body = b (float[] e, float[] all)
        => (float[] u, float[] v) { u = Mul(e, all)  v = Add(e, w) }>
        y = ConcatFromSequence <axis=1, new_axis=1> (r)  z = SequenceAt(q, last)""",
        "float[] y, float[] z",
        w=(1,),
    ),
    "unbind": build_case(
        """l = SplitToSequence <keepdims=0> (x)  y = SequenceAt(l, count)  length = SequenceLength(l)
        z = ConcatFromSequence <axis=1, new_axis=1> (l)  v = ConcatFromSequence <axis=0> (l)""",
        "float[] y, float[] z, float[] v, int64 length",
        INDICES,
    ),
    "unbind-by-one": build_case(
        "l = SplitToSequence <keepdims=0> (x, one)  y = SequenceAt(l, count)",
        sizes=INDICES,
    ),
    "split-keepdims": build_case(
        """l = SplitToSequence(x)  y = SequenceAt(l, count)  z = ConcatFromSequence <axis=1> (l)
        v = ConcatFromSequence <axis=-1, new_axis=1> (l)""",
        "float[] y, float[] z, float[] v",
        INDICES,
    ),
    "split-chunks": build_case(
        "l = SplitToSequence(x, two)  y = SequenceAt(l, count)  z = SequenceAt(l, last)  length = SequenceLength(l)",
        "float[] y, float[] z, int64 length",
        (*INDICES, (5, 2), (5, -3), (1, 0)),
    ),
    "split-fed-chunks": build_case(
        "l = SplitToSequence(x, count)  y = SequenceAt(l, last)  length = SequenceLength(l)",
        "float[] y, int64 length",
        ((6, 1), (6, 4), (6, 6), (2, 9)),
    ),
    "split-sizes": build_case(
        """l = SplitToSequence(x, parts)  y = SequenceAt(l, count)  z = SequenceAt(l, two)
        v = ConcatFromSequence <axis=0> (l)""",
        "float[] y, float[] z, float[] v",
        INDICES,
        parts=to_int64([2, 0, 4]),
    ),
    "index-by-counter": build_list_loop(
        "row = SequenceAt(rows, i)  e = Add(row, f)  t = SequenceInsert(s, e)",
        "y = ConcatFromSequence <axis=1, new_axis=1> (r)",
        "rows = SplitToSequence <keepdims=0> (x)  length = SequenceLength(rows)  l = SequenceEmpty()",
        "length",
        sizes=NONEMPTY,
    ),
    "list-concat": build_list_loop(_APPEND, "y = ConcatFromSequence <axis=1> (r)", sizes=(*NONEMPTY, (0, 2))),
    "list-at": build_list_loop(_APPEND, "y = SequenceAt(r, last)", sizes=NONEMPTY),
    "list-length": build_list_loop(_APPEND, "y = SequenceLength(r)", outputs="int64 y"),
    "list-initial": build_list_loop(_APPEND, _CONCAT, "l = SequenceConstruct(x, x)"),
    "list-read-in-body": build_list_loop(
        "p = SequenceAt(s, last)  e = Cos(p)  t = SequenceInsert(s, e)",
        "y = ConcatFromSequence <axis=0, new_axis=1> (r)",
        "l = SequenceConstruct(x)",
    ),
    "list-ragged": build_list_loop(
        _SELECT, f"{_CONCAT}  z = SequenceAt(r, last)", outputs="float[] y, float[] z", sizes=NONEMPTY
    ),
    "list-conditional": build_list_loop(
        f"""parity = Mod(i, two)  c = Equal(parity, zero)  t = If (c) <
        then_branch = yes () => ({_LIST} a) {{ e = Add(x, f)  a = SequenceInsert(s, e) }},
        else_branch = no () => ({_LIST} d) {{ d = Identity(s) }}>""",
        _CONCAT,
        sizes=NONEMPTY,
    ),
    "list-nested": build_list_loop(
        f"""u = SequenceInsert(s, x)  k = Mod(i, two)  t = Loop (k, , u) <
        body = inner (int64 j, bool on2, {_LIST} p) => (bool again2, {_LIST} q) {{ again2 = Identity(on2)
            e = Add(x, f)  q = SequenceInsert(p, e) }}>""",
        _CONCAT,
        sizes=NONEMPTY,
    ),
    "list-set-item": build_list_loop(
        f"""a = SequenceAt(s, one)  e = Add(a, f)  u = SequenceErase(s, zero)  v = SequenceInsert(u, e, one)
        t = Loop (two, , v) <body = inner (int64 j, bool on2, {_LIST} p) => (bool again2, {_LIST} q) {{
            again2 = Identity(on2)  g = SequenceAt(p, zero)  h = SequenceAt(p, last)  k = Sin(g)
            q = SequenceConstruct(k, h) }}>""",
        _CONCAT,
        "negated = Neg(x)  l = SequenceConstruct(x, negated)",
    ),
    "list-from-if": build_list_loop(
        f"""parity = Mod(i, two)  c = Equal(parity, zero)  t = If (c) <
        then_branch = yes () => ({_LIST} a) {{ p = SequenceAt(s, zero)  e = Cos(p)  u = SequenceErase(s, zero)
            a = SequenceInsert(u, e) }},
        else_branch = no () => ({_LIST} d) {{ d = Identity(s) }}>""",
        _CONCAT,
        "l = SequenceConstruct(x, w)",
        w=(4, 3),
    ),
    "list-two-loops": build_list_loop(
        _APPEND,
        f"""r2 = Loop (two, , r) <body = b2 (int64 j, bool on2, {_LIST} p) => (bool again2, {_LIST} q) {{
        again2 = Identity(on2)  q = SequenceInsert(p, x) }}>  y = ConcatFromSequence <axis=0> (r2)""",
    ),
}

CASES = BRANCH_CASES | LOOP_CASES | SEQUENCE_CASES

_STATE_COUNT = 3
_RANDOM_STEPS = (
    "{y} = Concat <axis=0> ({a}, x)",
    "{y} = Concat <axis=0> ({a}, {b})",
    "{y}s = Sin({b})  {y} = Concat <axis=0> ({a}, {y}s)",
    "{y}r = ReduceSum({b}, axis0)  {y}s = Sin({y}r)  {y} = Concat <axis=0> ({a}, {y}s)",
    "{y}t = Slice({b}, minus1, end)  {y} = Concat <axis=0> ({a}, {y}t)",
    "{y} = Slice({a}, axis1, end)",
    "{y} = MatMul({a}, w)",
    "{y} = Identity({b})",
    "{y}m = Greater({a}, origin)  {y}k = Gather <axis=1> ({y}m, zero)  {y} = Compress <axis=0> ({a}, {y}k)",
    """{y} = If (is_even) <then_branch = t () => (float[] {y}a) {{ {y}a = Concat <axis=0> ({a}, x) }},
        else_branch = e () => (float[] {y}b) {{ {y}b = Neg({b}) }}>""",
    """{y} = Loop (parity, , {a}) <body = b (int64 {y}i, bool {y}c, float[] {y}p) => (bool {y}d, float[] {y}q) {{
        {y}d = Identity({y}c)  {y}q = Concat <axis=0> ({y}p, {b}) }}>""",
)


def build_random_loop(seed):
    """Each state goes through two random steps, whose second operand is any earlier value of the body."""
    rng = np.random.default_rng(seed)
    states = [f"s{index}" for index in range(_STATE_COUNT)]
    latest = list(states)
    values = list(states)
    nodes = []
    for index in rng.permutation(2 * _STATE_COUNT) % _STATE_COUNT:
        name = f"v{len(values)}"
        nodes.append(rng.choice(_RANDOM_STEPS).format(y=name, a=latest[index], b=rng.choice(values)))
        latest[index] = name
        values.append(name)
    results = [f"y{index}" for index in range(_STATE_COUNT)]

    def declare(names):
        return ", ".join(f"float[] {name}" for name in names)

    body = f"""{", ".join(results)} = Loop (count, , {", ".join(rng.choice(["x", "w"], _STATE_COUNT))}) <
        body = b ({_LOOP_INPUTS}, {declare(states)}) => (bool again, {declare(latest)}) {{
        again = Identity(on)  parity = Mod(i, two)  is_even = Equal(parity, zero)  {"  ".join(nodes)} }}>"""
    return build_case(body, declare(results), ((2, 4), (1, 1), (3, 0), (0, 3)), w=(3, 3))()
