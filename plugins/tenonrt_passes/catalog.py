"""Every pass of this plugin, with its level and order."""

from collections.abc import Callable, Iterable
from functools import partial

from tenonrt.matching import RESHAPES
from tenonrt.plugin import EVERY_NODE, GraphOptimizationLevel, Pass
from tenonrt_passes.batch_norm import fold_batch_norm
from tenonrt_passes.casts import merge_casts
from tenonrt_passes.constant_branches import remove_constant_branch
from tenonrt_passes.constant_folding import fold_constants
from tenonrt_passes.dead_code import remove_dead_code
from tenonrt_passes.dropout import remove_dropout
from tenonrt_passes.gemm import fuse_gemm
from tenonrt_passes.identities import NO_OP_CONDITIONS, remove_identity, remove_no_op
from tenonrt_passes.initializers import merge_initializers
from tenonrt_passes.label_lookup import CLASSIFIERS, extract_label_lookup
from tenonrt_passes.log_softmax import fuse_log_softmax
from tenonrt_passes.loop_invariants import remove_invariant_states
from tenonrt_passes.on_demand.float_conversion import convert_floats
from tenonrt_passes.on_demand.function_extraction import extract_functions
from tenonrt_passes.on_demand.function_inlining import inline_functions
from tenonrt_passes.on_demand.input_dims import fix_dims, make_dims_dynamic
from tenonrt_passes.on_demand.parameter_listing import list_parameters
from tenonrt_passes.on_demand.shape_annotation import annotate_shapes
from tenonrt_passes.on_demand.unique_names import assign_unique_names
from tenonrt_passes.padding import fold_padding
from tenonrt_passes.qdq.clamp_elimination import remove_redundant_clamp
from tenonrt_passes.qdq.fusion import fuse_qdq_group
from tenonrt_passes.qdq.pair_elimination import remove_qdq_pair
from tenonrt_passes.qdq.propagation import VIEW_OPERATORS, propagate_view
from tenonrt_passes.repairs.branch_types import merge_branch_types
from tenonrt_passes.repairs.conditions import cast_conditions
from tenonrt_passes.repairs.operand_types import unify_operand_types
from tenonrt_passes.repairs.outer_values import copy_outer_values
from tenonrt_passes.reshapes import merge_reshapes
from tenonrt_passes.shape_folding import fold_shape
from tenonrt_passes.subexpressions import merge_common_subexpressions
from tenonrt_passes.transposes import fold_gemm_transposes, merge_transposes


def _create_default_pass(
    level: GraphOptimizationLevel,
    order: int,
    name: str,
    run: Callable[..., bool],
    roots: Iterable[str] = (),
    aliases: str = "",
) -> Pass:
    return Pass(name, run, level, order, tuple(roots), tuple(aliases.split()), keeps_types=True)


_create_basic_pass = partial(_create_default_pass, GraphOptimizationLevel.ORT_ENABLE_BASIC)
_create_extended_pass = partial(_create_default_pass, GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
_QUANTIZE = ["QuantizeLinear"]


def list_passes() -> list[Pass]:
    return [
        _create_basic_pass(10, "DeadCodeElimination", remove_dead_code),
        _create_basic_pass(20, "EliminateIdentity", remove_identity, ["Identity"]),
        _create_basic_pass(21, "EliminateDropout", remove_dropout, ["Dropout"]),
        _create_basic_pass(22, "ConstantFolding", fold_constants, EVERY_NODE),
        _create_basic_pass(23, "ConstantBranchElimination", remove_constant_branch, ["If"]),
        _create_basic_pass(23, "InvariantStateElimination", remove_invariant_states, ["Loop", "Scan"]),
        _create_basic_pass(
            24, "NoopElimination", remove_no_op, NO_OP_CONDITIONS, "CastElimination EliminateSlice ExpandElimination"
        ),
        _create_basic_pass(25, "ShapeFolding", fold_shape, ["Reshape"], "ReshapeFusion"),
        _create_basic_pass(26, "ReshapeChainElimination", merge_reshapes, RESHAPES),
        _create_basic_pass(26, "TransposeOptimizer", merge_transposes, ["Transpose"]),
        _create_basic_pass(26, "CastChainElimination", merge_casts, ["Cast"]),
        _create_basic_pass(27, "GemmTransposeFusion", fold_gemm_transposes, ["Gemm"]),
        _create_basic_pass(27, "PadFusion", fold_padding, ["Conv"], "Pad_Fusion"),
        _create_basic_pass(27, "MatMulAddFusion", fuse_gemm, ["Add"]),
        _create_basic_pass(27, "LogSoftmaxFusion", fuse_log_softmax, ["Sub"]),
        _create_basic_pass(
            27, "ConvBNFusion", fold_batch_norm, ["BatchNormalization"], "MatMul_BatchNormalization_Fusion"
        ),
        _create_extended_pass(
            30, "QDQPropagation", propagate_view, [*_QUANTIZE, *VIEW_OPERATORS], "QDQPropagationTransformer"
        ),
        _create_extended_pass(
            31, "QDQClampElimination", remove_redundant_clamp, _QUANTIZE, "ClipQuantRewrite ReluQuantRewrite"
        ),
        _create_extended_pass(
            32, "QDQPairElimination", remove_qdq_pair, _QUANTIZE, "DoubleQDQPairsRemover QDQFinalCleanupTransformer"
        ),
        _create_extended_pass(33, "QDQFusion", fuse_qdq_group, _QUANTIZE, "QDQSelectorActionTransformer"),
        Pass("LabelLookup", extract_label_lookup, GraphOptimizationLevel.ORT_ENABLE_BASIC, 28, CLASSIFIERS),
        _create_basic_pass(40, "ConstantSharing", merge_initializers),
        _create_basic_pass(41, "CommonSubexpressionElimination", merge_common_subexpressions),
        Pass("ShapeAnnotation", annotate_shapes, level=None),
        Pass("InputDimFixing", fix_dims, level=None),
        Pass("InputDimOpening", make_dims_dynamic, level=None),
        Pass("FloatConversion", convert_floats, level=None),
        Pass("ParameterListing", list_parameters, level=None),
        Pass("UniqueNaming", assign_unique_names, level=None),
        Pass("FunctionInlining", inline_functions, level=None),
        Pass("FunctionExtraction", extract_functions, level=None),
        Pass("OuterValueRepair", copy_outer_values, level=None, needs_order=False),
        Pass("OperandTypeRepair", unify_operand_types, level=None),
        Pass("ConditionRepair", cast_conditions, level=None, roots=("If", "Loop")),
        Pass("BranchTypeRepair", merge_branch_types, level=None, roots=("If",)),
    ]
