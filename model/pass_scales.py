"""The two scales at which a scene is searched. Serving and an adapter's training share them."""

COARSE_SCALE = 1 / 3
"""Of the coarse pass, relative to the fine one."""
MAX_FINE_SIDE = 256
"""The coarse pass detects the objects of known classes that are longer, in fine pixels."""
