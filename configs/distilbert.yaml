# yaml-language-server: $schema=recipe.schema.json
#
# Makes a sentiment classifier twice as fast in stock transformers, by cutting out MLP neurons.
# It needs the `hf` extra, and unlabelled sentences of your own in reviews.txt, one a line.

input: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
output: out/distilbert-small

shrink: auto
goal: {speedup: 2}
recover: {epochs: 1}

calibration:
  data: reviews.txt   # relative to this file
