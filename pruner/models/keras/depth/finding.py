"""Finds the residual layers of a functional or Sequential model, which `drop_layers` can remove.

A residual layer is one of these:

- the calls that compute `x + branch(x)`, with the activation or norm that follows the sum;
- in a transformer, such a block with attention together with the feed-forward block after it;
- a custom layer or a nested model that computes any of those.

To drop it is to use its input wherever the model used its output.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import keras

from pruner.models.keras._internals import built_in_name, graph_of, layers_within, nodes_of
from pruner.models.keras.depth.connections import Connections
from pruner.models.keras.depth.custom_layers import has_identity_skip
from pruner.models.keras.functional import Bypass, Node, needed_nodes, require_graph
from pruner.models.keras.weights import ModelWeight

_SUMS = ("Add", "ops.Add")
_IDENTITIES = ("identity", "linear")
_NORMS = ("batchnormalization", "groupnormalization", "layernormalization", "rmsnormalization")
_RECTIFIERS = ("elu", "gelu", "leakyrelu", "mish", "prelu", "relu", "relu6", "selu", "silu")
_NO_SKIP = "its skip connection is not the identity"


@dataclass(frozen=True)
class Block:
    """A residual layer that has no name yet."""

    bypass: Bypass
    nodes: tuple[Node, ...]
    """The calls between its input and its output, in running order."""
    prefix: str
    """The names of the nested models that it lies in, as in `encoder/`."""
    obstacle: str | None = None
    tensors: frozenset[str] = frozenset()


class BlockFinder:
    def __init__(self, model: keras.Model, weights: Iterable[ModelWeight]) -> None:
        self._graph = require_graph(model)
        self._infos = {id(weight.variable): weight.info for weight in weights}
        self._uses = _weight_uses(nodes_of(self._graph))

    def blocks(self) -> list[Block]:
        """List the model's blocks in running order."""
        return self._blocks_in(self._graph, "")

    def _blocks_in(self, graph: keras.Model, prefix: str) -> list[Block]:
        """List the blocks of a graph and of the models nested in it, in running order."""
        links = Connections(graph)
        sums = [block for node in links.nodes if (block := self._sum_block(node, links, prefix))]
        # Of `x + a(x) + b(x)`, only the last sum closes the block.
        sums = [block for block in sums if not any(_extends(other, block, links) for other in sums)]
        candidates = [(block.nodes, [self._checked(block, links)]) for block in sums]
        candidates += [((node,), self._blocks_of(node, links, prefix)) for node in links.nodes]

        # Of blocks that overlap, as those within a long skip do, the smallest that can go counts.
        candidates.sort(key=lambda each: (all(b.obstacle for b in each[1]), len(each[0])))
        taken: set[int] = set()
        by_last_node: dict[int, list[Block]] = {}
        for nodes, blocks in candidates:
            if blocks and taken.isdisjoint(map(id, nodes)):
                taken.update(map(id, nodes))
                by_last_node[id(nodes[-1])] = blocks
        in_order = [block for node in links.nodes for block in by_last_node.get(id(node), ())]
        return self._with_transformer_layers(in_order, links)

    def kernels_of(self, operation: keras.Operation) -> list[keras.Variable]:
        weights = getattr(operation, "weights", ())
        return [v for v in weights if self._infos[id(v)].role in ("kernel", "depthwise", "router")]

    def _sum_block(self, node: Node, links: Connections, prefix: str) -> Block | None:
        """Return the block that this call closes, if it is the sum of a skip and a branch."""
        if not _is_sum(node) or len(terms := _terms(node, links)) < 2:
            return None
        if (start := links.last_common_source(terms)) is None:
            return None
        branch = links.between(start, node.outputs[0])
        if not any(self.kernels_of(each.operation) for each in branch):
            return None
        stop = _block_output(node.outputs[0], start, branch, links)
        has_skip = sum(_is_identity_of(term, start, links) for term in terms) == 1
        obstacle = None if has_skip else _NO_SKIP
        return Block(Bypass(links.graph, start, stop), links.between(start, stop), prefix, obstacle)

    def _blocks_of(self, node: Node, links: Connections, prefix: str) -> list[Block]:
        """Return the blocks of one call of a nested model or of a custom layer."""
        layer = node.operation
        if (graph := graph_of(layer)) is not None:
            blocks = self._blocks_in(graph, f"{prefix}{layer.name}/")
            is_one_block = (
                len(blocks) == 1
                and blocks[0].obstacle is None
                and blocks[0].bypass.input is graph.inputs[0]
                and blocks[0].bypass.output is graph.outputs[0]
            )
            if not is_one_block:
                return blocks
        elif built_in_name(layer) or not has_identity_skip(node, self.kernels_of(layer)):
            return []
        bypass = Bypass(links.graph, node.input_tensors[0], node.outputs[0])
        return [self._checked(Block(bypass, (node,), prefix), links)]

    def _with_transformer_layers(self, blocks: list[Block], links: Connections) -> list[Block]:
        """Join each feed-forward block to the one or two attention blocks that lead to it."""
        joined: list[Block] = []
        attention: list[Block] = []  # Those at the end of `joined` that lead to the next block.
        for block in blocks:
            is_plain_sum = len(block.nodes) > 1 and block.obstacle != _NO_SKIP
            can_join = is_plain_sum and block.bypass.graph is links.graph
            if not (can_join and attention and attention[-1].bypass.output is block.bypass.input):
                attention = []
            if can_join and _attends(block):
                attention = [*attention[-1:], block]
            elif attention:
                del joined[-len(attention) :]
                bypass = block.bypass._replace(input=attention[0].bypass.input)
                nodes = tuple(node for part in (*attention, block) for node in part.nodes)
                joined.append(self._checked(Block(bypass, nodes, block.prefix), links))
                attention = []
                continue
            joined.append(block)
        return joined

    def _checked(self, block: Block, links: Connections) -> Block:
        """Return the block with the weights that go with it, and with its obstacle, if any."""
        needed = needed_nodes(links.graph, [block.bypass])
        staying = set(map(id, needed))
        # Calls that only feed the block, such as a projection of a second input, go with it.
        uses = _weight_uses(node for node in links.nodes if id(node) not in staying)
        inner_uses = _weight_uses(block.nodes)
        tensors = frozenset(self._infos[key].name for key in uses | inner_uses)
        shared = [self._infos[key].name for key, count in uses.items() if count < self._uses[key]]
        read = {id(x) for node in needed for x in node.input_tensors} | {id(block.bypass.input)}
        start, stop = block.bypass.input, block.bypass.output

        obstacle = block.obstacle
        if obstacle is None and tuple(start.shape) != tuple(stop.shape):
            obstacle = f"it changes the shape from {start.shape} to {stop.shape}"
        elif obstacle is None:
            used = [node.operation.name for node in block.nodes if id(node) in staying]
            unread = [x.name for x in links.graph.inputs if id(x) not in read]
            if used:
                obstacle = f"a result of '{used[-1]}' is also used outside it"
            elif shared:
                obstacle = f"it shares {shared[0]} with another part of the model"
            elif unread:
                obstacle = f"nothing else reads the input '{unread[0]}'"
        return replace(block, obstacle=obstacle, tensors=tensors)


