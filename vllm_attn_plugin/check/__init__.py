"""`vllm-attn check`: do the providers compute the right thing on this machine?"""
