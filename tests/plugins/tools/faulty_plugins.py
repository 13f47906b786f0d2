"""The source code of plugins that compute incorrect results on purpose."""

FAULTY_PASS = """
    from tenonrt.editing import replace_node

    def fuse_neg_relu(rewrite, node):
        producer = node.inputs[0].producer()
        if producer is None or producer.op_type != "Neg" or node.inputs[0].is_graph_output():
            return False
        return replace_node(rewrite, node.source, "Abs", producer.inputs)

    @hookimpl
    def tenonrt_passes():
        return [Pass("NegReluFusion", fuse_neg_relu, roots=("Relu",))]
"""

FAULTY_PROVIDER = """
    class FaultyProvider:
        '''Adds 1 to the nodes in the option `always`, and to those in `fused` unless their input is fetched.'''

        device = HOST

        def __init__(self, settings):
            self.always_faulty = settings.options.get("always", "-").split("+")
            self.faulty_if_fused = settings.options.get("fused", "-").split("+")

        def claim(self, node):
            return Claim("it has no sine") if node.op_type == "Sin" else Claim()

        def compile(self, partition):
            def run(inputs, call):
                values = {value: weight.numpy() for value, weight in partition.weights.items()}
                values.update(zip(partition.inputs, inputs))
                for node in partition.nodes:
                    [result] = node.evaluate([values[value] for value in node.inputs])
                    name = node.source.name
                    is_fused = node.inputs[0] not in partition.outputs
                    if name in self.always_faulty or (is_fused and name in self.faulty_if_fused):
                        result = result + 1
                    values[node.outputs[0]] = result
                return [values[value] for value in partition.outputs]

            return run

    @hookimpl
    def tenonrt_providers():
        return [ProviderFactory("FaultyExecutionProvider", FaultyProvider)]
"""
