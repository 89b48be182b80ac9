"""The profile run's peak beside the live peak of the worst traffic, and the caches that it leaves, by card.

The models have their full sizes on the `meta` device, so the bytes are those of tensors: a real allocator adds gaps.
"""

from tests.support.full_size import CARDS, MODELS, full_size
from tests.support.worst_traffic import live_peak, profiled_peak
from trifocal_shard.cache.page_pool import PAGE_SIZE

_MIB = 1 << 20


def main() -> None:
    for name in MODELS:
        with full_size(name) as shard:
            call = shard.warmup_call()
            for card, card_bytes in CARDS.items():
                sizes, profiled = profiled_peak(shard, card_bytes, call)
                live = live_peak(shard, call, sizes._replace(encoder_cache_bytes=0))  # which is reserved apart
                print(
                    f"{name} on {card}: KV cache {sizes.pages * PAGE_SIZE:,} tokens, encoder cache "
                    f"{sizes.encoder_cache_bytes // _MIB:,} MiB, profile run {profiled // _MIB:,} MiB, live peak "
                    f"{live // _MIB:,} MiB, ratio {profiled / live:.3f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
