"""Models that can be run, and the samples that they run on."""
