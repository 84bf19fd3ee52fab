"""Helpers that corrupt checkpoints."""

from pathlib import Path


def flip_bit(path, offset):
    """Flip the lowest bit of the byte at `offset`."""
    with open(path, "r+b") as stream:
        stream.seek(offset)
        (value,) = stream.read(1)
        stream.seek(offset)
        stream.write(bytes([value ^ 1]))


def flip_tensor_bit(path, tensor):
    """Flip one bit in the last byte of the first occurrence of the tensor's values."""
    values = tensor.detach().numpy().tobytes()
    flip_bit(path, Path(path).read_bytes().index(values) + len(values) - 1)
