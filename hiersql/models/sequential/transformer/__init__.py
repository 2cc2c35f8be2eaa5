"""The network of `sasrec` and its training loop.

This package imports only numpy and torch, and also runs on Python 3.12 with torch 2.11, so it can be copied to a GPU
host with older software. `histories`, `network` and `batches` do not import torch.
"""
