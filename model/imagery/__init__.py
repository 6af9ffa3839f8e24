"""Decode image files into 8-bit RGB pixels with their masks and georeference."""
