"""Collectives and messages on CUDA and ROCm tensors, through NCCL or staged through pinned host memory."""
