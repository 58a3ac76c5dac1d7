"""`vllm-attn bench --cases training`: the tensor API against PyTorch, forward and backward."""
