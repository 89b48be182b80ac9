"""The KV cache's pages, the prefix cache over them, and the cache of image embeddings."""
