"""InternVL2, 2.5 and 3, in the original layout or in that of transformers: an image is tiles and a thumbnail."""
