"""timm's ResNets as Keras models, and photographs named by their ImageNet class."""

from pathlib import Path

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers
from PIL import Image
from safetensors.numpy import load_file

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load_images(folder: Path):
    """Return normalised 224×224 images, and the class index that each file's name gives."""
    files = sorted(folder.glob("*.jpg"))
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
    return (pixels.astype("float32") / 255 - MEAN) / SPREAD, np.array([int(f.stem) for f in files])


def load_resnet(depth: int) -> keras.Model:
    stored = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))

    def convolve(x, conv, norm, stride=1):
        kernel = stored[f"{conv}.weight"].transpose(2, 3, 1, 0)
        size, name = len(kernel), conv.replace(".", "_")
        padding = "same" if stride == 1 or size == 1 else "valid"
        if padding == "valid":  # torch pads both sides alike, and Keras does not with a stride.
            x = layers.ZeroPadding2D(size // 2)(x)
        first = layers.Conv2D(kernel.shape[-1], size, stride, padding, use_bias=False, name=name)
        second = layers.BatchNormalization(epsilon=1e-5, name=norm.replace(".", "_"))
        x = second(first(x))
        first.set_weights([kernel])
        parts = ("weight", "bias", "running_mean", "running_var")
        second.set_weights([stored[f"{norm}.{part}"] for part in parts])
        return x

    inputs = keras.Input([224, 224, 3])
    x = layers.ReLU()(convolve(inputs, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in sorted({key[:8] for key in stored if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in stored else (stride, 1)
        y = x
        for n, own in enumerate(strides, start=1):
            y = convolve(
                layers.ReLU()(y) if n > 1 else y, f"{block}.conv{n}", f"{block}.bn{n}", own
            )
        if f"{block}.downsample.0.weight" in stored:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = layers.ReLU()(x + y)
    head = layers.Dense(1000, "softmax", name="fc")
    model = keras.Model(inputs, head(layers.GlobalAveragePooling2D()(x)))
    head.set_weights([stored["fc.weight"].T, stored["fc.bias"]])
    return model
