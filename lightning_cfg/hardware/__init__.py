"""Select devices and set the float32 matmul precision, without initializing CUDA."""
