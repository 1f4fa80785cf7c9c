"""Time `sliding_window` beside MONAI's `sliding_window_inference`, and check that they agree.

python -m benchmarks.sliding_window [--rounds 3] [--memory] [--channels 1 4] [--only U-Net]

--memory needs an allocator that keeps nothing for reuse, as `make bench-window` sets up.
"""

import argparse
import functools
import gc
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
import torch
from monai.data.utils import compute_importance_map
from monai.inferers import sliding_window_inference

from benchmarks.ops import peak_mebibytes
from benchmarks.timing import median_seconds, print_table, seconds
from pruner import ops

MONAI_SETTINGS = [
    {"sw_batch_size": 1},
    {"sw_batch_size": 4},
    {"sw_batch_size": 1, "buffer_steps": 1, "buffer_dim": 0},
]


class Case(NamedTuple):
    name: str
    scan: np.ndarray
    ours: Callable
    theirs: Callable  # The same model, with channels first.
    channels: int
    as_array: bool = False
    wrap: Callable = lambda run: run
    """Makes a graph of the whole call, or leaves it eager."""


def scaling(channels: int) -> tuple[Callable, Callable]:
    factors = np.arange(2, 2 + channels, dtype=np.float32)
    first = torch.from_numpy(factors).reshape(-1, 1, 1, 1)

    def ours(windows: tf.Tensor) -> tf.Tensor:
        return windows * factors

    return ours, lambda windows: windows * first


def in_numpy(channels: int, window: int) -> tuple[Callable, Callable]:
    """A fixed pattern plus the window's first voxel, which costs the same in either layout."""
    last = np.random.default_rng(1).random([*[window] * 3, channels], np.float32)
    first = np.ascontiguousarray(np.moveaxis(last, -1, 0))

    def run(pattern: np.ndarray, windows: object) -> np.ndarray:
        return pattern + np.asarray(windows)[:, :1, :1, :1, :1]

    return functools.partial(run, last), lambda windows: torch.from_numpy(run(first, windows))


