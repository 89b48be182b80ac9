"""Turns a PDF or a multi-page TIFF into one image for each page."""
