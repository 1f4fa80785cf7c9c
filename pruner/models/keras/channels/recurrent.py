"""Rules that say how channels pass through recurrent layers.

Their input channels can be cut, as for any kernel, but their hidden units never are.
"""

from pruner.models.keras._internals import built_in_name
from pruner.models.keras.channels.rules import (
    Axes,
    LayerCall,
    NotUnderstoodError,
    in_1d_to_3d,
    rule,
    without,
)

_CELLS = ("ConvLSTMCell", "GRUCell", "LSTMCell", "SimpleRNNCell")


@rule("GRU LSTM RNN SimpleRNN " + in_1d_to_3d("ConvLSTM{}"))
def recurrent(call: LayerCall) -> Axes:
    cell = call.layer.cell
    if built_in_name(cell) not in _CELLS:
        raise NotUnderstoodError(f"has a {type(cell).__name__}, which may mix channels")
    axis = 2 if call.channel_axis == 1 else -1  # The steps come before the channels.
    call.reads(f"{cell.name}/kernel", -2, call.input[axis])
    call.keeps_size(f"{cell.name}/recurrent_kernel", f"{cell.name}/bias")
    call.keep_whole(without(call.input, axis), "treats it as positions and not as channels")
    for state in call.tensors("initial_state"):
        call.keep_whole(state, "takes it as its initial state")
    return call.fixed_output()
