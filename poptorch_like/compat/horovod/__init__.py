"""The part of Horovod that Graphcore's applications use: `horovod.torch`."""
