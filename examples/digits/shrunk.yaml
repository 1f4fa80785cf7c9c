# yaml-language-server: $schema=../../configs/recipe.schema.json
#
# Cuts three quarters of the channels out of a convolutional network. `make demo` writes the inputs.

input: ../../out/digits-convolutional.keras
output: out/digits-shrunk.keras

shrink: 0.75
calibration: {data: ../../out/digits-samples.npz}   # unlabelled training images
evaluation: {data: ../../out/digits-test.npz}       # held-out images, with `labels`
