"""Builds a QNN graph by emitting each section's template with that section's weights and encodings."""

from qexport.htp.builder import Graph, GraphBuilder, Value, Weights, template_tensor
from qexport.htp.delta_layer import DELTA_RULE_OP
from qexport.htp.delta_ops import Operands, with_decays
from qexport.htp.ops import Ops
from qexport.htp.packed_table import looked_up
from qexport.htp.signature import Signature
from qexport.htp.template import Op, Templates
from qexport.models.delta_rule import MIXED
from qexport.models.wiring import MASK, WINDOW_MASK, Section
from qexport.quantized.encodings import UNIT, Encoding
from qexport.quantized.model import TABLE
from qexport.quantized.prepared import OUTPUT, require_same_encodings


class Emitter:
    """Emits the layers of one shard for one method; the first shard embeds, and the last has the head."""

    def __init__(self, signature: Signature, templates: Templates, weights: Weights) -> None:
        self.model, self.signature, self.templates, self.weights = signature.model, signature, templates, weights
        self.builder = GraphBuilder()
        self.ops = Ops(self.builder, "state")
        self.values: dict[str, Value] = {}  # by wire

    def emit(self, layers: list[str]) -> Graph:
        names = [*layers, *(["head"] if layers[-1] == self.model.wiring.layers[-1] else [])]
        exposed = self._returned() | self.model.wiring.read_after(names[-1])
        for name in names:
            self._section(name, exposed)
        return self.builder.graph

    def _returned(self) -> set[str]:
        """The wires that go straight to the runner."""
        return {port.name for port in self.signature.outputs}

    def _value(self, wire: str) -> Value:
        if wire not in self.values:
            producer = self.model.wiring.producers.get(wire)
            if producer and self.model.wiring.sections[producer].is_lookup:  # again in each shard, so that less crosses
                self._section(producer, set())
            else:
                self.values[wire] = self._argument(wire)
        return self.values[wire]

    def _argument(self, wire: str) -> Value:
        """What comes from the runner or from an earlier shard."""
        port = self.signature.ports[wire]
        if port.name != wire:
            return self._value(port.name)
        value = self.builder.input(port)
        if wire in (MASK, WINDOW_MASK) and len(port.shape) == 3:
            wide = self.builder.inner(port._replace(shape=(1, *port.shape)))
            self.builder.op(wire, Op(name="reshape", type="Reshape"), [value], [wide])
            return wide
        return value

    def _delta_rule(self, layer: Section, operands: Operands) -> Value:
        """Its outputs. How the state gets from call to call is for each runner's emitter to say."""
        raise NotImplementedError

    def _section(self, name: str, exposed: set[str]) -> None:
        """An argument that the section ignores is never built, since QNN drops unused inputs."""
        section, wires = self.model.section(name), self.model.header.sections[name]
        if (table := section.weights.get(TABLE)) and table.bits < 8:
            tokens, encoding = self._value(*wires.inputs), section.encodings[OUTPUT]
            self.values[wires.outputs[0]] = looked_up(Ops(self.builder, name), table, tokens, encoding)
            return
        template = self.templates.methods[self.signature.method.name][wires.graph]
        require_same_encodings(template.encodings, section.encodings)
        values = {key: self._value(wire) for key, wire in zip(template.inputs, wires.inputs, strict=True) if key}
        given = ((template.tensors[key].encoding, item.encoding) for key, item in values.items())
        encodings = (
            {MIXED: UNIT} | section.encodings | {label: encoding for label, encoding in given if label and encoding}
        )
        results = dict(zip(template.outputs, wires.outputs, strict=False))  # the delta rule gives the rest

        def value(key: str) -> Value:
            if key not in values and results.get(key) in exposed:
                values[key] = self.builder.output(self.signature.ports[results[key]])
            elif key not in values:
                spec = template.tensors[key]
                names = [spec.encoding, *spec.also_covers] if spec.encoding else []
                encoding = Encoding.covering({encodings[name] for name in names}) if names else None
                values[key] = template_tensor(name, key, spec, section, encoding, self.weights)
            return values[key]

        for op in template.ops:
            operands = [value(key) for key in op.inputs]
            if op.type == DELTA_RULE_OP:
                rates = section.encodings[op.name].snap(section.constants[op.name])
                values[op.outputs[0]] = self._delta_rule(wires, with_decays(self.ops, operands, rates))
            else:
                self.builder.op(name, op, operands, [value(key) for key in op.outputs])
        self.values |= {wire: values[key] for key, wire in results.items()}
