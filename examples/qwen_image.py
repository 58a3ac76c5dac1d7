"""One denoising step of Qwen-Image, for two prompts of different lengths.

The transformer is small and random, so that this runs anywhere. For the real one, call
`use_unified_attn(pipeline.transformer)`.
"""

import torch
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformer2DModel

from vllm_attn_plugin.diffusers import use_unified_attn

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
transformer = QwenImageTransformer2DModel(num_layers=2, num_attention_heads=2)
use_unified_attn(transformer)

latents, prompts = torch.randn(2, 8 * 8, 64), torch.randn(2, 20, 3584)
mask = torch.arange(20) < torch.tensor([[7], [20]])
prompts[~mask] = torch.nan  # Padding may hold anything.
timesteps, shapes = torch.full((2,), 0.5), [[(1, 8, 8)]] * 2

together = transformer(latents, prompts, mask, timesteps, shapes).sample
alone = transformer(latents[:1], prompts[:1, :7], None, timesteps[:1], shapes[:1]).sample
difference = (together[0] - alone[0]).abs().max()
print(f"In the batch and alone, the short prompt's result differs by {difference:.1e}")
