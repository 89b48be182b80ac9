"""HTTP, intake and scheduling, on asyncio. Nothing here imports torch."""