def _weight_uses(nodes: Iterable[Node]) -> Counter[int]:
    """Count the calls that use each variable, by its id, those within nested models included."""
    uses: Counter[int] = Counter()
    for node in nodes:
        if (graph := graph_of(node.operation)) is not None:
            uses += _weight_uses(nodes_of(graph))
        else:
            uses.update(map(id, getattr(node.operation, "weights", ())))
    return uses


def _terms(node: Node, links: Connections) -> list[keras.KerasTensor]:
    """Return the terms of a sum. `x + a + b` has three, though it is written as two sums."""
    terms = []
    for x in node.input_tensors:
        producer = links.producer.get(id(x))
        is_partial_sum = producer is not None and _is_sum(producer) and links.only_reader(x)
        terms += _terms(producer, links) if is_partial_sum else [x]
    return terms


def _extends(later: Block, block: Block, links: Connections) -> bool:
    """Return whether `later` only adds a further branch of the same input to `block`'s sum."""
    reader = links.only_reader(block.bypass.output)
    return (
        later.bypass.input is block.bypass.input
        and later.obstacle is None
        and reader is not None
        and _is_sum(reader)
        and any(reader is node for node in later.nodes)
    )


def _is_identity_of(x: keras.KerasTensor, start: keras.KerasTensor, links: Connections) -> bool:
    while x is not start and _kind(links.producer[id(x)]) in _IDENTITIES:
        x = links.producer[id(x)].input_tensors[0]
    return x is start


def _block_output(
    x: keras.KerasTensor, start: keras.KerasTensor, branch: Sequence[Node], links: Connections
) -> keras.KerasTensor:
    """Follow a residual sum `x` through the norm and the activation that close its block.

    If the branch has a norm, or begins with an activation, then such a layer after the sum belongs
    to whatever comes next, as the final norm of a pre-norm transformer does.
    """
    closing: list[str] = []
    if not any(_kind_of(layer) in _NORMS for node in branch for layer in _parts(node)):
        closing += _NORMS
    if not any(_kind(node) in _NORMS + _RECTIFIERS for node in links.readers_among(start, branch)):
        closing += _RECTIFIERS
    while (reader := links.only_reader(x)) is not None and _kind(reader) in closing:
        x = reader.outputs[0]
    return x


def _attends(block: Block) -> bool:
    kinds = [_kind_of(layer) for node in block.nodes for layer in _parts(node)]
    return any("attention" in kind or kind == "softmax" for kind in kinds)


def _is_sum(node: Node) -> bool:
    return built_in_name(node.operation) in _SUMS


def _parts(node: Node) -> list[keras.Operation]:
    return layers_within(node.operation) or [node.operation]


def _kind(node: Node) -> str:
    return _kind_of(node.operation)


def _kind_of(operation: keras.Operation) -> str:
    """Return the class of a layer or op, or an `Activation`'s function, in lower-case letters."""
    is_activation = type(operation) is keras.layers.Activation
    source = operation.activation if is_activation else type(operation)
    return str(getattr(source, "__name__", "")).lower().replace("_", "")
