"""Images and videos: where a record names them, which frames are used, and how they are decoded.

Pillow and PyAV are imported inside the functions that use them, so that training on text needs neither.
"""
