"""One decoder, one vision transformer, and a folder for each model family."""
