"""Choose the ground sample distance (GSD) at which a scene is processed, in metres."""

_TRAINED_RANGE = (0.1, 2.0)
# Few classes were trained at over 1 m, and the others are detected better after upsampling.
_WORKING_RANGE = (0.1, 1.0)
_TOLERANCE = 1.25
_MAX_PIXEL_ASPECT = 1.15
_MAX_ENLARGEMENT = 2.0


def choose_scale(gsd: tuple[float, float] | None) -> tuple[tuple[float, float], list[str]]:
    """Return the x and y scale factors that give square pixels, and any warnings."""
    if gsd is None:
        return (1, 1), []
    target = size = max(gsd)
    if not _is_within(size, _WORKING_RANGE):
        finest, coarsest = _WORKING_RANGE
        target = max(min(max(size, finest), coarsest), size / _MAX_ENLARGEMENT)
    elif size <= min(gsd) * _MAX_PIXEL_ASPECT:
        return (1, 1), []
    warning = (
        f"the resolution, {size:.3g} m a pixel, is outside the trained range of "
        f"{_TRAINED_RANGE[0]:g} to {_TRAINED_RANGE[1]:g} m; it was searched at {target:.3g} m, "
        "and objects may be missed"
    )
    return (gsd[0] / target, gsd[1] / target), [] if _is_within(size, _TRAINED_RANGE) else [warning]


def _is_within(size: float, limits: tuple[float, float]) -> bool:
    return limits[0] / _TOLERANCE <= size <= limits[1] * _TOLERANCE
