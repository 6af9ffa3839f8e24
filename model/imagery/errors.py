"""Errors in reading an image. Each message states the remedy."""


class ImageError(ValueError):
    """The file is empty or corrupt, or the read options are invalid for it."""


class NotAnImageError(ImageError):
    pass


class TooLargeError(ImageError):
    pass


class NotGeoreferencedError(ImageError):
    def __init__(self) -> None:
        super().__init__(
            "the image has no place on the map, which a map layer or an area needs; "
            "use a GeoTIFF with a CRS, or ask for json"
        )


class AreaError(ImageError):
    """The area of interest is invalid, or intersects no image."""


class MosaicError(ImageError):
    """The files are not tiles of one scene."""
