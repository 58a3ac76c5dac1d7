"""Turn a call on one shard of the tokens into one on the whole sequence, for some of the heads.

Ranks first tell each other what they hold. So all come to the same verdict, and a wrong set-up
raises on every rank instead of leaving some to wait.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_attn_plugin.transformers.call import Call, Result
from vllm_attn_plugin.transformers.packing import with_packing
from vllm_attn_plugin.transformers.visibility import Packing, Padding, Visibility
from vllm_attn_plugin.ulysses import Ulysses

ONE_SHARD = "Under sequence parallelism this would attend over one shard only: "


class Shard(NamedTuple):
    queries: int
    keys: int
    mask_keys: int  # How many keys the mask is for.
    real: Tensor | None  # Its padding mask.
    positions: Tensor | None
    total: int | None  # Where `cu_seq_lens_q` ends.
    is_packed: bool  # Whether transformers found restarts in it.


def attend_across(
    group: dist.ProcessGroup,
    call: Call,
    mask: Visibility | Tensor,
    given: Packing | None,
    positions: Tensor | None,
    attend: Callable[[Call, Visibility | Tensor], Result],
) -> Result:
    if unsupported := call.features & {"position_bias", "output_attentions"}:
        raise ValueError(
            f"Sequence parallelism does not support {' or '.join(sorted(unsupported))}. "
            "Use skip_sequence_parallel on layers that hold the whole sequence."
        )
    lengths = (call.query.shape[2], call.key.shape[2])
    if isinstance(mask, Visibility):
        own = mask
        ulysses, mask = own.once(
            ("shards", *lengths, given and id(given.cu_seq_lens_q)),
            lambda: _join(group, lengths, own, given, positions),
        )
    else:
        ulysses, _ = _exchange(group, Shard(*lengths, 0, None, None, None, False))
        whole = (sum(ulysses.query_shards), sum(ulysses.key_shards))
        if tuple(mask.shape[1:]) != (1, *whole):
            raise ValueError(f"{ONE_SHARD}a 4-D mask must be [batch, 1, {whole[0]}, {whole[1]}].")

    gathered = ulysses.gather(*(x.transpose(1, 2) for x in (call.query, call.key, call.value)))
    query, key, value = (x.transpose(1, 2) for x in gathered)
    options = dict(call.options)
    if "s_aux" in call.features:
        options["s_aux"] = ulysses.own_heads(options["s_aux"])
    joined = Call(call.module, query, key, value, options)
    out, _ = attend(joined.seeing(num_key_value_groups=query.shape[1] // key.shape[1]), mask)
    return ulysses.restore(out, call.query.shape[1]), None


def _exchange(group: dist.ProcessGroup, own: Shard) -> tuple[Ulysses, list[Shard]]:
    shards = [own] * dist.get_world_size(group)
    dist.all_gather_object(shards, own, group)
    return Ulysses(group, [x.queries for x in shards], [x.keys for x in shards]), shards


def _join(
    group: dist.ProcessGroup,
    lengths: tuple[int, int],
    own: Visibility,
    given: Packing | None,
    positions: Tensor | None,
) -> tuple[Ulysses, Visibility]:
    if own.if_aligned is not None:  # A rank was given the whole padding mask, or a static cache.
        own = own.but(rule=None, **own.if_aligned)
    if own.rule is not None:
        raise ValueError(
            f"{ONE_SHARD}the model's mask is not a causal, bidirectional or sliding one."
        )
    shard = Shard(
        *lengths,
        mask_keys=own.keys,
        real=own.padding.mask.cpu() if own.padding else None,
        positions=positions.cpu() if positions is not None and positions.dim() == 2 else None,
        total=int(given.cu_seq_lens_q[-1]) if given else None,
        is_packed=own.packing is not None or own.documents is not None,
    )
    ulysses, shards = _exchange(group, shard)
    queries, keys = sum(ulysses.query_shards), sum(ulysses.key_shards)
    if (own.causal or own.window) and ulysses.query_shards != ulysses.key_shards:
        raise ValueError("Sequence parallelism does not support cached tokens; use_cache=False.")
    if given is not None and any(x.total != queries for x in shards):
        raise ValueError(
            f"{ONE_SHARD}cu_seq_lens_q must cover all {queries} tokens, on every rank."
        )

    real = _whole_mask(shards, own.batch, keys)
    padding = Padding.of(None if real is None else real.to(own.device))
    whole = own.but(queries=queries, keys=keys, padding=padding, packing=None, documents=None)
    positions = None if given else _whole_positions(shards, whole)
    return ulysses, with_packing(whole, given, positions)


def _whole_mask(shards: list[Shard], batch: int, keys: int) -> Tensor | None:
    """Ranks may each have been given the whole padding mask, or their part of it."""
    if all(x.mask_keys == keys for x in shards):
        return shards[0].real
    if any(x.mask_keys != x.keys for x in shards):
        raise ValueError(f"attention_mask must cover a rank's own tokens, or all {keys} of them.")
    ones = torch.ones(batch, keys, dtype=torch.bool)
    return torch.cat([ones[:, : x.keys] if x.real is None else x.real for x in shards], dim=1)


def _whole_positions(shards: list[Shard], whole: Visibility) -> Tensor | None:
    parts = [x.positions for x in shards if x.positions is not None]
    known = len(parts) == len(shards)
    if not (known and whole.causal) and any(x.is_packed for x in shards):
        raise ValueError(f"{ONE_SHARD}pass cu_seq_lens_q and cu_seq_lens_k of the whole sequence.")
    if not known:
        return None
    first = parts[0][:, :1]
    if len(parts) > 1 and all((x == first + torch.arange(x.shape[1])).all() for x in parts):
        raise ValueError(
            f"{ONE_SHARD}position_ids start anew on every rank. Pass each its part of the whole "
            "sequence's, or cu_seq_lens_q and cu_seq_lens_k if each shard is a sequence."
        )
    return torch.cat(parts, dim=1).to(whole.device)