def unet(channels: int, width: int = 8) -> tuple[keras.Model, Callable]:
    """A U-Net of two levels, and its twin in torch."""
    keras.utils.set_random_seed(0)
    convolutions = [
        keras.layers.Conv3D(n, 3, padding="same", activation="relu")
        for n in (width, 2 * width, width)
    ]
    down, bottom, up = convolutions
    head = keras.layers.Conv3D(channels, 1)
    scan = keras.Input((None, None, None, 1))
    skip = down(scan)
    coarse = keras.layers.UpSampling3D()(bottom(keras.layers.MaxPooling3D()(skip)))
    model = keras.Model(scan, head(up(keras.layers.Concatenate()([skip, coarse]))))

    def twin(layer: keras.layers.Conv3D) -> Callable:
        kernel, bias = map(torch.from_numpy, layer.get_weights())
        kernel = kernel.permute(4, 3, 0, 1, 2).contiguous(memory_format=torch.channels_last_3d)
        return lambda x: torch.conv3d(x, kernel, bias, padding=kernel.shape[-1] // 2)

    first, second, third, last = map(twin, [*convolutions, head])

    def theirs(windows: torch.Tensor) -> torch.Tensor:
        skip = first(windows).relu_().contiguous(memory_format=torch.channels_last_3d)
        coarse = second(torch.max_pool3d(skip, 2)).relu_()
        coarse = torch.nn.functional.interpolate(coarse, scale_factor=2)
        return last(third(torch.cat([skip, coarse], 1)).relu_())

    return model, theirs


def cases(shape: list[int], window: int, output_channels: list[int]) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    scan = rng.random([1, *shape, 1], np.float32)
    any_size = functools.partial(tf.function, input_signature=[tf.TensorSpec([None] * 4 + [1])])
    graphs = {
        "in `tf.function`": tf.function,
        "in `tf.function` for any size": any_size,
        "under XLA": functools.partial(tf.function, jit_compile=True),
    }
    eight_windows = rng.random([1, *[window * 3 // 2] * 3, 1], np.float32)
    model, twin = unet(4)
    yield Case("U-Net, 8 windows", eight_windows, model, twin, 4)
    for name, wrap in graphs.items():
        yield Case(f"U-Net, 8 windows, {name}", eight_windows, model, twin, 4, wrap=wrap)
    for channels in output_channels:
        yield Case("NumPy function", scan, *in_numpy(channels, window), channels)
        yield Case("Scaling", scan, *scaling(channels), channels)
        yield Case("Scaling, from an array", scan, *scaling(channels), channels, as_array=True)
        for name, wrap in graphs.items():
            yield Case(f"Scaling, {name}", scan, *scaling(channels), channels, wrap=wrap)


def our_call(case: Case, window: int) -> Callable:
    def run(scan: object) -> tf.Tensor:
        return ops.sliding_window(case.ours, scan, window, window // 2)

    scan = case.scan if case.as_array else tf.constant(case.scan)
    return functools.partial(case.wrap(run), scan)


def monai_calls(case: Case, window: int) -> list[Callable]:
    scan = torch.from_numpy(case.scan[:, None, ..., 0])
    weights = gaussian(window)

    @torch.inference_mode()
    def run(**settings: int) -> torch.Tensor:
        return sliding_window_inference(
            scan, (window,) * 3, predictor=case.theirs, overlap=0.5, roi_weight_map=weights,
            **settings,
        )  # fmt: skip

    return [functools.partial(run, **settings) for settings in MONAI_SETTINGS]


def gaussian(window: int) -> torch.Tensor:
    """MONAI's default weights, without the floor of 0.001 that it puts under them."""
    bell = torch.exp(-0.5 * ((torch.arange(window) - (window - 1) / 2) / (window / 8)) ** 2)
    weights = bell[:, None, None] * bell[:, None] * bell
    floored = compute_importance_map((window,) * 3, "gaussian")
    torch.testing.assert_close(weights.clamp(min=1e-3), floored)
    return weights


def largest_difference(ours: tf.Tensor, theirs: torch.Tensor) -> float:
    planes = zip(np.from_dlpack(ours)[0], theirs[0].movedim(0, -1).numpy(), strict=True)
    difference = np.max([np.abs(mine - other).max() for mine, other in planes])
    np.testing.assert_array_less(difference, 1e-4)
    return difference


def speed_row(case: Case, window: int, rounds: int) -> list[object]:
    ours, peers = our_call(case, window), monai_calls(case, window)
    first_call = seconds(ours)
    difference = largest_difference(ours(), peers[0]())
    best = min(peers, key=seconds)
    theirs, mine = median_seconds({"MONAI": best, "pruner": ours}, rounds, warm_up=0).values()
    times = [f"{theirs:.2f} → {mine:.2f}", f"{theirs / mine:.2f}×", f"{first_call:.2f}"]
    return [case.name, case.channels, *times, f"{difference:.0e}"]


def memory_row(case: Case, window: int) -> list[object]:
    ours, theirs = our_call(case, window), monai_calls(case, window)[0]
    ours()  # The compiler's own memory is not the subject.
    gc.collect()  # Whatever is freed during a call would lower its peak.
    one_channel = math.ceil(case.scan.nbytes / 2**20)
    peaks = f"{peak_mebibytes(theirs)} → {peak_mebibytes(ours)}"
    return [case.name, case.channels, one_channel * case.channels, one_channel, peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="measure the peak instead")
    parser.add_argument("--shape", type=int, nargs=3, default=[512, 512, 300])
    parser.add_argument("--window", type=int, default=96, help="an even number")
    parser.add_argument("--channels", type=int, nargs="*", default=[1], help="of the output")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    arguments = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")  # The peer runs on the CPU.
    window = arguments.window
    every_case = cases(arguments.shape, window, arguments.channels)
    every_case = (case for case in every_case if re.search(arguments.only, case.name))
    print("Half overlap and Gaussian blending; each arrow leads from MONAI to pruner.ops.\n")
    if arguments.memory:
        header = ["Model", "Channels", "Output MiB", "One channel", "Peak MiB"]
        print_table(header, (memory_row(case, window) for case in every_case))
    else:
        header = ["Model", "Channels", "Seconds", "Speed-up", "First call", "Largest difference"]
        print_table(header, (speed_row(case, window, arguments.rounds) for case in every_case))


if __name__ == "__main__":
    main()
