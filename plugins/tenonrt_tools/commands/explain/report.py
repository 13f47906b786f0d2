"""The result of `tenonrt explain`, as data. Nodes and kernels refer to each other by index."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

_NODE_JSON_KEYS = {"producers": "reads", "parent": "inside", "rejections": "refusals", "outcome": "fate"}
"""The fields of `NodeRecord` that have another name in the output of `--json`."""


class Outcome(StrEnum):
    RAN = "ran"
    ASSIGNED = "assigned"
    """The node has a provider, in a report without a run."""
    MERGED = "merged"
    """A pass replaced the node with one that ran, or was assigned."""
    REMOVED = "removed"
    """A pass folded or eliminated the node."""
    NOT_RUN = "not run"
    """The node is in a subgraph that the inputs never reached."""


@dataclass(frozen=True)
class Rejection:
    """The reason why a provider does not support a node."""

    provider: str
    node: str
    reason: str


@dataclass
class NodeRecord:
    """A node of the unoptimized model."""

    name: str
    op_type: str
    inputs: list[str | None]
    outputs: list[str]
    producers: list[int]
    """The nodes that produce its inputs, and the outputs of its subgraphs."""
    parent: int | None
    """The control-flow node whose subgraph contains it."""
    providers: list[str] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    kernels: list[int] = field(default_factory=list)
    runs_as: str | None = None
    """The label of the node that represents it in the optimized model."""
    removed_by: str | None = None
    outcome: Outcome = Outcome.NOT_RUN


@dataclass
class KernelRecord:
    """A kernel's totals over one run."""

    kernel: str
    provider: str
    nodes: list[int]
    calls: int = 0
    seconds: float = 0
    """Self time, which excludes nested kernels such as those of a Loop's body."""
    multiply_adds: int = 0
    bytes: int = 0
    operators: str = ""
    """The op types of its optimized nodes, joined by '+'."""
    fused: bool = False


@dataclass(frozen=True)
class Span:
    """One call of a kernel. `start` is in seconds from the start of the run."""

    kernel: int
    start: float
    seconds: float
    depth: int


@dataclass(frozen=True)
class Report:
    model: str
    inputs: dict[str, str]
    providers: list[str]
    run_seconds: float
    nodes: list[NodeRecord]
    """In topological order, with the nodes of a subgraph before their parent."""
    changes: dict[str, list[str]]
    kernels: list[KernelRecord]
    timeline: list[Span]
    run_error: str | None
    """Why no run was profiled. Then `run_seconds` is 0, and there are no kernels."""

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        data["nodes"] = list(map(_to_json_keys, data["nodes"]))
        return data


def _to_json_keys(node: dict[str, Any]) -> dict[str, Any]:
    return {_NODE_JSON_KEYS.get(name, name): value for name, value in node.items()}
