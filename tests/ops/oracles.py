"""The ops again, as plain NumPy loops that share no code with them."""

import itertools

import numpy as np

POOLINGS = {"mean": np.mean, "max": np.max, "l2": lambda block: np.sqrt(np.mean(block**2))}


def expand_tensor(x, block_dims):
    for axis, dim in enumerate(block_dims):
        x = np.repeat(x, dim, axis)
    return x


def block_pool(x, block_dims, pooling):
    pooled = np.zeros([-(-size // dim) for size, dim in zip(x.shape, block_dims, strict=True)])
    for index in np.ndindex(pooled.shape):
        block = tuple(slice(i * d, (i + 1) * d) for i, d in zip(index, block_dims, strict=True))
        pooled[index] = POOLINGS[pooling](x[block].astype(np.float64))
    return pooled.astype(x.dtype)


def extract_volume_patches(x, ksizes, strides, padding, rates=(1, 1, 1)):
    counts, reads = _slide(x.shape[1:4], ksizes, strides, padding, rates)
    zero = b"" if x.dtype == object else 0
    patches = np.full([len(x), *counts, *ksizes, x.shape[4]], zero, x.dtype)
    for place, voxel in reads:
        patches[:, *place] = x[:, *voxel]
    return patches.reshape(len(x), *counts, np.prod(ksizes) * x.shape[4])


def fold_volume_patches(patches, shape, ksizes, strides, padding, rates=(1, 1, 1), reduce="sum"):
    counts, reads = _slide(shape[1:4], ksizes, strides, padding, rates)
    patches = patches.reshape(shape[0], *counts, *ksizes, shape[4])
    total, hits = np.zeros(shape, np.result_type(patches, np.float64)), np.zeros(shape)
    for place, voxel in reads:
        total[:, *voxel] += patches[:, *place]
        hits[:, *voxel] += 1
    return (total if reduce == "sum" else total / np.maximum(hits, 1)).astype(patches.dtype)


def _slide(lengths, ksizes, strides, padding, rates):
    """The windows per axis, and each (window and place in it, voxel) that is not padding."""
    starts = []
    for length, size, stride, rate in zip(lengths, ksizes, strides, rates, strict=True):
        span = (size - 1) * rate + 1
        if padding == "VALID":
            starts.append(range(0, length - span + 1, stride))
            continue
        unpadded = range(0, length, stride)
        missing = (len(unpadded) - 1) * stride + span - length
        if max(rates) > 1:
            missing = max(missing, 0)
        starts.append([start - int(missing / 2) for start in unpadded])
    counts = [len(axis) for axis in starts]
    reads = []
    for window, offset in itertools.product(np.ndindex(*counts), np.ndindex(*ksizes)):
        voxel = [starts[axis][window[axis]] + offset[axis] * rates[axis] for axis in range(3)]
        if all(0 <= position < length for position, length in zip(voxel, lengths, strict=True)):
            reads.append(((*window, *offset), voxel))
    return counts, reads


def sliding_window(model, volume, ksizes, strides, blend="gaussian"):
    """Pad the volume, add up weighted windows, and divide by the added weights."""
    missing = np.maximum(np.subtract(ksizes, volume.shape[1:4]), 0)
    padded = np.pad(volume, [(0, 0), *((m // 2, m - m // 2) for m in missing), (0, 0)])
    starts = [
        [*range(0, length - size, stride), length - size]
        for length, size, stride in zip(padded.shape[1:4], ksizes, strides, strict=True)
    ]
    distances = np.meshgrid(
        *[(np.arange(k) - (k - 1) / 2) / (k / 8) for k in ksizes], indexing="ij"
    )
    bell = np.exp(-0.5 * np.sum(np.square(distances), axis=0))[..., None]
    weight = bell if blend == "gaussian" else np.ones_like(bell)
    total, weights = None, np.zeros([*padded.shape[:4], 1])
    for corner in itertools.product(*starts):
        place = (slice(None), *(slice(c, c + k) for c, k in zip(corner, ksizes, strict=True)))
        result = np.asarray(model(padded[place]))
        if total is None:
            total = np.zeros([*padded.shape[:4], result.shape[4]])
        total[place] += weight * result
        weights[place] += weight
    inside = (slice(m // 2, m // 2 + n) for m, n in zip(missing, volume.shape[1:4], strict=True))
    return (total / weights)[(slice(None), *inside)]
