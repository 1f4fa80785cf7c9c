from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pruner import PrunerError, PruningWarning
from pruner.data.runnable import InputSpec
from tests.pruner.data.files import load, write
from tests.pruner.models.doubles import Function, joined


def image_model(label_names=("tabby, tabby cat", "sea lion", "crane, bird", "crane, machine")):
    from transformers import ViTImageProcessor

    processor = ViTImageProcessor(do_resize=False, do_rescale=False, do_normalize=False)
    names = {"pixel_values": "pixel_values"}
    return Function(
        None, "logits", InputSpec(names, image_processor=processor, label_names=label_names)
    )


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG", **options)


GREY = np.arange(0, 240, 10, dtype="uint8").reshape(4, 6)
RGB = np.dstack([GREY] * 3)


def test_images_give_the_same_pixels_however_they_were_saved():
    turned = Image.Exif()
    turned[0x0112] = 6
    save("d/plain.png", RGB)
    save("d/grey.PNG", GREY)
    save("d/deep.png", GREY.astype("uint16") * 257)
    save("d/alpha.png", np.dstack([RGB, np.full_like(GREY, 255)]))
    save("d/turned.png", np.rot90(RGB), exif=turned)
    save("d/.ipynb_checkpoints/plain.png", RGB)
    write("d/._plain.png", "not an image"), write("d/Thumbs.db", ""), write("d/notes.txt", "")

    samples = load("d", image_model())

    np.testing.assert_array_equal(joined(samples.inputs, "pixel_values"), [[GREY] * 3] * 5)
    assert samples.labels is None


def test_subfolders_give_labels():
    for name, label in [("3", 3), ("Sea_Lion", 1), ("tabby cat", 0), ("crane, bird", 2)]:
        for copy in range(3):
            save(f"d/{name}/more/{copy}.png", np.full_like(RGB, label))
    samples = load("d", image_model())
    assert [len(labels) for labels in samples.labels] == [8, 4]
    assert (
        joined(samples.labels).tolist()
        == joined(samples.inputs, "pixel_values")[:, 0, 0, 0].tolist()
    )


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("d/dog/a.png", "has the label 'dog'"),
        ("d/crane/a.png", "ambiguous"),
        ("d/a.png", "no label"),
    ],
)
def test_a_folder_that_names_no_class_is_refused_only_for_evaluation(path, message):
    save("d/1/a.png", RGB), save(path, RGB)
    with pytest.raises(PrunerError, match=f"a.png, .*{message}"):
        load("d", image_model())
    assert load("d", image_model(), "calibration").count == 2


def test_folders_with_other_names_are_unlabelled():
    save("d/n01/a.png", RGB), save("d/n02/a.png", RGB)
    with pytest.warns(PruningWarning, match="taken as unlabelled"):
        assert load("d", image_model()).labels is None


def test_calibration_takes_256_images():
    for number in range(260):
        save(f"d/{number}.png", RGB)
    assert load("d", image_model(), "calibration").count == 256


def test_a_bad_image_is_named():
    save("d/a.png", RGB)
    write("d/b.png", Path("d/a.png").read_bytes()[:50])
    with pytest.raises(PrunerError, match=r"data d, b\.png, is no readable image"):
        load("d", image_model())


def test_a_folder_without_images_is_refused():
    with pytest.raises(PrunerError, match="holds no images"):
        load(".", image_model())


RAMP = np.arange(0, 256, 17, dtype="uint8").reshape(4, 4)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.tif", "float32", 1),
        ("a.tif", "float32", 255),
        ("a.tif", "int32", 255),
        ("a.tif", "int32", 65535),
        ("a.tif", ">u2", 65535),
        ("a.png", "uint16", 255),
        ("a.png", "uint16", 4095),
        ("a.ppm", "uint16", 65535),
    ],
)
def test_wide_pixels_are_scaled_alike_in_a_whole_folder(name, dtype, white):
    for prefix, pixels in (("", RAMP), ("dark-", RAMP // 255)):
        Image.fromarray((pixels * (white / 255)).astype(dtype)).save(prefix + name)
    found = joined(load(".", image_model()).inputs, "pixel_values")
    np.testing.assert_array_equal(found, [[RAMP] * 3, [RAMP // 255] * 3])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr"])
def test_black_and_white_stay_so_in_every_narrow_mode(mode):
    pixels = (RAMP > 100).astype("uint8") * 255
    Image.fromarray(pixels).convert(mode).save("a.tif")
    found = joined(load(".", image_model()).inputs, "pixel_values")
    np.testing.assert_array_equal(found, [[pixels] * 3])


@pytest.mark.parametrize("value", [-1, np.nan, 1.5, 3000, np.inf])
def test_floats_on_no_known_scale_are_refused(value):
    Image.fromarray(np.full((4, 4), value, "float32")).save("a.tif")
    with pytest.raises(PrunerError, match=r"a\.tif, has .*8 bits"):
        load(".", image_model())


def test_a_model_with_one_channel_gets_grey_images():
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    from pruner import compare

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = ViTConfig(num_channels=1, image_size=4, patch_size=2, num_hidden_layers=1, **sizes)
    ViTModel(config).save_pretrained("model")
    ViTImageProcessor(size=4, image_mean=[0.5], image_std=[0.5]).save_pretrained("model")
    save("d/a.png", GREY), save("d/b.png", RGB[::-1])
    assert compare("model", "model", "d").samples == 2


def test_images_keep_their_sizes_if_the_processor_does():
    images = [RGB, RGB[::-1], np.rot90(RGB), RGB[:2]]
    for number, pixels in enumerate(images):
        save(f"d/{number}/a.png", pixels)
    samples = load("d", image_model())
    found = [image[0].tolist() for batch in samples.inputs for image in batch["pixel_values"]]
    assert found == [pixels[..., 0].tolist() for pixels in images]
    assert [labels.tolist() for labels in samples.labels] == [[0, 1], [2], [3]]


def test_floats_on_two_scales_are_refused():
    Image.fromarray(RAMP.astype("float32")).save("a.tif")
    Image.fromarray(RAMP.astype("float32") / 256).save("b.tif")
    with pytest.raises(PrunerError, match=r"b\.tif, has pixels below 1, and a\.tif up to 255"):
        load(".", image_model())


def test_wide_pixels_with_white_at_zero_are_refused():
    Image.fromarray(RAMP.astype("uint16")).save("a.tif", tiffinfo={262: 0})
    with pytest.raises(PrunerError, match="stores white as 0"):
        load(".", image_model())


def test_a_linked_folder_is_read_at_any_depth():
    save("d/0/a.png", RGB), save("elsewhere/b.png", RGB)
    Path("d/1").mkdir()
    Path("d/1/more").symlink_to(Path("elsewhere").resolve())
    Path("d/0/back").symlink_to("..")
    assert joined(load("d", image_model()).labels).tolist() == [0, 1]
